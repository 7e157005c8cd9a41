// Readies a step for latent attention. A block takes one token: it stores the normed latent vector and the
// rotated key, and rotates each query head's rotary part into its place beside the absorbed plain part.
#include "step.cuh"

constexpr int THREADS = 256;

struct Arguments {
  const half* queries;   // [rows, heads, plain_size + rotary_size]
  const float* latents;  // [rows, rank + rotary_size]
  const float* norm;
  const float* rotary;
  const StepRow* rows;
  half* cache;
  half* absorbed;  // [rows, heads, rank + rotary_size]
  int heads, rank, plain_size, rotary_size;
  float epsilon;
};

KERNEL(prepare_latents, THREADS, 1, Arguments) {
  begin_kernel();
  const StepRow row = args.rows[blockIdx.x];
  if (row.cell == PADDING) return;
  const int size = args.rank + args.rotary_size, pairs = args.rotary_size / 2;
  const float* latent = args.latents + u64(blockIdx.x) * size;
  half* cached = args.cache + u64(row.cell) * size;

  const int column = threadIdx.x * CHUNK;
  const Chunk values = column < args.rank ? Chunk::load(latent + column) : Chunk{};
  const float scale =
      rsqrtf(reduce_block<THREADS>(values.sum_of_squares(), Sum()) / args.rank + args.epsilon);
  if (column < args.rank) values.times(scale).times(Chunk::load(args.norm + column)).store(cached + column);

  const float* angles = args.rotary + u64(row.position) * args.rotary_size;
  for (int item = threadIdx.x; item < (args.heads + 1) * pairs; item += THREADS) {
    const int pair = item % pairs;
    const bool is_key = item / pairs == args.heads;
    const u64 head = u64(blockIdx.x) * args.heads + item / pairs;
    const half* query = args.queries + head * (args.plain_size + args.rotary_size) + args.plain_size;
    const float2 v =
        is_key ? at<float2>(latent + args.rank + 2 * pair) : from_pair(at<u32>(query + 2 * pair));
    const float cosine = angles[pair], sine = angles[pairs + pair];
    at<u32>((is_key ? cached : args.absorbed + head * size) + args.rank + 2 * pair) =
        to_saturated_pair(v.x * cosine - v.y * sine, v.y * cosine + v.x * sine);
  }
}
