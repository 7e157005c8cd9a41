// How a weight matrix lies in GPU memory, and the parts from which formats.cuh builds its decoders.
//
// A matrix is cut into strips of 8 rows by 256 columns, stored one row of strips after another and padded
// with zeros. A warp reads a strip whole. Lane l holds row l / 4 and, of each group of 32 columns, the
// chunk of 8 that starts at column 8 * (l % 4). That is an `mma` operand whose columns are permuted in a
// way that lets the other operand be read as plain 16-byte runs.
//
// A strip has the same bits as the file's blocks, in another order: a list of fields, each laid out so that
// the warp reads it in coalesced vectors.
#pragma once
#include "integers.cuh"

constexpr int STRIP_ROWS = 8;
constexpr int STRIP_COLUMNS = 256;
constexpr int ROW_LANES = WARP / STRIP_ROWS;
constexpr int GROUP_COLUMNS = ROW_LANES * CHUNK;
constexpr int STRIP_GROUPS = STRIP_COLUMNS / GROUP_COLUMNS;
constexpr int GROUP_TOKENS = 8;

// Adds one group of columns of two strips times GROUP_TOKENS tokens. A lane gives the chunk of token l / 4,
// and has the sums of its upper row, then of its lower row, for tokens 2 * (l % 4) and the next.
DEVICE void multiply_group(float (&sums)[4], uint4 upper, uint4 lower, uint4 tokens) {
  mma(sums, upper.x, lower.x, upper.y, lower.y, tokens.x, tokens.y);
  mma(sums, upper.z, lower.z, upper.w, lower.w, tokens.z, tokens.w);
}

// A lane's copy of WORDS words that SHARERS neighbouring lanes have in common.
template <int WORDS, int SHARERS>
struct Field {
  static constexpr int OWNERS = WARP / SHARERS;
  static constexpr int BYTES = OWNERS * WORDS * 4;
  u32 words[WORDS];

  DEVICE u32& operator[](int index) { return words[index]; }
  DEVICE u32 operator[](int index) const { return words[index]; }

  DEVICE void load(const u8* field, int lane) {
    if constexpr (WORDS == 2) {
      const uint2 v = load_once(reinterpret_cast<const uint2*>(field) + lane / SHARERS);
      words[0] = v.x, words[1] = v.y;
    } else {
#pragma unroll
      for (int i = 0; i < WORDS; i += 4) {
        const uint4 v = load_once(reinterpret_cast<const uint4*>(field) + i / 4 * OWNERS + lane / SHARERS);
        words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
      }
    }
  }

  DEVICE void store(u8* field, int lane) const {
    if (lane % SHARERS) return;
    if constexpr (WORDS == 2) {
      reinterpret_cast<uint2*>(field)[lane / SHARERS] = {words[0], words[1]};
    } else {
#pragma unroll
      for (int i = 0; i < WORDS; i += 4)
        reinterpret_cast<uint4*>(field)[i / 4 * OWNERS + lane / SHARERS] = {words[i], words[i + 1],
                                                                            words[i + 2], words[i + 3]};
    }
  }
};

template <int WORDS>
using LaneField = Field<WORDS, 1>;

template <int WORDS>
using RowField = Field<WORDS, ROW_LANES>;

// One float16 for each row.
struct RowHalf {
  static constexpr int BYTES = STRIP_ROWS * 2;
  u32 bits;

  DEVICE void load(const u8* field, int lane) {
    bits = load_once(reinterpret_cast<const u16*>(field) + lane / ROW_LANES);
  }

  DEVICE void store(u8* field, int lane) const {
    if (lane % ROW_LANES == 0) reinterpret_cast<u16*>(field)[lane / ROW_LANES] = bits;
  }
};

template <class Format>
DEVICE void load_strip(Format& share, const u8* strip, int lane) {
  share.each_field([&](auto& field) { field.load(strip, lane), strip += field.BYTES; });
}

template <class Format>
DEVICE void store_strip(Format& share, u8* strip, int lane) {
  share.each_field([&](auto& field) { field.store(strip, lane), strip += field.BYTES; });
}

// The file's bytes for one row of a strip. Beyond the matrix they read as zero, which decodes to zero.
struct FileRow {
  const u8* bytes;
  int size;
  int first_column;  // of this lane's chunk in group 0
  bool whole;        // known when compiling, so that `size` need not be checked

  template <class T>
  DEVICE T read(int offset) const {
    return whole || offset < size ? at<T>(bytes + offset) : T{};
  }

  // Eight bytes of a block whose fields are aligned to ALIGNMENT, which is 2 at the least.
  template <int ALIGNMENT>
  DEVICE uint2 eight_bytes(int offset) const {
    if constexpr (ALIGNMENT % 8 == 0) return read<uint2>(offset);
    if (!whole && offset >= size) return {};
    const int skew = (reinterpret_cast<u64>(bytes) + offset) & 2;
    const u8* aligned = bytes + offset - skew;
    const u32 middle = at<u32>(aligned + 4), order = skew ? 0x5432 : 0x3210;
    return {__byte_perm(at<u32>(aligned), middle, order),
            __byte_perm(middle, skew ? at<u32>(aligned + 8) : 0, order)};
  }
};

// From a chunk's eight bytes, its low and its high nibbles, each with pair p at bit 4p of the half words.
DEVICE void split_nibbles(uint2 bytes, u32& low, u32& high) {
  constexpr u32 LOW_NIBBLES = 0x0f0f0f0f;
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

  // A chunk's codes less OFFSET, exactly.
  template <int OFFSET>
  DEVICE uint4 chunk(int group) const {
    u32 pairs[4];
#pragma unroll
    for (int q = 0; q < 2; q++) {
      const u32 nibbles = low[group] >> 8 * q;
      u32 even = and_or(nibbles, 0x0f * BOTH, PAIR_1024), odd = and_or(nibbles, 0xf0 * BOTH, PAIR_1024);
      if constexpr (HIGH_BITS > 0) {
        const int position = 8 * q + group % WORD_GROUPS * HIGH_BITS;
        const u32 word = high[group / WORD_GROUPS];
        const u32 bits = position < 4 ? word << (4 - position) : word >> (position - 4);
        even = and_or(bits, (HIGH_MASK << 4) * BOTH, even), odd = and_or(bits, (HIGH_MASK << 8) * BOTH, odd);
      }
      pairs[2 * q] = pair_add(even, PAIR_MINUS_1024 + OFFSET * BOTH);
      pairs[2 * q + 1] = pair_fma(odd, PAIR_SIXTEENTH, PAIR_MINUS_64 + 16 * OFFSET * BOTH);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

// One float16 for each group of a row, for formats whose blocks are 32 columns.
struct GroupHalves : RowField<STRIP_GROUPS / 2> {
  DEVICE void gather(const FileRow& row, int offset, int block_bytes) {
#pragma unroll
    for (int i = 0; i < STRIP_GROUPS / 2; i++)
      words[i] = row.read<u16>(2 * i * block_bytes + offset) |
                 u32(row.read<u16>((2 * i + 1) * block_bytes + offset)) << 16;
  }

  DEVICE u32 of(int group) const { return pair_repeat(words[group / 2], group % 2); }
};
