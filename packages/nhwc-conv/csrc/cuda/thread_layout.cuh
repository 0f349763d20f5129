// How the kernels lay a block's threads over a (pixels, channels) matrix. A column of
// threads keeps to one pack of adjacent channels, so it reads their scale and bias once. The rows
// of threads take successive pixels.
#pragma once

#include <gradops/cuda/launch.cuh>
#include <gradops/cuda/packed.cuh>

#include "../params.h"

namespace gradops::nhwc_conv {

using cuda::kThreads;

// A thread loads this many pixels before it stores any, to keep enough bytes in flight.
template <int Width>
inline constexpr int kPixelsInFlight = Width == 1 ? 4 : 2;

// A pack is what one load or store moves: one channel, or 16 bytes of them.
template <class T, int Width>
using Pack = cuda::Packed<T, Width>;

struct Pixel {
  int64_t n, h, w;
};

struct ThreadLayout {
  int64_t height, width, pixels;
  int64_t packs;      // The packs in a pixel.
  int columns, rows;  // The shape of a block of threads.

  static ThreadLayout of(const View<4>& features, int64_t packs, int most_columns = kThreads) {
    const int64_t* const size = features.size;
    const int columns = even_part(packs, most_columns);
    return {size[1], size[2], size[0] * size[1] * size[2], packs, columns, kThreads / columns};
  }

  int threads() const { return columns * rows; }

  // Returns the number of blocks that it takes, side by side, to cover a pixel's channels.
  GRADOPS_INLINE int64_t strips() const { return ceil_div(packs, columns); }

  __device__ __forceinline__ int row() const { return threadIdx.x / columns; }
  __device__ __forceinline__ int64_t pack(int64_t strip) const {
    return strip * columns + threadIdx.x % columns;
  }

  __device__ __forceinline__ Pixel pixel(int64_t index) const {
    if (width == pixels) return {0, 0, index};
    const int64_t w = cuda::peel(index, width);
    const int64_t h = cuda::peel(index, height);
    return {index, h, w};
  }
};

template <class T, int Width>
__device__ __forceinline__ Pack<T, Width> at(const View<4>& view, Pixel pixel, int64_t channel) {
  return *reinterpret_cast<Pack<T, Width>*>(view.at<T>(pixel.n, pixel.h, pixel.w, channel));
}

// A result is contiguous, so it can be indexed as a flat array of packs.
template <class T, int Width>
__device__ __forceinline__ Pack<T, Width>* packs_of(const View<4>& result) {
  return static_cast<Pack<T, Width>*>(result.data);
}

template <class Acc, int Width>
__device__ __forceinline__ void load(Acc (&to)[Width], const View<1>& values, int64_t first,
                                     Acc otherwise) {
#pragma unroll
  for (int k = 0; k < Width; ++k) to[k] = values.data ? *values.at<Acc>(first + k) : otherwise;
}

// Calls f(T{}, Int<Width>{}) for the widest packs that these features allow.
template <class F>
void dispatch_packs(const Channels& channels, std::initializer_list<View<4>> features, F&& f) {
  dispatch(features.begin()->dtype, [&]<class T>(T) {
    constexpr int kWidth = 16 / sizeof(T);
    bool fits = channels.real % kWidth == 0 && channels.padded % kWidth == 0;
    for (const View<4>& view : features) {
      if (!view.data) continue;
      fits &= view.stride[3] == 1 && reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
      for (int dim = 0; dim < 3; ++dim) {
        fits &= view.size[dim] == 1 || view.stride[dim] % kWidth == 0;
      }
    }
    if (fits) {
      f(T{}, Int<kWidth>{});
    } else {
      f(T{}, Int<1>{});
    }
  });
}

}  // namespace gradops::nhwc_conv
