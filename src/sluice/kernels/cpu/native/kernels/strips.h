// How a loaded matrix lies in memory.
//
// A strip is kLanes rows. It takes the bytes it had in the file, but its rows' blocks are interleaved: each
// field of a block, a 32-bit word or a 16-bit half, is followed by the same field of the other rows. So one
// load gives a field with a row in each lane, and a product reads the matrix from front to back.
#pragma once

#include "kernels/prefetch.h"

namespace sluice::SLUICE_ISA {

// The bytes of a block that hold 16-bit fields. The rest, on one side of them, is words.
struct Halves {
  int begin, end;
};

// The same block of every row of a strip. Offsets are those of the file's block.
struct StripBlocks {
  const uint8_t* first;

  SLUICE_INLINE const uint8_t* at(int offset) const { return first + offset * kLanes; }
  SLUICE_INLINE Floats half(int offset) const { return load_halves(at(offset)); }
  SLUICE_INLINE Ints word(int offset) const { return load_ints(at(offset)); }
};

// A strip, block by block.
template <class Format>
struct Strip {
  const uint8_t* first;

  SLUICE_INLINE StripBlocks blocks() const { return {first}; }
  // Called for each part of the current blocks' bytes as it is used.
  SLUICE_INLINE void prefetch(int offset, int bytes) const {
    prefetch_run(first + kStreamDistance + offset, bytes);
  }
  SLUICE_INLINE void advance() { first += kLanes * Format::kBytes; }
};

// Turns one strip of the file's rows into its interleaved form, at another address.
template <class Format>
void interleave_strip(const uint8_t* rows, size_t row_bytes, uint8_t* strip) {
  constexpr Halves kHalves = Format::kHalves;
  constexpr int kBegin = kHalves.begin == 0 ? kHalves.end : 0;  // of the words
  constexpr int kEnd = kHalves.begin == 0 ? Format::kBytes : kHalves.begin;
  static_assert((kHalves.begin == 0 || kHalves.end == Format::kBytes) && (kEnd - kBegin) % 4 == 0);
  static_assert(kBegin == kEnd || kEnd - kBegin >= kAcrossBytes);

  for (size_t block = 0; block < row_bytes; block += Format::kBytes, strip += kLanes * Format::kBytes) {
    for (int row = 0; row < kLanes; ++row) {
      for (int at = kHalves.begin; at < kHalves.end; at += 2) {
        std::memcpy(strip + at * kLanes + 2 * row, rows + row * row_bytes + block + at, 2);
      }
    }
    for (int next = kBegin; next < kEnd; next += kAcrossBytes) {
      const int at = lesser(next, kEnd - kAcrossBytes);
      Ints words[4];
      load_across(rows + block + at, row_bytes, words);
      std::memcpy(strip + at * kLanes, words, sizeof words);
    }
  }
}

}  // namespace sluice::SLUICE_ISA
