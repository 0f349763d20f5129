// Extended-range floating point: the exponent is a separate integer, so nothing overflows or
// underflows. F is float, double or a vector of doubles. Each operation rounds as F's would if it
// had the range.
#pragma once

#include <gradops/core/dtype.h>

#include <cmath>

namespace gradops::prodgrad {

// The layout of an IEEE number. `Exponent` is wide enough for any product that fits in memory.
template <class F>
struct Format {
  using Lane = double;
  typedef int64_t Exponent __attribute__((vector_size(sizeof(F))));
  using Bits = Exponent;
  static constexpr int kFraction = 52, kBias = 1023;
};

template <>
struct Format<double> {
  using Lane = double;
  using Exponent = int64_t;
  using Bits = int64_t;
  static constexpr int kFraction = 52, kBias = 1023;
};

template <>
struct Format<float> {
  using Lane = float;
  using Exponent = int64_t;
  using Bits = int32_t;
  static constexpr int kFraction = 23, kBias = 127;
};

// mantissa * 2^exponent. Zero, infinity and NaN are held in the mantissa, under any exponent. Other
// mantissas have magnitudes from 1 to 16, or down to 2^-kFraction if they come straight from a
// subnormal.
template <class F>
struct ExtendedFloat {
  F mantissa;
  typename Format<F>::Exponent exponent;
};

// A sum of products that multiplies as if term by term. Its value is not enough for that: term by
// term, (3 - 2) * infinity and (1 + 0) * infinity are NaN, and an empty sum times infinity is still
// empty. So it also tracks what multiplying by infinity would give.
template <class F>
struct ExtendedSum {
  ExtendedFloat<F> value;
  F times_infinity;  // Zero if and only if there are no terms.
};

namespace extended {

template <class F>
GRADOPS_INLINE F infinity() {
  return F{} + typename Format<F>::Lane(INFINITY);
}

template <class F>
GRADOPS_INLINE auto is_infinite(F x) {
  return (x < 0 ? -x : x) == infinity<F>();
}

template <class I>
GRADOPS_INLINE I at_least(I x, int least) {
  return x < least ? I{} + least : x;
}

// 2^exponent, which must be a normal number.
template <class F, class I>
GRADOPS_INLINE F power_of_two(I exponent) {
  using Bits = typename Format<F>::Bits;
  return bits::cast<F>((Bits(exponent) + Format<F>::kBias) << Format<F>::kFraction);
}

// x * 2^exponent. It multiplies x by a power of two, which unlike editing its bits preserves zero,
// infinity and NaN. The exponent field is rounded down to a multiple of 4, so that the power is a
// normal number even for the largest x.
template <class F>
GRADOPS_INLINE ExtendedFloat<F> normalised(
    F x, typename Format<F>::Exponent exponent = typename Format<F>::Exponent{}) {
  using Bits = typename Format<F>::Bits;
  constexpr int kFraction = Format<F>::kFraction, kBias = Format<F>::kBias;
  const Bits field = bits::cast<Bits>(x) & (Bits{} + (2 * kBias - 2)) << kFraction;
  const F scale = bits::cast<F>(((Bits{} + 2 * kBias) << kFraction) - field);
  return {x * scale, exponent + ((field >> kFraction) - kBias)};
}

}  // namespace extended

// The nearest F. The first of the two scalings is exact, so the result is rounded only once.
template <class F>
GRADOPS_INLINE F rounded(ExtendedFloat<F> x) {
  constexpr int kLimit = 2 * (Format<F>::kBias - Format<F>::kFraction - 2);
  const auto bounded = -extended::at_least(-extended::at_least(x.exponent, -kLimit), -kLimit);
  const auto exponent = typename Format<F>::Bits(bounded);
  const auto half = exponent >> 1;
  return x.mantissa * extended::power_of_two<F>(half) * extended::power_of_two<F>(exponent - half);
}

template <class F>
GRADOPS_INLINE F rounded(ExtendedSum<F> x) {
  return rounded(x.value);
}

template <class F>
GRADOPS_INLINE ExtendedFloat<F> operator*(ExtendedFloat<F> a, ExtendedFloat<F> b) {
  return extended::normalised(a.mantissa * b.mantissa, a.exponent + b.exponent);
}

template <class F>
GRADOPS_INLINE ExtendedSum<F> operator*(ExtendedFloat<F> a, ExtendedSum<F> b) {
  const auto is_empty = b.times_infinity == 0;
  const F times_infinity = is_empty ? F{} : a.mantissa * b.times_infinity;
  const F finite = is_empty ? F{} : a.mantissa * b.value.mantissa;
  const F mantissa = extended::is_infinite(a.mantissa) ? times_infinity : finite;
  return {extended::normalised(mantissa, a.exponent + b.value.exponent), times_infinity};
}

template <class F>
GRADOPS_INLINE ExtendedSum<F> operator*(ExtendedSum<F> a, ExtendedFloat<F> b) {
  return b * a;
}

template <class F>
GRADOPS_INLINE ExtendedSum<F> operator*(ExtendedSum<F> a, ExtendedSum<F> b) {
  const auto is_empty = (a.times_infinity == 0) | (b.times_infinity == 0);
  const F left = extended::is_infinite(b.value.mantissa) ? a.times_infinity : a.value.mantissa;
  const F right = extended::is_infinite(a.value.mantissa) ? b.times_infinity : b.value.mantissa;
  return {extended::normalised(is_empty ? F{} : left * right, a.value.exponent + b.value.exponent),
          is_empty ? F{} : a.times_infinity * b.times_infinity};
}

template <class F>
GRADOPS_INLINE ExtendedFloat<F> operator+(ExtendedFloat<F> a, ExtendedFloat<F> b) {
  // Exponent differences are clamped here: so small a term is lost in the rounding anyway, and
  // scaling it further could underflow.
  constexpr int kNegligible = Format<F>::kFraction + 3 - Format<F>::kBias;
  const F x = a.mantissa, y = b.mantissa;
  const auto x_exponent = x == 0 ? b.exponent : a.exponent;
  const auto y_exponent = y == 0 ? x_exponent : b.exponent;
  const auto top = x_exponent < y_exponent ? y_exponent : x_exponent;
  const F sum = x * extended::power_of_two<F>(extended::at_least(x_exponent - top, kNegligible)) +
                y * extended::power_of_two<F>(extended::at_least(y_exponent - top, kNegligible));
  return extended::normalised(sum, top);
}

template <class F>
GRADOPS_INLINE ExtendedSum<F> operator+(ExtendedSum<F> a, ExtendedSum<F> b) {
  return {a.value + b.value, a.times_infinity + b.times_infinity};
}

}  // namespace gradops::prodgrad
