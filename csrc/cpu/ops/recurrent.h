// What the ops with a recurrent state share: the checks of their slots, and the convolution's history.
#pragma once

#include <algorithm>

#include "ops/drafting.h"
#include "ops/spans.h"

namespace sluice {

inline void check_chains(const Step& step, int slots) {
  for (const StepSpan* span = step.spans; span < step.spans + step.span_count; ++span) {
    if (span->count &&
        (span->source < kPadding || span->source >= slots || span->target < 0 || span->target >= slots)) {
      throw std::out_of_range("a span goes from state " + std::to_string(span->source) + " to state " +
                              std::to_string(span->target) + ", and there are " + std::to_string(slots));
    }
  }
  for (const StepRow* row = step.rows; row < step.rows + step.row_count; ++row) {
    if (row->hidden()) throw std::invalid_argument("a recurrent op takes chains of tokens, not trees");
  }
}

// Checks a step of trees, and returns each row's parent within its span.
inline std::vector<int32_t> parents_in_trees(const Step& step, int slots) {
  check_trees(step);
  std::vector<int32_t> parents(step.row_count);
  for (const StepSpan* span = step.spans; span < step.spans + step.span_count; ++span) {
    if (span->count) check_index("state", span->source, slots);
    for (int at = 0; at < span->count; ++at) {
      parents[span->first_row + at] = parent_of(step.rows + span->first_row, at);
    }
  }
  return parents;
}

// Checks the paths, and lists the roots that have one.
inline std::vector<int> accepted_roots(const Step& step, const Paths& paths, int slots) {
  check_trees(step);
  std::vector<int> roots;
  for (int root = 0; root < step.span_count; ++root) {
    if (paths.counts[root] == 0) continue;
    check_index("depth", paths.counts[root] - 1, step.spans[root].count);
    check_index("state", step.spans[root].source, slots);
    check_index("state", step.spans[root].target, slots);
    roots.push_back(root);
  }
  return roots;
}

// Writes the history after a root's path. Traces are `stride` floats apart, and start with the row's input.
inline void keep_history(int kernel_size, size_t channels, const float* traces, size_t stride,
                         const Paths& paths, int root, const float* history, float* new_history) {
  const int kept = kernel_size - 1;
  for (int at = 0; at < kept; ++at) {  // oldest first, since the new history may replace the old
    const int token = paths.counts[root] - kept + at;
    const float* input =
        token < 0 ? history + (kept + token) * channels : traces + paths.rows_of(root)[token] * stride;
    std::copy_n(input, channels, new_history + at * channels);
  }
}

}  // namespace sluice
