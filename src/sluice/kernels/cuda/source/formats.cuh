// One decoder a weight format, named as in quant/formats.py. An object is one lane's share of a strip.
//
//   FILE_BYTES    of 256 columns of one row, in the file
//   STRIP_BYTES   of a strip, in GPU memory
//   each_field    visits the fields in the order they are stored
//   gather        fills the fields from the file's blocks: at load for a matrix, and at every use for a stack
//   decode        gives the lane's chunk of one group as float16
#pragma once
#include "strip.cuh"

template <int ROW_BYTES, int STORED_ROW_BYTES = ROW_BYTES>
struct Sized {
  static constexpr int FILE_BYTES = ROW_BYTES;
  static constexpr int STRIP_BYTES = STRIP_ROWS * STORED_ROW_BYTES;
};

// Tensor cores take float16, so all three plain formats are stored as that.
template <int ELEMENT_BYTES>
struct Plain : Sized<STRIP_COLUMNS * ELEMENT_BYTES, STRIP_COLUMNS * 2> {
  LaneField<STRIP_GROUPS * 4> pairs;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    visit(pairs);
  }

  // `chunk_at` gives the chunk at a byte of the row.
  template <class ChunkAt>
  DEVICE void gather_chunks(const FileRow& row, ChunkAt chunk_at) {
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group++) {
      const uint4 v = chunk_at((group * GROUP_COLUMNS + row.first_column) * ELEMENT_BYTES);
      pairs[4 * group] = v.x, pairs[4 * group + 1] = v.y, pairs[4 * group + 2] = v.z,
                pairs[4 * group + 3] = v.w;
    }
  }

  DEVICE uint4 decode(int group) const {
    return {pairs[4 * group], pairs[4 * group + 1], pairs[4 * group + 2], pairs[4 * group + 3]};
  }
};

struct F16 : Plain<2> {
  DEVICE void gather(const FileRow& row) {
    gather_chunks(row, [&](int offset) { return row.read<uint4>(offset); });
  }
};

struct BF16 : Plain<2> {
  static DEVICE u32 narrowed(u32 two) {
    return to_saturated_pair(__uint_as_float(two << 16), __uint_as_float(two & 0xffff0000));
  }

  DEVICE void gather(const FileRow& row) {
    gather_chunks(row, [&](int offset) {
      const uint4 v = row.read<uint4>(offset);
      return uint4{narrowed(v.x), narrowed(v.y), narrowed(v.z), narrowed(v.w)};
    });
  }
};

struct F32 : Plain<4> {
  DEVICE void gather(const FileRow& row) {
    gather_chunks(row, [&](int offset) {
      const float4 a = row.read<float4>(offset), b = row.read<float4>(offset + sizeof(float4));
      return Chunk{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}}.pairs();
    });
  }
};

constexpr u32 BYTE_SIGNS = 0x80808080;  // flipping them adds 128 to signed bytes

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

  DEVICE uint4 decode(int group) const {
    if constexpr (HAS_MINIMUM)
      return scale_chunk(codes.template chunk<0>(group), scales.of(group), minimums.of(group));
    else return scale_chunk(codes.template chunk<1 << (BITS - 1)>(group), scales.of(group));
  }
};

using Q4_0 = SmallBlocks<4, false, 18>;
using Q5_0 = SmallBlocks<5, false, 22>;
using Q5_1 = SmallBlocks<5, true, 24>;

// Blocks of 256: two float16 units, then a 6-bit scale and minimum for each group, in those units.
template <int BITS, int BLOCK_BYTES>
struct ScaledGroups : Sized<BLOCK_BYTES> {
  static constexpr int HIGH_AT = 16, LOW_AT = BLOCK_BYTES - 128;
  Codes<BITS> codes;
  RowField<4> header;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    codes.each_field(visit), visit(header);
  }

  DEVICE void gather(const FileRow& row) {
    const uint4 v = row.read<uint4>(0);
    header = {{v.x, v.y, v.z, v.w}};
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group += 2)
      split_nibbles(row.read<uint2>(LOW_AT + group / 2 * GROUP_COLUMNS + row.first_column), codes.low[group],
                    codes.low[group + 1]);
    if constexpr (BITS == 5)
      split_nibbles(row.read<uint2>(HIGH_AT + row.first_column), codes.high[0], codes.high[1]);
  }

  // The group's scale (kind 0) or negated minimum (kind 1), twice.
  DEVICE u32 factor(int kind, int group) const {
    const u32 first_four = header[1 + kind];
    const u32 bytes = group < 4 ? first_four & 0x3f3f3f3f
                                : and_or(header[3] >> 4 * kind, 0x0f0f0f0f, first_four >> 2 & 0x30303030);
    const u32 unit = pair_repeat(header[0] ^ (PAIR_SIGNS << 16), kind);
    return pair_repeat(
        pair_fma(biased_bytes(bytes, group / 2 % 2), unit, pair_multiply(unit, PAIR_MINUS_1024)), group % 2);
  }

  DEVICE uint4 decode(int group) const {
    return scale_chunk(codes.template chunk<0>(group), factor(0, group), factor(1, group));
  }
};

using Q4_K = ScaledGroups<4, 144>;
using Q5_K = ScaledGroups<5, 176>;

// Blocks of 256 with a signed byte scale for every 16 columns, which two lanes share.
struct Q6_K : Sized<210> {
  static constexpr int HIGH_AT = 128, SCALES_AT = 192, UNIT_AT = 208;
  Codes<6> codes;
  Field<2, 2> scales;
  RowHalf unit;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    codes.each_field(visit), visit(scales), visit(unit);
  }

  DEVICE void gather(const FileRow& row) {
    unit.bits = row.read<u16>(UNIT_AT);
#pragma unroll
    for (int part = 0; part < 2; part++) {  // of four groups
      const uint2 both = row.eight_bytes<2>(SCALES_AT + part * 8);
      scales[part] = __byte_perm(both.x, both.y, row.first_column < 16 ? 0x6420 : 0x7531) ^ BYTE_SIGNS;
#pragma unroll
      for (int i = 0; i < 2; i++)
        split_nibbles(row.eight_bytes<2>((2 * part + i) * GROUP_COLUMNS + row.first_column),
                      codes.low[4 * part + i], codes.low[4 * part + i + 2]);
      split_nibbles(row.eight_bytes<2>(HIGH_AT + part * GROUP_COLUMNS + row.first_column),
                    codes.high[2 * part], codes.high[2 * part + 1]);
    }
  }

  DEVICE uint4 decode(int group) const {
    const u32 two_scales =
        pair_multiply(bytes_to_pair<128>(scales[group / 4], group / 2 % 2), pair_repeat(unit.bits, 0));
    return scale_chunk(codes.chunk<32>(group), pair_repeat(two_scales, group % 2));
  }
};
