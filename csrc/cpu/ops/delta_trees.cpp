// Gated DeltaNet over draft trees, in the two runs of `delta_net.cpp`, and the state after an accepted path.
//
// A node gets a trace instead of a state. The trace holds all that the state takes from a token: the
// convolution's input, the keys, and each value head's correction and decay. When a path is committed, a task
// is one value head of one span in one layer, or that layer's convolution history. Mamba-2's correction is
// its value times its step size.
#include "ops/recurrent.h"

namespace sluice {

TraceLayout::TraceLayout(const DeltaShape& shape)
    : keys(shape.channels()),
      corrections(keys + shape.key_heads * shape.key_size),
      decays(corrections + shape.values()),
      floats(whole_lines(sizeof(float) * (decays + shape.value_heads)) / sizeof(float)) {}

void DeltaTrees::operator()(Machine& machine) const {
  const Step& step = net.step;
  const DeltaShape& shape = net.shape;
  const TraceLayout layout(shape);
  const std::vector<int32_t> parents = parents_in_trees(step, net.slots);

  for_each_head(machine.pool, step, shape.convolved_heads(), [&](int index, const StepSpan& span) {
    Convolution head = net.convolution_of(machine, index, span);
    head.parents = parents.data() + span.first_row;
    machine.kernels.convolve(head);
    const int key_head = index - shape.key_heads;
    for (int token = 0; token < span.count; ++token) {
      float* trace = traces + (span.first_row + token) * layout.floats;
      std::copy_n(head.x + token * head.stride, head.size, trace + net.channel_of(index));
      if (key_head < 0 || key_head >= shape.key_heads) continue;
      std::copy_n(head.out + token * head.size, head.size, trace + layout.keys + key_head * head.size);
    }
  });

  for_each_head(machine.pool, step, shape.value_heads, [&](int index, const StepSpan& span) {
    float* first = traces + span.first_row * layout.floats;
    (net.is_mamba() ? machine.kernels.scan_tree : machine.kernels.delta_tree)(
        net.head_of(machine, index, span),
        {parents.data() + span.first_row, first + layout.corrections + index * shape.value_size,
         first + layout.decays + index, layout.floats});
  });
  if (net.is_mamba()) net.norm_groups(machine);
}

void KeepStates::operator()(Machine& machine) const {
  const TraceLayout layout(shape);
  const std::vector<int> roots = accepted_roots(step, paths, slots);
  const int parts = shape.value_heads + 1, used = static_cast<int>(roots.size());
  machine.pool.run(layers * used * parts, [&](int task, int) {
    const int index = task % parts, root = roots[task / parts % used];
    const size_t layer = task / parts / used, first_value = index * shape.value_size;
    const float* first = traces + layer * trace_rows * layout.floats;
    const auto state_at = [&](int32_t slot) {
      return states + (layer * slots + slot) * shape.state_floats() + first_value * shape.key_size;
    };
    DeltaPath path;
    path.rows = paths.rows_of(root);
    path.tokens = paths.counts[root];
    path.state = state_at(step.spans[root].source);
    path.new_state = state_at(step.spans[root].target);
    if (index == shape.value_heads) {  // the history follows the last head's matrix
      return keep_history(shape.kernel_size, shape.channels(), first, layout.floats, paths, root, path.state,
                          path.new_state);
    }
    path.key_size = shape.key_size;
    path.value_size = shape.value_size;
    path.keys = first + layout.keys + shape.key_head(index) * shape.key_size;
    path.corrections = first + layout.corrections + first_value;
    path.decays = first + layout.decays + index;
    path.stride = layout.floats;
    machine.kernels.keep_path(path);
  });
}

}  // namespace sluice
