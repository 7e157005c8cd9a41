// Prepares a loaded matrix. A task is one strip, which kernels/strips.h describes.
#include <algorithm>

#include "ops/ops.h"

namespace sluice {

void Interleave::operator()(Machine& machine) const {
  const int strip_rows = machine.kernels.strip_rows;
  const size_t strip_bytes = strip_rows * matrix.row_bytes;
  std::vector<uint8_t> copies(machine.pool.threads() * strip_bytes);
  machine.pool.run(ceil_divide(matrix.rows, strip_rows), [&](int index, int thread) {
    uint8_t *strip = matrix.data + index * strip_bytes, *copy = copies.data() + thread * strip_bytes;
    std::copy_n(strip, strip_bytes, copy);
    matrix.format->interleave(copy, matrix.row_bytes, strip);
  });
}

}  // namespace sluice
