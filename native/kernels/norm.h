// Batch norm and an activation in training, two passes each way. The backward pass recomputes
// the activation's input, so only the norm's own input is kept.
#pragma once

#include "activation.h"

namespace {

class BatchNorm {
 public:
  BatchNorm(const hs_norm& norm, int threads)
      : norm_(norm),
        count_(pixels(norm.input)),
        channels_(norm.input.channels),
        padded_(round_up(channels_, kLanes)),
        run_(max(8, 4096 / padded_)),
        parts_(max(1, min(threads, Size{count_} * channels_ / 8192))) {}

  Size workspace_bytes() const {
    Arena arena;
    buffers(arena);
    return arena.used();
  }

  void run(bool backward, char* workspace) const {
    Arena arena(workspace);
    const Buffers b = buffers(arena);
    with_type(norm_.input, [&](auto element) {
      with_activation(norm_.activation, [&](auto function) {
        using T = decltype(element);
        backward ? run_backward<T>(b, function) : run_forward<T>(b, function);
      });
    });
  }

 private:
  struct Buffers {
    double* sums;  // [part][2][channel]
    float *mean, *scale, *bias, *offset, *tilt;
  };
  struct Two {
    Floats first, second;
  };

  Buffers buffers(Arena& arena) const {
    const auto list = [&] { return arena.take<float>(padded_); };
    return {arena.take<double>(Size{parts_} * 2 * padded_), list(), list(), list(), list(), list()};
  }

  // Calls body(part, channel, pixels) for runs of pixels that fit the first-level cache.
  template <class Body>
  void each_run(Body body) const {
#pragma omp parallel for num_threads(parts_) if (parts_ > 1)
    for (int part = 0; part < parts_; ++part) {
      const Range all = share(count_, parts_, part);
      for (int first = all.begin; first < all.end; first += run_) {
        const Range some{first, int(min(all.end, first + run_))};
        for (int c = 0; c < channels_; c += kLanes) body(part, c, some);
      }
    }
  }

  // Sums both values of terms_for(channel)(pixel) into sums[0] and sums[1]: each run in FP32,
  // and the runs in FP64.
  template <class TermsFor>
  void reduce(double* sums, TermsFor terms_for) const {
    for (Size i = 0; i < Size{parts_} * 2 * padded_; ++i) sums[i] = 0;
    each_run([&](int part, int c, Range some) {
      const auto terms = terms_for(c);
      Floats first = {}, second = {};
      for (int pixel = some.begin; pixel < some.end; ++pixel) {
        const Two two = terms(pixel);
        first += two.first, second += two.second;
      }
      double* sum = sums + Size{part} * 2 * padded_ + c;
      for (int i = 0; i < kLanes; ++i) sum[i] += first[i];
      for (int i = 0; i < kLanes; ++i) sum[padded_ + i] += second[i];
    });
    for (int part = 1; part < parts_; ++part) {
      for (int i = 0; i < 2 * padded_; ++i) sums[i] += sums[Size{part} * 2 * padded_ + i];
    }
  }

  float reciprocal_spread(int c) const { return 1 / __builtin_sqrtf(norm_.variance[c] + norm_.eps); }

  void set_coefficients(const Buffers& b) const {
    for (int c = 0; c < padded_; ++c) {
      const bool real = c < channels_;
      b.mean[c] = real ? norm_.mean[c] : 0;
      b.scale[c] = real ? norm_.weight[c] * reciprocal_spread(c) : 0;
      b.bias[c] = real ? norm_.bias[c] : 0;
      b.offset[c] = b.tilt[c] = 0;
    }
  }

  template <class T, class Function>
  void run_forward(const Buffers& b, Function function) const {
    const hs_image in = norm_.input, out = norm_.output;
    // Sums are taken about a rough mean, so that a large one does not swamp the variance.
    const int samples = min(count_, 16);
    for (int c = 0; c < channels_; c += kLanes) {
      Floats sum = {};
      for (int i = 0; i < samples; ++i) {
        const int pixel = (2 * i + 1) * Size{count_ - 1} / (2 * samples + 1);
        sum += load(pixel_at<T>(in, pixel) + c, Lanes(channels_ - c));
      }
      store(b.mean + c, sum / float(samples));
    }
    reduce(b.sums, [&](int c) {
      return [=, lanes = Lanes(channels_ - c), centre = load(b.mean + c)](int pixel) HS_LAMBDA {
        const Floats x = load(pixel_at<T>(in, pixel) + c, lanes) - centre;
        return Two{x, x * x};
      };
    });
    for (int c = 0; c < channels_; ++c) {
      const double shift = b.sums[c] / count_, variance = b.sums[padded_ + c] / count_ - shift * shift;
      norm_.mean[c] = b.mean[c] + shift;
      norm_.variance[c] = variance < 0 ? 0 : variance;
    }
    set_coefficients(b);
    each_run([&](int, int c, Range some) {
      const Lanes lanes(channels_ - c);
      const Floats mean = load(b.mean + c), scale = load(b.scale + c), bias = load(b.bias + c);
      const hs_image from = in, to = out;
      const Function activate = function;
      for (int pixel = some.begin; pixel < some.end; ++pixel) {
        const Floats x = load(pixel_at<T>(from, pixel) + c, lanes) - mean;
        store(pixel_at<T>(to, pixel) + c, activate(x * scale + bias), lanes);
      }
    });
  }

  template <class T, class Function>
  void run_backward(const Buffers& b, Function function) const {
    const hs_image in = norm_.input, gradient = norm_.gradient;
    set_coefficients(b);
    // The centred input, and the gradient at the activation's input.
    const auto reader_for = [&](int c) HS_LAMBDA {
      return [=, lanes = Lanes(channels_ - c), mean = load(b.mean + c), scale = load(b.scale + c),
              bias = load(b.bias + c)](int pixel) HS_LAMBDA {
        const Floats x = load(pixel_at<T>(in, pixel) + c, lanes) - mean;
        const Floats g = load(pixel_at<T>(gradient, pixel) + c, lanes);
        return Two{x, g * function.derivative(x * scale + bias)};
      };
    };
    reduce(b.sums, [&](int c) {
      return [read = reader_for(c)](int pixel) HS_LAMBDA {
        const auto [x, g] = read(pixel);
        return Two{g, g * x};
      };
    });
    for (int c = 0; c < channels_; ++c) {
      const double reciprocal = reciprocal_spread(c);
      norm_.bias_grad[c] = b.sums[c];
      norm_.weight_grad[c] = b.sums[padded_ + c] * reciprocal;
      b.offset[c] = b.sums[c] / count_;
      b.tilt[c] = b.sums[padded_ + c] * reciprocal * reciprocal / count_;
    }
    each_run([&](int, int c, Range some) {
      const auto read = reader_for(c);
      const Lanes lanes(channels_ - c);
      const Floats scale = load(b.scale + c), offset = load(b.offset + c), tilt = load(b.tilt + c);
      const hs_image to = norm_.output;
      for (int pixel = some.begin; pixel < some.end; ++pixel) {
        const auto [x, g] = read(pixel);
        store(pixel_at<T>(to, pixel) + c, (g - offset - x * tilt) * scale, lanes);
      }
    });
  }

  hs_norm norm_;
  int count_, channels_, padded_, run_, parts_;
};

}  // namespace
