// The tables of a step, as `StepBuffers` in kernels/step.py describes them.
#pragma once
#include "common.cuh"

constexpr int PAGE_TOKENS = 64;
constexpr int MAX_TREE_TOKENS = 64;
constexpr int PADDING = -1;

struct StepRow {
  int token, position, cell, span;
  u64 hidden;  // the span's tokens that are not this one's ancestors
};

struct alignas(8) StepSpan {
  int first_row, count, past, first_page;
  int source, target;  // slots of recurrent state
};

struct StepOutput {
  int row, slot;
};
