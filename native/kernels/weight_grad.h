// The gradient of the weights: gradientᵀ x input, summed over pixels or Winograd tiles.
// The sum runs across the batch, so the scales do too: one for each channel and block of terms.
#pragma once

#include "patches.h"
#include "product.h"
#include "transforms.h"

namespace {

// A source says how both operands are read and how the products become weights.
// `read_*` fill values[position][term][kWidth] for up to kWidth columns, and pad the last vector.
// kTerms share a scale. They are fewer than kMaxDepth so that those values stay cached.
class DirectSource {
 public:
  static constexpr int kPositions = 1, kTerms = 128, kWidth = 2 * kPanel,
                       kStride = kWidth + kLineFloats;

  explicit DirectSource(const hs_weight_grad& grad) : grad_(grad) {}
  int terms() const { return pixels(grad_.gradient); }
  int columns() const { return taps(grad_.window) * grad_.input.channels; }

  void read_input(Range terms, Range columns, float* values) const {
    const Patches patches{grad_.input, grad_.window, grad_.gradient.height, grad_.gradient.width};
    patches.gather(terms, columns, values, kStride);
  }
  void read_gradient(Range terms, Range filters, float* values) const {
    Patches{grad_.gradient, kPointwise, 1, 1}.gather(terms, filters, values, kStride);
  }

  HS_INLINE void write(const float* product, Size, int column, float* filter, bool add) const {
    const Lanes lanes(columns() - column);
    float* out = filter + column;
    store(out, add ? load(product) + load(out, lanes) : load(product), lanes);
  }

 private:
  hs_weight_grad grad_;
};

template <class Form>
class WinogradSource {
  static constexpr int kIn = Form::kIn, kOut = Form::kOut;

 public:
  static constexpr int kPositions = kIn * kIn, kTerms = 64, kWidth = kPanel, kStride = kWidth;

  explicit WinogradSource(const hs_weight_grad& grad) : grad_(grad), tiling_(grad.gradient) {}
  int terms() const { return tiling_.count; }
  int columns() const { return grad_.input.channels; }

  void read_input(Range tiles, Range channels, float* values) const {
    read<kIn, Form::input>(grad_.input, grad_.window.padding, tiles, channels, values);
  }
  void read_gradient(Range tiles, Range filters, float* values) const {
    read<kOut, Form::output_adjoint>(grad_.gradient, kPointwise.padding, tiles, filters, values);
  }

  HS_INLINE void write(const float* product, Size stride, int column, float* filter,
                       bool add) const {
    const Lanes lanes(columns() - column);
    const Size channels = columns();
    transform<Axis<kIn, 3, Form::filter_adjoint>>(
        [&](int y, int x) HS_LAMBDA { return load(product + (y * kIn + x) * stride); },
        [&](int y, int x, Floats value) HS_LAMBDA {
          float* out = filter + (y * 3 + x) * channels + column;
          store(out, add ? value + load(out, lanes) : value, lanes);
        });
  }

 private:
  template <int Side, void Apply(const Floats*, Floats*)>
  void read(const hs_image& image, const int32_t* padding, Range tiles, Range channels,
            float* values) const {
    with_type(image, [&](auto element) {
      Corner at = tiling_[tiles.begin];
      for (int tile = 0; tile < tiles.size(); ++tile, tiling_.advance(at)) {
        transform_pixels<decltype(element), kTerms * kStride + kLineFloats, 0,
                         Axis<Side, kIn, Apply>>(
            image, {at.n, at.y - padding[0], at.x - padding[1]}, channels, values + tile * kStride);
      }
    });
  }

  hs_weight_grad grad_;
  Tiling<kOut> tiling_;
};

// Tasks are groups x parts of the terms x ranges of filters. Each part has its own result.
// A task takes its terms in rounds: it quantizes all of a round's input, which then streams past
// one batch of filters after another.
template <class Source>
class WeightGrad {
  static constexpr int kPositions = Source::kPositions, kTerms = Source::kTerms;
  static constexpr int kPlane = kTerms * Source::kStride + kLineFloats;
  static constexpr int kFilters = 48;  // in a batch: whole vectors of 8 or 16, and few tiles
  static constexpr int kGradientWords = (1 + kTerms / 2) * kFilters;
  static constexpr int kProductStride = kFilters * kPanel + kLineFloats;

 public:
  struct Scratch {
    float* values;
    int32_t* gradient;  // [position][block][1 + pair][filter]: scales, then pairs
    int32_t* input;     // [panel][position][block] segments
    float* products;    // [position][filter][kPanel]
  };

  WeightGrad(const hs_weight_grad& grad, Cores cores)
      : grad_(grad),
        how_(cores.multiplier == Multiplier::kPlain ? Multiplier::kPlain : Multiplier::kVnni) {
    const Source source = source_of(0);
    terms_ = source.terms(), columns_ = source.columns();
    filters_ = grad.gradient.channels / grad.groups;
    // Splitting the filters makes every task read the input. Splitting the terms makes every
    // task write a whole result.
    const int wanted = divide_up(cores.threads, grad.groups);
    parts_ = max(1, min(wanted, Size{terms_} * kPositions / (8 * filters_)));
    while (wanted % parts_) --parts_;
    ranges_ = min(wanted / parts_, divide_up(filters_, kLanes));
    parts_ = min(parts_, terms_);
    // Every round passes over the whole result, so a large result wants long rounds, up to the
    // 8 MiB that a shared cache can be expected to keep.
    const Size block_bytes = Size{kPositions} * kTerms * 2 * round_up(columns_, kPanel);
    const Size budget = max(kL2Bytes / 2, min(filters_ * filter_size() * 4, 8 << 20));
    const Size cached_blocks = kL2Bytes / (kPositions * kGradientWords * 4);
    round_ =
        max(1, min(min(budget / block_bytes, cached_blocks), divide_up(terms_, parts_ * kTerms)));
  }

  int parts() const { return parts_; }
  int tasks() const { return parts_ * grad_.groups * ranges_; }

  Scratch scratch(Arena& arena) const {
    const Size segments = divide_up(columns_, kPanel) * kPositions * round_;
    return {arena.take<float>(kPositions * kPlane),
            arena.take<int32_t>(kPositions * round_ * kGradientWords),
            arena.take<int32_t>(segments * Segment::words(kTerms)),
            arena.take<float>(kPositions * kProductStride)};
  }

  // Tasks are numbered by part first.
  void run(int task, const Scratch& scratch, float* result) const {
    const int group = task / parts_ / ranges_;
    const Range vectors = share(divide_up(filters_, kLanes), ranges_, task / parts_ % ranges_);
    const Range all = share(terms_, parts_, task % parts_);
    const Source source = source_of(group);
    const int rounds = divide_up(all.size(), round_ * kTerms);
    const int batches = divide_up(vectors.size() * kLanes, kFilters);
    for (int round = 0; round < rounds; ++round) {
      const Range some = share(all.size(), rounds, round);
      const Round terms{all.begin + some.begin, some.size(), int(divide_up(some.size(), kTerms))};
      quantize_input(source, terms, scratch);
      Lookahead next = operands(all.begin + some.end, round + 1 < rounds ? some.size() : 0);
      for (int batch = 0; batch < batches; ++batch) {
        const Range part = share(vectors.size(), batches, batch);
        const Range filters{(vectors.begin + part.begin) * kLanes,
                            int(min(filters_, (vectors.begin + part.end) * kLanes))};
        quantize_gradient(source, terms, filters, scratch);
        float* out = result + (Size{group} * filters_ + filters.begin) * filter_size();
        for (int panel = 0; panel * kPanel < columns_; ++panel) {
          multiply_panel(source, terms, filters.size(), panel, scratch, out, round > 0, next);
        }
      }
    }
  }

 private:
  struct Round {
    Range operator[](int block) const {
      const Range part = share(count, blocks, block);
      return {first + part.begin, first + part.end};
    }
    int longest() const { return divide_up(count, blocks); }
    int first, count, blocks;
  };

  Source source_of(int group) const {
    hs_weight_grad one = grad_;
    one.input = group_of(one.input, one.groups, group);
    one.gradient = group_of(one.gradient, one.groups, group);
    return Source(one);
  }
  // The pixels that some terms read. A round's are fetched while the round before multiplies.
  Lookahead operands(int first, int count) const {
    Lookahead lookahead;
    const hs_image* const images[] = {&grad_.gradient, &grad_.input};
    for (const hs_image* image : images) {
      const double pace = double(pixels(*image)) / terms_;
      if (count && grad_.groups == 1) lookahead.add(*image, first * pace, count * pace);
    }
    return lookahead;
  }
  Size filter_size() const {
    return Size{taps(grad_.window)} * (grad_.input.channels / grad_.groups);
  }
  static int32_t* gradient_at(const Scratch& scratch, Round terms, int position, int block) {
    return scratch.gradient + (position * terms.blocks + block) * kGradientWords;
  }
  static int32_t* input_at(const Scratch& scratch, Round terms, int panel, int position,
                           int block) {
    const Size index = (Size{panel} * kPositions + position) * terms.blocks + block;
    return scratch.input + index * Segment::words(terms.longest());
  }

  void quantize_gradient(const Source& source, Round terms, Range filters,
                         const Scratch& scratch) const {
    for (int block = 0; block < terms.blocks; ++block) {
      const Range some = terms[block];
      for (int first = filters.begin; first < filters.end; first += Source::kWidth) {
        const int count = min(Source::kWidth, filters.end - first);
        source.read_gradient(some, {first, first + count}, scratch.values);
        for (int position = 0; position < kPositions; ++position) {
          for (int lane = 0; lane < count; lane += kLanes) {
            int32_t* out =
                gradient_at(scratch, terms, position, block) + first - filters.begin + lane;
            quantize_columns(scratch.values + position * kPlane + lane, Source::kStride,
                             some.size(), kEvenLimits, out + kFilters, kFilters,
                             reinterpret_cast<float*>(out));
          }
        }
      }
    }
  }

  void quantize_input(const Source& source, Round terms, const Scratch& scratch) const {
    for (int block = 0; block < terms.blocks; ++block) {
      const Range some = terms[block];
      for (int first = 0; first < columns_; first += Source::kWidth) {
        const int count = min(Source::kWidth, columns_ - first);
        source.read_input(some, {first, first + count}, scratch.values);
        for (int position = 0; position < kPositions; ++position) {
          for (int lane = 0; lane < count; lane += kLanes) {
            const Segment segment{
                input_at(scratch, terms, (first + lane) / kPanel, position, block)};
            segment.quantize(lane % kPanel, scratch.values + position * kPlane + lane,
                             Source::kStride, some.size(), kEvenLimits);
          }
        }
      }
    }
  }

  void multiply_panel(const Source& source, Round terms, int filters, int panel,
                      const Scratch& scratch, float* result, bool add, Lookahead& next) const {
    const int column = panel * kPanel, columns = min(kPanel, columns_ - column);
    const Size filter_stride = filter_size();
    const Product<Layout::kByPair> product(how_, filters, columns);
    const int pieces = filter_stride / columns_;
    for (int position = 0; position < kPositions; ++position) {
      // The result's cache lines lie far apart, so they are asked for a few at a time beforehand.
      const Range rows_ahead = share(filters, kPositions, position);
      for (int i = rows_ahead.begin * pieces; i < rows_ahead.end * pieces; ++i) {
        for (int lane = 0; lane < columns; lane += kLineFloats) {
          __builtin_prefetch(result + Size{i} * columns_ + column + lane, 0, 2);
        }
      }
      for (int block = 0; block < terms.blocks; ++block) {
        const int32_t* gradient = gradient_at(scratch, terms, position, block);
        const Rows rows{gradient + kFilters, reinterpret_cast<const float*>(gradient), kFilters};
        product(rows, input_at(scratch, terms, panel, position, block), terms[block].size(),
                scratch.products + position * kProductStride, block > 0, &next);
      }
    }
    for (int row = 0; row < filters; ++row) {
      for (int lane = 0; lane < columns; lane += kLanes) {
        source.write(scratch.products + row * kPanel + lane, kProductStride, column + lane,
                     result + row * filter_stride, add);
      }
    }
  }

  hs_weight_grad grad_;
  Multiplier how_;
  int terms_, columns_, filters_, parts_, ranges_, round_;
};

}  // namespace
