// Kernels that pass over a whole row of logits, for sampling and for ranking a draft model's candidates.
#pragma once

#include "kernels/common.h"

namespace sluice::SLUICE_ISA {

// A token's entry in `counts` is twice the number of times it was generated, plus 1 if it is in the prompt.
inline void penalize(float* logits, int count, const float* bias, const int32_t* counts,
                     Penalties penalties) {
  for (int token = 0; token < count; ++token) {
    const float logit = logits[token] + bias[token];
    const float repeated = logit > 0 ? logit / penalties.repetition : logit * penalties.repetition;
    const int32_t generated = counts[token] >> 1;
    logits[token] = (counts[token] > 0 ? repeated : logit) - (generated > 0 ? penalties.presence : 0) -
                    penalties.frequency * static_cast<float>(generated);
  }
}

// Returns `cap * tanh(x / cap)`.
SLUICE_INLINE Floats capped(Floats x, float cap) {
  return subtract(times_sigmoid(splat(2 * cap), multiply(x, splat(2 / cap))), splat(cap));
}

inline void soft_cap(float* logits, int count, float cap) {
  for (int at = 0; at < count; at += kLanes) {
    store_first(logits + at, count - at, capped(load_first(logits + at, count - at), cap));
  }
}

inline bool chunk_maxima(const float* logits, int count, float* maxima) {
  Ints largest = splat_int(0);  // as an integer, only a NaN's magnitude is above infinity's
  for (int first = 0; first < count; first += kChunkLogits) {
    Floats best = splat(-kInfinity);
    for (int at = first; at < lesser(count, first + kChunkLogits); at += kLanes) {
      const Floats values = load_first(logits + at, count - at, -kInfinity);
      best = maximum(values, best);
      largest = maximum(largest, magnitude_bits(values));
    }
    *maxima++ = max_lane(best);
  }
  return max_lane(largest) <= max_lane(as_ints(splat(kInfinity)));
}

inline void exponentials(const float* x, int count, float* out) {
  for (int at = 0; at < count; at += kLanes) {
    store_first(out + at, count - at, exponential(load_first(x + at, count - at)));
  }
}

inline float mass(const float* logits, int count, float cap, float best) {
  const auto weights = [&](int at) SLUICE_INLINE_LAMBDA {
    Floats x = load_first(logits + at, count - at);
    if (cap != 0) x = capped(x, cap);
    return exponential(subtract(x, splat(best)));
  };
  Floats sums = splat(0);
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) sums = add(sums, weights(at));
  if (at < count) {
    float rest[kLanes] = {};
    store_first(rest, count - at, weights(at));
    sums = add(sums, load(rest));
  }
  return sum_lanes(sums);
}

}  // namespace sluice::SLUICE_ISA
