// One decoder a weight format, reading the file's own block layout.
//
// A float format loads kLanes neighbouring weights of one row. A quantized format decodes the same block of
// kLanes rows at once, a row to a lane, and hands `emit` the block's groups in order.
#pragma once

#include "kernels/common.h"

namespace sluice::SLUICE_ISA {

struct F32 {
  static constexpr int kBytes = 4;
  static SLUICE_INLINE Floats decode(const uint8_t* from) { return as_floats(load_ints(from)); }
};

struct F16 {
  static constexpr int kBytes = 2;
  static SLUICE_INLINE Floats decode(const uint8_t* from) { return load_halves(from); }
};

struct BF16 {
  static constexpr int kBytes = 2;
  static SLUICE_INLINE Floats decode(const uint8_t* from) { return as_floats(shift_left(load_shorts(from), 16)); }
};

// One block of each of kLanes rows.
struct Blocks {
  const uint8_t* first;
  size_t row_bytes;

  // `Count` 32-bit words, a multiple of 4, from byte `offset` of each block.
  template <int Count>
  SLUICE_INLINE void read(int offset, Ints (&words)[Count]) const {
    SLUICE_UNROLL
    for (int word = 0; word < Count; word += 4) load_across(first + offset + 4 * word, row_bytes, words + word);
  }
};

// 16 or 32 weights that share a scale, one code a byte: `scale * (code - Zero)`.
// Codes have `Bits` bits, and are signed only if that is 8.
template <int Size, int Bits, int Zero>
struct ScaledGroup {
  static constexpr int kSize = Size, kWords = Size / 4, kBits = Bits;
  static constexpr bool kSigned = Bits == 8, kHasOffset = false;
  static constexpr int kZero = Zero + (kSigned ? kSignedCodeBias : 0);
  Ints codes[kWords];
  Floats scale;
};

// `scale * code + offset`.
template <int Size, int Bits>
struct OffsetGroup : ScaledGroup<Size, Bits, 0> {
  static constexpr bool kHasOffset = true;
  Floats offset;
};

// In each byte, the `bits` bits that start at bit `from`, moved to start at bit `to`.
SLUICE_INLINE Ints field(Ints bytes, int from, int bits, int to = 0) {
  const Ints moved = from == to ? bytes : from > to ? shift_right(bytes, from - to) : shift_left(bytes, to - from);
  return bit_and(moved, splat_int(0x01010101u * (((1u << bits) - 1) << to)));
}

SLUICE_INLINE Floats signed_byte(Ints words, int index) {
  return to_floats(shift_right_signed(shift_left(words, 24 - 8 * index), 24));
}

SLUICE_INLINE Floats high_halves(Ints words) { return low_halves(shift_right(words, 16)); }

// 32 codes from 16 bytes: the low nibbles, then the high ones.
SLUICE_INLINE void read_nibbles(Blocks blocks, int offset, Ints (&codes)[8]) {
  Ints packed[4];
  blocks.read(offset, packed);
  SLUICE_UNROLL
  for (int word = 0; word < 8; ++word) codes[word] = field(packed[word % 4], word / 4 * 4, 4);
}

// Bit i of `bits` becomes the fifth bit of code i.
SLUICE_INLINE void add_fifth_bits(Ints bits, Ints (&codes)[8]) {
  constexpr uint32_t kSpread = 1 << 4 | 1 << 11 | 1 << 18 | 1 << 25;  // takes bit b to bit 4 of byte b
  SLUICE_UNROLL
  for (int word = 0; word < 8; ++word) {
    const Ints four = bit_and(shift_right(bits, 4 * word), splat_int(15));
    codes[word] = bit_or(codes[word], field(multiply(four, splat_int(kSpread)), 4, 1, 4));
  }
}

struct Q8_0 {
  static constexpr int kSize = 32, kBytes = 34;
  using Group = ScaledGroup<32, 8, 0>;

  template <class Emit>
  static SLUICE_INLINE void decode(Blocks blocks, const Emit& emit) {
    Ints head[4];
    Group group;
    blocks.read(0, head);
    group.scale = low_halves(head[0]);
    blocks.read(2, group.codes);
    SLUICE_UNROLL
    for (Ints& codes : group.codes) codes = bias_signed_codes(codes);
    emit(0, group);
  }
};

struct Q4_0 {
  static constexpr int kSize = 32, kBytes = 18;
  using Group = ScaledGroup<32, 4, 8>;

  template <class Emit>
  static SLUICE_INLINE void decode(Blocks blocks, const Emit& emit) {
    Ints head[4];
    Group group;
    blocks.read(0, head);
    group.scale = low_halves(head[0]);
    read_nibbles(blocks, 2, group.codes);
    emit(0, group);
  }
};

struct Q5_0 {
  static constexpr int kSize = 32, kBytes = 22;
  using Group = ScaledGroup<32, 5, 16>;

  template <class Emit>
  static SLUICE_INLINE void decode(Blocks blocks, const Emit& emit) {
    Ints head[4];
    Group group;
    blocks.read(0, head);
    group.scale = low_halves(head[0]);
    read_nibbles(blocks, 6, group.codes);
    add_fifth_bits(bit_or(shift_right(head[0], 16), shift_left(head[1], 16)), group.codes);
    emit(0, group);
  }
};

struct Q5_1 {
  static constexpr int kSize = 32, kBytes = 24;
  using Group = OffsetGroup<32, 5>;

  template <class Emit>
  static SLUICE_INLINE void decode(Blocks blocks, const Emit& emit) {
    Ints head[4];
    Group group;
    blocks.read(0, head);
    group.scale = low_halves(head[0]);
    group.offset = high_halves(head[0]);
    read_nibbles(blocks, 8, group.codes);
    add_fifth_bits(head[1], group.codes);
    emit(0, group);
  }
};

// The 16 bytes that open a Q4_K or Q5_K block: two halves, then eight 6-bit scales and minimums.
class ScalesK {
 public:
  SLUICE_INLINE explicit ScalesK(Blocks blocks) {
    Ints head[4];
    blocks.read(0, head);
    scale_unit_ = low_halves(head[0]);
    offset_unit_ = subtract(splat(0), high_halves(head[0]));
    scales_[0] = field(head[1], 0, 6);
    scales_[1] = bit_or(field(head[3], 0, 4), field(head[1], 6, 2, 4));
    minimums_[0] = field(head[2], 0, 6);
    minimums_[1] = bit_or(field(head[3], 4, 4), field(head[2], 6, 2, 4));
  }

  template <class Group>
  SLUICE_INLINE void apply(int index, Group& group) const {
    group.scale = multiply(scale_unit_, signed_byte(scales_[index / 4], index % 4));
    group.offset = multiply(offset_unit_, signed_byte(minimums_[index / 4], index % 4));
  }

 private:
  Floats scale_unit_, offset_unit_;
  Ints scales_[2], minimums_[2];
};

struct Q4_K {
  static constexpr int kSize = 256, kBytes = 144;
  using Group = OffsetGroup<32, 4>;

  template <class Emit>
  static SLUICE_INLINE void decode(Blocks blocks, const Emit& emit) {
    const ScalesK scales(blocks);
    Ints packed[8];
    SLUICE_UNROLL
    for (int index = 0; index < 8; ++index) {
      if (index % 2 == 0) blocks.read(16 + 16 * index, packed);
      Group group;
      SLUICE_UNROLL
      for (int word = 0; word < 8; ++word) group.codes[word] = field(packed[word], index % 2 * 4, 4);
      scales.apply(index, group);
      emit(index, group);
    }
  }
};

struct Q5_K {
  static constexpr int kSize = 256, kBytes = 176;
  using Group = OffsetGroup<32, 5>;

  template <class Emit>
  static SLUICE_INLINE void decode(Blocks blocks, const Emit& emit) {
    const ScalesK scales(blocks);
    Ints high[8], low[8];
    blocks.read(16, high);
    SLUICE_UNROLL
    for (int index = 0; index < 8; ++index) {
      if (index % 2 == 0) blocks.read(48 + 16 * index, low);
      Group group;
      SLUICE_UNROLL
      for (int word = 0; word < 8; ++word) {
        group.codes[word] = bit_or(field(low[word], index % 2 * 4, 4), field(high[word], index, 1, 4));
      }
      scales.apply(index, group);
      emit(index, group);
    }
  }
};

struct Q6_K {
  static constexpr int kSize = 256, kBytes = 210;
  using Group = ScaledGroup<16, 6, 32>;

  template <class Emit>
  static SLUICE_INLINE void decode(Blocks blocks, const Emit& emit) {
    Ints scales[4], tail[4];
    blocks.read(192, scales);
    blocks.read(kBytes - 16, tail);
    const Floats unit = high_halves(tail[3]);
    for (int half = 0; half < 2; ++half) {
      Ints low[16], high[8];
      blocks.read(64 * half, low);
      blocks.read(128 + 32 * half, high);
      SLUICE_UNROLL
      for (int index = 0; index < 8; ++index) {
        Group group;
        SLUICE_UNROLL
        for (int word = 0; word < 4; ++word) {
          const int at = 4 * index + word;
          group.codes[word] = bit_or(field(low[at % 16], at / 16 * 4, 4), field(high[at % 8], at / 8 * 2, 2, 4));
        }
        group.scale = multiply(unit, signed_byte(scales[2 * half + index / 4], index % 4));
        emit(8 * half + index, group);
      }
    }
  }
};

}  // namespace sluice::SLUICE_ISA
