// Means and variances (norm.h), in one pass over x. Each thread runs Welford's recurrence on the
// distances from its first pixel, so that neither a large mean nor an outlier costs accuracy. A
// block merges its threads, and a second kernel merges each group's tiles and channels in float64.
#include <gradops/cuda/activation.cuh>

#include "norm_tiles.cuh"
#include "reduction.cuh"

namespace gradops::nhwc_conv {
namespace {

// The moments of some values. Their mean is pivot + offset, which is finer than one Acc.
template <class Acc>
struct Moments {
  Acc pivot, offset;
  Acc squares;  // The sum of the squared distances from the mean.
};

// The same for one channel of a tile.
struct Part {
  double count, mean, squares;
};

// Merges a channel's rows of threads, about a rough mean that it finds first. The rows are `stride`
// apart, and have shared `pixels` in turn.
template <class Acc>
__device__ __forceinline__ Part merge_rows(const Moments<Acc>* column, int stride, int rows,
                                           int pixels) {
  const int fewest = pixels / rows, longer_rows = pixels % rows;
  const auto for_each_row = [&](Acc centre, auto&& f) {
#pragma unroll 4
    for (int row = 0; row < (fewest ? rows : longer_rows); ++row) {
      const Moments<Acc> own = column[row * stride];
      f(Acc(fewest + (row < longer_rows)), own.pivot - centre + own.offset, own.squares);
    }
  };
  Acc centre = column->pivot + column->offset, rough = 0, sum = 0, squares = 0;
  for_each_row(centre, [&](Acc count, Acc distance, Acc) { rough += count * distance; });
  centre += rough / pixels;
  for_each_row(centre, [&](Acc count, Acc distance, Acc own_squares) {
    sum += count * distance;
    squares += own_squares + count * distance * distance;
  });
  const Acc rest = sum / pixels;
  return {double(pixels), double(centre) + rest, squares - sum * rest};
}

template <class T, int Width>
__global__ void __launch_bounds__(kThreads, 2)
    tile_moments_kernel(const View<4> x, const Tiling<Width> tiling, Part* parts) {
  using Acc = Accumulator<T>;
  Moments<Acc>* const of_threads = cuda::shared_memory<Moments<Acc>>();  // (rows, channels)
  tiling.for_each_tile([&](const Tile& tile) {
    Moments<Acc> own[Width] = {};
    Acc count = 0;
    const auto load = [&](auto read) { return read(x); };
    tiling.template for_each_pack<T, 4>(tile, load, [&](const Pack<T, Width>& pack, int64_t) {
      const Acc share = cuda::ScalarMath<Acc>::reciprocal(++count);
#pragma unroll
      for (int k = 0; k < Width; ++k) {
        const Acc value = widen(pack.values[k]);
        if (count == 1) own[k].pivot = value;
        const Acc distance = value - own[k].pivot, surprise = distance - own[k].offset;
        own[k].offset += surprise * share;
        own[k].squares += surprise * (distance - own[k].offset);
      }
    });
#pragma unroll
    for (int k = 0; k < Width; ++k) of_threads[threadIdx.x * Width + k] = own[k];
    __syncthreads();
    for (int k = threadIdx.x; k < tile.channels; k += blockDim.x) {
      parts[tiling.part_index(tile, k)] =
          merge_rows(of_threads + k, tiling.strip_channels(), tiling.layout.rows, tile.pixels);
    }
  });
}

// Each group has `of_group` adjacent parts, and each of its values is this `share` of them.
__global__ void __launch_bounds__(kThreads, 2)
    merge_moments_kernel(const Reduction reduction, const Part* all_parts, int64_t of_group,
                         double share, double* means, double* variances) {
  reduction.for_each_result([&](int64_t group, bool is_writer) {
    const Part* const parts = all_parts + group * of_group;
    const auto sums_about = [&](double centre) {
      return reduction.sum([&](int64_t index) {
        const Part part = parts[index];
        const double distance = part.mean - centre, weighted = distance * part.count;
        return Pair<double>{weighted, part.squares + weighted * distance};
      });
    };
    const double centre = parts->mean + sums_about(parts->mean).first * share;
    const auto [sum, squares] = sums_about(centre);
    if (!is_writer) return;
    const double rest = sum * share, variance = squares * share - rest * rest;
    means[group] = centre + rest;
    // A variance that overflowed would normalise everything to zero, and so leave only the bias.
    variances[group] = std::isinf(variance) ? NAN : relu(variance);
  });
}

}  // namespace

void moments(const MomentsParams& p, Stream stream) {
  const Grouping& grouping = p.grouping;
  dispatch_tiling(grouping, {p.x}, [&]<class T, int Width>(T, const Tiling<Width>& tiling) {
    const int64_t groups = grouping.sets * grouping.groups;
    const int64_t of_group = grouping.channels * tiling.splits;
    auto* const parts = static_cast<Part*>(p.workspace(groups * of_group * sizeof(Part)));
    const int64_t shared_bytes = tiling.layout.threads() * Width * sizeof(Moments<Accumulator<T>>);
    cuda::launch(tile_moments_kernel<T, Width>, tiling.launch(shared_bytes, stream), p.x, tiling,
                 parts);

    const Reduction reduction(groups, of_group);
    const double share = 1 / (double(grouping.pixels) * grouping.channels);
    cuda::launch(merge_moments_kernel, reduction.launch(stream), reduction, parts, of_group, share,
                 p.mean, p.variance);
  });
}

}  // namespace gradops::nhwc_conv
