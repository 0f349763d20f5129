// How the norms' kernels divide their features. A task takes a run of one set's pixels, a tile of
// them at a time, in the order of memory. Vectors run along the channels.
#pragma once

#include <gradops/core/sum.h>
#include <gradops/cpu/splits.h>
#include <gradops/cpu/tile.h>

#include <algorithm>
#include <numeric>

#include "../norm.h"

namespace gradops::nhwc_conv {

struct PixelTile {
  int64_t worker, first, pixels;
  bool is_last;  // Of its task.
};

struct Task {
  int64_t worker, index, set;
  int64_t begin, end;  // Its pixels, counted through the whole batch.
};

// How many adjacent pixels to take for one, so that a few channels still fill whole vectors.
inline int64_t pixels_to_fold(const Grouping& grouping, std::initializer_list<View<4>> features) {
  constexpr int64_t kLanes = cpu::kLanes<cpu::Vec<float>>;
  const int64_t channels = grouping.width();
  int64_t fold =
      channels > 8 * kLanes ? 1 : std::gcd(kLanes / std::gcd(kLanes, channels), grouping.pixels);
  for (const View<4>& view : features) {
    const bool is_dense = view.stride[3] == 1 && view.stride[2] == channels;
    if (view.data) fold = is_dense ? std::gcd(fold, view.size[2]) : 1;
  }
  return grouping.pixels >= 8 * fold ? fold : 1;  // Each set repeats its coefficients that often.
}

inline View<4> folded(View<4> view, int64_t fold) {
  view.size[2] /= fold;
  view.stride[2] *= fold;
  view.size[3] *= fold;
  return view;
}

// Its pixels are folded ones: each has the channels of `fold` real pixels.
class Tiling {
 public:
  Tiling(const View<4>& x, const Grouping& grouping, int64_t fold)
      : fold(fold),
        channels(fold * grouping.width()),
        workers(workers_for(x.numel())),
        splits(cpu::splits_for(grouping.sets, workers)),
        tile_pixels(pixels_per_tile(x)),
        grouping_{grouping.sets, grouping.pixels / fold, 1, channels},
        row_(x.size[2] / fold) {}

  const int64_t fold, channels;
  const int64_t workers;
  const int64_t splits;  // The tasks for each set, so that the workers get about as many.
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
      f(PixelTile{task.worker, first, pixels, first + pixels == task.end});
      first += pixels;
    }
  }

 private:
  static constexpr int64_t kTileElements = 32768;

  // Whether a second thread pays is judged as if the features were in the cache. Larger ones are
  // not.
  static int64_t workers_for(int64_t elements) {
    return cpu::workers_for(elements / 4) > 1 ? cpu::workers_for(elements / 2) : 1;
  }

  int64_t pixels_per_tile(const View<4>& x) const {
    const int64_t pixels = std::clamp<int64_t>(kTileElements / channels, 16, kTermsPerRun);
    if (size_of(x.dtype) >= 4 && x.stride[3] == 1) return pixels;
    // A pass then stages tiles of up to four tensors.
    const int64_t bytes = cpu::scratch_per_worker(workers, x.numel() * size_of(x.dtype));
    return std::clamp<int64_t>(bytes / (4 * channels * size_of(accumulator_of(x.dtype))), 4,
                               pixels);
  }

  Grouping grouping_;
  int64_t row_;
};

// A tile as a matrix of pixels by channels. It has no data if its tensor has none.
template <class T>
struct Rows {
  T* data;
  int64_t stride;
  bool bypasses_cache = false;

  explicit operator bool() const { return data; }

  template <class V>
  GRADOPS_INLINE V load(cpu::Prefix<V> lanes, int64_t pixel, int64_t channel) const {
    return lanes.load(data + pixel * stride + channel);
  }

  template <class V>
  GRADOPS_INLINE void store(cpu::Prefix<V> lanes, int64_t pixel, int64_t channel, V value) const {
    T* const to = data + pixel * stride + channel;
    bypasses_cache ? cpu::stream(to, value) : lanes.store(to, value);
  }
};

// Calls f(T{}) for the type in which a pass reads and writes its features, the first of which has
// data. That is the accumulator, unless all can be used in place as bfloat16.
template <class F>
void dispatch_features(std::initializer_list<View<4>> features, F&& f) {
  const auto is_tiled = [](const View<4>& view) {
    return !view.data || cpu::is_tiled<BFloat16>(view);
  };
  if (std::ranges::all_of(features, is_tiled)) return f(BFloat16{});
  dispatch_accumulator(features.begin()->dtype, f);
}

// Presents a tensor's tiles in the type of `dispatch_features`, with adjacent channels.
template <class T>
class Features {
 public:
  Features(const View<4>& view, const Tiling& tiling)
      : view_(folded(view, tiling.fold)),
        stage_(view_, tiling.workers, view.data ? 1 : 0, tiling.tile_pixels),
        bypasses_cache_(kIsWide && stage_.in_place() &&
                        view.numel() * sizeof(T) >= kUncachedBytes &&
                        tiling.channels * sizeof(T) % cpu::kVectorBytes == 0 &&
                        reinterpret_cast<uintptr_t>(view.data) % cpu::kVectorBytes == 0) {}

  Rows<T> read(const PixelTile& tile) const {
    if (!view_.data) return {};
    if constexpr (kIsWide) return rows(stage_.read(tile.worker, part(tile)));
    return rows(stage_.open(tile.worker, part(tile)));
  }

  // For a result, which is contiguous. Call `commit` once the rows are written.
  Rows<T> open(const PixelTile& tile) const {
    if (!view_.data) return {};
    Rows<T> result = rows(stage_.open(tile.worker, part(tile)));
    result.bypasses_cache = bypasses_cache_;
    return result;
  }

  void commit(const PixelTile& tile) const {
    if constexpr (kIsWide) {
      if (view_.data && !stage_.in_place()) stage_.commit(tile.worker, part(tile));
    }
    if (tile.is_last && bypasses_cache_) cpu::stream_fence();
  }

 private:
  static constexpr bool kIsWide = std::is_same_v<T, Accumulator<T>>;

  // A result this large would not stay in the cache, so its lines need not be read to be written.
  static constexpr size_t kUncachedBytes = 8 << 20;

  static Rows<T> rows(cpu::Tile<T> tile) { return {tile.data, tile.row_stride}; }

  View<3> part(const PixelTile& tile) const {
    const int64_t height = view_.size[1], row = tile.first / view_.size[2];
    const View<3> line = view_[row / height].slice(0, row % height, 1);
    return line.slice(1, tile.first % view_.size[2], tile.pixels);
  }

  View<4> view_;
  cpu::Stage<T> stage_;
  bool bypasses_cache_;
};

// Calls f(Int<count>, first pixel, channel, lanes) to cover a tile, up to `Most` pixels at a time.
// A sum takes several, to store less often. Other loops are fastest with one stream for each
// tensor.
template <class V, int Most, class F>
GRADOPS_INLINE void for_each_strip(int64_t pixels, int64_t channels, F f) {
  const auto strip = [&](auto count, int64_t pixel) GRADOPS_INLINE_LAMBDA {
    cpu::for_each_vector_split<V>(
        channels, [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA { f(count, pixel, k, lanes); });
  };
  int64_t pixel = 0;
  for (; Most > 1 && pixel + Most <= pixels; pixel += Most) strip(Int<Most>{}, pixel);
  for (; pixel < pixels; ++pixel) strip(Int<1>{}, pixel);
}

}  // namespace gradops::nhwc_conv
