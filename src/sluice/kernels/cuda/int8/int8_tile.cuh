// The inner loop of the INT8 matmuls: a block's weight rows times a tile of tokens.
//
// A warp holds a strip's width of its own rows in registers (int8_weights.cuh). It multiplies them by all the
// tile's tokens, which pass through a ring of stages in shared memory. A strip's integer sums are then scaled
// and added to float32 sums.
//
//   TILE_TOKENS            the most tokens that a block takes
//   STAGE_TOKENS, STAGES   the tokens per stage, and the stages in the ring
//   EXPANDED               the weights have been rounded already, so the stages need not bring their factors
//   STAGGERED              half of the warps run a stage behind, and so multiply while the others decode
//   RESIDENT_BLOCKS        how many blocks must fit a multiprocessor, which caps the registers
#pragma once
#include "glu.cuh"
#include "int8_weights.cuh"

constexpr int TOKEN_GROUPS = TILE_TOKENS / GROUP_TOKENS, STAGE_GROUPS = STAGE_TOKENS / GROUP_TOKENS;
constexpr int BATCH_GROUPS = 4 / TILES;  // Four independent sums hide the latency of `mma`.

// An unfilled tile skips its empty groups: each one if the tile is small, and otherwise four at a time.
constexpr bool SKIPS_EACH_GROUP = !EXPANDED && TILE_TOKENS <= 128;
constexpr int SKIPPED_GROUPS = 4;
constexpr int STAGES_AHEAD = STAGES - 1 - STAGGERED;

// Each four hold the upper row's sums for tokens 2 * (lane % 4) and the next, and then the lower row's.
using Sums = float[TILES][TOKEN_GROUPS][4];

struct Stage {
  RoundedStrip tokens[STAGE_TOKENS];
  uint4 weight_factors[STRIP_CHUNKS];  // only in a strip's first stage
};

// `copy(target, strips, first, count)` starts to copy `count` of the tile's tokens from number `first` on,
// given all the step's strips of the same columns. A stage may hold fewer than `count`.
template <class Copy>
struct InputRing {
  const RoundedStrip* source;
  const half* weight_factors;
  Copy copy;
  int stride, tokens, strips_left;
  int first_token = 0, filled = 0, used = 0;

  static DEVICE Stage& stage(int index) { return static_cast<Stage*>(dynamic_shared())[index]; }

  // Starts to copy the next stage. Tokens past the last hold stale data, and their sums are discarded.
  DEVICE void fetch() {
    if (strips_left > 0) {
      Stage& target = stage(filled);
      copy(target.tokens, source, first_token, tokens - first_token);
      if (!EXPANDED && first_token == 0 && threadIdx.x < STRIP_CHUNKS)
        copy_async(target.weight_factors + threadIdx.x, weight_factors + threadIdx.x * CHUNK);
      first_token += STAGE_TOKENS;
      if (first_token >= tokens)
        first_token = 0, strips_left--, source += stride, weight_factors += STRIP_COLUMNS;
      filled = filled + 1 == STAGES ? 0 : filled + 1;
    }
    commit_copies();
  }

  // Waits until one more stage has arrived, and refills one that every warp has left.
  DEVICE void advance() {
    await_copies<STAGES_AHEAD - 1>();
    meet_block();
    fetch();
  }

  DEVICE const Stage& take() {
    advance();
    const Stage& taken = stage(used);
    used = used + 1 == STAGES ? 0 : used + 1;
    return taken;
  }
};

// A strip's sum is below 2^22 in magnitude. Adding it to this float's bits adds it to the float's value,
// which saves an integer conversion that a GeForce is slow at.
constexpr float SUM_OFFSET = 3 << 22;
static_assert(STRIP_COLUMNS * 127 * 127 < 1 << 22);

// Adds a strip of the weights times GROUPS groups of tokens, the first of which is `first_group`.
template <int GROUPS>
DEVICE void multiply_batch(const WeightTile (&tiles)[TILES], const RoundedStrip* tokens, int first_group,
                           Sums& sums) {
  constexpr int CHAINS = GROUPS * TILES;
  int exact[CHAINS][4];
#pragma unroll
  for (auto& own : exact) own[0] = own[1] = own[2] = own[3] = __float_as_uint(SUM_OFFSET);
#pragma unroll
  for (int vector = 0; vector < LANE_VECTORS; vector++) {
    uint4 b[GROUPS];
#pragma unroll
    for (int t = 0; t < GROUPS; t++)
      b[t] = tokens[t * GROUP_TOKENS + lane_index() / ROW_LANES].codes[RoundedStrip::place(vector)];
#pragma unroll
    for (int i = 0; i < 2 * CHAINS; i++) {
      const int chain = i % CHAINS, second = i / CHAINS;
      const uint4 &a = tiles[chain % TILES].operands[2 * vector + second], &own = b[chain / TILES];
      mma_int8(exact[chain], a.x, a.y, a.z, a.w, second ? own.z : own.x, second ? own.w : own.y);
    }
  }
#pragma unroll
  for (int chain = 0; chain < CHAINS; chain++)
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int tile = chain % TILES, t = chain / TILES;
      const float row_scale = i < 2 ? tiles[tile].scales.x : tiles[tile].scales.y;
      const float value = __uint_as_float(exact[chain][i]) * row_scale - SUM_OFFSET * row_scale;
      sums[tile][first_group + t][i] += value * tokens[t * GROUP_TOKENS + 2 * own_chunk() + i % 2].scale;
    }
}

// Adds the strips from `first_strip` to `end_strip`.
template <class Weights, class Copy>
DEVICE void multiply_tile(Weights& weights, const RoundedInputs& inputs, Copy copy, int tokens,
                          int first_strip, int end_strip, Sums& sums) {
  InputRing<Copy> ring = {inputs.strips + u64(first_strip) * inputs.tokens,
                          inputs.weight_factors + first_strip * STRIP_COLUMNS,
                          copy,
                          inputs.tokens,
                          tokens,
                          end_strip - first_strip};
#pragma unroll 1
  for (int i = 0; i < STAGES_AHEAD; i++) ring.fetch();
  const bool behind = STAGGERED && uniform(warp_index()) >= WARPS / 2;
  if (behind) ring.advance();

#pragma unroll 1
  for (int strip = first_strip; strip < end_strip; strip++) {
    weights.load(strip);
    WeightTile tiles[TILES];
#pragma unroll
    for (int first = 0; first < TOKEN_GROUPS; first += STAGE_GROUPS) {
      if (first > 0 && first * GROUP_TOKENS >= tokens) break;
      const Stage& stage = ring.take();
      if (first == 0) {
#pragma unroll
        for (int index = 0; index < TILES; index++) tiles[index] = weights.tile(index, stage.weight_factors);
        weights.prefetch(min(strip + 1, end_strip - 1));
      }
#pragma unroll
      for (int group = 0; group < STAGE_GROUPS; group += BATCH_GROUPS) {
        if (group > 0 && group % SKIPPED_GROUPS == 0 && (first + group) * GROUP_TOKENS >= tokens) break;
        const RoundedStrip* batch = stage.tokens + group * GROUP_TOKENS;
        const int groups_left = ceil_div(tokens, GROUP_TOKENS) - first - group;
        if (!SKIPS_EACH_GROUP || groups_left >= BATCH_GROUPS) {
          multiply_batch<BATCH_GROUPS>(tiles, batch, first + group, sums);
          continue;
        }
#pragma unroll
        for (int i = 0; i < BATCH_GROUPS - 1; i++)
          if (i < groups_left) multiply_batch<1>(tiles, batch + i * GROUP_TOKENS, first + group + i, sums);
      }
    }
  }
  if (STAGGERED && !behind) meet_block();
}

// A lane has the sums of 2 * TOKEN_GROUPS tokens. Returns the position in the tile of its token `index`.
DEVICE int lane_token(int index) { return index / 2 * GROUP_TOKENS + 2 * own_chunk() + index % 2; }

// A lane's results for one token.
struct alignas(LANE_OUTPUTS * sizeof(float)) Outputs {
  float values[LANE_OUTPUTS];

  static DEVICE Outputs of(const Sums& sums, int index, float factor = 1.0f) {
    Outputs outputs;
#pragma unroll
    for (int i = 0; i < LANE_OUTPUTS; i++) {
      const float* own = sums[GATED ? i : i / 2][index / 2] + index % 2;
      outputs.values[i] = (GATED ? glu(own[0], own[2]) : own[i % 2 * 2]) * factor;
    }
    return outputs;
  }

  DEVICE void store(float* out) const { at<Outputs>(out) = *this; }

  DEVICE void store(half* out) const {
    const auto pair = [&](int first) { return to_halves<SATURATES>(values[first], values[first + 1]); };
    if (LANE_OUTPUTS == 1) *out = to_half<SATURATES>(values[0]);
    else if (LANE_OUTPUTS == 2) at<u32>(out) = pair(0);
    else at<uint2>(out) = {pair(0), pair(2)};
  }
};
