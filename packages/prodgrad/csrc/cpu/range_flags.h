// Watches the fast path through the processor's overflow and underflow flags.
#pragma once

#include <gradops/cpu/range_flags.h>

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

inline Health take_range_flags() {
  const int raised = cpu::take_range_flags();
  return raised & FE_OVERFLOW ? Health::kBroken : raised ? Health::kUnderflowed : Health::kSound;
}

}  // namespace gradops::prodgrad
