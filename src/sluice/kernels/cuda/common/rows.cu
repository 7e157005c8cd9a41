// Kernels that process each token's row independently. In most, a block takes one row and its threads stride
// along it. The tuner runs `evict_l2` before the kernels that it times.
#include "half_norm.cuh"
#include "step.cuh"

constexpr int THREADS = 512;

KERNEL(rms_norm, THREADS, 1, HalfNorm) { norm_row<THREADS, 1>(args, blockIdx.x); }

KERNEL(wide_rms_norm, THREADS, 1, HalfNorm) { norm_row<THREADS, 2>(args, blockIdx.x); }

struct ClearArguments {
  float4* out;
  int vectors;
};

KERNEL(clear, THREADS, 1, ClearArguments) {
  begin_kernel();
  if (const int index = blockIdx.x * THREADS + threadIdx.x; index < args.vectors) args.out[index] = {};
}

struct CapArguments {
  float* logits;
  int columns;
  float cap;
};

// A block takes CAP_VALUES * THREADS columns of one row.
KERNEL(soft_cap, THREADS, 1, CapArguments) {
  constexpr int CAP_VALUES = 4;
  float* logits = args.logits + u64(blockIdx.y) * args.columns;
  const int first = blockIdx.x * CAP_VALUES * THREADS + threadIdx.x;
  const float inverse = 1 / args.cap;
  begin_kernel();
  float values[CAP_VALUES] = {};
#pragma unroll
  for (int i = 0; i < CAP_VALUES; i++)
    if (first + i * THREADS < args.columns) values[i] = logits[first + i * THREADS];
#pragma unroll
  for (int i = 0; i < CAP_VALUES; i++)
    if (first + i * THREADS < args.columns)
      logits[first + i * THREADS] = args.cap * tanhf(values[i] * inverse);
}

struct BiasArguments {
  const float* bias;
  void* out;
  int columns, stride, out_is_half;
};

KERNEL(add_bias, THREADS, 1, BiasArguments) {
  begin_kernel();
  for (int column = threadIdx.x; column < args.columns; column += THREADS) {
    const u64 index = u64(blockIdx.x) * args.stride + column;
    if (args.out_is_half) {
      half& value = static_cast<half*>(args.out)[index];
      value = to_half(to_float(value) + args.bias[column]);
    } else {
      static_cast<float*>(args.out)[index] += args.bias[column];
    }
  }
}

struct GatherArguments {
  const float* x;
  const StepOutput* outputs;
  float* out;
  int columns;
};

KERNEL(gather, THREADS, 1, GatherArguments) {
  const float* x = args.x + u64(args.outputs[blockIdx.x].row) * args.columns;
  begin_kernel();
  for (int column = threadIdx.x * CHUNK; column < args.columns; column += THREADS * CHUNK)
    Chunk::load(x + column).store(args.out + u64(blockIdx.x) * args.columns + column);
}

struct WindowArguments {
  const StepRow* rows;
  const StepSpan* spans;
  const int* pages;
  StepRow* out_rows;
  StepSpan* out_spans;
  int row_count, span_count, window;

  DEVICE StepSpan moved(int index) const {
    StepSpan span = spans[index];
    if (span.count) span.first_page += window * pages[span.first_page - 1];
    return span;
  }
};

// A thread takes one row and one span.
KERNEL(window_step, THREADS, 1, WindowArguments) {
  begin_kernel();
  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index < args.span_count) args.out_spans[index] = args.moved(index);
  if (index >= args.row_count) return;
  StepRow row = args.rows[index];
  if (row.span != PADDING) {
    const StepSpan span = args.moved(row.span);
    const int place = span.past + index - span.first_row;
    row.kv_entry = args.pages[span.first_page + place / PAGE_TOKENS] * PAGE_TOKENS + place % PAGE_TOKENS;
  }
  args.out_rows[index] = row;
}

struct EvictArguments {
  const uint4* memory;
  u32* sink;  // always null; it keeps the compiler from removing the reads
  int vectors;
};

KERNEL(evict_l2, THREADS, 1, EvictArguments) {
  begin_kernel();
  u32 mixed = 0;
#pragma unroll 8
  for (int i = blockIdx.x * THREADS + threadIdx.x; i < args.vectors; i += gridDim.x * THREADS) {
    const uint4 vector = args.memory[i];
    mixed ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }
  if (mixed == ~0u && args.sink) *args.sink = mixed;
}
