#include "dispatch.h"

#ifdef TS_X86
#include <cpuid.h>
#endif

namespace tensorsmith {

extern const Kernels kernels_baseline, kernels_avx2, kernels_avx512;

std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets{{"baseline", &kernels_baseline}};
#ifdef TS_X86
  // The builtin also checks that the operating system saves the wide registers.
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!has_f16c || !__builtin_cpu_supports("avx2")) return sets;
  sets.push_back({"avx2", &kernels_avx2});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", &kernels_avx512});
  }
#endif
  return sets;
}

}  // namespace tensorsmith
