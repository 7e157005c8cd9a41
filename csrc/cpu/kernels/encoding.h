// The arithmetic that only encoders have: LayerNorm, and the activations that have no gate.
#pragma once

#include "kernels/activations.h"

namespace sluice::SLUICE_ISA {

// GELU is `max(x, 0) - |x| erfc(|x| / sqrt 2) / 2`. Formula 7.1.26 of Abramowitz and Stegun gives erfc.
SLUICE_INLINE Floats gelu(Floats x) {
  constexpr float kSlope = 0.3275911f * 0.70710678f;
  constexpr float kSeries[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  const Floats size = as_floats(magnitude_bits(x));
  const Floats t = divide(splat(1), multiply_add(size, splat(kSlope), splat(1)));
  Floats series = splat(-kSeries[0] / 2);
  SLUICE_UNROLL
  for (int term = 1; term < 5; ++term) series = multiply_add(series, t, splat(-kSeries[term] / 2));
  const Floats bell = exponential(multiply(multiply(x, x), splat(-0.5f)));
  return multiply_add(multiply(series, multiply(t, size)), bell, maximum(splat(0), x));
}

SLUICE_INLINE Floats hyperbolic_tangent(Floats x) {
  return subtract(times_sigmoid(splat(2), add(x, x)), splat(1));
}

template <Unary Kind>
void store_unary(const float* result, const float* bias, const Destination& to) {
  for (int row = 0; row < to.rows; row += kLanes) {
    const int count = to.rows - row;
    const Floats offset = bias ? load_first(bias + row, count) : splat(0);
    for (int token = 0; token < to.tokens; ++token) {
      const Floats x = add(load(result + token * kBlockRows + row), offset);
      store_first(to.out + token * to.stride + row, count,
                  Kind == Unary::kGelu ? gelu(x) : hyperbolic_tangent(x));
    }
  }
}

inline void store_activated(Unary unary, const float* result, const float* bias, const Destination& to) {
  (unary == Unary::kGelu ? store_unary<Unary::kGelu> : store_unary<Unary::kTanh>)(result, bias, to);
}

inline void layer_norm(float* x, int columns, Norm norm, const float* bias) {
  Floats sums = splat(0);
  for (int at = 0; at < columns; at += kLanes) sums = add(sums, load_first(x + at, columns - at));
  const float mean = sum_lanes(sums) / static_cast<float>(columns);
  const auto centred = [&](int at) SLUICE_INLINE_LAMBDA {
    return subtract(load_first(x + at, columns - at, mean), splat(mean));
  };
  const Floats factor = splat(inverse_rms(columns, norm.epsilon, centred));
  for (int at = 0; at < columns; at += kLanes) {
    const int count = columns - at;
    store_first(x + at, count,
                multiply_add(multiply(centred(at), factor), load_first(norm.weight + at, count),
                             load_first(bias + at, count)));
  }
}

}  // namespace sluice::SLUICE_ISA
