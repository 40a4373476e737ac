// Sums over the pixels of an image: means, and the gradients of biases, gates and layer norms.
#pragma once

#include "patches.h"

namespace {

// How many parts to sum `values` in. It depends on the threads, and not on which is free.
inline int parts_for(Size pixels, Size values, int wanted) {
  return max(1, min(min(wanted, pixels), values / kTaskValues));
}

// Tasks are images x parts of their pixels.
class ChannelSums {
 public:
  ChannelSums(const hs_channel_sums& call, int threads)
      : call_(call),
        area_(call.input.height * call.input.width),
        parts_(parts_for(area_, Size{area_} * call.input.channels,
                         divide_up(4 * threads, call.input.batch))) {}

  int parts() const { return parts_; }
  int tasks() const { return parts_ * call_.input.batch; }
  float* scratch(Arena& arena) const { return arena.take<float>(padded()); }

  void run(int task, float* totals, float* result) const {
    const int n = task / parts_, channels = call_.input.channels;
    const Range part = share(area_, parts_, task % parts_);
    const Range pixels{n * area_ + part.begin, n * area_ + part.end};
    clear(totals, padded());
    with_type(call_.input, [&](auto x) {
      if (!call_.factor.data) return add<decltype(x), float, false>(pixels, totals);
      with_type(call_.factor, [&](auto f) { add<decltype(x), decltype(f), true>(pixels, totals); });
    });
    for (int c = 0; c < channels; c += kLanes)
      store(result + Size{n} * channels + c, load(totals + c) * call_.scale, Lanes(channels - c));
  }

 private:
  // Each run is summed by itself first, which keeps a long sum accurate.
  static constexpr int kRun = 8;

  Size padded() const { return round_up(call_.input.channels, kLanes); }

  template <class T, class U, bool Weighted>
  void add(Range pixels, float* totals) const {
    const hs_image input = call_.input, factor = call_.factor;
    const auto run = [&](auto count, int first) HS_LAMBDA {
      for (int c = 0; c < input.channels; c += kLanes) {
        const Lanes lanes(input.channels - c);
        Floats sum = {};
        HS_UNROLL
        for (int i = 0; i < count.value; ++i) {
          const Floats x = load(pixel_at<T>(input, first + i) + c, lanes);
          sum += Weighted ? x * load(pixel_at<U>(factor, first + i) + c, lanes) : x;
        }
        store(totals + c, load(totals + c) + sum);
      }
    };
    int pixel = pixels.begin;
    for (; pixel + kRun <= pixels.end; pixel += kRun) run(Constant<kRun>{}, pixel);
    for (; pixel < pixels.end; ++pixel) run(Constant<1>{}, pixel);
  }

  const hs_channel_sums& call_;
  int area_, parts_;
};

// It finds each pixel's statistics again, so only the input has to be kept.
class LayerNormGrad {
 public:
  LayerNormGrad(const hs_layer_norm_grad& call, int threads)
      : call_(call),
        padded_(round_up(call.input.channels, kLanes)),
        parts_(parts_for(pixels(call.input), Size{pixels(call.input)} * padded_, 4 * threads)) {}

  int parts() const { return parts_; }
  int tasks() const { return parts_; }
  float* scratch(Arena& arena) const { return arena.take<float>((2 + kRows) * padded_); }

  void run(int task, float* scratch, float* result) const {
    const Range part = share(pixels(call_.input), parts_, task);
    const int channels = call_.input.channels;
    clear(scratch, 2 * padded_);
    with_type(call_.input, [&](auto x) {
      int pixel = part.begin;
      for (; pixel + kRows <= part.end; pixel += kRows) rows<decltype(x), kRows>(pixel, scratch);
      for (; pixel < part.end; ++pixel) rows<decltype(x), 1>(pixel, scratch);
    });
    for (int c = 0; c < channels; c += kLanes) {
      store(result + c, load(scratch + c), Lanes(channels - c));
      store(result + channels + c, load(scratch + padded_ + c), Lanes(channels - c));
    }
  }

 private:
  static constexpr int kRows = 4;  // whose sums across the lanes are taken together

  template <class T, int Count>
  void rows(int first, float* sums) const {
    const hs_layer_norm_grad call = call_;
    const int channels = call.input.channels;
    const Size padded = padded_;
    float* const centred = sums + 2 * padded;
    const auto each = [&](auto body) HS_LAMBDA {
      for (int c = 0; c < channels; c += kLanes) {
        const Lanes lanes(channels - c);
        HS_UNROLL
        for (int r = 0; r < Count; ++r) body(r, c, lanes);
      }
    };
    const auto gradient = [&](int r, int c, Lanes lanes) HS_LAMBDA {
      return load(pixel_at<float>(call.gradient, first + r) + c, lanes);
    };
    // For each row: the sums of x and of weighted gradients, then of both times the centred x.
    Floats plain[kLanes] = {}, moments[kLanes] = {};
    each([&](int r, int c, Lanes lanes) HS_LAMBDA {
      const Floats x = load(pixel_at<T>(call.input, first + r) + c, lanes);
      store(centred + r * padded + c, x);
      plain[r] += x, plain[kRows + r] += gradient(r, c, lanes) * load(call.weight + c, lanes);
    });
    const Floats means = sum_each(plain) / float(channels);
    each([&](int r, int c, Lanes lanes) HS_LAMBDA {
      float* at = centred + r * padded + c;
      const Floats x = kLaneNumbers < channels - c ? load(at) - means[r] : Floats{};
      store(at, x);
      moments[r] += x * x;
      moments[kRows + r] += gradient(r, c, lanes) * load(call.weight + c, lanes) * x;
    });
    const Floats spreads = sum_each(moments) / float(channels);
    float gain[Count], tilt[Count];
    for (int r = 0; r < Count; ++r) {
      gain[r] = 1 / __builtin_sqrtf(spreads[r] + call.eps);
      tilt[r] = spreads[kRows + r] * gain[r];
    }
    each([&](int r, int c, Lanes lanes) HS_LAMBDA {
      const Floats g = gradient(r, c, lanes), x = load(centred + r * padded + c) * gain[r];
      store(sums + c, load(sums + c) + g * x);
      store(sums + padded + c, load(sums + padded + c) + g);
      Floats result = (g * load(call.weight + c, lanes) - means[kRows + r] - x * tilt[r]) * gain[r];
      if (call.addend.data) result += load(pixel_at<float>(call.addend, first + r) + c, lanes);
      store(pixel_at<float>(call.output, first + r) + c, result, lanes);
    });
  }

  const hs_layer_norm_grad& call_;
  int padded_, parts_;
};

}  // namespace
