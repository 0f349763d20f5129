// How work is cut up. A band is some rows of one slice of one group of a sample: bands write
// disjoint memory, and what one of them touches fits the L2 cache.
#pragma once

#include <gradops/cpu/runtime.h>
#include <gradops/cpu/simd.h>

namespace gradops::aggregation {

using namespace cpu;

struct Band {
  int64_t worker;
  int64_t n, group, slice;
  int64_t row, rows;
};

struct Slices {
  int64_t count = 1;
  bool together = false;  // One worker takes the same rows of them all, in order.
};

class Bands {
 public:
  // One row of a band keeps `row_bytes` in cache. `cycles` is a rough cost of all the work.
  Bands(int64_t batch, int64_t groups, Slices slices, int64_t height, double row_bytes,
        double cycles)
      : batch_(batch),
        groups_(groups),
        apart_(slices.together ? 1 : slices.count),
        together_(slices.count / apart_),
        height_(height),
        workers_(workers_for(cycles)) {
    constexpr double kCacheBytes = kL2Bytes * 3 / 8;
    constexpr int64_t kTasksPerWorker = 8;  // Keeps uneven shares within an eighth.
    const int64_t maps = batch * groups * apart_;
    const int64_t cuts = maps % workers_ ? ceil_div(kTasksPerWorker * workers_, maps) : 1;
    const int64_t limit = lesser(kCacheBytes / row_bytes, ceil_div(height, cuts));
    // Kernels take rows in pairs.
    rows_ = lesser(round_up(even_part(height, greater(limit, 1)), 2), height);
    workers_ = lesser(workers_, maps * count());
  }

  int64_t workers() const { return workers_; }
  int64_t rows() const { return rows_; }
  int64_t count() const { return ceil_div(height_, rows_); }

  // Calls f(band) in parallel.
  template <class F>
  void run(F&& f) const {
    parallel_for(workers_, batch_ * groups_ * apart_ * count(), [&](int64_t worker, int64_t task) {
      const int64_t map = task / count(), row = task % count() * rows_, volume = map / apart_;
      Band band{worker,
                volume / groups_,
                volume % groups_,
                map % apart_,
                row,
                lesser(rows_, height_ - row)};
      for (int64_t k = 0; k < together_; ++k, ++band.slice) f(band);
    });
  }

  // The band that its worker is likely to take next, or the first of all.
  Band after(Band band) const {
    if (together_ > 1) {
      if (++band.slice < together_) return band;
      band.slice = 0;
    }
    band.row += band.rows;
    if (band.row == height_) band.row = 0, ++band.slice;
    if (band.slice == apart_) band.slice = 0, ++band.group;
    if (band.group == groups_) band.group = 0, ++band.n;
    if (band.n == batch_) band.n = 0;
    band.rows = lesser(rows_, height_ - band.row);
    return band;
  }

 private:
  int64_t batch_, groups_, apart_, together_, height_, workers_, rows_;
};

}  // namespace gradops::aggregation
