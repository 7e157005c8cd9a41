// The long spans of a step that reads weights from disk. Any thread may drop one while the step runs.
//
// From the next layer on, no expert is read for a dropped span's rows, so their results are wrong. No op
// mixes the rows of different spans, so the other spans get the results that they would have had.
#pragma once

#include <atomic>
#include <deque>

#include "ops/ops.h"

namespace sluice {

// A CPU op throws this to end the replay of a step whose rows have all been dropped.
struct StepDropped {};

class LongSpans {
 public:
  explicit LongSpans(int step_rows) : step_rows_(step_rows) {}

  void add(int first_row, int rows) { spans_.emplace_back(first_row, rows); }
  void drop(int span) { spans_.at(span).dropped = true; }

  bool any_dropped() const { return dropped_rows() > 0; }
  bool all_dropped() const { return any_dropped() && dropped_rows() == step_rows_; }

  // Makes the dropped rows choose no expert.
  void withdraw(int32_t* choices, int used) const {
    for (const Span& span : spans_) {
      if (span.dropped) std::fill_n(choices + span.first_row * used, span.rows * used, kPadding);
    }
  }

 private:
  struct Span {
    Span(int first, int count) : first_row(first), rows(count) {}

    int first_row, rows;
    std::atomic<bool> dropped{false};
  };

  int dropped_rows() const {
    int rows = 0;
    for (const Span& span : spans_) rows += span.dropped ? span.rows : 0;
    return rows;
  }

  int step_rows_;
  std::deque<Span> spans_;
};

}  // namespace sluice
