// What the processor can do. A query of an instruction set exists only on that set's architecture.
#pragma once

namespace sluice {

bool is_intel();

// These return whether the processor has the instructions and the operating system saves their registers.
bool can_run_avx2();
bool can_run_avx_vnni();
bool can_run_avx512_floats();  // only F and DQ
bool can_run_avx512();
bool can_run_amx();  // also asks Linux for permission to use AMX in this process
bool can_run_clflushopt();

bool can_run_dot_product();
bool can_run_i8mm();

}  // namespace sluice
