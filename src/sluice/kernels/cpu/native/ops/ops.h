// The calls that a recording holds. In sluice.kernels, backend.py says what each computes, step.py and
// operands.py define the tables, and the Python side has checked every shape.
#pragma once

#include <vector>

#include "machine.h"

namespace sluice {

constexpr int32_t kPadding = -1;

struct StepRow {
  int32_t token, position, cell, span;
  uint32_t hidden_low, hidden_high;
};

struct StepSpan {
  int32_t first_row, count, past, first_page, source, target;
};

struct StepOutput {
  int32_t row, slot;
};

struct Step {
  const StepRow* rows;
  int row_count;
  const StepSpan* spans;
  int span_count;
  const StepOutput* outputs;
  int output_count;
  const int32_t* pages;
};

struct Matrix {
  const FormatKernels* format;
  const uint8_t* data;
  size_t row_bytes;
  int rows, columns;
};

// Copies rows from their file's layout into the one that the other ops read.
struct Interleave {
  Matrix matrix;
  uint8_t* out;

  void operator()(Machine& machine) const;
};

struct Embed {
  Matrix table;
  Step step;
  const int32_t* last;
  float* out;
  float scale;

  void operator()(Machine& machine) const;
};

struct Gather {
  const float* x;
  int columns;
  Step step;
  float* out;

  void operator()(Machine& machine) const;
};

struct Product {
  const float* x;
  int tokens;
  Norm norm;
  std::vector<Matrix> matrices;  // side by side in `out`, or if `gated` a gate and an up
  const float* bias;
  bool accumulate, gated;
  float* out;

  static Scratch scratch(int tokens, int columns);
  void operator()(Machine& machine) const;
};

struct Attention {
  float* qkv;
  int heads, kv_heads, head_size;
  float scale;
  const float* rotary;
  int pairs;
  Norm query_norm, key_norm;
  int window;
  uint16_t* cache;
  Step step;
  float* out;

  static Scratch scratch(int threads);
  void operator()(Machine& machine) const;
};

struct SamplerSettings {
  float temperature, top_k, top_p, min_p;
  Penalties penalties;
  float adjusted;
};

struct Sample {
  float* logits;
  int vocabulary;
  Step step;
  const SamplerSettings* settings;
  const uint64_t* seeds;
  const float* bias;
  int32_t* counts;
  int32_t* last;
  const uint32_t* masks;
  int32_t* out;

  static Scratch scratch(int vocabulary);
  void operator()(Machine& machine) const;
};

struct Flags;

struct Signal {
  Flags* flags;

  void operator()(Machine& machine) const;
};

struct Wait {
  Flags* flags;
  double timeout_seconds;

  void operator()(Machine& machine) const;
};

}  // namespace sluice
