// The weight gradient, per set, or its norm. A block keeps the sums of a few filters while tiles of
// the output's gradient pass. A thread has a short column of taps, and a slice of each tile's
// columns.
#include <gradops/core/sum.h>
#include <gradops/cuda/shares.cuh>

#include "../params.h"
#include "patch.cuh"

namespace gradops::convgrad {
namespace {

constexpr int kTallColumn = 4;

struct Job {
  Convolution p;
  // Its lanes are filters, each for an output channel and an input channel of its group. Its
  // columns are columns of taps, and its rows are `slices` for each band of them.
  Crew crew;
  int bands, slices;
  Patch patch, tile;
  int64_t filters, lane_parts, row_parts, column_parts, blocks;
  int64_t row_tiles, column_tiles, tiles;  // Of a set.
  cuda::Shares shares;
  double* squares;  // For norms: one for each block.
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

template <class T, int Rows>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    correlate(const __grid_constant__ Job job) {
  using Acc = Accumulator<T>;
  Acc* const patch = cuda::shared_memory<Acc>();
  Acc* const tile = patch + job.patch.elements();
  const Convolution& p = job.p;
  const conv::Axis &depth = p.axis[0], &rows = p.axis[1], &columns = p.axis[2];
  const Seat seat = job.crew.seat(), patch_seat = job.patch.crew.seat(),
             tile_seat = job.tile.crew.seat();
  const int band = seat.row % job.bands, slice = seat.row / job.bands;
  const int tap_step = job.patch.rows.tap_step() * job.patch.row_pitch;
  const Acc* const window = patch + seat.lane * job.patch.lane_pitch + band * Rows * tap_step +
                            seat.column * job.patch.columns.tap_step() * job.patch.column_pitch;
  const int64_t members = p.group_inputs();

  for (int64_t block = blockIdx.x; block < job.blocks; block += gridDim.x) {
    int64_t rest = block;
    const int64_t first_filter = cuda::peel(rest, job.lane_parts) * job.crew.lanes;
    const int64_t j = cuda::peel(rest, job.column_parts) * job.crew.columns;
    const int64_t i = cuda::peel(rest, job.row_parts) * job.bands * Rows;
    const int64_t u = cuda::peel(rest, depth.kernel);
    const int64_t share = cuda::peel(rest, job.shares.count), set = rest;

    const int64_t filter = first_filter + seat.lane;
    const bool active =
        slice < job.slices && filter < job.filters && j + seat.column < columns.kernel;
    const int64_t patch_filter = first_filter + patch_seat.lane;
    const int64_t input_channel =
        patch_filter / members / p.group_outputs() * members + patch_filter % members;
    const int64_t output_channel = (first_filter + tile_seat.lane) / members;

    Sums<Acc, Rows> sums;
    const int64_t end = job.shares.begin(share + 1, job.tiles);
    for (int64_t index = job.shares.begin(share, job.tiles); index < end; ++index) {
      rest = index;
      const int64_t left = cuda::peel(rest, job.column_tiles) * job.tile.columns.slots;
      const int64_t top = cuda::peel(rest, job.row_tiles) * job.tile.rows.slots;
      const int64_t z = cuda::peel(rest, depth.output), n = set * p.set_size() + rest;
      const auto line = [](const conv::Axis& axis, int64_t output, int64_t tap, int64_t stride) {
        return Line{output * axis.stride + tap * axis.dilation - axis.padding, axis.input, stride,
                    axis.mode};
      };
      const int64_t input_z = padded_source(line(depth, z, u, 0).origin, depth.input, depth.mode);
      if (input_z == kZeroPadding) continue;

      __syncthreads();
      job.patch.stage(
          patch, patch_seat,
          patch_filter < job.filters ? p.input.at<const T>(n, input_channel, input_z) : nullptr,
          line(rows, top, i, p.input.stride[3]), line(columns, left, j, p.input.stride[4]));
      job.tile.stage(
          tile, tile_seat,
          output_channel < p.output.size[1] ? p.output.at<const T>(n, output_channel, z) : nullptr,
          {top, rows.output, p.output.stride[3]}, {left, columns.output, p.output.stride[4]});
      __syncthreads();
      if (!active) continue;

      Acc part[Rows] = {};
      const int height = lesser(job.tile.rows.slots, rows.output - top);
      const int width = lesser(job.tile.columns.slots, columns.output - left);
      for (int column = slice; column < width; column += job.slices) {
        correlate_column(part,
                         window + column * job.patch.columns.output_step() * job.patch.column_pitch,
                         tap_step, job.patch.rows.output_step() * job.patch.row_pitch,
                         tile + seat.lane * job.tile.lane_pitch + column * job.tile.column_pitch,
                         job.tile.row_pitch, height);
      }
#pragma unroll
      for (int r = 0; r < Rows; ++r) sums.run[r] += part[r];
      sums.next();
    }

    // The first slice gathers the others.
    __syncthreads();
#pragma unroll
    for (int r = 0; r < Rows; ++r) patch[r * kThreads + threadIdx.x] = sums.total(r);
    __syncthreads();
    double square = 0;
    for (int r = 0; r < Rows && active && slice == 0; ++r) {
      const int64_t tap_row = i + band * Rows + r;
      if (tap_row >= rows.kernel) break;
      Sums<Acc> total;
      for (int other = 0; other < job.slices; ++other) {
        const Seat place{seat.lane, seat.column, other * job.bands + band};
        total.add(patch[r * kThreads + job.crew.thread_at(place)]);
      }
      if (job.squares) {
        square += double(total.total()) * total.total();
      } else {
        const T* const element = p.weight.at<T>(set * p.output.size[1] + filter / members,
                                                filter % members, u, tap_row, j + seat.column);
        job.shares.put<T>(share, element - p.weight.at<T>(), total.total());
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

// Fits the job's tile to shared memory, giving up lanes first, and then pixels. Returns the bytes.
int64_t choose_tile(Job& job, int column_height) {
  const conv::Axis &rows = job.p.axis[1], &columns = job.p.axis[2];
  const bool interleaved = is_channels_last(job.p.input);
  const int tap_columns = even_part(columns.kernel, kMostTaps);
  job.bands = even_part(ceil_div(rows.kernel, column_height), kMostTaps / kTallColumn);
  const int per_filter = tap_columns * job.bands;

  int most_rows = kMostTaps, most_columns = rows.output > 1 ? cuda::kWarpSize : kThreads;
  for (int most_lanes = lesser(kThreads / per_filter, job.filters);;) {
    const int height = even_part(rows.output, most_rows);
    const int least_lanes = interleaved ? lesser(kSectorLanes, most_lanes) : 1;
    const int most_slices = kThreads / (per_filter * least_lanes);
    const int width = even_part(columns.output, lesser(most_columns, most_slices * kMostTaps));
    job.slices = even_part(width, most_slices);
    const int lanes = lesser(kThreads / (per_filter * job.slices), most_lanes);
    job.crew = {lanes, tap_columns, job.bands * job.slices, interleaved};
    job.patch = Patch::of(
        Footprint::of(height, rows.stride, job.bands * column_height, rows.dilation),
        Footprint::of(width, columns.stride, tap_columns, columns.dilation), lanes, interleaved);
    job.tile = Patch::of(Footprint::plain(height), Footprint::plain(width), lanes, interleaved);

    const int64_t elements = job.patch.elements() + job.tile.elements();
    const int64_t bytes =
        greater(elements, column_height * kThreads) * size_of(accumulator_of(job.p.input.dtype));
    if (bytes <= cuda::kSharedBytes) return bytes;
    // Sixteen lanes of a small window fit with smaller tiles, and that keeps their reads whole.
    const bool keeps_lanes = interleaved && height * width > 4 * per_filter * column_height;
    if (lanes > 1 && !keeps_lanes) {
      most_lanes = lanes / 2;
    } else if (height > width) {
      most_rows = height / 2;
    } else {
      most_columns = width / 2;
    }
  }
}

}  // namespace

void grad_weight(const GradWeightParams& params, Stream stream) {
  const Convolution& p = params.convolution;
  const conv::Axis &depth = p.axis[0], &rows = p.axis[1], &columns = p.axis[2];
  Job job{};
  job.p = p, job.filters = p.output.size[1] * p.group_inputs();
  const int column_height = rows.kernel > 1 ? kTallColumn : 1;
  const int64_t bytes = choose_tile(job, column_height);

  job.lane_parts = ceil_div(job.filters, job.crew.lanes);
  job.row_parts = ceil_div(rows.kernel, job.bands * column_height);
  job.column_parts = ceil_div(columns.kernel, job.crew.columns);
  job.row_tiles = ceil_div(rows.output, job.tile.rows.slots);
  job.column_tiles = ceil_div(columns.output, job.tile.columns.slots);
  job.tiles = p.set_size() * depth.output * job.row_tiles * job.column_tiles;

  // A norm takes one share: the workspace for more would be every set's gradient.
  const int64_t each = job.lane_parts * job.column_parts * job.row_parts * depth.kernel;
  job.shares = cuda::Shares::of(p.weight.data, p.weight.dtype, p.weight.numel(), p.sets * each,
                                params.norms.data ? 1 : job.tiles, params.workspace);
  job.blocks = p.sets * job.shares.count * each;
  if (params.norms.data) {
    job.squares = static_cast<double*>(params.workspace(job.blocks * sizeof(double)));
  }

  dispatch(p.input.dtype, [&]<class T>(T) {
    cuda::launch(column_height == 1 ? correlate<T, 1> : correlate<T, kTallColumn>,
                 {job.blocks, kThreads, bytes, stream}, job);
    if (!job.squares) return;
    cuda::launch(finish_norms<Accumulator<T>>,
                 {p.sets, kThreads, kThreads / cuda::kWarpSize * sizeof(double), stream},
                 job.squares, each, params.norms);
  });
  job.shares.finish(p.weight.dtype, stream);
}

}  // namespace gradops::convgrad
