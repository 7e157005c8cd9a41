// The byte dot products of plain AVX2.
#pragma once

#include "simd/ymm.h"

namespace sluice::avx2 {

// With a bias of 128, two products could overflow 16 bits, so signed codes pass their sign to `x` instead.
constexpr int kSignedCodeBias = 0;
SLUICE_INLINE Ints bias_signed_codes(Ints codes) { return codes; }

constexpr bool kDotIsNarrow = true;
template <bool Signed>
SLUICE_INLINE Ints dot_add(Ints partial, Ints codes, Ints x) {
  const Ints pairs = Signed ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes))
                            : _mm256_maddubs_epi16(codes, x);
  return _mm256_add_epi16(partial, pairs);
}
SLUICE_INLINE Ints widen_dot(Ints partial) { return _mm256_madd_epi16(partial, _mm256_set1_epi16(1)); }

}  // namespace sluice::avx2
