// Prepares the operands of cuBLAS's E4M3 GEMM, and rescales its result.
//
// Each token and each weight row has one float32 scale, its "unit". `narrow_inputs` and `rescale` give a
// block one token. `narrow_weights` gives a block one row of strips, and its warps those strips in turn. A
// row with one scale keeps its codes. One with several is rounded again, to the largest of them.
#include "low_precision.cuh"

constexpr int WARPS = 8;

DEVICE uint2 e4m3_chunk(const Chunk& v) {
  return {to_e4m3(v[0], v[1]) | to_e4m3(v[2], v[3]) << 16, to_e4m3(v[4], v[5]) | to_e4m3(v[6], v[7]) << 16};
}

struct InputArguments {
  const half* x;
  u8* codes;
  float *units, *factors;  // cuBLAS multiplies by the two factors, which keep its sums within float16
  int columns;
  float shrinkage;
};

KERNEL(narrow_inputs, ROW_THREADS, 1, InputArguments) {
  begin_kernel();
  const u64 first = u64(blockIdx.x) * args.columns;
  const float unit = token_unit(args.x + first, args.columns, E4M3_MAX), inverse = 1 / unit;
  for (int column = threadIdx.x * CHUNK; column < args.columns; column += ROW_THREADS * CHUNK)
    at<uint2>(args.codes + first + column) = e4m3_chunk(Chunk::load(args.x + first + column).times(inverse));
  if (threadIdx.x > 0) return;
  args.units[blockIdx.x] = unit * args.shrinkage;
  if (blockIdx.x == 0) args.factors[0] = 1 / args.shrinkage, args.factors[4] = 1;
}

struct WeightArguments {
  const u8* strips;
  u8* codes;
  float* units;
  int columns;
};

KERNEL(narrow_weights, WARPS* WARP, 1, WeightArguments) {
  __shared__ float of_warp[WARPS][STRIP_ROWS];
  begin_kernel();
  const int lane = lane_index(), row = lane / ROW_LANES, row_strips = ceil_div(args.columns, STRIP_COLUMNS);
  const u8* strips = args.strips + u64(blockIdx.x) * row_strips * FP8::STRIP_BYTES;
  FP8 share;

  float unit = 0;
  for (int strip = warp_index(); strip < row_strips; strip += WARPS) {
    share.scales.load(strips + strip * FP8::STRIP_BYTES + share.codes.BYTES, lane);
    for (u32 bits : share.scales.words) unit = fmaxf(unit, fabsf(__uint_as_float(bits)));
  }
  if (own_chunk() == 0) of_warp[warp_index()][row] = unit;
  __syncthreads();
  for (const auto& of_row : of_warp) unit = fmaxf(unit, of_row[row]);
  if (warp_index() == 0 && own_chunk() == 0) args.units[blockIdx.x * STRIP_ROWS + row] = unit;

  u8* codes = args.codes + u64(blockIdx.x * STRIP_ROWS + row) * args.columns;
  for (int strip = warp_index(); strip < row_strips; strip += WARPS) {
    load_strip(share, strips + strip * FP8::STRIP_BYTES, lane);
    for (u32& bits : share.scales.words) bits = __float_as_uint(unit > 0 ? __uint_as_float(bits) / unit : 0);
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group++) {
      const int column = strip * STRIP_COLUMNS + group * GROUP_COLUMNS + own_chunk() * CHUNK;
      if (column < args.columns) at<uint2>(codes + column) = e4m3_chunk(Chunk::of(share.decode(group)));
    }
  }
}

struct RescaleArguments {
  Target target;
  const half* sums;
  const float *token_units, *row_units;
  int rows;
};

KERNEL(rescale, ROW_THREADS, 1, RescaleArguments) {
  begin_kernel();
  const int token = blockIdx.x;
  const Target& target = args.target;
  const float unit = args.token_units[token];
  for (int row = threadIdx.x * CHUNK; row < args.rows; row += ROW_THREADS * CHUNK) {
    Chunk values = Chunk::load(args.sums + u64(token) * args.rows + row);
    values = values.times(Chunk::load(args.row_units + row)).times(unit);
    if (target.kind == Target::ADD) {
      const Chunk before = Chunk::load(target.floats(token) + row);
      for (int i = 0; i < CHUNK; i++) values[i] += before[i];
    }
    if (target.kind == Target::ADD || target.kind == Target::STORE_FLOATS) {
      values.store(target.floats(token) + row);
      continue;
    }
    if (target.kind == Target::GATE) {
      const Chunk gates = Chunk::load(target.halves(token) + row);
      for (int i = 0; i < CHUNK; i++) values[i] = glu(gates[i], values[i]);
    }
    at<uint4>(target.halves(token) + row) = values.pairs<SATURATES>();
  }
}
