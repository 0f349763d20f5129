// Means and variances (norm.h), in one pass. Each tile is summed in float64 about the mean so far,
// so that neither a large mean nor a long sum costs any accuracy.
#include "pixel_tiles.h"

namespace gradops::nhwc_conv {
namespace {

using V = cpu::Vec<double>;

// A task's running results, for each channel.
struct Running {
  double* mean;
  double* squares;  // The sum of the squared distances from the mean.
};

// `scratch` has room for two sums for each channel.
template <class Acc>
void add_tile(Running running, int64_t seen, Rows<Acc> x, int64_t pixels, int64_t channels,
              double* scratch) {
  double *const sums = scratch, *const squares = scratch + round_up(channels, cpu::kLanes<V>);
  std::fill(sums, squares + channels, 0.);
  if (seen == 0) std::copy_n(x.data, channels, running.mean);

  const auto add = [=](auto count, int64_t pixel, int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
    const V pivot = lanes.load(running.mean + k);
    V sum{}, square{};
    cpu::unroll<count>([&](auto j) GRADOPS_INLINE_LAMBDA {
      const V distance = load_ahead(lanes, x, pixel + j, k) - pivot;
      sum += distance;
      square += distance * distance;
    });
    lanes.store(sums + k, lanes.load(sums + k) + sum);
    lanes.store(squares + k, lanes.load(squares + k) + square);
  };
  for_each_strip<V>(pixels, channels, add);

  const double share = 1. / (seen + pixels);
  for (int64_t k = 0; k < channels; ++k) {
    running.mean[k] += sums[k] * share;
    running.squares[k] += squares[k] - sums[k] * (sums[k] * share);
  }
}

// Merges a group's tasks and channels, by the formula of Chan, Golub and LeVeque.
template <class F>
void merge(const MomentsParams& p, const Tiling& tiling, int64_t set, int64_t group, F running_of) {
  const int64_t channels = p.grouping.channels;
  double count = 0, mean = 0, squares = 0;
  for (int64_t split = 0; split < tiling.splits; ++split) {
    const Running part = running_of(set * tiling.splits + split);
    const double pixels = tiling.start(split + 1) - tiling.start(split);
    for (int64_t k = group * channels; pixels && k < (group + 1) * channels; ++k) {
      const double distance = part.mean[k] - mean, share = pixels / (count + pixels);
      mean += distance * share;
      squares += part.squares[k] + distance * (distance * (count * share));
      count += pixels;
    }
  }
  p.mean[set * p.grouping.groups + group] = mean;
  p.variance[set * p.grouping.groups + group] = relu(squares) / count;
}

template <class Acc>
void moments_as(const MomentsParams& p) {
  const Tiling tiling(p.x, p.grouping);
  const Features<Acc> x(p.x, tiling);
  const int64_t channels = p.grouping.width(), padded = round_up(channels, cpu::kLanes<V>);
  const cpu::Scratch<double> scratch(tiling.workers, 4 * padded);
  const cpu::Scratch<double> results(1, tiling.tasks() * 2 * channels);
  const auto running_of = [&](int64_t task) {
    return Running{results[0] + 2 * task * channels, results[0] + (2 * task + 1) * channels};
  };

  tiling.for_each_task([&](const Task& task) {
    // The results of neighbouring tasks share cache lines, so they are written only once.
    const Running own{scratch[task.worker], scratch[task.worker] + padded};
    std::fill_n(own.mean, 2 * padded, 0.);
    tiling.for_each_tile(task, [&](const PixelTile& tile) {
      add_tile(own, tile.first - task.begin, x.read(tile), tile.pixels, channels,
               own.squares + padded);
    });
    std::copy_n(own.mean, channels, running_of(task.index).mean);
    std::copy_n(own.squares, channels, running_of(task.index).squares);
  });
  const int64_t groups = p.grouping.groups,
                workers = cpu::workers_for(8. * tiling.tasks() * channels);
  cpu::parallel_for(workers, p.grouping.sets * groups, [&](int64_t, int64_t index) {
    merge(p, tiling, index / groups, index % groups, running_of);
  });
}

}  // namespace

void moments(const MomentsParams& p, Stream) {
  p.x.dtype == DType::kFloat64 ? moments_as<double>(p) : moments_as<float>(p);
}

}  // namespace gradops::nhwc_conv
