// Code that the FP8 and FP4 GEMMs (fp8.cu and fp4.cu) share.
#pragma once
#include "formats.cuh"
#include "glu.cuh"

constexpr float E4M3_MAX = 448.0f;
constexpr int ROW_THREADS = 256;  // threads of a block that takes one token

// The destination of a matrix's results. With GATE they are a GLU's up projection, and `out` has its gates.
struct Target {
  enum Kind { STORE, STORE_FLOATS, ADD, GATE };
  void* out;  // float32 for STORE_FLOATS and ADD, and otherwise float16
  int stride, kind;

  DEVICE float* floats(int token) const { return static_cast<float*>(out) + u64(token) * stride; }
  DEVICE half* halves(int token) const { return static_cast<half*>(out) + u64(token) * stride; }
};

DEVICE float largest_of(const Chunk& chunk) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < CHUNK; i++) largest = fmaxf(largest, fabsf(chunk[i]));
  return largest;
}

// Returns the scale that maps a token's largest input to `limit`. The whole block must call it.
DEVICE float token_unit(const half* x, int columns, float limit) {
  float largest = 0;
  for (int column = threadIdx.x * CHUNK; column < columns; column += ROW_THREADS * CHUNK)
    largest = fmaxf(largest, largest_of(Chunk::load(x + column)));
  largest = reduce_block<ROW_THREADS>(largest, Largest());
  return largest > 0 ? largest / limit : 1.0f;
}
