// How the norms' kernels divide their features. A task takes a run of one set's pixels, a tile of
// them at a time, in the order of memory. Vectors run along the channels.
#pragma once

#include <gradops/core/sum.h>
#include <gradops/cpu/tile.h>

#include <algorithm>
#include <numeric>

#include "../norm.h"

namespace gradops::nhwc_conv {

struct PixelTile {
  int64_t worker, first, pixels;
};

struct Task {
  int64_t worker, index, set;
  int64_t begin, end;  // Its pixels, counted through the whole batch.
};

class Tiling {
 public:
  Tiling(const View<4>& x, const Grouping& grouping)
      : workers(cpu::workers_for(x.numel() / 4)),
        splits(grouping.sets >= 8 * workers ? 1 : workers / std::gcd(workers, grouping.sets)),
        tile_pixels(std::clamp<int64_t>(kTileElements / x.size[3], 16, kTermsPerRun)),
        grouping_(grouping),
        row_(x.size[2]) {}

  const int64_t workers;
  const int64_t splits;  // The tasks for each set, so that every worker gets as many.
  const int64_t tile_pixels;

  int64_t tasks() const { return grouping_.sets * splits; }

  // Returns the first pixel of a split, within its set.
  int64_t start(int64_t split) const {
    return grouping_.pixels / splits * split + lesser(split, grouping_.pixels % splits);
  }

  template <class F>
  void for_each_task(F&& f) const {
    cpu::parallel_for(workers, tasks(), [&](int64_t worker, int64_t index) {
      const int64_t set = index / splits, split = index % splits, first = set * grouping_.pixels;
      f(Task{worker, index, set, first + start(split), first + start(split + 1)});
    });
  }

  // A tile stays within one row of the views, so that its pixels are evenly spaced.
  template <class F>
  GRADOPS_INLINE void for_each_tile(const Task& task, F&& f) const {
    for (int64_t first = task.begin; first < task.end;) {
      const int64_t pixels = std::min({tile_pixels, task.end - first, row_ - first % row_});
      f(PixelTile{task.worker, first, pixels});
      first += pixels;
    }
  }

 private:
  static constexpr int64_t kTileElements = 8192;

  Grouping grouping_;
  int64_t row_;
};

// A tile as a matrix of pixels by channels. It has no data if its tensor has none.
template <class Acc>
struct Rows {
  Acc* data;
  int64_t stride;

  explicit operator bool() const { return data; }
  GRADOPS_INLINE Acc* at(int64_t pixel, int64_t channel) const {
    return data + pixel * stride + channel;
  }
};

// Presents a tensor's tiles in the accumulator's type, with adjacent channels.
template <class Acc>
class Features {
 public:
  Features(const View<4>& view, const Tiling& tiling)
      : view_(view), stage_(view, tiling.workers, view.data ? 1 : 0, tiling.tile_pixels) {}

  Rows<Acc> read(const PixelTile& tile) const {
    return view_.data ? rows(stage_.read(tile.worker, part(tile))) : Rows<Acc>{};
  }

  // Call `commit` once the rows are written.
  Rows<Acc> open(const PixelTile& tile) const {
    return view_.data ? rows(stage_.open(tile.worker, part(tile))) : Rows<Acc>{};
  }

  void commit(const PixelTile& tile) const {
    if (view_.data && !stage_.in_place()) stage_.commit(tile.worker, part(tile));
  }

 private:
  static Rows<Acc> rows(cpu::Tile<Acc> tile) { return {tile.data, tile.row_stride}; }

  View<3> part(const PixelTile& tile) const {
    const int64_t height = view_.size[1], row = tile.first / view_.size[2];
    const View<3> line = view_[row / height].slice(0, row % height, 1);
    return line.slice(1, tile.first % view_.size[2], tile.pixels);
  }

  View<4> view_;
  cpu::Stage<Acc> stage_;
};

// Calls f(Int<count>, first pixel, channel, lanes) to cover a tile, a few pixels at a time. These
// share each load of what belongs to a channel.
template <class V, class F>
GRADOPS_INLINE void for_each_strip(int64_t pixels, int64_t channels, F f) {
  cpu::for_each_block<4, 1>(pixels, [&](auto count, int64_t pixel) GRADOPS_INLINE_LAMBDA {
    cpu::for_each_vector_split<V>(
        channels, [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA { f(count, pixel, k, lanes); });
  });
}

// How far ahead of its loads a kernel prefetches. The hardware stops at the end of each page.
inline constexpr int64_t kPrefetchBytes = 4096;

template <class V, class Acc>
GRADOPS_INLINE V load_ahead(const cpu::Prefix<V>& lanes, const Rows<Acc>& rows, int64_t pixel,
                            int64_t channel) {
  const Acc* const from = rows.at(pixel, channel);
  cpu::prefetch(from, greater(kPrefetchBytes / sizeof(Acc), 4 * rows.stride));
  return lanes.load(from);
}

}  // namespace gradops::nhwc_conv
