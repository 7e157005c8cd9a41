// The ops of encoders. sluice/kernels/encoding.py says what each computes.
#pragma once

#include "ops/ops.h"

namespace sluice {

struct AddRows {
  const float* table;
  int table_rows, columns;
  const int32_t* indices;
  int rows;
  float* out;

  void operator()(Machine& machine) const;
};

struct LayerNorm {
  float* x;
  int rows, columns;
  Norm norm;
  const float* bias;

  void operator()(Machine& machine) const;
};

struct PackedAttention {
  float* qkv;
  int heads, kv_heads, head_size;
  float scale;
  const float* rotary;
  int positions;
  Rotation rotation;
  Norm query_norm, key_norm;
  int window;
  Step step;
  float* out;

  static Scratch scratch();
  void operator()(Machine& machine) const;
};

struct PoolSpans {
  const float* x;
  int columns;
  Step step;
  int count;
  int pooling;  // Mirrors `Pooling` in kernels/encoding.py.
  float* out;

  void operator()(Machine& machine) const;
};

}  // namespace sluice
