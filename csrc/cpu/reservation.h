// Sizes the scratch memory from a model's limits, and checks that each op fits in it.
#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>

#include "ops/encoding.h"
#include "ops/ops.h"
#include "ops/sparse.h"

namespace sluice {

// The thread count, and enough scratch memory for every op within the limits.
struct Reservation {
  Reservation(int thread_count, int rows, int width, int vocabulary, int hidden_size,
              std::optional<DeltaShape> delta, std::optional<ExpertShape> experts,
              std::optional<MlaShape> latent, int sparse_width)
      : threads(thread_count) {
    include(Matmul::scratch(rows, width));
    include(PagedAttention::scratch(threads));
    include(PackedAttention::scratch());
    include(Sample::scratch(vocabulary));
    if (delta) include(DeltaNet::scratch(rows, *delta));
    if (experts) include(Route::scratch(rows, hidden_size, *experts));
    if (experts) include(MoeBlock::scratch(rows, hidden_size, *experts));
    if (latent) include(MlaAttention::scratch(threads, rows, *latent));
    if (sparse_width) include(SparseMlp::scratch(rows, hidden_size, sparse_width));
  }

  void include(Scratch need) {
    scratch = {std::max(scratch.shared, need.shared), std::max(scratch.per_thread, need.per_thread)};
  }

  void check(const std::string& op, Scratch need) const {
    if (need.shared > scratch.shared || need.per_thread > scratch.per_thread) {
      throw std::invalid_argument(op + " exceeds the scratch memory reserved; state its sizes in the limits");
    }
  }

  int threads;
  Scratch scratch{};
};

}  // namespace sluice
