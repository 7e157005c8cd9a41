// The causal depthwise convolution that DeltaNet, Mamba-2 and LFM's short convolutions share.
#pragma once

#include "kernels/prefetch.h"

namespace sluice::SLUICE_ISA {

constexpr int kRowsAhead = 8;  // the input rows are too far apart for the hardware prefetcher

inline float dot(const float* a, const float* b, int size) {
  Floats sum = splat(0);
  for (int at = 0; at < size; at += kLanes) sum = multiply_add(load(a + at), load(b + at), sum);
  return sum_lanes(sum);
}

// Calls `use(token, sum)` for each token in turn, where `sum(at)` convolves the channels from `at` on. Then
// it writes a chain's new history.
template <class Use>
SLUICE_INLINE void for_each_window(const Convolution& head, const Use& use) {
  static constexpr float kSilence[kMaxConvolvedSize] = {};
  const int kept = head.kernel_size - 1;
  const auto input = [&](int token) {  // a negative token comes from before the span
    if (token >= 0) return head.x + token * head.stride;
    return head.history ? head.history + (kept + token) * head.channels : kSilence;
  };
  for (int token = 0; token < head.tokens; ++token) {
    if (token + kRowsAhead < head.tokens) prefetch_run(input(token + kRowsAhead), head.size * sizeof(float));
    const float* inputs[kMaxKernelSize];
    for (int tap = kept, node = token; tap >= 0; --tap) {
      inputs[tap] = input(node);
      node = head.parents && node >= 0 ? head.parents[node] : node - 1;
    }
    use(token, [&](int at) SLUICE_INLINE_LAMBDA {
      Floats sum = head.bias ? load(head.bias + at) : splat(0);
      for (int tap = 0; tap <= kept; ++tap) {
        sum = multiply_add(load(inputs[tap] + at), load(head.weights + tap * head.channels + at), sum);
      }
      return sum;
    });
  }
  if (head.parents) return;
  for (int row = 0; row < kept; ++row) {  // oldest first, since the new history may replace the old
    std::memcpy(head.new_history + row * head.channels, input(head.tokens - kept + row),
                head.size * sizeof(float));
  }
}

inline void convolve(const Convolution& head) {
  constexpr float kLengthEpsilon = 1e-6f;
  for_each_window(head, [&](int token, const auto& sum) SLUICE_INLINE_LAMBDA {
    float* out = head.out + token * head.size;
    for (int at = 0; at < head.size; at += kLanes) store(out + at, silu(sum(at)));
    if (head.length == 0) return;
    const Floats factor = splat(head.length / sqrtf(dot(out, out, head.size) + kLengthEpsilon));
    for (int at = 0; at < head.size; at += kLanes) store(out + at, multiply(load(out + at), factor));
  });
}

inline void convolve_gated(const Convolution& head, float* x) {
  for_each_window(head, [&](int token, const auto& sum) SLUICE_INLINE_LAMBDA {
    float *input = x + token * head.stride, *out = head.out + token * head.channels;
    const float *gates = input + head.channels, *factors = gates + head.channels;
    for (int at = 0; at < head.size; at += kLanes) {
      SLUICE_PREFETCH_L1(gates + 2 * head.stride + at);
      SLUICE_PREFETCH_L1(factors + 2 * head.stride + at);
      store(input + at, multiply(load(input + at), load(factors + at)));
      store(out + at, multiply(sum(at), load(gates + at)));
    }
  });
}

}  // namespace sluice::SLUICE_ISA
