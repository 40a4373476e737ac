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
  struct Scratch {
    float* lines;  // [kernel row][plane]: the input under one output line, with its padding
    int* offsets;  // where each term of the first output pixel lies in them
  };

  NarrowConv(const hs_conv& conv, int threads)
      : conv_(conv),
        lines_(conv.output.batch * conv.output.height),
        tasks_(task_count(lines_, divide_up(512, conv.output.width), threads)),
        planes_(conv.planar ? conv.input.channels : 1),
        cell_(conv.input.channels / planes_),
        line_length_(round_up((round_up(conv.output.width, kPixels) * conv.window.stride[1] +
                               conv.window.kernel[1] + conv.window.padding[1]) *
                                  cell_,
                              kLanes) +
                     2 * kLanes) {}

  int tasks() const { return tasks_; }
  Scratch scratch(Arena& arena) const {
    return {arena.take<float>(conv_.window.kernel[0] * planes_ * line_length_ + kLanes),
            arena.take<int>(PackFloat::depth(conv_))};
  }

  void run(int task, Scratch scratch) const {
    const int channels = conv_.input.channels, across = conv_.window.kernel[1];
    for (int term = 0; term < PackFloat::depth(conv_); ++term) {
      const int c = term % channels, kx = term / channels % across, ky = term / channels / across;
      scratch.offsets[term] = (ky * planes_ + c / cell_) * line_length_ + kx * cell_ + c % cell_;
    }
    const Range lines = share(lines_, tasks_, task);
    for (int line = lines.begin; line < lines.end; ++line) {
      with_type(conv_.input, [&](auto element) { read<decltype(element)>(line, scratch.lines); });
      with_writers(conv_, [&](auto writer_for) {
        for (int filter = 0; filter < conv_.output.channels; filter += kPanel) {
          if (conv_.output.channels - filter > kLanes) {
            convolve_line(line, filter, scratch, writer_for(filter), writer_for(filter + kLanes));
          } else {
            convolve_line(line, filter, scratch, writer_for(filter));
          }
        }
      });
    }
  }

 private:
  template <class T>
  void read(int line, float* padded) const {
    hs_image in = conv_.input;
    if (conv_.planar) in.pitch = 1;
    const hs_window& w = conv_.window;
    const int n = line / conv_.output.height, y = line % conv_.output.height;
    const int left = w.padding[1] * cell_, length = in.width * cell_;
    const int run = in.pitch == cell_ ? length : cell_;
    for (int i = 0; i < w.kernel[0] * planes_; ++i, padded += line_length_) {
      const int iy = y * w.stride[0] - w.padding[0] + i / planes_;
      if (iy < 0 || iy >= in.height) {
        clear(padded, line_length_);
        continue;
      }
      clear(padded, left);
      const T* source = pixel_at<T>(in, pixel_index(in, n * planes_ + i % planes_, iy, 0));
      for (int k = 0; k < length; k += run, source += in.pitch)
        widen(source, run, padded + left + k);
      clear(padded + left + length, line_length_ - left - length);
    }
  }

  template <class... Writers>
  __attribute__((noinline)) void convolve_line(int line, int filter, Scratch scratch,
                                               const Writers... writers) const {
    constexpr int kVectors = sizeof...(Writers);
    const int width = conv_.output.width, terms = PackFloat::depth(conv_);
    const Size step = conv_.window.stride[1] * cell_;
    const Size vector_stride = PackFloat::vector_stride(conv_);
    const float* first_weight =
        static_cast<const float*>(conv_.packed) + filter / kLanes * vector_stride;
    for (int x = 0; x < width; x += kPixels) {
      Floats sums[kPixels][kVectors] = {};
      const float* weight = first_weight;
      const float* starts[kPixels];
    HS_UNROLL for (int p = 0; p < kPixels; ++p) {
        starts[p] = scratch.lines + (x + p) * step;
        asm("" : "+r"(starts[p]));  // one register each, or GCC recomputes them for every term
      }
      for (int term = 0; term < terms; ++term, weight += kLanes) {
        const Size offset = scratch.offsets[term];
        const Floats w[2] = {load(weight), load(weight + (kVectors - 1) * vector_stride)};
        HS_UNROLL for (int p = 0; p < kPixels; ++p) {
          const Floats value = broadcast(starts[p][offset]);
          HS_UNROLL for (int v = 0; v < kVectors; ++v) sums[p][v] += value * w[v];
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
  int lines_, tasks_, planes_, cell_;
  Size line_length_;
};

}  // namespace
