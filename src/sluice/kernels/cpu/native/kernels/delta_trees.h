// The delta rule along every path of a tree, for one head, and the state after one of those paths.
//
// A tree is one chunk of `delta_net.h` without its second pass. Each slab of the state comes from memory
// once, and gives what it holds for every node's key and query; a node then allows for its ancestors'
// corrections. The second pass is left until a path is accepted, and adds only that path's.
#pragma once

#include "kernels/delta_net.h"

namespace sluice::SLUICE_ISA {

// Leaves what a slab holds for some tokens' keys in their corrections, and for their queries in their
// outputs.
template <int Tokens, int Vectors>
SLUICE_NOINLINE void recall_slab(const DeltaHead& head, const DeltaTree& tree, int token, int first) {
  const int size = head.key_size;
  Floats for_key[Tokens][Vectors] = {}, for_query[Tokens][Vectors] = {};
  recall(head.state + first * size, head.keys + token * size, head.queries + token * size, size, token == 0,
         for_key, for_query);
  SLUICE_UNROLL
  for (int i = 0; i < Tokens * Vectors; ++i) {
    const int t = i / Vectors, v = i % Vectors, at = first + v * kLanes;
    store(tree.corrections + (token + t) * tree.stride + at, for_key[t][v]);
    store(head.out + (token + t) * head.out_stride + at, for_query[t][v]);
  }
}

// Turns what the state holds for a node into its correction and its output. Its ancestors are done.
inline void correct_node(const DeltaHead& head, const DeltaTree& tree, int node) {
  const int size = head.key_size;
  const float *key = head.keys + node * size, *query = head.queries + node * size;
  const float* earlier[kMaxTreeTokens];
  float by_key[kMaxTreeTokens], by_query[kMaxTreeTokens];
  float left = tree.decays[node * tree.stride] = decay_of(head, node);
  int ancestors = 0;
  for (int j = tree.parents[node]; j >= 0; j = tree.parents[j], ++ancestors) {
    earlier[ancestors] = tree.corrections + j * tree.stride;
    by_key[ancestors] = left * dot(key, head.keys + j * size, size);
    by_query[ancestors] = left * dot(query, head.keys + j * size, size);
    left = share(left * tree.decays[j * tree.stride]);
  }

  const Floats strength = splat(strength_of(head, node)), own = splat(dot(query, key, size));
  float *corrections = tree.corrections + node * tree.stride, *out = head.out + node * head.out_stride;
  for (int at = 0; at < head.value_size; at += kLanes) {
    Floats recalled = multiply(load(corrections + at), splat(left)),
           output = multiply(load(out + at), splat(left));
    for (int j = ancestors - 1; j >= 0; --j) {
      recalled = multiply_add(load(earlier[j] + at), splat(by_key[j]), recalled);
      output = multiply_add(load(earlier[j] + at), splat(by_query[j]), output);
    }
    const Floats correction =
        multiply(subtract(load(head.values + node * head.value_size + at), recalled), strength);
    store(corrections + at, correction);
    store(out + at, multiply_add(correction, own, output));
  }
  write_output(head, node, out);
}

inline void delta_tree(const DeltaHead& head, const DeltaTree& tree) {
  for (int at = 0; at < head.value_size; at += kSlabVectors * kLanes) {
    for (int token = 0; token < head.tokens; token += kChunkTokens) {
      with_constant<kChunkTokens>(head.tokens - token, [&](auto tokens) {
        with_constant<kSlabVectors>((head.value_size - at) / kLanes, [&](auto vectors) {
          recall_slab<decltype(tokens)::value, decltype(vectors)::value>(head, tree, token, at);
        });
      });
    }
  }
  for (int node = 0; node < head.tokens; ++node) {
    prefetch_run(head.gates + node * head.stride, head.value_size * sizeof(float));
    correct_node(head, tree, node);
  }
}

inline void keep_path(const DeltaPath& path) {
  constexpr int kAtOnce = 8;  // key dimensions
  const float* keys[kMaxTreeTokens];
  float left[kMaxTreeTokens], old_left = 1;
  for (int t = path.tokens - 1; t >= 0; --t) {
    keys[t] = path.keys + path.rows[t] * path.stride;
    left[t] = old_left;
    old_left = share(old_left * path.decays[path.rows[t] * path.stride]);
  }
  for (int first = 0; first < path.value_size; first += kLanes) {
    Floats corrections[kMaxTreeTokens];
    for (int t = 0; t < path.tokens; ++t) {
      corrections[t] = multiply(load(path.corrections + path.rows[t] * path.stride + first), splat(left[t]));
    }
    for (int k = 0; k < path.key_size; k += kAtOnce) {
      const int at = first * path.key_size + k * kLanes;
      Floats held[kAtOnce];
      prefetch_run(path.state + at + kStreamDistance / sizeof(float), sizeof held);
      SLUICE_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        held[i] = multiply(load(path.state + at + i * kLanes), splat(old_left));
      for (int t = 0; t < path.tokens; ++t) {
        SLUICE_UNROLL
        for (int i = 0; i < kAtOnce; ++i)
          held[i] = multiply_add(corrections[t], splat(keys[t][k + i]), held[i]);
      }
      SLUICE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) store(path.new_state + at + i * kLanes, held[i]);
    }
  }
}

}  // namespace sluice::SLUICE_ISA
