// The second half of a matmul that has a low-rank update. A task multiplies one row block of an update's up
// matrix by one pass of tokens, adds the matmul's own products, and stores the sum as the matmul would have.
#include <algorithm>

#include "ops/activations.h"

namespace sluice {
namespace {

// Returns the packed inputs of one up matrix. Those of the matrices before it come first in the memory.
Activations inputs_of(const LowRank& op, Machine& machine, size_t index) {
  size_t offset = 0;
  for (size_t before = 0; before < index; ++before)
    offset += whole_lines(Activations::bytes(op.tokens, op.ups[before].columns));
  const Matrix& up = op.ups[index];
  return {machine.shared_scratch<void>(offset), op.tokens, up.columns, BlockKinds().include(up)};
}

void lay_out(const LowRank& op, Machine& machine) {
  for_each_row(machine.pool, op.tokens, [&](int token, int) {
    const float* x = op.reduced + token * op.reduced_stride;
    for (size_t index = 0; index < op.ups.size(); x += op.ups[index++].columns)
      inputs_of(op, machine, index).write(machine.kernels, token, x, op.ups[index].columns);
  });
}

}  // namespace

Scratch LowRank::scratch() const {
  size_t bytes = 0;
  for (const Matrix& up : ups) bytes += whole_lines(Activations::bytes(tokens, up.columns));
  return {bytes, sizeof(Results)};
}

void LowRank::operator()(Machine& machine) const {
  lay_out(*this, machine);
  size_t stride = 0;
  int row_blocks = 0;
  for (size_t index = 0; index < (gated ? 1 : ups.size()); ++index) {
    stride += ups[index].rows;
    row_blocks += ceil_divide(ups[index].rows, kBlockRows);
  }

  machine.pool.run(row_blocks * ceil_divide(tokens, kPassTokens), [&](int task, int thread) {
    size_t index = 0;
    int row = task % row_blocks * kBlockRows, offset = 0;
    for (; row >= ups[index].rows; ++index) {
      row -= ceil_divide(ups[index].rows, kBlockRows) * kBlockRows;
      offset += ups[index].rows;
    }
    const int token = task / row_blocks * kPassTokens;
    const Destination to{out + token * stride + offset + row, stride, std::min(kPassTokens, tokens - token),
                         std::min(kBlockRows, ups[index].rows - row)};
    const auto sum = [&](size_t which, int column, float* result) {
      const Matrix& up = ups[which];
      up.format->multiply({up.data + row * up.row_bytes, up.row_bytes, to.rows, up.columns,
                           inputs_of(*this, machine, which).from(token, *up.format), to.tokens,
                           up.format->run_tokens, result, nullptr, &to});
      for (int at = 0; at < to.tokens; ++at) {
        machine.kernels.add_scaled(products + (token + at) * product_stride + column, to.rows, 1,
                                   result + at * kBlockRows);
      }
    };

    Results& results = *machine.thread_scratch<Results>(thread);
    sum(index, offset + row, results.first);
    if (gated) {
      sum(1, ups[0].rows + row, results.second);
      machine.kernels.store_gated(glu, results.first, results.second, to);
    } else {
      machine.kernels.store(results.first, bias ? bias + offset + row : nullptr, accumulate, to);
    }
  });
}

}  // namespace sluice
