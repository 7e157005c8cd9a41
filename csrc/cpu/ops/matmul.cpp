// The matmul op, in two runs of the thread pool.
//
// The first run normalizes the input and packs it into blocks, one run of tokens per task. In the second, a
// task multiplies one row block of a matrix by one pass of tokens into the thread's scratch memory, and
// applies the bias, residual or gate as it stores the result.
#include <algorithm>

#include "ops/activations.h"

namespace sluice {
namespace {

constexpr int kTasksPerThread = 16;  // a target, so that the threads finish at about the same time

Activations lay_out(const Matmul& op, Machine& machine) {
  const int columns = op.matrices[0].columns;
  BlockKinds kinds;
  for (const Matrix& matrix : op.matrices) kinds.include(matrix);
  const Activations activations(machine.shared_scratch<void>(), op.tokens, columns, kinds);
  const int length = kinds.run_tokens;
  machine.pool.run(ceil_divide(op.tokens, length), [&](int run, int) {
    for (int token = run * length; token < std::min(op.tokens, (run + 1) * length); ++token) {
      activations.write(machine.kernels, token, op.x + static_cast<size_t>(token) * columns, columns,
                        op.norm);
    }
  });
  return activations;
}

int choose_block_rows(int width, int tokens, int threads) {
  const int panels = width / (kPanelRows * kTasksPerThread * threads);
  return tokens <= kStreamTokens ? kPanelRows : std::clamp(panels * kPanelRows, kPanelRows, kBlockRows);
}

}  // namespace

Scratch Matmul::scratch(int tokens, int columns) {
  return {Activations::bytes(tokens, columns), sizeof(Results)};
}

int Matmul::width() const {
  int rows = 0;
  for (const Matrix& matrix : matrices) rows += matrix.rows;
  return gated ? matrices[0].rows : rows;
}

void Matmul::into(Machine& machine, float* output) const {
  const Activations activations = lay_out(*this, machine);
  const size_t side_by_side = gated ? 1 : matrices.size(), stride = width();
  const int block_rows = choose_block_rows(width(), tokens, machine.pool.threads());
  int row_blocks = 0;
  for (size_t index = 0; index < side_by_side; ++index)
    row_blocks += ceil_divide(matrices[index].rows, block_rows);

  machine.pool.run(row_blocks * ceil_divide(tokens, kPassTokens), [&](int task, int thread) {
    const Matrix* matrix = matrices.data();
    int row = task % row_blocks * block_rows, offset = 0;
    for (; row >= matrix->rows; ++matrix) {
      row -= ceil_divide(matrix->rows, block_rows) * block_rows;
      offset += matrix->rows;
    }
    const int token = task / row_blocks * kPassTokens;
    const Destination to{output + token * stride + offset + row, stride,
                         std::min(kPassTokens, tokens - token), std::min(block_rows, matrix->rows - row)};
    const auto multiply = [&](const Matrix& by, float* result) {
      by.format->multiply({by.data + row * by.row_bytes, by.row_bytes, to.rows, by.columns,
                           activations.from(token, *by.format), to.tokens, by.format->run_tokens, result,
                           nullptr, &to});
    };

    Results& results = *machine.thread_scratch<Results>(thread);
    multiply(*matrix, results.first);
    if (gated) {
      multiply(matrices[1], results.second);
      machine.kernels.store_gated(glu, results.first, results.second, to);
    } else if (unary != Unary::kNone) {
      machine.kernels.store_activated(unary, results.first, bias ? bias + row : nullptr, to);
    } else {
      machine.kernels.store(results.first, bias ? bias + offset + row : nullptr, accumulate, to);
    }
  });
}

// In a gated matmul, the gate's results are held in `out` until those of the up matrix are ready.
void Matmul::in_chunks(Machine& machine, const std::function<Matrix(int)>& next) const {
  const Activations activations = lay_out(*this, machine);
  const size_t stride = width();
  int offset = 0;
  for (int index = 0; index < static_cast<int>(matrices.size()); ++index) {
    const bool is_up = gated && index == 1;
    if (is_up) offset = 0;
    for (const int start = offset; offset - start < matrices[index].rows;) {
      const Matrix chunk = next(index);
      const int block_rows = choose_block_rows(chunk.rows, tokens, machine.pool.threads());
      const int row_blocks = ceil_divide(chunk.rows, block_rows);
      machine.pool.run(row_blocks * ceil_divide(tokens, kPassTokens), [&](int task, int thread) {
        const int row = task % row_blocks * block_rows, token = task / row_blocks * kPassTokens;
        const Destination to{out + token * stride + offset + row, stride,
                             std::min(kPassTokens, tokens - token), std::min(block_rows, chunk.rows - row)};
        const uint8_t* row_block = chunk.data + row * chunk.row_bytes;
        Results& results = *machine.thread_scratch<Results>(thread);
        activations.multiply(chunk, row_block, to.rows, row_block + to.rows * chunk.row_bytes, token,
                             to.tokens, results.second);
        if (!is_up) {
          return machine.kernels.store(results.second, bias ? bias + offset + row : nullptr, accumulate, to);
        }
        for (int at = 0; at < to.tokens; ++at) {
          std::copy_n(out + (token + at) * stride + offset + row, to.rows, results.first + at * kBlockRows);
        }
        machine.kernels.store_gated(glu, results.first, results.second, to);
      });
      offset += chunk.rows;
    }
  }
}

}  // namespace sluice
