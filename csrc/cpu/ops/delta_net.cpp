// Gated DeltaNet, in two runs of the thread pool. A task is one head over all the tokens of one span.
//
// The first run convolves the query, key and value heads into scratch memory, keeping each head's tokens
// together. The second runs the delta rule for each value head. A recurrent state holds the value heads'
// matrices, followed by the convolution's last inputs.
#include <cmath>
#include <stdexcept>

#include "ops/spans.h"

namespace sluice {
namespace {

float* state_at(const DeltaNet& op, int32_t slot, size_t offset) {
  return slot == kPadding ? nullptr : op.states + slot * op.shape.state_floats() + offset;
}

float* convolved(const Machine& machine, const DeltaShape& shape, const StepSpan& span, int head) {
  const size_t channel = shape.first_channel(head);
  return machine.shared_scratch<float>() + span.first_row * shape.channels() + channel * span.count;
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
    if (row->hidden()) throw std::invalid_argument("DeltaNet takes chains of tokens, not trees");
  }
}

}  // namespace

Scratch DeltaNet::scratch(int rows, const DeltaShape& shape) {
  return {sizeof(float) * rows * shape.channels(), 0};
}

Convolution DeltaNet::convolution_of(const Machine& machine, int index, const StepSpan& span) const {
  const int channel = shape.first_channel(index);
  const bool is_query = index < shape.key_heads, is_value = index >= 2 * shape.key_heads;
  Convolution head{};
  head.stride = columns;
  head.x = x + span.first_row * head.stride + channel;
  head.tokens = span.count;
  head.size = is_value ? shape.value_size : shape.key_size;
  head.kernel_size = shape.kernel_size;
  head.channels = shape.channels();
  head.weights = convolution + channel;
  head.history = state_at(*this, span.source, shape.matrix_floats() + channel);
  head.length = is_query ? 1 / std::sqrt(static_cast<float>(shape.key_size)) : is_value ? 0 : 1;
  head.out = convolved(machine, shape, span, index);
  return head;
}

DeltaHead DeltaNet::head_of(const Machine& machine, int index, const StepSpan& span) const {
  const size_t first_value = index * shape.value_size, stride = columns;
  const float* gates = x + span.first_row * stride + shape.channels();
  DeltaHead head{};
  head.tokens = span.count;
  head.key_size = shape.key_size;
  head.value_size = shape.value_size;
  head.queries = convolved(machine, shape, span, shape.key_head(index));
  head.keys = convolved(machine, shape, span, shape.key_heads + shape.key_head(index));
  head.values = convolved(machine, shape, span, 2 * shape.key_heads + index);
  head.gates = gates + first_value;
  head.betas = gates + shape.values() + index;
  head.alphas = head.betas + shape.value_heads;
  head.stride = stride;
  head.decay_rate = decay_rate[index];
  head.decay_bias = decay_bias[index];
  head.norm = norm;
  head.state = state_at(*this, span.source, first_value * shape.key_size);
  head.out_stride = shape.values();
  head.out = out + span.first_row * head.out_stride + first_value;
  return head;
}

void DeltaNet::operator()(Machine& machine) const {
  check_spans(*this);
  for_each_head(machine.pool, step, shape.convolved_heads(), [&](int index, const StepSpan& span) {
    Convolution head = convolution_of(machine, index, span);
    head.new_history = state_at(*this, span.target, shape.matrix_floats() + shape.first_channel(index));
    machine.kernels.convolve(head);
  });
  for_each_head(machine.pool, step, shape.value_heads, [&](int index, const StepSpan& span) {
    DeltaHead head = head_of(machine, index, span);
    head.new_state = state_at(*this, span.target, index * shape.value_size * shape.key_size);
    machine.kernels.delta_rule(head);
  });
}

}  // namespace sluice
