// The output and the input gradient. A block takes a tile of a few channels, and a thread a short
// column of it. Made for depthwise convolutions: a group's other channels are a plain loop.
#include <gradops/core/sum.h>

#include <numeric>

#include "../params.h"
#include "patch.cuh"

namespace gradops::convgrad {
namespace {

constexpr int kTallColumn = 8;

// The taps of one phase of an axis. Through the u-th, step j reads the source at
// origin + j * stride + u * dilation.
struct Taps {
  int first, count;
  int64_t origin;
};

// An axis, walked from the input to the output or, if transposed, back. Then each of the input's
// phases, its indices modulo the stride, is an ordinary convolution with some of the taps,
// reversed.
struct Walk {
  conv::Axis axis;
  bool transposed;
  int64_t sources, targets, period;
  int stride, dilation, tap_step;

  static Walk of(const conv::Axis& axis, bool transposed) {
    const int stride = axis.stride, dilation = axis.dilation, common = std::gcd(stride, dilation);
    if (!transposed) return {axis, false, axis.input, axis.output, 1, stride, dilation, 1};
    return {axis, true, axis.output, axis.input, stride, 1, dilation / common, -stride / common};
  }

  int64_t phases() const { return lesser(period, targets); }
  int64_t steps() const { return ceil_div(targets, period); }
  int64_t most_taps() const { return ceil_div(axis.kernel, std::abs(tap_step)); }

  __device__ __forceinline__ Taps taps_of(int64_t phase) const {
    if (!transposed) return {0, int(axis.kernel), -axis.padding};
    for (int tap = axis.kernel - 1; tap >= 0 && tap >= axis.kernel + tap_step; --tap) {
      const int64_t position = phase + axis.padding - tap * axis.dilation;
      if (position % period == 0) return {tap, tap / -tap_step + 1, position / period};
    }
    return {0, 0, 0};
  }
};

struct Job {
  Walk depth, rows, columns;
  View<5> source, weight, target;
  View<1> bias;
  int64_t group_sources, group_targets;

  Crew crew;
  Patch patch, kernel;
  int64_t lane_parts, row_phases, row_tiles, column_phases, column_tiles, tiles;

  // The planes that a target channel reads for the `member`-th source channel of its group.
  template <class T>
  __device__ __forceinline__ const T* source_plane(int64_t n, int64_t channel, int64_t member,
                                                   int64_t z) const {
    if (channel >= target.size[1]) return nullptr;
    const int64_t group = group_targets == 1 ? channel : channel / group_targets;
    return source.at<const T>(n, group * group_sources + member, z);
  }

  template <class T>
  __device__ __forceinline__ const T* kernel_plane(int64_t channel, int64_t member, int z) const {
    if (channel >= target.size[1]) return nullptr;
    if (!depth.transposed) return weight.at<const T>(channel, member, z);
    const int64_t group = group_targets == 1 ? channel : channel / group_targets;
    return weight.at<const T>(group * group_sources + member, channel - group * group_targets, z);
  }
};

template <class T, int Rows>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    correlate(const __grid_constant__ Job job) {
  using Acc = Accumulator<T>;
  Acc* const patch = cuda::shared_memory<Acc>();
  Acc* const kernel = patch + job.patch.elements();
  const Seat seat = job.crew.seat(), patch_seat = job.patch.crew.seat(),
             kernel_seat = job.kernel.crew.seat();
  const int row_step = job.patch.rows.output_step() * job.patch.row_pitch;
  const Acc* const window = patch + seat.lane * job.patch.lane_pitch + seat.row * Rows * row_step +
                            seat.column * job.patch.columns.output_step() * job.patch.column_pitch;

  for (int64_t tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    // Phases are innermost, so that the writes that share a sector meet in the L2 cache.
    int64_t rest = tile;
    const int64_t column_phase = cuda::peel(rest, job.column_phases);
    const int64_t row_phase = cuda::peel(rest, job.row_phases);
    const int64_t left = cuda::peel(rest, job.column_tiles) * job.crew.columns;
    const int64_t top = cuda::peel(rest, job.row_tiles) * job.crew.rows * Rows;
    const int64_t first_channel = cuda::peel(rest, job.lane_parts) * job.crew.lanes;
    const int64_t z = cuda::peel(rest, job.depth.targets), n = rest;
    const Taps deep = job.depth.taps_of(z % job.depth.period);
    const Taps down = job.rows.taps_of(row_phase), across = job.columns.taps_of(column_phase);

    const int64_t channel = first_channel + seat.lane;
    const int64_t x = (left + seat.column) * job.columns.period + column_phase;
    const bool active =
        seat.row < job.crew.rows && channel < job.target.size[1] && x < job.columns.targets;

    Sums<Acc, Rows> sums;
    for (int u = 0; u < deep.count; ++u) {
      const int64_t source_z = padded_source(
          deep.origin + z / job.depth.period * job.depth.stride + int64_t{u} * job.depth.dilation,
          job.depth.sources, job.depth.axis.mode);
      if (source_z == kZeroPadding) continue;
      for (int64_t member = 0; member < job.group_sources; ++member) {
        for (int i = 0; i < down.count; i += job.kernel.rows.slots) {
          for (int j = 0; j < across.count; j += job.kernel.columns.slots) {
            const auto source_line = [&](const Walk& walk, const Taps& taps, int64_t step, int tap,
                                         int64_t stride) {
              return Line{taps.origin + step * walk.stride + int64_t{tap} * walk.dilation,
                          walk.sources, stride, walk.axis.mode};
            };
            const T* taps = job.kernel_plane<T>(first_channel + kernel_seat.lane, member,
                                                deep.first + u * job.depth.tap_step);
            if (taps)
              taps += down.first * job.weight.stride[3] + across.first * job.weight.stride[4];

            __syncthreads();
            job.patch.stage(
                patch, patch_seat,
                job.source_plane<T>(n, first_channel + patch_seat.lane, member, source_z),
                source_line(job.rows, down, top, i, job.source.stride[3]),
                source_line(job.columns, across, left, j, job.source.stride[4]));
            job.kernel.stage(kernel, kernel_seat, taps,
                             {i, down.count, job.rows.tap_step * job.weight.stride[3]},
                             {j, across.count, job.columns.tap_step * job.weight.stride[4]});
            __syncthreads();
            if (!active) continue;

            Acc part[Rows] = {};
            const int height = lesser(job.kernel.rows.slots, down.count - i);
            const int width = lesser(job.kernel.columns.slots, across.count - j);
            for (int column = 0; column < width; ++column) {
              correlate_column(
                  part, window + column * job.patch.columns.tap_step() * job.patch.column_pitch,
                  row_step, job.patch.rows.tap_step() * job.patch.row_pitch,
                  kernel + seat.lane * job.kernel.lane_pitch + column * job.kernel.column_pitch,
                  job.kernel.row_pitch, height);
            }
#pragma unroll
            for (int r = 0; r < Rows; ++r) sums.run[r] += part[r];
            sums.next();
          }
        }
      }
    }

    if (!active) continue;
    const Acc bias = job.bias.data ? widen(*job.bias.at<const T>(channel)) : 0;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const int64_t y = (top + seat.row * Rows + r) * job.rows.period + row_phase;
      if (y < job.rows.targets)
        *job.target.at<T>(n, channel, z, y, x) = narrow<T>(sums.total(r) + bias);
    }
  }
}

// Fits the job's tile to shared memory, giving up lanes first, and then taps. Returns the bytes.
int64_t choose_tile(Job& job, int column_height) {
  const bool interleaved = is_channels_last(job.source);
  const int64_t channels = job.target.size[1], bands = ceil_div(job.rows.steps(), column_height);
  int tap_rows = even_part(job.rows.most_taps(), kMostTaps);
  int tap_columns = even_part(job.columns.most_taps(), kMostTaps);

  for (int most_lanes = kThreads;;) {
    const int threads =
        kThreads / (interleaved ? lesser(lesser(kSectorLanes, channels), most_lanes) : 1);
    const int columns =
        even_part(job.columns.steps(), lesser(threads, bands > 1 ? cuda::kWarpSize : kThreads));
    const int rows = even_part(bands, threads / columns);
    const int lanes = lesser(lesser(kThreads / (columns * rows), channels), most_lanes);
    job.crew = {lanes, columns, rows, interleaved};
    job.patch =
        Patch::of(Footprint::of(rows * column_height, job.rows.stride, tap_rows, job.rows.dilation),
                  Footprint::of(columns, job.columns.stride, tap_columns, job.columns.dilation),
                  lanes, interleaved);
    job.kernel =
        Patch::of(Footprint::plain(tap_rows), Footprint::plain(tap_columns), lanes, interleaved);

    const int64_t bytes =
        (job.patch.elements() + job.kernel.elements()) * size_of(accumulator_of(job.source.dtype));
    if (bytes <= cuda::kSharedBytes) return bytes;
    if (lanes > 1) {
      most_lanes = lanes / 2;
    } else {
      int& taps = tap_rows > tap_columns ? tap_rows : tap_columns;
      taps = ceil_div(taps, 2);
    }
  }
}

void launch_features(const Convolution& p, bool transposed, Stream stream) {
  Job job{};
  job.depth = Walk::of(p.axis[0], transposed);
  job.rows = Walk::of(p.axis[1], transposed);
  job.columns = Walk::of(p.axis[2], transposed);
  job.source = transposed ? p.output : p.input, job.target = transposed ? p.input : p.output;
  job.weight = p.weight, job.bias = p.bias;
  job.group_sources = job.source.size[1] / p.groups;
  job.group_targets = job.target.size[1] / p.groups;

  const int column_height = 2 * job.rows.steps() > kTallColumn ? kTallColumn : 1;
  const int64_t bytes = choose_tile(job, column_height);
  job.lane_parts = ceil_div(job.target.size[1], job.crew.lanes);
  job.row_phases = job.rows.phases(), job.column_phases = job.columns.phases();
  job.row_tiles = ceil_div(job.rows.steps(), job.crew.rows * column_height);
  job.column_tiles = ceil_div(job.columns.steps(), job.crew.columns);
  job.tiles = job.target.size[0] * job.depth.targets * job.lane_parts * job.row_tiles *
              job.column_tiles * job.row_phases * job.column_phases;

  dispatch(job.source.dtype, [&]<class T>(T) {
    cuda::launch(column_height == 1 ? correlate<T, 1> : correlate<T, kTallColumn>,
                 {job.tiles, kThreads, bytes, stream}, job);
  });
}

}  // namespace

void output(const Convolution& p, Stream stream) { launch_features(p, false, stream); }
void grad_input(const Convolution& p, Stream stream) { launch_features(p, true, stream); }

}  // namespace gradops::convgrad
