// Convolution of very few channels, such as an image's three, in FP32: scaling so short a sum
// would cost more than integers save.
#pragma once

#include "pack.h"
#include "patches.h"
#include "writer.h"

namespace {

class NarrowConv {
  static constexpr int kPixels = kLanes > 8 ? 8 : 6;

 public:
  NarrowConv(const hs_conv& conv, int threads)
      : conv_(conv),
        lines_(conv.output.batch * conv.output.height),
        tasks_(task_count(lines_, divide_up(512, conv.output.width), threads)),
        line_length_((round_up(conv.output.width, kPixels) * conv.window.stride[1] +
                      conv.window.kernel[1] + conv.window.padding[1]) *
                         conv.input.channels +
                     2 * kLanes) {}

  int tasks() const { return tasks_; }
  float* scratch(Arena& arena) const {
    return arena.take<float>(conv_.window.kernel[0] * line_length_ + kLanes);
  }

  void run(int task, float* padded) const {
    const Range lines = share(lines_, tasks_, task);
    for (int line = lines.begin; line < lines.end; ++line) {
      with_type(conv_.input, [&](auto element) { read<decltype(element)>(line, padded); });
      with_writers(conv_, [&](auto writer_for) {
        for (int filter = 0; filter < conv_.output.channels; filter += kPanel) {
          if (conv_.output.channels - filter > kLanes) {
            convolve_line(line, filter, padded, writer_for(filter), writer_for(filter + kLanes));
          } else {
            convolve_line(line, filter, padded, writer_for(filter));
          }
        }
      });
    }
  }

 private:
  // The input lines under one output line, as floats with their padding.
  template <class T>
  void read(int line, float* padded) const {
    const hs_image& in = conv_.input;
    const hs_window& w = conv_.window;
    const int n = line / conv_.output.height, y = line % conv_.output.height;
    const int left = w.padding[1] * in.channels, length = in.width * in.channels;
    for (int ky = 0; ky < w.kernel[0]; ++ky, padded += line_length_) {
      const int iy = y * w.stride[0] - w.padding[0] + ky;
      if (iy < 0 || iy >= in.height) {
        clear(padded, line_length_);
        continue;
      }
      clear(padded, left);
      const T* source = pixel_at<T>(in, pixel_index(in, n, iy, 0));
      const int run = in.pitch == in.channels ? length : in.channels;
      for (int k = 0; k < length; k += run, source += in.pitch) widen(source, run, padded + left + k);
      clear(padded + left + length, line_length_ - left - length);
    }
  }

  template <class... Writers>
  __attribute__((noinline)) void convolve_line(int line, int filter, const float* padded,
                                               const Writers... writers) const {
    constexpr int kVectors = sizeof...(Writers);
    const int width = conv_.output.width, height = conv_.window.kernel[0];
    const int run = conv_.window.kernel[1] * conv_.input.channels;
    const Size step = conv_.window.stride[1] * conv_.input.channels;
    const Size vector_stride = PackFloat::vector_stride(conv_), line_length = line_length_;
    const float* first_weight = static_cast<const float*>(conv_.packed) + filter / kLanes * vector_stride;
    for (int x = 0; x < width; x += kPixels) {
      Floats sums[kPixels][kVectors] = {};
      const float* weight = first_weight;
      for (int ky = 0; ky < height; ++ky) {
        const float* in = padded + ky * line_length + x * step;
        for (const float* end = in + run; in != end; ++in, weight += kLanes) {
          const Floats w[2] = {load(weight), load(weight + (kVectors - 1) * vector_stride)};
          HS_UNROLL for (int p = 0; p < kPixels; ++p) {
            const Floats value = broadcast(in[p * step]);
            HS_UNROLL for (int v = 0; v < kVectors; ++v) sums[p][v] += value * w[v];
          }
        }
      }
      HS_UNROLL for (int p = 0; p < kPixels; ++p) {
        if (x + p >= width) break;
        int v = 0;
        (writers.write(Size{line} * width + x + p, sums[p][v++]), ...);
      }
    }
  }

  hs_conv conv_;
  int lines_, tasks_;
  Size line_length_;
};

}  // namespace
