// Reads heads from the QKV matmul's output, applies their norm, RoPE and Walsh-Hadamard transform, and
// locates them in the KV cache.
//
// HEAD_LANES neighbouring lanes share a head of HEAD_SIZE, one chunk each. Of a WIDE head, a lane has one
// chunk in each half.
#pragma once
#include "kv_entries.cuh"

#define WIDE (HEAD_SIZE == 512 && !MLA)

constexpr int HEAD_LANES = HEAD_CHUNKS <= 2    ? 2
                           : HEAD_CHUNKS <= 4  ? 4
                           : HEAD_CHUNKS <= 8  ? 8
                           : HEAD_CHUNKS <= 16 ? 16
                                               : 32;
constexpr int WARP_HEADS = WARP / HEAD_LANES;
constexpr int WARP_CHUNK_COLUMNS = WARP * CHUNK;
constexpr int LANE_CHUNKS = WIDE ? 2 : 1;
static_assert(MLA || HEAD_SIZE <= LANE_CHUNKS * WARP_CHUNK_COLUMNS);

enum Kind { KEY, VALUE, QUERY };
constexpr int CACHED_KINDS = MLA ? 1 : 2;

struct Heads {
  half* qkv;
  u8* cache;
  const StepRow* rows;
  const float* rotary;
  const float* query_rotary;
  const float* query_norm;
  const float* key_norm;
  const float* value_norm;
  int heads, kv_heads, row_heads;  // `row_heads` counts all heads in a row of `qkv`
  int rotary_pairs, pair_distance;
  float query_epsilon, key_epsilon, value_epsilon;

  DEVICE u8* head_page(u8* pages, u32 page, int kind, int kv_head) const {
    return pages + ((u64(page) * CACHED_KINDS + kind) * kv_heads + kv_head) * HEAD_PAGE_BYTES;
  }

  DEVICE KvEntry cached(u32 kv_entry, int kind, int kv_head) const {
    return KvEntry::in_head_page(head_page(cache, kv_entry / PAGE_TOKENS, kind, kv_head),
                                 kv_entry % PAGE_TOKENS);
  }

  // Returns how many heads of keys, and of values, a row of `qkv` has.
  DEVICE int fresh_heads() const { return SHARES_KV ? 0 : kv_heads; }

  DEVICE half* produced(int row, int kind, int head) const {
    const int first = kind == QUERY ? 0 : heads + kind * fresh_heads();
    return qkv + (u64(row) * row_heads + first + head) * HEAD_SIZE;
  }

  DEVICE const half* gates(int row, int head) const { return produced(row, VALUE, fresh_heads() + head); }

  DEVICE const float* angles(int row, int kind) const {
    return (kind == QUERY ? query_rotary : rotary) + u64(rows[row].position) * 2 * rotary_pairs;
  }

  // A chunk, and what its rotation needs.
  struct Turning {
    Chunk own = {}, partner = {}, cosines = {}, sines = {};
    int column, partner_column;
    bool turns, leads;
  };

  DEVICE Turning load(bool wanted, int row, int kind, int head, int column) const {
    const half* source = produced(row, kind, head);
    Turning chunk;
    chunk.column = column, chunk.leads = column < pair_distance;
    const int pair = chunk.leads ? column : column - pair_distance;
    chunk.turns = wanted && kind != VALUE && pair < rotary_pairs;
    chunk.partner_column = chunk.leads ? column + pair_distance : pair;
    if (wanted) chunk.own = Chunk::load(source + column);
    if (chunk.turns) {
      const float* angle = angles(row, kind) + pair;
      chunk.partner = Chunk::load(source + chunk.partner_column), chunk.cosines = Chunk::load(angle),
      chunk.sines = Chunk::load(angle + rotary_pairs);
    }
    return chunk;
  }

  DEVICE void normalize(bool wanted, int kind, Turning (&chunks)[LANE_CHUNKS]) const {
    float squares = chunks[0].own.sum_of_squares();
    if (WIDE) squares += chunks[LANE_CHUNKS - 1].own.sum_of_squares();
    const float mean_square = reduce_lanes<HEAD_LANES>(squares, Sum()) / HEAD_SIZE;
    const float* norm = kind == QUERY ? query_norm : kind == KEY ? key_norm : value_norm;
    if (!wanted || !norm) return;
    const float epsilon = kind == QUERY ? query_epsilon : kind == KEY ? key_epsilon : value_epsilon;
    const float scale = rsqrtf(mean_square + epsilon);
#pragma unroll
    for (Turning& chunk : chunks) {
      const Chunk weight = Chunk::load(norm + chunk.column),
                  partner_weight = Chunk::load(norm + (chunk.turns ? chunk.partner_column : chunk.column));
#pragma unroll
      for (int i = 0; i < CHUNK; i++)
        chunk.own[i] *= scale * weight[i], chunk.partner[i] *= scale * partner_weight[i];
    }
  }

  // Calls `visit(values, column)` for each of this lane's chunks, once it has read them all. They are zeros
  // if the head is not `wanted`. The whole warp must call it.
  template <class Visit>
  DEVICE void read(bool wanted, int row, int kind, int head, int column, Visit visit) const {
    Turning chunks[LANE_CHUNKS];
#pragma unroll
    for (int n = 0; n < LANE_CHUNKS; n++)
      chunks[n] = load(wanted, row, kind, head, column + n * WARP_CHUNK_COLUMNS);
    if (query_norm || key_norm || value_norm) normalize(wanted, kind, chunks);
#pragma unroll
    for (Turning& chunk : chunks) {
      if (chunk.turns) {
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
          chunk.own[i] = chunk.own[i] * chunk.cosines[i] +
                         (chunk.leads ? -chunk.partner[i] : chunk.partner[i]) * chunk.sines[i];
      }
      if (QUANTIZED) {
        const Chunk level = spread(chunk.own);
        if (kind != VALUE) chunk.own = level;
      }
    }
    if (WIDE && QUANTIZED && kind != VALUE) {
      Chunk &low = chunks[0].own, &high = chunks[LANE_CHUNKS - 1].own;
#pragma unroll
      for (int i = 0; i < CHUNK; i++) {
        const float first = low[i], second = high[i];
        low[i] = first + second, high[i] = first - second;
      }
    }
#pragma unroll
    for (const Turning& chunk : chunks) visit(chunk.own, chunk.column);
  }
};

// Spreads `count` heads over `warps` warps, of which the caller is number `warp`. Whole warps call
// `visit(item, column, exists)`, with `exists` false in the lanes that are left over.
template <class Visit>
DEVICE void each_head_chunk(int count, int warp, int warps, Visit visit) {
  const int column = lane_index() % HEAD_LANES * CHUNK;
  for (int first = warp * WARP_HEADS; first < count; first += warps * WARP_HEADS) {
    const int item = first + lane_index() / HEAD_LANES;
    visit(item, column, item < count && column < HEAD_SIZE);
  }
}
