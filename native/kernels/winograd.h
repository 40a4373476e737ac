// 3x3 convolution with a stride of 1 or 2, and for 1 the gradient of its input.
#pragma once

#include "pack.h"
#include "task_grid.h"

namespace {

template <class Form>
class WinogradConv {
  static constexpr int kIn = Form::kIn, kOut = Form::kOut, kPositions = kIn * kIn;
  static constexpr int kValueStride = kMaxDepth + kLineFloats;
  // Results wait for the writer in a strip of this many pixels across, in the first-level cache.
  static constexpr int kStrip = 32;

 public:
  struct Scratch {
    float* values;  // one tile on its way in, or a strip on its way out
    RowMatrices tiles;
    float* products;         // [position][tile][kPanel]
    mutable Size held = -1;  // the block in `tiles`
  };

  WinogradConv(const hs_conv& conv, Cores cores)
      : conv_(conv),
        weights_(conv, cores),
        tiling_(unpooled(conv)),
        grid_({conv.groups, tiling_.count, weights_.columns, kPositions * weights_.blocks.depth,
               most_tiles(), kTileCost, kPanelCost},
              cores.threads),
        product_stride_(grid_.block_rows() * kPanel + kLineFloats) {}

  int tasks() const { return grid_.tasks(); }

  Scratch scratch(Arena& arena) const {
    return {
        arena.take<float>(max(kPositions * kValueStride, kOut * kStrip * kPanel)),
        RowMatrices(arena, kPositions, grid_.block_rows(), weights_.blocks, weights_.multiplier),
        arena.take<float>(kPositions * product_stride_)};
  }

  void run(int index, const Scratch& scratch) const {
    const TaskGrid::Task task = grid_[index];
    const hs_conv conv = group_of(conv_, task.group);
    grid_.each_block(task, scratch.held, [&](Range tiles, bool fresh) {
      if (fresh) with_type(conv.input, [&](auto x) { read<decltype(x)>(conv, tiles, scratch); });
      convolve(conv, task, tiles, scratch);
    });
  }

 private:
  // As TaskGrid takes them. Both exceed a direct product's: a tile is transformed too, and the
  // weights are larger and come from further away.
  static constexpr float kTileCost = 1.2f, kPanelCost = 8;

  void convolve(const hs_conv& conv, TaskGrid::Task task, Range tiles,
                const Scratch& scratch) const {
    Lookahead lookahead;
    if (weights_.stay_cached && task.panels.end == weights_.panels) {
      // Tiles cover the pixels at this pace. Whole lines ahead, the order within them is of no
      // matter.
      const auto follow = [&](const hs_image& image, int lines) {
        const Range span{share(pixels(image), tiling_.count, tiles.begin).begin,
                         share(pixels(image), tiling_.count, tiles.end).begin};
        lookahead.add(image, span.end + Size{lines} * image.width, span.size() + 1);
      };
      follow(conv.residual, kOut), follow(conv.output, kOut), follow(conv.input, kIn);
    }
    for (int panel = task.panels.begin; panel < task.panels.end; ++panel) {
      const auto product = scratch.tiles.product(tiles.size(), weights_.columns_of(panel));
      const auto positions_for = [](int weight) {
        return Range{weight, weight + 1 < Form::kWeights ? weight + 1 : kIn};
      };
      const int32_t* weights = weights_.at(task.group, panel, 0);
      for (int down = 0; down < Form::kWeights; ++down) {
        for (int along = 0; along < Form::kWeights; ++along, weights += weights_.position_words) {
          const Range ys = positions_for(down), xs = positions_for(along);
          for (int y = ys.begin; y < ys.end; ++y) {
            for (int position = y * kIn + xs.begin; position < y * kIn + xs.end; ++position) {
              scratch.tiles.multiply_panel(product, position, 0, weights,
                                           scratch.products + position * product_stride_,
                                           &lookahead);
            }
          }
        }
      }
      write(conv, panel, tiles, scratch);
    }
  }

  // Small weights stay in the core's own cache, next to few tiles. Large ones stream past, and
  // each pass over them should serve many tiles, even if those overflow that cache a little.
  int most_tiles() const {
    const Size tile_bytes =
        kPositions * (2 * round_up(weights_.blocks.depth, 2 * kLanes) + 4 * kPanel);
    const int tile = tallest_tile(weights_.multiplier);
    if (weights_.stay_cached) return round_up(divide_up(kL2Bytes * 5 / 16, tile_bytes), tile);
    return max(64, kL2Bytes * 5 / 4 / tile_bytes);
  }

  template <class T>
  void read(const hs_conv& conv, Range tiles, const Scratch& scratch) const {
    const int* padding = conv.window.padding;
    const int top = conv.transposed ? 2 - padding[0] : padding[0];
    const int left = conv.transposed ? 2 - padding[1] : padding[1];
    Corner at = tiling_[tiles.begin];
    for (int tile = 0; tile < tiles.size(); ++tile, tiling_.advance(at)) {
      for (int block = 0; block < weights_.blocks.count; ++block) {
        const Range channels = weights_.blocks[block];
        const Corner corner{at.n, at.y * Form::kStride - top, at.x * Form::kStride - left};
        transform_tile<T>(conv.input, corner, channels, scratch.values);
        quantize_rows<kValueStride, kPositions>(scratch.values, kPositions, channels.size(),
                                                sizeof(T) == 4,
                                                scratch.tiles.positions_of(tile, block));
      }
    }
  }

  template <class T>
  static void transform_tile(const hs_image& image, Corner corner, Range channels, float* values) {
    if constexpr (Form::kStride == 1) {
      transform_pixels<T, kValueStride, kOut, Axis<kIn, kIn, Form::input>>(image, corner, channels,
                                                                           values);
    } else {
      // In four parts, each of which fits the registers.
      const auto part = [&](auto down, auto along, int y, int x) {
        transform_pixels<T, kValueStride, kOut, decltype(down), decltype(along), 2, kIn>(
            image, {corner.n, corner.y + y, corner.x + x}, channels,
            values + (y * kIn + x) * Form::kEven * kValueStride);
      };
      const Axis<Form::kEven, Form::kEven, Form::even_input> even;
      const Axis<kOut, kOut, Form::odd_input> odd;
      part(even, even, 0, 0), part(even, odd, 0, 1), part(odd, even, 1, 0), part(odd, odd, 1, 1);
    }
  }

  void write(const hs_conv& conv, int panel, Range tiles, const Scratch& scratch) const {
    const Writer writer(conv);
    const hs_image &out = conv.output, full = unpooled(conv);
    const Next next = panel + 1 < weights_.panels ? Next{0, kPanel} : Next{};
    const int shrink = conv.pooled ? 1 : 0;
    Corner at = tiling_[tiles.begin];
    for (int tile = 0; tile < tiles.size();) {
      const int count = min(min(tiles.size() - tile, kStrip / kOut), tiling_.across - at.x / kOut);
      transform_back(scratch.products + tile * kPanel, count, weights_.columns_of(panel),
                     scratch.values);
      const int rows = min(kOut, full.height - at.y), width = min(count * kOut, full.width - at.x);
      if (conv.pooled) halve(rows, width, weights_.columns_of(panel), scratch.values);
      const int top = at.y >> shrink, left = at.x >> shrink;
      for (int y = 0; y < min(kOut >> shrink, out.height - top); ++y) {
        writer.write(panel * kPanel, pixel_index(out, at.n, top + y, left),
                     min(count * kOut >> shrink, out.width - left),
                     {scratch.values + y * kStrip * kPanel}, next);
      }
      tile += count, at.x += (count - 1) * kOut;
      tiling_.advance(at);
    }
  }

  // To strip[row][kStrip pixels][kPanel].
  __attribute__((noinline)) void transform_back(const float* products, int tiles, int columns,
                                                float* strip) const {
    const Size stride = product_stride_;
    for (int tile = 0; tile < tiles; ++tile, products += kPanel, strip += kOut * kPanel) {
      for (int lane = 0; lane < columns; lane += kLanes) {
        const float* column = products + lane;
        transform<Axis<kIn, kOut, Form::output>>(
            [&](int y, int x) HS_LAMBDA {
              if (x && !y)
                asm("" : "+r"(column += stride));  // or GCC keeps 36 offsets on the stack
              return load(column + y * kIn * stride);
            },
            [&](int y, int x, Floats value)
                HS_LAMBDA { store(strip + (y * kStrip + x) * kPanel + lane, value); });
      }
    }
  }

  // In place, to the maximum of each 2x2 block.
  static void halve(int rows, int width, int columns, float* strip) {
    for (int y = 0; y < rows; y += 2) {
      const Size down = y + 1 < rows ? kStrip * kPanel : 0;
      for (int x = 0; x < width; x += 2) {
        const Size right = x + 1 < width ? kPanel : 0;
        for (int lane = 0; lane < columns; lane += kLanes) {
          const float* p = strip + (y * kStrip + x) * kPanel + lane;
          store(strip + (y / 2 * kStrip + x / 2) * kPanel + lane,
                maximum(maximum(load(p), load(p + right)),
                        maximum(load(p + down), load(p + down + right))));
        }
      }
    }
  }

  const hs_conv& conv_;
  PackedWeights weights_;
  Tiling<kOut> tiling_;
  TaskGrid grid_;
  Size product_stride_;
};

}  // namespace
