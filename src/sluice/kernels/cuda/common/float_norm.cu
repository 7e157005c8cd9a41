// RMSNorm from float32 to float32, which is `Backend.rms_norm`. Each value is read once, into a register.
//
//   ROW_THREADS   the threads that share a row: a warp or the whole block
//   VECTORS       the vectors of four columns that a thread holds
//   PARALLEL      the input is the sum of two others, each with a norm of its own
#include "common.cuh"

constexpr int THREADS = 512;
constexpr int VECTOR = 4;

struct Norm {
  const float* weight;
  float epsilon;
};

struct Arguments {
  Norm norm, first_norm, second_norm;
  const float *first, *second;
  const float* scale;
  float* out;
  int rows, columns, accumulate;
};

// A thread's part of a row. Beyond the row it is zero.
struct Part {
  alignas(16) float values[VECTORS * VECTOR];

  static DEVICE int column(int vector) { return (vector * ROW_THREADS + threadIdx.x % ROW_THREADS) * VECTOR; }

  static DEVICE Part load(const float* row, int columns) {
    Part part;
#pragma unroll
    for (int i = 0; i < VECTORS; i++)
      at<float4>(part.values + i * VECTOR) = column(i) < columns ? at<float4>(row + column(i)) : float4{};
    return part;
  }

  DEVICE void store(float* row, int columns) const {
#pragma unroll
    for (int i = 0; i < VECTORS; i++)
      if (column(i) < columns) at<float4>(row + column(i)) = at<float4>(values + i * VECTOR);
  }

  // Adds the norm of `x`. All the threads of a row must call it.
  DEVICE void add_norm(const Part& x, const Part& weights, float epsilon, int columns) {
    float squares = 0;
#pragma unroll
    for (float value : x.values) squares += value * value;
    if constexpr (ROW_THREADS == WARP) squares = reduce_lanes<WARP>(squares, Sum());
    else squares = reduce_block<THREADS>(squares, Sum());
    const float scale = rsqrtf(squares / columns + epsilon);
#pragma unroll
    for (int i = 0; i < VECTORS * VECTOR; i++) values[i] += x.values[i] * scale * weights.values[i];
  }
};

KERNEL(float_norm, THREADS, 1, Arguments) {
  const int row = blockIdx.x * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS, columns = args.columns;
  const u64 start = u64(row) * columns;
  const Part weights = Part::load(args.norm.weight, columns);
  const Part first_weights = Part::load(args.first_norm.weight, PARALLEL ? columns : 0);
  const Part second_weights = Part::load(args.second_norm.weight, PARALLEL ? columns : 0);
  begin_kernel();
  if (row >= args.rows) return;

  Part x = Part::load(args.first + start, columns);
  Part out = Part::load(args.out + start, args.accumulate ? columns : 0);
  const float scale = args.scale ? *args.scale : 1.0f;
  if constexpr (PARALLEL) {
    const Part first = x, second = Part::load(args.second + start, columns);
    x = {};
    x.add_norm(first, first_weights, args.first_norm.epsilon, columns);
    x.add_norm(second, second_weights, args.second_norm.epsilon, columns);
  }
  out.add_norm(x, weights, args.norm.epsilon, columns);
#pragma unroll
  for (float& value : out.values) value *= scale;
  out.store(args.out + start, columns);
}
