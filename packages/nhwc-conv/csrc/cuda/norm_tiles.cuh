// How the norms' kernels divide their work. A block takes a tile: one split of one set's pixels, in
// one strip of channels. Its threads lie over the tile as thread_layout.cuh describes.
#pragma once

#include <gradops/core/sum.h>

#include "../norm.h"
#include "thread_layout.cuh"

namespace gradops::nhwc_conv {

using cuda::kWarpSize;

struct Tile {
  int64_t set, split;
  int64_t first_pixel, first_channel;
  int pixels, channels;
};

template <int Width>
struct Tiling {
  // Each block has float64 work to do for each of its channels, so strips are narrow.
  static constexpr int kMostColumns = Width == 1 ? 64 : 16;

  // This is about two waves on a large GPU. It is a constant so that the order of a sum, and so
  // its bits, do not depend on the card.
  static constexpr int64_t kEnoughTiles = 512;

  // A thread takes from this many pixels up to kTermsPerRun, so that its sums are one run each.
  static constexpr int kFewestPixels = 8;

  Grouping grouping;
  ThreadLayout layout;
  int64_t strips, splits;
  int split_pixels;  // The last split may have fewer.

  Tiling(const View<4>& x, const Grouping& grouping)
      : grouping(grouping), layout(ThreadLayout::of(x, grouping.width() / Width, kMostColumns)) {
    strips = layout.strips();
    const int64_t wanted_splits = greater(kEnoughTiles / (grouping.sets * strips), 1);
    // Starting and merging a row of threads costs several pixels' work. So where small sets alone
    // fill the GPU, each gets only a few long rows, though no fewer than fit in a warp.
    const int64_t of_row = grouping.sets * strips >= 4 * kEnoughTiles ? 32 : 4;
    const int64_t rows = greater(ceil_div(grouping.pixels, of_row), kWarpSize / layout.columns);
    layout.rows = lesser(layout.rows, lesser(rows, grouping.pixels));
    const int64_t of_thread = ceil_div(grouping.pixels, wanted_splits * layout.rows);
    const int64_t most = lesser(greater(of_thread, kFewestPixels), kTermsPerRun) * layout.rows;
    split_pixels = round_up(even_part(grouping.pixels, most), layout.rows);
    splits = ceil_div(grouping.pixels, split_pixels);
  }

  GRADOPS_INLINE int64_t tiles() const { return grouping.sets * splits * strips; }
  GRADOPS_INLINE int strip_channels() const { return layout.columns * Width; }

  cuda::Launch launch(int64_t shared_bytes, Stream stream) const {
    return {tiles(), layout.threads(), shared_bytes, stream};
  }

  // Returns where a tile's result for a channel goes, among (sets, C, splits) of them.
  __device__ __forceinline__ int64_t part_index(const Tile& tile, int k) const {
    return (tile.set * grouping.width() + tile.first_channel + k) * splits + tile.split;
  }

  // Calls f(tile) for the block's tiles. Shared memory is free at the start of each call.
  template <class F>
  __device__ __forceinline__ void for_each_tile(F&& f) const {
    for (int64_t index = blockIdx.x; index < tiles(); index += gridDim.x) {
      int64_t set = index;
      const int64_t channel = cuda::peel(set, strips) * strip_channels();
      const int64_t split = cuda::peel(set, splits), pixel = split * split_pixels;
      f(Tile{set, split, set * grouping.pixels + pixel, channel,
             int(lesser(split_pixels, grouping.pixels - pixel)),
             int(lesser(strip_channels(), grouping.width() - channel))});
      __syncthreads();
    }
  }

  // Returns the first of this thread's channels, counted from the tile's first.
  __device__ __forceinline__ int own_channel() const {
    return threadIdx.x % layout.columns * Width;
  }

  // Calls use(load(read), index) for each of this thread's packs. read(view) gives that pack of a
  // view, and `index` finds it in a contiguous result. It loads `InFlight` packs before it uses
  // any.
  template <class T, int InFlight, class Load, class Use>
  __device__ __forceinline__ void for_each_pack(const Tile& tile, Load&& load, Use&& use) const {
    if (own_channel() >= tile.channels) return;
    const int64_t channel = tile.first_channel + own_channel();
    const int64_t first_pack = tile.first_pixel * layout.packs + channel / Width;
    const auto load_pixel = [&](unsigned pixel) {
      return load([&](const View<4>& view) {
        if constexpr (Width == 1) {
          return at<T, 1>(view, layout.pixel(tile.first_pixel + pixel), channel);
        } else {
          const T* const first = view.at<T>(0, 0, tile.first_pixel) + channel;
          return Pack<T, Width>(
              *reinterpret_cast<const Pack<T, Width>*>(first + pixel * view.stride[2]));
        }
      });
    };
#pragma unroll 1
    for (int first = layout.row(); first < tile.pixels; first += InFlight * layout.rows) {
      decltype(load_pixel(0)) loaded[InFlight];
#pragma unroll
      for (int j = 0; j < InFlight; ++j) {
        const int pixel = first + j * layout.rows;
        loaded[j] = load_pixel(pixel < tile.pixels ? pixel : first);
      }
#pragma unroll
      for (int j = 0; j < InFlight; ++j) {
        const unsigned pixel = first + j * layout.rows;
        if (j == 0 || int(pixel) < tile.pixels) use(loaded[j], first_pack + pixel * layout.packs);
      }
    }
  }
};

// Calls f(T{}, the tiling) for the widest packs that these features allow. To keep addresses cheap,
// wide packs need the pixels joined into one row. One float64 is load enough.
template <class F>
void dispatch_tiling(const Grouping& grouping, std::initializer_list<View<4>> features, F&& f) {
  const View<4>& x = *features.begin();
  const Channels channels{1, grouping.width(), grouping.width()};
  dispatch_packs(channels, features, [&]<class T, int Width>(T, Int<Width>) {
    if constexpr (sizeof(T) < 8) {
      if (x.size[0] * x.size[1] == 1) return f(T{}, Tiling<Width>(x, grouping));
    }
    f(T{}, Tiling<1>(x, grouping));
  });
}

}  // namespace gradops::nhwc_conv
