// Products of two computed matrices: a plain one, and attention. Each multiplies in int16 or FP32.
//
// The left operand is prepared once. The right one and the result come in panels: kPanel columns
// of FP32, with room for whole tiles of rows.
#pragma once

#include "exponential.h"
#include "matrix.h"
#include "product.h"

namespace {

inline float* take_panel(Arena& arena, int rows) {
  return arena.take<float>(round_up(rows, kLanes) * kPanel);
}

// An odd number of vectors, so that a column's values spread over the cache's sets.
inline Size odd_pitch(int columns) { return (divide_up(columns, kLanes) | 1) * kLanes; }

class FloatOperand {
 public:
  FloatOperand(Arena& arena, int rows, int depth, Multiplier)
      : rows_(rows), depth_(depth), values_(arena.take<float>(depth * odd_pitch(rows))) {}

  void prepare(const Matrix& left) const { gather(left.transposed(), values_, odd_pitch(rows_)); }

  void multiply(float* right, int columns, float* result, bool add) const {
    columns > kLanes ? multiply<2>(right, result, add) : multiply<1>(right, result, add);
  }

 private:
  // With two vectors, the sums take half of the registers.
  static constexpr int kHeight = kLanes / 2;

  template <int Vectors>
  void multiply(const float* right, float* result, bool add) const {
    const Size pitch = odd_pitch(rows_);
    for (int first = 0; first < rows_; first += kHeight) {
      Floats sums[kHeight][Vectors] = {};
      const float* a = values_ + first;
      for (const float *b = right, *end = b + Size{depth_} * kPanel; b < end;
           b += kPanel, a += pitch) {
        Floats columns[2] = {load(b), load(b + (Vectors - 1) * kLanes)};
        keep_in_register(columns[0]), keep_in_register(columns[1]);
        HS_UNROLL
        for (int r = 0; r < kHeight; ++r) {
          HS_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[r][v] += broadcast(a[r]) * columns[v];
        }
      }
      HS_UNROLL
      for (int r = 0; r < kHeight; ++r) {
        if (first + r >= rows_) break;
        HS_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          float* out = result + Size{first + r} * kPanel + v * kLanes;
          store(out, add ? load(out) + sums[r][v] : sums[r][v]);
        }
      }
    }
  }

  int rows_, depth_;
  float* values_;  // [term][row]
};

class Int16Operand {
 public:
  Int16Operand(Arena& arena, int rows, int depth, Multiplier how)
      : rows_(rows),
        blocks_(depth),
        how_(how),
        pitch_(odd_pitch(rows)),
        pairs_(arena.take<int32_t>(round_up(depth, 4) / 2 * pitch_)),
        segment_(arena.take<int32_t>(Segment::words(blocks_.length))),
        scales_(arena.take<float>(blocks_.count * pitch_)),
        values_(arena.take<float>(blocks_.length * kLanes)) {}

  void prepare(const Matrix& left) const {
    for (int block = 0; block < blocks_.count; ++block) {
      for (int first = 0; first < rows_; first += kLanes) {
        const Range rows = block_of(rows_, kLanes, first / kLanes), terms = blocks_[block];
        gather(left.part(rows, terms).transposed(), values_, kLanes);
        quantize_columns(values_, kLanes, terms.size(), kEvenLimits, pairs(block) + first, pitch_,
                         scales_ + block * pitch_ + first);
      }
    }
  }

  // `right` is spoilt.
  void multiply(float* right, int columns, float* result, bool add) const {
    const Product<Layout::kByPair> product(how_, rows_, columns);
    for (int block = 0; block < blocks_.count; ++block) {
      const Range terms = blocks_[block];
      for (int c = 0; c < columns; c += kLanes) {
        Segment{segment_}.quantize(c, right + Size{terms.begin} * kPanel + c, kPanel, terms.size(),
                                   kEvenLimits);
      }
      product({pairs(block), scales_ + block * pitch_, pitch_}, segment_, terms.size(), result,
              add || block);
    }
  }

 private:
  int32_t* pairs(int block) const { return pairs_ + blocks_[block].begin / 2 * pitch_; }

  int rows_;
  Blocks blocks_;
  Multiplier how_;
  Size pitch_;
  int32_t *pairs_, *segment_;
  float *scales_, *values_;
};

// Cuts the columns of each matrix of a stack into panels, and those into tasks.
class StackPanels {
 public:
  // A task prepares the left operand of each matrix that it meets, so a matrix is cut into no
  // more parts than even out the threads' shares.
  StackPanels(int stack, int columns, Size products_per_column, int threads)
      : columns_(columns), count_(divide_up(columns, kPanel)), total_(stack * count_) {
    int parts = 1;
    while (parts < count_ && stack * parts % threads && stack * parts < 8 * threads) ++parts;
    const Size products = products_per_column * columns / parts;
    tasks_ = task_count(stack * parts, divide_up(kTaskProducts, max(products, 1)), threads);
  }

  int tasks() const { return tasks_; }

  // Calls begin(index) whenever the matrix changes, and body(index, columns) for each panel.
  template <class Begin, class Body>
  HS_INLINE void each(int task, Begin begin, Body body) const {
    const Range panels = share(total_, tasks_, task);
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      if (panel == panels.begin || panel % count_ == 0) begin(panel / count_);
      body(panel / count_, block_of(columns_, kPanel, panel % count_));
    }
  }

 private:
  int columns_, count_, total_, tasks_;
};

// Operands that both come from FP16 have no more precision than int16 keeps.
inline bool both_half(const hs_tensor& a, const hs_tensor& b) {
  return a.type == HS_FLOAT16 && b.type == HS_FLOAT16;
}

// Computed operands are prepared by columns, a layout that has no folded product.
inline Multiplier unfolded(Multiplier how) {
  return how == Multiplier::kFolded ? Multiplier::kVnni : how;
}

template <class Operand>
class MatMul {
 public:
  struct Scratch {
    Operand left;
    float *right, *result;
  };

  MatMul(const hs_matmul& call, Cores cores)
      : call_(call),
        how_(unfolded(cores.multiplier)),
        panels_(stack_size(call.output), columns_of(call.output),
                Size{rows_of(call.left)} * columns_of(call.left), cores.threads) {}

  int tasks() const { return panels_.tasks(); }
  Scratch scratch(Arena& arena) const {
    const int rows = rows_of(call_.left), depth = columns_of(call_.left);
    return {{arena, rows, depth, how_}, take_panel(arena, depth), take_panel(arena, rows)};
  }

  void run(int task, const Scratch& scratch) const {
    panels_.each(
        task, [&](int index) { scratch.left.prepare(Matrix(call_.left, index)); },
        [&](int index, Range columns) {
          gather(Matrix(call_.right, index).some_columns(columns), scratch.right, kPanel);
          scratch.left.multiply(scratch.right, columns.size(), scratch.result, false);
          scatter(scratch.result, kPanel, Matrix(call_.output, index).some_columns(columns));
        });
  }

 private:
  const hs_matmul& call_;
  Multiplier how_;
  StackPanels panels_;
};

// Everything is transposed, so that a lane is a query: the softmax then needs no sum across
// lanes, and the scores of a panel of queries never leave the core's caches.
template <class Operand>
class Attention {
 public:
  struct Scratch {
    Operand keys, values;
    float *queries, *scores, *result;
  };

  Attention(const hs_attention& call, Cores cores)
      : call_(call),
        how_(unfolded(cores.multiplier)),
        keys_(rows_of(call.key)),
        depth_(columns_of(call.key)),
        width_(columns_of(call.value)),
        panels_(stack_size(call.query), rows_of(call.query), Size{keys_} * (depth_ + width_),
                cores.threads) {}

  int tasks() const { return panels_.tasks(); }
  Scratch scratch(Arena& arena) const {
    return {{arena, keys_, depth_, how_},
            {arena, width_, keys_, how_},
            take_panel(arena, depth_),
            take_panel(arena, keys_),
            take_panel(arena, width_)};
  }

  void run(int task, const Scratch& scratch) const {
    panels_.each(
        task,
        [&](int index) {
          scratch.keys.prepare(Matrix(call_.key, index));
          scratch.values.prepare(Matrix(call_.value, index).transposed());
        },
        [&](int index, Range queries) { attend(index, queries, scratch); });
  }

 private:
  void attend(int index, Range queries, const Scratch& scratch) const {
    const auto panel = [&](const hs_tensor& t) {
      return Matrix(t, index).some_rows(queries).transposed();
    };
    const auto scale = [](float* column, int rows, Floats factor) {
      for (int r = 0; r < rows; ++r, column += kPanel) store(column, load(column) * factor);
    };
    const int count = queries.size();
    gather(panel(call_.query), scratch.queries, kPanel);
    for (int c = 0; c < count; c += kLanes)
      scale(scratch.queries + c, depth_, broadcast(call_.scale));
    if (call_.mask.data) gather(panel(call_.mask), scratch.scores, kPanel);
    scratch.keys.multiply(scratch.queries, count, scratch.scores, call_.mask.data);
    Floats totals[2];
    for (int c = 0; c < count; c += kLanes)
      totals[c / kLanes] = exponentiate(scratch.scores + c, keys_, kPanel, -__FLT_MAX__).total;
    scratch.values.multiply(scratch.scores, count, scratch.result, false);
    // A total is at least 1 unless the query may see no key. That gives zeros, as in PyTorch.
    for (int c = 0; c < count; c += kLanes)
      scale(scratch.result + c, width_, 1.f / max(broadcast(0.5f), totals[c / kLanes]));
    scatter(scratch.result, kPanel, panel(call_.output));
  }

  const hs_attention& call_;
  Multiplier how_;
  int keys_, depth_, width_;
  StackPanels panels_;
};

// A task is one head. It finds the probabilities again, a panel of queries at a time, and keeps
// them and their gradients for the products over all the queries.
template <class Operand>
class AttentionGrad {
 public:
  struct Scratch {
    Operand keys, values, keys_across, queries_across, gradients_across;
    float *panel, *probabilities, *gradients, *result;
    float *all_probabilities, *all_gradients;  // [query][key]
  };

  AttentionGrad(const hs_attention_grad& call, Cores cores)
      : call_(call),
        of_(call.attention),
        how_(unfolded(cores.multiplier)),
        queries_(rows_of(of_.query)),
        keys_(rows_of(of_.key)),
        depth_(columns_of(of_.key)),
        width_(columns_of(of_.value)) {}

  int tasks() const { return stack_size(of_.query); }
  Scratch scratch(Arena& arena) const {
    return {{arena, keys_, depth_, how_},
            {arena, keys_, width_, how_},
            {arena, depth_, keys_, how_},
            {arena, depth_, queries_, how_},
            {arena, width_, queries_, how_},
            take_panel(arena, max(queries_, max(depth_, width_))),
            take_panel(arena, keys_),
            take_panel(arena, keys_),
            take_panel(arena, max(depth_, width_)),
            arena.take<float>(queries_ * odd_pitch(keys_)),
            arena.take<float>(queries_ * odd_pitch(keys_))};
  }

  void run(int head, const Scratch& s) const {
    s.keys.prepare(Matrix(of_.key, head));
    s.values.prepare(Matrix(of_.value, head));
    s.keys_across.prepare(Matrix(of_.key, head).transposed());
    s.queries_across.prepare(Matrix(of_.query, head).transposed());
    s.gradients_across.prepare(Matrix(of_.output, head).transposed());
    for (int panel = 0; panel * kPanel < queries_; ++panel)
      of_queries(head, block_of(queries_, kPanel, panel), s);
    for (int panel = 0; panel * kPanel < keys_; ++panel) {
      const Range keys = block_of(keys_, kPanel, panel);
      const auto write = [&](const Operand& left, float* right, const hs_tensor& to) {
        gather(square(right).some_columns(keys), s.panel, kPanel);
        left.multiply(s.panel, keys.size(), s.result, false);
        scatter(s.result, kPanel, Matrix(to, head).some_rows(keys).transposed());
      };
      write(s.queries_across, s.all_gradients, call_.key);
      write(s.gradients_across, s.all_probabilities, call_.value);
    }
  }

 private:
  Matrix square(float* values) const {
    return {{values, HS_FLOAT32, {1, 1, 1, 1, queries_, keys_}, {0, 0, 0, 0, odd_pitch(keys_), 1}},
            0};
  }

  void of_queries(int head, Range queries, const Scratch& s) const {
    const auto panel = [&](const Matrix& m) { return m.some_rows(queries).transposed(); };
    const int count = queries.size();
    gather(panel(Matrix(of_.query, head)), s.panel, kPanel);
    for (int c = 0; c < count; c += kLanes) {
      for (float* p = s.panel + c; p < s.panel + depth_ * kPanel; p += kPanel)
        store(p, load(p) * of_.scale);
    }
    s.keys.multiply(s.panel, count, s.probabilities, false);
    gather(panel(Matrix(of_.output, head)), s.panel, kPanel);
    s.values.multiply(s.panel, count, s.gradients, false);
    for (int c = 0; c < count; c += kLanes) {
      float *const p = s.probabilities + c, *const g = s.gradients + c;
      const Floats share = 1.f / exponentiate(p, keys_, kPanel, -__FLT_MAX__).total;
      Floats mean = {};
      for (int i = 0; i < keys_ * kPanel; i += kPanel) {
        store(p + i, load(p + i) * share);
        mean += load(p + i) * load(g + i);
      }
      for (int i = 0; i < keys_ * kPanel; i += kPanel)
        store(g + i, (load(g + i) - mean) * load(p + i) * of_.scale);
    }
    scatter(s.probabilities, kPanel, panel(square(s.all_probabilities)));
    scatter(s.gradients, kPanel, panel(square(s.all_gradients)));
    s.keys_across.multiply(s.gradients, count, s.result, false);
    scatter(s.result, kPanel, panel(Matrix(call_.query, head)));
  }

  const hs_attention_grad& call_;
  const hs_attention& of_;
  Multiplier how_;
  int queries_, keys_, depth_, width_;
};

}  // namespace
