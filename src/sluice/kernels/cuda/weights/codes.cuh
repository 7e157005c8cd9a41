// The building blocks of decoders: fields of codes and fields of scales.
#pragma once
#include "strip.cuh"

constexpr u32 BYTE_SIGNS = 0x80808080;  // flipping them adds 128 to signed bytes
constexpr u32 LOW_NIBBLES = 0x0f0f0f0f;

DEVICE u32 moved(u32 word, int from, int to) { return from < to ? word << (to - from) : word >> (from - to); }

// Splits a chunk's eight bytes into low and high nibbles, each with pair p at bit 4p of the half words.
DEVICE void split_nibbles(uint2 bytes, u32& low, u32& high) {
  const u32 even = __byte_perm(bytes.x, bytes.y, 0x5140), odd = __byte_perm(bytes.x, bytes.y, 0x7362);
  low = (even & LOW_NIBBLES) | (odd << 4 & ~LOW_NIBBLES);
  high = (even >> 4 & LOW_NIBBLES) | (odd & ~LOW_NIBBLES);
}

// A lane's 64 codes of 4, 5 or 6 bits, in words ordered as `split_nibbles` gives them.
//
// A word of `low` has one chunk's low nibbles. In a word of `high`, a nibble has the other bits of the same
// column in WORD_GROUPS groups, the first lowest.
template <int BITS>
struct Codes {
  static constexpr int HIGH_BITS = BITS - 4;
  static constexpr u32 HIGH_MASK = (1 << HIGH_BITS) - 1;
  static constexpr int WORD_GROUPS = HIGH_BITS ? 4 / HIGH_BITS : STRIP_GROUPS;

  LaneField<STRIP_GROUPS> low;
  LaneField<STRIP_GROUPS / WORD_GROUPS> high;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    visit(low);
    if constexpr (HIGH_BITS > 0) visit(high);
  }

  // Returns a chunk's codes minus OFFSET, exactly.
  template <int OFFSET>
  DEVICE uint4 chunk(int group) const {
    u32 pairs[4];
#pragma unroll
    for (int q = 0; q < 2; q++) {
      const u32 nibbles = low[group] >> 8 * q;
      u32 even = and_or(nibbles, 0x0f * BOTH, PAIR_1024), odd = and_or(nibbles, 0xf0 * BOTH, PAIR_1024);
      if constexpr (HIGH_BITS > 0) {
        const int position = 8 * q + group % WORD_GROUPS * HIGH_BITS;
        const u32 bits = moved(high[group / WORD_GROUPS], position, 4);
        even = and_or(bits, (HIGH_MASK << 4) * BOTH, even), odd = and_or(bits, (HIGH_MASK << 8) * BOTH, odd);
      }
      pairs[2 * q] = pair_add(even, PAIR_MINUS_1024 + OFFSET * BOTH);
      pairs[2 * q + 1] = pair_fma(odd, PAIR_SIXTEENTH, PAIR_MINUS_64 + 16 * OFFSET * BOTH);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

// Returns two codes minus OFFSET, exactly, from a pair of 1024s that has them at bit `place` of its
// mantissas.
template <int OFFSET>
DEVICE u32 codes_at(u32 codes, int place) {
  const u32 down = PAIR_ONE - place * PAIR_DOUBLING;
  return pair_fma(codes, down, PAIR_MINUS_1024 - place * PAIR_DOUBLING + (OFFSET << place) * BOTH);
}

// A lane's 64 codes of 2 or 3 bits. In the file, a column's byte has its low bits for four groups, and
// another its third bit for all eight. A word here has two such bytes for each member of a pair.
template <int BITS>
struct NarrowCodes {
  LaneField<4> low;
  LaneField<2> high;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    visit(low);
    if constexpr (BITS == 3) visit(high);
  }

  static DEVICE void deal(uint2 bytes, u32& even_pairs, u32& odd_pairs) {
    even_pairs = __byte_perm(bytes.x, bytes.y, 0x5140), odd_pairs = __byte_perm(bytes.x, bytes.y, 0x7362);
  }

  template <int ALIGNMENT>
  DEVICE void gather(const FileRow& row, int low_at, int high_at = 0) {
    deal(row.eight_bytes<ALIGNMENT>(low_at + row.first_column), low[0], low[1]);
    deal(row.eight_bytes<ALIGNMENT>(low_at + GROUP_COLUMNS + row.first_column), low[2], low[3]);
    if constexpr (BITS == 3) deal(row.eight_bytes<ALIGNMENT>(high_at + row.first_column), high[0], high[1]);
  }

  // Returns a chunk's codes minus OFFSET, exactly. Each stays at its bit of the mantissa and is scaled down.
  template <int OFFSET>
  DEVICE uint4 chunk(int group) const {
    const int place = group % 4 * 2;
    u32 pairs[4];
#pragma unroll
    for (int p = 0; p < 4; p++) {
      u32 codes = and_or(low[group / 4 * 2 + p % 2] >> p / 2 * 8, (3 << place) * BOTH, PAIR_1024);
      if constexpr (BITS == 3)
        codes = and_or(moved(high[p % 2], p / 2 * 8 + group, place + 2), (4 << place) * BOTH, codes);
      pairs[p] = codes_at<OFFSET>(codes, place);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

// A lane's 64 nibbles, each an index into a table of 16 bytes. A word's columns are 0, 4, 1, 5, 2, 6, 3, 7.
struct TableCodes : LaneField<STRIP_GROUPS> {
  // Sets a group from the low or the high nibbles of a chunk's eight bytes.
  DEVICE void set(int group, uint2 bytes, u32 high) {
    words[group] = (bytes.x >> 4 * high & LOW_NIBBLES) | (bytes.y << (4 - 4 * high) & ~LOW_NIBBLES);
  }

  // Reads a row in which each group is 16 bytes, with its first half in the low nibbles.
  template <int STRIDE>
  DEVICE void gather(const FileRow& row, int offset) {
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group++)
      set(group, row.eight_bytes<STRIDE>(offset + group * STRIDE + row.first_column % 16),
          row.first_column / 16);
  }

  // Decodes a chunk of E2M1 values. The table has only their magnitudes, and their signs are copied.
  DEVICE uint4 e2m1_chunk(int group) const {
    // These are the high bytes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6 as float16.
    constexpr u32 SMALL = 0x3e3c3800, LARGE = 0x46444240;
    const u32 word = words[group], within = word & 0x77777777;
    const u32 a = and_or(__byte_perm(word << 4, word, 0x5140), BYTE_SIGNS, pick_bytes(SMALL, LARGE, within));
    const u32 b =
        and_or(__byte_perm(word << 4, word, 0x7362), BYTE_SIGNS, pick_bytes(SMALL, LARGE, within >> 16));
    return {__byte_perm(a, 0, 0x2404), __byte_perm(b, 0, 0x2404), __byte_perm(a, 0, 0x3414),
            __byte_perm(b, 0, 0x3414)};
  }

  // Decodes a chunk whose table entries are integers plus 128.
  DEVICE uint4 integer_chunk(int group, uint4 table) const {
    const u32 within = words[group] & 0x77777777, side = and_or(words[group] >> 1, 0x44444444, 0x32103210);
    const auto entries = [&](int shift) {
      return pick_bytes(pick_bytes(table.x, table.y, within >> shift),
                        pick_bytes(table.z, table.w, within >> shift), side >> shift);
    };
    const auto pair = [](u32 four, u32 order) {
      return pair_add(__byte_perm(four, PAIR_1024, order), PAIR_MINUS_1024 + 128 * BOTH);
    };
    const u32 a = entries(0), b = entries(16);
    return {pair(a, 0x5250), pair(b, 0x5250), pair(a, 0x5351), pair(b, 0x5351)};
  }
};

// From eight bytes that alternate between the halves of four groups, returns those of the lane's half.
DEVICE u32 own_bytes(uint2 bytes) { return __byte_perm(bytes.x, bytes.y, own_half() ? 0x7531 : 0x6420); }

// Returns `unit` times (byte `group % 4` of `steps` minus OFFSET), in both members of a pair.
template <int OFFSET>
DEVICE u32 byte_scale(u32 steps, int group, u32 unit) {
  return pair_repeat(pair_multiply(bytes_to_pair<OFFSET>(steps, group / 2 % 2), unit), group % 2);
}

// One float16 for each of the BLOCKS blocks in a strip's row.
template <int BLOCKS>
struct BlockHalves : RowField<BLOCKS / 2> {
  DEVICE void gather(const FileRow& row, int offset, int block_bytes) {
#pragma unroll
    for (int i = 0; i < BLOCKS / 2; i++)
      this->words[i] = row.read<u16>(2 * i * block_bytes + offset) |
                       u32(row.read<u16>((2 * i + 1) * block_bytes + offset)) << 16;
  }

  DEVICE u32 of(int group) const {
    const int block = group / (STRIP_GROUPS / BLOCKS);
    return pair_repeat(this->words[block / 2], block % 2);
  }
};

using GroupHalves = BlockHalves<STRIP_GROUPS>;  // for formats whose blocks are 32 columns
