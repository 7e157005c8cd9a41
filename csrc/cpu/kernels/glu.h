// The gated linear units that `Glu` in kernels/shapes.py defines. Each keeps a NaN in either operand.
#pragma once

#include "kernels/common.h"

namespace sluice::SLUICE_ISA {

// GELU's tanh form is `x * sigmoid(kLinear * x + kCubic * x^3)`.
SLUICE_INLINE Floats geglu(Floats gate, Floats up) {
  constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear, kDivisor = 32;
  constexpr float kLeast = -50;  // keeps the products of very negative gates from being subnormal, and slow
  const Floats cubic = multiply(gate, multiply_add(multiply(gate, gate), splat(kCubic), splat(kLinear)));
  return multiply(times_sigmoid(gate, maximum(splat(kLeast), cubic)), multiply(up, splat(1 / kDivisor)));
}

SLUICE_INLINE Floats clamped_swiglu(Floats gate, Floats up) {
  constexpr float kLimit = 7, kSlope = 1.702f;
  gate = minimum(splat(kLimit), gate);
  up = minimum(splat(kLimit), maximum(splat(-kLimit), up));
  return multiply(times_sigmoid(gate, multiply(gate, splat(kSlope))), add(up, splat(1)));
}

template <Glu Kind>
void store_glu(const float* gate, const float* up, const Destination& to) {
  for (int token = 0; token < to.tokens; ++token) {
    for (int row = 0; row < to.rows; row += kLanes) {
      const Floats gates = load(gate + token * kBlockRows + row), ups = load(up + token * kBlockRows + row);
      store_first(to.out + token * to.stride + row, to.rows - row,
                  Kind == Glu::kGeGlu     ? geglu(gates, ups)
                  : Kind == Glu::kClamped ? clamped_swiglu(gates, ups)
                                          : multiply(silu(gates), ups));
    }
  }
}

inline void store_gated(Glu glu, const float* gate, const float* up, const Destination& to) {
  switch (glu) {
    case Glu::kSwiGlu:
      return store_glu<Glu::kSwiGlu>(gate, up, to);
    case Glu::kGeGlu:
      return store_glu<Glu::kGeGlu>(gate, up, to);
    case Glu::kClamped:
      return store_glu<Glu::kClamped>(gate, up, to);
    case Glu::kSquaredRelu:  // It has no gate, and the bindings refuse it for a matmul.
      break;
  }
}

inline void squared_relu(float* x, int count) {
  for (int at = 0; at < count; at += kLanes) {
    const Floats positive = maximum(splat(0), load_first(x + at, count - at));
    store_first(x + at, count - at, multiply(positive, positive));
  }
}

inline void gate_whole_head(float* head, int size, float gate) {
  const Floats factor = times_sigmoid(splat(1), splat(gate));
  for (int at = 0; at < size; at += kLanes) store(head + at, multiply(load(head + at), factor));
}

inline void geglu_row(const float* gates, const float* ups, int count, float gate_scale, float* out) {
  for (int at = 0; at < count; at += kLanes) {
    const Floats gate = multiply(load_first(gates + at, count - at), splat(gate_scale));
    store_first(out + at, count - at, geglu(gate, load_first(ups + at, count - at)));
  }
}

}  // namespace sluice::SLUICE_ISA
