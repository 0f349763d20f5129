// The CPU notes every overflow and underflow in sticky flags, so the fast path is watched for free.
#pragma once

#include <cfenv>

namespace gradops::prodgrad {

// For its lifetime, this thread has subnormals, rounds to nearest, and starts with clear flags.
class DefaultEnvironment {
 public:
  DefaultEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultEnvironment() { std::fesetenv(&saved_); }
  DefaultEnvironment(const DefaultEnvironment&) = delete;

 private:
  std::fenv_t saved_;
};

// What has befallen the fast numbers, from better to worse.
enum class Health { kSound, kUnderflowed, kBroken };

// Reads and clears the flags. Compilers do not order arithmetic against them, so this answers for
// results that have been stored to memory.
inline Health take_range_flags() {
  asm volatile("" ::: "memory");
  const int raised = std::fetestexcept(FE_OVERFLOW | FE_UNDERFLOW);
  if (!raised) return Health::kSound;
  std::feclearexcept(raised);
  return raised & FE_OVERFLOW ? Health::kBroken : Health::kUnderflowed;
}

}  // namespace gradops::prodgrad
