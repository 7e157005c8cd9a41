// Decoders of floating-point weights, from 32 bits down to 4. formats.cuh says what a decoder is.
#pragma once
#include "codes.cuh"

// Tensor cores take float16, so all three plain formats are stored as that.
template <int ELEMENT_BYTES>
struct Plain : Sized<STRIP_COLUMNS * ELEMENT_BYTES, STRIP_COLUMNS * 2> {
  LaneField<STRIP_GROUPS * 4> pairs;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    visit(pairs);
  }

  // `chunk_at` returns the chunk at a byte offset of the row.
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

// An E4M3 value's bits, moved into a float16's exponent and mantissa, read as that value divided by this.
constexpr float E4M3_SHRINKAGE = 256.0f;

DEVICE u32 e4m3_unit(u32 float_bits) {
  const float unit = __uint_as_float(float_bits) * E4M3_SHRINKAGE;
  return to_pair(unit, unit);
}

// Blocks of 64: a float32 scale and E4M3 codes. A word here has columns 0, 2, 1, 3.
struct FP8 : Sized<4 * 68> {
  static constexpr int BLOCK_BYTES = 68, CODES_AT = 4;
  LaneField<STRIP_GROUPS * 2> codes;
  RowField<4> scales;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    visit(codes), visit(scales);
  }

  DEVICE void gather(const FileRow& row) {
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group++) {
      const int block = group / 2 * BLOCK_BYTES;
      const uint2 v = row.eight_bytes<4>(block + CODES_AT + group % 2 * GROUP_COLUMNS + row.first_column);
      codes[2 * group] = __byte_perm(v.x, 0, 0x3120), codes[2 * group + 1] = __byte_perm(v.y, 0, 0x3120);
      scales[group / 2] = row.read<u32>(block);
    }
  }

  static DEVICE u32 odd_bytes(u32 word) { return and_or(word, PAIR_SIGNS, word >> 1 & 0x3f80 * BOTH); }

  DEVICE uint4 decode(int group) const {
    const u32 a = codes[2 * group], b = codes[2 * group + 1];
    return scale_chunk({odd_bytes(a << 8), odd_bytes(a), odd_bytes(b << 8), odd_bytes(b)},
                       e4m3_unit(scales[group / 2]));
  }
};

// Blocks of 32: a power of two and E2M1 codes.
struct MXFP4 : Sized<STRIP_GROUPS * 17> {
  static constexpr int BLOCK_BYTES = 17;
  TableCodes codes;
  RowField<2> scales;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    visit(codes), visit(scales);
  }

  DEVICE void gather(const FileRow& row) {
    codes.gather<BLOCK_BYTES>(row, 1);
    scales = {};
#pragma unroll
    for (int group = 0; group < STRIP_GROUPS; group++)
      scales[group / 4] |= u32(row.read<u8>(group * BLOCK_BYTES)) << group % 4 * 8;
  }

  // Returns the scale whose byte is at bit `from` of `word`.
  static DEVICE float power(u32 word, int from) {
    constexpr int EXPONENT_AT = 23;
    return fminf(__uint_as_float(moved(word, from, EXPONENT_AT) & INFINITY_BITS), HALF_MAX);
  }

  DEVICE uint4 decode(int group) const {
    const u32 word = scales[group / 4];
    const u32 two_scales = to_pair(power(word, (group & 2) * 8), power(word, (group % 4 | 1) * 8));
    return scale_chunk(codes.e2m1_chunk(group), pair_repeat(two_scales, group % 2));
  }
};

// MXFP4 as `Blockwise` reads it from a stack. Integer instructions limit its speed, so it uses no table. A
// code's sign, exponent and mantissa bits, moved to their places in a float16, give its value over 2^14.
// That makes 0.5 a subnormal, so nothing that takes these values may flush subnormals to zero.
struct Mxfp4Blocks : Sized<MXFP4::FILE_BYTES> {
  static constexpr float SHRINKAGE = 16384;
  uint2 halves[2][2];  // In each word, the bytes of the second and the third column have changed places.
  float scales[2];

  DEVICE void gather(const FileRow& row) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const OwnBlock<MXFP4::BLOCK_BYTES, 0x3120> block(row, i);
      halves[i][0] = block.nibbles(0), halves[i][1] = block.nibbles(1);
      scales[i] = MXFP4::power(block.scales(), 24);
    }
  }

  // Gives a chunk's values without their scale, and divided by SHRINKAGE.
  DEVICE uint4 shrunk(int group) const {
    constexpr u32 CODE_BITS = 0x8e00 * BOTH;
    const auto bytes = [&](u32 word) {
      return group & 2 ? select_bits(word, BYTE_SIGNS, word >> 3)
                       : select_bits(word << 4, BYTE_SIGNS, word << 1);
    };
    const u32 a = bytes(halves[group / 4][group % 2].x), b = bytes(halves[group / 4][group % 2].y);
    return {a << 8 & CODE_BITS, a & CODE_BITS, b << 8 & CODE_BITS, b & CODE_BITS};
  }

  DEVICE uint4 decode(int group) const {
    const uint4 values = scale_chunk(shrunk(group), to_pair(SHRINKAGE, SHRINKAGE));
    return scale_chunk(values, pair_repeat(to_pair(scales[0], scales[1]), group / 4));
  }
};

// The same for rows of an even number of blocks. A lane takes two neighbours, which three vectors hold, and
// so needs under a third of the loads.
struct Mxfp4Pairs : Mxfp4Blocks {
  DEVICE void gather(const FileRow& row) {
    constexpr int PAIR_BYTES = 2 * MXFP4::BLOCK_BYTES, VECTORS = 3;
    const int offset = own_chunk() * PAIR_BYTES;
    const bool present = row.whole || offset < row.size;
    const u8* start = row.bytes + (present ? offset : 0);
    const u32 skew = reinterpret_cast<u64>(start) % sizeof(uint4);  // It is even.
    u32 words[4 * VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
      const uint4 vector = at<uint4>(start - skew + i * sizeof(uint4));
      words[4 * i] = vector.x, words[4 * i + 1] = vector.y;
      words[4 * i + 2] = vector.z, words[4 * i + 3] = vector.w;
    }
#pragma unroll
    for (int i = 0; i < 10; i++) words[i] = skew & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 9; i++) words[i] = skew & 4 ? words[i + 1] : words[i];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const u32 order = 0x3120 + 0x1111 * (skew % 4 + 1 + i), *own = words + 4 * i;
      halves[i][0] = {pick_bytes(own[0], own[1], order), pick_bytes(own[1], own[2], order)};
      halves[i][1] = {pick_bytes(own[2], own[3], order), pick_bytes(own[3], own[4], order)};
      scales[i] = MXFP4::power(present ? pick_bytes(0, own[0], order) : 0, 24);
    }
  }
};

// A part of 64 columns has an unsigned E4M3 scale for each 16, and E2M1 codes. A strip's row has UNITS
// blocks, each starting with a float32 factor for its scales. With UNITS of 0 there is no such factor.
template <int UNITS>
struct Nvfp4 : Sized<4 * 36 + 4 * UNITS> {
  static constexpr int PARTS = 4, PART_BYTES = 36, CODES_AT = 4;
  TableCodes codes;
  RowField<PARTS> scales;
  RowField<UNITS ? UNITS : 1> units;

  template <class Visit>
  DEVICE void each_field(Visit visit) {
    visit(codes), visit(scales);
    if constexpr (UNITS > 0) visit(units);
  }

  static DEVICE int unit_of(int part) { return part * UNITS / PARTS; }
  DEVICE u32 unit_bits(int part) const { return UNITS ? units[unit_of(part)] : __float_as_uint(1.0f); }

  // ggml ignores a scale's sign, and takes the code for NaN as zero.
  static DEVICE u32 cleaned(u32 four) {
    const u32 magnitudes = four & ~BYTE_SIGNS, nan = (magnitudes + 0x01010101) & ~four & BYTE_SIGNS;
    return magnitudes & ~(nan - (nan >> 7));
  }

  DEVICE void gather(const FileRow& row) {
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      const int start = part * PART_BYTES + (UNITS ? 4 * unit_of(part) + 4 : 0);
      if (UNITS == PARTS || (UNITS && part == 0)) units[unit_of(part)] = row.read<u32>(start - 4);
      scales[part] = cleaned(row.read<u32>(start));
#pragma unroll
      for (int i = 0; i < 2; i++)
        codes.set(2 * part + i, row.eight_bytes<4>(start + CODES_AT + 16 * i + 8 * own_half()),
                  own_chunk() % 2);
    }
  }

  DEVICE uint4 decode(int group) const {
    const u32 shrunk = __byte_perm(scales[group / 2], 0, own_half() ? 0x4341 : 0x4240) << 7;
    const u32 two_scales = pair_multiply(shrunk, e4m3_unit(unit_bits(group / 2)));
    return scale_chunk(codes.e2m1_chunk(group), pair_repeat(two_scales, group % 2));
  }
};

using NVFP4 = Nvfp4<0>;
using NVFP4_64 = Nvfp4<4>;
using NVFP4_256 = Nvfp4<1>;
