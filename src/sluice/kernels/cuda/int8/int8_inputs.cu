// Prepares the inputs of an INT8 matmul, as int8_rounding.cuh describes.
//
//   NORMED      the inputs are the float32 residual stream, and are normed on the way
//   BLOCKWISE   the weights are `Blockwise`, so the columns are read in their order. It excludes NORMED.
//
// `choose_factors` gives a block 256 columns, and a warp every eighth sampled token. `round_inputs` gives a
// block one token, and four lanes 256 of its columns at a time. With few tokens, a launch takes longer than
// either, so `choose_and_round` does both for 256 columns of 32 tokens. Its blocks see no whole row, so the
// matmul divides by the norm. For that, `input_factors` gets each token's sum of squares over each strip,
// which limits the step to STRIP_COLUMNS tokens.
#include "int8_rounding.cuh"

constexpr int FACTOR_THREADS = STRIP_COLUMNS, FACTOR_WARPS = FACTOR_THREADS / WARP;
constexpr int ROUND_THREADS = 128, TURN_STRIPS = ROUND_THREADS / ROW_LANES;
constexpr int SAMPLES = 32;
constexpr int MAX_SPLIT_TILES = 1024;

// A factor is the square root of a channel's size, relative to its neighbours'. The bounds limit what the
// outliers of some tokens can cost the others.
constexpr float MIN_FACTOR = 0.5f, MAX_FACTOR = 8.0f;

constexpr float TINY = 1e-30f;           // keeps a row of zeros from dividing by zero
constexpr float STRIP_LENGTH = 2048.0f;  // the L2 norm of a strip in float16, so its rotation stays in range

struct Arguments {
  RoundedInputs rounded;
  const void* x;
  const float* norm_weight;
  float* input_factors;  // the inputs' multipliers, including the norm's weight
  int* counters;         // one for each split tile, which the matmul needs cleared
  int x_stride;
  int columns, slots, last_slot_columns;  // every `slots`th row may have another width: a shared expert's
  int sampled_rows;  // factors are chosen from this many first rows, none of them padding
  float epsilon;

  DEVICE Chunk read(int row, int column) const {
    column = placed_column<BLOCKWISE>(column);
    if (column >= (row % slots == slots - 1 ? last_slot_columns : columns)) return {};
    const u64 index = u64(row) * x_stride + column;
    return NORMED ? Chunk::load(static_cast<const float*>(x) + index)
                  : Chunk::load(static_cast<const half*>(x) + index);
  }

  DEVICE RoundedStrip* place(int row, int strip) const {
    return rounded.strips + u64(strip) * rounded.tokens + row;
  }
};

// Random signs keep a constant part of the values from being rotated onto one column.
DEVICE float random_sign(u32 column) {
  const u32 mixed = (column % STRIP_COLUMNS + 1) * 0x9e3779b1;
  return (mixed ^ mixed >> 15) * 0x85ebca6b >> 31 ? -1.0f : 1.0f;
}

// Returns the inputs' multiplier for this thread's column, and stores the weights'. It begins the kernel, and
// then calls `start_loads`. Blocks with the same columns come to the same result.
template <class StartLoads>
DEVICE float choose_factor(const Arguments& args, StartLoads start_loads) {
  __shared__ float shares[FACTOR_WARPS][STRIP_COLUMNS];
  const int first = blockIdx.x * STRIP_COLUMNS, own = first + lane_index() * CHUNK,
            column = first + threadIdx.x;
  const Chunk weight = NORMED && own < args.columns ? Chunk::load(args.norm_weight + own) : Chunk{};
  const float own_weight = NORMED && column < args.columns ? args.norm_weight[column] : 1.0f;
  begin_kernel();
  if (blockIdx.x == 0 && blockIdx.y == 0)
    for (int i = threadIdx.x; i < MAX_SPLIT_TILES; i += FACTOR_THREADS) args.counters[i] = 0;

  // Every sample has equal weight, whatever its norm: a channel gets its share of the sample's energy.
  Chunk samples[SAMPLES / FACTOR_WARPS] = {}, energies = {};
  if (args.sampled_rows)
#pragma unroll
    for (int i = 0; i < SAMPLES / FACTOR_WARPS; i++)
      samples[i] = args.read((i * FACTOR_WARPS + warp_index()) * args.sampled_rows / SAMPLES, own);
  start_loads();
#pragma unroll
  for (const Chunk& sample : samples) {
    const Chunk values = NORMED ? sample.times(weight) : sample;
    const float energy = reduce_lanes<WARP>(values.sum_of_squares(), Sum());
    if (energy > TINY && energy < infinity())  // a token that has failed must not spoil the others
#pragma unroll
      for (int i = 0; i < CHUNK; i++) energies[i] += __fdividef(values[i] * values[i], energy);
  }
#pragma unroll
  for (int i = 0; i < CHUNK; i++) shares[warp_index()][lane_index() * CHUNK + i] = energies[i];
  __syncthreads();

  float energy = TINY;
#pragma unroll
  for (const auto& of_warp : shares) energy += of_warp[threadIdx.x];
  const int width = min(STRIP_COLUMNS, max(args.columns, args.last_slot_columns) - first);
  const float root = placed_column<BLOCKWISE>(threadIdx.x) < width ? rsqrtf(rsqrtf(energy)) : 0.0f;
  const float relative = root * width / reduce_block<FACTOR_THREADS>(root, Sum());
  const half factor = to_half(fminf(fmaxf(relative, MIN_FACTOR), MAX_FACTOR) * random_sign(column));
  if (blockIdx.y == 0) args.rounded.weight_factors[column] = factor;
  return own_weight / to_float(factor);
}

KERNEL(choose_factors, FACTOR_THREADS, 1, Arguments) {
  args.input_factors[blockIdx.x * STRIP_COLUMNS + threadIdx.x] = choose_factor(args, [] {});
}

// One lane's share of a token's 256 columns. It holds zeros until it is loaded.
struct InputShare {
  Chunk values[STRIP_GROUPS] = {};
  float squares = 0, energy = TINY;  // the sums of squares before and after the factors

  DEVICE void load(const Arguments& args, int row, int strip) {
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group++)
      values[group] = args.read(row, strip * STRIP_COLUMNS + group * GROUP_COLUMNS + own_chunk() * CHUNK);
  }

  DEVICE void multiply(const float* strip_factors) {
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group++) {
      squares += values[group].sum_of_squares();
      values[group] =
          values[group].times(Chunk::load(strip_factors + group * GROUP_COLUMNS + own_chunk() * CHUNK));
      energy += values[group].sum_of_squares();
    }
  }

  // Rounds the values into `place`, unless that is null. The whole warp must call it.
  DEVICE void round(RoundedStrip* place) const {
    const float stretch = STRIP_LENGTH * rsqrtf(reduce_lanes<ROW_LANES>(energy, Sum()));
    const RoundedShare share = rotate_and_round(
        [&](int group) {
          const Chunk v = values[group].times(stretch);
          return uint4{to_pair(v[0], v[1]), to_pair(v[2], v[3]), to_pair(v[4], v[5]), to_pair(v[6], v[7])};
        },
        [](int) { return uint4{PAIR_ONE, PAIR_ONE, PAIR_ONE, PAIR_ONE}; });
    if (!place) return;
#pragma unroll
    for (int i = 0; i < LANE_VECTORS; i++) place->codes[RoundedStrip::place(i)] = share.codes[i];
    // The two unnormalized rotations multiply the dot product by LANE_COLUMNS.
    if (own_chunk() == 0) at<float4>(&place->scale) = {share.scale / (stretch * LANE_COLUMNS)};
  }
};

KERNEL(choose_and_round, FACTOR_THREADS, 1, Arguments) {
  __shared__ float4 factors[STRIP_COLUMNS / 4];
  const int row = blockIdx.y * TURN_STRIPS + threadIdx.x / ROW_LANES;
  const bool rounds = threadIdx.x < ROUND_THREADS, active = rounds && row < args.rounded.tokens;
  InputShare share;
  (&factors[0].x)[threadIdx.x] = choose_factor(args, [&] {
    if (active) share.load(args, row, blockIdx.x);
  });
  __syncthreads();
  if (!rounds) return;
  share.multiply(&factors[0].x);
  share.round(active ? args.place(row, blockIdx.x) : nullptr);
  const float squares = reduce_lanes<ROW_LANES>(share.squares, Sum());
  if (NORMED && active && own_chunk() == 0) args.input_factors[blockIdx.x * STRIP_COLUMNS + row] = squares;
}

KERNEL(round_inputs, ROUND_THREADS, 4, Arguments) {
  const int strips = ceil_div(max(args.columns, args.last_slot_columns), STRIP_COLUMNS);
  // Short rows share a block, and a normed row has one to itself.
  const int block_rows = NORMED ? 1 : max(1, TURN_STRIPS / strips), quad = threadIdx.x / ROW_LANES;
  const int within = block_rows == 1 ? 0 : quad / strips, row = blockIdx.x * block_rows + within;
  const bool has_row = within < block_rows && row < args.rounded.tokens;
  begin_kernel();

  float squares = 0;
  for (int turn = 0; turn * TURN_STRIPS < strips; turn++) {
    const int strip = turn * TURN_STRIPS + quad - within * strips;
    const bool active = has_row && strip < strips;
    if (!__ballot_sync(ALL_LANES, active)) break;
    InputShare share;
    if (active) share.load(args, row, strip), share.multiply(args.input_factors + strip * STRIP_COLUMNS);
    share.round(active ? args.place(row, strip) : nullptr);
    squares += share.squares;
  }

  if (NORMED) {  // the norm is one number for the row, so it only changes the scales
    const float scale = rsqrtf(reduce_block<ROUND_THREADS>(squares, Sum()) / args.columns + args.epsilon);
    if (own_chunk() == 0)
      for (int strip = quad; strip < strips; strip += TURN_STRIPS) args.place(row, strip)->scale *= scale;
  }
}
