// Multiplies a band of a matrix by tokens, for either kind of `Product`.
//
// A few tokens stream the weights once, straight from memory. For more, the band is cut into panels of
// kPanelVectors * kLanes rows by Product::kPanelColumns. Each is unpacked once, stays in the first-level
// cache while every tile of tokens passes over it, and meanwhile the next panel's bytes are prefetched.
// Panels go down the band before across it, so that their activations stay in the second-level cache.
#pragma once

#include "kernels/common.h"

namespace sluice::SLUICE_ISA {

constexpr int kPanelVectors = 2;
constexpr int kPanelHeight = kPanelVectors * kLanes;
static_assert(kPanelRows % kPanelHeight == 0);

template <class Product>
void multiply_by_panels(const Band& band) {
  constexpr int kWidth = Product::kPanelColumns;
  const auto* activations = static_cast<const typename Product::Block*>(band.activations);
  const size_t row_blocks = ceil_divide(band.columns, kBlockColumns);
  const int rows_to_prefetch = ceil_divide(kPanelHeight, ceil_divide(band.tokens, kTileTokens));
  const auto weights_at = [&](int row, int column) {
    return band.weights + row * band.row_bytes + Product::bytes(column);
  };
  typename Product::Panel panel;

  for (int column = 0; column < band.columns; column += kWidth) {
    const int columns = lesser(kWidth, band.columns - column);
    for (int row = 0; row < band.rows; row += kPanelHeight) {
      Product::unpack(weights_at(row, column), band.row_bytes, columns, panel);

      const bool across = row + kPanelHeight >= band.rows && column + kWidth < band.columns;
      const int next_column = across ? column + kWidth : row + kPanelHeight < band.rows ? column : 0;
      const uint8_t* next = weights_at(across ? 0 : row + kPanelHeight, next_column);
      const size_t next_bytes = Product::bytes(lesser(kWidth, band.columns - next_column)) + kCacheLine - 1;
      int prefetched = 0;

      for (int token = 0; token < band.tokens; token += kTileTokens) {
        for (const int end = lesser(kPanelHeight, prefetched + rows_to_prefetch); prefetched < end; ++prefetched) {
          prefetch_bytes(next + prefetched * band.row_bytes, next_bytes);
        }
        const int tokens = lesser(kTileTokens, band.tokens - token);
        with_constant<kTileTokens>(tokens, [&](auto count) {
          Product::template multiply_tile<decltype(count)::value>(
              panel, ceil_divide(columns, kBlockColumns),
              activations + token * row_blocks + column / kBlockColumns * tokens, column > 0,
              band.result + token * kBandRows + row);
        });
      }
    }
  }
}

template <class Product>
void multiply_band(const Band& band) {
  if (band.tokens > kStreamTokens) return multiply_by_panels<Product>(band);
  with_constant<kStreamTokens>(band.tokens,
                               [&](auto count) { Product::template stream<decltype(count)::value>(band); });
}

// The running sums of `Vectors * kLanes` rows for each of `Tokens` tokens.
template <int Vectors, int Tokens>
struct Sums {
  Floats at[Tokens][Vectors];

  SLUICE_INLINE Sums(const float* result, bool resume) {
    SLUICE_UNROLL
    for (int i = 0; i < Tokens * Vectors; ++i) {
      at[i / Vectors][i % Vectors] = resume ? load(result + place(i)) : splat(0);
    }
  }

  SLUICE_INLINE void save(float* result) const {
    SLUICE_UNROLL
    for (int i = 0; i < Tokens * Vectors; ++i) store(result + place(i), at[i / Vectors][i % Vectors]);
  }

  static constexpr int place(int i) { return i / Vectors * kBandRows + i % Vectors * kLanes; }
};

}  // namespace sluice::SLUICE_ISA
