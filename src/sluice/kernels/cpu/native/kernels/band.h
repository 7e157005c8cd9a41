// Multiplies a band of a matrix by tokens, for either kind of `Product`.
//
// A few tokens stream the weights once, straight from memory. For more, the band is cut into panels of
// kPanelStrips strips by Product::kPanelColumns. Each is unpacked once, stays in the first-level cache
// while every tile of tokens passes over it, and meanwhile the next panel's bytes are prefetched. Panels
// go down the band before across it, so that their activations stay in the second-level cache.
#pragma once

#include "kernels/prefetch.h"
#include "kernels/strips.h"

namespace sluice::SLUICE_ISA {

constexpr int kPanelStrips = 2;
constexpr int kPanelHeight = kPanelStrips * kLanes;
static_assert(kPanelRows % kPanelHeight == 0 && kPanelStrips == 2, "a Lookahead follows two strips");

// The bytes of a strip that lie before `column`.
template <class Format>
constexpr size_t strip_bytes(int column) {
  return size_t{kLanes * Format::kBytes} * (column / Format::kSize);
}

// A panel's outputs lie in short runs, which the processor does not foresee and another core may hold.
SLUICE_INLINE void prefetch_outputs(const Destination& to, int first_token, int tokens, int row) {
  for (int token = first_token; token < first_token + tokens; ++token) {
    for (int at = row; at < row + kPanelHeight; at += kCacheLine / sizeof(float))
      SLUICE_PREFETCH_L2(to.out + token * to.stride + at);
  }
}

// Multiplies every token by the panel at `row` and `column`, and prefetches two runs of `next_bytes`.
template <class Product>
void multiply_panel(const Band& band, const typename Product::Panel& panel, int row, int column,
                    const uint8_t* next_first, const uint8_t* next_second, size_t next_bytes) {
  const auto* activations = static_cast<const typename Product::Block*>(band.activations);
  const size_t row_blocks = ceil_divide(band.columns, kBlockColumns);
  const int columns = lesser(Product::kPanelColumns, band.columns - column);
  Lookahead lookahead(next_first, next_second, next_bytes,
                      ceil_divide(band.tokens, kTileTokens) * ceil_divide(columns, kBlockColumns));
  if constexpr (Product::kUsesAmx) {
    if (band.tokens >= Product::Amx::kLeastTokens) Product::Amx::prepare();
  }
  for (int first = 0; first < band.tokens; first += band.run_tokens) {
    const int stored = lesser(band.run_tokens, band.tokens - first);
    const auto* x = activations + first * row_blocks + column / kBlockColumns * stored;
    float* result = band.result + first * kBandRows + row;
    if (band.to && column == 0) prefetch_outputs(*band.to, first, stored, row);
    if constexpr (Product::kUsesAmx) {
      if (stored == kAmxRunTokens && band.tokens >= Product::Amx::kLeastTokens) {
        Product::Amx::multiply_run(panel, columns, x, x + stored * row_blocks, column > 0, lookahead, result);
        continue;
      }
    }
    for (int token = 0; token < stored; token += kTileTokens) {
      with_constant<kTileTokens>(stored - token, [&](auto count) {
        Product::template multiply_tile<decltype(count)::value>(panel, columns, x + token, stored, column > 0,
                                                                lookahead, result + token * kBandRows);
      });
    }
  }
}

template <class Product>
void multiply_by_panels(const Band& band) {
  using Format = typename Product::Format;
  constexpr int kWidth = Product::kPanelColumns;
  const auto weights_at = [&](int row, int column) {
    return band.weights + row * band.row_bytes + strip_bytes<Format>(column);
  };
  typename Product::Panel panel;

  for (int column = 0; column < band.columns; column += kWidth) {
    const int columns = lesser(kWidth, band.columns - column);
    for (int row = 0; row < band.rows; row += kPanelHeight) {
      for (int strip = 0; strip < kPanelStrips; ++strip) {
        Product::unpack(Strip<Format>{weights_at(row + strip * kLanes, column)}, columns, panel, strip);
      }

      int next_row = row + kPanelHeight, next_column = column;
      if (next_row >= band.rows) {  // on to the next columns, or to the band below
        next_column = column + kWidth < band.columns ? column + kWidth : 0;
        if (next_column) next_row = 0;
      }
      multiply_panel<Product>(band, panel, row, column, weights_at(next_row, next_column),
                              weights_at(next_row + kLanes, next_column),
                              strip_bytes<Format>(lesser(kWidth, band.columns - next_column)));
    }
  }
}

template <class Product>
void multiply_band(const Band& band) {
  if (band.tokens > kStreamTokens) return multiply_by_panels<Product>(band);
  const auto* x = static_cast<const typename Product::Block*>(band.activations);
  with_constant<kStreamTokens>(band.tokens, [&](auto count) {
    for (int row = 0; row < band.rows; row += kLanes) {
      const Strip<typename Product::Format> strip{band.weights + row * band.row_bytes};
      Product::template stream<decltype(count)::value>(strip, band.columns, x, band.result + row);
    }
  });
}

// Unpacks the strip that holds `row`, and keeps that row's lane.
template <class Product>
void decode_row(const uint8_t* matrix, size_t row_bytes, int row, int columns, float* out) {
  using Format = typename Product::Format;
  const uint8_t* strip = matrix + row / kLanes * kLanes * row_bytes;
  typename Product::Panel panel;
  for (int column = 0; column < columns; column += Product::kPanelColumns) {
    const int count = lesser(Product::kPanelColumns, columns - column);
    Product::unpack(Strip<Format>{strip + strip_bytes<Format>(column)}, count, panel, 0);
    Product::read_lane(panel, row % kLanes, count, out + column);
  }
}

// The running sums of `Strips` strips for each of `Tokens` tokens.
template <int Strips, int Tokens>
struct Sums {
  Floats at[Tokens][Strips];

  SLUICE_INLINE Sums(const float* result, bool resume) {
    SLUICE_UNROLL
    for (int i = 0; i < Tokens * Strips; ++i)
      at[i / Strips][i % Strips] = resume ? load(result + place(i)) : splat(0);
  }

  SLUICE_INLINE void add_all(const Sums& others) {
    SLUICE_UNROLL
    for (int i = 0; i < Tokens * Strips; ++i)
      at[i / Strips][i % Strips] = add(at[i / Strips][i % Strips], others.at[i / Strips][i % Strips]);
  }

  SLUICE_INLINE void add_to(float* result) const {
    SLUICE_UNROLL
    for (int i = 0; i < Tokens * Strips; ++i)
      store(result + place(i), add(load(result + place(i)), at[i / Strips][i % Strips]));
  }

  SLUICE_INLINE void save(float* result) const {
    SLUICE_UNROLL
    for (int i = 0; i < Tokens * Strips; ++i) store(result + place(i), at[i / Strips][i % Strips]);
  }

  static constexpr int place(int i) { return i / Strips * kBandRows + i % Strips * kLanes; }
};

}  // namespace sluice::SLUICE_ISA
