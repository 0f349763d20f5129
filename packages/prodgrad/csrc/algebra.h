// The numbers that kernels are written on. With factors a(i) and upstream gradients g(i):
//
//   prefix    P(0) = 1,  P(i + 1) = P(i) a(i)
//   adjoint   R(i) = a(i) R(i + 1) + what P(i) gets from g
//   gradient  P(i) times what P(i + 1) gets, from R(i + 1) and from g
//
// Nothing is divided, so a zero is a factor like any other. Dual numbers turn the same recurrences
// into their derivatives along a direction.
#pragma once

#include "wide.h"

namespace gradops::prodgrad {

// The machine's own numbers. They are right as long as all is finite and nothing leaves the range.
template <class F>
struct Fast {
  using Float = F;
  using Factor = F;
  using Adjoint = F;

  static GRADOPS_INLINE F factor(F x) { return x; }
  static GRADOPS_INLINE F weight(F g) { return g; }
  static GRADOPS_INLINE F read(F x) { return x; }
};

// Right everywhere. A weight of zero is no term at all, whatever it multiplies.
template <class F>
struct Careful {
  using Float = F;
  using Factor = Term<F>;
  using Adjoint = Sum<F>;

  static GRADOPS_INLINE Factor factor(F x) { return wide::normalised(x); }
  static GRADOPS_INLINE Adjoint weight(F g) {
    return {wide::normalised(g), g == 0 ? F{} : g * wide::infinity<F>()};
  }
  static GRADOPS_INLINE F read(auto x) { return rounded(x); }
};

template <class Value, class Slope>
struct Dual {
  Value value;
  Slope slope;
};

template <class A, class B, class Slope>
GRADOPS_INLINE auto operator*(Dual<A, Slope> a, Dual<B, Slope> b) {
  return Dual<decltype(a.value * b.value), Slope>{a.value * b.value,
                                                  a.value * b.slope + a.slope * b.value};
}

template <class T>
GRADOPS_INLINE Dual<T, T> operator+(Dual<T, T> a, Dual<T, T> b) {
  return {a.value + b.value, a.slope + b.slope};
}

// `Numbers` is Fast or Careful. If `Directed`, inputs move along v, and results are their slopes.
template <class Numbers, bool Directed>
struct Algebra {
  using Float = typename Numbers::Float;
  template <class Value>
  using Jet = std::conditional_t<Directed, Dual<Value, typename Numbers::Adjoint>, Value>;
  using Factor = Jet<typename Numbers::Factor>;
  using Adjoint = Jet<typename Numbers::Adjoint>;

  static constexpr bool kDirected = Directed;
  static constexpr bool kFast = std::is_base_of_v<Fast<Float>, Numbers>;

  static GRADOPS_INLINE Factor factor(Float x, Float v) { return jet(Numbers::factor(x), v); }
  static GRADOPS_INLINE Adjoint weight(Float g, Float v) { return jet(Numbers::weight(g), v); }
  static GRADOPS_INLINE Factor one() { return factor(Float{} + 1, Float{}); }
  static GRADOPS_INLINE Adjoint nothing() { return weight(Float{}, Float{}); }

  static GRADOPS_INLINE Float read(auto x) {
    if constexpr (Directed) {
      return Numbers::read(x.slope);
    } else {
      return Numbers::read(x);
    }
  }

 private:
  template <class Value>
  static GRADOPS_INLINE Jet<Value> jet(Value value, [[maybe_unused]] Float slope) {
    if constexpr (Directed) {
      return {value, Numbers::weight(slope)};
    } else {
      return value;
    }
  }
};

// What a run of steps does to the adjoint: it leaves as scale * R + shift, if it entered as R.
template <class A>
struct Affine {
  typename A::Factor scale;
  typename A::Adjoint shift;

  static GRADOPS_INLINE Affine identity() { return {A::one(), A::nothing()}; }

  GRADOPS_INLINE typename A::Adjoint operator()(typename A::Adjoint adjoint) const {
    return scale * adjoint + shift;
  }

  // This run, followed by a later one.
  GRADOPS_INLINE Affine operator*(Affine later) const {
    return {scale * later.scale, (*this)(later.shift)};
  }
};

// f on each pair of matching machine numbers. Every composite number here has two members.
template <class T, class F>
GRADOPS_INLINE T fieldwise(T a, T b, F f) {
  if constexpr (std::is_class_v<T>) {
    const auto [a_first, a_second] = a;
    const auto [b_first, b_second] = b;
    return {fieldwise(a_first, b_first, f), fieldwise(a_second, b_second, f)};
  } else {
    return f(a, b);
  }
}

}  // namespace gradops::prodgrad
