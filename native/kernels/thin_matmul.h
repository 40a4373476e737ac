// FP32 products with one short side, as a linear layer has for a few samples, forward and backward.
// Their time is that of reading or writing the large matrix, which therefore stays where it is.
#pragma once

#include "matrix.h"

namespace {

class ThinMatMul {
 public:
  static bool serves(const hs_matmul& call) {
    const Matrix left(call.left, 0), right(call.right, 0), out(call.output, 0);
    if (stack_size(call.output) > 1 || left.half || right.half || out.half) return false;
    if (right.column_stride == 1 && out.column_stride == 1) {
      return min(left.rows, left.columns) < kThin && out.columns >= kLanes;
    }
    return left.column_stride == 1 && right.row_stride == 1 && left.rows < kThin;
  }

  ThinMatMul(const hs_matmul& call, int threads)
      : left_(call.left, 0),
        right_(call.right, 0),
        out_(call.output, 0),
        dots_(right_.column_stride != 1 || out_.column_stride != 1),
        by_rows_(!dots_ && out_.rows > 2 * kSide),
        unit_(by_rows_ || dots_ ? kSide : kLanes),
        units_(divide_up(by_rows_ ? out_.rows : out_.columns, unit_)) {
    const Size products = Size{out_.rows} * out_.columns * left_.columns;
    // A range of columns is read in pieces, which the prefetcher follows only if they are long.
    const Size most = (by_rows_ || dots_ ? 4 : 1) * threads;
    tasks_ = max(1, min(min(units_, most), products / kTaskProducts));
  }

  int tasks() const { return tasks_; }
  NoScratch scratch(Arena&) const { return {}; }

  void run(int task, NoScratch) const {
    const Range units = share(units_, tasks_, task);
    const int total = by_rows_ ? out_.rows : out_.columns;
    const Range own{units.begin * unit_, int(min(total, units.end * unit_))};
    const Range rows = by_rows_ ? own : Range{0, out_.rows};
    const Range columns = by_rows_ ? Range{0, out_.columns} : own;
    if (dots_) {
      for (int column = columns.begin; column < columns.end; column += kSide) {
        for (int row = 0; row < out_.rows; row += kDotRows) dot(row, column);
      }
      return;
    }
    // Each term is a stream of its own, unless many rows find them in the cache.
    const int step = by_rows_ ? kThin : kStreams;
    for (int block = 0; block * step < left_.columns; ++block) {
      for (int row = rows.begin; row < rows.end; row += kSide) {
        const Range terms = block_of(left_.columns, step, block);
        int c = columns.begin;
        for (; c + kVectors * kLanes <= columns.end; c += kVectors * kLanes) {
          add_terms<kVectors>(row, terms, c, Lanes(kLanes));
        }
        for (; c < columns.end; c += kLanes) add_terms<1>(row, terms, c, Lanes(columns.end - c));
      }
    }
  }

 private:
  static constexpr int kThin = 64, kStreams = 16, kSide = 4;
  static constexpr int kDotRows = kLanes / kSide, kVectors = kLanes / kSide;

  // Past its edge a matrix repeats its last row or column, whose results are dropped.
  static HS_INLINE float* at(const Matrix& m, int row, int column) {
    return reinterpret_cast<float*>(m.data) + min(row, m.rows - 1) * m.row_stride +
           min(column, m.columns - 1) * m.column_stride;
  }

  void dot(int row, int column) const {
    const float *a[kDotRows], *b[kSide];
    for (int r = 0; r < kDotRows; ++r) a[r] = at(left_, row + r, 0);
    for (int c = 0; c < kSide; ++c) b[c] = at(right_, 0, column + c);
    Floats sums[kLanes] = {};
    for (int term = 0, terms = left_.columns; term < terms; term += kLanes) {
      const Lanes lanes(terms - term);
      HS_UNROLL
      for (int c = 0; c < kSide; ++c) {
        const Floats weights = load(b[c] + term, lanes);
        HS_UNROLL
        for (int r = 0; r < kDotRows; ++r)
          sums[r * kSide + c] += load(a[r] + term, lanes) * weights;
      }
    }
    const Floats totals = sum_each(sums);
    for (int r = 0; r < min(kDotRows, out_.rows - row); ++r) {
      for (int c = 0; c < min(kSide, out_.columns - column); ++c) {
        *at(out_, row + r, column + c) = totals[r * kSide + c];
      }
    }
  }

  template <int Vectors>
  HS_INLINE void add_terms(int row, Range terms, int column, Lanes lanes) const {
    const float *a[kSide], *b = at(right_, terms.begin, column);
    for (int r = 0; r < kSide; ++r) a[r] = at(left_, row + r, terms.begin);
    const Size a_step = left_.column_stride, b_step = right_.row_stride;
    Floats sums[kSide][Vectors] = {};
    for (int k = 0; k < terms.size(); ++k, b += b_step) {
      HS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Floats values = Vectors > 1 ? load(b + v * kLanes) : load(b, lanes);
        HS_UNROLL
        for (int r = 0; r < kSide; ++r) sums[r][v] += a[r][k * a_step] * values;
      }
    }
    HS_UNROLL
    for (int r = 0; r < kSide; ++r) {
      if (row + r >= out_.rows) break;
      float* out = at(out_, row + r, column);
      HS_UNROLL
      for (int v = 0; v < Vectors; ++v, out += kLanes) {
        if (Vectors > 1) {
          store(out, terms.begin ? load(out) + sums[r][v] : sums[r][v]);
        } else {
          store(out, terms.begin ? load(out, lanes) + sums[r][v] : sums[r][v], lanes);
        }
      }
    }
  }

  Matrix left_, right_, out_;
  bool dots_, by_rows_;
  int unit_, units_, tasks_;
};

}  // namespace
