// Means and variances (norm.h), in one pass. Each tile is summed about the mean so far, and then
// merged in float64, so that neither a large mean nor a long sum costs any accuracy.
#include "pixel_tiles.h"

namespace gradops::nhwc_conv {
namespace {

// A task's results, for each channel.
struct Running {
  double* mean;
  double* squares;  // The sum of the squared distances from the mean.
};

// Sums a task's tiles in `Sum`. It takes five rows of float64 scratch, `padded` apart.
template <class Sum>
class Welford {
 public:
  Welford(double* scratch, int64_t channels, int64_t padded)
      : running{scratch, scratch + padded},
        channels_(channels),
        pivots_(new (scratch + 2 * padded) Sum[padded]{}),
        sums_(new (scratch + 3 * padded) Sum[padded]),
        squares_(new (scratch + 4 * padded) Sum[padded]) {
    std::fill_n(scratch, 2 * padded, 0.);
  }

  const Running running;

  template <class T>
  void add(const Rows<T>& x, int64_t pixels) {
    if (count_ == 0) {
      // The first pixel could be an outlier, so it only serves to find the tile's mean.
      std::transform(x.data, x.data + channels_, pivots_, widen<T>);
      sum(x, pixels);
      for (int64_t k = 0; k < channels_; ++k) running.mean[k] = pivots_[k] += sums_[k] / pixels;
    }
    sum(x, pixels);
    count_ += pixels;
    merge(pixels, running.mean, running.squares, pivots_);
  }

  bool is_finite() const {
    return std::all_of(running.squares, running.squares + channels_,
                       [](double each) { return std::isfinite(each); });
  }

 private:
  using V = cpu::Vec<Sum>;

  template <class T>
  void sum(const Rows<T> x, int64_t pixels) const {
    Sum *const pivots = pivots_, *const sums = sums_, *const squares = squares_;
    std::fill_n(sums, round_up(channels_, cpu::kLanes<V>), Sum{});
    std::fill_n(squares, round_up(channels_, cpu::kLanes<V>), Sum{});
    const auto add = [=](auto count, int64_t pixel, int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
      const V pivot = cpu::load<V>(pivots + k);
      V sum{}, square{};
      cpu::unroll<count>([&](auto j) GRADOPS_INLINE_LAMBDA {
        const V distance = x.load(lanes, pixel + j, k) - pivot;
        sum += distance;
        square += distance * distance;
      });
      cpu::store(sums + k, cpu::load<V>(sums + k) + sum);
      cpu::store(squares + k, cpu::load<V>(squares + k) + square);
    };
    for_each_strip<V, 4>(pixels, channels_, add);
  }

  // A pivot is the mean rounded to `Sum`, so the tile's sums first move by the difference.
  void merge(double pixels, double* __restrict mean, double* __restrict squares,
             Sum* __restrict pivots) const {
    const double share = 1 / count_;
    for (int64_t k = 0; k < channels_; ++k) {
      const double rest = mean[k] - pivots[k], sum = sums_[k] - pixels * rest;
      squares[k] += squares_[k] - rest * (sums_[k] + sum) - sum * (sum * share);
      pivots[k] = mean[k] += sum * share;
    }
  }

  int64_t channels_;
  Sum *pivots_, *sums_, *squares_;
  double count_ = 0;
};

// Merges a group's tasks and channels, by the formula of Chan, Golub and LeVeque.
template <class F>
void merge(const MomentsParams& p, const Tiling& tiling, int64_t set, int64_t group, F running_of) {
  const int64_t channels = p.grouping.channels;
  double count = 0, mean = 0, squares = 0;
  for (int64_t index = 0; index < tiling.splits * tiling.fold; ++index) {
    const int64_t split = index / tiling.fold;
    const int64_t first = index % tiling.fold * p.grouping.width() + group * channels;
    const Running part = running_of(set * tiling.splits + split);
    const double pixels = tiling.start(split + 1) - tiling.start(split);
    if (pixels == 0) continue;
    // The channels have as many pixels each, so they merge without a division for each.
    const double* const means = part.mean + first;
    const double* const own_squares = part.squares + first;
    double shift = 0, spread = 0, within = 0;
    for (int64_t k = 0; k < channels; ++k) shift += means[k] - means[0];
    const double own_mean = means[0] + shift / channels, values = pixels * channels;
    for (int64_t k = 0; k < channels; ++k) {
      spread += (means[k] - own_mean) * (means[k] - own_mean);
      within += own_squares[k];
    }
    const double distance = own_mean - mean, share = values / (count + values);
    mean += distance * share;
    squares += within + pixels * spread + distance * (distance * (count * share));
    count += values;
  }
  p.mean[set * p.grouping.groups + group] = mean;
  p.variance[set * p.grouping.groups + group] = relu(squares) / count;
}

template <class T>
void moments_as(const MomentsParams& p) {
  using Acc = Accumulator<T>;
  const Tiling tiling(p.x, p.grouping, pixels_to_fold(p.grouping, {p.x}));
  const Features<T> x(p.x, tiling);
  const int64_t channels = tiling.channels;
  const int64_t padded = round_up(channels, cpu::kLanes<cpu::Vec<Acc>>);
  const cpu::Scratch<double> scratch(tiling.workers, 5 * padded);
  const cpu::Scratch<double> results(1, tiling.tasks() * 2 * channels);
  const auto running_of = [&](int64_t task) {
    return Running{results[0] + 2 * task * channels, results[0] + (2 * task + 1) * channels};
  };

  tiling.for_each_task([&](const Task& task) {
    const auto attempt = [&]<class Sum>(Sum) {
      Welford<Sum> own(scratch[task.worker], channels, padded);
      tiling.for_each_tile(task,
                           [&](const PixelTile& tile) { own.add(x.read(tile), tile.pixels); });
      std::copy_n(own.running.mean, channels, running_of(task.index).mean);
      std::copy_n(own.running.squares, channels, running_of(task.index).squares);
      return own.is_finite();
    };
    // The square of a finite float32 may overflow.
    if (!attempt(Acc{}) && sizeof(Acc) < sizeof(double)) attempt(double{});
  });
  const int64_t groups = p.grouping.groups,
                workers = cpu::workers_for(8. * tiling.tasks() * channels);
  cpu::parallel_for(workers, p.grouping.sets * groups, [&](int64_t, int64_t index) {
    merge(p, tiling, index / groups, index % groups, running_of);
  });
}

}  // namespace

void moments(const MomentsParams& p, Stream) {
  dispatch_features({p.x}, [&]<class T>(T) { moments_as<T>(p); });
}

}  // namespace gradops::nhwc_conv
