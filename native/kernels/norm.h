// Batch or group norm and what follows it in training, two passes each way. The backward pass
// recomputes the activation's input, so only the norm's own input is kept.
#pragma once

#include "pool.h"

namespace {

class BatchNorm {
 public:
  BatchNorm(const hs_norm& norm, int threads)
      : norm_(norm), real_channels_(norm.input.channels), real_count_(pixels(norm.input)) {
    fill_vectors();
    count_ = pixels(norm_.input), channels_ = norm_.input.channels;
    // A run of pixels and its results stay in the first-level cache while the channels take turns.
    padded_ = round_up(channels_, kLanes), run_ = max(32, kL1Floats / 2 / padded_);
    parts_ = max(1, min(threads, Size{count_} * channels_ / kTaskValues));
  }

  Size workspace_bytes() const {
    Arena arena;
    buffers(arena);
    return arena.used();
  }

  void run(int operation, char* workspace) const {
    Arena arena(workspace);
    const Buffers b = buffers(arena);
    if (operation == HS_NORM_STATISTICS) {
      return with_type(norm_.input, [&](auto in) { statistics<decltype(in)>(b); });
    }
    set_coefficients(b, operation == HS_NORM_BACKWARD);
    const auto pass = [&](auto in, auto out) {
      using T = decltype(in);
      using U = decltype(out);
      with_activation(norm_.activation, norm_.quick, [&](auto function) {
        if (operation == HS_NORM) return forward<T, U>(b, function);
        if constexpr (sizeof(T) <= sizeof(U)) {
          operation == HS_NORM_SUMS ? gradient_sums<T, U>(b, function)
                                    : backward<T, U>(b, function);
        }
      });
    };
    with_type(norm_.input, [&](auto in) {
      with_type(operation == HS_NORM ? norm_.output : norm_.gradient,
                [&](auto out) { pass(in, out); });
    });
  }

 private:
  struct Buffers {
    double* sums;  // [part][2][channel]
    float *mean, *scale, *bias, *offset, *tilt, *gain;
  };
  struct Two {
    Floats first, second;
  };

  // Where the channels would leave lanes empty, several pixels are taken as one.
  void fill_vectors() {
    int fold = 1;
    while (real_channels_ * fold % kLanes) fold *= 2;
    hs_image* const images[] = {&norm_.input, &norm_.output, &norm_.gradient, &norm_.copy,
                                &norm_.residual};
    for (const hs_image* image : images) {
      if (norm_.pool.choices || real_count_ % fold ||
          (image->data && image->pitch != real_channels_))
        return;
    }
    for (hs_image* image : images) {
      image->batch = image->height = 1, image->width = real_count_ / fold;
      image->channels = image->pitch = real_channels_ * fold;
    }
  }

  Buffers buffers(Arena& arena) const {
    const auto list = [&] { return arena.take<float>(padded_); };
    return {arena.take<double>(Size{parts_} * 2 * padded_),
            list(),
            list(),
            list(),
            list(),
            list(),
            list()};
  }

  // Calls body(part, channel, pixels) for runs of pixels that fit the first-level cache.
  template <class Body>
  void each_run(Body body) const {
    each_task(parts_, parts_, [&](int part) {
      const Range all = share(count_, parts_, part);
      for (int first = all.begin; first < all.end; first += run_) {
        const Range some{first, int(min(all.end, first + run_))};
        for (int c = 0; c < channels_; c += kLanes) body(part, c, some);
      }
    });
  }

  // Sums both values of terms_for(channel)(pixel) into sums[0] and sums[1]: each run in FP32,
  // and the runs in FP64.
  template <class TermsFor>
  void reduce(double* sums, TermsFor terms_for) const {
    for (Size i = 0; i < Size{parts_} * 2 * padded_; ++i) sums[i] = 0;
    each_run([&](int part, int c, Range some) {
      const auto terms = terms_for(c);
      Two chains[4] = {};
      const auto add = [&](Two& chain, int pixel) HS_LAMBDA {
        const Two two = terms(pixel);
        chain.first += two.first, chain.second += two.second;
      };
      int pixel = some.begin;
      for (; pixel + 4 <= some.end; pixel += 4) {
        HS_UNROLL
        for (int i = 0; i < 4; ++i) add(chains[i], pixel + i);
      }
      for (; pixel < some.end; ++pixel) add(chains[0], pixel);
      const Floats first = chains[0].first + chains[1].first + (chains[2].first + chains[3].first);
      const Floats second =
          chains[0].second + chains[1].second + (chains[2].second + chains[3].second);
      double* sum = sums + Size{part} * 2 * padded_ + c;
      for (int i = 0; i < kLanes; ++i) sum[i] += first[i];
      for (int i = 0; i < kLanes; ++i) sum[padded_ + i] += second[i];
    });
    for (int part = 1; part < parts_; ++part) {
      for (int i = 0; i < 2 * padded_; ++i) sums[i] += sums[Size{part} * 2 * padded_ + i];
    }
    for (int c = real_channels_; c < channels_; ++c) {
      sums[c % real_channels_] += sums[c], sums[padded_ + c % real_channels_] += sums[padded_ + c];
    }
  }

  float reciprocal_spread(int c) const {
    return 1 / __builtin_sqrtf(norm_.variance[c] + norm_.eps);
  }

  // With next to no epsilon, so that a channel far below it still fills FP16's range.
  float standardizer(int c) const {
    return 1 / __builtin_sqrtf(norm_.variance[c] + norm_.eps * 0x1p-40f);
  }

  // From the centred input to the normalized one.
  float normalizer(int c) const {
    return norm_.standardized ? reciprocal_spread(c) / standardizer(c) : reciprocal_spread(c);
  }

  void set_coefficients(const Buffers& b, bool backward) const {
    for (int c = 0; c < padded_; ++c) {
      b.mean[c] = b.scale[c] = b.bias[c] = b.offset[c] = b.tilt[c] = b.gain[c] = 0;
      if (c >= channels_) continue;
      const int real = c % real_channels_;
      const float reciprocal = normalizer(real);
      b.mean[c] = norm_.standardized ? 0 : norm_.mean[real], b.bias[c] = norm_.bias[real];
      b.scale[c] = norm_.weight[real] * reciprocal;
      if (norm_.copy.data) b.gain[c] = standardizer(real);
      if (!backward) continue;
      b.gain[c] = norm_.weight[real] * reciprocal_spread(real);
      b.offset[c] = norm_.fixed ? 0 : norm_.bias_grad[real] / real_count_ * b.gain[c];
      b.tilt[c] = norm_.fixed ? 0 : norm_.weight_grad[real] * reciprocal / real_count_ * b.gain[c];
    }
    average_groups(b.offset, channels_), average_groups(b.tilt, channels_);
  }

  template <class T>
  void average_groups(T* values, int count) const {
    for (int first = 0; norm_.group > 1 && first < count; first += norm_.group) {
      double sum = 0;
      for (int c = first; c < first + norm_.group; ++c) sum += values[c];
      for (int c = first; c < first + norm_.group; ++c) values[c] = sum / norm_.group;
    }
  }

  // One vector of channels of an input of type T, and of results and gradients of type U.
  template <class T, class U = T>
  struct Channels {
    HS_INLINE Channels(const hs_image& input, const Buffers& b, int c)
        : lanes(input.channels - c),
          first(c),
          ahead(max(kL1Floats / 2, 32 * input.pitch)),  // prefetches are one run ahead
          image(input),
          mean(load(b.mean + c)),
          scale(load(b.scale + c)),
          bias(load(b.bias + c)) {}
    HS_INLINE Floats read(const hs_image& from, Size pixel) const {
      return load(at<U>(from, pixel), lanes);
    }
    HS_INLINE void write(const hs_image& to, Size pixel, Floats value) const {
      store(at<U>(to, pixel), value, lanes);
    }
    // Channel after channel is no pattern that the hardware follows, so the next run is asked for.
    template <class Element>
    HS_INLINE Element* at(const hs_image& in, Size pixel) const {
      Element* address = pixel_at<Element>(in, pixel) + first;
      __builtin_prefetch(address + ahead, 0, 2);
      return address;
    }
    HS_INLINE Floats centred(Size pixel) const { return load(at<T>(image, pixel), lanes) - mean; }
    HS_INLINE Floats normalized(Floats centred) const { return centred * scale + bias; }

    Lanes lanes;
    int first;
    Size ahead;
    hs_image image;
    Floats mean, scale, bias;
  };

  template <class T>
  void statistics(const Buffers& b) const {
    // Sums are taken about a rough mean, so that a large one does not swamp the variance.
    const int samples = min(count_, 16);
    for (int c = 0; c < channels_; c += kLanes) {
      Floats sum = {};
      for (int i = 0; i < samples; ++i) {
        const int pixel = (2 * i + 1) * Size{count_ - 1} / (2 * samples + 1);
        sum += load(pixel_at<T>(norm_.input, pixel) + c, Lanes(channels_ - c));
      }
      store(b.mean + c, sum / float(samples));
    }
    average_groups(b.mean, real_channels_);
    for (int c = real_channels_; c < channels_; ++c) b.mean[c] = b.mean[c - real_channels_];
    reduce(b.sums, [&](int c) {
      return [in = Channels<T>(norm_.input, b, c)](int pixel) HS_LAMBDA {
        const Floats x = in.centred(pixel);
        return Two{x, x * x};
      };
    });
    average_groups(b.sums, real_channels_), average_groups(b.sums + padded_, real_channels_);
    for (int c = 0; c < real_channels_; ++c) {
      const double shift = b.sums[c] / real_count_;
      const double variance = b.sums[padded_ + c] / real_count_ - shift * shift;
      norm_.mean[c] = b.mean[c] + shift;
      norm_.variance[c] = variance < 0 ? 0 : variance;
    }
  }

  template <class T, class U, class Function>
  void forward(const Buffers& b, Function function) const {
    each_run([&](int, int c, Range some) {
      const Channels<T, U> in(norm_.input, b, c);
      const hs_image output = norm_.output, copy = norm_.copy;
      const Function activate = function;
      const Floats gain = load(b.gain + c);
      const auto each_pixel = [&](auto finish) HS_LAMBDA {
        for (int pixel = some.begin; pixel < some.end; ++pixel) {
          const Floats x = in.centred(pixel);
          in.write(output, pixel, finish(activate(in.normalized(x)), pixel));
          if (sizeof(T) == 4 && copy.data)
            store(in.template at<Half>(copy, pixel), x * gain, in.lanes);
        }
      };
      const hs_image residual = norm_.residual;
      if (!residual.data) return each_pixel([](Floats y, int) HS_LAMBDA { return y; });
      const Leaky after{broadcast(norm_.after.function == HS_LEAKY ? norm_.after.slope : 1.f)};
      with_type(residual, [&](auto element) HS_LAMBDA {
        each_pixel([&](Floats y, int pixel) HS_LAMBDA {
          return after(y + load(in.template at<decltype(element)>(residual, pixel), in.lanes));
        });
      });
    });
  }

  template <class T, class U, class Function>
  void gradient_sums(const Buffers& b, Function function) const {
    reduce(b.sums, [&](int c) {
      return [=, in = Channels<T, U>(norm_.input, b, c),
              gradient = norm_.gradient](int pixel) HS_LAMBDA {
        const Floats x = in.centred(pixel);
        const Floats g = in.read(gradient, pixel) * function.derivative(in.normalized(x));
        return Two{g, g * x};
      };
    });
    for (int c = 0; c < real_channels_; ++c) {
      norm_.bias_grad[c] = b.sums[c];
      norm_.weight_grad[c] = b.sums[padded_ + c] * normalizer(c);
    }
  }

  template <class T, class U, class Function>
  void backward(const Buffers& b, Function function) const {
    each_run([&](int, int c, Range some) {
      const Channels<T, U> in(norm_.input, b, c);
      const Floats offset = load(b.offset + c), tilt = load(b.tilt + c), gain = load(b.gain + c);
      const hs_image output = norm_.output, gradient = norm_.gradient;
      const auto write = [&, function](Size pixel, Floats g) HS_LAMBDA {
        const Floats x = in.centred(pixel);
        g *= function.derivative(in.normalized(x));
        in.write(output, pixel, g * gain - offset - x * tilt);
      };
      if (norm_.pool.choices) return spread_gradient<U>(norm_.pool, gradient, c, some, write);
      for (int pixel = some.begin; pixel < some.end; ++pixel)
        write(pixel, in.read(gradient, pixel));
    });
  }

  hs_norm norm_;
  int real_channels_, real_count_;
  int count_, channels_, padded_, run_, parts_;
};

inline void track(const hs_running_statistics& r) {
  const float share = *r.momentum;
  for (int c = 0; c < r.channels; ++c) {
    r.running_mean[c] = share * r.mean[c] + (1 - share) * r.running_mean[c];
    r.running_variance[c] =
        share * r.variance[c] * r.unbiasing + (1 - share) * r.running_variance[c];
  }
}

}  // namespace
