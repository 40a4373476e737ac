// Winograd's F(m x m, 3x3): Y = Aᵀ [(G g Gᵀ) ∘ (Bᵀ d B)] A, one axis at a time.
#pragma once

#include "common.h"

namespace {

// The points 0, ±1 and ∞.
struct Winograd2 {
  static constexpr int kOut = 2, kIn = 4;

  HS_INLINE static void input(const Floats* d, Floats* v) {  // Bᵀ
    v[0] = d[0] - d[2], v[1] = d[2] + d[1], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
  }
  HS_INLINE static void filter(const Floats* g, Floats* u) {  // G
    const Floats even = (g[0] + g[2]) * 0.5f;
    u[0] = g[0], u[1] = even + 0.5f * g[1], u[2] = even - 0.5f * g[1], u[3] = g[2];
  }
  HS_INLINE static void output(const Floats* m, Floats* y) {  // Aᵀ
    y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
  }
  HS_INLINE static void output_adjoint(const Floats* y, Floats* m) {  // A
    m[0] = y[0], m[1] = y[0] + y[1], m[2] = y[0] - y[1], m[3] = y[1];
  }
  HS_INLINE static void filter_adjoint(const Floats* u, Floats* g) {  // Gᵀ
    const Floats even = (u[1] + u[2]) * 0.5f;
    g[0] = u[0] + even, g[1] = (u[1] - u[2]) * 0.5f, g[2] = u[3] + even;
  }
};

// The points 0, ±a, ±b and ∞. These a and b halve the error of the textbook 1 and 2.
struct Winograd4 {
  static constexpr int kOut = 4, kIn = 6;
  static constexpr float a = 0.625f, b = 1.5f, a2 = a * a, b2 = b * b;
  // The reciprocals of Lagrange's denominators.
  static constexpr float n0 = 1 / (a2 * b2), na = 0.5f / (a2 * (a2 - b2)),
                         nb = 0.5f / (b2 * (b2 - a2));

  HS_INLINE static void input(const Floats* d, Floats* v) {
    const Floats even_a = d[4] - b2 * d[2], odd_a = d[3] - b2 * d[1];
    const Floats even_b = d[4] - a2 * d[2], odd_b = d[3] - a2 * d[1];
    v[0] = a2 * b2 * d[0] + (d[4] - (a2 + b2) * d[2]);
    v[1] = even_a + a * odd_a, v[2] = even_a - a * odd_a;
    v[3] = even_b + b * odd_b, v[4] = even_b - b * odd_b;
    v[5] = a2 * b2 * d[1] + (d[5] - (a2 + b2) * d[3]);
  }
  HS_INLINE static void filter(const Floats* g, Floats* u) {
    const Floats even_a = na * g[0] + na * a2 * g[2], even_b = nb * g[0] + nb * b2 * g[2];
    u[0] = n0 * g[0];
    u[1] = even_a + na * a * g[1], u[2] = even_a - na * a * g[1];
    u[3] = even_b + nb * b * g[1], u[4] = even_b - nb * b * g[1];
    u[5] = g[2];
  }
  HS_INLINE static void output(const Floats* m, Floats* y) {
    const Floats sum_a = m[1] + m[2], gap_a = m[1] - m[2], sum_b = m[3] + m[4], gap_b = m[3] - m[4];
    y[0] = m[0] + sum_a + sum_b;
    y[1] = a * gap_a + b * gap_b;
    y[2] = a2 * sum_a + b2 * sum_b;
    y[3] = a2 * a * gap_a + (b2 * b * gap_b + m[5]);
  }
  HS_INLINE static void output_adjoint(const Floats* y, Floats* m) {
    const Floats even_a = y[0] + a2 * y[2], odd_a = y[1] + a2 * y[3];
    const Floats even_b = y[0] + b2 * y[2], odd_b = y[1] + b2 * y[3];
    m[0] = y[0];
    m[1] = even_a + a * odd_a, m[2] = even_a - a * odd_a;
    m[3] = even_b + b * odd_b, m[4] = even_b - b * odd_b;
    m[5] = y[3];
  }
  HS_INLINE static void filter_adjoint(const Floats* u, Floats* g) {
    const Floats sum_a = u[1] + u[2], sum_b = u[3] + u[4];
    g[0] = n0 * u[0] + na * sum_a + nb * sum_b;
    g[1] = na * a * (u[1] - u[2]) + nb * b * (u[3] - u[4]);
    g[2] = u[5] + na * a2 * sum_a + nb * b2 * sum_b;
  }
};

// Applies a transform of In values to Out along both axes: from read(row, column) to
// write(row, column, value).
template <int In, int Out, void Axis(const Floats*, Floats*), class Read, class Write>
HS_INLINE void transform(Read read, Write write) {
  Floats halfway[Out][In];
  HS_UNROLL
  for (int column = 0; column < In; ++column) {
    Floats in[In], out[Out];
    HS_UNROLL
    for (int row = 0; row < In; ++row) in[row] = read(row, column);
    Axis(in, out);
    HS_UNROLL
    for (int row = 0; row < Out; ++row) halfway[row][column] = out[row];
  }
  HS_UNROLL
  for (int row = 0; row < Out; ++row) {
    Floats out[Out];
    Axis(halfway[row], out);
    HS_UNROLL
    for (int column = 0; column < Out; ++column) write(row, column, out[column]);
  }
}

struct Corner {
  int n, y, x;
};

// The Side x Side tiles that cover an image, numbered across the whole batch.
template <int Side>
struct Tiling {
  explicit Tiling(const hs_image& image)
      : down(divide_up(image.height, Side)),
        across(divide_up(image.width, Side)),
        count(image.batch * down * across) {}
  Corner operator[](int tile) const {
    return {tile / across / down, tile / across % down * Side, tile % across * Side};
  }
  void advance(Corner& at) const {
    if ((at.x += Side) < across * Side) return;
    at.x = 0;
    if ((at.y += Side) == down * Side) at.y = 0, ++at.n;
  }
  int down, across, count;
};

// Transforms the In x In pixels from `corner`, with zeros outside the image. Position p of the
// result goes to out[p * stride + (channel - channels.begin)].
template <class T, int In, int Out, void Axis(const Floats*, Floats*), int Stride>
void transform_pixels(const hs_image& image, Corner corner, Range channels, float* out) {
  const Size pitch = image.pitch, line = image.width * pitch;
  const T* origin = pixel_at<T>(image, pixel_index(image, corner.n, corner.y, corner.x));
  const Range rows = inside(corner.y, 1, In, image.height);
  const Range columns = inside(corner.x, 1, In, image.width);
  const bool whole = rows.size() == In && columns.size() == In;
  const auto write = [&](int row, int column, Floats value)
                         HS_LAMBDA { store(out + (row * Out + column) * Stride, value); };
  int c = channels.begin;
  for (; whole && c + kLanes <= channels.end; c += kLanes, out += kLanes) {
    const auto read = [&](int row, int column)
                          HS_LAMBDA { return load(origin + c + row * line + column * pitch); };
    transform<In, Out, Axis>(read, write);
  }
  if (c >= channels.end) return;
  Floats patch[In][In] = {};
  for (; c < channels.end; c += kLanes, out += kLanes) {
    const Lanes lanes(channels.end - c);
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int column = columns.begin; column < columns.end; ++column) {
        patch[row][column] = load(origin + c + row * line + column * pitch, lanes);
      }
    }
    transform<In, Out, Axis>([&](int row, int column) HS_LAMBDA { return patch[row][column]; },
                             write);
  }
}

}  // namespace
