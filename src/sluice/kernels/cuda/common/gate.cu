// Applies a gated linear unit to gates and up projections that earlier kernels have stored.
//
// A thread takes one chunk. `apply_gate` reads float16 and `apply_float_gate` float32.
#include "glu.cuh"

constexpr int THREADS = 256;

struct Arguments {
  const void *gates, *ups;
  half* out;  // it may be `gates`
  int rows, columns, up_stride;
  float gate_scale;
};

template <class Element, class Combine>
DEVICE void gate_chunk(const Arguments& args, Combine combine) {
  const u32 chunk = blockIdx.x * THREADS + threadIdx.x, row_chunks = args.columns / CHUNK;
  const u64 row = chunk / row_chunks, column = chunk % row_chunks * CHUNK;
  begin_kernel();
  if (row >= args.rows) return;
  Chunk values = Chunk::load(static_cast<const Element*>(args.gates) + row * args.columns + column);
  const Chunk ups = Chunk::load(static_cast<const Element*>(args.ups) + row * args.up_stride + column);
#pragma unroll
  for (int i = 0; i < CHUNK; i++) values[i] = combine(values[i], ups[i]);
  at<uint4>(args.out + row * args.columns + column) = values.pairs<SATURATES>();
}

KERNEL(apply_gate, THREADS, 1, Arguments) {
  gate_chunk<half>(args, [](float gate, float up) { return glu(glu_operand(gate), glu_operand(up)); });
}

KERNEL(apply_float_gate, THREADS, 1, Arguments) {
  gate_chunk<float>(args, [&](float gate, float up) { return glu(gate * args.gate_scale, up); });
}
