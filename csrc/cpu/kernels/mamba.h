// Mamba-2's scan for one head, along a chain or along every path of a draft tree.
//
// It is the plain recurrence, so a token's bits depend neither on where its prompt is cut nor on whether it
// is a node of a tree. A few rows of the state stay in registers while a tile of tokens passes through them.
// The state has DeltaNet's layout, and a token updates it as `keep_path` does.
#pragma once

#include "kernels/delta_net.h"

namespace sluice::SLUICE_ISA {

constexpr int kScanRows = kRegisters / (2 * kSlabVectors);  // They take half of the registers.
constexpr int kScanTokens = 16;                             // so that a tile's keys and queries stay in L1

// The scalars of some consecutive tokens of a chain, or of a whole tree.
struct ScanTile {
  int first, count;
  float steps[kMaxTreeTokens], decays[kMaxTreeTokens];
  bool forks[kMaxTreeTokens];  // whether a node has a child other than the next node

  ScanTile(const DeltaHead& head, int first_token, int tokens) : first(first_token), count(tokens) {
    for (int t = 0; t < count; ++t) {
      prefetch_run(head.gates + (first + t) * head.stride, head.value_size * sizeof(float));
      steps[t] = share(step_of(head, first + t));
      decays[t] = share(expf(head.decay_rate * steps[t]));
      forks[t] = false;
    }
  }
};

// Runs `Vectors * kLanes` value dimensions, starting at `first`, through a tile.
template <int Vectors, bool Tree>
SLUICE_NOINLINE void scan_slab(const DeltaHead& head, const ScanTile& tile, const DeltaTree& tree,
                               const float* state, int first) {
  constexpr int kHeld = kScanRows * Vectors, kTokens = Tree ? kMaxTreeTokens : kScanTokens;
  const int size = head.key_size;
  Floats inputs[kTokens][Vectors], sums[kTokens][Vectors], forked[Tree ? kTokens : 1][kHeld];
  for (int t = 0; t < tile.count; ++t) {
    for (int v = 0; v < Vectors; ++v) {
      const Floats value = load(head.values + (tile.first + t) * head.value_size + first + v * kLanes);
      inputs[t][v] = multiply(value, splat(tile.steps[t]));
      sums[t][v] = multiply(value, splat(head.skip));
      if (Tree) store(tree.corrections + t * tree.stride + first + v * kLanes, inputs[t][v]);
    }
  }

  for (int k = 0; k < size; k += kScanRows) {
    const auto place = [&](int i) { return first * size + (i % Vectors * size + k + i / Vectors) * kLanes; };
    for (int v = 0; tile.first == 0 && v < Vectors; ++v) {
      prefetch_run(state + place(v) + Vectors * size * kLanes, sizeof(Floats[kScanRows]));
    }
    Floats held[kHeld];
    SLUICE_UNROLL
    for (int i = 0; i < kHeld; ++i) held[i] = load(state + place(i));
    const float *keys = head.keys + tile.first * size + k, *queries = head.queries + tile.first * size + k;
    for (int t = 0; t < tile.count; ++t, keys += size, queries += size) {
      if (Tree && tree.parents[t] != t - 1) {
        const int parent = tree.parents[t];
        SLUICE_UNROLL
        for (int i = 0; i < kHeld; ++i) held[i] = parent < 0 ? load(state + place(i)) : forked[parent][i];
      }
      const Floats decay = splat(tile.decays[t]);
      Floats sum[Vectors];
      SLUICE_UNROLL
      for (int v = 0; v < Vectors; ++v) sum[v] = sums[t][v];
      SLUICE_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        const int row = i / Vectors, v = i % Vectors;
        held[i] = multiply_add(inputs[t][v], splat(keys[row]), multiply(held[i], decay));
        sum[v] = multiply_add(held[i], splat(queries[row]), sum[v]);
      }
      SLUICE_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[t][v] = sum[v];
      if (Tree && tile.forks[t]) {
        SLUICE_UNROLL
        for (int i = 0; i < kHeld; ++i) forked[t][i] = held[i];
      }
    }
    if (Tree) continue;
    SLUICE_UNROLL
    for (int i = 0; i < kHeld; ++i) store(head.new_state + place(i), held[i]);
  }

  for (int t = 0; t < tile.count; ++t) {
    for (int v = 0; v < Vectors; ++v) {
      const int token = tile.first + t, at = first + v * kLanes;
      const Floats gate = silu(load(head.gates + token * head.stride + at));
      store(head.out + token * head.out_stride + at, multiply(sums[t][v], gate));
    }
  }
}

template <bool Tree>
void scan_tile(const DeltaHead& head, const ScanTile& tile, const DeltaTree& tree, const float* state) {
  for (int at = 0; at < head.value_size; at += kSlabVectors * kLanes) {
    with_constant<kSlabVectors>((head.value_size - at) / kLanes, [&](auto vectors) {
      scan_slab<decltype(vectors)::value, Tree>(head, tile, tree, state, at);
    });
  }
}

inline void scan_chain(const DeltaHead& head) {
  if (!head.state) std::memset(head.new_state, 0, head.key_size * head.value_size * sizeof(float));
  for (int first = 0; first < head.tokens; first += kScanTokens) {
    const ScanTile tile(head, first, lesser(kScanTokens, head.tokens - first));
    scan_tile<false>(head, tile, {}, first == 0 && head.state ? head.state : head.new_state);
  }
}

inline void scan_tree(const DeltaHead& head, const DeltaTree& tree) {
  ScanTile tile(head, 0, head.tokens);
  for (int node = 0; node < head.tokens; ++node) {
    const int parent = tree.parents[node];
    if (parent >= 0 && parent != node - 1) tile.forks[parent] = true;
    tree.decays[node * tree.stride] = tile.decays[node];
  }
  scan_tile<true>(head, tile, tree, head.state);
}

}  // namespace sluice::SLUICE_ISA
