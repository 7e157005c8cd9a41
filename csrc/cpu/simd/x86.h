// Helpers that the AVX2 and AVX-512 vector operations share.
#pragma once

// GCC 12 warns about the deliberately undefined values in its own intrinsics.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#include <cstdint>
#include <cstring>

#include "compiler.h"

namespace sluice::SLUICE_ISA {

SLUICE_INLINE uint32_t load_32(const void* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return word;
}
SLUICE_INLINE __m128i load_64(const void* from) { return _mm_loadl_epi64(static_cast<const __m128i*>(from)); }
SLUICE_INLINE __m128i load_128(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
SLUICE_INLINE __m256i load_256(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

// Byte shuffles over four words. kRepeatedByte repeats one byte of each word. kPairOfColumns moves two bytes
// of each word to the tops of 16-bit halves: the first such byte of every word, then the second.
constexpr uint8_t kRepeatedByte[4][16] = {
    {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12},
    {1, 1, 1, 1, 5, 5, 5, 5, 9, 9, 9, 9, 13, 13, 13, 13},
    {2, 2, 2, 2, 6, 6, 6, 6, 10, 10, 10, 10, 14, 14, 14, 14},
    {3, 3, 3, 3, 7, 7, 7, 7, 11, 11, 11, 11, 15, 15, 15, 15},
};
constexpr uint8_t kPairOfColumns[2][16] = {
    {0, 0, 4, 4, 8, 8, 12, 12, 1, 1, 5, 5, 9, 9, 13, 13},
    {2, 2, 6, 6, 10, 10, 14, 14, 3, 3, 7, 7, 11, 11, 15, 15},
};
constexpr uint32_t kE4M3InHalves = 0xbf80bf80;  // masks the sign, 4 exponent bits and 3 fraction bits

// Returns the sum of sixteen signed bytes.
SLUICE_INLINE int sum_bytes(__m128i bytes) {
  const __m128i sums = _mm_sad_epu8(_mm_xor_si128(bytes, _mm_set1_epi8(-128)), _mm_setzero_si128());
  return _mm_cvtsi128_si32(_mm_add_epi32(sums, _mm_unpackhi_epi64(sums, sums))) - 16 * 128;
}

}  // namespace sluice::SLUICE_ISA
