// Convolution of very few channels or filters, such as a first layer, in FP32: scaling the input
// would cost more than integers save.
#pragma once

#include "pack.h"
#include "patches.h"
#include "writer.h"

namespace {

class NarrowConv {
  static constexpr int kPixels = kLanes > 8 ? 8 : 6;

 public:
  struct Scratch {
    float* lines;  // [kernel row][plane]: the input under one output line, with its padding
    int* offsets;  // where each term of the first output pixel lies in them
  };

  NarrowConv(const hs_conv& conv, int threads)
      : conv_(conv),
        flat_(is_pointwise(conv.window) && !conv.planar),
        width_(flat_ ? round_up(divide_up(2048, conv.input.channels), kPixels) : conv.output.width),
        lines_(divide_up(pixels(conv.output), width_)),
        tasks_(task_count(lines_,
                          divide_up(65536, Size{width_} * PackFloat::depth(conv) *
                                               max(conv.output.channels, kLanes)),
                          threads)),
        planes_(conv.planar ? conv.input.channels : 1),
        cell_(conv.input.channels / planes_),
        line_length_(2 * kLanes +
                     round_up(cell_ * (round_up(width_, kPixels) * conv.window.stride[1] +
                                       conv.window.kernel[1] + conv.window.padding[1]),
                              kLanes)) {}

  int tasks() const { return tasks_; }
  Scratch scratch(Arena& arena) const {
    return {arena.take<float>(conv_.window.kernel[0] * planes_ * line_length_ + kLanes),
            arena.take<int>(PackFloat::depth(conv_))};
  }

  void run(int task, Scratch scratch) const {
    int* offset = scratch.offsets;
    for (int ky = 0; ky < conv_.window.kernel[0]; ++ky) {
      for (int kx = 0; kx < conv_.window.kernel[1]; ++kx) {
        for (int c = 0; c < conv_.input.channels; ++c) {
          *offset++ =
              ky * planes_ * line_length_ + kx * cell_ + (conv_.planar ? c * line_length_ : c);
        }
      }
    }
    const Range lines = share(lines_, tasks_, task);
    for (int line = lines.begin; line < lines.end; ++line) {
      const Range outputs{line * width_, int(min(pixels(conv_.output), (line + 1) * width_))};
      with_type(conv_.input,
                [&](auto element) { read<decltype(element)>(line, outputs, scratch.lines); });
      with_writers(conv_, [&](auto writer_for) {
        for (int filter = 0; filter < conv_.output.channels; filter += kPanel) {
          if (conv_.output.channels - filter > kLanes) {
            convolve_line(outputs, filter, scratch, writer_for(filter),
                          writer_for(filter + kLanes));
          } else {
            convolve_line(outputs, filter, scratch, writer_for(filter));
          }
        }
      });
    }
  }

 private:
  template <class T>
  void read(int line, Range outputs, float* padded) const {
    hs_image in = conv_.input;
    if (conv_.planar) in.pitch = 1;
    if (flat_) return read_run(pixel_at<T>(in, outputs.begin), in.pitch, outputs.size(), 0, padded);
    const hs_window& w = conv_.window;
    const int n = line / conv_.output.height, y = line % conv_.output.height;
    for (int ky = 0; ky < w.kernel[0]; ++ky) {
      const int iy = y * w.stride[0] - w.padding[0] + ky;
      const int count = iy < 0 || iy >= in.height ? 0 : in.width;
      for (int plane = 0; plane < planes_; ++plane, padded += line_length_) {
        const T* source = pixel_at<T>(in, pixel_index(in, n * planes_ + plane, iy, 0));
        read_run(source, in.pitch, count, w.padding[1], padded);
      }
    }
  }

  template <class T>
  void read_run(const T* source, int pitch, int count, int padding, float* padded) const {
    const int left = padding * cell_, length = count * cell_, run = pitch == cell_ ? length : cell_;
    clear(padded, left);
    for (int k = 0; k < length; k += run, source += pitch) widen(source, run, padded + left + k);
    clear(padded + left + length, line_length_ - left - length);
  }

  template <class... Writers>
  __attribute__((noinline)) void convolve_line(Range outputs, int filter, Scratch scratch,
                                               const Writers... writers) const {
    constexpr int kVectors = sizeof...(Writers);
    const int width = outputs.size(), terms = PackFloat::depth(conv_);
    const Size step = conv_.window.stride[1] * cell_;
    const Size vector_stride = PackFloat::vector_stride(conv_);
    const float* first_weight =
        static_cast<const float*>(conv_.packed) + filter / kLanes * vector_stride;
    for (int x = 0; x < width; x += kPixels) {
      Floats sums[kPixels][kVectors] = {};
      const float* weight = first_weight;
      const float* starts[kPixels];
      HS_UNROLL
      for (int p = 0; p < kPixels; ++p) {
        starts[p] = scratch.lines + (x + p) * step;
        asm("" : "+r"(starts[p]));  // one register each, or GCC recomputes them for every term
      }
      for (int term = 0; term < terms; ++term, weight += kLanes) {
        const Size offset = scratch.offsets[term];
        const Floats w[2] = {load(weight), load(weight + (kVectors - 1) * vector_stride)};
        HS_UNROLL
        for (int p = 0; p < kPixels; ++p) {
          const Floats value = broadcast(starts[p][offset]);
          HS_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[p][v] += value * w[v];
        }
      }
      HS_UNROLL
      for (int p = 0; p < kPixels; ++p) {
        if (x + p >= width) break;
        int v = 0;
        (writers.write(outputs.begin + x + p, sums[p][v++]), ...);
      }
    }
  }

  hs_conv conv_;
  bool flat_;  // pointwise, so that any run of pixels can serve as a line
  int width_, lines_, tasks_, planes_, cell_;
  Size line_length_;
};

}  // namespace
