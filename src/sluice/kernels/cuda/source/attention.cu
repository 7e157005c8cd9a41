// Flash attention over the paged KV cache, for decoding, trees and prompts
// alike.
//
// The grid is (heads / BLOCK_HEADS, query tiles, splits). A query tile is as
// many tokens of one span as fit QUERY_ROWS rows, at one row for each of
// BLOCK_HEADS heads that share a KV head. Keys and values pass through shared
// memory KEY_TILE at a time, STAGES deep. The warps form a ROW_WARPS x
// KEY_WARPS grid over rows and keys, with WARP_TILES tiles of 16 rows each:
// decoding divides the keys, a prompt the rows.
//
// A long context is split over blocks. Each leaves a partial result, and the
// last to finish merges them.
//
// With FUSED, a block takes the step's own keys from the QKV product, and
// stores those of its own tokens. It can then fetch older keys while that
// product still runs. Without it, `prepare_heads` comes first.
//
// A wide value is divided between VALUE_WARPS warps, which each compute the
// same scores.
//
// Without CAUSAL, a token also sees those after it in its span.
//
// With GATED, outputs are multiplied by the sigmoid of their gates. With
// LATENT, latents.cu takes the place of `prepare_heads`, and a value is the
// first VALUE_SIZE of its key.
#include "heads.cuh"

constexpr int WARPS = ROW_WARPS * KEY_WARPS * VALUE_WARPS;
constexpr int THREADS = WARPS * WARP;
constexpr int WARP_ROWS = WARP_TILES * MMA_SIZE;
constexpr int QUERY_ROWS = ROW_WARPS * WARP_ROWS;
constexpr int TILE_TOKENS = QUERY_ROWS / BLOCK_HEADS;
constexpr int WARP_KEYS = KEY_TILE / KEY_WARPS;
constexpr int WARP_VALUES = VALUE_SIZE / VALUE_WARPS;
constexpr int PADDED_HEAD =
    HEAD_SIZE + CHUNK; // the padding spreads rows over the banks
constexpr int PARTIAL_SIZE =
    VALUE_SIZE + 4; // floats: weighted values, the peak score, the weights' sum
constexpr float NO_PEAK =
    -1e30f; // finite, so that a row with no visible key gives no NaN

struct Arguments {
  Heads heads;
  const StepSpan *spans;
  const int *pages;
  const half *staging;
  half *out;
  float *partials; // [rows, heads, splits, PARTIAL_SIZE]
  int *finished;   // [rows, gridDim.x], zero between launches
  int span_count, head_stride, window, min_split_tiles;
  float scale;
};

union Shared {
  struct {
    half queries[QUERY_ROWS][PADDED_HEAD];
    half cached[STAGES][CACHED_KINDS][KEY_TILE][PADDED_HEAD];
  };
  float partials[KEY_WARPS][QUERY_ROWS][PARTIAL_SIZE];
};
static_assert(sizeof(Shared) == SHARED_BYTES,
              "attention.py must agree on the size of shared memory");

// What one block does.
struct Work {
  StepSpan span;
  int first_token, tokens; // within the span
  int first_head, kv_head;
  int end_key;
  int first_tile, end_tile, splits;

  DEVICE int row(int query) const {
    return span.first_row + first_token + query / BLOCK_HEADS;
  }
  DEVICE int head(int query) const { return first_head + query % BLOCK_HEADS; }

  // No query lies before this, and only a window hides a key below it. A short
  // span may be a tree.
  DEVICE int lowest_position() const {
    return span.past + (span.count <= MAX_TREE_TOKENS ? 0 : first_token);
  }
};

// False if this block has nothing to do. A span's last tokens, which have the
// most keys, go first.
DEVICE bool find_work(const Arguments &args, Work &work) {
  if (!find_tile<TILE_TOKENS>(args.spans, args.span_count, blockIdx.y,
                              work.span, work.first_token))
    return false;
  work.tokens = min(TILE_TOKENS, work.span.count - work.first_token);
  work.first_head = blockIdx.x * BLOCK_HEADS;
  work.kv_head = work.first_head / (args.heads.heads / args.heads.kv_heads);
  work.end_key = work.span.past +
                 (CAUSAL ? work.first_token + work.tokens : work.span.count);

  const int first_tile =
      args.window ? max(0, work.lowest_position() - args.window + 1) / KEY_TILE
                  : 0;
  const int tiles = ceil_div(work.end_key, KEY_TILE) - first_tile;
  const int split_tiles = max(args.min_split_tiles, ceil_div(tiles, gridDim.z));
  work.splits = ceil_div(tiles, split_tiles);
  work.first_tile = first_tile + blockIdx.z * split_tiles;
  work.end_tile = min(work.first_tile + split_tiles, first_tile + tiles);
  return int(blockIdx.z) < work.splits;
}

DEVICE int stage_of(const Work &work, int tile) {
  return (tile - work.first_tile) % STAGES;
}

// Starts to copy the part of a tile that is in the cache, and zeroes the cells
// past the last key.
DEVICE void fetch_cached(const Arguments &args, const Work &work,
                         Shared &shared, int tile) {
  if (tile < work.end_tile) {
    const int first_key = tile * KEY_TILE,
              stored = (FUSED ? work.span.past : work.end_key) - first_key;
    const int index = first_key / PAGE_TOKENS;
    const int page = args.pages[work.span.first_page +
                                work.kv_head * args.head_stride + index];
    const bool staged = STAGED && page < 0;
    if (staged)
      await_earlier_kernels();
    const int cell =
        (staged ? index : page) * PAGE_TOKENS + first_key % PAGE_TOKENS;
#pragma unroll
    for (int kind = KEY; kind < CACHED_KINDS; kind++) {
      const half *source = args.heads.cached(cell, kind, work.kv_head);
      if (staged)
        source = args.staging + (source - args.heads.cache);
#pragma unroll
      for (int turn = 0; turn < ceil_div(KEY_TILE * HEAD_CHUNKS, THREADS);
           turn++) {
        const u32 chunk = turn * THREADS + threadIdx.x;
        const int key = chunk / HEAD_CHUNKS;
        if (KEY_TILE * HEAD_CHUNKS % THREADS && key >= KEY_TILE)
          break;
        half *target = &shared.cached[stage_of(work, tile)][kind][key]
                                     [chunk % HEAD_CHUNKS * CHUNK];
        if (key < stored)
          copy_async(target, source + chunk * CHUNK);
        else if (first_key + key >= work.end_key)
          at<uint4>(target) = {};
      }
    }
  }
  commit_copies();
}

// Adds the part of a tile that this step produces. The last warps go first: the
// first have the queries.
DEVICE void fetch_fresh(const Arguments &args, const Work &work, Shared &shared,
                        int tile) {
  if (!FUSED || tile >= work.end_tile)
    return;
  const int first_key = max(tile * KEY_TILE, work.span.past),
            end_key = min((tile + 1) * KEY_TILE, work.end_key);
  const bool stores =
      work.first_head % (args.heads.heads / args.heads.kv_heads) == 0;
  each_head_chunk(2 * (end_key - first_key), WARPS - 1 - warp_index(), WARPS,
                  [&](int item, int column, bool exists) {
                    const int key = first_key + item / 2, kind = item % 2,
                              token = key - work.span.past,
                              row = work.span.first_row + token;
                    const uint4 chunk = args.heads.read(exists, row, kind,
                                                        work.kv_head, column);
                    if (!exists)
                      return;
                    at<uint4>(&shared.cached[stage_of(work, tile)][kind]
                                            [key % KEY_TILE][column]) = chunk;
                    if (stores && token >= work.first_token &&
                        (CAUSAL || token < work.first_token + work.tokens))
                      at<uint4>(args.heads.cached(args.heads.rows[row].cell,
                                                  kind, work.kv_head) +
                                column) = chunk;
                  });
}

// A warp's running softmax. A lane has two rows of each tile, 8 apart, which it
// shares with three others.
struct Softmax {
  float values[WARP_TILES][WARP_VALUES / 8][4];
  float peaks[WARP_TILES][2]; // in units of log 2
  float sums[WARP_TILES][2];  // of this lane's keys only

  using Scores = float[WARP_TILES][WARP_KEYS / 8][4];

  static DEVICE int first_query() {
    return warp_index() / (KEY_WARPS * VALUE_WARPS) * WARP_ROWS;
  }
  static DEVICE int key_warp() { return warp_index() % KEY_WARPS; }
  static DEVICE int first_key() { return key_warp() * WARP_KEYS; }
  static DEVICE int first_value() {
    return warp_index() / KEY_WARPS % VALUE_WARPS * WARP_VALUES;
  }
  static DEVICE int query(int tile, int which) {
    return first_query() + tile * MMA_SIZE + which * 8 + lane_index() / 4;
  }

  DEVICE Softmax() : values{}, sums{} {
#pragma unroll
    for (int tile = 0; tile < WARP_TILES; tile++)
      peaks[tile][0] = peaks[tile][1] = NO_PEAK;
  }

  static DEVICE void score(const Shared &shared, int stage, Scores &scores) {
    const int lane = lane_index();
#pragma unroll
    for (int column = 0; column < HEAD_SIZE; column += MMA_SIZE) {
      uint4 q[WARP_TILES];
#pragma unroll
      for (int tile = 0; tile < WARP_TILES; tile++)
        q[tile] =
            load_fragments(&shared.queries[first_query() + tile * MMA_SIZE +
                                           lane % 16][column + lane / 16 * 8]);
#pragma unroll
      for (int n = 0; n < WARP_KEYS / 8; n += 2) {
        const uint4 k = load_fragments(
            &shared.cached[stage][KEY][first_key() + (n + lane / 16) * 8 +
                                       lane % 8][column + lane / 8 % 2 * 8]);
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; tile++) {
          mma(scores[tile][n], q[tile].x, q[tile].y, q[tile].z, q[tile].w, k.x,
              k.y);
          mma(scores[tile][n + 1], q[tile].x, q[tile].y, q[tile].z, q[tile].w,
              k.z, k.w);
        }
      }
    }
  }

  static DEVICE void mask(const Arguments &args, const Work &work, int key_tile,
                          Scores &scores) {
#pragma unroll
    for (int tile = 0; tile < WARP_TILES; tile++)
#pragma unroll
      for (int which = 0; which < 2; which++) {
        const int token =
            work.first_token +
            min(query(tile, which) / BLOCK_HEADS, work.tokens - 1);
        const StepRow &row = args.heads.rows[work.span.first_row + token];
        const u64 hidden = row.hidden;
        const int lowest_key = args.window ? row.position - args.window + 1 : 0;
#pragma unroll
        for (int i = 0; i < WARP_KEYS / 4; i++) {
          const int key = key_tile * KEY_TILE + first_key() + i / 2 * 8 +
                          lane_index() % 4 * 2 + i % 2;
          const int in_span = key - work.span.past;
          if (in_span > (CAUSAL ? token : work.span.count - 1) ||
              key < lowest_key ||
              (u32(in_span) < MAX_TREE_TOKENS && hidden >> in_span & 1))
            scores[tile][i / 2][which * 2 + i % 2] = -infinity();
        }
      }
  }

  // Turns scores into weights, and rescales what was summed under a lower peak.
  DEVICE void weigh(Scores &scores, float scale) {
#pragma unroll
    for (int tile = 0; tile < WARP_TILES; tile++)
#pragma unroll
      for (int which = 0; which < 2; which++) {
        float best = -infinity();
#pragma unroll
        for (int i = 0; i < WARP_KEYS / 4; i++)
          best = fmaxf(best, scores[tile][i / 2][which * 2 + i % 2]);
        const float peak =
            fmaxf(peaks[tile][which], reduce_lanes<4>(best, Largest()) * scale);
        const float decay = fast_exp2(peaks[tile][which] - peak);
        peaks[tile][which] = peak;
        sums[tile][which] *= decay;
#pragma unroll
        for (int i = 0; i < WARP_VALUES / 4; i++)
          values[tile][i / 2][which * 2 + i % 2] *= decay;
#pragma unroll
        for (int i = 0; i < WARP_KEYS / 4; i++) {
          float &entry = scores[tile][i / 2][which * 2 + i % 2];
          entry = fast_exp2(entry * scale - peak);
          sums[tile][which] += entry;
        }
      }
  }

  DEVICE void add_values(const Shared &shared, int stage,
                         const Scores &weights) {
    const int lane = lane_index();
#pragma unroll
    for (int n = 0; n < WARP_KEYS / 8; n += 2) {
      uint4 w[WARP_TILES];
#pragma unroll
      for (int tile = 0; tile < WARP_TILES; tile++) {
        const float *a = weights[tile][n], *b = weights[tile][n + 1];
        w[tile] = {to_pair(a[0], a[1]), to_pair(a[2], a[3]),
                   to_pair(b[0], b[1]), to_pair(b[2], b[3])};
      }
#pragma unroll
      for (int c = 0; c < WARP_VALUES / 8; c += 2) {
        const uint4 v = load_fragments_transposed(
            &shared.cached[stage][LATENT ? KEY : VALUE]
                          [first_key() + n * 8 + lane % 16]
                          [first_value() + (c + lane / 16) * 8]);
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; tile++) {
          mma(values[tile][c], w[tile].x, w[tile].y, w[tile].z, w[tile].w, v.x,
              v.y);
          mma(values[tile][c + 1], w[tile].x, w[tile].y, w[tile].z, w[tile].w,
              v.z, v.w);
        }
      }
    }
  }

  DEVICE void publish(Shared &shared) const {
#pragma unroll
    for (int tile = 0; tile < WARP_TILES; tile++)
#pragma unroll
      for (int which = 0; which < 2; which++) {
        float *partial = shared.partials[key_warp()][query(tile, which)];
#pragma unroll
        for (int c = 0; c < WARP_VALUES / 8; c++)
          at<float2>(partial + first_value() + c * 8 + lane_index() % 4 * 2) = {
              values[tile][c][which * 2], values[tile][c][which * 2 + 1]};
        const float sum = reduce_lanes<4>(sums[tile][which], Sum());
        if (lane_index() % 4 == 0 && first_value() == 0)
          at<float2>(partial + VALUE_SIZE) = {peaks[tile][which], sum};
      }
  }
};

// Four columns of a row, merged from partial results.
struct Merged {
  float4 values = {};
  float peak = NO_PEAK, sum = 0;

  DEVICE void add(float4 part, float2 peak_and_sum) {
    const float highest = fmaxf(peak, peak_and_sum.x);
    const float kept = fast_exp2(peak - highest),
                added = fast_exp2(peak_and_sum.x - highest);
    values = {
        values.x * kept + part.x * added, values.y * kept + part.y * added,
        values.z * kept + part.z * added, values.w * kept + part.w * added};
    sum = sum * kept + peak_and_sum.y * added, peak = highest;
  }

  DEVICE void store(const Arguments &args, int row, int head,
                    int column) const {
    const float scale = __fdividef(1.0f, sum);
    float4 scales = {scale, scale, scale, scale};
    if (GATED) {
      const uint2 gates = at<uint2>(args.heads.gates(row, head) + column);
      const float2 a = from_pair(gates.x), b = from_pair(gates.y);
      scales = {scale * sigmoid(a.x), scale * sigmoid(a.y),
                scale * sigmoid(b.x), scale * sigmoid(b.y)};
    }
    at<uint2>(args.out + (u64(row) * args.heads.heads + head) * VALUE_SIZE +
              column) = {to_pair(values.x * scales.x, values.y * scales.y),
                         to_pair(values.z * scales.z, values.w * scales.w)};
  }
};

// Calls `visit(query, column, head)` for every four columns of the block's
// rows; `head` counts through the step.
template <class Visit>
DEVICE void each_output(const Arguments &args, const Work &work, Visit visit) {
  for (int i = threadIdx.x; i < work.tokens * BLOCK_HEADS * (VALUE_SIZE / 4);
       i += THREADS) {
    const int query = i / (VALUE_SIZE / 4);
    visit(query, i % (VALUE_SIZE / 4) * 4,
          u64(work.row(query)) * args.heads.heads + work.head(query));
  }
}

DEVICE void write_outputs(const Arguments &args, const Work &work,
                          const Shared &shared) {
  each_output(args, work, [&](int query, int column, u64 head) {
    Merged merged;
#pragma unroll
    for (int warp = 0; warp < KEY_WARPS; warp++)
      merged.add(at<float4>(&shared.partials[warp][query][column]),
                 at<float2>(&shared.partials[warp][query][VALUE_SIZE]));
    if (work.splits == 1)
      return merged.store(args, work.row(query), work.head(query), column);
    float *partial =
        args.partials + (head * gridDim.z + blockIdx.z) * PARTIAL_SIZE;
    at<float4>(partial + column) = merged.values;
    if (column == 0)
      at<float2>(partial + VALUE_SIZE) = {merged.peak, merged.sum};
  });
  if (work.splits == 1)
    return;

  int *finished = args.finished + work.row(0) * gridDim.x + blockIdx.x;
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 &&
                        atomicAdd(finished, 1) == work.splits - 1))
    return;
  __threadfence();
  if (threadIdx.x == 0)
    *finished = 0;
  each_output(args, work, [&](int query, int column, u64 head) {
    constexpr int IN_FLIGHT = 16;
    const float *partials = args.partials + head * gridDim.z * PARTIAL_SIZE;
    Merged merged;
    for (int first = 0; first < work.splits; first += IN_FLIGHT) {
      float4 parts[IN_FLIGHT];
      float2 totals[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        const float *partial =
            partials + min(first + i, work.splits - 1) * PARTIAL_SIZE;
        parts[i] = __ldcg(&at<float4>(partial + column)),
        totals[i] = __ldcg(&at<float2>(partial + VALUE_SIZE));
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++)
        if (first + i < work.splits)
          merged.add(parts[i], totals[i]);
    }
    merged.store(args, work.row(query), work.head(query), column);
  });
}

KERNEL(attend, THREADS, 1, Arguments) {
  Shared &shared = at<Shared>(dynamic_shared());
  allow_next_kernel();
  Work work;
  if (!find_work(args, work))
    return leave_kernel();

  // Query rows beyond the last keep whatever shared memory held. Their results
  // go nowhere.
  const int queries = work.tokens * BLOCK_HEADS;
  if (!FUSED) {
    await_earlier_kernels();
    for (int chunk = threadIdx.x; chunk < queries * HEAD_CHUNKS;
         chunk += THREADS) {
      const int query = chunk / HEAD_CHUNKS,
                column = chunk % HEAD_CHUNKS * CHUNK;
      copy_async(&shared.queries[query][column],
                 args.heads.produced(work.row(query), QUERY, work.head(query)) +
                     column);
    }
  }
  for (int stage = 0; stage < STAGES; stage++)
    fetch_cached(args, work, shared, work.first_tile + stage);
  if (FUSED) {
    if (int(threadIdx.x) * CHUNK < 2 * args.heads.rotary_pairs)
      prefetch_line(args.heads.angles(work.row(0)) + threadIdx.x * CHUNK);
    await_earlier_kernels();
    each_head_chunk(
        queries, warp_index(), WARPS, [&](int query, int column, bool exists) {
          const uint4 chunk = args.heads.read(exists, work.row(query), QUERY,
                                              work.head(query), column);
          if (exists)
            at<uint4>(&shared.queries[query][column]) = chunk;
        });
    for (int stage = 0; stage < STAGES; stage++)
      fetch_fresh(args, work, shared, work.first_tile + stage);
  }

  Softmax softmax;
  for (int tile = work.first_tile; tile < work.end_tile; tile++) {
    await_copies<STAGES - 1>();
    __syncthreads();
    Softmax::Scores scores = {};
    softmax.score(shared, stage_of(work, tile), scores);
    if (args.window || (tile + 1) * KEY_TILE > work.lowest_position())
      softmax.mask(args, work, tile, scores);
    softmax.weigh(scores, args.scale * LOG2_E);
    softmax.add_values(shared, stage_of(work, tile), scores);
    __syncthreads();
    fetch_cached(args, work, shared, tile + STAGES);
    fetch_fresh(args, work, shared, tile + STAGES);
  }
  softmax.publish(shared);
  __syncthreads();
  write_outputs(args, work, shared);
}

// A block takes one token: it stores the keys and values, and rotates the
// queries where they are.
KERNEL(prepare_heads, THREADS, 1, Heads) {
  begin_kernel();
  const int row = blockIdx.x, cell = args.rows[row].cell;
  if (cell == PADDING)
    return;
  each_head_chunk(
      2 * args.kv_heads + args.heads, warp_index(), WARPS,
      [&](int item, int column, bool exists) {
        const int kind = min(item / args.kv_heads, int(QUERY)),
                  head = item - kind * args.kv_heads;
        const uint4 chunk = args.read(exists, row, kind, head, column);
        __syncwarp(); // a chunk is read by two lanes
        if (exists)
          at<uint4>((kind == QUERY ? args.produced(row, kind, head)
                                   : args.cached(cell, kind, head)) +
                    column) = chunk;
      });
}
