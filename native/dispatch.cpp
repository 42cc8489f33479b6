#include "dispatch.h"

#ifdef TS_X86
#include <cpuid.h>
#endif

namespace tensorsmith {

extern const Kernels kernels_baseline, kernels_avx2, kernels_avx512;

// Not __builtin_cpu_supports, whose run-time library Clang doesn't link on Windows.
std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets{{"baseline", &kernels_baseline}};
#ifdef TS_X86
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned eax, features, ecx, edx;
  if (!__get_cpuid(1, &eax, &features, &ecx, &edx) || !has(ecx, bit_OSXSAVE | bit_AVX | bit_F16C)) return sets;
  if (!__get_cpuid_count(7, 0, &eax, &features, &ecx, &edx)) return sets;
  // The operating system must also save the wide registers.
  constexpr unsigned kSaves256 = 0x06, kSaves512 = 0xE6;
  unsigned saved;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
  if (!has(features, bit_AVX2) || !has(saved, kSaves256)) return sets;
  sets.push_back({"avx2", &kernels_avx2});
  if (has(features, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) && has(saved, kSaves512)) {
    sets.push_back({"avx512", &kernels_avx512});
  }
#endif
  return sets;
}

}  // namespace tensorsmith
