// Attention over the paged cache, once the step's keys and values are in it.
//
// The queries of a span that share a key head are cut into tiles, and a tile is a task. A decoding span
// has too few tiles to occupy the threads, so their keys are split into parts whose softmaxes are merged
// afterwards. How it is split depends on that span alone, so the rest of the step does not change its result.
#include <algorithm>
#include <cmath>
#include <utility>

#include "ops/ops.h"

namespace sluice {
namespace {

constexpr int kTasksPerThread = 4;
constexpr int kLeastPartKeys = 128;

struct ThreadScratch {
  AttentionScratch scratch;
  PartialAttention partial;
};

struct Output {
  float* values;
  const float* gates;  // or null
};

// Numbers the step's tiles: by span, then key head, then position.
class Tiles {
 public:
  Tiles(const PagedAttention& op, int tile_queries)
      : op_(op), group_(op.heads / op.kv_heads), size_(tile_queries) {
    for (int index = 0; index < op.step.span_count; ++index) {
      const StepSpan& span = op.step.spans[index];
      count += op.kv_heads * per_head(span);
    }
  }

  int parts(int index, int threads) const {
    const StepSpan& span = *find(index);
    if (span.count > 1) return 1;
    const int keys = op_.window ? std::min(span.past + 1, op_.window) : span.past + 1;
    return std::max(
        1, std::min(kTasksPerThread * threads / (op_.kv_heads * per_head(span)), keys / kLeastPartKeys));
  }

  // Describes tile `index` over all its keys, and where each of its queries' results goes.
  void describe(int index, AttentionTile& tile, Output* outputs) const {
    const StepSpan* span = find(index);
    const int kv_head = index / per_head(*span), first = index % per_head(*span) * size_;
    tile.count = std::min(size_, span->count * group_ - first);
    tile.decoding = span->count == 1;
    tile.past = span->past;
    tile.head_size = op_.head_size;
    tile.value_size = op_.value_size;
    tile.scale = op_.scale;
    const size_t head_at = static_cast<size_t>(kv_head) * kPageTokens * op_.head_size;
    tile.keys = op_.keys + head_at;
    tile.values = op_.values + head_at;
    tile.page_stride = op_.page_stride;
    tile.pages = op_.step.pages + span->first_page;
    tile.begin = INT32_MAX;
    for (int query = 0; query < tile.count; ++query) {
      const int token = (first + query) / group_, head = kv_head * group_ + (first + query) % group_;
      const size_t row = span->first_row + token;
      const StepRow& entry = op_.step.rows[row];
      const int first_key = op_.window ? std::max(0, entry.position - op_.window + 1) : 0;
      const size_t at = row * op_.query_stride + head * op_.head_size;
      const int last_key = span->past + (op_.causal ? token : span->count - 1);
      tile.queries[query] = {op_.queries + at, first_key, last_key, entry.hidden()};
      tile.begin = std::min(tile.begin, first_key / kKeyBlock * kKeyBlock);
      tile.end = last_key + 1;
      outputs[query] = {op_.out + (row * op_.heads + head) * op_.head_size,
                        op_.gates ? op_.gates + at : nullptr};
    }
  }

  int count = 0;

 private:
  // A tile's span. `index` becomes its number within that.
  const StepSpan* find(int& index) const {
    const StepSpan* span = op_.step.spans;
    for (; index >= op_.kv_heads * per_head(*span); ++span) index -= op_.kv_heads * per_head(*span);
    return span;
  }

  int per_head(const StepSpan& span) const { return ceil_divide(span.count * group_, size_); }

  const PagedAttention& op_;
  int group_, size_;
};

void narrow_to_part(AttentionTile& tile, int part, int parts) {
  const int64_t blocks = ceil_divide(tile.end - tile.begin, kKeyBlock);
  tile.end = std::min(tile.end, tile.begin + static_cast<int>(blocks * (part + 1) / parts) * kKeyBlock);
  tile.begin += static_cast<int>(blocks * part / parts) * kKeyBlock;
}

void merge(const Kernels& kernels, const AttentionTile& tile, const PartialAttention* partials, int parts,
           const Output* outputs) {
  const int size = tile.value_size;
  for (int query = 0; query < tile.count; ++query) {
    float best = partials[0].maximum[query], sum = 0;
    for (int part = 1; part < parts; ++part) best = std::max(best, partials[part].maximum[query]);
    const auto weight = [&](int part) {
      return parts == 1 ? 1 : std::exp(partials[part].maximum[query] - best);
    };
    for (int part = 0; part < parts; ++part) sum += weight(part) * partials[part].sum[query];
    float* out = outputs[query].values;
    for (int part = 0; part < parts; ++part) {
      const float* values = partials[part].values + query * size;
      const float factor = weight(part) / sum;
      for (int at = 0; at < size; ++at) out[at] = (part ? out[at] : 0) + factor * values[at];
    }
    if (outputs[query].gates) kernels.gate_head(out, size, outputs[query].gates);
  }
}

// Runs the tiles from `first` on that the scratch memory has partial results for, and returns where they end.
int run_round(const Tiles& tiles, int first, Machine& machine) {
  struct Task {
    int tile, part, parts, partial;
  };
  std::vector<Task> tasks, merges;
  int end = first;
  for (int used = 0; end < tiles.count; ++end) {
    const int parts = tiles.parts(end, machine.pool.threads());
    if (parts > 1 && used + parts > kTasksPerThread * machine.pool.threads()) break;
    for (int part = 0; part < parts; ++part) tasks.push_back({end, part, parts, used + part});
    if (parts > 1) merges.push_back({end, 0, parts, std::exchange(used, used + parts)});
  }

  PartialAttention* partials = machine.shared_scratch<PartialAttention>();
  machine.pool.run(static_cast<int>(tasks.size()), [&](int index, int thread) {
    const Task& task = tasks[index];
    ThreadScratch& own = *machine.thread_scratch<ThreadScratch>(thread);
    AttentionTile tile;
    Output outputs[kMaxTileQueries];
    tiles.describe(task.tile, tile, outputs);
    narrow_to_part(tile, task.part, task.parts);
    machine.kernels.attend(tile, own.scratch, task.parts == 1 ? own.partial : partials[task.partial]);
    if (task.parts == 1) merge(machine.kernels, tile, &own.partial, 1, outputs);
  });
  if (merges.empty()) return end;
  machine.pool.run(static_cast<int>(merges.size()), [&](int index, int) {
    AttentionTile tile;
    Output outputs[kMaxTileQueries];
    tiles.describe(merges[index].tile, tile, outputs);
    merge(machine.kernels, tile, partials + merges[index].partial, merges[index].parts, outputs);
  });
  return end;
}

}  // namespace

Scratch PagedAttention::scratch(int threads) {
  return {sizeof(PartialAttention) * kTasksPerThread * threads, sizeof(ThreadScratch)};
}

void PagedAttention::operator()(Machine& machine) const {
  const Tiles tiles(*this, machine.kernels.tile_queries);
  for (int done = 0; done < tiles.count;) done = run_round(tiles, done, machine);
}

}  // namespace sluice
