// Flash attention over the paged KV cache, for decoding, trees and prompts alike.
//
// The grid is (heads / BLOCK_HEADS, query tiles, splits). A query tile is as many tokens of one span as fit
// QUERY_ROWS rows, at one row for each of BLOCK_HEADS heads that share a KV head. Keys and values pass
// through shared memory KEY_TILE at a time, STAGES deep. The warps form a ROW_WARPS x KEY_WARPS grid over
// rows and keys, with WARP_TILES tiles of 16 rows each: decoding divides the keys, a prompt the rows.
//
// A long context is split over blocks (split-KV). Each leaves a partial result, and the last one merges them.
// With MERGES_APART, another kernel does (merge_splits.cuh). With SINKS, a head's sink joins its softmax
// after that merge.
//
// With FUSED, a block takes the step's own keys from the QKV matmul's output, and stores those of its own
// tokens. It can then fetch older keys while that matmul still runs. Without it, `prepare_heads` comes first.
// With SHARES_KV, an earlier kernel has stored the step's own keys, and a block waits before it reads those.
//
// A quantized cache is decoded in registers if FUSED (packed_tile.cuh), and otherwise a tile at a time
// (unpacking.cuh). With STAGED, overflow.cu has copied the pages that lie in RAM to the staging buffer.
//
// On Hopper, a prompt over a float16 cache takes the warp-group instructions (wgmma_tile.cuh).
//
// A value is divided between VALUE_WARPS warps, which each compute the same scores. With a head of 512, which
// is WIDE, they divide the queries' and keys' columns too (score_parts.cuh). Hopper then has room for one
// stage, and ALTERNATES: a tile's values arrive while its keys are scored, and the next keys after that.
//
// Without CAUSAL, a token also sees those after it in its span.
//
// With GATED, outputs are multiplied by the sigmoid of their gates. With MLA, mla_prepare.cu takes the place
// of `prepare_heads`, and a value is the first VALUE_SIZE columns of its key.
//
// With SEGMENTED, the cache is one pass of expanded latents (mla_passes.cuh), and a value is the first
// VALUE_SIZE columns of its KV entry. A span's keys end at its `target` at the latest. Unless its `source` is
// PADDING, its result is merged with that of earlier passes, which is in `out` and has its peaks (maximum
// scores) and sums in `partials`. There are no splits, and the first two dimensions of the grid trade places,
// so that one head's blocks share its keys in L2.
#include "attention_outputs.cuh"
#include "prepare_heads.cuh"
#include "score_parts.cuh"

#if MERGES_APART
#include "merge_splits.cuh"
#endif

#if defined(SMEM_TILE_TOKENS) && STAGES == 1
#define ALTERNATES 1
#else
#define ALTERNATES 0
#endif
#define PACKED (KV_BITS < 16 && FUSED)
#define UNPACKS (KV_BITS < 16 && !FUSED)

#if UNPACKS
#include "unpacking.cuh"
using Stage = RawTile;
using Tile = HalfTile;
#elif PACKED
#include "packed_tile.cuh"
using Stage = PackedTile;
using Tile = PackedTile;
#elif defined(SMEM_TILE_TOKENS)
#include "wgmma_tile.cuh"
using Stage = WgmmaTile;
using Tile = WgmmaTile;
#else
#include "half_tile.cuh"
using Stage = HalfTile;
using Tile = HalfTile;
#endif

struct Operands {
#if STAGES
  Stage stages[STAGES];
#endif
  Queries queries;
#if UNPACKS
  Tile unpacked;
#endif
#if WIDE
  ScoreParts score_parts;
#endif
};

union Shared {
  Operands operands;
  Partials partials;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "shapes.py must agree on the size of shared memory");

DEVICE void fetch_cached(const Arguments& args, const Work& work, Operands& shared, int tile, int entry) {
#if STAGES
  if (tile < work.end_tile)
    shared.stages[stage_of(work, tile)].fetch(args, work, Page::of(args, tile, entry), tile * KEY_TILE);
#endif
  commit_copies();
}

// Adds the keys and values of a tile that this step produces, which with SHARES_KV are in the cache already.
// The last warps take them first, since the first warps are busy with the queries.
DEVICE void fetch_fresh(const Arguments& args, const Work& work, Operands& shared, int tile) {
#if FUSED
  if (tile >= work.end_tile) return;
  const int first_key = max(tile * KEY_TILE, work.span.past),
            end_key = min((tile + 1) * KEY_TILE, work.end_key);
  const bool stores = work.first_head % (args.heads.heads / args.heads.kv_heads) == 0;
  const auto fetch = [&](int item, int first_column, bool exists) {
    const int key = first_key + item / 2, kind = item % 2, token = key - work.span.past,
              row = work.span.first_row + token;
    const auto in_tile = [&] { return shared.stages[stage_of(work, tile)].kv_entry(kind, key % KEY_TILE); };
    const auto in_cache = [&] {
      return args.heads.cached(args.heads.rows[row].kv_entry, kind, work.kv_head);
    };
    if (SHARES_KV) {
      if (!exists) return;
      const int last_column = first_column + WIDE * WARP_CHUNK_COLUMNS;
      const EncodedChunk first(in_cache(), first_column), last(in_cache(), last_column);
      first.store(in_tile(), first_column);
      if (WIDE) last.store(in_tile(), last_column);
      return;
    }
    args.heads.read(exists, row, kind, work.kv_head, first_column, [&](const Chunk& values, int column) {
      const EncodedChunk chunk(values);
      if (!exists) return;
      chunk.store(in_tile(), column);
      if (stores && token >= work.first_token && (CAUSAL || token < work.first_token + work.tokens))
        chunk.store(in_cache(), column);
    });
  };
  each_head_chunk(2 * (end_key - first_key), WARPS - 1 - warp_index(), WARPS, fetch);
#endif
}

// Synchronizes before a tile is used. In a packed tile each warp fetches its own keys, unless they are WIDE,
// so the block needs a barrier only for queries and new keys.
DEVICE void meet_over(const Work& work, int tile) {
  if (PACKED && !WIDE && tile > work.first_tile && (tile + 1) * KEY_TILE <= work.span.past) __syncwarp();
  else __syncthreads();
}

DEVICE const Tile& take_tile(const Arguments& args, const Work& work, Operands& shared, int tile) {
  await_copies<DEPTH - 1>();
#ifdef SMEM_TILE_TOKENS
  publish_smem_tiles();
#endif
  meet_over(work, tile);
#if ALTERNATES
  const Page page = Page::of(args, tile, page_entry(args, work, tile));
  shared.stages[0].fetch(args, work, page, tile * KEY_TILE, VALUE);
  commit_copies();
#endif
#if UNPACKS
#pragma unroll
  for (int kind = KEY; kind < CACHED_KINDS; kind++) {
#if STAGES
    const KvEntry first = shared.stages[stage_of(work, tile)].first_kv_entry(kind);
#else
    const KvEntry first =
        Page::of(args, tile, page_entry(args, work, tile)).kv_entry(args, work, kind, tile * KEY_TILE);
#endif
    unpack(first, work.end_key - tile * KEY_TILE, shared.unpacked.kv_entries[kind]);
  }
  __syncthreads();
  fetch_cached(args, work, shared, tile + DEPTH, page_entry(args, work, tile + DEPTH));
  return shared.unpacked;
#else
  return shared.stages[stage_of(work, tile)];
#endif
}

// Adds up the warps' parts of a WIDE head's scores. With ALTERNATES, it also awaits the tile's values and
// starts to fetch the next keys.
DEVICE void complete_scores(const Arguments& args, const Work& work, Operands& shared, int tile,
                            ScoreParts::Scores& scores) {
#if WIDE
  shared.score_parts.put(scores);
#if ALTERNATES
  const int entry = page_entry(args, work, tile + 1);
  await_copies<0>();
  publish_smem_tiles();
  __syncthreads();
  fetch_cached(args, work, shared, tile + 1, entry);
#else
  __syncthreads();
#endif
  shared.score_parts.add_up(scores);
#endif
}

// Reuses a tile's stage for a later tile, unless that has already been done.
DEVICE void release_tile(const Arguments& args, const Work& work, Operands& shared, int tile, int entry) {
  if (UNPACKS || ALTERNATES) return;
  meet_over(work, tile + DEPTH);
  fetch_cached(args, work, shared, tile + DEPTH, FUSED ? entry : page_entry(args, work, tile + DEPTH));
  fetch_fresh(args, work, shared, tile + DEPTH);
}

KERNEL(attend, THREADS, 1, Arguments) {
#ifdef SMEM_TILE_TOKENS
  Shared& memory = at<Shared>(aligned_shared(SMEM_TILE_ALIGNMENT));
#else
  Shared& memory = at<Shared>(dynamic_shared());
#endif
  Operands& shared = memory.operands;
  allow_next_kernel();
  Work work;
  if (!find_work(args, work)) return leave_kernel();

  // Query rows beyond the last hold whatever was in shared memory. Their results are discarded.
  const int queries = work.tokens * BLOCK_HEADS;
  if (!FUSED) {
    await_earlier_kernels();
    for (int chunk = threadIdx.x; chunk < queries * HEAD_CHUNKS; chunk += THREADS) {
      const int query = chunk / HEAD_CHUNKS, column = chunk % HEAD_CHUNKS * CHUNK;
      copy_async(&shared.queries[query][column],
                 args.heads.produced(work.row(query), QUERY, work.head(query)) + column);
    }
  }
  for (int stage = 0; stage < DEPTH; stage++) {
    const int tile = work.first_tile + stage;
    fetch_cached(args, work, shared, tile, page_entry(args, work, tile));
  }
#if FUSED
  if (int(threadIdx.x) * CHUNK < 2 * args.heads.rotary_pairs)
    prefetch_line(args.heads.angles(work.row(0), QUERY) + threadIdx.x * CHUNK);
  const float* norms[] = {args.heads.query_norm, args.heads.key_norm, args.heads.value_norm};
  for (const float* norm : norms)
    if (norm && threadIdx.x < HEAD_CHUNKS) prefetch_line(norm + threadIdx.x * CHUNK);
  if (SINKS && threadIdx.x < BLOCK_HEADS) prefetch_line(args.sinks + work.head(threadIdx.x));
  await_earlier_kernels();
  each_head_chunk(queries, warp_index(), WARPS, [&](int query, int first_column, bool exists) {
    const auto store = [&](const Chunk& values, int column) {
      if (exists) Tile::store_query(shared.queries[query], column, values);
    };
    args.heads.read(exists, work.row(query), QUERY, work.head(query), first_column, store);
  });
  for (int stage = 0; stage < DEPTH; stage++) fetch_fresh(args, work, shared, work.first_tile + stage);
#endif

  Softmax<Tile> softmax;
  for (int tile = work.first_tile; tile < work.end_tile; tile++) {
    const Tile& kv_entries = take_tile(args, work, shared, tile);
    const int entry = FUSED ? page_entry(args, work, tile + DEPTH) : 0;  // prefill has no register to spare
    Softmax<Tile>::Scores scores = {};
    softmax.score(shared.queries, kv_entries, scores);
    complete_scores(args, work, shared, tile, scores[0]);
    if (work.hides_keys(args, tile)) softmax.mask(args, work, tile, scores);
    softmax.weigh(scores, args.scale * LOG2_E);
    softmax.add_values(kv_entries, scores);
    release_tile(args, work, shared, tile, entry);
  }
  if (QUANTIZED || ALTERNATES) __syncthreads();
  softmax.publish(memory.partials);
  __syncthreads();
  if (SEGMENTED) merge_outputs(args, work, memory.partials[0]);
  else write_outputs(args, work, memory.partials);
}
