// How the 1-D depthwise kernels divide their work.
//
// A thread takes a run of one channel's steps at a time. They are a dilation apart, so every layer
// looks undilated to it. A team of threads shares a channel, and the layout decides only which
// threads are neighbours in a warp.
#pragma once

#include <gradops/cuda/divisor.cuh>
#include <gradops/cuda/split_k.cuh>

#include "../depthwise1d.h"

namespace gradops::convgrad::depthwise1d {

using cuda::kWarpSize;

// Small blocks leave fewer of an SM's registers unused.
inline constexpr int kWarpBits = 5, kBlockBits = 7, kThreads = 1 << kBlockBits;

// A kernel holds this many taps in registers.
inline constexpr int kFewTaps = 4, kManyTaps = 8;

// Launch bounds ask for as many resident blocks as fit without spills. Short types need a few more
// registers on compute capability 10.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ / 100 == 10
inline constexpr int kFewerForShortTypes = 1;
#else
inline constexpr int kFewerForShortTypes = 0;
#endif

template <class T, class Index, int Usual>
inline constexpr int kResidentBlocks =
    sizeof(Index) == 8 ? 1 : Usual - (sizeof(T) == 2 ? kFewerForShortTypes : 0);

// Calls f(T{}, Index{}), where an Index counts steps, runs and blocks. Offsets always have 64 bits.
// The kernels for int64_t are plain and small. They also serve float64.
template <class F>
void dispatch_types(const Depthwise1d& p, F&& f) {
  const int64_t steps = greater(p.input.size[2], p.output.size[2]) + p.span() + 32 * p.dilation;
  const int64_t stride = greater(greater(p.input.stride[2], p.output.stride[2]),
                                 greater(p.states.stride[2], p.input.size[1]));
  constexpr int64_t kMost = 1 << 30;
  const bool fits = steps < kMost / p.input.size[0] && stride < kMost / p.dilation &&
                    p.width() < kMost / greater(p.input.size[1], 2 * cuda::kEnoughBlocks);
  dispatch(p.input.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) < 8) {
      if (fits) return f(T{}, int{});
    }
    f(T{}, int64_t{});
  });
}

template <class Index>
struct Run {
  Index sample, channel, first;
  cuda::Divisor<Index> dilation;
};

// What a thread does for one block. Only the weight's gradient has more than one chunk of taps.
template <class Index>
struct Task {
  Index first_channel, channel, split, chunk;
};

// The bits that index `count` things, up to `most`.
inline int bits_for(int64_t count, int most) {
  int bits = 0;
  while (bits < most && int64_t{1} << bits < count) ++bits;
  return bits;
}

// A row is covered by runs of `run_steps`, from its start to `steps`. The result has `length`.
struct Cover {
  int64_t steps, length;
  int run_steps;
  bool has_sums;  // Then a split costs a second launch.
};

template <class Index>
struct Tiling {
  Index channels;
  // From its lowest bits up, a thread's index holds its lane in a team, its team, and its group.
  int lane_bits, team_bits;
  // Runs start on the vectors of a dense result, whose rows are this much longer than a multiple.
  unsigned skew;
  Index runs, runs_per_split, blocks;
  cuda::Divisor<Index> dilation, phases, runs_per_row, channel_blocks, splits;

  // `source` is read, and may have another layout than the results.
  Tiling(const Depthwise1d& p, const View<3>& source, const Cover& cover) {
    channels = source.size[1];
    const int64_t spacing = p.width() > 1 ? p.dilation : lesser(p.dilation, cover.steps);
    dilation = spacing;
    const bool is_skewed = spacing == 1 && !p.channels_last && cover.steps > cover.run_steps;
    skew = is_skewed ? cover.length % cover.run_steps : 0;
    const int64_t steps = cover.steps + (skew ? cover.run_steps - 1 : 0);
    phases = lesser(spacing, steps);
    runs_per_row = phases.value() * ceil_div(steps, spacing * cover.run_steps);
    runs = source.size[0] * runs_per_row.value();

    // This fills a large GPU. It is a constant so that a sum's bits do not depend on the card.
    const int64_t enough_threads = cover.has_sums ? 1 << 17 : 1 << 18;
    if (p.channels_last || is_channels_last(source)) {
      // With both layouts at once, a warp's 2 runs of 16 channels are whole sectors of each.
      const bool is_mixed = !p.channels_last || source.stride[2] == 1;
      team_bits = bits_for(channels, kWarpBits - is_mixed);
      lane_bits = kWarpBits - team_bits;
    } else {
      const int64_t members = lesser(greater(enough_threads / 2 / channels + 1, kWarpSize), runs);
      team_bits = kBlockBits - bits_for(members, kBlockBits);
      lane_bits = lesser(kBlockBits - team_bits, kWarpBits);
    }
    channel_blocks = ceil_div(channels, teams());

    // A thread takes several runs for each load of its weights, unless that would leave SMs idle.
    const int64_t turns = ceil_div(runs, members()), whole = channel_blocks.value();
    const int64_t to_fill = cover.has_sums && turns <= 4 ? 1 : enough_threads / kThreads / whole;
    const int64_t to_balance = lesser(ceil_div(2 * cuda::kEnoughBlocks, whole), turns / 8);
    runs_per_split = ceil_div(turns, greater(greater(to_fill, to_balance), 1)) * members();
    splits = ceil_div(runs, runs_per_split);
    blocks = whole * splits.value();
  }

  GRADOPS_INLINE int teams() const { return 1 << team_bits; }
  GRADOPS_INLINE int members() const { return kThreads >> team_bits; }
  GRADOPS_INLINE int groups() const { return members() >> lane_bits; }
  __device__ __forceinline__ int lane() const { return threadIdx.x & ((1 << lane_bits) - 1); }
  __device__ __forceinline__ int team() const { return (threadIdx.x >> lane_bits) & (teams() - 1); }
  __device__ __forceinline__ int group() const { return threadIdx.x >> (lane_bits + team_bits); }

  // Calls f(task) in all the threads of a block, also those beyond the last channel.
  template <class F>
  __device__ __forceinline__ void for_each_task(Index chunks, F&& f) const {
    for (Index block = blockIdx.x; block < blocks * chunks; block += gridDim.x) {
      Index rest = block;
      const Index first_channel = channel_blocks.peel(rest) << team_bits;
      const Index split = splits.peel(rest);
      f(Task<Index>{first_channel, first_channel + team(), split, rest});
    }
  }

  template <int Steps, class F>
  __device__ __forceinline__ void for_each_run(const Task<Index>& task, F&& f) const {
    const Index begin = task.split * runs_per_split;
    const Index end = runs - begin < runs_per_split ? runs : begin + runs_per_split;
    for (Index run = begin + (group() << lane_bits | lane()); run < end; run += members()) {
      Index sample = run, index = runs_per_row.peel(sample);
      const unsigned row = unsigned(sample) * unsigned(channels) + unsigned(task.channel);
      const Index first = dilation.value() == 1 ? -Index(row * skew % Steps) : phases.peel(index);
      f(Run<Index>{sample, task.channel, first + index * Steps * dilation.value(), dilation});
    }
  }
};

}  // namespace gradops::convgrad::depthwise1d
