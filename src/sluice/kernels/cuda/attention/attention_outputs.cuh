// Merges the partial results of a block's warps, and then those of the blocks that share a long context.
#pragma once
#include "softmax.cuh"

// Four columns of a row, merged from partial results.
struct Merged {
  float4 values = {};
  float peak = NO_PEAK, sum = 0;

  DEVICE void add(float4 part, float2 peak_and_sum) {
    const float highest = fmaxf(peak, peak_and_sum.x);
    const float kept = fast_exp2(peak - highest), added = fast_exp2(peak_and_sum.x - highest);
    values = {values.x * kept + part.x * added, values.y * kept + part.y * added,
              values.z * kept + part.z * added, values.w * kept + part.w * added};
    sum = sum * kept + peak_and_sum.y * added, peak = highest;
  }

  // Merges every `stride`th of a row's partial results, from split `lowest` on.
  static DEVICE Merged of_splits(const float* partials, int column, int lowest, int splits, int stride) {
    constexpr int IN_FLIGHT = 16;
    Merged merged;
    for (int first = lowest; first < splits; first += IN_FLIGHT * stride) {
      float4 parts[IN_FLIGHT];
      float2 totals[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        const float* partial = partials + min(first + i * stride, splits - 1) * PARTIAL_SIZE;
        parts[i] = __ldcg(&at<float4>(partial + column)),
        totals[i] = __ldcg(&at<float2>(partial + VALUE_SIZE));
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++)
        if (first + i * stride < splits) merged.add(parts[i], totals[i]);
    }
    return merged;
  }

  DEVICE void store(const Arguments& args, int row, int head, int column) const {
    float scale = __fdividef(1.0f, sum);
    if (SINKS) scale *= share_beside_sink(args, head, peak, sum);
    float4 scales = {scale, scale, scale, scale};
    if (GATED) {
      const uint2 gates = at<uint2>(args.heads.gates(row, head) + column);
      const float2 a = from_pair(gates.x), b = from_pair(gates.y);
      scales = {scale * sigmoid(a.x), scale * sigmoid(a.y), scale * sigmoid(b.x), scale * sigmoid(b.y)};
    }
    at<uint2>(args.out + (u64(row) * args.heads.heads + head) * VALUE_SIZE + column) = {
        to_pair(values.x * scales.x, values.y * scales.y), to_pair(values.z * scales.z, values.w * scales.w)};
  }
};

// Calls `visit(query, column, head)` for every four columns of the block's rows. `head` is an index into all
// the step's rows and heads.
template <class Visit>
DEVICE void each_output(const Arguments& args, const Work& work, Visit visit) {
  for (int i = threadIdx.x; i < work.tokens * BLOCK_HEADS * (VALUE_SIZE / 4); i += THREADS) {
    const int query = i / (VALUE_SIZE / 4);
    visit(query, i % (VALUE_SIZE / 4) * 4, u64(work.row(query)) * args.heads.heads + work.head(query));
  }
}

// Adds a segment's results to those of the earlier passes. A warp takes a row at a time.
DEVICE void merge_outputs(const Arguments& args, const Work& work,
                          const float (&own)[QUERY_ROWS][PARTIAL_SIZE]) {
  constexpr int IN_FLIGHT = 8, TURNS = ceil_div(VALUE_SIZE, 4 * WARP);
  const int queries = work.tokens * BLOCK_HEADS;
  for (int first = warp_index() * IN_FLIGHT; first < queries; first += WARPS * IN_FLIGHT) {
    const auto each_part = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < IN_FLIGHT * TURNS; i++) {
        const int query = first + i / TURNS, column = (i % TURNS * WARP + lane_index()) * 4;
        if (query < queries && column < VALUE_SIZE)
          visit(i, query, column, u64(work.row(query)) * args.heads.heads + work.head(query));
      }
    };
    uint2 means[IN_FLIGHT * TURNS];
    float2 totals[IN_FLIGHT * TURNS];
    each_part([&](int i, int, int column, u64 head) {
      const bool continues = work.span.source != PADDING;
      means[i] = continues ? at<uint2>(args.out + head * VALUE_SIZE + column) : uint2{};
      totals[i] = continues ? at<float2>(args.partials + 2 * head) : float2{NO_PEAK, 0};
    });
    __syncwarp();  // every lane has read each total
    each_part([&](int i, int query, int column, u64 head) {
      const float2 a = from_pair(means[i].x), b = from_pair(means[i].y);
      const float sum = totals[i].y;
      Merged merged = {{a.x * sum, a.y * sum, b.x * sum, b.y * sum}, totals[i].x, sum};
      merged.add(at<float4>(&own[query][column]), at<float2>(&own[query][VALUE_SIZE]));
      merged.store(args, work.row(query), work.head(query), column);
      if (column == 0) at<float2>(args.partials + 2 * head) = {merged.peak, merged.sum};
    });
  }
}

DEVICE void write_outputs(const Arguments& args, const Work& work, const Partials& of_warps) {
  each_output(args, work, [&](int query, int column, u64 head) {
    Merged merged;
#pragma unroll
    for (int warp = 0; warp < KEY_WARPS; warp++)
      merged.add(at<float4>(&of_warps[warp][query][column]), at<float2>(&of_warps[warp][query][VALUE_SIZE]));
    if (work.splits == 1) return merged.store(args, work.row(query), work.head(query), column);
    float* partial = args.partials + (head * gridDim.z + blockIdx.z) * PARTIAL_SIZE;
    at<float4>(partial + column) = merged.values;
    if (column == 0) at<float2>(partial + VALUE_SIZE) = {merged.peak, merged.sum};
  });
  if (work.splits == 1 || MERGES_APART) return;

  int* finished = args.finished + work.row(0) * gridDim.x + blockIdx.x;
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(finished, 1) == work.splits - 1)) return;
  __threadfence();
  if (threadIdx.x == 0) *finished = 0;
  each_output(args, work, [&](int query, int column, u64 head) {
    const float* partials = args.partials + head * gridDim.z * PARTIAL_SIZE;
    const Merged merged = Merged::of_splits(partials, column, 0, work.splits, 1);
    merged.store(args, work.row(query), work.head(query), column);
  });
}
