// Pooling, and the gradient of a maximum from one byte for each output.
#pragma once

#include "pixelwise.h"

namespace {

class Pool : public ByLines {
 public:
  Pool(const hs_pool& pool, int threads)
      : ByLines(pool.output, threads, taps(pool.window)), pool_(pool) {}

  void run(int task, NoScratch) const {
    each_line(task, pool_.input, pool_.output, [&](auto in, auto out, int line) {
      using In = decltype(in);
      using Out = decltype(out);
      if (pool_.mean) return pool_line<In, Out, Mean>(line);
      pool_.choices || pool_.signs ? pool_line<In, Out, Choice>(line)
                                   : pool_line<In, Out, Maximum>(line);
    });
  }

 private:
  struct Mean {
    HS_INLINE void add(Floats value, Floats, int) { sum += value; }
    HS_INLINE Floats result(Floats, int cells) const { return sum / float(cells); }
    Floats sum = {};
    Ints tap = {};
  };

  // The sum carries the NaN that a comparison would drop.
  struct Maximum : Mean {
    HS_INLINE void add(Floats value, Floats, int) { sum += value, peak = max(peak, value); }
    HS_INLINE Floats result(Floats, int) const { return sum == sum ? peak : sum; }
    Floats peak = broadcast(-__builtin_inff());
  };

  // Of equal values the first wins, as in PyTorch and Darknet.
  struct Choice : Maximum {
    HS_INLINE void add(Floats value, Floats sign, int index) {
      value *= sign;
      tap = value > peak ? broadcast(index) : tap;
      Maximum::add(value, sign, index);
    }
    HS_INLINE Floats result(Floats sign, int cells) const {
      return Maximum::result(sign, cells) * sign;
    }
  };

  template <class In, class Out, class Reduction>
  void pool_line(int line) const {
    const hs_pool pool = pool_;
    const hs_image &in = pool.input, &out = pool.output;
    const hs_window& w = pool.window;
    const int n = line / out.height, top = line % out.height * w.stride[0] - w.padding[0];
    const Range ys = inside(top, 1, w.kernel[0], in.height);
    const Size down = Size{in.width} * in.pitch;
    for (int c = 0; c < in.channels; c += kLanes) {
      const Lanes lanes(in.channels - c);
      const Floats one = broadcast(1.f);
      const Floats sign = !pool.signs ? one : load(pool.signs + c, lanes) < 0 ? -one : one;
      const In* corner = pixel_at<In>(in, pixel_index(in, n, top, -w.padding[1])) + c;
      for (int x = 0; x < out.width; ++x, corner += w.stride[1] * in.pitch) {
        const Range xs = inside(x * w.stride[1] - w.padding[1], 1, w.kernel[1], in.width);
        // Channel after channel is no pattern that the hardware follows.
        for (int i = 0; i < 4 && w.stride[0] == 2; ++i)
          __builtin_prefetch(corner + (w.kernel[0] + i / 2) * down + i % 2 * in.pitch, 0, 2);
        Reduction reduction;
        const auto add = [&](int ky, int kx) HS_LAMBDA {
          reduction.add(load(corner + ky * down + kx * in.pitch, lanes), sign,
                        ky * w.kernel[1] + kx);
        };
        if (ys.size() == 2 && xs.size() == 2) {
          HS_UNROLL
          for (int i = 0; i < 4; ++i) add(ys.begin + i / 2, xs.begin + i % 2);
        } else if (ys.size() == 3 && xs.size() == 3) {
          HS_UNROLL
          for (int i = 0; i < 9; ++i) add(ys.begin + i / 3, xs.begin + i % 3);
        } else {
          for (int ky = ys.begin; ky < ys.end; ++ky) {
            for (int kx = xs.begin; kx < xs.end; ++kx) add(ky, kx);
          }
        }
        const Size pixel = Size{line} * out.width + x;
        store(pixel_at<Out>(out, pixel) + c, reduction.result(sign, ys.size() * xs.size()), lanes);
        if (pool.choices) store(pool.choices + pixel * out.channels + c, reduction.tap, lanes);
      }
    }
  }

  hs_pool pool_;
};

// For some input pixels of a maximum and one vector of channels, calls write(pixel, sum) with the
// sum of the gradients of the outputs that chose that pixel.
template <class T, class Write>
HS_INLINE void spread_gradient(const hs_pool& pool, const hs_image gradient, int c, Range pixels,
                               Write write) {
  const hs_window w = pool.window;
  const int width = pool.input.width, height = pool.input.height;
  const uint8_t* choices = pool.choices + c;
  const Lanes lanes(gradient.channels - c);
  const bool overlapping = w.kernel[0] > w.stride[0] || w.kernel[1] > w.stride[1];
  const auto chosen = [&](Size output, int tap) HS_LAMBDA {
    const Floats value = load(pixel_at<T>(gradient, output) + c, lanes);
    return load(choices + output * gradient.channels) == tap ? value : Floats{};
  };
  for (int pixel = pixels.begin; pixel < pixels.end;) {
    const int x = pixel % width, y = pixel / width % height, n = pixel / width / height;
    const int end = min(pixels.end, pixel + width - x);
    // The last window to reach a pixel, and its tap there. Each earlier one is a stride further.
    int last_y = (y + w.padding[0]) / w.stride[0], first_ky = (y + w.padding[0]) % w.stride[0];
    int last_x = (x + w.padding[1]) / w.stride[1], first_kx = (x + w.padding[1]) % w.stride[1];
    while (last_y >= gradient.height) --last_y, first_ky += w.stride[0];
    const int lines = min(last_y + 1, divide_up(max(0, w.kernel[0] - first_ky), w.stride[0]));
    const Size line = pixel_index(gradient, n, last_y, 0);
    const int row_tap = first_ky * w.kernel[1], tap_step = w.stride[0] * w.kernel[1];
    const auto advance = [&]() HS_LAMBDA {
      ++pixel;
      if (++first_kx == w.stride[1]) first_kx = 0, ++last_x;
    };
    for (; !overlapping && pixel < end; advance()) {
      const bool covered = lines && first_kx < w.kernel[1] && last_x < gradient.width;
      write(pixel, HS_LIKELY(covered) ? chosen(line + last_x, row_tap + first_kx) : Floats{});
    }
    for (; pixel < end; advance()) {
      Floats sum = {};
      for (int ox = last_x, kx = first_kx; ox >= 0 && kx < w.kernel[1]; --ox, kx += w.stride[1]) {
        if (ox >= gradient.width) continue;
        for (int i = 0; i < lines; ++i)
          sum += chosen(line - i * gradient.width + ox, row_tap + i * tap_step + kx);
      }
      write(pixel, sum);
    }
  }
}

class PoolBackward : public ByLines {
 public:
  PoolBackward(const hs_pool& pool, int threads) : ByLines(pool.input, threads), pool_(pool) {}

  void run(int task, NoScratch) const {
    const hs_image result = pool_.input;
    each_line(task, pool_.output, result, [&](auto in, auto out, int line) {
      for (int c = 0; c < result.channels; c += kLanes) {
        const Lanes lanes(result.channels - c);
        spread_gradient<decltype(in)>(
            pool_, pool_.output, c, {line * result.width, (line + 1) * result.width},
            [&](Size pixel, Floats sum) HS_LAMBDA {
              __builtin_prefetch(pixel_at<decltype(out)>(result, pixel + result.width) + c, 1);
              store(pixel_at<decltype(out)>(result, pixel) + c, sum, lanes);
            });
      }
    });
  }

 private:
  hs_pool pool_;
};

}  // namespace
