// Convolution of very few channels or filters, such as a first layer, in FP32: scaling the input
// would cost more than integers save.
#pragma once

#include "pack.h"
#include "patches.h"
#include "writer.h"

namespace {

// The same run of bytes in each of several planes, to fetch a little at a time.
struct Ahead {
  HS_INLINE void fetch(Size bytes) {
    for (bytes = min(bytes, left); bytes > 0;
         bytes -= kCacheLine, left -= kCacheLine, next += kCacheLine) {
      for (int plane = 0; plane < planes; ++plane) __builtin_prefetch(next + plane * apart, 0, 2);
    }
  }

  const char* next;
  Size left, apart;
  int planes;
};

// The input under one line of output, as floats with their padding.
class NarrowLines {
 public:
  struct Scratch {
    float* values;  // [kernel row][plane]
    int* offsets;   // where each term of the line's first pixel lies in them
  };

  NarrowLines(const hs_image& input, const hs_image& output, const hs_window& window, bool planar)
      : input_(input),
        output_(output),
        window_(window),
        flat_(is_pointwise(window) && !planar),
        // A pointwise line can be any run of pixels. It leaves most of the cache to the weights.
        width_(flat_ ? round_up(divide_up(kL1Floats / 4, input.channels), kNarrowPixels)
                     : output.width),
        planes_(planar ? input.channels : 1),
        cell_(input.channels / planes_) {
    if (planar) input_.pitch = 1;
    const Size cells =
        (width_ + 2 * kNarrowPixels) * window.stride[1] + window.kernel[1] + window.padding[1];
    length_ = round_up(cells * cell_, kLanes) + 2 * kLanes;
  }

  int count() const { return divide_up(pixels(output_), width_); }
  int terms() const { return taps(window_) * input_.channels; }
  Size products_in_line() const { return Size{width_} * terms() * max(output_.channels, kLanes); }
  // Three taps across with a stride of 2, on planes.
  bool is_usual_stem() const {
    return cell_ == 1 && window_.kernel[1] == 3 && window_.stride[1] == 2;
  }
  // From one output pixel's terms to the next one's.
  Size step() const { return window_.stride[1] * cell_; }

  Scratch scratch(Arena& arena) const {
    return {arena.take<float>(window_.kernel[0] * planes_ * length_ + kLanes),
            arena.take<int>(terms())};
  }

  // What the line after `outputs` will read for the first time.
  HS_INLINE Ahead ahead_of(Range outputs) const {
    if (flat_) return {};
    const int line = outputs.begin / width_, n = line / output_.height;
    const int first =
        line % output_.height * window_.stride[0] - window_.padding[0] + window_.kernel[0];
    const Size pixel = Size{input_.pitch} * element_bytes(input_), row = input_.width * pixel;
    const int rows = first < 0 ? 0 : max(0, min(window_.stride[0], input_.height - first));
    return {
        static_cast<const char*>(input_.data) + (Size{n} * planes_ * input_.height + first) * row,
        rows * row, input_.height * row, planes_};
  }

  // Calls body(output pixels) after reading each line.
  template <class Body>
  void each(Range lines, Scratch scratch, Body body) const {
    int* offset = scratch.offsets;
    for (int ky = 0; ky < window_.kernel[0]; ++ky) {
      for (int kx = 0; kx < window_.kernel[1]; ++kx) {
        for (int c = 0; c < input_.channels; ++c) {
          *offset++ = ky * planes_ * length_ + kx * cell_ + (planes_ > 1 ? c * length_ : c);
        }
      }
    }
    for (int line = lines.begin; line < lines.end; ++line) {
      const Range outputs{line * width_, int(min(pixels(output_), (line + 1) * width_))};
      with_type(input_,
                [&](auto element) { read<decltype(element)>(line, outputs, scratch.values); });
      body(outputs);
    }
  }

 private:
  template <class T>
  void read(int line, Range outputs, float* padded) const {
    if (flat_) return read_run(pixel_at<T>(input_, outputs.begin), outputs.size(), padded);
    const int n = line / output_.height, y = line % output_.height;
    for (int ky = 0; ky < window_.kernel[0]; ++ky) {
      const int iy = y * window_.stride[0] - window_.padding[0] + ky;
      const int count = iy < 0 || iy >= input_.height ? 0 : input_.width;
      for (int plane = 0; plane < planes_; ++plane, padded += length_) {
        read_run(pixel_at<T>(input_, pixel_index(input_, n * planes_ + plane, iy, 0)), count,
                 padded);
      }
    }
  }

  template <class T>
  void read_run(const T* source, int count, float* padded) const {
    const int left = window_.padding[1] * cell_, values = count * cell_;
    const int run = input_.pitch == cell_ ? values : cell_;
    clear(padded, left);
    for (int k = 0; k < values; k += run, source += input_.pitch)
      widen(source, run, padded + left + k);
    clear(padded + left + values, length_ - left - values);
  }

  hs_image input_, output_;
  hs_window window_;
  bool flat_;  // pointwise, so that any run of pixels can serve as a line
  int width_, planes_, cell_;
  Size length_;
};

// One register for each pointer. GCC would otherwise work them all out again in the inner loop.
template <int N, class Make>
HS_INLINE void pin_pointers(const float* (&pointers)[N], Make make) {
  HS_UNROLL
  for (int i = 0; i < N; ++i) {
    pointers[i] = make(i);
    asm("" : "+r"(pointers[i]));
  }
}

class NarrowConv {
 public:
  struct Scratch {
    NarrowLines::Scratch lines;
    float* peaks;  // [pooled pixel][filter], of the upper of two lines
  };

  NarrowConv(const hs_conv& conv, int threads)
      : conv_(conv),
        full_(unpooled(conv)),
        lines_(conv.input, full_, conv.window, conv.planar),
        units_(conv.pooled ? conv.output.batch * conv.output.height : lines_.count()),
        tasks_(task_count(units_, divide_up(kTaskProducts, lines_.products_in_line()), threads)),
        filters_(round_up(conv.output.channels, kLanes)) {}

  int tasks() const { return tasks_; }
  Scratch scratch(Arena& arena) const {
    return {lines_.scratch(arena),
            arena.take<float>(conv_.pooled ? conv_.output.width * filters_ : 0)};
  }

  void run(int task, Scratch scratch) const {
    const Range units = share(units_, tasks_, task);
    const Range lines{first_line(units.begin), first_line(units.end)};
    const Writer writer(conv_);
    lines_.each(lines, scratch.lines, [&](Range line) {
      Ahead ahead = lines_.ahead_of(line);
      const Size pace = divide_up(ahead.left * kNarrowPixels, line.size());
      for (int x = 0; x < line.size(); x += kBatchPixels) {
        const Range some{x, int(min(line.size(), x + kBatchPixels))};
        for (int filter = 0; filter < filters_; filter += kPanel) {
          float sums[kBatchPixels * kPanel] __attribute__((aligned(kCacheLine)));
          const bool two = filters_ - filter > kLanes;
          if (!two && lines_.is_usual_stem()) {
            multiply_strided(some, filter, scratch.lines, sums, ahead, pace);
          } else if (two) {
            multiply<2>(some, filter, scratch.lines, sums, ahead, pace);
          } else {
            multiply<1>(some, filter, scratch.lines, sums, ahead, pace);
          }
          if (conv_.pooled) {
            write_pooled(writer, filter, line, some, sums, scratch.peaks);
          } else {
            writer.write(filter, line.begin + x, some.size(), {sums});
          }
        }
      }
    });
  }

 private:
  static constexpr int kBatchPixels = 96;  // pixels whose sums wait in the first-level cache

  // A task's unit is a line, or the two lines under one of pooled output.
  int first_line(int unit) const {
    const int height = conv_.output.height;
    return conv_.pooled ? unit / height * full_.height + unit % height * 2 : unit;
  }

  // Apart from the writers, whose constants would push the weights out of the registers.
  template <int Vectors>
  __attribute__((noinline)) void multiply(Range some, int filter, NarrowLines::Scratch line,
                                          float* out, Ahead& ahead, Size pace) const {
    const int terms = lines_.terms();
    const Size step = lines_.step(), vector_stride = PackFloat::vector_stride(conv_);
    const float* weights =
        static_cast<const float*>(conv_.packed) + filter / kLanes * vector_stride;
    for (int x = some.begin; x < some.end; x += kNarrowPixels) {
      ahead.fetch(pace);
      Floats sums[kNarrowPixels][Vectors] = {};
      const float* starts[kNarrowPixels];
      pin_pointers(starts, [&](int p) HS_LAMBDA { return line.values + (x + p) * step; });
      const float* weight = weights;
      for (int term = 0; term < terms; ++term, weight += kLanes) {
        const Size offset = line.offsets[term];
        const Floats w[2] = {load(weight), load(weight + (Vectors - 1) * vector_stride)};
        HS_UNROLL
        for (int p = 0; p < kNarrowPixels; ++p) {
          const Floats value = broadcast(starts[p][offset]);
          HS_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[p][v] += value * w[v];
        }
      }
      HS_UNROLL
      for (int p = 0; p < kNarrowPixels; ++p, out += kPanel) {
        HS_UNROLL
        for (int v = 0; v < Vectors; ++v) store(out + v * kLanes, sums[p][v]);
      }
    }
  }

  // With one vector of filters, loads bound the loop above. Here neighbours share theirs.
  __attribute__((noinline)) void multiply_strided(Range some, int filter, NarrowLines::Scratch line,
                                                  float* out, Ahead& ahead, Size pace) const {
    constexpr int kPixels = 2 * kNarrowPixels;
    const int channels = conv_.input.channels;
    const float* weights =
        static_cast<const float*>(conv_.packed) + filter / kLanes * PackFloat::vector_stride(conv_);
    for (int x = some.begin; x < some.end; x += kPixels) {
      ahead.fetch(2 * pace);
      Floats sums[kPixels] = {};
      for (int row = 0; row < lines_.terms(); row += 3 * channels) {
        for (int term = row; term < row + channels; ++term) {
          const float *in = line.values + line.offsets[term] + 2 * x, *w = weights + term * kLanes;
          const Floats taps[3] = {load(w), load(w + channels * kLanes),
                                  load(w + 2 * channels * kLanes)};
          sums[0] += broadcast(in[0]) * taps[0];
          HS_UNROLL
          for (int p = 0; p < kPixels; ++p) {
            sums[p] += broadcast(in[2 * p + 1]) * taps[1];
            const Floats shared = broadcast(in[2 * p + 2]);
            sums[p] += shared * taps[2];
            if (p + 1 < kPixels) sums[p + 1] += shared * taps[0];
          }
        }
      }
      HS_UNROLL
      for (int p = 0; p < kPixels; ++p, out += kPanel) store(out, sums[p]);
    }
  }

  void write_pooled(const Writer& writer, int filter, Range line, Range some, float* sums,
                    float* peaks) const {
    const int row = line.begin / full_.width, y = row % full_.height;
    if (y / 2 >= conv_.output.height) return;
    const bool lower = y % 2, last = lower || y + 1 == full_.height;
    const int count = min(divide_up(some.size(), 2), conv_.output.width - some.begin / 2);
    const Size stride = filters_;
    for (int lane = 0; lane < min(kPanel, filters_ - filter); lane += kLanes) {
      float* upper = peaks + some.begin / 2 * stride + filter + lane;
      for (int x = 0; x < count; ++x, upper += stride) {
        const float* pair = sums + 2 * x * kPanel + lane;
        Floats peak =
            2 * x + 1 < some.size() ? maximum(load(pair), load(pair + kPanel)) : load(pair);
        if (lower) peak = maximum(peak, load(upper));
        store(last ? sums + x * kPanel + lane : upper, peak);
      }
    }
    if (!last) return;
    const Size first = pixel_index(conv_.output, row / full_.height, y / 2, some.begin / 2);
    writer.write(filter, first, count, {sums});
  }

  hs_conv conv_;
  hs_image full_;
  NarrowLines lines_;
  int units_, tasks_, filters_;
};

// Each task sums some lines into its own copy of the result.
class NarrowWeightGrad {
  static constexpr int kTerms = 9;  // at a time

 public:
  struct Scratch {
    NarrowLines::Scratch lines;
    float* sums;  // [vector of filters][term][lane]
  };

  NarrowWeightGrad(const hs_weight_grad& grad, int threads)
      : gradient_(grad.gradient),
        lines_(grad.input, grad.gradient, grad.window, false),
        parts_(min(threads, lines_.count())),
        padded_terms_(round_up(lines_.terms(), kTerms)) {}

  int parts() const { return parts_; }
  int tasks() const { return parts_; }
  Scratch scratch(Arena& arena) const {
    return {lines_.scratch(arena), arena.take<float>(sum_count())};
  }

  void run(int task, Scratch scratch, float* result) const {
    clear(scratch.sums, sum_count());
    lines_.each(share(lines_.count(), parts_, task), scratch.lines, [&](Range outputs) {
      with_type(gradient_, [&](auto element) { add_line<decltype(element)>(outputs, scratch); });
    });
    for (int f = 0; f < gradient_.channels; ++f) {
      const float* sums = scratch.sums + f / kLanes * padded_terms_ * kLanes + f % kLanes;
      for (int term = 0; term < lines_.terms(); ++term) *result++ = sums[term * kLanes];
    }
  }

 private:
  Size sum_count() const { return padded_terms_ * round_up(gradient_.channels, kLanes); }

  template <class T>
  __attribute__((noinline)) void add_line(Range outputs, Scratch scratch) const {
    const Size step = lines_.step(), pitch = gradient_.pitch, end = outputs.size() * step;
    const int terms = lines_.terms();
    float* total = scratch.sums;
    for (int f = 0; f < gradient_.channels; f += kLanes) {
      const Lanes lanes(gradient_.channels - f);
      for (int first = 0; first < terms; first += kTerms) {
        const float* starts[kTerms];
        pin_pointers(starts, [&](int i) HS_LAMBDA {
          return scratch.lines.values + scratch.lines.offsets[min(first + i, terms - 1)];
        });
        Floats sums[kTerms] = {};
        const T* source = pixel_at<T>(gradient_, outputs.begin) + f;
        for (Size at = 0; at < end; at += step, source += pitch) {
          const Floats g = load(source, lanes);
          HS_UNROLL
          for (int i = 0; i < kTerms; ++i) sums[i] += broadcast(starts[i][at]) * g;
        }
        HS_UNROLL
        for (int i = 0; i < kTerms; ++i, total += kLanes) store(total, load(total) + sums[i]);
      }
    }
  }

  hs_image gradient_;
  NarrowLines lines_;
  int parts_;
  Size padded_terms_;
};

}  // namespace
