// The vectors of doubles in which every CPU kernel computes.
#pragma once

#include <gradops/cpu/simd.h>

namespace gradops::prodgrad {

using V = cpu::Vec<double>;
inline constexpr int kLanes = cpu::kLanes<V>;

// The lanes of a vector that lie within a row.
using Mask = cpu::Prefix<V>;

// Independent products in flight, to hide the latency of a multiplication.
inline constexpr int kChains = 4;

// How many vectors to interleave where the count does not affect the rounding. Larger number types
// get fewer, since they take more registers and have independent operations of their own.
template <class Number>
inline constexpr int kInterleave = greater(kChains * sizeof(V) / sizeof(Number), 1);

// Narrowing a result to a subnormal float raises the underflow flag, which would needlessly fail
// the fast path. AVX-512 can suppress the flag. Elsewhere avoiding it takes several instructions,
// so that is done only if `is_tiny`.
template <class T>
GRADOPS_INLINE void store_result(T* to, Mask mask, V result, [[maybe_unused]] bool is_tiny) {
  if constexpr (std::is_same_v<T, float>) {
#ifdef __AVX512F__
    const auto floats = _mm512_maskz_cvt_roundpd_ps(-1, result, _MM_FROUND_NO_EXC);
    return cpu::Prefix<cpu::Vec<float, kLanes>>(mask.count()).store(to, floats);
#else
    if (is_tiny) [[unlikely]] {
      // Doubles near 2^-97 are spaced like the subnormal floats. Adding and subtracting it rounds
      // to that spacing, after which narrowing is exact.
      using Bits = cpu::Indices<V>;
      const Bits sign = bits::cast<Bits>(result) & INT64_MIN;
      const V magnitude = bits::cast<V>(bits::cast<Bits>(result) ^ sign);
      const V magic = magnitude < 0x1p-126 ? V{} + 0x1p-97 : V{};
      result = bits::cast<V>(bits::cast<Bits>(magnitude + magic - magic) | sign);
    }
#endif
  }
  mask.store(to, result);
}

}  // namespace gradops::prodgrad
