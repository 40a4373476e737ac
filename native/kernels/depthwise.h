// Depthwise convolution and both its gradients. Memory bounds them, so they compute in FP32 and
// gain by reading and writing 16 bits.
#pragma once

#include "pack.h"
#include "patches.h"
#include "writer.h"

namespace {

class DepthwiseConv {
  static constexpr int kPixels = 8;

 public:
  DepthwiseConv(const hs_conv& conv, int threads)
      : conv_(conv),
        lines_(conv.output.batch * conv.output.height),
        tasks_(task_count(lines_, divide_up(4096, conv.output.width * conv.output.channels),
                          threads)) {}

  int tasks() const { return tasks_; }
  NoScratch scratch(Arena&) const { return {}; }

  void run(int task, NoScratch) const {
    const Range lines = share(lines_, tasks_, task);
    with_type(conv_.input, [&](auto element) {
      with_writers(conv_, [&](auto writer_for) {
        for (int line = lines.begin; line < lines.end; ++line) {
          for (int c = 0; c < conv_.output.channels; c += kLanes) {
            convolve_line<decltype(element)>(line, c, writer_for(c));
          }
        }
      });
    });
  }

 private:
  // Along one axis, the input position that `tap` joins to output position `at`, or a negative
  // number. It may lie outside the image.
  bool source_of(int axis, int at, int tap, int& source) const {
    const hs_window& w = conv_.window;
    const int offset = tap * w.dilation[axis] - w.padding[axis], stride = w.stride[axis];
    if (!conv_.transposed) return source = at * stride + offset, true;
    if (stride == 1) return source = at - offset, true;
    source = (at - offset) / stride;
    return source * stride == at - offset;
  }

  template <class T, class Writer>
  __attribute__((noinline)) void convolve_line(int line, int c, const Writer writer) const {
    const hs_image in = conv_.input;
    const hs_window& w = conv_.window;
    const int width = conv_.output.width, n = line / conv_.output.height;
    const Lanes lanes(in.channels - c);
    const float* weights =
        static_cast<const float*>(conv_.packed) + c / kLanes * PackFloat::vector_stride(conv_);
    // Transposed, outputs one stride apart use the same taps on adjacent inputs.
    const int out_step = conv_.transposed ? w.stride[1] : 1,
              in_step = conv_.transposed ? 1 : w.stride[1];
    const Size jump = Size{in_step} * in.pitch;
    for (int phase = 0; phase < out_step; ++phase) {
      for (int x = phase; x < width; x += kPixels * out_step) {
        Floats sums[kPixels] = {};
        for (int ky = 0, iy; ky < w.kernel[0]; ++ky) {
          if (!source_of(0, line - n * conv_.output.height, ky, iy) || iy < 0 || iy >= in.height)
            continue;
          for (int kx = 0, ix; kx < w.kernel[1]; ++kx) {
            if (!source_of(1, x, kx, ix)) continue;
            const Floats weight = load(weights + (ky * w.kernel[1] + kx) * kLanes);
            const T* source = pixel_at<T>(in, pixel_index(in, n, iy, ix)) + c;
            if (HS_LIKELY(ix >= 0 && ix + (kPixels - 1) * in_step < in.width)) {
    HS_UNROLL for (int p = 0; p < kPixels; ++p) sums[p] += weight * load(source + p * jump, lanes);
            } else {
              HS_UNROLL for (int p = 0; p < kPixels; ++p) {
                if (unsigned(ix + p * in_step) < unsigned(in.width)) sums[p] += weight * load(source + p * jump, lanes);
              }
            }
          }
        }
        HS_UNROLL for (int p = 0; p < kPixels; ++p) {
          if (x + p * out_step < width) writer.write(Size{line} * width + x + p * out_step, sums[p]);
        }
      }
    }
  }

  hs_conv conv_;
  int lines_, tasks_;
};

// Each task sums some lines into its own copy of the result.
class DepthwiseWeightGrad {
 public:
  DepthwiseWeightGrad(const hs_weight_grad& grad, int threads)
      : grad_(grad),
        lines_(grad.gradient.batch * grad.gradient.height),
        parts_(min(threads, lines_)) {}

  int parts() const { return parts_; }
  int tasks() const { return parts_; }
  float* scratch(Arena& arena) const { return arena.take<float>(sum_count()); }

  void run(int task, float* sums, float* result) const {
    clear(sums, sum_count());
    const Range lines = share(lines_, parts_, task);
    with_type(grad_.input, [&](auto x) {
      with_type(grad_.gradient, [&](auto g) {
        for (int line = lines.begin; line < lines.end; ++line) add_line<decltype(x), decltype(g)>(line, sums);
      });
    });
    const int count = taps(grad_.window);
    for (int c = 0; c < grad_.input.channels; ++c) {
      for (int tap = 0; tap < count; ++tap) result[c * count + tap] = sums[tap * padded_channels() + c];
    }
  }

 private:
  Size padded_channels() const { return round_up(grad_.input.channels, kLanes); }
  Size sum_count() const { return taps(grad_.window) * padded_channels(); }

  template <class X, class G>
  void add_line(int line, float* sums) const {
    const hs_image in = grad_.input, out = grad_.gradient;
    const hs_window w = grad_.window;
    const int n = line / out.height, top = line % out.height * w.stride[0] - w.padding[0];
    const Range kys = inside(top, w.dilation[0], w.kernel[0], in.height);
    const Size jump = Size{w.stride[1]} * in.pitch;
    for (int kx = 0; kx < w.kernel[1]; ++kx) {
      const int left = kx * w.dilation[1] - w.padding[1];
      const Range xs = inside(left, w.stride[1], out.width, in.width);
      for (int ky = kys.begin; ky < kys.end; ++ky) {
        const X* x = pixel_at<X>(in, pixel_index(in, n, top + ky * w.dilation[0], left));
        const G* g = pixel_at<G>(out, Size{line} * out.width);
        float* sum = sums + (ky * w.kernel[1] + kx) * padded_channels();
        for (int c = 0; c < in.channels; c += kLanes) {
          const Lanes lanes(in.channels - c);
          const auto term = [&](int i) HS_LAMBDA {
            return load(x + i * jump + c, lanes) * load(g + Size{i} * out.pitch + c, lanes);
          };
          Floats even = {}, odd = {};
          int i = xs.begin;
          for (; i + 1 < xs.end; i += 2) even += term(i), odd += term(i + 1);
          if (i < xs.end) even += term(i);
          store(sum + c, load(sum + c) + even + odd);
        }
      }
    }
  }

  hs_weight_grad grad_;
  int lines_, parts_;
};

}  // namespace
