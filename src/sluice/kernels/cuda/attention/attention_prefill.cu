// Flash attention for prompts, on cards with at most 99 KB of shared memory whose float16 sums are faster
// than their float32 sums. `prepare_heads` comes first, and the macros are those of attention.cu.
//
// RESIDENT blocks stay on each multiprocessor and take work items from a queue (attention_queue.cuh). Each of
// a block's ROW_WARPS warps has 16 query rows (attention_half_sums.cuh). Shared memory holds one tile of keys
// and one of values as float16: the values arrive while the warps score the keys, and the next keys while
// they add the values. Two warps share the rows of a WIDE head, and take half of the columns each.
//
// The splits of a long context merge their results into `out` one after another, so they need little scratch
// memory: `partials` has a peak and a sum for each row and head, and `finished` has the queue's counter and
// then a count of merged splits for each row and head.
#include "attention_half_sums.cuh"
#include "attention_queue.cuh"
#include "prepare_heads.cuh"
#include "score_parts.cuh"
#include "softmax.cuh"

static_assert(!WIDE || STAGES == 1, "the parts of scores need both barriers of a single stage");

struct Shared {
  KeyTile keys[STAGES];
  ValueTile values[STAGES];
#if HELD_COLUMNS * VALUE_WARPS < HEAD_SIZE
  uint4 queries[WARPS][SHARED_STEPS * WARP];
#endif
#if WIDE
  ScoreParts score_parts;
#endif
  alignas(16) Piece piece;
  Queue queue;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "prefill.py must agree on the size of shared memory");

// The location of a tile in the KV cache.
struct Source {
  u8* key_head_page;
  int first_kv_entry, keys;

  static DEVICE Source of(const Arguments& args, const Work& work, int tile, int entry) {
    const Page page = Page::of(args, tile, entry);
    return {args.heads.head_page(page.memory, page.number, KEY, work.kv_head),
            int(u32(tile) * KEY_TILE % PAGE_TOKENS),
            tile < work.end_tile ? work.end_key - tile * KEY_TILE : 0};
  }

  DEVICE KvEntry kv_entry(const Arguments& args, int kind) const {
    return KvEntry::in_head_page(key_head_page + kind * args.heads.kv_heads * HEAD_PAGE_BYTES,
                                 first_kv_entry);
  }
};

// A thread's share of a tile of keys or values on its way to shared memory, with zeros after the last key. It
// waits in registers if it has to be decoded, or if the card has no asynchronous copies.
template <int KIND, int COLUMNS>
struct Transfer {
  using Tile = half[KEY_TILE][COLUMNS + CHUNK];

  // A thread takes runs of chunks that have one scale. LANES threads share a row, so that a thread's runs lie
  // at fixed distances from its first one. To spread longer runs over the banks, neighbouring threads take
  // them from NEAR_ROWS different rows.
  static constexpr int RUN = QUANTIZED ? GROUP / CHUNK : 1, NEAR_ROWS = QUANTIZED ? 8 : 1;
  static constexpr int ROW_RUNS = COLUMNS / CHUNK / RUN, KV_ENTRY_RUNS = HEAD_CHUNKS / RUN;
  static constexpr int LANES = ROW_RUNS & -ROW_RUNS, TURN_ROWS = THREADS / LANES;
  static constexpr int ROW_TURNS = ROW_RUNS / LANES, TURNS = ceil_div(KEY_TILE, TURN_ROWS) * ROW_TURNS;

  struct alignas(RUN * sizeof(Codes) < 16 ? 8 : 16) Run {
    Codes chunks[RUN];
  };
  Run runs[TURNS];
  half scales[TURNS];

  static DEVICE int first_row() {
    return threadIdx.x / (LANES * NEAR_ROWS) * NEAR_ROWS + threadIdx.x % NEAR_ROWS;
  }
  static DEVICE int first_run() { return threadIdx.x / NEAR_ROWS % LANES; }

  // Calls `visit(turn, rows, columns, place)` for each run, with its distance from the first in rows and
  // runs.
  template <class Visit>
  static DEVICE void each_run(Tile& target, Visit visit) {
    half* first = target[0] + first_row() * (COLUMNS + CHUNK) + first_run() * RUN * CHUNK;
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const int rows = turn / ROW_TURNS * TURN_ROWS, columns = turn % ROW_TURNS * LANES;
      if (KEY_TILE % TURN_ROWS == 0 || first_row() + rows < KEY_TILE)
        visit(turn, rows, columns, &at<uint4>(first + rows * (COLUMNS + CHUNK) + columns * RUN * CHUNK));
    }
  }

  DEVICE void start(const Arguments& args, const Source& source, Tile& target) {
    const KvEntry kv_entry = source.kv_entry(args, KIND);
    const u32 first = first_row() * KV_ENTRY_RUNS + first_run();
    each_run(target, [&](int turn, int rows, int columns, uint4* place) {
      const bool exists = rows < source.keys - first_row();
      const int distance = rows * KV_ENTRY_RUNS + columns;
      const Run* run = &at<Run>(kv_entry.codes) + first + distance;
      if (ASYNC_COPIES) return copy_async_or_zero(place, run, exists);
      runs[turn] = QUANTIZED || exists ? *run : Run{};
      if (QUANTIZED) scales[turn] = exists ? (kv_entry.scales + first)[distance] : 0;
    });
    commit_copies();
  }

  // Completes the transfer. A barrier must follow.
  DEVICE void finish(Tile& target) const {
    if (ASYNC_COPIES) return await_copies<0>();
    each_run(target, [&](int turn, int, int, uint4* place) {
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        if constexpr (QUANTIZED)
          place[i] = decode_chunk(runs[turn].chunks[i], scales[turn]);
        else
          place[i] = at<uint4>(&runs[turn]);
      }
    });
  }
};

using KeyTransfer = Transfer<KEY, HEAD_SIZE>;
using ValueTransfer = Transfer<VALUE, VALUE_SIZE>;

// Returns the query row that this lane reads and writes. Rows beyond the last repeat it, and their results
// are discarded.
DEVICE int chunk_query(const Work& work) {
  return min(first_warp_query() + chunk_row(), work.tokens * BLOCK_HEADS - 1);
}

// Returns the end of the keys that any row of this warp sees.
DEVICE int warp_end_key(const Work& work) {
  if (first_warp_query() >= work.tokens * BLOCK_HEADS) return 0;
  const int tokens = ceil_div(min(first_warp_query() + MMA_SIZE, work.tokens * BLOCK_HEADS), BLOCK_HEADS);
  return CAUSAL ? work.span.past + work.first_token + tokens : work.end_key;
}

// Attends to all the item's tiles. The transfer of the first tile's keys from `source` must have started. The
// loop's conditions go through `uniform`, since the compiler would otherwise prepare every shuffle for a warp
// that has diverged.
DEVICE void add_tiles(const Arguments& args, Shared& shared, HalfSumAttention& attention, KeyTransfer& keys,
                      Source source) {
  const Work& work = shared.piece;
  const int end_key = uniform(warp_end_key(work));
  const auto mask = [&](int tile, TileScores& scores) {
    if (uniform(work.hides_keys(args, tile))) mask_scores(args, work, first_warp_query(), tile, scores);
  };
  ValueTransfer values;
  keys.finish(shared.keys[work.first_tile % STAGES]);
  if (STAGES == 2) {
    values.start(args, source, shared.values[work.first_tile % STAGES]);
    values.finish(shared.values[work.first_tile % STAGES]);
    source = Source::of(args, work, work.first_tile + 1, page_entry(args, work, work.first_tile + 1));
  }
#if SKEW
  const bool late = uniform(warp_index()) >= WARPS / 2;
  if (late) meet_block();
  for (int tile = uniform(work.first_tile); tile < uniform(work.end_tile); tile++) {
    const u32 now = u32(tile) % STAGES, next = u32(tile + 1) % STAGES;
    meet_block();
    keys.start(args, source, shared.keys[next]);
    const int entry = page_entry(args, work, tile + STAGES + lane_index());
    const auto turn = [&] {
      keys.finish(shared.keys[next]);
      meet_block();
      values.start(args, source, shared.values[next]);
      source = Source::of(args, work, tile + 2, __shfl_sync(ALL_LANES, entry, 0));
    };
    if (tile * KEY_TILE < end_key) {
      TileScores scores;
      attention.score(shared.keys[now], scores);
      mask(tile, scores);
      turn();
      attention.add_values(shared.values[now], attention.weigh(scores, args.scale));
    } else {
      turn();
    }
    values.finish(shared.values[next]);
  }
  if (!late) meet_block();
  return;
#endif
  for (int tile = uniform(work.first_tile); tile < uniform(work.end_tile); tile++) {
    const bool seen = tile * KEY_TILE < end_key;
    const u32 now = u32(tile) % STAGES, next = u32(tile + 1) % STAGES;
    __syncthreads();
    values.start(args, source, shared.values[next]);
    const int entry = page_entry(args, work, tile + STAGES + lane_index());  // the other lanes only prefetch
    HalfSumAttention::Weights weights;
    TileScores scores;
    if (seen) {
      attention.score(shared.keys[now], scores);
      mask(tile, scores);
#if WIDE
      shared.score_parts.put(scores);
#else
      weights = attention.weigh(scores, args.scale);
#endif
    }
    if (STAGES == 1) source = Source::of(args, work, tile + 1, __shfl_sync(ALL_LANES, entry, 0));
    if (STAGES == 1 || !ASYNC_COPIES) values.finish(shared.values[next]);
    if (STAGES == 1) __syncthreads();
    keys.start(args, source, shared.keys[next]);
    if (STAGES == 2) source = Source::of(args, work, tile + 2, __shfl_sync(ALL_LANES, entry, 0));
    if (seen) {
#if WIDE
      shared.score_parts.add_up(scores);
      weights = attention.weigh(scores, args.scale);
#endif
      attention.add_values(shared.values[now], weights);
    }
    keys.finish(shared.keys[next]);
  }
}

// Merges the work item's result with that of the splits before it. The last split applies the sinks and
// the gates.
DEVICE void write_result(const Arguments& args, const Piece& piece, const HalfSumAttention& attention) {
  int* merged_splits = args.finished + 1 + piece.row(0) * args.heads.heads + piece.first_head;
  const bool first = uniform(piece.split == 0), last = uniform(piece.split == piece.splits - 1);
  if (!first) {
    while (threadIdx.x == 0 && load_fresh(merged_splits) != piece.split) {
    }
    __threadfence();
    __syncthreads();
  }

  const bool exists = first_warp_query() + chunk_row() < piece.tokens * BLOCK_HEADS;
  const int row = piece.row(chunk_query(piece)), head = piece.head(chunk_query(piece));
  const u64 index = u64(row) * args.heads.heads + head;
  float2* totals = &at<float2>(args.partials) + index;
  half* out = args.out + index * VALUE_SIZE + first_warp_value() + chunk_column();
  const half* gates = args.heads.gates(row, head) + first_warp_value() + chunk_column();

  uint4 results[WARP_VALUES / MMA_SIZE];
  const auto each_result = [&](auto visit) {
#pragma unroll
    for (int column = 0; column < WARP_VALUES; column += MMA_SIZE) visit(results[column / MMA_SIZE], column);
  };
  each_result([&](uint4& result, int column) { result = attention.result(column); });
  float2 total = attention.peak_and_sum();
  if (!first || (SEGMENTED && uniform(piece.span.source) != PADDING)) {
    const float2 earlier = __ldcg(totals);
    const float peak = fmaxf(total.x, earlier.x), added = total.y * fast_exp2(total.x - peak);
    total = {peak, earlier.y * fast_exp2(earlier.x - peak) + added};
    const float share = total.y == 0 ? 0 : __fdividef(added, total.y);
    const float kept = total.y == 0 ? 0 : __fdividef(earlier.y * fast_exp2(earlier.x - peak), total.y);
    each_result([&](uint4& result, int column) {
      Chunk merged = Chunk::of(__ldcg(&at<uint4>(out + column))).times(kept);
      const Chunk own = Chunk::of(result);
#pragma unroll
      for (int i = 0; i < CHUNK; i++) merged[i] += own[i] * share;
      result = merged.pairs();
    });
    // Every lane that shares a total has read it.
    if (WIDE) __syncthreads();
    else __syncwarp();
  }
  if (SINKS && last) {
    const float share = share_beside_sink(args, head, total.x, total.y);
    each_result([&](uint4& result, int) { result = Chunk::of(result).times(share).pairs(); });
  }
  if (GATED && last)
    each_result([&](uint4& result, int column) {
      Chunk factors = Chunk::load(gates + column);
#pragma unroll
      for (int i = 0; i < CHUNK; i++) factors[i] = sigmoid(factors[i]);
      result = Chunk::of(result).times(factors).pairs();
    });
  if (exists) each_result([&](uint4& result, int column) { at<uint4>(out + column) = result; });
  if ((SEGMENTED || !last) && exists && first_warp_value() + chunk_column() == 0) *totals = total;
  if (first && last) return;

  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(merged_splits, last ? -piece.split : 1);
}

KERNEL(attend_prefill, THREADS, RESIDENT, Arguments) {
  Shared& shared = at<Shared>(dynamic_shared());
  const Piece& piece = shared.piece;
  if (uniform(warp_index()) == 0) shared.queue = Queue::plan(args);
  begin_kernel();
  for (;;) {
    __syncthreads();
    if (uniform(warp_index()) == 0) {
      const Piece next = shared.queue.take(args, args.finished);
      if (lane_index() == 0) shared.piece = next;
    }
    __syncthreads();
    if (uniform(piece.tokens) == 0) return;

    KeyTransfer keys;
    const Source source =
        Source::of(args, piece, piece.first_tile, page_entry(args, piece, piece.first_tile));
    keys.start(args, source, shared.keys[piece.first_tile % STAGES]);
    const int query = chunk_query(piece);
#if HELD_COLUMNS * VALUE_WARPS < HEAD_SIZE
    uint4* room = shared.queries[warp_index()];
#else
    uint4* room = nullptr;
#endif
    HalfSumAttention attention(args.heads.produced(piece.row(query), QUERY, piece.head(query)), args.scale,
                               room);
    add_tiles(args, shared, attention, keys, source);
    write_result(args, piece, attention);
  }
}
