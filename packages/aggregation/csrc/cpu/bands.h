// How work is cut up. A task is a band of rows of one group of one sample: tasks write disjoint
// memory, and what one of them touches fits the L2 cache.
#pragma once

#include <gradops/cpu/runtime.h>
#include <gradops/cpu/simd.h>

#include "../params.h"

namespace gradops::aggregation {

using namespace cpu;

// The channels that share each load of a weight.
inline constexpr int kMaxChannels = kVectorRegisters / 4;

template <class F>
GRADOPS_INLINE void for_each_channel_block(int64_t channels, F&& f) {
  for_each_block<kMaxChannels, 4, 3, 2, 1>(channels, f);
}

struct Band {
  int64_t worker;
  int64_t n, group;
  int64_t row, rows;
};

// The band's sample, and `count` of its group's channels, from the `first`-th on.
inline View<3> channels_of(const View<4>& features, const Band& band, int64_t groups, int64_t first,
                           int64_t count) {
  return features[band.n].slice(0, band.group + first * groups, count, groups);
}

class Bands {
 public:
  // One row of a band keeps `row_bytes` in cache. `cycles` is a rough cost of all the work.
  Bands(int64_t batch, int64_t groups, int64_t height, double row_bytes, double cycles)
      : batch_(batch), groups_(groups), height_(height), workers_(workers_for(cycles)) {
    constexpr double kCacheBytes = 384 * 1024;
    constexpr int64_t kTasksPerWorker = 8;  // Keeps uneven shares within an eighth.
    const int64_t maps = batch * groups;
    const int64_t cuts = maps % workers_ ? ceil_div(kTasksPerWorker * workers_, maps) : 1;
    const int64_t limit = lesser(kCacheBytes / row_bytes, ceil_div(height, cuts));
    // Kernels take rows in pairs.
    rows_ = lesser(round_up(even_part(height, greater(limit, 1)), 2), height);
    workers_ = lesser(workers_, maps * count());
  }

  int64_t workers() const { return workers_; }
  int64_t rows() const { return rows_; }
  int64_t count() const { return ceil_div(height_, rows_); }

  // Calls f(band) in parallel. With `interleaved` features (channels last) groups share cache lines,
  // so they take turns within a band; otherwise a group is streamed from top to bottom.
  template <class F>
  void run(bool interleaved, F&& f) const {
    const int64_t bands = count(), per_sample = groups_ * bands;
    parallel_for(workers_, batch_ * per_sample, [&](int64_t worker, int64_t task) {
      const int64_t n = task / per_sample, index = task % per_sample;
      const int64_t group = interleaved ? index % groups_ : index / bands;
      const int64_t row = (interleaved ? index / groups_ : index % bands) * rows_;
      f(Band{worker, n, group, row, lesser(rows_, height_ - row)});
    });
  }

 private:
  int64_t batch_, groups_, height_, workers_, rows_;
};

// Bands of `height` rows for one of aggregation's three kernels.
inline Bands aggregation_bands(const AggregationParams& p, int64_t height) {
  const double row = greater(p.output.size[3], p.input.size[3]);
  const double planes = p.window.taps() + 2 * lesser(p.group_size(), kMaxChannels);
  const double bytes = p.input.dtype == DType::kFloat64 ? 8 : 4;
  return {p.batch(), p.groups(), height, planes * row * bytes,
          p.output.numel() * (p.window.taps() + 8.0) / 8};
}

// A (K, Ho, Wo) block is read as K streams, more than a hardware prefetcher follows, so kernels
// prefetch. This says how far ahead: a few rows, and past the last one, into the next block.
class Lookahead {
 public:
  explicit Lookahead(const View<5>& taps) {
    constexpr int64_t kBytesPerStream = 512;
    const int64_t height = taps.size[3], row_bytes = taps.size[4] * size_of(taps.dtype);
    const int64_t rows = lesser(round_up(ceil_div(kBytesPerStream, row_bytes), 2), height);
    wrap_ = height - rows;
    within_ = rows * taps.stride[3];
    across_ = taps.stride[taps.size[1] > 1 ? 1 : 0] - wrap_ * taps.stride[3];
  }

  int64_t from(int64_t row) const { return row < wrap_ ? within_ : across_; }

 private:
  int64_t wrap_, within_, across_;
};

}  // namespace gradops::aggregation
