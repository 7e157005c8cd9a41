// The kernel that follows attention if it MERGES_APART. With WIDE heads or very many splits, one block takes
// longer to merge the partial results than all the blocks took to compute them, so this spreads that work.
//
// The grid is (a token's columns, query tiles, TILE_TOKENS). `ways` neighbouring lanes share four columns,
// and divide the splits between them.
#pragma once
#include "attention_outputs.cuh"

constexpr int MERGE_THREADS = 128;

struct MergeArguments {
  Arguments attention;
  int most_splits, ways;
};

KERNEL(merge_splits, MERGE_THREADS, 1, MergeArguments) {
  const Arguments& attention = args.attention;
  allow_next_kernel();
  Work work;
  if (!find_tile<TILE_TOKENS>(attention.spans, attention.span_count, blockIdx.y, work.span, work.first_token))
    return leave_kernel();
  work.take_tile(attention, 0);
  work.take_split(attention, 0, args.most_splits);
  if (work.splits == 1 || int(blockIdx.z) >= work.tokens) return leave_kernel();

  const int thread = blockIdx.x * MERGE_THREADS + threadIdx.x, way = thread % args.ways;
  const int place = thread / args.ways * 4, head = place / VALUE_SIZE, column = place % VALUE_SIZE;
  const int row = work.row(0) + blockIdx.z;
  const bool exists = head < attention.heads.heads;
  const u64 first_partial = (u64(row) * attention.heads.heads + head) * args.most_splits;
  await_earlier_kernels();
  Merged merged = Merged::of_splits(attention.partials + first_partial * PARTIAL_SIZE, column, way,
                                    exists ? work.splits : 0, args.ways);
  for (int distance = 1; distance < args.ways; distance *= 2) {
    const auto other = [&](float own) { return __shfl_xor_sync(ALL_LANES, own, distance); };
    const float4 own = merged.values;
    merged.add({other(own.x), other(own.y), other(own.z), other(own.w)},
               {other(merged.peak), other(merged.sum)});
  }
  if (exists && way == 0) merged.store(attention, row, head, column);
}
