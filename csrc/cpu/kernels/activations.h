// The steps before and after a matmul: RMSNorm, packing activations into blocks, and biases.
#pragma once

#include <math.h>

#include "kernels/prefetch.h"

namespace sluice::SLUICE_ISA {

constexpr int kBlockVectors = kBlockColumns / kLanes;
constexpr int kLargestByte = 127;

// Returns RMSNorm's factor for the row that `read(column)` gives, which must be zero past its end.
template <class Read>
SLUICE_INLINE float inverse_rms(int columns, float epsilon, const Read& read) {
  Floats squares = splat(0);
  for (int column = 0; column < columns; column += kLanes) {
    const Floats values = read(column);
    squares = multiply_add(values, values, squares);
  }
  return 1 / sqrtf(sum_lanes(squares) / static_cast<float>(columns) + epsilon);
}

// Reads a row with its RMSNorm applied, if it has one.
class NormedRow {
 public:
  NormedRow(const float* x, int columns, Norm norm) : x_(x), weight_(norm.weight), columns_(columns) {
    if (!weight_) return;
    factor_ = inverse_rms(columns, norm.epsilon,
                          [&](int at) SLUICE_INLINE_LAMBDA { return load_first(x + at, columns - at); });
  }

  // Columns past the end of the row read as zero.
  SLUICE_INLINE Floats at(int column) const {
    const Floats values = load_first(x_ + column, columns_ - column);
    if (!weight_) return values;
    return multiply(multiply(values, splat(factor_)), load_first(weight_ + column, columns_ - column));
  }

 private:
  const float *x_, *weight_;
  int columns_;
  float factor_ = 1;
};

inline void normalize(const float* x, int columns, Norm norm, float* out) {
  const NormedRow row(x, columns, norm);
  for (int at = 0; at < columns; at += kLanes) store_first(out + at, columns - at, row.at(at));
}

inline void rms_norm(const NormRow& row, float scale) {
  const int columns = row.columns;
  const NormedRow first(row.first, columns, row.first_norm), second(row.second, columns, row.second_norm);
  const auto input = [&](int at) SLUICE_INLINE_LAMBDA {
    return row.second ? add(first.at(at), second.at(at)) : first.at(at);
  };
  const Floats factor = splat(inverse_rms(columns, row.norm.epsilon, input));
  for (int at = 0; at < columns; at += kLanes) {
    Floats value = multiply(multiply(input(at), factor), load_first(row.norm.weight + at, columns - at));
    if (row.accumulate) value = add(value, load_first(row.out + at, columns - at));
    store_first(row.out + at, columns - at, multiply(value, splat(scale)));
  }
}

inline void to_float_blocks(const float* x, int columns, Norm norm, FloatBlock* out, int stride) {
  const NormedRow row(x, columns, norm);
  for (int column = 0; column < columns; column += kBlockColumns, out += stride) {
    SLUICE_UNROLL
    for (int at = 0; at < kBlockColumns; at += kLanes) store(out->values + at, row.at(column + at));
  }
}

inline void to_byte_blocks(const float* x, int columns, Norm norm, ByteBlock* out, int stride) {
  constexpr float kLeastPeak = 1e-30f;  // keeps the reciprocal finite
  const NormedRow row(x, columns, norm);
  for (int column = 0; column < columns; column += kBlockColumns, out += stride) {
    prefetch_run(x + column + kStreamDistance / sizeof(float), kBlockColumns * sizeof(float));
    Floats values[kBlockVectors];
    Ints peaks = as_ints(splat(kLeastPeak));  // compared as integers, a NaN wins and reaches the scale
    SLUICE_UNROLL
    for (int i = 0; i < kBlockVectors; ++i) {
      values[i] = row.at(column + i * kLanes);
      peaks = maximum(peaks, magnitude_bits(values[i]));
    }
    const int32_t peak_bits = max_lane(peaks);
    float peak;
    std::memcpy(&peak, &peak_bits, sizeof peak);
    SLUICE_UNROLL
    for (Floats& value : values) value = multiply(value, splat(kLargestByte / peak));
    const int low = round_to_bytes(values, out->codes);
    const int high = round_to_bytes(values + kBlockVectors / 2, out->codes + kBlockColumns / 2);
    const float scale = peak * (1.f / kLargestByte);
    out->scale = scale;
    out->sum = scale * static_cast<float>(low + high);
    out->half_sums[0] = scale * static_cast<float>(low);
    out->half_sums[1] = scale * static_cast<float>(high);
  }
}

inline void store_result(const float* result, const float* bias, bool accumulate, const Destination& to) {
  for (int token = 0; token < to.tokens; ++token) {
    float* out = to.out + token * to.stride;
    for (int row = 0; row < to.rows; row += kLanes) {
      Floats value = load(result + token * kBlockRows + row);
      if (bias) value = add(value, load_first(bias + row, to.rows - row));
      if (accumulate) value = add(value, load_first(out + row, to.rows - row));
      store_first(out + row, to.rows - row, value);
    }
  }
}

inline void add_scaled(const float* x, int count, float factor, float* sums) {
  for (int at = 0; at < count; at += kLanes) {
    const Floats sum = load_first(sums + at, count - at);
    store_first(sums + at, count - at, multiply_add(load_first(x + at, count - at), splat(factor), sum));
  }
}

inline void sigmoids(const float* x, int count, float* out) {
  for (int at = 0; at < count; at += kLanes) {
    store_first(out + at, count - at, times_sigmoid(splat(1), load_first(x + at, count - at)));
  }
}

inline float triple_dot(const float* a, const float* b, const float* c, int count) {
  Floats sum = splat(0);
  for (int at = 0; at < count; at += kLanes) {
    const Floats product = multiply(load_first(a + at, count - at), load_first(b + at, count - at));
    sum = multiply_add(product, load_first(c + at, count - at), sum);
  }
  return sum_lanes(sum);
}

}  // namespace sluice::SLUICE_ISA
