// A SwiGLU block that reads only the neurons which its tokens have chosen.
//
// `use_neurons` gives a block one group of neurons, or a part of those that are chosen there, and at most
// TOKENS tokens. The block ranks the group's scores, and its warps take the strips along the chosen rows:
// first of gate and up, 8 neurons at a time, and then of down, 16 at a time. Down's rows are neurons, so its
// fragments are transposed for the `mma`. Rows are fetched whole into L2 a few turns before they are read.
// `add_partials` then adds the blocks' outputs, in a fixed order.
//
// `gate_chosen` serves long steps, whose products are dense. A block takes one group of one token.
//
//   GATE, UP, DOWN   the formats
#include "stack.cuh"

constexpr int GROUP = 128;
constexpr int RANK_LANES = 4;  // that count a neuron's rivals together
constexpr int THREADS = GROUP * RANK_LANES, WARPS = THREADS / WARP;
constexpr int TILE_ROWS = 2 * STRIP_ROWS;
constexpr int ROUND_TILES = GROUP / STRIP_ROWS / TOKENS;  // whose sums the warps hand over at once
#ifndef TURNS_AHEAD
#define TURNS_AHEAD 2
#define LINE_BYTES 128
#define BY_MMA 0
#endif
static_assert(WARPS == TILE_ROWS, "a warp prefetches one row of a turn");

struct Scores {
  const half* guesses;
  const float* floors;
  int width, kept;
};

// The threads of one neuron of the block's group.
struct Candidate {
  int number, within;
  bool real;
  float floor;

  DEVICE Candidate(const Scores& scores) : within(threadIdx.x / RANK_LANES) {
    number = blockIdx.x * GROUP + within;
    real = number < scores.width;
    floor = real ? scores.floors[number] : 0;
  }

  DEVICE bool leads() const { return threadIdx.x % RANK_LANES == 0; }

  // No two are equal.
  DEVICE u32 key(const Scores& scores, int token) const {
    const float score = real ? fabsf(to_float(scores.guesses[u64(token) * scores.width + number])) + floor : 0;
    return __float_as_uint(score) / GROUP * GROUP + (GROUP - 1 - within);
  }

  // The whole warp must call it.
  DEVICE bool is_chosen(const Scores& scores, const uint4 (&keys)[GROUP / 4]) const {
    const u32 own = reinterpret_cast<const u32*>(keys)[within];
    int better = 0;
#pragma unroll
    for (int i = 0; i < GROUP / 4; i += RANK_LANES) {
      const uint4 four = keys[i + threadIdx.x % RANK_LANES];
      better += (four.x > own) + (four.y > own) + (four.z > own) + (four.w > own);
    }
    const int size = min(GROUP, scores.width - int(blockIdx.x) * GROUP);
    return reduce_lanes<RANK_LANES>(better, Sum()) * GROUP < scores.kept * size;
  }
};

struct Arguments {
  Scores scores;
  Stack gate, up, down;
  const half* x;
  float* partials;  // [blocks, tokens, columns], each 32 columns in the order of `column_of`
  float* out;
  int tokens, blocks;
};

// The neurons that a block works on, in shared memory.
struct Roster {
  int numbers[GROUP];
  u8 users[GROUP];  // a bit for each token
};

// A block's share of its roster. A place past the last repeats that.
struct Share {
  const Roster& roster;
  int first, count;

  DEVICE int number(int place) const { return roster.numbers[first + min(place, count - 1)]; }
  DEVICE bool is_used(int place, int token) const {
    return place < count && roster.users[first + place] >> token & 1;
  }
  DEVICE int open_turns() const { return ceil_div(count, STRIP_ROWS); }
};

DEVICE Share choose(const Arguments& args, const Candidate& candidate, Roster& roster) {
  __shared__ uint4 keys[TOKENS][GROUP / 4];
  __shared__ int of_warp[WARPS];
  for (int token = threadIdx.x % RANK_LANES; token < args.tokens; token += RANK_LANES)
    reinterpret_cast<u32*>(keys[token])[candidate.within] = candidate.key(args.scores, token);
  __syncthreads();
  u32 users = 0;
  for (int token = 0; token < args.tokens; token++)
    users |= candidate.is_chosen(args.scores, keys[token]) << token;

  const bool listed = users && candidate.leads();
  const u32 votes = __ballot_sync(ALL_LANES, listed);
  if (lane_index() == 0) of_warp[warp_index()] = __popcll(votes);
  __syncthreads();
  int place = __popcll(votes & ((1u << lane_index()) - 1)), total = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) {
    place += warp < warp_index() ? of_warp[warp] : 0;
    total += of_warp[warp];
  }
  if (listed) roster.numbers[place] = candidate.number, roster.users[place] = users;
  __syncthreads();
  const int first = total * blockIdx.y / gridDim.y;
  return {roster, first, int(total * (blockIdx.y + 1) / gridDim.y) - first};
}

template <class Format>
DEVICE void prefetch_row(const Stack& stack, int number) {
  const StackRow<Format> row(stack, 0, number);
#if LINE_BYTES
  for (int offset = lane_index() * LINE_BYTES; offset < row.size; offset += WARP * LINE_BYTES)
    prefetch_line(row.bytes + offset);
#else
  if (lane_index() == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row.bytes), "r"(row.size));
#endif
}

// The turns of down follow those of gate and up.
DEVICE void prefetch_turn(const Arguments& args, const Share& share, int turn) {
  if (TURNS_AHEAD == 0) return;
  const int warp = warp_index(), closing = turn - share.open_turns();
  const int place = closing < 0 ? turn * STRIP_ROWS + warp % STRIP_ROWS : closing * TILE_ROWS + warp;
  if (place >= share.count) return;
  if (closing >= 0) prefetch_row<DOWN>(args.down, share.number(place));
  else if (warp < STRIP_ROWS) prefetch_row<GATE>(args.gate, share.number(place));
  else prefetch_row<UP>(args.up, share.number(place));
}

DEVICE void open_tile(const Arguments& args, int number, float (&sums)[4]) {
  const StackRow<GATE> gate(args.gate, 0, number);
  const StackRow<UP> up(args.up, 0, number);
  const int columns = args.gate.columns;
  const half* x = args.x + min(lane_index() / ROW_LANES, TOKENS == 1 ? 0 : args.tokens - 1) * columns;
  for (int strip = warp_index(); strip < args.gate.row_strips(); strip += WARPS) {
    const GATE upper = gate.gather(strip);
    const UP lower = up.gather(strip);
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group++) {
      const int column = strip * STRIP_COLUMNS + group * GROUP_COLUMNS + lane_index() % ROW_LANES * CHUNK;
      multiply_group(sums, upper.decode(group), lower.decode(group),
                     RAGGED && column >= columns ? uint4{} : at<uint4>(x + column));
    }
  }
}

// Leaves each token's SwiGLU of each place, which is zero where it does not use the neuron.
DEVICE void open(const Arguments& args, const Share& share, half (&opened)[TOKENS][GROUP]) {
  __shared__ float2 of_warp[WARPS][ROUND_TILES * STRIP_ROWS][TOKENS];
  const int row = lane_index() / ROW_LANES, turns = share.open_turns();
  for (int first = 0; first < ceil_div(turns, 2) * 2; first += ROUND_TILES) {
    for (int turn = first; turn < min(turns, first + ROUND_TILES); turn++) {
      prefetch_turn(args, share, turn + TURNS_AHEAD);
      float sums[4] = {};
      open_tile(args, share.number(turn * STRIP_ROWS + row), sums);
#pragma unroll
      for (int i = 0; i < 2; i++)
        if (const int token = lane_index() % ROW_LANES * 2 + i; token < TOKENS)
          of_warp[warp_index()][(turn - first) * STRIP_ROWS + row][token] = {sums[i], sums[2 + i]};
    }
    __syncthreads();
    if (threadIdx.x < GROUP) {
      const int within = threadIdx.x / TOKENS, token = threadIdx.x % TOKENS;
      const int place = first * STRIP_ROWS + within;
      float gate = 0, up = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++)
        gate += of_warp[warp][within][token].x, up += of_warp[warp][within][token].y;
      opened[token][place] = to_half(share.is_used(place, token) ? swiglu(gate, up) : 0);
    }
    __syncthreads();
  }
}

DEVICE uint4 transposed(uint4 chunk) {
#if BY_MMA
  const int row = lane_index() / 4, q = lane_index() % 4;
  const u32 one = row / 2 == q ? 0x3c00 << 16 * (row % 2) : 0;
  float a[4] = {}, b[4] = {};
  mma(a, one, 0, 0, one, chunk.x, chunk.y);
  mma(b, one, 0, 0, one, chunk.z, chunk.w);
  return {to_pair(a[0], a[1]), to_pair(a[2], a[3]), to_pair(b[0], b[1]), to_pair(b[2], b[3])};
#else
  return {transpose_fragment(chunk.x), transpose_fragment(chunk.y), transpose_fragment(chunk.z),
          transpose_fragment(chunk.w)};
#endif
}

// The output at an index of the partials. Lane l ends up with member l / 4 % 2 of each pair of chunk l / 8.
DEVICE int column_of(int index) { return index / CHUNK * CHUNK + index % 4 * 2 + index / 4 % 2; }

DEVICE void close(const Arguments& args, const Share& share, const half (&opened)[TOKENS][GROUP]) {
  const int row = lane_index() / ROW_LANES, pair = lane_index() % ROW_LANES * 2, columns = args.down.columns;
  float* partials = args.partials + u64(blockIdx.y * gridDim.x + blockIdx.x) * args.tokens * columns;
  for (int strip = warp_index(); strip < args.down.row_strips(); strip += WARPS) {
    float sums[STRIP_GROUPS][2][4] = {};
    for (int first = 0; first < share.count; first += TILE_ROWS) {
      if (strip < WARPS) prefetch_turn(args, share, share.open_turns() + first / TILE_ROWS + TURNS_AHEAD);
      const DOWN upper = StackRow<DOWN>(args.down, 0, share.number(first + row)).gather(strip);
      const DOWN lower = StackRow<DOWN>(args.down, 0, share.number(first + STRIP_ROWS + row)).gather(strip);
      const half* factors = opened[row % TOKENS] + first + pair;
      const u32 of_upper = at<u32>(factors), of_lower = at<u32>(factors + STRIP_ROWS);
#pragma unroll
      for (int group = 0; group < STRIP_GROUPS; group++) {
        const uint4 u = transposed(upper.decode(group)), l = transposed(lower.decode(group));
        mma(sums[group][0], u.x, u.y, l.x, l.y, of_upper, of_lower);
        mma(sums[group][1], u.z, u.w, l.z, l.w, of_upper, of_lower);
      }
    }
#pragma unroll
    for (int i = 0; i < min(2, TOKENS); i++)
#pragma unroll
      for (int group = 0; group < STRIP_GROUPS; group++) {
        const int index = strip * STRIP_COLUMNS + group * GROUP_COLUMNS + 4 * row;
        const auto& [low, high] = sums[group];
        if (pair + i < args.tokens && index < columns)
          at<float4>(partials + (pair + i) * columns + index) = {low[i], low[2 + i], high[i], high[2 + i]};
      }
  }
}

KERNEL(use_neurons, THREADS, 1, Arguments) {
  __shared__ Roster roster;
  __shared__ uint4 opened_memory[TOKENS * GROUP / CHUNK];
  auto& opened = at<half[TOKENS][GROUP]>(opened_memory);
  const Candidate candidate(args.scores);
  begin_kernel();
  const Share share = choose(args, candidate, roster);
  for (int turn = 0; turn < TURNS_AHEAD; turn++) prefetch_turn(args, share, turn);
  open(args, share, opened);
  close(args, share, opened);
}

// A block takes 32 outputs of one token, and its warps the partials.
KERNEL(add_partials, THREADS, 1, Arguments) {
  __shared__ float of_warp[WARPS][WARP];
  const int size = args.tokens * args.down.columns, index = blockIdx.x * WARP + lane_index();
  begin_kernel();
  float sum = 0;
#pragma unroll 8
  for (int block = warp_index(); block < args.blocks; block += WARPS)
    sum += __ldcg(args.partials + u64(block) * size + index);
  of_warp[warp_index()][lane_index()] = sum;
  __syncthreads();
  if (warp_index() > 0) return;
#pragma unroll
  for (int warp = 1; warp < WARPS; warp++) sum += of_warp[warp][lane_index()];
  write_output(ADD_FLOAT, args.out, column_of(index), sum);
}

struct GateArguments {
  Scores scores;
  half* gates_and_ups;  // a row holds all its gates, which the results replace, then all its ups
};

KERNEL(gate_chosen, THREADS, 1, GateArguments) {
  __shared__ uint4 keys[GROUP / 4];
  const Candidate candidate(args.scores);
  begin_kernel();
  if (candidate.leads()) reinterpret_cast<u32*>(keys)[candidate.within] = candidate.key(args.scores, blockIdx.y);
  __syncthreads();
  const bool chosen = candidate.is_chosen(args.scores, keys);
  if (!candidate.real || !candidate.leads()) return;
  half* gate = args.gates_and_ups + u64(blockIdx.y) * 2 * args.scores.width + candidate.number;
  const float up = saturate_half(to_float(gate[args.scores.width]));
  *gate = to_half(chosen ? swiglu(saturate_half(to_float(*gate)), up) : 0);
}
