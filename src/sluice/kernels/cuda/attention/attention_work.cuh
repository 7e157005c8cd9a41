// How attention is divided between blocks and warps. attention.cu describes the macros.
#pragma once
#include "heads.cuh"

constexpr int WARPS = ROW_WARPS * KEY_WARPS * VALUE_WARPS;
constexpr int THREADS = WARPS * WARP;
constexpr int WARP_ROWS = WARP_TILES * MMA_SIZE;
constexpr int QUERY_ROWS = ROW_WARPS * WARP_ROWS;
constexpr int TILE_TOKENS = QUERY_ROWS / BLOCK_HEADS;
constexpr int WARP_KEYS = KEY_TILE / KEY_WARPS;
constexpr int WARP_VALUES = VALUE_SIZE / VALUE_WARPS;
constexpr int WARP_COLUMNS = WIDE ? WARP_VALUES : HEAD_SIZE;  // of queries and keys
constexpr int DEPTH = STAGES ? STAGES : 1;
constexpr int PADDED_HEAD = HEAD_SIZE + CHUNK;  // the padding spreads rows over the banks
constexpr int PARTIAL_SIZE = VALUE_SIZE + 4;    // floats: weighted values, the peak score, the weights' sum
constexpr float NO_PEAK = -1e30f;               // finite, so that a row with no visible key gives no NaN

struct Arguments {
  Heads heads;
  const StepSpan* spans;
  const int* pages;
  u8* staging;
  const float* sinks;  // [heads], or null
  half* out;
  float* partials;  // [rows, heads, splits, PARTIAL_SIZE], or if SEGMENTED [rows, heads, 2]
  int* finished;    // [rows, gridDim.x], zero between launches
  int span_count, head_stride, window, min_split_tiles;
  float scale;
};

// The work of one block.
struct Work {
  StepSpan span;
  int first_token, tokens;  // counted within the span
  int first_head, kv_head;
  int first_key, end_key;
  int first_tile, end_tile, splits;

  DEVICE int row(int query) const { return span.first_row + first_token + query / BLOCK_HEADS; }
  DEVICE int head(int query) const { return first_head + query % BLOCK_HEADS; }

  // No query lies before this position, and only a window masks a key below it. A short span may be a tree.
  DEVICE int lowest_position() const { return span.past + (span.count <= MAX_TREE_TOKENS ? 0 : first_token); }

  // Fills in the tokens, heads and keys of the query tile that `span` and `first_token` name.
  DEVICE void take_tile(const Arguments& args, int head_block) {
    tokens = min(TILE_TOKENS, span.count - first_token);
    first_head = head_block * BLOCK_HEADS;
    kv_head = first_head / (args.heads.heads / args.heads.kv_heads);
    first_key = args.window ? max(0, lowest_position() - args.window + 1) : 0;
    end_key = span.past + (CAUSAL ? first_token + tokens : span.count);
    if (SEGMENTED) end_key = min(end_key, span.target);
  }

  // Divides the keys into at most `most` splits, and fills in the tiles of one.
  DEVICE void take_split(const Arguments& args, int split, int most) {
    const int lowest_tile = first_key / KEY_TILE, tiles = ceil_div(end_key, KEY_TILE) - lowest_tile;
    const int split_tiles = max(args.min_split_tiles, ceil_div(tiles, most));
    splits = ceil_div(tiles, split_tiles);
    first_tile = lowest_tile + split * split_tiles;
    end_tile = min(first_tile + split_tiles, lowest_tile + tiles);
  }

  // Returns whether some query may not see all of a tile's keys.
  DEVICE bool hides_keys(const Arguments& args, int tile) const {
    return (tile + 1) * KEY_TILE > lowest_position() ||
           (args.window && tile * KEY_TILE < end_key - args.window);
  }
};

// Returns false if this block has nothing to do. A span's last tokens, which have the most keys, go first.
DEVICE bool find_work(const Arguments& args, Work& work) {
  const int tile = SEGMENTED ? blockIdx.x : blockIdx.y;
  if (!find_tile<TILE_TOKENS>(args.spans, args.span_count, tile, work.span, work.first_token)) return false;
  work.take_tile(args, SEGMENTED ? blockIdx.y : blockIdx.x);
  work.take_split(args, blockIdx.z, gridDim.z);
  return int(blockIdx.z) < work.splits;
}

DEVICE int stage_of(const Work& work, int tile) { return (tile - work.first_tile) % DEPTH; }

// With a WIDE head, neighbouring warps have the same columns, as the four of a warp group must.
DEVICE int row_warp() {
  return WIDE ? warp_index() / KEY_WARPS % ROW_WARPS : warp_index() / (KEY_WARPS * VALUE_WARPS);
}
DEVICE int key_warp() { return warp_index() % KEY_WARPS; }
DEVICE int value_warp() { return warp_index() / (WIDE ? KEY_WARPS * ROW_WARPS : KEY_WARPS) % VALUE_WARPS; }
DEVICE int first_warp_query() { return row_warp() * WARP_ROWS; }
DEVICE int first_warp_key() { return key_warp() * WARP_KEYS; }
DEVICE int first_warp_value() { return value_warp() * WARP_VALUES; }
DEVICE int first_warp_column() { return WIDE ? first_warp_value() : 0; }

// Returns the share of a row's weight that its head's sink leaves to keys with this peak and sum.
DEVICE float share_beside_sink(const Arguments& args, int head, float peak, float sum) {
  return __fdividef(sum, sum + fast_exp2(args.sinks[head] * LOG2_E - peak));
}

// Returns the index in the span's page table of the page that holds this warp's keys of a tile.
DEVICE int page_index(int tile) {
  return (tile * KEY_TILE + (KEY_TILE > PAGE_TOKENS ? first_warp_key() : 0)) / PAGE_TOKENS;
}

// Returns that page's entry in the table of the block's KV head, or 0 if there are no such keys.
DEVICE int page_entry(const Arguments& args, const Work& work, int tile) {
  if (tile >= work.end_tile || (KEY_TILE > PAGE_TOKENS && page_index(tile) * PAGE_TOKENS >= work.end_key))
    return 0;
  return args.pages[work.span.first_page + work.kv_head * args.head_stride + page_index(tile)];
}

struct Page {
  u8* memory;
  int number;

  static DEVICE Page of(const Arguments& args, int tile, int entry) {
    if (!STAGED || entry >= 0) return {args.heads.cache, entry};
    await_earlier_kernels();  // the last of them is `stage_pages`
    return {args.staging, page_index(tile)};
  }

  DEVICE KvEntry kv_entry(const Arguments& args, const Work& work, int kind, u32 key) const {
    return KvEntry::in_head_page(args.heads.head_page(memory, number, kind, work.kv_head), key % PAGE_TOKENS);
  }
};

// Distributes COUNT items round-robin over TAKERS threads, of which the caller is number `taker`.
template <int COUNT, int TAKERS, class Visit>
DEVICE void deal(u32 taker, Visit visit) {
#pragma unroll
  for (int turn = 0; turn < ceil_div(COUNT, TAKERS); turn++) {
    const u32 item = turn * TAKERS + taker;
    if (COUNT % TAKERS == 0 || item < COUNT) visit(item);
  }
}
