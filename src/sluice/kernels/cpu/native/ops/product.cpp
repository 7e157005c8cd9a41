// Matrix products, in two runs of the pool.
//
// The first norms the input and lays it out in blocks, a tile of tokens to a task. In the second a task is
// one band of a matrix's rows for one pass of tokens; it finishes in the thread's scratch memory, and the
// bias, residual or gate is applied on the way out.
#include <algorithm>

#include "ops/ops.h"

namespace sluice {
namespace {

constexpr int kPassTokens = 44 * kTileTokens;  // their activations for one panel fit the second-level cache
constexpr int kTasksPerThread = 16;            // wanted, so that threads finish together

struct Results {
  float first[kPassTokens * kBandRows];
  float second[kPassTokens * kBandRows];
};

// The input, in whichever kinds of block the matrices take.
class Activations {
 public:
  Activations(const Product& op, Machine& machine)
      : row_blocks_(ceil_divide(op.matrices[0].columns, kBlockColumns)),
        floats_(machine.shared_scratch<FloatBlock>()),
        bytes_(reinterpret_cast<ByteBlock*>(floats_ + op.tokens * row_blocks_)) {
    bool as_bytes = false, as_floats = false;
    for (const Matrix& matrix : op.matrices) (matrix.format->quantized ? as_bytes : as_floats) = true;
    const int columns = op.matrices[0].columns;
    machine.pool.run(ceil_divide(op.tokens, kTileTokens), [&](int tile, int) {
      const int first = tile * kTileTokens, count = std::min(kTileTokens, op.tokens - first);
      for (int token = 0; token < count; ++token) {
        const float* row = op.x + static_cast<size_t>(first + token) * columns;
        const size_t block = first * row_blocks_ + token;
        if (as_bytes) machine.kernels.to_bytes(row, columns, op.norm, bytes_ + block, count);
        if (as_floats) machine.kernels.to_floats(row, columns, op.norm, floats_ + block, count);
      }
    });
  }

  const void* from(int token, const FormatKernels& format) const {
    if (format.quantized) return bytes_ + token * row_blocks_;
    return floats_ + token * row_blocks_;
  }

 private:
  size_t row_blocks_;
  FloatBlock* floats_;
  ByteBlock* bytes_;
};

int choose_band_rows(int width, int tokens, int threads) {
  const int panels = width / (kPanelRows * kTasksPerThread * threads);
  return tokens <= kStreamTokens ? kPanelRows : std::clamp(panels * kPanelRows, kPanelRows, kBandRows);
}

}  // namespace

Scratch Product::scratch(int tokens, int columns) {
  const size_t blocks = static_cast<size_t>(tokens) * ceil_divide(columns, kBlockColumns);
  return {blocks * (sizeof(FloatBlock) + sizeof(ByteBlock)), sizeof(Results)};
}

void Product::operator()(Machine& machine) const {
  const Activations activations(*this, machine);
  const size_t side_by_side = gated ? 1 : matrices.size();
  int width = 0, bands = 0;
  for (size_t index = 0; index < side_by_side; ++index) width += matrices[index].rows;
  const int band_rows = choose_band_rows(width, tokens, machine.pool.threads());
  for (size_t index = 0; index < side_by_side; ++index) bands += ceil_divide(matrices[index].rows, band_rows);

  machine.pool.run(bands * ceil_divide(tokens, kPassTokens), [&](int task, int thread) {
    const Matrix* matrix = matrices.data();
    int row = task % bands * band_rows, offset = 0;
    for (; row >= matrix->rows; ++matrix) {
      row -= ceil_divide(matrix->rows, band_rows) * band_rows;
      offset += matrix->rows;
    }
    const int token = task / bands * kPassTokens;
    const size_t stride = width;
    const Destination to{out + token * stride + offset + row, stride, std::min(kPassTokens, tokens - token),
                         std::min(band_rows, matrix->rows - row)};
    const auto multiply = [&](const Matrix& by, float* result) {
      by.format->multiply({by.data + row * by.row_bytes, by.row_bytes, to.rows, by.columns,
                           activations.from(token, *by.format), to.tokens, result});
    };

    Results& results = *machine.thread_scratch<Results>(thread);
    multiply(*matrix, results.first);
    if (gated) {
      multiply(matrices[1], results.second);
      machine.kernels.store_gated(results.first, results.second, to);
    } else {
      machine.kernels.store(results.first, bias ? bias + offset + row : nullptr, accumulate, to);
    }
  });
}

}  // namespace sluice
