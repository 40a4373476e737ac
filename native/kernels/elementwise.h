// Arithmetic on tensors with any strides. With one operand and no function it is a copy, which
// serves every transposition, repetition and change of type.
#pragma once

#include "activation.h"
#include "exponential.h"
#include "matrix.h"

namespace {

// Calls `body` with the function of two vectors that `code` stands for.
template <class Body>
HS_INLINE void with_arithmetic(int32_t code, Body body) {
  const auto by_lane = [&](auto function) HS_LAMBDA {
    body([=](Floats a, Floats b) {
      for (int i = 0; i < kLanes; ++i) a[i] = function(a[i], b[i]);
      return a;
    });
  };
  switch (code) {
    case HS_SUM:
      return body([](Floats a, Floats b) { return a + b; });
    case HS_DIFFERENCE:
      return body([](Floats a, Floats b) { return a - b; });
    case HS_PRODUCT:
      return body([](Floats a, Floats b) { return a * b; });
    case HS_QUOTIENT:
      return body([](Floats a, Floats b) { return a / b; });
    case HS_MAX:
      return body([](Floats a, Floats b) { return maximum(a, b); });
    case HS_MIN:
      return body([](Floats a, Floats b) { return minimum(a, b); });
    case HS_PRELU:
      return body([](Floats a, Floats b) { return a > 0 ? a : a * b; });
    case HS_POWER:
      return by_lane([](float a, float b) { return __builtin_powf(a, b); });
    case HS_ABS:
      return body([](Floats a, Floats) { return Floats(Ints(a) & INT32_MAX); });
    case HS_SQRT:
      return body([](Floats a, Floats) { return sqrt(a); });
    case HS_EXP:
      return body([](Floats a, Floats) { return exp(a); });
    case HS_LOG:
      return by_lane([](float a, float) { return __builtin_logf(a); });
    case HS_ERF:
      return by_lane([](float a, float) { return __builtin_erff(a); });
    case HS_SIN:
      return by_lane([](float a, float) { return __builtin_sinf(a); });
    case HS_COS:
      return by_lane([](float a, float) { return __builtin_cosf(a); });
    case HS_FLOOR:
      return by_lane([](float a, float) { return __builtin_floorf(a); });
  }
}

// An image's few planes into pixels, without the transposition of whole, mostly empty tiles.
class Interleave {
 public:
  static constexpr int kMostPlanes = 4;

  static bool serves(const hs_elementwise& call) {
    const Matrix from(call.left, 0), to(call.output, 0);
    const bool copies = call.function == HS_COPY && !call.addend.data && !call.activation.function;
    return copies && !from.half && !to.half && to.columns <= kMostPlanes && from.row_stride == 1 &&
           to.column_stride == 1 && to.row_stride == to.columns;
  }

  Interleave(const hs_elementwise& call, int threads)
      : call_(call), tiles_(call.output, kTileValues / kMostPlanes, kMostPlanes, threads) {}

  int tasks() const { return tiles_.tasks(); }
  NoScratch scratch(Arena&) const { return {}; }

  void run(int task, NoScratch) const {
    const int planes = columns_of(call_.output);
    Ints pixel[kMostPlanes], plane[kMostPlanes];  // of each lane of the vectors that are stored
    for (int i = 0; i < planes * kLanes; ++i)
      pixel[i / kLanes][i % kLanes] = i / planes, plane[i / kLanes][i % kLanes] = i % planes;
    tiles_.each(task, [&](int index, Range rows, Range) {
      const Matrix from = Matrix(call_.left, index).some_rows(rows);
      const float* source = reinterpret_cast<const float*>(from.data);
      float* out = reinterpret_cast<float*>(Matrix(call_.output, index).some_rows(rows).data);
      for (int r = 0; r < from.rows; r += kLanes) {
        const int count = min(kLanes, from.rows - r) * planes;
        for (int j = 0; j * kLanes < count; ++j) {
          Floats v = {};
          for (int p = 0; p < planes; ++p) {
            const Floats values = load(source + p * from.column_stride + r, Lanes(from.rows - r));
            v = plane[j] == p ? permute(values, pixel[j]) : v;
          }
          store(out + r * planes + j * kLanes, v, Lanes(count - j * kLanes));
        }
      }
    });
  }

 private:
  const hs_elementwise& call_;
  StackTiles tiles_;
};

class Elementwise {
 public:
  struct Scratch {
    float *values, *operand;
  };

  Elementwise(const hs_elementwise& call, int threads)
      : call_(call),
        tiles_(call.output, kTileValues / round_up(width(), kLanes), width(), threads) {}

  int tasks() const { return tiles_.tasks(); }
  Scratch scratch(Arena& arena) const {
    return {arena.take<float>(tiles_.values()), arena.take<float>(tiles_.values())};
  }

  void run(int task, Scratch scratch) const {
    const int pitch = tiles_.pitch();
    tiles_.each(task, [&](int index, Range rows, Range columns) {
      // A narrower last tile is packed tighter, so that no stale value takes part.
      const int used = min(pitch, round_up(columns.size(), kLanes)), count = rows.size() * used;
      float *const x = scratch.values, *const y = scratch.operand;
      const auto tile = [&](const hs_tensor& t) { return Matrix(t, index).part(rows, columns); };
      const auto combine = [&](int32_t function, const hs_tensor& other) {
        const float* second = other.data ? (gather(tile(other), y, used), y) : x;
        with_arithmetic(function, [&](auto f) {
          for (int i = 0; i < count; i += kLanes) store(x + i, f(load(x + i), load(second + i)));
        });
      };
      gather(tile(call_.left), x, used);
      const bool chain = call_.function == HS_CHAIN;
      if (chain) {
        gather(tile(call_.right.data ? call_.right : call_.left), y, used);
        with_activation(call_.activation, call_.right.type == HS_FLOAT16, [&](auto f) {
          for (int i = 0; i < count; i += kLanes)
            store(x + i, load(x + i) * f.derivative(load(y + i)));
        });
      } else if (call_.function != HS_COPY) {
        combine(call_.function, call_.right);
      }
      if (call_.addend.data) combine(HS_SUM, call_.addend);
      if (call_.activation.function != HS_LINEAR && !chain) {
        with_activation(call_.activation, call_.output.type == HS_FLOAT16, [&](auto f) {
          for (int i = 0; i < count; i += kLanes) store(x + i, f(load(x + i)));
        });
      }
      scatter(x, used, tile(call_.output));
    });
  }

 private:
  // An operand that has to be transposed needs tiles that are two vectors high.
  int width() const {
    const auto crosses = [](const hs_tensor& t) { return t.data && t.strides[HS_RANK - 1] > 1; };
    const bool square =
        rows_of(call_.output) > 1 && (crosses(call_.left) || crosses(call_.right) ||
                                      crosses(call_.addend) || crosses(call_.output));
    return min(columns_of(call_.output), square ? kTileValues / (2 * kLanes) : kTileValues);
  }

  const hs_elementwise& call_;
  StackTiles tiles_;
};

}  // namespace
