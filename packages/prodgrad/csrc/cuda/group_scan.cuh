// How threads share lines. A group of threads scans one line, a tile at a time, with a few items of
// the tile for each thread. A group is one thread for a very short line, and up to a block for a
// long one. Where lines lie side by side in memory, the threads of several groups are interleaved,
// so that their loads coalesce.
#pragma once

#include <gradops/cuda/launch.cuh>

#include "../algebra.h"

namespace gradops::prodgrad {

using cuda::kThreads, cuda::kWarpSize;
inline constexpr int kWarps = kThreads / kWarpSize;

struct ThreadGroups {
  int64_t lines;
  int interleave;       // How many groups alternate, thread by thread.
  int group_size;       // Threads in each group.
  int64_t tiles;        // Tiles in each line.
  int64_t line_blocks;  // Thread blocks that it takes to give every line a group.
  int log2_interleave = 0, log2_group_size = 0;

  ThreadGroups(int64_t lines, int64_t adjacent_lines, int64_t threads_per_line,
               int64_t wanted_size = kThreads)
      : lines(lines) {
    while (1 << log2_interleave < lesser(adjacent_lines, 16)) ++log2_interleave;
    interleave = 1 << log2_interleave;
    const int64_t size = lesser(lesser(threads_per_line, wanted_size), kThreads / interleave);
    while (1 << log2_group_size < size) ++log2_group_size;
    group_size = 1 << log2_group_size;
    tiles = ceil_div(threads_per_line, group_size);
    line_blocks = ceil_div(lines, per_block());
  }

  GRADOPS_INLINE int per_block() const { return kThreads >> log2_group_size; }

  __device__ int rank() const { return threadIdx.x >> log2_interleave & (group_size - 1); }

  // This thread's group, among those of its block.
  __device__ int group() const {
    return (threadIdx.x >> log2_group_size & -interleave) | (threadIdx.x & (interleave - 1));
  }

  // This thread's line. It may be past the last one: such a group must still join in the scans.
  __device__ int64_t line(int64_t line_block) const { return line_block * per_block() + group(); }
};

// The reduction of a run of steps, in the direction of a scan. As in any segmented scan, a flag
// records a segment boundary within the run, which discards whatever came before.
template <class T, bool Segmented = true>
struct Partial {
  T value;
  int has_boundary = false;

  __device__ __forceinline__ Partial after(Partial earlier) const {
    return has_boundary ? *this : Partial{value * earlier.value, earlier.has_boundary};
  }
};

template <class T>
struct Partial<T, false> {
  T value;

  __device__ __forceinline__ Partial after(Partial earlier) const {
    return {value * earlier.value};
  }
};

template <class T>
GRADOPS_INLINE int64_t shared_bytes(const ThreadGroups& groups) {
  return kWarps * groups.interleave * sizeof(Partial<T>);
}

template <class T, bool Segmented>
__device__ __forceinline__ Partial<T, Segmented> shuffled(Partial<T, Segmented> x, int source) {
  const auto shuffle = [=](auto field, auto) { return __shfl_sync(~0u, field, source); };
  if constexpr (Segmented) {
    return fieldwise(x, x, shuffle);
  } else {
    return {fieldwise(x.value, x.value, shuffle)};
  }
}

// An exclusive scan over the group: returns `carry` combined with the partials of the threads
// before this one or, if `Reverse`, after it. `carry` is advanced past the whole group. Every
// thread of the block must call this.
template <bool Reverse, class P>
__device__ __forceinline__ P group_scan(const ThreadGroups& groups, P own, P& carry) {
  const int interleave = groups.interleave, span = interleave * groups.group_size;
  const int width = span < kWarpSize ? span : kWarpSize;
  const int lane = threadIdx.x % kWarpSize, toward_start = Reverse ? 1 : -1;
  const int position = (Reverse ? ~lane : lane) & (width - 1);

  // The first thread takes in the carry, if the group is within one warp.
  P carry_in = carry;
  if (span == width && position < interleave) own = own.after(carry);
  if (groups.group_size == 1) {
    carry = own;
    return carry_in;
  }
#pragma unroll 1
  for (int distance = interleave; distance < width; distance *= 2) {
    const P earlier = shuffled(own, lane + toward_start * distance);
    if (position >= distance) own = own.after(earlier);
  }
  const P within_warp = shuffled(own, lane + toward_start * interleave);

  // The group's last thread in each warp now holds that warp's total.
  if (span == width) {
    carry = shuffled(own, lane - toward_start * ((width - 1 - position) & -interleave));
    return position < interleave ? carry_in : within_warp;
  }
  P* const warp_totals = cuda::shared_memory<P>() + (lane & (interleave - 1));
  const int warp = threadIdx.x / kWarpSize, warps = span / kWarpSize;
  if (position >= width - interleave) warp_totals[warp * interleave] = own;
  __syncthreads();
#pragma unroll 1
  for (int k = 0; k < warps; ++k) {
    const int other = (warp & -warps) + (Reverse ? warps - 1 - k : k);
    if (other == warp) carry_in = carry;
    carry = warp_totals[other * interleave].after(carry);
  }
  __syncthreads();
  return position < interleave ? carry_in : within_warp.after(carry_in);
}

}  // namespace gradops::prodgrad
