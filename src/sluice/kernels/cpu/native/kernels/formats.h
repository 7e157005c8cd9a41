// One decoder a weight format.
//
// A decoder sees the same block of kLanes rows, a row to a lane, and reads it only through `Blocks`, by the
// offsets of the file's layout. A float format gives one column. A quantized format hands `emit` the
// block's groups in order.
#pragma once

#include "kernels/strips.h"

namespace sluice::SLUICE_ISA {

// Every matrix has a multiple of this many columns, which serve a float format as its block.
constexpr int kFloatColumns = 8;

struct F32 {
  static constexpr int kSize = kFloatColumns, kBytes = 4 * kSize;
  static constexpr Halves kHalves{0, 0};

  template <class Blocks>
  static SLUICE_INLINE Floats decode(const Blocks& blocks, int column) {
    return as_floats(blocks.word(4 * column));
  }
};

struct F16 {
  static constexpr int kSize = kFloatColumns, kBytes = 2 * kSize;
  static constexpr Halves kHalves{0, kBytes};

  template <class Blocks>
  static SLUICE_INLINE Floats decode(const Blocks& blocks, int column) {
    return blocks.half(2 * column);
  }
};

struct BF16 {
  static constexpr int kSize = kFloatColumns, kBytes = 2 * kSize;
  static constexpr Halves kHalves{0, 0};

  template <class Blocks>
  static SLUICE_INLINE Floats decode(const Blocks& blocks, int column) {
    const Ints pair = blocks.word(column / 2 * 4);
    return as_floats(column % 2 ? bit_and(pair, splat_int(0xffff0000)) : shift_left(pair, 16));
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
  const Ints moved = from == to  ? bytes
                     : from > to ? shift_right(bytes, from - to)
                                 : shift_left(bytes, to - from);
  return bit_and(moved, splat_int(0x01010101u * (((1u << bits) - 1) << to)));
}

SLUICE_INLINE Floats signed_byte(Ints words, int index) {
  return to_floats(shift_right_signed(shift_left(words, 24 - 8 * index), 24));
}

// 32 codes from 16 bytes: the low nibbles, then the high ones.
template <class Blocks>
SLUICE_INLINE void read_nibbles(const Blocks& blocks, int offset, Ints (&codes)[8]) {
  SLUICE_UNROLL
  for (int word = 0; word < 8; ++word)
    codes[word] = field(blocks.word(offset + word % 4 * 4), word / 4 * 4, 4);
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
  static constexpr Halves kHalves{0, 2};
  using Group = ScaledGroup<32, 8, 0>;

  template <class Blocks, class Emit>
  static SLUICE_INLINE void decode(const Blocks& blocks, const Emit& emit) {
    Group group;
    group.scale = blocks.half(0);
    SLUICE_UNROLL
    for (int word = 0; word < 8; ++word) group.codes[word] = bias_signed_codes(blocks.word(2 + 4 * word));
    emit(0, group);
  }
};

struct Q4_0 {
  static constexpr int kSize = 32, kBytes = 18;
  static constexpr Halves kHalves{0, 2};
  using Group = ScaledGroup<32, 4, 8>;

  template <class Blocks, class Emit>
  static SLUICE_INLINE void decode(const Blocks& blocks, const Emit& emit) {
    Group group;
    group.scale = blocks.half(0);
    read_nibbles(blocks, 2, group.codes);
    emit(0, group);
  }
};

struct Q5_0 {
  static constexpr int kSize = 32, kBytes = 22;
  static constexpr Halves kHalves{0, 2};
  using Group = ScaledGroup<32, 5, 16>;

  template <class Blocks, class Emit>
  static SLUICE_INLINE void decode(const Blocks& blocks, const Emit& emit) {
    Group group;
    group.scale = blocks.half(0);
    read_nibbles(blocks, 6, group.codes);
    add_fifth_bits(blocks.word(2), group.codes);
    emit(0, group);
  }
};

struct Q5_1 {
  static constexpr int kSize = 32, kBytes = 24;
  static constexpr Halves kHalves{0, 4};
  using Group = OffsetGroup<32, 5>;

  template <class Blocks, class Emit>
  static SLUICE_INLINE void decode(const Blocks& blocks, const Emit& emit) {
    Group group;
    group.scale = blocks.half(0);
    group.offset = blocks.half(2);
    read_nibbles(blocks, 8, group.codes);
    add_fifth_bits(blocks.word(4), group.codes);
    emit(0, group);
  }
};

// The 16 bytes that open a Q4_K or Q5_K block: two halves, then eight 6-bit scales and minimums.
class ScalesK {
 public:
  template <class Blocks>
  SLUICE_INLINE explicit ScalesK(const Blocks& blocks) {
    const Ints first = blocks.word(4), second = blocks.word(8), third = blocks.word(12);
    scale_unit_ = blocks.half(0);
    offset_unit_ = subtract(splat(0), blocks.half(2));
    scales_[0] = field(first, 0, 6);
    scales_[1] = bit_or(field(third, 0, 4), field(first, 6, 2, 4));
    minimums_[0] = field(second, 0, 6);
    minimums_[1] = bit_or(field(third, 4, 4), field(second, 6, 2, 4));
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

// Q4_K, and Q5_K, which has 32 bytes of fifth bits between the scales and the nibbles.
template <int Bits>
struct NibblesK {
  static constexpr int kNibblesAt = Bits == 5 ? 48 : 16;
  static constexpr int kSize = 256, kBytes = kNibblesAt + kSize / 2;
  static constexpr Halves kHalves{0, 4};
  using Group = OffsetGroup<32, Bits>;

  template <class Blocks, class Emit>
  static SLUICE_INLINE void decode(const Blocks& blocks, const Emit& emit) {
    const ScalesK scales(blocks);
    SLUICE_UNROLL
    for (int index = 0; index < 8; ++index) {
      Group group;
      SLUICE_UNROLL
      for (int word = 0; word < 8; ++word) {
        Ints& codes = group.codes[word];
        codes = field(blocks.word(kNibblesAt + index / 2 * 32 + 4 * word), index % 2 * 4, 4);
        if constexpr (Bits == 5) codes = bit_or(codes, field(blocks.word(16 + 4 * word), index, 1, 4));
      }
      scales.apply(index, group);
      emit(index, group);
    }
  }
};
using Q4_K = NibblesK<4>;
using Q5_K = NibblesK<5>;

struct Q6_K {
  static constexpr int kSize = 256, kBytes = 210;
  static constexpr Halves kHalves{208, 210};
  using Group = ScaledGroup<16, 6, 32>;

  template <class Blocks, class Emit>
  static SLUICE_INLINE void decode(const Blocks& blocks, const Emit& emit) {
    const Floats unit = blocks.half(208);
    SLUICE_KEEP_LOOP
    for (int half = 0; half < 2; ++half) {
      SLUICE_UNROLL
      for (int index = 0; index < 8; ++index) {
        Group group;
        SLUICE_UNROLL
        for (int word = 0; word < 4; ++word) {
          const int at = 16 * index + 4 * word;  // the first weight, of this half's 128
          group.codes[word] = bit_or(field(blocks.word(64 * half + at % 64), at / 64 * 4, 4),
                                     field(blocks.word(128 + 32 * half + at % 32), at / 32 * 2, 2, 4));
        }
        group.scale = multiply(unit, signed_byte(blocks.word(192 + 8 * half + index / 4 * 4), index % 4));
        emit(8 * half + index, group);
      }
    }
  }
};

}  // namespace sluice::SLUICE_ISA
