// Grouped-query attention. A task takes a few rows, applies the norms, RoPE and any Hadamard transform to
// their heads, and writes their keys and values to the KV cache. `PagedAttention` does the rest.
#include <cmath>

#include "ops/ops.h"

namespace sluice {
namespace {

void rotate(const StoreKeys& op, const Kernels& kernels, int row, float* first, int heads, Norm norm,
            const float* rotary) {
  const float* angles = rotary + static_cast<size_t>(op.step.rows[row].position) * 2 * op.rotation.pairs;
  const int run = op.cache.spread;
  for (int head = 0; head < heads; ++head) {
    float* x = first + row * op.stride + head * op.head_size;
    kernels.rotate_head(x, op.head_size, norm, angles, op.rotation);
    if (run > 1) kernels.spread_head(x, op.head_size, run, 1 / std::sqrt(static_cast<float>(run)));
  }
}

void rotate_and_cache(const StoreKeys& op, const Kernels& kernels, int row) {
  rotate(op, kernels, row, op.x, op.kv_heads, op.key_norm, op.rotary);
  for (int head = 0; head < 2 * op.kv_heads; ++head) {
    float* x = op.x + row * op.stride + head * op.head_size;
    if (head >= op.kv_heads && op.value_norm.weight) kernels.normalize(x, op.head_size, op.value_norm, x);
    op.cache.write(kernels, x, op.step.rows[row].kv_entry, head);
  }
}

}  // namespace

void StoreKeys::operator()(Machine& machine) const {
  for_each_row(machine.pool, step.row_count, [&](int row, int) {
    if (step.rows[row].kv_entry != kPadding) rotate_and_cache(*this, machine.kernels, row);
  });
}

void Attention::operator()(Machine& machine) const {
  const int stored_heads = shares_kv ? 0 : 2 * kv_heads;
  const size_t stride = static_cast<size_t>((gated ? 2 : 1) * heads + stored_heads) * head_size;
  float* first_key = qkv + heads * head_size;
  const StoreKeys keys{
      first_key, stride, kv_heads, head_size, rotary, rotation, key_norm, value_norm, cache, step};
  for_each_row(machine.pool, step.row_count, [&](int row, int) {
    if (step.rows[row].kv_entry == kPadding) return;
    rotate(keys, machine.kernels, row, qkv, heads, query_norm, query_rotary);
    if (!shares_kv) rotate_and_cache(keys, machine.kernels, row);
  });

  PagedAttention attention;
  attention.queries = qkv;
  attention.gates = gated ? keys.x + stored_heads * head_size : nullptr;
  attention.sinks = sinks;
  attention.query_stride = stride;
  attention.heads = heads;
  attention.kv_heads = kv_heads;
  attention.value_size = head_size;
  attention.scale = scale;
  attention.window = window;
  attention.causal = causal;
  attention.cache = cache;
  attention.step = step;
  attention.out = out;
  attention(machine);
}

}  // namespace sluice
