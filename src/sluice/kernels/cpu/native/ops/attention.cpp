// Grouped-query attention. Every row's heads are normed and rotated and its keys and values cached, a few
// rows to a task; `PagedAttention` does the rest.
#include "ops/ops.h"

namespace sluice {
namespace {

size_t row_floats(const Attention& op) {
  return static_cast<size_t>((op.gated ? 2 : 1) * op.heads + 2 * op.kv_heads) * op.head_size;
}
size_t head_cells(const Attention& op) { return static_cast<size_t>(kPageTokens) * op.head_size; }
size_t page_cells(const Attention& op) { return 2 * op.kv_heads * head_cells(op); }

float* head_of(const Attention& op, size_t row, int head) {
  return op.qkv + row * row_floats(op) + head * op.head_size;
}

void rotate_and_cache(const Attention& op, const Kernels& kernels, int row) {
  const StepRow& entry = op.step.rows[row];
  if (entry.cell == kPadding) return;
  const float* angles = op.rotary + static_cast<size_t>(entry.position) * 2 * op.pairs;
  for (int head = 0; head < op.heads + op.kv_heads; ++head) {
    const Norm norm = head < op.heads ? op.query_norm : op.key_norm;
    kernels.rotate_head(head_of(op, row, head), op.head_size, norm, angles, op.pairs);
  }
  uint16_t* cell =
      op.cache + entry.cell / kPageTokens * page_cells(op) + entry.cell % kPageTokens * op.head_size;
  for (int head = 0; head < 2 * op.kv_heads; ++head) {
    kernels.cache_head(head_of(op, row, op.heads + head), op.head_size, cell + head * head_cells(op));
  }
}

}  // namespace

void Attention::operator()(Machine& machine) const {
  for_each_row(machine.pool, step.row_count,
               [&](int row, int) { rotate_and_cache(*this, machine.kernels, row); });

  PagedAttention attention;
  attention.queries = qkv;
  attention.gates = gated ? head_of(*this, 0, heads + 2 * kv_heads) : nullptr;
  attention.query_stride = row_floats(*this);
  attention.heads = heads;
  attention.kv_heads = kv_heads;
  attention.head_size = attention.value_size = head_size;
  attention.scale = scale;
  attention.window = window;
  attention.keys = cache;
  attention.values = cache + kv_heads * head_cells(*this);
  attention.page_stride = page_cells(*this);
  attention.step = step;
  attention.out = out;
  attention(machine);
}

}  // namespace sluice
