// Scans and products over the lanes of one vector, in log2(kLanes) shuffles, for any number.
#pragma once

#include "../algebra.h"
#include "vector.h"

namespace gradops::prodgrad::lanes {

// Lane k of the result is lane Source(k) of a and b side by side.
template <auto Source, class T>
GRADOPS_INLINE T rearranged(T a, T b) {
  return fieldwise(
      a, b, [](auto x, auto y) GRADOPS_INLINE_LAMBDA { return cpu::rearranged<Source>(x, y); });
}

template <int By>
constexpr int source_up(int k) {
  return k >= By ? k - By : kLanes + k;
}
template <int By>
constexpr int source_down(int k) {
  return k + By < kLanes ? k + By : kLanes + k;
}
template <int Bit>
constexpr int source_xor(int k) {
  return k ^ Bit;
}
template <int Lane>
constexpr int source_fixed(int) {
  return Lane;
}

// As CUDA's __shfl_up and __shfl_down: lane k takes lane k - By, or k + By. A lane whose source is
// outside the vector takes `fill`.
template <int By, class T>
GRADOPS_INLINE T shuffle_up(T x, T fill) {
  return rearranged<source_up<By>>(x, fill);
}
template <int By, class T>
GRADOPS_INLINE T shuffle_down(T x, T fill) {
  return rearranged<source_down<By>>(x, fill);
}

// Copies one lane to all of them.
template <int Lane, class T>
GRADOPS_INLINE T broadcast(T x) {
  return rearranged<source_fixed<Lane>>(x, x);
}

// x in the first `count` lanes, and `fill` in the others.
template <class T>
GRADOPS_INLINE T keep_first(int64_t count, T x, T fill) {
  cpu::Indices<V> index;
  cpu::unroll<kLanes>([&](auto k) GRADOPS_INLINE_LAMBDA { index[k()] = k; });
  const auto is_kept = index < count;
  return fieldwise(x, fill, [&](auto a, auto b) GRADOPS_INLINE_LAMBDA { return is_kept ? a : b; });
}

// Calls f(Int<1>), f(Int<2>), f(Int<4>) and so on, up to half the lanes.
template <class F>
GRADOPS_INLINE void for_each_distance(F&& f) {
  cpu::unroll<__builtin_ctz(kLanes)>([&](auto bit) GRADOPS_INLINE_LAMBDA { f(Int<(1 << bit)>{}); });
}

// In each vector, lane k becomes the product of lanes 0 to k, in order. A scan is one chain of
// dependent operations, so N of them are interleaved to hide its latency.
template <class T, int N>
GRADOPS_INLINE void inclusive_scan(T (&x)[N], T identity) {
  for_each_distance([&](auto by) GRADOPS_INLINE_LAMBDA {
    cpu::unroll<N>([&](auto k)
                       GRADOPS_INLINE_LAMBDA { x[k] = shuffle_up<by>(x[k], identity) * x[k]; });
  });
}

// In each vector, lane k becomes the product of the lanes from k to the last.
template <class T, int N>
GRADOPS_INLINE void reverse_inclusive_scan(T (&x)[N], T identity) {
  for_each_distance([&](auto by) GRADOPS_INLINE_LAMBDA {
    cpu::unroll<N>([&](auto k)
                       GRADOPS_INLINE_LAMBDA { x[k] = x[k] * shuffle_down<by>(x[k], identity); });
  });
}

// Moves each lane `By` places on, upwards or downwards in memory.
template <bool Up, int By>
GRADOPS_INLINE V moved(V x, V fill) {
  return Up ? shuffle_up<By>(x, fill) : shuffle_down<By>(x, fill);
}

// Takes `carry` through a step in each lane, which maps it to scale * carry + shift. Returns its
// values after each.
template <bool Up>
GRADOPS_INLINE V advance(V scale, V shift, V& carry) {
  for_each_distance([&](auto by) GRADOPS_INLINE_LAMBDA {
    shift += scale * moved<Up, by>(shift, V{});
    scale *= moved<Up, by>(scale, V{} + 1);
  });
  const V carries = scale * carry + shift;
  // Broadcasting `carries` would put a shuffle in the chain from one vector to the next.
  constexpr int kLast = Up ? kLanes - 1 : 0;
  carry = broadcast<kLast>(scale) * carry + broadcast<kLast>(shift);
  return carries;
}

// A butterfly reduction. Every lane of the result is the product of all lanes of x, and lane k of
// `others` is multiplied by all of them but lane k.
template <class T, class U>
GRADOPS_INLINE T reduce(T x, U& others) {
  for_each_distance([&](auto bit) GRADOPS_INLINE_LAMBDA {
    const T opposite = rearranged<source_xor<bit>>(x, x);
    others = opposite * others;
    x = x * opposite;
  });
  return x;
}

// Lane k of the result is the product of all lanes of x[k], rounded as in `reduce`.
template <class T, int N>
GRADOPS_INLINE T reduce_each(const T (&x)[N]) {
  if constexpr (N == 1) {
    return x[0];
  } else {
    constexpr int kBit = kLanes / N;
    T merged[N / 2];
    cpu::unroll<N / 2>([&](auto k) GRADOPS_INLINE_LAMBDA {
      const T a = x[2 * k], b = x[2 * k + 1];
      merged[k] = rearranged<cpu::alternating<kBit, 0, kLanes>>(a, b) *
                  rearranged<cpu::alternating<kBit, 1, kLanes>>(a, b);
    });
    return reduce_each(merged);
  }
}

}  // namespace gradops::prodgrad::lanes
