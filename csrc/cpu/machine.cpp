#include "machine.h"

#include <stdexcept>

#include "processor.h"

namespace sluice {

std::vector<InstructionSet> supported_sets() {
  std::vector<InstructionSet> sets;
#if defined(SLUICE_X86)
#if defined(SLUICE_AMX)
  if (can_run_amx()) sets.push_back({"amx", &avx512::kAmxKernels});
#endif
  if (can_run_avx512()) sets.push_back({"avx512", &avx512::kKernels});
#if defined(SLUICE_AVX_VNNI)
  if (can_run_avx_vnni()) sets.push_back({"avxvnni", &avxvnni::kKernels});
#endif
  if (can_run_avx2()) sets.push_back({"avx2", &avx2::kKernels});
#elif defined(SLUICE_ARM)
  if (can_run_i8mm()) sets.push_back({"i8mm", &i8mm::kKernels});
  if (can_run_dot_product()) sets.push_back({"neon", &neon::kKernels});
#endif
  sets.push_back({"portable", &portable::kKernels});
  return sets;
}

size_t Scratch::thread_offset(int thread) const {
  return whole_lines(shared) + thread * whole_lines(per_thread);
}

Machine::Machine(const Kernels& chosen, int threads, Scratch scratch)
    : kernels(chosen), pool(threads), scratch_(scratch), memory_(scratch.total(threads)) {}

const Kernels& find_kernels(const std::string& isa) {
  for (const InstructionSet& set : supported_sets()) {
    if (isa == set.name) return *set.kernels;
  }
  throw std::invalid_argument("this processor cannot run the " + isa + " kernels");
}

const FormatKernels& find_format(const Kernels& kernels, const std::string& name) {
  for (int index = 0; index < kernels.format_count; ++index) {
    if (name == kernels.formats[index].name) return kernels.formats[index];
  }
  throw std::invalid_argument("the CPU kernels have no decoder for " + name);
}

}  // namespace sluice
