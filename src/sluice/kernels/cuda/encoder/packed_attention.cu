// Two-way flash attention within each span of a packed step, straight from the QKV matmul's output.
//
// A block takes one head of QUERY_ROWS neighbouring rows, whichever spans those belong to, so short spans
// waste no rows. It passes all the keys that they see through shared memory, KEY_TILE at a time and STAGES
// deep. A warp skips the tiles of which its own rows see nothing.
//
// Where heads are neither normed nor rotated, the kernel can add the matmul's bias. That of the keys changes
// all of a row's scores alike, and that of the values passes through the weighted mean.
#define ROW_WARPS 4
#define KEY_WARPS 1
#define VALUE_WARPS 1
#define WARP_TILES 1
#define BLOCK_HEADS 1
#define VALUE_SIZE HEAD_SIZE
#define KV_BITS 16
#define CAUSAL 0
#define FUSED 0
#define MLA 0
#define SEGMENTED 0
#define SHARES_KV 0
#define STAGED 0

#include "fragments.cuh"
#include "half_tile.cuh"
#include "softmax.cuh"

struct PackedArguments {
  Heads heads;
  const StepSpan* spans;
  const float* bias;
  half* out;
  int rows, window;
  float scale;
};

struct Shared {
  HalfTile stages[STAGES];
  Queries queries;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "packed.py must agree on the size of shared memory");

// A block takes one token, and norms and rotates its queries and keys in place.
KERNEL(rotate_heads, THREADS, 1, Heads) {
  begin_kernel();
  each_head_chunk(args.heads + args.kv_heads, warp_index(), WARPS, [&](int item, int first, bool exists) {
    const int kind = item < args.heads ? QUERY : KEY, head = kind == QUERY ? item : item - args.heads;
    args.read(exists, blockIdx.x, kind, head, first, [&](const Chunk& values, int column) {
      __syncwarp();  // a chunk is read by two lanes
      if (exists) values.store(args.produced(blockIdx.x, kind, head) + column);
    });
  });
}

// The rows whose keys a row sees. A padding row sees none.
struct Seen {
  int first, end;

  static DEVICE Seen by(const PackedArguments& args, int row) {
    const int number = row < args.rows ? args.heads.rows[row].span : PADDING;
    if (number == PADDING) return {0, 0};
    const StepSpan& span = args.spans[number];
    const int reach = args.window ? min(args.window, span.count) : span.count;
    return {max(span.first_row, row - reach), min(span.first_row + span.count, row + reach + 1)};
  }
};

DEVICE void fetch(const Heads& heads, int kv_head, int first_key, int end_key, HalfTile& tile) {
  if (first_key < end_key)
    deal<KEY_TILE * HEAD_CHUNKS, THREADS>(threadIdx.x, [&](u32 chunk) {
      const int key = chunk / HEAD_CHUNKS, column = chunk % HEAD_CHUNKS * CHUNK;
#pragma unroll
      for (int kind = KEY; kind <= VALUE; kind++) {
        half* target = &tile.kv_entries[kind][key][column];
        const half* source = heads.produced(first_key + key, kind, kv_head) + column;
        if (first_key + key < end_key) copy_async(target, source);
        else at<uint4>(target) = {};
      }
    });
  commit_copies();
}

KERNEL(attend_packed, THREADS, 1, PackedArguments) {
  using Rows = Softmax<HalfTile>;
  Shared& shared = at<Shared>(dynamic_shared());
  const Heads& heads = args.heads;
  const int head = blockIdx.x, kv_head = head / (heads.heads / heads.kv_heads);
  const int first_row = blockIdx.y * QUERY_ROWS, pair = lane_index() % 4 * 2;
  begin_kernel();
  const Seen seen[] = {Seen::by(args, first_row + Rows::query(0, 0)),
                       Seen::by(args, first_row + Rows::query(0, 1))};
  const int first_key = Seen::by(args, first_row).first;
  const int warp_first = __shfl_sync(ALL_LANES, seen[0].first, 0);
  const int warp_end = warp_largest(max(seen[0].end, seen[1].end));
  const int end_key = reduce_block<THREADS>(u32(warp_end), Largest());
  for (int stage = 0; stage < STAGES; stage++)
    fetch(heads, kv_head, first_key + stage * KEY_TILE, end_key, shared.stages[stage]);
  deal<QUERY_ROWS * HEAD_CHUNKS, THREADS>(threadIdx.x, [&](u32 chunk) {
    const int query = chunk / HEAD_CHUNKS, column = chunk % HEAD_CHUNKS * CHUNK;
    Chunk values = Chunk::load(heads.produced(min(first_row + query, args.rows - 1), QUERY, head) + column);
    const Chunk bias = args.bias ? Chunk::load(args.bias + head * HEAD_SIZE + column) : Chunk{};
#pragma unroll
    for (int i = 0; i < CHUNK; i++) values[i] += bias[i];
    values.store(&shared.queries[query][column]);
  });

  Rows softmax;
  for (int key = first_key, stage = 0; key < end_key; key += KEY_TILE, stage = (stage + 1) % STAGES) {
    await_copies<STAGES - 1>();
    __syncthreads();
    if (key < warp_end && key + KEY_TILE > warp_first) {
      Rows::Scores scores = {};
      softmax.score(shared.queries, shared.stages[stage], scores);
#pragma unroll
      for (int i = 0; i < KEY_TILE / 2; i++) {
        const Seen& own = seen[i % 4 / 2];
        if (u32(key + pair + i / 4 * 8 + i % 2 - own.first) >= u32(own.end - own.first))
          scores[0][i / 4][i % 4] = -infinity();
      }
      softmax.weigh(scores, args.scale * LOG2_E);
      softmax.add_values(shared.stages[stage], scores);
    }
    __syncthreads();
    fetch(heads, kv_head, key + STAGES * KEY_TILE, end_key, shared.stages[stage]);
  }

  float scales[2];
#pragma unroll
  for (int which = 0; which < 2; which++) {
    const float sum = reduce_lanes<4>(softmax.sums[0][which], Sum());
    scales[which] = seen[which].end ? __fdividef(1.0f, sum) : 0;
  }
  auto& means = softmax.values[0];
  const int value_bias = (heads.heads + heads.kv_heads + kv_head) * HEAD_SIZE + pair;
#pragma unroll
  for (int n = 0; n < HEAD_SIZE / 8; n++) {
    const float2 bias = args.bias ? at<float2>(args.bias + value_bias + n * 8) : float2{};
#pragma unroll
    for (int i = 0; i < 4; i++) means[n][i] = means[n][i] * scales[i / 2] + (i % 2 ? bias.y : bias.x);
  }
  const int row = first_row + first_warp_query() + chunk_row();
  half* out = args.out + (u64(row) * heads.heads + head) * HEAD_SIZE + chunk_column();
#pragma unroll
  for (int n = 0; n < HEAD_SIZE / 8; n += 2) {
    const uint4 chunk = exchange_chunks(to_operand(means[n], means[n + 1]));
    if (row < args.rows) at<uint4>(out + n * 8) = chunk;
  }
}
