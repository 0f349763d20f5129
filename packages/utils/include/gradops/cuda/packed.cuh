// Neighbouring elements, which a thread moves in the widest words there are.
#pragma once

namespace gradops::cuda {

template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Packed {
  T values[N];
};

template <class T>
using Quad = Packed<T, 4>;

}  // namespace gradops::cuda
