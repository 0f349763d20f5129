// The CPU notes every overflow and underflow in sticky flags, so a fast path is watched for free.
#pragma once

#include <cfenv>

namespace gradops::cpu {

// Reads and clears this thread's FE_OVERFLOW and FE_UNDERFLOW. Compilers do not order arithmetic
// against them, so this answers for results that have been stored to memory.
inline int take_range_flags() {
  asm volatile("" ::: "memory");
  const int raised = std::fetestexcept(FE_OVERFLOW | FE_UNDERFLOW);
  if (raised) std::feclearexcept(raised);
  return raised;
}

}  // namespace gradops::cpu
