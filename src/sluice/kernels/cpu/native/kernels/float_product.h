// F32, F16 and BF16 weights times float32 activations.
//
// A stream takes one row at a time, with its columns across the lanes. A panel is transposed, so that a
// lane is a row and each activation is broadcast.
#pragma once

#include "kernels/activations.h"
#include "kernels/band.h"

namespace sluice::SLUICE_ISA {

struct FloatPanels {
  static constexpr int kPanelColumns = 128;
  using Block = FloatBlock;
  struct alignas(kCacheLine) Panel {
    float at[kPanelColumns][kPanelHeight];
  };

  template <int Tokens>
  static SLUICE_NOINLINE void multiply_tile(const Panel& panel, int blocks, const FloatBlock* x, bool resume,
                                            float* result) {
    Sums<kPanelVectors, Tokens> sums(result, resume);
    for (int block = 0; block < blocks; ++block, x += Tokens) {
      for (int column = 0; column < kBlockColumns; ++column) {
        const float* weights = panel.at[block * kBlockColumns + column];
        SLUICE_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          SLUICE_UNROLL
          for (int v = 0; v < kPanelVectors; ++v) {
            Floats& sum = sums.at[token][v];
            sum = multiply_add(load(weights + v * kLanes), splat(x[token].values[column]), sum);
          }
        }
      }
    }
    sums.save(result);
  }
};

template <class Format>
struct FloatProduct : FloatPanels {
  static constexpr bool kQuantized = false;
  static constexpr size_t kPrefetchDistance = 4096;

  static constexpr size_t bytes(int columns) { return size_t{Format::kBytes} * columns; }

  // One block of weights, of which only the first `count` exist. The others are zero.
  static SLUICE_INLINE void decode_block(const uint8_t* from, int count, Floats (&out)[kBlockVectors]) {
    uint8_t padded[bytes(kBlockColumns)];
    if (count < kBlockColumns) {
      std::memset(padded, 0, sizeof padded);
      std::memcpy(padded, from, bytes(count));
      from = padded;
    }
    SLUICE_UNROLL
    for (int i = 0; i < kBlockVectors; ++i) out[i] = Format::decode(from + bytes(i * kLanes));
  }

  static SLUICE_NOINLINE void unpack(const uint8_t* weights, size_t row_bytes, int columns, Panel& panel) {
    for (int column = 0; column < columns; column += kBlockColumns) {
      Floats rows[kPanelHeight][kBlockVectors];
      for (int row = 0; row < kPanelHeight; ++row) {
        decode_block(weights + row * row_bytes + bytes(column), columns - column, rows[row]);
      }
      transpose(reinterpret_cast<const float*>(rows), kBlockColumns, kPanelHeight, kBlockColumns,
                panel.at[column], kPanelHeight);
    }
  }

  template <int Tokens>
  static SLUICE_NOINLINE void stream(const Band& band) {
    constexpr int kChains = 2;  // of additions a token, which overlap
    for (int row = 0; row < band.rows; ++row) {
      const uint8_t* from = band.weights + row * band.row_bytes;
      const auto* x = static_cast<const FloatBlock*>(band.activations);
      Sums<kChains, Tokens> sums(band.result, false);
      const auto add_block = [&](int count) SLUICE_INLINE_LAMBDA {
        Floats weights[kBlockVectors];
        prefetch_bytes(from + kPrefetchDistance, bytes(kBlockColumns));
        decode_block(from, count, weights);
        SLUICE_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          SLUICE_UNROLL
          for (int i = 0; i < kBlockVectors; ++i) {
            Floats& sum = sums.at[token][i % kChains];
            sum = multiply_add(weights[i], load(x[token].values + i * kLanes), sum);
          }
        }
        from += bytes(kBlockColumns);
        x += Tokens;
      };
      for (int block = 0; block < band.columns / kBlockColumns; ++block) add_block(kBlockColumns);
      if (band.columns % kBlockColumns) add_block(band.columns % kBlockColumns);
      SLUICE_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        band.result[token * kBandRows + row] = sum_lanes(add(sums.at[token][0], sums.at[token][1]));
      }
    }
  }

  static void decode_row(const uint8_t* row, int columns, float* out) {
    for (int column = 0; column < columns; column += kBlockColumns) {
      Floats values[kBlockVectors];
      decode_block(row + bytes(column), columns - column, values);
      std::memcpy(out + column, values, lesser(kBlockColumns, columns - column) * sizeof(float));
    }
  }
};

}  // namespace sluice::SLUICE_ISA
