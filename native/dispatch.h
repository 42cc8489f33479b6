// Chooses among the builds of the kernels at run time.
#pragma once

#include <vector>

#include "kernels.h"

namespace tensorsmith {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// What this processor and its operating system can run, slowest first. Never empty.
std::vector<InstructionSet> supported_instruction_sets();

}  // namespace tensorsmith
