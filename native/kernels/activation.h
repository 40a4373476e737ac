// Activations and their derivatives. Each passes NaN on.
#pragma once

#include "common.h"

namespace {

constexpr float kLog2E = 1.44269504f;

// To about 2e-7, for arguments clamped to ±40: past that no activation here changes.
HS_INLINE Floats bounded_exp(Floats x) {
  x = min(broadcast(40.f), max(broadcast(-40.f), x));
  const Ints power = round_to_int(x * kLog2E);
  const Floats r = x - __builtin_convertvector(power, Floats) * 0.693147181f;
  const Floats tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720));
  const Floats series = 1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * tail)));
  return series * Floats((((power & 0xff) + 127) & 0xff) << 23);
}

// factor x 2^x to 1e-4, a fifth of FP16's rounding, and exact at the integers. It raises no
// overflow flag.
HS_INLINE Floats quick_exp2(Floats x, float factor = 1) {
  return exp2_from_fraction(x, [=](Floats f) HS_LAMBDA {
    const Floats tail = factor * 0.22630768f + f * (factor * 0.07826797f);
    return factor + f * (factor * 0.69542435f + f * tail);
  });
}

// Unlike the instructions, these pass on a NaN in either place.
HS_INLINE Floats maximum(Floats a, Floats b) { return a == a ? max(a, b) : a; }
HS_INLINE Floats minimum(Floats a, Floats b) { return a == a ? min(a, b) : a; }

struct Identity {
  HS_INLINE Floats operator()(Floats x) const { return x; }
  HS_INLINE Floats derivative(Floats) const { return broadcast(1.f); }
};

// ReLU, leaky ReLU and PReLU.
struct Leaky {
  Floats slope;
  HS_INLINE Floats operator()(Floats x) const { return scale_negatives(x, slope); }
  HS_INLINE Floats derivative(Floats x) const { return x > 0 ? broadcast(1.f) : slope; }
};

struct Relu6 {
  HS_INLINE Floats operator()(Floats x) const { return min(broadcast(6.f), max(Floats{}, x)); }
  HS_INLINE Floats derivative(Floats x) const {
    return x > 0 ? (x < 6 ? broadcast(1.f) : Floats{}) : Floats{};
  }
};

struct HardSigmoid {
  HS_INLINE Floats operator()(Floats x) const {
    return min(broadcast(1.f), max(Floats{}, x * (1.f / 6) + 0.5f));
  }
  HS_INLINE Floats derivative(Floats x) const { return x * x < 9 ? broadcast(1.f / 6) : Floats{}; }
};

struct HardSwish {
  HS_INLINE Floats operator()(Floats x) const { return x * HardSigmoid{}(x); }
  HS_INLINE Floats derivative(Floats x) const {
    return x > -3 ? (x < 3 ? x * (1.f / 3) + 0.5f : broadcast(1.f)) : Floats{};
  }
};

// 1 / (1 + 2^x)
HS_INLINE Floats quick_gate(Floats x) { return quick_divide(broadcast(1.f), 1.f + quick_exp2(x)); }

// To 1e-4, a fifth of FP16's rounding.
struct Swish {
  HS_INLINE Floats operator()(Floats x) const { return x * quick_gate(x * -kLog2E); }
  HS_INLINE Floats derivative(Floats x) const {
    const Floats gate = quick_gate(x * -kLog2E), y = x * gate;
    return gate + y - y * gate;
  }
};

// Takes x times kInputScale, a product that joins the sum with the bias for nothing.
struct QuickSwish {
  static constexpr float kInputScale = -kLog2E;
  HS_INLINE QuickSwish() { keep_in_register(one); }
  HS_INLINE Floats operator()(Floats scaled) const {
    return quick_divide(scaled, quick_exp2(scaled, kInputScale) * one + kInputScale);
  }
  Floats one = broadcast(1.f);  // moves a sum to the multiplying pipes, which have less to do
};

template <class Function>
constexpr float kInputScaleOf = 1;
template <>
constexpr float kInputScaleOf<QuickSwish> = QuickSwish::kInputScale;

// Both forms are x / (1 + 2^p(x)) with an odd p. The one by tanh is exactly that, and a minimax fit
// comes within 3e-5 of the one by erf.
struct Gelu {
  static constexpr float kReach = 7;  // the fit turns back past this, where the gate is 0 or 1
  explicit Gelu(int function)
      : first(function == HS_GELU ? -2.3022082f : -2.3011205f),
        third(function == HS_GELU ? -0.10294324f : -0.10677673f),
        fifth(function == HS_GELU ? 0 : 0.0010144819f) {}
  HS_INLINE Floats operator()(Floats x) const {
    const Floats square = min(x * x, broadcast(kReach * kReach));
    return quick_divide(x, 1.f + quick_exp2(x * (first + square * (third + square * fifth))));
  }
  HS_INLINE Floats derivative(Floats x) const {
    const Floats square = min(x * x, broadcast(kReach * kReach));
    const Floats gate = quick_gate(x * (first + square * (third + square * fifth)));
    const Floats slope = (first + square * (3 * third + square * (5 * fifth))) * (-1 / kLog2E);
    return gate + x * slope * (gate - gate * gate);
  }
  float first, third, fifth;
};

// Any function, chosen on each call. All but GELU are as accurate as FP32.
// halfstep.cpp has refused every code that is not handled here.
struct AnyFunction {
  hs_activation activation;

  HS_INLINE Floats operator()(Floats x) const {
    const int function = activation.function;
    if (function == HS_LINEAR) return x;
    if (function == HS_LEAKY) return Leaky{broadcast(activation.slope)}(x);
    if (function == HS_RELU6) return Relu6{}(x);
    if (function > HS_MISH) return of_the_rest(x);
    const Floats e = bounded_exp(x);
    // tanh(softplus x) = n / (n + 2) with n = e (e + 2)
    const Floats n = function == HS_MISH ? e * (0.5f * e + 1.f) : e;
    const Floats gate = n / (n + 1.f);
    return function == HS_LOGISTIC ? gate : x * gate;
  }

  // For the functions that `with_activation` leaves to this class.
  HS_INLINE Floats derivative(Floats x) const {
    if (activation.function == HS_RELU6) return Relu6{}.derivative(x);
    if (activation.function == HS_HARDSIGMOID) return HardSigmoid{}.derivative(x);
    const bool tanh = activation.function == HS_TANH;  // 2 logistic(2x) - 1
    const Floats e = bounded_exp(tanh ? x + x : x);
    const bool mish = activation.function == HS_MISH;
    const Floats n = mish ? e * (0.5f * e + 1.f) : e;
    const Floats rest = 1.f / (n + 1.f);
    const Floats slope = (mish ? e * (e + 1.f) : e) * rest * rest;
    return tanh ? 4 * slope : activation.function == HS_LOGISTIC ? slope : n * rest + x * slope;
  }

 private:
  HS_INLINE Floats of_the_rest(Floats x) const {
    if (activation.function == HS_HARDSWISH) return HardSwish{}(x);
    if (activation.function == HS_HARDSIGMOID) return HardSigmoid{}(x);
    if (activation.function != HS_TANH) return Gelu(activation.function)(x);
    // Near zero the difference would cancel, so the series serves there.
    const Floats e = bounded_exp(x + x), near = min(broadcast(1.f), max(broadcast(-1.f), x));
    const Floats square = near * near;
    const Floats series = near + near * square * (square * (2.f / 15) - 1.f / 3);
    return square < 0.01f ? series : (e - 1.f) / (e + 1.f);
  }
};

// Calls `body` with the function and its derivative. `quick`: swish may be off by 1e-4.
template <class Body>
HS_INLINE void with_activation(hs_activation activation, bool quick, Body body) {
  const int function = activation.function;
  if (function == HS_LINEAR) return body(Identity{});
  if (function == HS_LEAKY) return body(Leaky{broadcast(activation.slope)});
  if (function == HS_HARDSWISH) return body(HardSwish{});
  if (function == HS_SWISH && quick) return body(Swish{});
  if (function == HS_GELU || function == HS_GELU_ERF) return body(Gelu(function));
  body(AnyFunction{activation});
}

}  // namespace
