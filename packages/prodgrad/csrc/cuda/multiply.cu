// The CUDA entry point. Every op is a scan of the prefixes and, in the backward pass, a reverse
// scan of the suffixes. A group of threads (group_scan.cuh) takes a partition of a line: one or
// more tiles. A line of several partitions is done by reduce-then-scan, in three kernels:
//
//   upsweep     reduces each partition to a partial
//   scan_spine  scans the partials into the carry that enters each partition
//   downsweep   scans each partition from its carry, and writes the results
//
// A line of one partition needs only the downsweep, and a total needs none. The shortest lines have
// kernels of their own, in short_lines.cuh. No block ever waits for another. Values that pass
// between threads are always in extended range, since a GPU has no overflow or underflow flags.
#include "fast_items.cuh"
#include "general_items.cuh"
#include "offsets.cuh"
#include "short_lines.cuh"

namespace gradops::prodgrad {
namespace {

template <class Items>
struct Partitions {
  Cursor origin;
  int64_t count;  // Partitions in each line.
  int64_t tiles;  // Tiles in each partition.
  // The workspace: a partial for each partition of each line. It is empty if lines have only one.
  typename Items::PrefixPartial* prefixes;
  typename Items::SuffixPartial* suffixes;
};

// One partition of a block's lines, as one thread sees it.
template <class Items>
struct Task {
  const Params& p;
  const ThreadGroups& groups;
  Cursor line;
  bool exists;
  int64_t first_tile = 0;
  int tiles;
  int64_t partial_index = -1;  // Its index in the workspace, or -1 if it has none.

  __device__ __forceinline__ Task(const Params& p, const ThreadGroups& groups,
                                  const Partitions<Items>& partitions, int64_t index)
      : p(p), groups(groups), line(partitions.origin), tiles(partitions.tiles) {
    const bool is_split = partitions.count > 1;
    const int64_t number = groups.line(is_split ? cuda::peel(index, groups.line_blocks) : index);
    line.advance(p.lines, number);
    exists = number < groups.lines;
    if (!is_split) return;
    if (exists) partial_index = index * groups.lines + number;
    first_tile = index * partitions.tiles;
    tiles = lesser(tiles, groups.tiles - first_tile);
  }

  __device__ __forceinline__ Items items(int tile) const {
    return Items(p, line, exists, (first_tile + tile) * groups.group_size + groups.rank());
  }
};

template <class Items>
__global__ void __launch_bounds__(kThreads, Items::kMinBlocksPerSm)
    upsweep(const __grid_constant__ Params p, const ThreadGroups groups,
            const Partitions<Items> partitions) {
  for (int64_t index = blockIdx.x; index < partitions.count * groups.line_blocks;
       index += gridDim.x) {
    const Task<Items> task(p, groups, partitions, index);
    auto prefix = Items::identity_prefix(), own = prefix;
    [[maybe_unused]] auto suffix = Items::identity_suffix();
    // Where there can be no segments, the order of the factors is free, so one scan is enough.
    for (int tile = 0; tile < task.tiles; ++tile) {
      const Items items = task.items(tile);
      own = Items::kSegmented ? items.prefix() : items.prefix().after(own);
      if (Items::kSegmented || tile + 1 == task.tiles) group_scan<false>(groups, own, prefix);
      if constexpr (Items::kBackward && !Items::kUnordered) {
        auto later = Items::identity_suffix();
        group_scan<true>(groups, items.suffix(), later);
        suffix = suffix.after(later);
      } else if constexpr (Items::kBackward) {
        suffix = prefix;
      }
    }
    if (!task.exists || groups.rank() != 0) continue;
    if (Items::is_reduction(p) && partitions.count == 1) {
      Items::write_total(p, task.line, prefix.value);
    } else {
      partitions.prefixes[task.partial_index] = prefix;
      if constexpr (Items::kBackward) partitions.suffixes[task.partial_index] = suffix;
    }
  }
}

// Replaces each of a line's partials by the carry that enters it: an exclusive scan, in place.
// Returns their reduction.
template <class P>
__device__ __forceinline__ P scan_partials(const ThreadGroups& groups, int64_t line, P* partials,
                                           int64_t count, bool reverse, P identity) {
  // Each thread reduces a run of partials, so one group scan is enough however many there are.
  const int64_t first = groups.rank() * groups.tiles;
  const int64_t end = line < groups.lines ? lesser(first + groups.tiles, count) : 0;
  const auto at = [&](int64_t k) -> auto& {
    return partials[(reverse ? count - 1 - k : k) * groups.lines + line];
  };
  P own = identity, carry = identity;
#pragma unroll 1
  for (int64_t k = first; k < end; ++k) own = P(at(k)).after(own);
  P carry_in = group_scan<false>(groups, own, carry);
#pragma unroll 1
  for (int64_t k = first; k < end; ++k) {
    const P next = P(at(k)).after(carry_in);
    at(k) = carry_in;
    carry_in = next;
  }
  return carry;
}

template <class Items>
__global__ void __launch_bounds__(kThreads, 1)
    scan_spine(const __grid_constant__ Params p, const ThreadGroups groups,
               const Partitions<Items> partitions) {
  for (int64_t line_block = blockIdx.x; line_block < groups.line_blocks; line_block += gridDim.x) {
    const int64_t line = groups.line(line_block);
    const auto total = scan_partials(groups, line, partitions.prefixes, partitions.count, false,
                                     Items::identity_prefix());
    if constexpr (Items::kBackward) {
      scan_partials(groups, line, partitions.suffixes, partitions.count, true,
                    Items::identity_suffix());
    } else if (Items::is_reduction(p) && line < groups.lines && groups.rank() == 0) {
      Cursor start = partitions.origin;
      start.advance(p.lines, line);
      Items::write_total(p, start, total.value);
    }
  }
}

template <class Items>
__device__ __forceinline__ void downsweep_forward(const Task<Items>& task,
                                                  typename Items::PrefixPartial prefix) {
  for (int tile = 0; tile < task.tiles; ++tile) {
    const Items items = task.items(tile);
    items.write_output(group_scan<false>(task.groups, items.prefix(), prefix).value);
  }
}

// The tiles are visited last to first, so a first pass saves a checkpoint of the prefix that enters
// each, in shared memory. In a group of several warps, the barriers within `group_scan` also order
// the checkpoints' writes and reads.
template <class Items>
__device__ __forceinline__ void downsweep_backward(const Task<Items>& task,
                                                   typename Items::PrefixPartial prefix,
                                                   typename Items::SuffixPartial suffix) {
  const ThreadGroups& groups = task.groups;
  const auto checkpoint = [&](int tile) -> auto& {
    auto* const checkpoints =
        cuda::shared_memory<unsigned char>() + shared_bytes<typename Items::Suffix>(groups);
    const int index = tile * groups.per_block() + groups.group();
    return reinterpret_cast<decltype(prefix)*>(checkpoints)[index];
  };
  const int last = task.tiles - 1;
  for (int tile = 0; tile < last; ++tile) {
    if (groups.rank() == 0) checkpoint(tile) = prefix;
    group_scan<false>(groups, task.items(tile).prefix(), prefix);
  }
  for (int tile = last; tile >= 0; --tile) {
    if (tile < last) prefix = checkpoint(tile);
    __syncwarp();
    const Items items = task.items(tile);
    const auto carry_in = group_scan<false>(groups, items.prefix(), prefix).value;
    items.write_gradient(carry_in, group_scan<true>(groups, items.suffix(), suffix).value);
  }
}

// As above, for a total without segments. The order of its factors is free, so each thread's tiles
// count as consecutive: a thread keeps its own checkpoints, and the group scans only once.
template <class Items>
__device__ __forceinline__ void downsweep_unordered(const Task<Items>& task,
                                                    typename Items::PrefixPartial before,
                                                    typename Items::SuffixPartial after) {
  using Factor = typename Items::Factor;
  auto* const checkpoints = reinterpret_cast<Factor*>(cuda::shared_memory<unsigned char>() +
                                                      shared_bytes<Factor>(task.groups));
  const int last = task.tiles - 1;
  Factor prefix = Items::identity_prefix().value, rest = prefix;
  for (int tile = 0; tile < last; ++tile) {
    checkpoints[tile * kThreads + threadIdx.x] = prefix;
    prefix = prefix * task.items(tile).prefix().value;
  }
  for (int tile = last; tile >= 0; --tile) {
    const Items items = task.items(tile);
    const Factor product = items.prefix().value;
    if (tile == last) {
      const decltype(before) own{prefix * product};
      rest = group_scan<false>(task.groups, own, before).value;
      rest = rest * group_scan<true>(task.groups, own, after).value;
    } else {
      prefix = checkpoints[tile * kThreads + threadIdx.x];
    }
    items.write_gradient(prefix, rest);
    rest = rest * product;
  }
}

template <class Items>
__global__ void __launch_bounds__(kThreads, Items::kMinBlocksPerSm)
    downsweep(const __grid_constant__ Params p, const ThreadGroups groups,
              const Partitions<Items> partitions) {
  for (int64_t index = blockIdx.x; index < partitions.count * groups.line_blocks;
       index += gridDim.x) {
    const Task<Items> task(p, groups, partitions, index);
    auto prefix = Items::identity_prefix();
    if (task.partial_index >= 0) prefix = partitions.prefixes[task.partial_index];
    if constexpr (Items::kBackward) {
      auto suffix = Items::identity_suffix();
      if (task.partial_index >= 0) suffix = partitions.suffixes[task.partial_index];
      if constexpr (Items::kUnordered) {
        downsweep_unordered(task, prefix, suffix);
      } else {
        downsweep_backward(task, prefix, suffix);
      }
    } else {
      downsweep_forward(task, prefix);
    }
  }
}

template <class Items>
class Plan {
 public:
  explicit Plan(const Params& p)
      : p_(p),
        groups_(p.lines.size, p.lines_are_adjacent() ? p.lines.dim[0].size : 1, Items::per_line(p),
                wanted_group_size(p)) {
    // A line is split only if its checkpoints would be too many, or to fill the GPU.
    const int64_t shared_out = greater(groups_.tiles * groups_.line_blocks / kEnoughBlocks, 1);
    const int64_t most = most_tiles(p);
    const int64_t longest = Items::kBackward ? most : INT32_MAX;
    const int64_t limit = groups_.tiles <= most ? most : lesser(shared_out, longest);
    tiles_per_partition_ = even_part(groups_.tiles, limit);
    partitions_ = ceil_div(groups_.tiles, tiles_per_partition_);
  }

  int64_t workspace_bytes() const {
    return partial_count() * (sizeof(Prefix) + Items::kBackward * sizeof(Suffix));
  }

  void run(void* workspace, Stream stream) const {
    if constexpr (!Items::kSegmented) {
      if (try_short_lines<Items::kPass>(p_, stream)) return;
    }
    auto* const prefixes = static_cast<Prefix*>(workspace);
    auto* const suffixes = reinterpret_cast<Suffix*>(prefixes + partial_count());
    Cursor origin(p_);
    if (is_dealt(p_)) {
      origin.log2_spacing = groups_.log2_group_size;
      for (int& width : origin.width) width = 0;
    }
    const Partitions<Items> partitions{origin, partitions_, tiles_per_partition_, prefixes,
                                       suffixes};
    const auto launch = [&](auto kernel, const ThreadGroups& groups, int64_t blocks_per_line,
                            int64_t checkpoints = 0) {
      const int64_t bytes =
          shared_bytes<typename Items::Suffix>(groups) +
          checkpoints * (Items::kUnordered ? kThreads : groups.per_block()) * sizeof(Prefix);
      cuda::launch(kernel, {blocks_per_line * groups.line_blocks, kThreads, bytes, stream}, p_,
                   groups, partitions);
    };

    if (partitions_ > 1 || Items::is_reduction(p_)) launch(upsweep<Items>, groups_, partitions_);
    if (partitions_ > 1) launch(scan_spine<Items>, {groups_.lines, groups_.lines, partitions_}, 1);
    if (Items::is_reduction(p_)) return;
    launch(downsweep<Items>, groups_, partitions_, Items::kBackward * (tiles_per_partition_ - 1));
  }

 private:
  using Prefix = typename Items::PrefixPartial;
  using Suffix = typename Items::SuffixPartial;

  static constexpr int64_t kEnoughBlocks = 512;
  static constexpr int64_t kMostCheckpoints = 8;  // For each thread of a block.

  // The backward pass reads a partition's factors twice. With no more tiles than this, those of all
  // the resident blocks fit a large L2 cache.
  static int64_t most_tiles(const Params& p) {
    const bool is_narrow = size_of(p.dtype[kInput]) == 2 && !Items::kSegmented;
    return is_narrow && !Items::kUnordered ? 2 * kMostCheckpoints : kMostCheckpoints;
  }

  // Rows that are not aligned for vectors coalesce only if neighbouring threads take neighbouring
  // factors. That changes their order, so it is only for totals.
  static bool is_dealt(const Params& p) {
    return !Items::kSegmented && p.readout == Readout::kTotal && p.steps.rank == 1 &&
           p.lines.size > 1 && !p.lines_are_adjacent() && p.lines.dim[0].stride[kInput] % 4 != 0;
  }

  // A smaller group spends less on its scans. It must still fill the GPU, and along a contiguous
  // line, whole cache lines.
  static int64_t wanted_group_size(const Params& p) {
    if (Items::kSegmented) return kThreads;
    const int64_t per_line = Items::per_line(p);
    int64_t least = is_dealt(p) ? kWarpSize : 4;
    if (p.lines_are_adjacent()) least = per_line > kMostCheckpoints ? 2 : 1;
    const int64_t to_fill = ceil_div(kEnoughBlocks * kThreads, p.lines.size);
    return greater(greater(least, to_fill), ceil_div(per_line, most_tiles(p)));
  }

  int64_t partial_count() const { return partitions_ > 1 ? partitions_ * groups_.lines : 0; }

  const Params& p_;
  ThreadGroups groups_;
  int64_t tiles_per_partition_, partitions_;
};

// Calls f(Plan), unless there are no factors.
template <class F>
void with_plan(const Params& p, F&& f) {
  if (p.lines.size == 0 || p.steps.size == 0) return;
  const auto with_algebra = [&]<class A>(A) {
    if (!p.backward) return f(Plan<GeneralItems<A, Pass::kForward>>(p));
    if (p.readout == Readout::kTotal) return f(Plan<GeneralItems<A, Pass::kTotalBackward>>(p));
    f(Plan<GeneralItems<A, Pass::kScanBackward>>(p));
  };
  if (p.dtype[kInput] != DType::kFloat64 && !p.directed && !p.is_segmented()) {
    if (!p.backward) return f(Plan<FastItems<Pass::kForward>>(p));
    if (p.readout == Readout::kTotal) return f(Plan<FastItems<Pass::kTotalBackward>>(p));
    return f(Plan<FastItems<Pass::kScanBackward>>(p));
  }
  const auto with_numbers = [&]<class Numbers>(Numbers) {
    if (p.directed) {
      with_algebra(Algebra<Numbers, true>{});
    } else {
      with_algebra(Algebra<Numbers, false>{});
    }
  };
  if (p.dtype[kInput] == DType::kFloat64) {
    with_numbers(ExtendedRange<double>{});
  } else {
    with_numbers(ExtendedRange<float>{});
  }
}

}  // namespace

int64_t workspace_bytes(const Params& p) {
  int64_t bytes = 0;
  with_plan(p, [&](const auto& plan) { bytes = plan.workspace_bytes(); });
  return bytes;
}

void multiply(const Call& call, Stream stream) {
  with_plan(call.params, [&](const auto& plan) { plan.run(call.workspace, stream); });
  if (call.params.is_segmented()) finish_segments(call.params, stream);
}

}  // namespace gradops::prodgrad
