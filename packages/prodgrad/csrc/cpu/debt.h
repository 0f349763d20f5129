// The product of a long line easily sinks below double's range, while every float result is zero
// anyway. To stay on the fast path, the numbers that pass between blocks borrow from their
// exponent: each is held at 2^debt times its true value. A result that is computed from them is too
// large, and so it is right if it still rounds to zero.
#pragma once

#include <cmath>

#include "block.h"

namespace gradops::prodgrad {

// Borrows what keeps `number` at 2^-300, or repays what it can. All its lanes are the same.
inline void settle(V& number, int64_t& debt) {
  constexpr int kFloor = -300;
  const double value = number[0];
  if (value == 0 || !std::isfinite(value)) return;
  const int64_t owed = greater(kFloor - (std::ilogb(value) - debt), 0);
  if (owed != debt) number = std::ldexp(value, owed - debt) - V{};
  debt = owed;
}

inline bool are_all_zero(const float* results, int64_t count) {
  uint32_t any = 0;
  for (int64_t k = 0; k < count; ++k) any |= bits::cast<uint32_t>(results[k]);
  return any << 1 == 0;
}

}  // namespace gradops::prodgrad
