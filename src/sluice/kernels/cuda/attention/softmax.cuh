// A warp's share of attention: its queries' scores over its keys of a tile, and the weighted sums of values.
#pragma once
#include "attention_work.cuh"

using Queries = half[QUERY_ROWS][PADDED_HEAD];
using Partials = float[KEY_WARPS][QUERY_ROWS][PARTIAL_SIZE];

// Returns a mask of the bits from bit `first` on. `first` may lie outside the word.
DEVICE u32 bits_from(int first) { return u32(~u64(0) << min(max(first, 0), 32)); }

// Sets the scores of masked keys to minus infinity, for the 16 query rows from `first_query` on.
DEVICE void mask_scores(const Arguments& args, const Work& work, int first_query, int key_tile,
                        float (&scores)[WARP_KEYS / 8][4]) {
  constexpr int WORD_KEYS = WARP_KEYS < 32 ? WARP_KEYS : 32;
#pragma unroll
  for (int which = 0; which < 2; which++) {
    const int query = first_query + which * 8 + lane_index() / 4;
    const int token = work.first_token + min(query, work.tokens * BLOCK_HEADS - 1) / BLOCK_HEADS;
    const StepRow& row = args.heads.rows[work.span.first_row + token];
    const int lowest_key = args.window ? row.position - args.window + 1 : 0;
#pragma unroll
    for (int first = 0; first < WARP_KEYS; first += WORD_KEYS) {
      // Bit n of `hidden` stands for the key that comes n after `key`.
      const int key = key_tile * KEY_TILE + first_warp_key() + first + lane_index() % 4 * 2;
      const int in_span = key - work.span.past;
      u32 hidden = bits_from((CAUSAL ? token + 1 : work.span.count) - in_span) | ~bits_from(lowest_key - key);
      if (in_span > -32 && in_span < MAX_TREE_TOKENS)
        hidden |= in_span < 0 ? row.hidden << -in_span : row.hidden >> in_span;
#pragma unroll
      for (int i = 0; i < WORD_KEYS / 4; i++)
        if (hidden & 1u << (i / 2 * 8 + i % 2)) scores[first / 8 + i / 2][which * 2 + i % 2] = -infinity();
    }
  }
}

// A warp's online softmax. A lane holds two rows of each tile, 8 apart, and shares them with three others.
template <class Tile>
struct Softmax {
  float values[WARP_TILES][WARP_VALUES / 8][4];
  float peaks[WARP_TILES][2];  // maximum scores, scaled for base 2
  float sums[WARP_TILES][2];   // sums of the weights of this lane's keys only

  using Scores = float[WARP_TILES][WARP_KEYS / 8][4];

  static DEVICE int query(int tile, int which) {
    return first_warp_query() + tile * MMA_SIZE + which * 8 + lane_index() / 4;
  }

  DEVICE Softmax() : values{}, sums{} {
#pragma unroll
    for (int tile = 0; tile < WARP_TILES; tile++) peaks[tile][0] = peaks[tile][1] = NO_PEAK;
  }

  static DEVICE void score(const Queries& queries, const Tile& kv_entries, Scores& scores) {
#ifdef SMEM_TILE_TOKENS
    kv_entries.score(queries, scores[0]);
#else
    const typename Tile::Keys keys{kv_entries};
    const int lane = lane_index();
#pragma unroll
    for (int column = 0; column < WARP_COLUMNS; column += MMA_SIZE) {
      uint4 q[WARP_TILES];
#pragma unroll
      for (int tile = 0; tile < WARP_TILES; tile++)
        q[tile] = load_fragments(&queries[first_warp_query() + tile * MMA_SIZE + lane % 16]
                                         [first_warp_column() + column + lane / 16 * 8]);
#pragma unroll
      for (int n = 0; n < WARP_KEYS / 8; n += 2) {
        const uint4 k = keys.operands(n * 8, column);
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; tile++) {
          mma(scores[tile][n], q[tile].x, q[tile].y, q[tile].z, q[tile].w, k.x, k.y);
          mma(scores[tile][n + 1], q[tile].x, q[tile].y, q[tile].z, q[tile].w, k.z, k.w);
        }
      }
    }
#endif
  }

  static DEVICE void mask(const Arguments& args, const Work& work, int key_tile, Scores& scores) {
#pragma unroll
    for (int tile = 0; tile < WARP_TILES; tile++)
      mask_scores(args, work, first_warp_query() + tile * MMA_SIZE, key_tile, scores[tile]);
  }

  // Turns scores into weights, and rescales what was summed under a lower peak.
  DEVICE void weigh(Scores& scores, float scale) {
#pragma unroll
    for (int tile = 0; tile < WARP_TILES; tile++)
#pragma unroll
      for (int which = 0; which < 2; which++) {
        float best = -infinity();
#pragma unroll
        for (int i = 0; i < WARP_KEYS / 4; i++) best = fmaxf(best, scores[tile][i / 2][which * 2 + i % 2]);
        const float peak = fmaxf(peaks[tile][which], reduce_lanes<4>(best, Largest()) * scale);
        const float decay = fast_exp2(peaks[tile][which] - peak);
        peaks[tile][which] = peak;
        sums[tile][which] *= decay;
#pragma unroll
        for (int i = 0; i < WARP_VALUES / 4; i++) values[tile][i / 2][which * 2 + i % 2] *= decay;
#pragma unroll
        for (int i = 0; i < WARP_KEYS / 4; i++) {
          float& entry = scores[tile][i / 2][which * 2 + i % 2];
          entry = fast_exp2(entry * scale - peak);
          sums[tile][which] += entry;
        }
      }
  }

  DEVICE void add_values(const Tile& kv_entries, const Scores& weights) {
#ifdef SMEM_TILE_TOKENS
    uint4 w[WARP_KEYS / MMA_SIZE];
#pragma unroll
    for (int n = 0; n < WARP_KEYS / 8; n += 2) w[n / 2] = to_operand(weights[0][n], weights[0][n + 1]);
    kv_entries.add_values(w, values[0]);
#else
    const typename Tile::Values source{kv_entries};
#pragma unroll
    for (int n = 0; n < WARP_KEYS / 8; n += 2) {
      uint4 w[WARP_TILES];
#pragma unroll
      for (int tile = 0; tile < WARP_TILES; tile++)
        w[tile] = to_operand(weights[tile][n], weights[tile][n + 1]);
#pragma unroll
      for (int c = 0; c < WARP_VALUES / 8; c += 2) {
        const uint4 v = source.operands(n * 8, c * 8);
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; tile++) {
          mma(values[tile][c], w[tile].x, w[tile].y, w[tile].z, w[tile].w, v.x, v.y);
          mma(values[tile][c + 1], w[tile].x, w[tile].y, w[tile].z, w[tile].w, v.z, v.w);
        }
      }
    }
#endif
  }

  // Writes the warp's partial results to shared memory. Of each run of columns, a lane holds 2 * WAYS
  // neighbours, which are interleaved over WAYS accumulators.
  DEVICE void publish(Partials& partials) const {
    constexpr int WAYS = Tile::INTERLEAVED;
#pragma unroll
    for (int tile = 0; tile < WARP_TILES; tile++)
#pragma unroll
      for (int which = 0; which < 2; which++) {
        float* partial = partials[key_warp()][query(tile, which)];
#pragma unroll
        for (int c = 0; c < WARP_VALUES / 8; c++) {
          const int run = c / WAYS * WAYS, first = c % WAYS * 2;
          const auto sum = [&](int i) { return values[tile][run + i % WAYS][which * 2 + i / WAYS]; };
          at<float2>(partial + first_warp_value() + run * 8 + lane_index() % 4 * 2 * WAYS + first) = {
              sum(first), sum(first + 1)};
        }
        const float sum = reduce_lanes<4>(sums[tile][which], Sum());
        if (lane_index() % 4 == 0 && value_warp() == 0)
          at<float2>(partial + VALUE_SIZE) = {peaks[tile][which], sum};
      }
  }
};
