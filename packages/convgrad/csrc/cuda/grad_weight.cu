// The weight gradient, per set, or its norm. A team takes a tile of the taps of one filter, which
// is for an output channel and an input channel of its group. Each member keeps a sum for every tap
// of the tile, while its columns of the output's gradient pass.
#include <gradops/cuda/shares.cuh>

#include "../params.h"
#include "teams.cuh"
#include "walk.cuh"

namespace gradops::convgrad {
namespace {

// With fewer columns for each thread, adding up the team's sums would show.
constexpr int kLeastItems = 4;

template <class Index>
struct Job {
  Array<Index, 5> input, weight, output;
  Walk<Index> depth, rows, columns;
  Teams teams{};
  Index set_size = 0, channels = 0, filters = 0;
  Index items = 0;  // An item is a column of a set's gradient.
  cuda::Divisor<Index> members{}, group_outputs{};
  // The coordinates of an item, and of a block, the fastest first.
  cuda::Divisor<Index> width{}, starts{}, bands{}, slices{};
  int64_t column_tiles = 0, row_tiles = 0, parts = 0, blocks = 0;
  cuda::Shares shares{};
  double* squares = nullptr;  // For norms: one for each block.
};

// A tile's first tap.
template <class Index>
struct Corner {
  Index slice, row, column;
};

// Adds up every thread's value, for thread 0.
__device__ __forceinline__ double block_total(double value) {
  double* const totals = cuda::shared_memory<double>();
  for (int apart = cuda::kWarpSize / 2; apart; apart /= 2) {
    value += __shfl_down_sync(~0u, value, apart);
  }
  __syncthreads();
  if (threadIdx.x % cuda::kWarpSize == 0) totals[threadIdx.x / cuda::kWarpSize] = value;
  __syncthreads();
  for (int warp = 1; warp < kThreads / cuda::kWarpSize; ++warp) value += totals[warp];
  return value;
}

// `input` and `output` are the offsets of the filter's channels in the first sample of the set.
template <class T, class Index, int Columns, int Taps>
__device__ __forceinline__ void add_item(Accumulator<T> (&sums)[Columns][Taps],
                                         const Job<Index>& job, const Corner<Index>& corner,
                                         Offset<Index> input, Offset<Index> output, Index item) {
  const Walk<Index>&depth = job.depth, &rows = job.rows, &columns = job.columns;
  const Index x = job.width.peel(item), start = job.starts.peel(item);
  const Index y = rows.top(start, job.bands.peel(item)), z = job.slices.peel(item), n = item;
  const Index slice = depth.source(depth.position(z, corner.slice));
  Window<T, Index, Taps> window(job.input, rows, rows.position(y, corner.row));
  if (!depth.is_inside(slice) || window.is_all_zeros()) return;

  const auto exists = [&](int r) { return y + r * rows.target_step < rows.targets; };
  T dy[kRows] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const auto offset = output + job.output.offset(n, 0, z, y + r * rows.target_step, x);
    if (exists(r)) dy[r] = job.output.template at<T>(offset);
  }

#pragma unroll
  for (int j = 0; j < Columns; ++j) {
    const Index column = columns.source(columns.position(x, corner.column + j));
    if (corner.column + j >= columns.kernel || !columns.is_inside(column)) continue;
    window.move_to(input + job.input.offset(n, 0, slice, 0, column));
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (!exists(r)) continue;  // Its zero could meet an infinity.
#pragma unroll
      for (int i = 0; i < Taps; ++i) sums[j][i] += widen(dy[r]) * window[r + i];
    }
  }
}

template <class T, class Index, int Taps, int Columns>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T, Index, Taps>)
    correlate(const __grid_constant__ Job<Index> job) {
  using Acc = Accumulator<T>;
  const Teams& teams = job.teams;
  Acc *const scratch = cuda::shared_memory<Acc>(), *const totals = scratch + Taps * kThreads;
  const int results = Columns * Taps * teams.count;

  for (int64_t block = blockIdx.x; block < job.blocks; block += gridDim.x) {
    // Tiles are innermost, so that those that read the same features meet in the L2 cache.
    int64_t rest = block;
    Corner<Index> corner;
    corner.column = cuda::peel(rest, job.column_tiles) * Columns;
    corner.row = cuda::peel(rest, job.row_tiles) * Taps * job.rows.tap_step.value();
    corner.row += cuda::peel(rest, job.rows.phases);
    corner.slice = cuda::peel(rest, job.depth.kernel);
    const Index first_filter = cuda::peel(rest, job.parts) * teams.count;
    const int64_t share = cuda::peel(rest, job.shares.count), set = rest;

    const bool has_filter = first_filter + teams.team() < job.filters;
    Index k = has_filter ? first_filter + teams.team() : 0;
    const Index member = job.members.peel(k), group = job.group_outputs.quotient(k);
    const auto input = job.input.offset(set * job.set_size, group * job.members.value() + member);
    const auto output = job.output.offset(set * job.set_size, k);

    __syncthreads();
    for (int index = threadIdx.x; index < results; index += kThreads) totals[index] = 0;
    // The error of a run grows with its length, and the bound on it with the size of the team.
    const Index end = job.shares.begin(share + 1, job.items), run = 8 * teams.size * teams.size;
    for (Index first = job.shares.begin(share, job.items); first < end; first += run) {
      Acc sums[Columns][Taps] = {};
      const Index last = has_filter ? lesser(first + run, end) : 0;
      for (Index item = first + teams.member(); item < last; item += teams.size) {
        add_item<T>(sums, job, corner, input, output, item);
      }
#pragma unroll
      for (int j = 0; j < Columns; ++j) {
        if (corner.column + j >= job.columns.kernel) break;
        teams.add_up(sums[j], scratch, totals + j * Taps * teams.count);
      }
    }

    double square = 0;
    for (int index = threadIdx.x; index < results; index += kThreads) {
      const int team = index / (Taps * Columns), i = index / Columns % Taps, j = index % Columns;
      const Index row = corner.row + i * job.rows.tap_step.value();
      const Index column = corner.column + j;
      Index filter = first_filter + team;
      if (filter >= job.filters || row >= job.rows.kernel || column >= job.columns.kernel) continue;
      const Acc total = totals[(j * Taps + i) * teams.count + team];
      if (job.squares) {
        square += double(total) * total;
      } else {
        const Index channel = job.members.peel(filter);
        const auto offset =
            job.weight.offset(set * job.channels + filter, channel, corner.slice, row, column);
        job.shares.template put<T>(share, offset, total);
      }
    }
    if (!job.squares) continue;
    square = block_total(square);
    if (threadIdx.x == 0) job.squares[block] = square;
  }
}

template <class Acc>
__global__ void __launch_bounds__(kThreads, 2)
    finish_norms(const double* squares, int64_t each, const View<1> norms) {
  for (int64_t set = blockIdx.x; set < norms.size[0]; set += gridDim.x) {
    double sum = 0;
    for (int64_t k = threadIdx.x; k < each; k += kThreads) sum += squares[set * each + k];
    sum = block_total(sum);
    if (threadIdx.x == 0) *norms.at<Acc>(set) = sqrt(sum);
  }
}

template <int Taps, int Columns, class Index>
void launch_tiles(Job<Index> job, const GradWeightParams& params, Stream stream) {
  const Convolution& p = params.convolution;
  job.column_tiles = ceil_div(job.columns.kernel, Columns);
  job.row_tiles = ceil_div(job.rows.most_taps(), Taps);
  const int64_t each =
      job.column_tiles * job.row_tiles * job.rows.phases * job.depth.kernel * job.parts;

  // A norm takes one share: the workspace for more would be every set's gradient.
  const int64_t most = params.norms.data ? 1 : ceil_div(job.items, kLeastItems * job.teams.size);
  job.shares = cuda::Shares::of(p.weight.data, p.weight.dtype, p.weight.numel(), p.sets * each,
                                most, params.workspace);
  job.blocks = p.sets * job.shares.count * each;
  if (params.norms.data) {
    job.squares = static_cast<double*>(params.workspace(job.blocks * sizeof(double)));
  }

  dispatch(p.input.dtype, [&]<class T>(T) {
    const int64_t bytes = Taps * (kThreads + Columns * job.teams.count) * sizeof(Accumulator<T>);
    cuda::launch(correlate<T, Index, Taps, Columns>, {job.blocks, kThreads, bytes, stream}, job);
    if (!job.squares) return;
    cuda::launch(finish_norms<Accumulator<T>>,
                 {p.sets, kThreads, kThreads / cuda::kWarpSize * sizeof(double), stream},
                 job.squares, each, params.norms);
  });
  job.shares.finish(p.weight.dtype, stream);
}

template <class Index>
void launch_grad_weight(const Convolution& p, const GradWeightParams& params, Stream stream) {
  Job<Index> job{p.input,
                 p.weight,
                 p.output,
                 {p.axis[0], false, false},
                 {p.axis[1], false, true},
                 {p.axis[2], false, false}};
  const Walk<Index>& rows = job.rows;
  job.members = p.group_inputs(), job.group_outputs = p.group_outputs();
  job.set_size = p.set_size(), job.channels = p.output.size[1];
  job.filters = p.output.size[1] * p.group_inputs();
  job.width = job.columns.targets, job.slices = job.depth.targets;
  job.starts = rows.target_step, job.bands = rows.bands();
  job.items =
      p.set_size() * job.depth.targets * rows.bands() * rows.target_step * job.columns.targets;
  job.teams =
      Teams::of(job.filters, ceil_div(job.items, kLeastItems), is_interleaved(p.input, p.output));
  job.parts = ceil_div(job.filters, job.teams.count);

  if constexpr (kIsLean<Index>) {
    if (rows.most_taps() == 1) return launch_tiles<1, 8>(job, params, stream);
    if (rows.most_taps() > 5) return launch_tiles<8, 4>(job, params, stream);
    if (rows.most_taps() > 3) return launch_tiles<5, 5>(job, params, stream);
  }
  launch_tiles<3, 3>(job, params, stream);
}

}  // namespace

void grad_weight(const GradWeightParams& params, Stream stream) {
  const Convolution p = with_rows(params.convolution);
  (suits_lean_kernels(p) ? launch_grad_weight<int> : launch_grad_weight<int64_t>)(p, params,
                                                                                  stream);
}

}  // namespace gradops::convgrad
