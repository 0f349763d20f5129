// How threads share lines. A team takes one line, a tile at a time, with an item for each member.
// One thread is a team for a very short line, a warp or a block for a long one. Where lines lie
// side by side in memory, the members of several teams alternate, so that their loads coalesce.
#pragma once

#include <gradops/cuda/launch.cuh>

#include "../algebra.h"

namespace gradops::prodgrad {

using cuda::kThreads, cuda::kWarpSize;
inline constexpr int kWarps = kThreads / kWarpSize;

struct Teams {
  int64_t lines;
  int abreast = 1;  // How many teams alternate.
  int members = 1;
  int64_t tiles;   // In each line.
  int64_t groups;  // Of the lines that one block takes.

  Teams(int64_t lines, int64_t adjacent_lines, int64_t items) : lines(lines) {
    while (abreast < lesser(adjacent_lines, 16)) abreast *= 2;
    while (members < lesser(items, kThreads / abreast)) members *= 2;
    tiles = ceil_div(items, members);
    groups = ceil_div(lines, kThreads / members);
  }

  __device__ int member() const { return threadIdx.x / abreast % members; }

  // It may be past the last line: such a team still joins in the scans.
  __device__ int64_t line(int64_t group) const {
    const int team = threadIdx.x / (abreast * members) * abreast + threadIdx.x % abreast;
    return group * (kThreads / members) + team;
  }
};

// What a stretch of steps passes on to the next, in one direction. If a segment ends within it,
// nothing gets through from further away.
template <class T>
struct Stretch {
  T value;
  int is_cut;

  __device__ __forceinline__ Stretch after(Stretch farther) const {
    return is_cut ? *this : Stretch{value * farther.value, farther.is_cut};
  }
};

template <class T>
GRADOPS_INLINE int64_t shared_bytes(const Teams& teams) {
  return kWarps * teams.abreast * sizeof(Stretch<T>);
}

// Returns what reaches this member from `carry` through the members before it or, if `Down`, after
// it. `carry` is taken past the whole team. Every thread of the block must call this.
template <bool Down, class T>
__device__ __forceinline__ Stretch<T> scan(const Teams& teams, Stretch<T> own, Stretch<T>& carry) {
  const auto shuffled = [](Stretch<T> x, int source) {
    return fieldwise(x, x, [=](auto field, auto) { return __shfl_sync(~0u, field, source); });
  };
  const int abreast = teams.abreast, width = lesser(abreast * teams.members, kWarpSize);
  const int lane = threadIdx.x % kWarpSize, toward_start = Down ? 1 : -1;
  const int place = Down ? width - 1 - lane % width : lane % width;

#pragma unroll 1
  for (int distance = abreast; distance < width; distance *= 2) {
    const Stretch<T> farther = shuffled(own, lane + toward_start * distance);
    if (place >= distance) own = own.after(farther);
  }
  const Stretch<T> within_warp = shuffled(own, lane + toward_start * abreast);

  // The last member in each warp now has that warp's total.
  Stretch<T>* const totals = cuda::shared_memory<Stretch<T>>() + lane % abreast;
  const int warp = threadIdx.x / kWarpSize, warps = abreast * teams.members / width;
  Stretch<T> entering = carry;
  if (warps == 1) {
    const int to_last = (width - 1 - place) / abreast * abreast;
    carry = shuffled(own, lane - toward_start * to_last).after(carry);
  } else {
    if (place >= width - abreast) totals[warp * abreast] = own;
    __syncthreads();
#pragma unroll 1
    for (int k = 0; k < warps; ++k) {
      const int other = warp / warps * warps + (Down ? warps - 1 - k : k);
      if (other == warp) entering = carry;
      carry = totals[other * abreast].after(carry);
    }
    __syncthreads();
  }
  return place < abreast ? entering : within_warp.after(entering);
}

}  // namespace gradops::prodgrad
