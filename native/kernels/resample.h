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
      for (int x = 0; x < from.width; ++x)
        blend(image + Size{x} * from.pitch, down, rows, call_.row_taps, blended + x * padded_);
      across(blended, padded_, result);
    });
  }

 private:
  template <class In, class Out>
  void across(const In* line, Size pitch, Out* out) const {
    const hs_tap* taps = call_.columns;
    for (int x = 0; x < call_.output.width; ++x, taps += call_.column_taps)
      blend(line, pitch, taps, call_.column_taps, out + Size{x} * call_.output.pitch);
  }

  template <class In, class Out>
  HS_INLINE void blend(const In* first, Size step, const hs_tap* taps, int count, Out* out) const {
    const int channels = call_.input.channels;
    if (sizeof(In) == sizeof(Out) && count == 1 && taps->weight == 1) {
      return void(__builtin_memcpy(out, first + taps->source * step, channels * sizeof(Out)));
    }
    for (int c = 0; c < channels; c += kLanes) {
      const Lanes lanes(channels - c);
      Floats sum = {};
      // A weight of zero takes no part, or infinity would become NaN.
      for (const hs_tap* tap = taps; tap < taps + count && tap->weight != 0; ++tap)
        sum += load(first + tap->source * step + c, lanes) * tap->weight;
      store(out + c, sum, lanes);
    }
  }

  const hs_resample& call_;
  Size padded_;
};

}  // namespace
