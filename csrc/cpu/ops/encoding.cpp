// The ops of encoders, whose steps hold whole sequences end to end.
//
// Attention reads keys and values where the matmul left them. A task is one head of the tiles that start in
// a run of rows. Tiles are counted from their sequence's start, so no result depends on the rest of the step.
#include "ops/encoding.h"

#include <algorithm>
#include <stdexcept>

namespace sluice {
namespace {

constexpr int kTaskRows = 128;
enum Pooling { kMean, kFirst, kLast };

struct TileMemory {
  AttentionScratch scratch;
  PartialAttention result;
};

void require(bool valid, const char* what) {
  if (!valid) throw std::out_of_range(what);
}

void check_span(const Step& step, int number) {
  require(number >= 0 && number < step.span_count, "a span is not in the step");
  const StepSpan& span = step.spans[number];
  require(span.first_row >= 0 && span.count > 0 && span.count <= step.row_count - span.first_row,
          "a span's rows are not in the step");
}

size_t row_floats(const PackedAttention& op) {
  return static_cast<size_t>(op.heads + 2 * op.kv_heads) * op.head_size;
}

// Attends from one head of the tile that starts at token `first` of a span.
void attend_tile(const PackedAttention& op, const Kernels& kernels, const StepSpan& span, int first, int head,
                 TileMemory& memory) {
  const int size = op.head_size, reach = op.window ? op.window : span.count;
  const size_t stride = row_floats(op);
  const float* rows = op.qkv + span.first_row * stride;
  const float* keys = rows + (op.heads + head / (op.heads / op.kv_heads)) * size;

  AttentionTile tile{};
  tile.count = std::min(kernels.tile_queries, span.count - first);
  for (int query = 0, at = first; query < tile.count; ++query, ++at) {
    tile.queries[query] = {rows + at * stride + head * size, at - reach, at + reach, 0};
  }
  tile.begin = std::max(0, first - reach) / kKeyBlock * kKeyBlock;
  tile.end = std::min(span.count, first + tile.count + reach);
  tile.layout.size = tile.value_size = size;
  tile.scale = op.scale;
  tile.keys = reinterpret_cast<const uint8_t*>(keys);
  tile.values = reinterpret_cast<const uint8_t*>(keys + op.kv_heads * size);
  tile.row_bytes = stride * sizeof(float);
  kernels.attend(tile, memory.scratch, memory.result);

  for (int query = 0; query < tile.count; ++query) {
    const float* values = memory.result.values + query * size;
    std::transform(values, values + size,
                   op.out + (static_cast<size_t>(span.first_row + first + query) * op.heads + head) * size,
                   [share = 1 / memory.result.sum[query]](float value) { return value * share; });
  }
}

}  // namespace

void AddRows::operator()(Machine& machine) const {
  for (int row = 0; row < rows; ++row)
    require(indices[row] >= 0 && indices[row] < table_rows, "an index is not in its table");
  for_each_row(machine.pool, rows, [&](size_t row, int) {
    machine.kernels.add_scaled(table + static_cast<size_t>(indices[row]) * columns, columns, 1,
                               out + row * columns);
  });
}

void LayerNorm::operator()(Machine& machine) const {
  for_each_row(machine.pool, rows,
               [&](size_t row, int) { machine.kernels.layer_norm(x + row * columns, columns, norm, bias); });
}

Scratch PackedAttention::scratch() { return {0, sizeof(TileMemory)}; }

void PackedAttention::operator()(Machine& machine) const {
  const Kernels& kernels = machine.kernels;
  for (int row = 0; row < step.row_count; ++row) {
    if (step.rows[row].span == kPadding) continue;
    check_span(step, step.rows[row].span);
    const StepSpan& span = step.spans[step.rows[row].span];
    const int position = step.rows[row].position;
    require(position == row - span.first_row && position >= 0 && position < std::min(span.count, positions),
            "a row is not at its position");
  }
  if (rotation.pairs || query_norm.weight || key_norm.weight) {
    for_each_row(machine.pool, step.row_count, [&](int row, int) {
      if (step.rows[row].span == kPadding) return;
      const float* angles = rotary + static_cast<size_t>(step.rows[row].position) * 2 * rotation.pairs;
      for (int head = 0; head < heads + kv_heads; ++head) {
        kernels.rotate_head(qkv + row * row_floats(*this) + head * head_size, head_size,
                            head < heads ? query_norm : key_norm, angles, rotation);
      }
    });
  }
  machine.pool.run(ceil_divide(step.row_count, kTaskRows) * heads, [&](int task, int thread) {
    const int first = task / heads * kTaskRows, end = std::min(step.row_count, first + kTaskRows);
    for (const StepRow* row = step.rows + first; row < step.rows + end; ++row) {
      // A tile's size is a power of two.
      if (row->span == kPadding || row->position & (kernels.tile_queries - 1)) continue;
      attend_tile(*this, kernels, step.spans[row->span], row->position, task % heads,
                  *machine.thread_scratch<TileMemory>(thread));
    }
  });
}

void PoolSpans::operator()(Machine& machine) const {
  for (int number = 0; number < count; ++number) check_span(step, number);
  machine.pool.run(count, [&](size_t number, int) {
    const StepSpan& span = step.spans[number];
    const size_t first = span.first_row + (pooling == kLast ? span.count - 1 : 0);
    const int rows = pooling == kMean ? span.count : 1;
    float* sums = out + number * columns;
    std::fill_n(sums, columns, 0.f);
    for (size_t row = first; row < first + rows; ++row)
      machine.kernels.add_scaled(x + row * columns, columns, 1 / static_cast<float>(rows), sums);
  });
}

}  // namespace sluice
