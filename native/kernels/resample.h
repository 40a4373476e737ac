// Each output pixel as a weighted sum of the input's rows and columns that tables name: resizing,
// borders, mean pooling, and the gradient of each.
#pragma once

#include "patches.h"
#include "pixelwise.h"

namespace {

class Resample : public ByLines {
 public:
  Resample(const hs_resample& call, int threads)
      : ByLines(call.output, threads, call.row_taps),
        call_(call),
        padded_(round_up(call.input.channels, kLanes)) {}

  float* scratch(Arena& arena) const { return arena.take<float>(call_.input.width * padded_); }

  void run(int task, float* blended) const {
    each_line(task, call_.input, call_.output, [&](auto in, auto out, int line) {
      using In = decltype(in);
      using Out = decltype(out);
      const hs_image& from = call_.input;
      const hs_tap* rows = call_.rows + line % call_.output.height * call_.row_taps;
      const In* image = pixel_at<In>(from, pixel_index(from, line / call_.output.height, 0, 0));
      const Size down = Size{from.width} * from.pitch;
      Out* result = pixel_at<Out>(call_.output, Size{line} * call_.output.width);
      if (call_.row_taps == 1 && rows->weight == 1) {
        return across(image + rows->source * down, from.pitch, result);
      }
      with_taps(rows, call_.row_taps, down, [&](auto blend) HS_LAMBDA {
        for (int x = 0; x < from.width; ++x)
          blend(image + Size{x} * from.pitch, blended + x * padded_);
      });
      across(blended, padded_, result);
    });
  }

 private:
  template <class In, class Out>
  void across(const In* line, Size pitch, Out* out) const {
    const hs_tap* taps = call_.columns;
    for (int x = 0; x < call_.output.width; ++x, taps += call_.column_taps) {
      with_taps(taps, call_.column_taps, pitch,
                [&](auto blend) HS_LAMBDA { blend(line, out + Size{x} * call_.output.pitch); });
    }
  }

  // Calls `body` with a function from the first of the pixels, `step` apart, to their weighted sum.
  // The counts of nearest and bilinear doubling, and of their gradients, are unrolled.
  template <class Body>
  HS_INLINE void with_taps(const hs_tap* taps, int most, Size step, Body body) const {
    const int channels = call_.input.channels;
    const Size ahead = Size{8} * call_.output.pitch;
    int count = 0;
    // A weight of zero takes no part, or infinity would become NaN.
    while (count < most && taps[count].weight != 0) ++count;
    const auto by_vector = [&](auto sum) HS_LAMBDA {
      body([&](const auto* first, auto* out) HS_LAMBDA {
        for (int c = 0; c < channels; c += kLanes) {
          const Lanes lanes(channels - c);
          __builtin_prefetch(out + c + ahead, 1);
          store(out + c, sum(first + c, lanes), lanes);
        }
      });
    };
    const auto unrolled = [&](auto fixed) HS_LAMBDA {
      Floats weights[fixed.value];
      Size places[fixed.value];
      HS_UNROLL
      for (int i = 0; i < fixed.value; ++i)
        weights[i] = broadcast(taps[i].weight), places[i] = taps[i].source * step;
      by_vector([&](const auto* first, Lanes lanes) HS_LAMBDA {
        Floats sum = load(first + places[0], lanes) * weights[0];
        HS_UNROLL
        for (int i = 1; i < fixed.value; ++i) sum += load(first + places[i], lanes) * weights[i];
        return sum;
      });
    };
    if (count == 1) return unrolled(Constant<1>{});
    if (count == 2) return unrolled(Constant<2>{});
    if (count == 4) return unrolled(Constant<4>{});
    by_vector([&](const auto* first, Lanes lanes) HS_LAMBDA {
      Floats sum = {};
      for (int i = 0; i < count; ++i)
        sum += load(first + taps[i].source * step, lanes) * taps[i].weight;
      return sum;
    });
  }

  const hs_resample& call_;
  Size padded_;
};

}  // namespace
