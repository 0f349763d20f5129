// Scans and products over the lanes of one vector, in log2(kLanes) shuffles, for any number.
#pragma once

#include "block.h"

namespace gradops::prodgrad::lanes {

// Lane k of the result is lane Source(k) of a and b side by side.
template <auto Source, class T>
GRADOPS_INLINE T rearranged(T a, T b) {
  return fieldwise(
      a, b, [](auto x, auto y) GRADOPS_INLINE_LAMBDA { return cpu::rearranged<Source>(x, y); });
}

template <int By>
constexpr int source_before(int k) {
  return k >= By ? k - By : kLanes + k;
}
template <int By>
constexpr int source_after(int k) {
  return k + By < kLanes ? k + By : kLanes + k;
}
template <int Bit>
constexpr int source_opposite(int k) {
  return k ^ Bit;
}
template <int Lane>
constexpr int source_fixed(int) {
  return Lane;
}

// What lies `By` lanes earlier, or later; `fill` where that is outside the vector.
template <int By, class T>
GRADOPS_INLINE T before(T x, T fill) {
  return rearranged<source_before<By>>(x, fill);
}
template <int By, class T>
GRADOPS_INLINE T after(T x, T fill) {
  return rearranged<source_after<By>>(x, fill);
}

// One lane, in all of them.
template <int Lane, class T>
GRADOPS_INLINE T spread(T x) {
  return rearranged<source_fixed<Lane>>(x, x);
}

// x in the first `count` lanes, and `fill` in the others.
template <class T>
GRADOPS_INLINE T first(int64_t count, T x, T fill) {
  cpu::Indices<V> index;
  cpu::unroll<kLanes>([&](auto k) GRADOPS_INLINE_LAMBDA { index[k()] = k; });
  const auto is_kept = index < count;
  return fieldwise(x, fill, [&](auto a, auto b) GRADOPS_INLINE_LAMBDA { return is_kept ? a : b; });
}

// f(Int<1>), f(Int<2>), f(Int<4>), up to half the lanes.
template <class F>
GRADOPS_INLINE void for_each_distance(F&& f) {
  cpu::unroll<__builtin_ctz(kLanes)>([&](auto bit) GRADOPS_INLINE_LAMBDA { f(Int<(1 << bit)>{}); });
}

// In each vector, lane k becomes the product of the lanes up to k, in order. A scan is one long
// chain of dependent operations, so several are done abreast.
template <class T, int N>
GRADOPS_INLINE void scan_up(T (&x)[N], T identity) {
  for_each_distance([&](auto by) GRADOPS_INLINE_LAMBDA {
    cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { x[k] = before<by>(x[k], identity) * x[k]; });
  });
}

// The same for the lanes from k on.
template <class T, int N>
GRADOPS_INLINE void scan_down(T (&x)[N], T identity) {
  for_each_distance([&](auto by) GRADOPS_INLINE_LAMBDA {
    cpu::unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { x[k] = x[k] * after<by>(x[k], identity); });
  });
}

// Returns the product of all lanes, in each, and multiplies `others` by that of the other lanes.
template <class T, class U>
GRADOPS_INLINE T product(T x, U& others) {
  for_each_distance([&](auto bit) GRADOPS_INLINE_LAMBDA {
    const T opposite = rearranged<source_opposite<bit>>(x, x);
    others = opposite * others;
    x = x * opposite;
  });
  return x;
}

}  // namespace gradops::prodgrad::lanes
