// The last stage of every convolution: bias, activation, residual and the store.
#pragma once

#include "activation.h"

namespace {

// Filters are worked on in panels of this many.
constexpr int kPanel = 2 * kLanes;

// One panel of consecutive pixels, `step` elements apart. Its second vector is `apart` further on.
template <class T>
struct Strip {
  T* data;
  Size step = kPanel, apart = kLanes;
};

// From each store to the place whose cache line is asked for meanwhile. A panel's stores are a line
// apiece and far apart, so no hardware prefetcher follows them, and the line's last owner is often
// another core. 48 pixels take about as long as a line does from there.
struct Next {
  Size pixels = 48;
  int filters = 0;
};

template <class Function>
HS_INLINE Function make_function(hs_activation, Floats /* slopes */) {
  return {};
}
template <>
HS_INLINE Leaky make_function(hs_activation, Floats slopes) {
  return {slopes};
}
template <>
HS_INLINE Gelu make_function(hs_activation activation, Floats) {
  return Gelu(activation.function);
}
template <>
HS_INLINE AnyFunction make_function(hs_activation activation, Floats) {
  return {activation};
}

// Takes FP32 sums from the first-level cache to their place. Its loops are out of line and chosen
// once, so no kernel is compiled again for each activation.
class Writer {
 public:
  // `type` is that of what it writes.
  Writer(const hs_conv& conv, int type) : conv_(conv) {
    const hs_activation activation = conv.activation;
    const auto choose = [&](auto element) {
      using T = decltype(element);
      switch (activation.function) {
        case HS_LINEAR:
          return loops_for<T, Identity>();
        case HS_LEAKY:
          return loops_for<T, Leaky>();
        case HS_RELU6:
          return loops_for<T, Relu6>();
        case HS_HARDSWISH:
          return loops_for<T, HardSwish>();
        case HS_SWISH:
          return loops_for<T, QuickSwish>();
        case HS_GELU:
        case HS_GELU_ERF:
          return loops_for<T, Gelu>();
        default:
          return loops_for<T, AnyFunction>();
      }
    };
    loops_ = type == HS_FLOAT16 ? choose(Half{}) : choose(float{});
    bytes_ = type == HS_FLOAT16 ? 2 : 4;
  }
  explicit Writer(const hs_conv& conv) : Writer(conv, conv.output.type) {}

  // To `count` pixels of the output from `pixel` on, and up to `most` filters from `filter` on.
  // If `totals` is not null, the results are added to it, lane by lane.
  HS_INLINE void write(int filter, Size pixel, int count, Strip<const float> sums, Next next = {},
                       int most = kPanel, float* totals = nullptr) const {
    const auto at = [&](const hs_image& image) HS_LAMBDA {
      return static_cast<char*>(image.data) + (pixel * image.pitch + filter) * bytes_;
    };
    const char* residual = conv_.residual.data ? at(conv_.residual) : nullptr;
    finish({sums, {at(conv_.output), conv_.output.pitch}, residual, totals, filter, count, next},
           most);
  }

  // To other memory than the output, without the residual.
  HS_INLINE void write_to(Strip<float> out, int filter, int count, Strip<const float> sums) const {
    const Strip<char> bytes{reinterpret_cast<char*>(out.data), out.step, out.apart};
    finish({sums, bytes, nullptr, nullptr, filter, count, {0, 0}}, kPanel);
  }

 private:
  struct Run {
    Strip<const float> sums;
    Strip<char> out;
    const char* residual;
    float* totals;
    int filter, count;
    Next next;
  };
  using Loop = void (*)(const hs_conv&, const Run&);
  struct Loops {
    Loop two, one, ragged;
  };

  template <class T, class Function>
  static Loops loops_for() {
    return {loop<T, Function, 2, true>, loop<T, Function, 1, !kFreeMasks>,
            loop<T, Function, 1, false>};
  }

  HS_INLINE void finish(Run run, int most) const {
    int left = min(most, conv_.output.channels - run.filter);
    if (HS_LIKELY(left == kPanel)) return loops_.two(conv_, run);
    if (left >= kLanes) {
      loops_.one(conv_, run);
      run.sums.data += run.sums.apart, run.out.data += run.out.apart * bytes_;
      if (run.residual) run.residual += kLanes * bytes_;
      if (run.totals) run.totals += kLanes;
      run.filter += kLanes, left -= kLanes;
    }
    if (left) loops_.ragged(conv_, run);
  }

  template <class T, class Function, int Vectors, bool Whole>
  static void loop(const hs_conv& conv, const Run& run) {
    const Lanes lanes(Whole ? kLanes : conv.output.channels - run.filter);
    const auto per_filter = [&](const float* list, int v, float otherwise) HS_LAMBDA {
      return list ? load(list + run.filter + v * kLanes, lanes) : broadcast(otherwise);
    };
    const auto function_for = [&](int v) HS_LAMBDA {
      return make_function<Function>(conv.activation,
                                     per_filter(conv.slopes, v, conv.activation.slope));
    };
    constexpr float kScale = kInputScaleOf<Function>;
    const Function functions[2] = {function_for(0), function_for(Vectors - 1)};
    const Floats biases[2] = {per_filter(conv.bias, 0, 0) * kScale,
                              per_filter(conv.bias, Vectors - 1, 0) * kScale};
    const Strip<const float> sums = run.sums;
    const Size step = run.out.step, apart = run.out.apart;
    const Size ahead = run.next.pixels * step + run.next.filters;
    // By value, or every store would make the compiler read them again.
    const auto each = [=](auto last_stage, auto next) HS_LAMBDA {
      T* out = reinterpret_cast<T*>(run.out.data);
      for (const float* in = sums.data, *end = in + run.count * sums.step; in != end;
           in += sums.step, out += step, next()) {
        __builtin_prefetch(out + ahead, 1);
        HS_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Floats value =
              last_stage(v, functions[v](load(in + v * sums.apart) * kScale + biases[v]));
          store(out + v * apart, value, lanes);
        }
      }
    };
    if (run.residual) {
      const T* residual = reinterpret_cast<const T*>(run.residual);
      const Size pitch = conv.residual.pitch, early = run.next.pixels * pitch + run.next.filters;
      const bool linear = conv.after.function == HS_LINEAR;
      const Leaky after{broadcast(conv.after.slope)};
      each(
          [&](int v, Floats value) HS_LAMBDA {
            value += load(residual + v * kLanes, lanes);
            return linear ? value : after(value);
          },
          [&]() HS_LAMBDA { __builtin_prefetch((residual += pitch) + early); });
    } else if (float* const totals = run.totals) {
      Floats added[Vectors] = {};
      each([&](int v, Floats value) HS_LAMBDA { return added[v] += value, value; }, [] {});
      HS_UNROLL
      for (int v = 0; v < Vectors; ++v)
        store(totals + v * kLanes, load(totals + v * kLanes) + added[v]);
    } else {
      each([](int, Floats value) HS_LAMBDA { return value; }, [] {});
    }
  }

  const hs_conv& conv_;
  Loops loops_;
  Size bytes_;
};

// One group of a grouped convolution, as a convolution of its own.
inline hs_conv group_of(hs_conv conv, int group) {
  if (conv.groups == 1) return conv;
  conv.input = group_of(conv.input, conv.groups, group);
  conv.output = group_of(conv.output, conv.groups, group);
  conv.residual = group_of(conv.residual, conv.groups, group);
  if (conv.bias) conv.bias += group * conv.output.channels;
  if (conv.slopes) conv.slopes += group * conv.output.channels;
  conv.groups = 1;
  return conv;
}

}  // namespace
