// LFM's short convolution. A task is a run of channels over all the tokens of one span. A recurrent state is
// the convolution's last inputs, and a node's trace is its own input.
#include "ops/hybrid.h"
#include "ops/recurrent.h"

namespace sluice {

void ShortConvolution::operator()(Machine& machine) const {
  if (!traces) check_chains(step, slots);
  const std::vector<int32_t> parents = traces ? parents_in_trees(step, slots) : std::vector<int32_t>();
  const size_t state_floats = static_cast<size_t>(kernel_size - 1) * channels;
  const int runs = ceil_divide(channels, kMaxConvolvedSize);
  for_each_head(machine.pool, step, runs, [&](int run, const StepSpan& span) {
    const int channel = run * kMaxConvolvedSize;
    const size_t first_row = span.first_row;
    Convolution head{};
    head.stride = 3 * channels;
    float* inputs = x + first_row * head.stride + channel;
    head.x = inputs;
    head.tokens = span.count;
    head.size = std::min(kMaxConvolvedSize, channels - channel);
    head.kernel_size = kernel_size;
    head.channels = channels;
    head.weights = weights + channel;
    head.out = out + first_row * channels + channel;
    if (span.source != kPadding) head.history = states + span.source * state_floats + channel;
    if (traces) {
      head.parents = parents.data() + first_row;
    } else {
      head.new_history = states + span.target * state_floats + channel;
    }
    machine.kernels.convolve_gated(head, inputs);
    for (int node = 0; traces && node < span.count; ++node) {
      std::copy_n(inputs + node * head.stride, head.size, traces + (first_row + node) * channels + channel);
    }
  });
}

void KeepInputs::operator()(Machine& machine) const {
  const std::vector<int> roots = accepted_roots(step, paths, slots);
  const int used = static_cast<int>(roots.size());
  machine.pool.run(layers * used, [&](int task, int) {
    const int root = roots[task % used];
    const size_t layer = task / used;
    const auto state_at = [&](int32_t slot) {
      return states + (layer * slots + slot) * (kernel_size - 1) * channels;
    };
    keep_history(kernel_size, channels, traces + layer * trace_rows * channels, channels, paths, root,
                 state_at(step.spans[root].source), state_at(step.spans[root].target));
  });
}

}  // namespace sluice
