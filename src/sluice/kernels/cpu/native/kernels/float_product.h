// F32, F16 and BF16 weights times float32 activations. A lane is a row, and each activation is broadcast.
#pragma once

#include "kernels/band.h"

namespace sluice::SLUICE_ISA {

// The part of a product that all float formats share.
struct FloatPanels {
  static constexpr bool kQuantized = false;
  static constexpr int kPanelColumns = 128;
  using Block = FloatBlock;
  using Panel = Floats[kPanelColumns][kPanelStrips];

  template <int Tokens>
  static SLUICE_NOINLINE void multiply_tile(const Panel& panel, int columns, const FloatBlock* x, bool resume,
                                            Lookahead& lookahead, float* result) {
    Sums<kPanelStrips, Tokens> sums(result, resume);
    for (int first = 0; first < columns; first += kBlockColumns, x += Tokens) {
      lookahead.step();
      for (int column = 0; column < lesser(kBlockColumns, columns - first); ++column) {
        SLUICE_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          SLUICE_UNROLL
          for (int strip = 0; strip < kPanelStrips; ++strip) {
            Floats& sum = sums.at[token][strip];
            sum = multiply_add(panel[first + column][strip], splat(x[token].values[column]), sum);
          }
        }
      }
    }
    sums.save(result);
  }

  static void read_lane(const Panel& panel, int lane, int columns, float* out) {
    for (int column = 0; column < columns; ++column) out[column] = lane_of(panel[column][0], lane);
  }
};

template <class WeightFormat>
struct FloatProduct : FloatPanels {
  using Format = WeightFormat;
  static constexpr size_t kStepBytes = strip_bytes<Format>(Format::kSize);

  template <class Weights>
  static SLUICE_NOINLINE void unpack(Weights weights, int columns, Panel& panel, int strip) {
    for (int first = 0; first < columns; first += Format::kSize, weights.advance()) {
      const auto read = weights.blocks();
      SLUICE_UNROLL
      for (int i = 0; i < Format::kSize; ++i) panel[first + i][strip] = Format::decode(read, i);
    }
  }

  template <int Tokens, class Weights>
  static SLUICE_NOINLINE void stream(Weights weights, int columns, const FloatBlock* x, float* result) {
    constexpr int kChains = Tokens <= 2 ? 4 : 2;  // of additions a token, which overlap
    Sums<kChains, Tokens> chains(result, false);
    for (int first = 0; first < columns; first += Format::kSize, weights.advance()) {
      weights.prefetch(0, kStepBytes);
      const auto read = weights.blocks();
      const FloatBlock* blocks = x + first / kBlockColumns * Tokens;
      SLUICE_UNROLL
      for (int i = 0; i < Format::kSize; ++i) {
        const Floats column = Format::decode(read, i);
        SLUICE_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          Floats& sum = chains.at[token][i % kChains];
          sum = multiply_add(column, splat((blocks[token].values + first % kBlockColumns)[i]), sum);
        }
      }
    }
    SLUICE_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      Floats sum = chains.at[token][0];
      SLUICE_UNROLL
      for (int chain = 1; chain < kChains; ++chain) sum = add(sum, chains.at[token][chain]);
      store(result + token * kBandRows, sum);
    }
  }
};

}  // namespace sluice::SLUICE_ISA
