// Gated DeltaNet, in two runs of the pool. A task is one head of one span, from its first token to its last.
//
// The first run convolves the query, key and value heads into scratch memory, a head's tokens together. The
// second runs the delta rule for each value head. Tasks go by head and then by span, so that the threads'
// shares are alike when the spans' lengths are not. A state is the value heads' matrices and then the
// convolution's last inputs.
#include <cmath>
#include <stdexcept>

#include "ops/ops.h"

namespace sluice {
namespace {

// Calls `use(head, span)` for `heads` heads of every used span.
template <class Use>
void for_each_head(Pool& pool, const Step& step, int heads, const Use& use) {
  int spans = step.span_count;
  while (spans > 0 && step.spans[spans - 1].count == 0) --spans;
  pool.run(heads * spans, [&](int task, int) {
    const StepSpan& span = step.spans[task % spans];
    if (span.count) use(task / spans, span);
  });
}

void check_spans(const DeltaNet& op) {
  for (const StepSpan* span = op.step.spans; span < op.step.spans + op.step.span_count; ++span) {
    if (span->count && (span->source < kPadding || span->source >= op.slots || span->target < 0 ||
                        span->target >= op.slots)) {
      throw std::out_of_range("a span goes from state " + std::to_string(span->source) + " to state " +
                              std::to_string(span->target) + ", and there are " + std::to_string(op.slots));
    }
  }
  for (const StepRow* row = op.step.rows; row < op.step.rows + op.step.row_count; ++row) {
    if (row->hidden_low || row->hidden_high)
      throw std::invalid_argument("DeltaNet takes chains of tokens, not trees");
  }
}

}  // namespace

Scratch DeltaNet::scratch(int rows, const DeltaShape& shape) {
  return {sizeof(float) * rows * shape.channels(), 0};
}

void DeltaNet::operator()(Machine& machine) const {
  check_spans(*this);
  const size_t channels = shape.channels(), stride = columns;
  const int key_width = shape.key_heads * shape.key_size, values_at = 2 * key_width;
  const auto state_at = [&](int32_t slot, size_t offset) {
    return slot == kPadding ? nullptr : states + slot * shape.state_floats() + offset;
  };
  const auto convolved = [&](const StepSpan& span, size_t channel) {
    return machine.shared_scratch<float>() + span.first_row * channels + channel * span.count;
  };

  for_each_head(machine.pool, step, 2 * shape.key_heads + shape.value_heads,
                [&](int index, const StepSpan& span) {
                  const int value_head = index - 2 * shape.key_heads;
                  const int channel =
                      value_head < 0 ? index * shape.key_size : values_at + value_head * shape.value_size;
                  Convolution head;
                  head.x = x + span.first_row * stride + channel;
                  head.stride = stride;
                  head.tokens = span.count;
                  head.size = value_head < 0 ? shape.key_size : shape.value_size;
                  head.taps = shape.taps;
                  head.channels = channels;
                  head.weights = convolution + channel;
                  head.history = state_at(span.source, shape.matrix_floats() + channel);
                  head.new_history = state_at(span.target, shape.matrix_floats() + channel);
                  head.length = index < shape.key_heads ? 1 / std::sqrt(static_cast<float>(shape.key_size))
                                : value_head < 0        ? 1
                                                        : 0;
                  head.out = convolved(span, channel);
                  machine.kernels.convolve(head);
                });

  for_each_head(machine.pool, step, shape.value_heads, [&](int index, const StepSpan& span) {
    const int key_head =
        shape.tiled ? index % shape.key_heads : index / (shape.value_heads / shape.key_heads);
    const size_t first_value = index * shape.value_size;
    const float* gates = x + span.first_row * stride + channels;
    DeltaHead head;
    head.tokens = span.count;
    head.key_size = shape.key_size;
    head.value_size = shape.value_size;
    head.queries = convolved(span, key_head * shape.key_size);
    head.keys = convolved(span, key_width + key_head * shape.key_size);
    head.values = convolved(span, values_at + first_value);
    head.gates = gates + first_value;
    head.betas = gates + shape.values() + index;
    head.alphas = head.betas + shape.value_heads;
    head.stride = stride;
    head.decay_rate = decay_rate[index];
    head.decay_bias = decay_bias[index];
    head.norm = norm;
    head.state = state_at(span.source, first_value * shape.key_size);
    head.new_state = state_at(span.target, first_value * shape.key_size);
    head.out_stride = shape.values();
    head.out = out + span.first_row * head.out_stride + first_value;
    machine.kernels.delta_rule(head);
  });
}

}  // namespace sluice
