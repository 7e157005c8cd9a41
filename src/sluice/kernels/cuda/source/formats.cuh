// One decoder a weight format, named as in quant/formats.py. An object is one lane's share of a strip.
//
//   FILE_BYTES    of 256 columns of one row, in the file
//   STRIP_BYTES   of a strip, in GPU memory
//   each_field    visits the fields in the order they are stored
//   gather        fills the fields from the file's blocks, once, at load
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

  template <class PairAt>
  DEVICE void gather_pairs(const FileRow& row, PairAt pair_at) {
#pragma unroll
    for (int i = 0; i < STRIP_GROUPS * 4; i++)
      pairs[i] = pair_at(row.column(i / 4, i % 4 * 2) * ELEMENT_BYTES);
  }

  DEVICE uint4 decode(int group) const {
    return {pairs[4 * group], pairs[4 * group + 1], pairs[4 * group + 2], pairs[4 * group + 3]};
  }
};

struct F16 : Plain<2> {
  DEVICE void gather(const FileRow& row) {
    gather_pairs(row, [&](int offset) { return row.four_bytes(offset); });
  }
};

struct BF16 : Plain<2> {
  DEVICE void gather(const FileRow& row) {
    gather_pairs(row, [&](int offset) {
      return to_saturated_pair(__uint_as_float(row.two_bytes(offset) << 16),
                               __uint_as_float(row.two_bytes(offset + 2) << 16));
    });
  }
};

struct F32 : Plain<4> {
  DEVICE void gather(const FileRow& row) {
    gather_pairs(row, [&](int offset) {
      return to_saturated_pair(__uint_as_float(row.four_bytes(offset)),
                               __uint_as_float(row.four_bytes(offset + 4)));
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
    for (int i = 0; i < STRIP_GROUPS * 2; i++)
      codes[i] = row.four_bytes(i / 2 * BLOCK_BYTES + CODES_AT + row.first_column + i % 2 * 4) ^ BYTE_SIGNS;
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
    codes.gather(row, [&](int column) {
      const int block = column / 32 * BLOCK_BYTES, i = column % 32;
      const u32 nibble = row.byte(block + LOW_AT + i % 16) >> i / 16 * 4 & 15;
      return BITS == 4 ? nibble : nibble | (row.byte(block + HIGH_AT + i / 8) >> i % 8 & 1) << 4;
    });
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
#pragma unroll
    for (int i = 0; i < 4; i++) header[i] = row.four_bytes(4 * i);
    codes.gather(row, [&](int column) {
      const int group = column / 32, i = column % 32;
      const u32 nibble = row.byte(LOW_AT + group / 2 * 32 + i) >> group % 2 * 4 & 15;
      return BITS == 4 ? nibble : nibble | (row.byte(HIGH_AT + i) >> group & 1) << 4;
    });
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
    unit.bits = row.two_bytes(UNIT_AT);
    scales = {{BYTE_SIGNS, BYTE_SIGNS}};
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group++)
      scales[group / 4] ^= row.byte(SCALES_AT + row.column(group, 0) / 16) << group % 4 * 8;
    codes.gather(row, [&](int column) {
      const int part = column / 128, i = column % 128;
      return (row.byte(part * 64 + i % 64) >> i / 64 * 4 & 15) |
             (row.byte(HIGH_AT + part * 32 + i % 32) >> i / 32 * 2 & 3) << 4;
    });
  }

  DEVICE uint4 decode(int group) const {
    const u32 two_scales =
        pair_multiply(bytes_to_pair<128>(scales[group / 4], group / 2 % 2), pair_repeat(unit.bits, 0));
    return scale_chunk(codes.chunk<32>(group), pair_repeat(two_scales, group % 2));
  }
};
