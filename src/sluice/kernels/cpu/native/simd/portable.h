// The vector operations that kernels are written in, as plain loops for any little-endian processor.
// Compilers turn most of them into 128-bit instructions.
#pragma once

#include <cstring>

#include "compiler.h"
#include "kernels.h"

// For a decoder's loop over its groups. Unrolled here, it would take minutes to compile.
#define SLUICE_UNROLL_GROUPS SLUICE_KEEP_LOOP

namespace sluice::portable {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;

template <class T, int Count = kLanes>
struct alignas(sizeof(T) * Count) Lanes {
  T at[Count];
};
using Floats = Lanes<float>;
using Ints = Lanes<uint32_t>;

template <class To>
SLUICE_INLINE To read(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

template <class Vector, class Lane>
SLUICE_INLINE Vector each(const Lane& lane) {
  Vector out;
  SLUICE_KEEP_LOOP
  for (size_t i = 0; i < sizeof out / sizeof out.at[0]; ++i) out.at[i] = lane(i);
  return out;
}
#define SLUICE_EACH(Vector, expression) each<Vector>([&]([[maybe_unused]] size_t i) { return expression; })

// Floats. `maximum` and `minimum` give `b` if either is NaN.

SLUICE_INLINE Floats splat(float x) { return {{x, x, x, x}}; }
SLUICE_INLINE Floats load(const float* from) { return read<Floats>(from); }
SLUICE_INLINE void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
SLUICE_INLINE Floats add(Floats a, Floats b) { return SLUICE_EACH(Floats, a.at[i] + b.at[i]); }
SLUICE_INLINE Floats subtract(Floats a, Floats b) { return SLUICE_EACH(Floats, a.at[i] - b.at[i]); }
SLUICE_INLINE Floats multiply(Floats a, Floats b) { return SLUICE_EACH(Floats, a.at[i] * b.at[i]); }
SLUICE_INLINE Floats divide(Floats a, Floats b) { return SLUICE_EACH(Floats, a.at[i] / b.at[i]); }
SLUICE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return add(multiply(a, b), c); }
SLUICE_INLINE Floats maximum(Floats a, Floats b) {
  return SLUICE_EACH(Floats, a.at[i] > b.at[i] ? a.at[i] : b.at[i]);
}
SLUICE_INLINE Floats minimum(Floats a, Floats b) {
  return SLUICE_EACH(Floats, a.at[i] < b.at[i] ? a.at[i] : b.at[i]);
}
SLUICE_INLINE float sum_lanes(Floats x) { return (x.at[0] + x.at[2]) + (x.at[1] + x.at[3]); }
SLUICE_INLINE float max_lane(Floats x) {
  float best = x.at[0];
  for (float lane : x.at) best = lane > best ? lane : best;
  return best;
}
SLUICE_INLINE Floats where_negative(Ints test, Floats yes, Floats no) {
  return SLUICE_EACH(Floats, test.at[i] >> 31 ? yes.at[i] : no.at[i]);
}

// 32-bit integers. Comparisons are signed.

SLUICE_INLINE int32_t signed_lane(Ints x, size_t i) { return static_cast<int32_t>(x.at[i]); }
SLUICE_INLINE Ints splat_int(uint32_t x) { return {{x, x, x, x}}; }
SLUICE_INLINE Ints load_ints(const void* from) { return read<Ints>(from); }
SLUICE_INLINE Ints add(Ints a, Ints b) { return SLUICE_EACH(Ints, a.at[i] + b.at[i]); }
SLUICE_INLINE Ints multiply(Ints a, Ints b) { return SLUICE_EACH(Ints, a.at[i] * b.at[i]); }
SLUICE_INLINE Ints maximum(Ints a, Ints b) {
  return SLUICE_EACH(Ints, signed_lane(a, i) > signed_lane(b, i) ? a.at[i] : b.at[i]);
}
SLUICE_INLINE Ints bit_and(Ints a, Ints b) { return SLUICE_EACH(Ints, a.at[i] & b.at[i]); }
SLUICE_INLINE Ints bit_or(Ints a, Ints b) { return SLUICE_EACH(Ints, a.at[i] | b.at[i]); }
SLUICE_INLINE Ints shift_left(Ints x, int bits) { return SLUICE_EACH(Ints, x.at[i] << bits); }
SLUICE_INLINE Ints shift_right(Ints x, int bits) { return SLUICE_EACH(Ints, x.at[i] >> bits); }
SLUICE_INLINE Ints shift_right_signed(Ints x, int bits) { return SLUICE_EACH(Ints, signed_lane(x, i) >> bits); }
SLUICE_INLINE int32_t max_lane(Ints x) {
  int32_t best = signed_lane(x, 0);
  for (int i = 1; i < kLanes; ++i) best = signed_lane(x, i) > best ? signed_lane(x, i) : best;
  return best;
}

// Conversions. `as_` keeps the bits and `to_` the value. A half is a float16.

SLUICE_INLINE Ints as_ints(Floats x) { return read<Ints>(&x); }
SLUICE_INLINE Floats as_floats(Ints x) { return read<Floats>(&x); }
SLUICE_INLINE Floats to_floats(Ints x) { return SLUICE_EACH(Floats, static_cast<float>(signed_lane(x, i))); }

constexpr uint32_t kHalfSign = 0x8000, kHalfInfinity = 0x7c00, kHalfNan = 0x7e00, kHalfLeastNormal = 0x0400;
constexpr int kDroppedBits = 13;                     // a float's fraction has this many more than a half's
constexpr uint32_t kExponentGap = (127 - 15) << 23;  // between the two biases
constexpr float kHalfStep = 0x1p-24f;                // between subnormal halves

SLUICE_INLINE Floats load_halves(const void* from) {
  const auto halves = read<Lanes<uint16_t>>(from);
  const Ints x = SLUICE_EACH(Ints, halves.at[i]);
  const Ints size = bit_and(x, splat_int(kHalfSign - 1));
  const Ints normal = add(shift_left(size, kDroppedBits), splat_int(kExponentGap));
  const Floats large = where_negative(add(size, splat_int(0 - kHalfInfinity)), as_floats(normal),
                                      as_floats(add(normal, splat_int(kExponentGap))));
  const Floats value = where_negative(add(size, splat_int(0 - kHalfLeastNormal)),
                                      multiply(to_floats(size), splat(kHalfStep)), large);
  return as_floats(bit_or(as_ints(value), shift_left(bit_and(x, splat_int(kHalfSign)), 16)));
}

// To nearest, ties to even, for |x| up to 2^22. A NaN gives some integer.
SLUICE_INLINE int32_t round_to_int(float x) {
  const float shifted = x + 0x1.8p23f;
  return static_cast<int32_t>(read<uint32_t>(&shifted) & 0x7fffff) - 0x400000;
}

inline uint32_t half_of_magnitude(float size) {
  if (size != size) return kHalfNan;
  if (size >= 0x1p16f) return kHalfInfinity;
  if (size < kHalfLeastNormal * kHalfStep) return round_to_int(size / kHalfStep);
  const uint32_t bits = read<uint32_t>(&size) - kExponentGap;
  return (bits + (1 << (kDroppedBits - 1)) - 1 + (bits >> kDroppedBits & 1)) >> kDroppedBits;
}

SLUICE_INLINE void store_halves(uint16_t* to, Floats x) {
  const Floats sizes = as_floats(bit_and(as_ints(x), splat_int(INT32_MAX)));
  for (int i = 0; i < kLanes; ++i) {
    to[i] = static_cast<uint16_t>((as_ints(x).at[i] >> 16 & kHalfSign) | half_of_magnitude(sizes.at[i]));
  }
}

// Rounds sixteen floats within ±127 to bytes, and returns the bytes' sum.
SLUICE_INLINE int round_to_bytes(const Floats* x, int8_t* to) {
  int sum = 0;
  for (int i = 0; i < 16; ++i) sum += to[i] = static_cast<int8_t>(round_to_int(x[i / kLanes].at[i % kLanes]));
  return sum;
}

// Across lanes

// Reads 16 bytes from each of kLanes rows, `stride` apart. Lane r of `words[w]` is word w of row r.
SLUICE_INLINE void load_across(const uint8_t* from, size_t stride, Ints* words) {
  for (int word = 0; word < 4; ++word) {
    for (int row = 0; row < kLanes; ++row) words[word].at[row] = read<uint32_t>(from + row * stride + 4 * word);
  }
}

// The sums of neighbouring lanes: those of `a`, then those of `b`.
SLUICE_INLINE Floats add_neighbours(Floats a, Floats b) {
  return {{a.at[0] + a.at[1], a.at[2] + a.at[3], b.at[0] + b.at[1], b.at[2] + b.at[3]}};
}

// Byte dot products. `dot_add` adds, in each lane, four codes times four signed bytes of `x` to a partial
// sum, which `widen_dot` turns into an integer. A narrow partial sum is two 16-bit sums of two products.
// Signed codes first pass through `bias_signed_codes`, which adds kSignedCodeBias to each.

constexpr int kSignedCodeBias = 0;
SLUICE_INLINE Ints bias_signed_codes(Ints codes) { return codes; }

using Shorts = Lanes<int16_t, 2 * kLanes>;

constexpr bool kDotIsNarrow = true;
template <bool Signed>
SLUICE_INLINE Ints dot_add(Ints partial, Ints codes, Ints x) {
  const Shorts sums = read<Shorts>(&partial), a = read<Shorts>(&codes), b = read<Shorts>(&x);
  const auto low = [](int16_t pair) { return static_cast<int16_t>(static_cast<uint16_t>(pair) << 8) >> 8; };
  const Shorts out = SLUICE_EACH(
      Shorts, static_cast<int16_t>(sums.at[i] + (Signed ? low(a.at[i]) : a.at[i] & 0xff) * low(b.at[i]) +
                                   (a.at[i] >> 8) * (b.at[i] >> 8)));
  return read<Ints>(&out);
}
SLUICE_INLINE Ints widen_dot(Ints partial) {
  return add(shift_right_signed(shift_left(partial, 16), 16), shift_right_signed(partial, 16));
}

#undef SLUICE_EACH

}  // namespace sluice::portable
