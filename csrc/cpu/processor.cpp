#include "processor.h"

#include <array>
#include <cstring>

#if defined(SLUICE_X86) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(SLUICE_X86)
#include <cpuid.h>
#elif defined(SLUICE_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(SLUICE_ARM)
#include <sys/auxv.h>
#endif

#if defined(SLUICE_AMX)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace sluice {

#if defined(SLUICE_X86)

namespace {

enum Register { kEax, kEbx, kEcx, kEdx };
using Registers = std::array<unsigned, 4>;

Registers cpuid(unsigned leaf, unsigned subleaf) {
  Registers out;
#if defined(_MSC_VER)
  __cpuidex(reinterpret_cast<int*>(out.data()), leaf, subleaf);
#else
  __cpuid_count(leaf, subleaf, out[kEax], out[kEbx], out[kEcx], out[kEdx]);
#endif
  return out;
}

// Leaf 7, the only one with subleaves here, gives zeros for those that it lacks.
bool reports(unsigned leaf, unsigned subleaf, Register where, unsigned bits) {
  return leaf <= cpuid(0, 0)[kEax] && (cpuid(leaf, subleaf)[where] & bits) == bits;
}

// Returns whether these bits of XCR0 are set. The processor must have reported OSXSAVE.
bool preserves(unsigned state) {
#if defined(_MSC_VER) && !defined(__clang__)
  const auto saved = _xgetbv(0);
#else
  unsigned saved;
  __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
#endif
  return (saved & state) == state;
}

}  // namespace

bool is_intel() { return std::memcmp(&cpuid(0, 0)[kEbx], "Genu", 4) == 0; }  // the start of "GenuineIntel"

bool can_run_avx2() {
  constexpr unsigned kFma = 1u << 12, kOsXsave = 1u << 27, kF16c = 1u << 29, kAvx2 = 1u << 5,
                     kYmmState = 0x06;
  return reports(1, 0, kEcx, kFma | kOsXsave | kF16c) && preserves(kYmmState) && reports(7, 0, kEbx, kAvx2);
}

bool can_run_avx_vnni() { return can_run_avx2() && reports(7, 1, kEax, 1u << 4); }

bool can_run_avx512_floats() {
  constexpr unsigned kFDq = 3u << 16, kZmmState = 0xe6;
  return can_run_avx2() && preserves(kZmmState) && reports(7, 0, kEbx, kFDq);
}

bool can_run_avx512() {
  constexpr unsigned kBwVl = 3u << 30, kVnni = 1u << 11;
  return can_run_avx512_floats() && reports(7, 0, kEbx, kBwVl) && reports(7, 0, kEcx, kVnni);
}

#if defined(SLUICE_AMX)
bool can_run_amx() {
  constexpr unsigned kTilesAndInt8 = 3u << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return can_run_avx512() && reports(7, 0, kEdx, kTilesAndInt8) &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

bool can_run_clflushopt() { return reports(7, 0, kEbx, 1u << 23); }

#else

bool is_intel() { return false; }

#endif

#if defined(SLUICE_ARM) && defined(__APPLE__)

static bool reports(const char* feature) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
}

bool can_run_dot_product() { return reports("hw.optional.arm.FEAT_DotProd"); }
bool can_run_i8mm() { return reports("hw.optional.arm.FEAT_I8MM"); }

#elif defined(SLUICE_ARM)

// Older C libraries do not name these bits, which are Linux's HWCAP_ASIMDDP and HWCAP2_I8MM.
bool can_run_dot_product() { return getauxval(AT_HWCAP) & 1ul << 20; }
bool can_run_i8mm() { return can_run_dot_product() && getauxval(AT_HWCAP2) & 1ul << 13; }

#endif

}  // namespace sluice
