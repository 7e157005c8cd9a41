// Attention for one tile of queries, with an online softmax.
//
// Keys and then values are widened to float32 one block at a time, once for the whole tile. Normally each
// lane holds one query, so both matmuls are broadcasts and the softmax never crosses lanes. A tile with few
// queries per token takes them in turn, with a head's dimensions in the lanes. That rounds differently, so
// only decoding uses it, where a tile's size does not depend on how the prompt was chunked.
#pragma once

#include "kernels/activations.h"
#include "kernels/kv_entries.h"
#include "kernels/prefetch.h"

namespace sluice::SLUICE_ISA {

constexpr int kQueryVectors = 2;
constexpr int kTileQueries = kQueryVectors * kLanes;
constexpr float kNoScore = -1e30f;  // finite, so that a query that has seen no key yields no NaN
static_assert(kTileQueries <= kMaxTileQueries && kKeyBlock == 32 && kPageTokens % kKeyBlock == 0);

inline void rotate_head(float* head, int size, Norm norm, const float* angles, Rotation rotation) {
  const auto [pairs, distance] = rotation;
  if (norm.weight) normalize(head, size, norm, head);
  for (int at = 0; at < pairs; at += kLanes) {
    const int count = pairs - at;
    const Floats cos = load_first(angles + at, count), sin = load_first(angles + pairs + at, count);
    const Floats first = load_first(head + at, count), second = load_first(head + distance + at, count);
    store_first(head + at, count, subtract(multiply(first, cos), multiply(second, sin)));
    store_first(head + distance + at, count, add(multiply(second, cos), multiply(first, sin)));
  }
}

inline void gate_head(float* head, int size, const float* gates) {
  for (int at = 0; at < size; at += kLanes)
    store(head + at, times_sigmoid(load(head + at), load(gates + at)));
}

SLUICE_INLINE size_t page_of(const AttentionTile& tile, int key) {
  return tile.pages[key / kPageTokens] * tile.page_bytes;
}

SLUICE_INLINE int block_after(const AttentionTile& tile, int first) {
  const int next = first + kKeyBlock;
  return next % kStripeKeys ? next : next + tile.skip;
}

// Returns a prefetcher for the KV block after the one at `first`. Its few scales are prefetched at once.
SLUICE_INLINE Lookahead next_block(const AttentionTile& tile, int first, int steps) {
  const int next = block_after(tile, first);
  if (next >= tile.end || tile.row_bytes) return {nullptr, nullptr, 0, steps};
  const KvLayout& layout = tile.layout;
  const size_t codes = page_of(tile, next) + next % kPageTokens * layout.code_bytes;
  const size_t scales = page_of(tile, next) + layout.scales_at + next % kPageTokens * layout.scale_bytes;
  prefetch_run(tile.keys + scales, kKeyBlock * layout.scale_bytes);
  prefetch_run(tile.values + scales, kKeyBlock * layout.scale_bytes);
  return {tile.keys + codes, tile.values + codes, static_cast<size_t>(kKeyBlock * layout.code_bytes), steps};
}

// Widens the keys or values from `first` on. KV entries past the tile's end may hold garbage and read as 0.
inline void read_block(const AttentionTile& tile, const uint8_t* head_page, int first, uint64_t path,
                       float* block) {
  const int size = tile.layout.size, written = lesser(kKeyBlock, tile.end - first);
  if (tile.row_bytes) {
    for (int key = 0; key < written; ++key) {
      const auto* row = reinterpret_cast<const float*>(head_page + (first + key) * tile.row_bytes);
      for (int at = 0; at < size; at += kLanes) store(block + key * size + at, load(row + at));
    }
  } else {
    read_kv_entries(tile.layout, head_page + page_of(tile, first), first % kPageTokens, written, block);
  }
  std::memset(block + written * size, 0, (kKeyBlock - written) * size * sizeof(float));

  for (int key = tile.past, held = key; path && key < first + kKeyBlock;
       key += path & 1, ++held, path >>= 1) {
    if (!(path & 1) || key < first || key == held) continue;
    read_kv_entries(tile.layout, head_page + page_of(tile, held), held % kPageTokens, 1,
                    block + (key - first) * size);
  }
}

// Returns a mask in which bit i is set if the query may not see key `first + i`.
inline uint32_t hidden_keys(const AttentionTile& tile, const Query& query, int first) {
  const auto below = [](int count) { return count <= 0 ? 0 : count >= kKeyBlock ? ~0u : (1u << count) - 1; };
  return below(query.first_key - first) | ~below(lesser(query.last_key + 1, tile.end) - first);
}

// For each i below `count`: `out[i] = out[i] * keep + sum over k of a[i * i_stride + k * k_stride] * b[k]`,
// where `out[i]` and `b[k]` have one lane per query. If `keep` is null, `out` starts from zero.
SLUICE_INLINE void multiply_lanes(const float* a, int count, int i_stride, int depth, int k_stride,
                                  const float* b, const Floats* keep, float* out) {
  constexpr int kAtOnce = kRegisters / 4;
  for (int first = 0; first < count; first += kAtOnce, out += kAtOnce * kTileQueries) {
    Floats sums[kAtOnce * kQueryVectors];
    SLUICE_UNROLL
    for (int i = 0; i < kAtOnce * kQueryVectors; ++i) {
      sums[i] = keep ? multiply(load(out + i * kLanes), keep[i % kQueryVectors]) : splat(0);
    }
    for (int k = 0; k < depth; ++k) {
      SLUICE_UNROLL
      for (int i = 0; i < kAtOnce * kQueryVectors; ++i) {
        sums[i] = multiply_add(splat(a[(first + i / kQueryVectors) * i_stride + k * k_stride]),
                               load(b + k * kTileQueries + i % kQueryVectors * kLanes), sums[i]);
      }
    }
    SLUICE_UNROLL
    for (int i = 0; i < kAtOnce * kQueryVectors; ++i) store(out + i * kLanes, sums[i]);
  }
}

// Turns a block's scores for kLanes queries into weights. Returns the factor that rescales earlier blocks.
SLUICE_INLINE Floats weigh_lanes(float* scores, int keys, Ints hidden, float* maxima, float* sums,
                                 Lookahead& lookahead) {
  Floats best = load(maxima);
  for (int key = 0; key < keys; ++key) {
    float* at = scores + key * kTileQueries;
    const Floats score = where_negative(shift_left(hidden, 31 - key), splat(-kInfinity), load(at));
    store(at, score);
    best = maximum(score, best);
  }
  const Floats keep = exponential(subtract(load(maxima), best));
  Floats sum = multiply(load(sums), keep);
  for (int key = 0; key < keys; ++key) {
    float* at = scores + key * kTileQueries;
    const Floats weight = exponential(subtract(load(at), best));
    lookahead.step();
    store(at, weight);
    sum = add(sum, weight);
  }
  store(maxima, best);
  store(sums, sum);
  return keep;
}

inline void attend_across_lanes(const AttentionTile& tile, AttentionScratch& scratch, PartialAttention& out) {
  const int size = tile.layout.size;
  std::memset(scratch.queries + tile.count * size, 0, (kTileQueries - tile.count) * size * sizeof(float));
  transpose(scratch.queries, size, kTileQueries, size, scratch.transposed, kTileQueries);
  float* values = scratch.queries;  // [dimension][query]
  std::memset(values, 0, kTileQueries * size * sizeof(float));

  for (int first = tile.begin; first < tile.end; first = block_after(tile, first)) {
    const int keys = lesser(kKeyBlock, tile.end - first);
    read_block(tile, tile.keys, first, tile.queries[0].path, scratch.block);
    multiply_lanes(scratch.block, keys, size, size, 1, scratch.transposed, nullptr, scratch.scores);

    uint32_t hidden[kTileQueries] = {};
    for (int query = 0; query < tile.count; ++query)
      hidden[query] = hidden_keys(tile, tile.queries[query], first);
    Lookahead lookahead = next_block(tile, first, kQueryVectors * kKeyBlock);
    Floats keep[kQueryVectors];
    for (int v = 0; v < kQueryVectors; ++v) {
      const int at = v * kLanes;
      keep[v] = weigh_lanes(scratch.scores + at, keys, load_ints(hidden + at), out.maximum + at, out.sum + at,
                            lookahead);
    }

    if (tile.values != tile.keys) read_block(tile, tile.values, first, tile.queries[0].path, scratch.block);
    multiply_lanes(scratch.block, tile.value_size, 1, keys, size, scratch.scores, keep, values);
  }
  transpose(values, kTileQueries, tile.value_size, kTileQueries, out.values, tile.value_size);
}

template <int Queries>
SLUICE_INLINE void score_keys(const float* queries, const float* keys, int size, Lookahead& lookahead,
                              float* scores) {
  constexpr int kKeys = kLanes / Queries;
  for (int first = 0; first < kKeyBlock; first += kKeys) {
    Floats sums[kLanes];  // [query][key]
    SLUICE_UNROLL
    for (Floats& sum : sums) sum = splat(0);
    for (int at = 0; at < size; at += kLanes) {
      lookahead.step();
      SLUICE_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        sums[i] = multiply_add(load(queries + i / kKeys * size + at),
                               load(keys + (first + i % kKeys) * size + at), sums[i]);
      }
    }
    float totals[kLanes];
    store(totals, sum_each(sums));
    SLUICE_UNROLL
    for (int query = 0; query < Queries; ++query)
      std::memcpy(scores + query * kKeyBlock + first, totals + query * kKeys, kKeys * sizeof(float));
  }
}

// Turns one query's scores for a block into weights. Returns the factor that rescales earlier blocks.
SLUICE_INLINE float weigh_keys(float* scores, uint32_t hidden, float& running_maximum, float& running_sum) {
  for (int key = 0; hidden; ++key, hidden >>= 1) {
    if (hidden & 1) scores[key] = -kInfinity;
  }
  Floats peaks = splat(running_maximum), sums = splat(0);
  for (int key = 0; key < kKeyBlock; key += kLanes) peaks = maximum(load(scores + key), peaks);
  const float best = max_lane(peaks);
  for (int key = 0; key < kKeyBlock; key += kLanes) {
    const Floats weights = exponential(subtract(load(scores + key), splat(best)));
    store(scores + key, weights);
    sums = add(sums, weights);
  }
  const float keep = lane_of(exponential(splat(running_maximum - best)), 0);
  running_maximum = best;
  running_sum = running_sum * keep + sum_lanes(sums);
  return keep;
}

template <int Queries>
SLUICE_INLINE void add_values(const float* weights, const float* values, int stride, int size,
                              const float* keep, float* out) {
  constexpr int kAtOnce = lesser(8, kRegisters / 2 / Queries);
  for (int at = 0; at < size; at += kAtOnce * kLanes) {
    with_constant<kAtOnce>((size - at) / kLanes, [&](auto count) {
      constexpr int kVectors = decltype(count)::value;
      const auto place = [&](int i) SLUICE_INLINE_LAMBDA {
        return out + i / kVectors * size + at + i % kVectors * kLanes;
      };
      Floats sums[Queries * kVectors];  // [query][vector]
      SLUICE_UNROLL
      for (int i = 0; i < Queries * kVectors; ++i)
        sums[i] = multiply(load(place(i)), splat(keep[i / kVectors]));
      SLUICE_KEEP_LOOP
      for (int key = 0; key < kKeyBlock; ++key) {
        SLUICE_UNROLL
        for (int i = 0; i < Queries * kVectors; ++i) {
          sums[i] = multiply_add(splat(weights[i / kVectors * kKeyBlock + key]),
                                 load(values + key * stride + at + i % kVectors * kLanes), sums[i]);
        }
      }
      SLUICE_UNROLL
      for (int i = 0; i < Queries * kVectors; ++i) store(place(i), sums[i]);
    });
  }
}

// Up to four queries share each load from the block, which for wide heads exceeds the first-level cache. A
// query's arithmetic is the same whichever others it is taken with.
inline void attend_in_turn(const AttentionTile& tile, AttentionScratch& scratch, PartialAttention& out) {
  const int size = tile.layout.size;
  std::memset(out.values, 0, tile.count * tile.value_size * sizeof(float));
  for (int first = tile.begin; first < tile.end; first = block_after(tile, first)) {
    Lookahead lookahead = next_block(tile, first, tile.count * (kKeyBlock / kLanes) * (size / kLanes));
    const uint8_t* held = nullptr;
    uint64_t held_path = 0;
    const auto path_of = [&](int query) {
      return first + kKeyBlock > tile.past ? tile.queries[query].path : 0;
    };
    // Calls `use(query, Constant<count>)` for runs of queries that see the same block, once it is read.
    const auto for_each_run = [&](const uint8_t* head_page, const auto& use) SLUICE_INLINE_LAMBDA {
      for (int query = 0; query < tile.count;) {
        const uint64_t path = path_of(query);
        if (head_page != held || path != held_path)
          read_block(tile, held = head_page, first, held_path = path, scratch.block);
        int alike = 1;
        while (alike < lesser(4, tile.count - query) && path_of(query + alike) == path) ++alike;
        if (alike == 3) alike = 2;
        if (alike == 1) use(query, Constant<1>{});
        if (alike == 2) use(query, Constant<2>{});
        if (alike == 4) use(query, Constant<4>{});
        query += alike;
      }
    };

    for_each_run(tile.keys, [&](int query, auto count) SLUICE_INLINE_LAMBDA {
      score_keys<decltype(count)::value>(scratch.queries + query * size, scratch.block, size, lookahead,
                                         scratch.scores + query * kKeyBlock);
    });
    float keep[kTileQueries];
    for (int query = 0; query < tile.count; ++query) {
      float* scores = scratch.scores + query * kKeyBlock;
      const uint32_t hidden = hidden_keys(tile, tile.queries[query], first);
      keep[query] = weigh_keys(scores, hidden, out.maximum[query], out.sum[query]);
    }
    for_each_run(tile.values, [&](int query, auto count) SLUICE_INLINE_LAMBDA {
      add_values<decltype(count)::value>(scratch.scores + query * kKeyBlock, scratch.block, size,
                                         tile.value_size, keep + query, out.values + query * tile.value_size);
    });
  }
}

inline void attend(const AttentionTile& tile, AttentionScratch& scratch, PartialAttention& out) {
  for (int query = 0; query < kTileQueries; ++query) {
    out.maximum[query] = kNoScore;
    out.sum[query] = 0;
  }
  for (int query = 0; query < tile.count; ++query) {
    for (int at = 0; at < tile.layout.size; at += kLanes) {
      store(scratch.queries + query * tile.layout.size + at,
            multiply(load(tile.queries[query].values + at), splat(tile.scale)));
    }
  }
  (tile.in_turn ? attend_in_turn : attend_across_lanes)(tile, scratch, out);
}

}  // namespace sluice::SLUICE_ISA
