// RMSNorm of the residual stream into the float16 inputs of a matmul.
#pragma once
#include "common.cuh"

struct HalfNorm {
  const float* x;
  const float* weight;
  half* out;
  int columns;
  float epsilon;
};

// The whole block norms one row. It calls `begin_kernel` once the weights are on their way. A thread's first
// HELD chunks stay in registers, and any others are read twice.
template <int THREADS, int HELD>
DEVICE void norm_row(const HalfNorm& norm, int row) {
  constexpr int STEP = THREADS * CHUNK;
  const float* x = norm.x + u64(row) * norm.columns;
  half* out = norm.out + u64(row) * norm.columns;
  const int first = threadIdx.x * CHUNK;
  const auto load = [&](Chunk(&chunks)[HELD], const float* from) {
#pragma unroll
    for (int i = 0; i < HELD; i++)
      chunks[i] = first + i * STEP < norm.columns ? Chunk::load(from + first + i * STEP) : Chunk{};
  };
  Chunk weights[HELD], values[HELD];
  load(weights, norm.weight);
  begin_kernel();
  load(values, x);
  float squares = 0;
#pragma unroll
  for (const Chunk& chunk : values) squares += chunk.sum_of_squares();
  for (int column = first + HELD * STEP; column < norm.columns; column += STEP)
    squares += Chunk::load(x + column).sum_of_squares();
  const float scale = rsqrtf(reduce_block<THREADS>(squares, Sum()) / norm.columns + norm.epsilon);
#pragma unroll
  for (int i = 0; i < HELD; i++)
    if (first + i * STEP < norm.columns)
      values[i].times(weights[i].times(scale)).store(out + first + i * STEP);
  for (int column = first + HELD * STEP; column < norm.columns; column += STEP)
    Chunk::load(x + column).times(Chunk::load(norm.weight + column).times(scale)).store(out + column);
}
