// The byte dot products of AVX-VNNI, which Intel's desktop processors have instead of AVX-512.
#pragma once

#include "simd/ymm.h"

namespace sluice::avxvnni {

// VNNI takes unsigned codes, so signed ones are biased by 128.
constexpr int kSignedCodeBias = 128;
SLUICE_INLINE Ints bias_signed_codes(Ints codes) { return bit_xor(codes, splat_int(0x80808080)); }

constexpr bool kDotIsNarrow = false;
template <bool Signed>
SLUICE_INLINE Ints dot_add(Ints partial, Ints codes, Ints x) {
  return _mm256_dpbusd_avx_epi32(partial, codes, x);
}
SLUICE_INLINE Ints widen_dot(Ints partial) { return partial; }

}  // namespace sluice::avxvnni
