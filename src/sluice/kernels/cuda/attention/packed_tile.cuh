// KEY_TILE keys and their values, which stay quantized in shared memory. With few query rows a KV entry is
// used once, so a warp decodes its 16 keys in registers, straight into `mma` operands.
//
// `load_fragments` takes rows of 16 bytes, a "run", and hands out half words, each of INTERLEAVED codes. An
// operand is made of the same code of both halves of a word, so columns come in another order within a run.
// Queries are stored in the keys' order, and `Softmax::publish` restores the values' order.
#pragma once
#include "attention_work.cuh"

static_assert(ROW_WARPS == 1 && WARP_VALUES == WARP_COLUMNS && WARP_KEYS == MMA_SIZE && GROUP == 32,
              "see shapes.py");

constexpr int RUN_BYTES = 16;
constexpr int RUN_COLUMNS = RUN_BYTES * 8 / KV_BITS;
constexpr int KV_ENTRY_RUNS = CODE_BYTES / RUN_BYTES;
constexpr int PADDED_RUNS = (KV_ENTRY_RUNS + 1) | 1;  // read in twos, and odd to avoid bank conflicts
constexpr int WARP_RUNS = KV_ENTRY_RUNS / VALUE_WARPS, WARP_GROUPS = GROUPS / VALUE_WARPS;

// The scales of a warp's columns of one KV entry.
struct Scales {
  static constexpr int TO_WORD = WARP_GROUPS % 2 ? 1 : 2;
  u32 words[WARP_GROUPS / TO_WORD];

  DEVICE void load(const half* of_kv_entry) {
    const half* scales = of_kv_entry + value_warp() * WARP_GROUPS;
#pragma unroll
    for (int i = 0; i < WARP_GROUPS / TO_WORD; i++)
      words[i] = TO_WORD == 2 ? at<u32>(scales + 2 * i) : scales[i];
  }

  DEVICE u32 twice(int group) const { return pair_repeat(words[group / TO_WORD], group % TO_WORD); }

  DEVICE u32 beside(const Scales& next, int group) const {
    return __byte_perm(words[group / TO_WORD], next.words[group / TO_WORD],
                       group % TO_WORD ? 0x7632 : 0x5410);
  }
};

struct PackedTile {
  static constexpr int INTERLEAVED = 16 / KV_BITS;

  uint4 codes[CACHED_KINDS][KEY_TILE][PADDED_RUNS];
  half scales[CACHED_KINDS][KEY_TILE][GROUPS];

  static DEVICE void store_query(half* query, int column, const Chunk& values) {
    half* run = query + column / RUN_COLUMNS * RUN_COLUMNS;
#pragma unroll
    for (int pair = 0; pair < CHUNK / 2; pair++) {
      const int word = pair / INTERLEAVED, index = pair % INTERLEAVED, first = word * 2 * INTERLEAVED + index;
      at<u32>(run + index * 8 + column % RUN_COLUMNS / INTERLEAVED + word * 2) =
          to_saturated_pair(values[first], values[first + INTERLEAVED]);
    }
  }

  DEVICE KvEntry kv_entry(int kind, int key) { return {&at<Codes>(codes[kind][key]), scales[kind][key]}; }

  // The warps that share keys start to copy those that are in the cache. A key that no query sees gets scales
  // of zero, whatever its codes. The step's own keys are left alone, though they may share 16 bytes with
  // older keys.
  DEVICE void fetch(const Arguments& args, const Work& work, const Page& page, int first_tile_key) {
    constexpr int KIND_CHUNKS = WARP_KEYS * GROUPS / CHUNK, TAKERS = VALUE_WARPS * WARP;
    const int taker = value_warp() * WARP + lane_index();
    const int own = first_warp_key(), first_key = first_tile_key + own;
    const bool seen = first_key + WARP_KEYS > work.first_key;
    const int stored = seen ? work.span.past - first_key : 0, end = seen ? work.end_key - first_key : 0;
#pragma unroll
    for (int kind = KEY; kind < CACHED_KINDS; kind++) {
      const uint4* source = &at<uint4>(page.kv_entry(args, work, kind, first_key).codes);
      deal<WARP_KEYS * KV_ENTRY_RUNS, TAKERS>(taker, [&](u32 run) {
        const int key = run / KV_ENTRY_RUNS;
        if (key < stored) copy_async(&codes[kind][own + key][run % KV_ENTRY_RUNS], source + run);
      });
    }
    deal<CACHED_KINDS * KIND_CHUNKS, TAKERS>(taker, [&](u32 chunk) {
      const int kind = chunk / KIND_CHUNKS, first = chunk % KIND_CHUNKS * CHUNK;
      const half* source = page.kv_entry(args, work, kind, first_key).scales + first;
      half* target = &at<half>(scales[kind][own]) + first;
      const int old = stored * GROUPS - first;
      if (old >= CHUNK) return copy_async(target, source);
      const uint4 held = old > 0 ? __ldcg(&at<uint4>(source)) : uint4{};
      const u32 pairs[] = {held.x, held.y, held.z, held.w};
#pragma unroll
      for (int i = 0; i < CHUNK; i++)
        if (i < old) target[i] = pairs[i / 2] >> i % 2 * 16;
        else if (first + i >= end * GROUPS) target[i] = 0;
    });
  }

  // A warp's codes of keys or of values. A run has a word for the first 8 keys, and one for the others.
  struct Runs {
    static constexpr int LOADS = ceil_div(WARP_RUNS, 2);
    u32 words[2 * LOADS][2];

    DEVICE void load(const PackedTile& tile, int kind) {
      const uint4* row = tile.codes[kind][first_warp_key() + lane_index() % 16] + value_warp() * WARP_RUNS;
#pragma unroll
      for (int i = 0; i < 2 * LOADS; i += 2) {
        const uint4* run = row + i + lane_index() / 16;
        const uint4 v = kind == KEY ? load_fragments(run) : load_fragments_transposed(run);
        words[i][0] = v.x, words[i][1] = v.y, words[i + 1][0] = v.z, words[i + 1][1] = v.w;
      }
    }

    // Decodes this lane's pair of the 8 columns from `column` on, for the first or the second 8 keys.
    DEVICE u32 pair(int column, int which, u32 scales) const {
      return pair_multiply(codes_across(words[column / RUN_COLUMNS][which], column % RUN_COLUMNS / 8),
                           scales);
    }
  };

  // `Keys` and `Values` give the same operands as those of `HalfTile`.
  struct Keys {
    Runs runs;
    Scales scales[2];

    DEVICE Keys(const PackedTile& tile) {
      runs.load(tile, KEY);
#pragma unroll
      for (int i = 0; i < 2; i++)
        scales[i].load(tile.scales[KEY][first_warp_key() + i * 8 + lane_index() / 4]);
    }

    DEVICE uint4 operands(int, int column) const {
      const u32 a = scales[0].twice(column / GROUP), b = scales[1].twice(column / GROUP);
      return {runs.pair(column, 0, a), runs.pair(column + 8, 0, a), runs.pair(column, 1, b),
              runs.pair(column + 8, 1, b)};
    }
  };

  struct Values {
    Runs runs;
    Scales scales[4];

    DEVICE Values(const PackedTile& tile) {
      runs.load(tile, VALUE);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int key = first_warp_key() + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
        scales[i].load(tile.scales[VALUE][key]);
      }
    }

    DEVICE uint4 operands(int, int column) const {
      const u32 a = scales[0].beside(scales[1], column / GROUP),
                b = scales[2].beside(scales[3], column / GROUP);
      return {runs.pair(column, 0, a), runs.pair(column, 1, b), runs.pair(column + 8, 0, a),
              runs.pair(column + 8, 1, b)};
    }
  };
};
