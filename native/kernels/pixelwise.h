// The layers between convolutions: pooling, and copying with a sum, an activation or enlargement.
#pragma once

#include "activation.h"

namespace {

// A kernel whose tasks are runs of output lines.
class ByLines {
 public:
  ByLines(const hs_image& output, int threads)
      : lines_(output.batch * output.height),
        tasks_(task_count(lines_, divide_up(8192, output.width * output.channels), threads)) {}
  int tasks() const { return tasks_; }
  NoScratch scratch(Arena&) const { return {}; }

 protected:
  // Calls body(input element, output element, line) for each line of a task.
  template <class Body>
  void each_line(int task, const hs_image& input, const hs_image& output, Body body) const {
    const Range lines = share(lines_, tasks_, task);
    with_type(input, [&](auto in) {
      with_type(output, [&](auto out) {
        for (int line = lines.begin; line < lines.end; ++line) body(in, out, line);
      });
    });
  }

 private:
  int lines_, tasks_;
};

class Pool : public ByLines {
 public:
  Pool(const hs_pool& pool, int threads) : ByLines(pool.output, threads), pool_(pool) {}

  void run(int task, NoScratch) const {
    each_line(task, pool_.input, pool_.output, [&](auto in, auto out, int line) {
      pool_line<decltype(in), decltype(out)>(line);
    });
  }

 private:
  template <class In, class Out>
  void pool_line(int line) const {
    const hs_image in = pool_.input, out = pool_.output;
    const hs_window w = pool_.window;
    const bool mean = pool_.mean;
    const int n = line / out.height, top = line % out.height * w.stride[0] - w.padding[0];
    const Range ys{int(max(top, 0)), int(min(top + w.kernel[0], in.height))};
    for (int x = 0; x < out.width; ++x) {
      const int left = x * w.stride[1] - w.padding[1];
      const Range xs{int(max(left, 0)), int(min(left + w.kernel[1], in.width))};
      Out* target = pixel_at<Out>(out, Size{line} * out.width + x);
      for (int c = 0; c < in.channels; c += kLanes) {
        const Lanes lanes(in.channels - c);
        Floats sum = {}, peak = broadcast(-__builtin_inff());
        for (int y = ys.begin; y < ys.end; ++y) {
          const In* source = pixel_at<In>(in, pixel_index(in, n, y, xs.begin)) + c;
          for (int i = 0; i < xs.size(); ++i, source += in.pitch) {
            const Floats value = load(source, lanes);
            sum += value, peak = max(peak, value);
          }
        }
        // The sum carries the NaN that the maximum would drop.
        store(target + c, mean ? sum / float(ys.size() * xs.size()) : sum == sum ? peak : sum, lanes);
      }
    }
  }

  hs_pool pool_;
};

class Map : public ByLines {
 public:
  Map(const hs_map& map, int threads) : ByLines(map.output, threads), map_(map) {}

  void run(int task, NoScratch) const {
    each_line(task, map_.input, map_.output, [&](auto in, auto out, int line) {
      map_line<decltype(in), decltype(out)>(line);
    });
  }

 private:
  template <class In, class Out>
  void map_line(int line) const {
    const hs_map map = map_;
    const AnyFunction function{map.activation};
    const In* source = pixel_at<In>(map.input, Size{line / map.factor} * map.input.width);
    Size pixel = Size{line} * map.output.width;
    for (int x = 0; x < map.input.width; ++x, source += map.input.pitch) {
      for (int copy = 0; copy < map.factor; ++copy, ++pixel) {
        for (int c = 0; c < map.input.channels; c += kLanes) {
          const Lanes lanes(map.input.channels - c);
          Floats value = load(source + c, lanes);
          if (map.addend.data) value += load(pixel_at<In>(map.addend, pixel) + c, lanes);
          store(pixel_at<Out>(map.output, pixel) + c, function(value), lanes);
        }
      }
    }
  }

  hs_map map_;
};

}  // namespace
