// Decoders of evenly spaced codes with one scale a block. formats.cuh says what a decoder is.
#pragma once
#include "codes.cuh"

struct Q8_0 : Sized<STRIP_GROUPS * 34> {
  static constexpr int BLOCK_BYTES = 34, CODES_AT = 2;
  LaneField<STRIP_GROUPS * 2> codes;
  GroupHalves scales;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    visit(codes), visit(scales);
  }

  DEVICE void gather(const FileRow& row) {
    scales.gather(row, 0, BLOCK_BYTES);
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group++) {
      const uint2 v = row.eight_bytes<2>(group * BLOCK_BYTES + CODES_AT + row.first_column);
      codes[2 * group] = v.x ^ BYTE_SIGNS, codes[2 * group + 1] = v.y ^ BYTE_SIGNS;
    }
  }

  DEVICE uint4 decode(int group) const {
    const u32 a = codes[2 * group], b = codes[2 * group + 1];
    return scale_chunk({bytes_to_pair<128>(a, 0), bytes_to_pair<128>(a, 1), bytes_to_pair<128>(b, 0),
                        bytes_to_pair<128>(b, 1)},
                       scales.of(group));
  }
};

// Swaps the bits that `mask` picks with those `distance` above them.
DEVICE u32 swap_bits(u32 word, u32 mask, int distance) {
  const u32 differing = (word ^ word >> distance) & mask;
  return word ^ differing ^ differing << distance;
}

// Blocks of 32: a scale, a minimum unless the codes are centred, the fifth bits if any, and the nibbles.
template <int BITS, bool HAS_MINIMUM, int BLOCK_BYTES>
struct SmallBlocks : Sized<STRIP_GROUPS * BLOCK_BYTES> {
  static constexpr int HIGH_AT = HAS_MINIMUM ? 4 : 2, LOW_AT = BLOCK_BYTES - 16;
  Codes<BITS> codes;
  GroupHalves scales, minimums;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    codes.each_field(visit), visit(scales);
    if constexpr (HAS_MINIMUM) visit(minimums);
  }

  DEVICE void gather(const FileRow& row) {
    scales.gather(row, 0, BLOCK_BYTES);
    if constexpr (HAS_MINIMUM) minimums.gather(row, 2, BLOCK_BYTES);
    codes.high = {};
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group++) {
      const int block = group * BLOCK_BYTES;
      u32 first_half, second_half;
      split_nibbles(row.eight_bytes<BLOCK_BYTES>(block + LOW_AT + row.first_column % 16), first_half,
                    second_half);
      codes.low[group] = row.first_column < 16 ? first_half : second_half;
      if constexpr (BITS == 5) {
        // Odd columns' bits go to the upper half word, and then all move from two bits apart to four.
        u32 bits = row.read<u8>(block + HIGH_AT + row.first_column / CHUNK);
        bits = (bits | bits << 15) & 0x55 * BOTH;
        bits = (bits | bits << 4) & 0x0505 * BOTH;
        codes.high[group / 4] |= ((bits | bits << 2) & 0x1111 * BOTH) << group % 4;
      }
    }
  }

  DEVICE void gather_blocks(const FileRow& row) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const OwnBlock<BLOCK_BYTES> block(row, i);
      scales[2 * i] = scales[2 * i + 1] = pair_repeat(block.scales(), !HAS_MINIMUM);
      if constexpr (HAS_MINIMUM) minimums[2 * i] = minimums[2 * i + 1] = pair_repeat(block.scales(), 1);
      split_nibbles(block.nibbles(0), codes.low[4 * i], codes.low[4 * i + 2]);
      split_nibbles(block.nibbles(1), codes.low[4 * i + 1], codes.low[4 * i + 3]);
      if constexpr (BITS == 5) {  // Member m of pair p of chunk c moves from bit 8c + 2p + m to 16m + 4p + c.
        const u32 bits = swap_bits(swap_bits(block.words[1], 0xaaaa, 15), 0x00f000f0, 4);
        codes.high[i] = swap_bits(swap_bits(bits, 0x0c0c0c0c, 2), 0x22222222, 1);
      }
    }
  }

  DEVICE uint4 decode(int group) const {
    if constexpr (HAS_MINIMUM)
      return scale_chunk(codes.template chunk<0>(group), scales.of(group), minimums.of(group));
    else return scale_chunk(codes.template chunk<1 << (BITS - 1)>(group), scales.of(group));
  }
};

using Q4_0 = SmallBlocks<4, false, 18>;
using Q4_1 = SmallBlocks<4, true, 20>;
using Q5_0 = SmallBlocks<5, false, 22>;
using Q5_1 = SmallBlocks<5, true, 24>;

// Blocks of 18 bytes: a scale, then codes of one or two bits in the order of their columns. A word here has a
// lane's codes of one block, with those of even columns in its lower half and their neighbours' in the upper.
template <int BITS>
struct NarrowBlocks : Sized<2 * BITS * 18> {
  static constexpr int BLOCK_BYTES = 18, CODES_AT = 2, BLOCKS = 2 * BITS;
  static constexpr int BLOCK_GROUPS = STRIP_GROUPS / BLOCKS;
  LaneField<BLOCKS> codes;
  BlockHalves<BLOCKS> scales;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    visit(codes), visit(scales);
  }

  DEVICE void gather(const FileRow& row) {
    scales.gather(row, 0, BLOCK_BYTES);
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      u32 chunks = 0;
#pragma unroll
      for (int group = 0; group < BLOCK_GROUPS; group++) {
        const int chunk = group * ROW_LANES + row.first_column / CHUNK;
        const int offset = block * BLOCK_BYTES + CODES_AT + chunk * BITS;
        chunks |= u32(BITS == 1 ? row.read<u8>(offset) : row.read<u16>(offset)) << group * CHUNK * BITS;
      }
      codes[block] = swap_bits(chunks, BITS == 1 ? 0xaaaa : 0xcccc, 16 - BITS);
    }
  }
};

// A weight is its block's scale if its bit is set, and otherwise the scale's negative.
struct Q1_0 : NarrowBlocks<1> {
  DEVICE uint4 decode(int group) const {
    constexpr int SIGN_AT = 15;
    const u32 word = codes[group / BLOCK_GROUPS], negative = scales.of(group) ^ PAIR_SIGNS;
    const int first = group % 2 * 8 + group / 2 % 2;
    const auto pair = [&](int p) { return negative ^ (moved(word, first + 2 * p, SIGN_AT) & PAIR_SIGNS); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

struct Q2_0 : NarrowBlocks<2> {
  DEVICE uint4 decode(int group) const {
    const u32 word = codes[group / BLOCK_GROUPS];
    const auto pair = [&](int p) {
      const int place = p % 2 * 4 + group % 2 * 2;
      return codes_at<1>(and_or(word >> p / 2 * 8, (3 << place) * BOTH, PAIR_1024), place);
    };
    return scale_chunk({pair(0), pair(1), pair(2), pair(3)}, scales.of(group));
  }
};

// Blocks of 128: a scale, a zero, and nibbles for two groups at a time.
struct INT4 : Sized<2 * 68> {
  static constexpr int BLOCK_BYTES = 68, BLOCK_GROUPS = 4, CODES_AT = 4;
  Codes<4> codes;
  RowField<2> headers;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    codes.each_field(visit), visit(headers);
  }

  DEVICE void gather(const FileRow& row) {
    headers = {{row.read<u32>(0), row.read<u32>(BLOCK_BYTES)}};
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group += 2) {
      const int run = group / BLOCK_GROUPS * BLOCK_BYTES + CODES_AT + group / 2 % 2 * GROUP_COLUMNS;
      split_nibbles(row.eight_bytes<4>(run + row.first_column), codes.low[group], codes.low[group + 1]);
    }
  }

  DEVICE uint4 decode(int group) const {
    const u32 header = headers[group / BLOCK_GROUPS], scale = pair_repeat(header, 0);
    return scale_chunk(codes.chunk<0>(group), scale,
                       pair_multiply(scale, pair_repeat(header ^ PAIR_SIGNS, 1)));
  }
};

struct TQ2_0 : Sized<66> {
  NarrowCodes<2> codes;
  RowHalf scale;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    codes.each_field(visit), visit(scale);
  }

  DEVICE void gather(const FileRow& row) { codes.gather<2>(row, 0), scale.bits = row.read<u16>(64); }

  DEVICE uint4 decode(int group) const {
    return scale_chunk(codes.chunk<1>(group), pair_repeat(scale.bits, 0));
  }
};

// A byte is a fraction of 256, whose digits in base 3 are the codes of columns a run apart. The runs are 32
// bytes of five digits, 16 bytes of five, and 4 bytes of four.
struct TQ1_0 : Sized<54> {
  static constexpr int MIDDLE_AT = 32, LAST_AT = 48, SCALE_AT = 52, FIRST_GROUPS = 5;
  LaneField<2> first;
  RowField<4> middle;
  RowField<1> last;
  RowHalf scale;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    visit(first), visit(middle), visit(last), visit(scale);
  }

  DEVICE void gather(const FileRow& row) {
    const uint2 own = row.eight_bytes<2>(row.first_column);
    const uint2 a = row.eight_bytes<2>(MIDDLE_AT), b = row.eight_bytes<2>(MIDDLE_AT + 8);
    first = {{own.x, own.y}}, middle = {{a.x, a.y, b.x, b.y}};
    last[0] = row.four_bytes(LAST_AT), scale.bits = row.read<u16>(SCALE_AT);
  }

  // Decodes the base-3 digit of each of two bytes that multiplying by `power`, a power of 3, brings to the
  // top.
  DEVICE u32 weights(u32 bytes, int index, u32 power) const {
    const u32 fractions = __byte_perm(bytes, 0, index ? 0x4342 : 0x4140) * power & 0xff * BOTH;
    const u32 digits = __byte_perm(3 * fractions, PAIR_1024, 0x5351);
    return pair_multiply(pair_add(digits, PAIR_MINUS_1024 + BOTH), pair_repeat(scale.bits, 0));
  }

  DEVICE uint4 decode(int group) const {
    constexpr u32 POWERS[STRIP_GROUPS] = {1, 3, 9, 27, 81, 1, 9, 81};
    u32 a = first[0], b = first[1], a_power = POWERS[group], b_power = a_power;
    if (group >= FIRST_GROUPS) {
      const bool odd = own_chunk() % 2;
      a = odd ? middle[2] : middle[0], b = odd ? middle[3] : middle[1];
      if (own_half() && group < STRIP_GROUPS - 1) b_power = a_power *= 3;
      else if (own_half()) a = b = last[0], a_power = odd ? 9 : 1, b_power = 3 * a_power;
    }
    return {weights(a, 0, a_power), weights(a, 1, a_power), weights(b, 0, b_power), weights(b, 1, b_power)};
  }
};
