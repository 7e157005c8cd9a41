// MoE GEMVs for a few tokens, in two kernels. Tokens rarely share an expert, so each is computed separately.
//
// A token has a slot for each of its choices, and a last one for the shared expert if there is one.
// `open_experts` gives a block 8 gate and 8 up rows of one slot, and its warps the strips along them.
// `close_experts` gives a block 16 outputs of one token, and its warps the strips of all the slots' down
// rows, so that the sum over experts stays in the block.
//
//   OPENS                         which of the two kernels is compiled
//   UPPER, LOWER                  the formats of the routed experts' gate and up, or both that of down
//   SHARED_UPPER, SHARED_LOWER    the same for the shared expert
//   BIASED                        the routed experts have biases
//   WARPS, RESIDENT_BLOCKS        a block's warps, and how many blocks must fit a multiprocessor
#include "glu.cuh"
#include "stack.cuh"
#include "step.cuh"

struct Experts {
  Stack gate, up, down;
};

struct Arguments {
  Experts routed, shared;
  const float *gate_biases, *up_biases, *down_biases;  // each [experts, rows]
  const half* inputs;
  const int *choices, *places;
  const float* weights;
  half* opened;  // [rows, slots, opened_stride]
  float* out;
  int used, slots, opened_stride;
};

// All of the mma's 8 tokens are the one at `x`, so sums 0 and 2 are the upper and lower row's.
template <class Upper, class Lower>
DEVICE void multiply_strip(float (&sums)[4], const Upper& upper, const Lower& lower, const half* x, int strip,
                           int columns) {
#pragma unroll
  for (int group = 0; group < STRIP_GROUPS; group++) {
    const int column = strip * STRIP_COLUMNS + placed_column<is_blockwise<Upper>>(group * GROUP_COLUMNS) +
                       placed_column<is_blockwise<Upper>>(own_chunk() * CHUNK);
    multiply_group(sums, upper.decode(group), lower.decode(group),
                   RAGGED && column >= columns ? uint4{} : at<uint4>(x + column));
  }
}

TABLE uint4 ZERO_BLOCK[ROW_LANES] = {};

// Scaling each weight would take most of MXFP4's time, so each block's sum is scaled instead. An `mma` adds
// across a row's four lanes, which hold different blocks, so its spare tokens keep them apart: token 2c has
// only the inputs of lane c's block, and lane c is the one that receives that token's sums.
DEVICE void multiply_strip(float (&sums)[4], const Blockwise<MXFP4>& upper, const Blockwise<MXFP4>& lower,
                           const half* x, int strip, int columns) {
  const bool gives_inputs = lane_index() / ROW_LANES == 2 * own_chunk();
  float upper_sum = 0, lower_sum = 0;
#pragma unroll
  for (int block = 0; block < 2; block++) {
    const int column = strip * STRIP_COLUMNS + (block * ROW_LANES + own_chunk()) * GROUP_COLUMNS;
    const uint4* inputs = gives_inputs && column < columns ? &at<uint4>(x + column) : ZERO_BLOCK;
    float own[4] = {};
#pragma unroll
    for (int i = 0; i < ROW_LANES; i++)
      multiply_group(own, upper.shrunk(block * ROW_LANES + i), lower.shrunk(block * ROW_LANES + i),
                     inputs[i]);
    upper_sum += own[0] * upper.scales[block], lower_sum += own[2] * lower.scales[block];
  }
  sums[0] += reduce_lanes<ROW_LANES>(upper_sum, Sum()) * Mxfp4Blocks::SHRINKAGE;
  sums[2] += reduce_lanes<ROW_LANES>(lower_sum, Sum()) * Mxfp4Blocks::SHRINKAGE;
}

// Gives thread t < 16 the block's total for upper row t, or lower row t - 8.
DEVICE float total_of_warps(float upper, float lower) {
  __shared__ float of_warp[WARPS][2 * STRIP_ROWS];
  if (lane_index() % ROW_LANES < 2)
    of_warp[warp_index()][lane_index() % 2 * STRIP_ROWS + lane_index() / ROW_LANES] =
        lane_index() % 2 ? lower : upper;
  __syncthreads();
  float total = 0;
  if (threadIdx.x < 2 * STRIP_ROWS) {
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) total += of_warp[warp][threadIdx.x];
  }
  return total;
}

#if OPENS
template <class Gate, class Up>
DEVICE void open_expert(const Experts& experts, int expert, const half* x, float (&sums)[4]) {
  const int row = blockIdx.x * STRIP_ROWS + lane_index() / ROW_LANES;
  const StackRow<Gate> gate(experts.gate, expert, row);
  const StackRow<Up> up(experts.up, expert, row);
  for (int strip = warp_index(); strip < experts.gate.row_strips(); strip += WARPS)
    multiply_strip(sums, gate.gather(strip), up.gather(strip), x, strip, experts.gate.columns);
}

KERNEL(open_experts, WARPS* WARP, RESIDENT_BLOCKS, Arguments) {
  await_earlier_kernels();
  allow_next_kernel();  // only now, so that `close_experts` finds the routes written when it starts
  const int slot = blockIdx.y, token = blockIdx.z, first_row = blockIdx.x * STRIP_ROWS;
  const bool shared = slot == args.used;
  const Experts& experts = shared ? args.shared : args.routed;
  const int choice = args.choices[token * args.used + (shared ? 0 : slot)];
  const int place = place_of(shared ? nullptr : args.places, choice);
  if (place == PADDING || first_row >= experts.gate.rows) return;

  const half* x = args.inputs + u64(token) * experts.gate.columns;
  float sums[4] = {}, bias = 0;
  if (BIASED && !shared && threadIdx.x < 2 * STRIP_ROWS) {
    const float* biases = threadIdx.x < STRIP_ROWS ? args.gate_biases : args.up_biases;
    bias = biases[choice * experts.gate.rows + first_row + threadIdx.x % STRIP_ROWS];
  }
  if (!shared || (same_format<UPPER, SHARED_UPPER> && same_format<LOWER, SHARED_LOWER>))
    open_expert<UPPER, LOWER>(experts, shared ? 0 : place, x, sums);
  else open_expert<SHARED_UPPER, SHARED_LOWER>(experts, 0, x, sums);
  const float total = total_of_warps(sums[0], sums[2]) + bias;
  if (warp_index() > 0) return;
  const float up = __shfl_xor_sync(ALL_LANES, total, STRIP_ROWS);
  if (threadIdx.x < STRIP_ROWS)
    args.opened[(token * args.slots + slot) * args.opened_stride + first_row + threadIdx.x] =
        to_half<SATURATES>(glu(total, up));
}

#else
DEVICE int close_row() { return blockIdx.x * 2 * STRIP_ROWS + lane_index() / ROW_LANES; }

template <class Down>
DEVICE void close_strip(const Arguments& args, const Stack& down, int expert, int slot, int strip,
                        float (&sums)[4]) {
  const int row = close_row();
  const Down upper = StackRow<Down>(down, expert, row).gather(strip);
  const Down lower = StackRow<Down>(down, expert, row + STRIP_ROWS).gather(strip);
  await_earlier_kernels();
  multiply_strip(sums, upper, lower, args.opened + (blockIdx.y * args.slots + slot) * args.opened_stride,
                 strip, down.columns);
}

KERNEL(close_experts, WARPS* WARP, RESIDENT_BLOCKS, Arguments) {
  allow_next_kernel();
  if (args.places) await_earlier_kernels();  // with offloaded experts, the graph also writes weights
  // Lane s holds slot s. The routes bypass L1, which may still hold an earlier layer's.
  const int token = blockIdx.y, lane = lane_index(), rows = args.routed.down.rows;
  const int choice = lane < args.used ? __ldcg(args.choices + token * args.used + lane) : 0;
  const float weight = lane <= args.used ? __ldcg(args.weights + token * (args.used + 1) + lane) : 0;
  const bool padding = __shfl_sync(ALL_LANES, choice, 0) == PADDING;
  const int place = lane < args.used ? place_of(args.places, choice) : 0;
  const int expert_strips = args.routed.down.row_strips(), routed_strips = args.used * expert_strips;
  const int strips = padding ? 0 : routed_strips + (args.slots - args.used) * args.shared.down.row_strips();

  float upper = 0, lower = 0;
  if (BIASED && !padding)
    for (int slot = warp_index(); slot < args.used; slot += WARPS) {
      const float* biases = args.down_biases + __shfl_sync(ALL_LANES, choice, slot) * rows;
      const float share = __shfl_sync(ALL_LANES, place == PADDING ? 0.0f : weight, slot);
      upper += share * biases[close_row()], lower += share * biases[min(close_row() + STRIP_ROWS, rows - 1)];
    }
  for (int item = warp_index(); item < strips; item += WARPS) {
    const bool shared = item >= routed_strips;
    const int slot = shared ? args.used : item / expert_strips, strip = item - slot * expert_strips;
    const int expert = __shfl_sync(ALL_LANES, place, slot);
    if (expert == PADDING) continue;
    float sums[4] = {};
    if (!shared || same_format<UPPER, SHARED_UPPER>)
      close_strip<UPPER>(args, shared ? args.shared.down : args.routed.down, expert, slot, strip, sums);
    else close_strip<SHARED_UPPER>(args, args.shared.down, expert, slot, strip, sums);
    const float share = __shfl_sync(ALL_LANES, weight, slot);
    upper += share * sums[0], lower += share * sums[2];
  }
  await_earlier_kernels();
  const float total = total_of_warps(upper, lower);
  const int row = blockIdx.x * 2 * STRIP_ROWS + threadIdx.x;
  if (threadIdx.x < 2 * STRIP_ROWS && row < rows) atomicAdd(args.out + u64(token) * rows + row, total);
}
#endif
