// The three passes of a norm (norm.h) that apply its activation, or the activation's derivative.
// A block first works out its tile's coefficients, a channel to a thread. That is its only float64
// work, and it spares a launch.
#include <gradops/cuda/activation.cuh>

#include "norm_tiles.cuh"
#include "reduction.cuh"

namespace gradops::nhwc_conv {
namespace {

// The forward pass of one thread's pack of channels, up to the activation.
template <class T, int Width>
class Forward {
 public:
  using Acc = Accumulator<T>;

  struct Operands {
    Pack<T, Width> x, residual, dy;
  };

  static int64_t shared_bytes(const Tiling<Width>& tiling) {
    return tiling.strip_channels() * sizeof(Coefficients<Acc>);
  }

  // The whole block must call this. statistics(group) describes a group of the tile's set.
  template <class F>
  __device__ __forceinline__ Forward(const Norm& norm, const Tiling<Width>& tiling,
                                     const Tile& tile, F&& statistics)
      : norm_(norm), tiling_(tiling), tile_(tile), negative_slope_(norm.negative_slope) {
    Coefficients<Acc>* const table = cuda::shared_memory<Coefficients<Acc>>();
#pragma unroll 1
    for (int k = threadIdx.x; k < tile.channels; k += blockDim.x) {
      const int64_t channel = tile.first_channel + k;
      table[k] = norm.coefficients<Acc>(statistics(channel / norm.grouping.channels), channel);
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < Width; ++k) of[k] = table[tiling.own_channel() + k];
  }

  __device__ __forceinline__ Forward(const Norm& norm, const Tiling<Width>& tiling,
                                     const Tile& tile)
      : Forward(norm, tiling, tile,
                [&](int64_t group) { return norm.statistics<Acc>(tile.set, group, nullptr); }) {}

  // Calls f(centred x, y, index) for each of the thread's packs. Given the gradient of y, it passes
  // that of the activation's input in the place of y.
  template <class F, class... Gradient>
  __device__ __forceinline__ void for_each(F&& f, const Gradient&... grad_output) const {
    const auto load = [&](auto read) {
      Operands in{};
      in.x = read(norm_.x);
      if (norm_.residual.data) in.residual = read(norm_.residual);
      ((in.dy = read(grad_output)), ...);
      return in;
    };
    const auto use = [&](const Operands& in, int64_t index) {
      Acc centred[Width], z[Width];
#pragma unroll
      for (int k = 0; k < Width; ++k) {
        centred[k] = widen(in.x.values[k]) - of[k].centre;
        // Every pass must round z alike, to agree on which side of a kink it lies.
        z[k] = std::fma(centred[k], of[k].scale, of[k].shift);
      }
      if (norm_.residual.data) {
#pragma unroll
        for (int k = 0; k < Width; ++k) z[k] += widen(in.residual.values[k]);
      }
      cuda::with_activation(norm_.activation, negative_slope_, [&](auto activate) {
#pragma unroll
        for (int k = 0; k < Width; ++k) {
          z[k] = sizeof...(Gradient) ? activate.backward(widen(in.dy.values[k]), z[k])
                                     : activate(z[k]);
        }
      });
      f(centred, z, index);
    };
    constexpr int kInFlight = sizeof(T) == 8 ? 2 : kPixelsInFlight<Width>;
    tiling_.template for_each_pack<T, kInFlight>(tile_, load, use);
  }

  Coefficients<Acc> of[Width];

 private:
  const Norm& norm_;
  const Tiling<Width>& tiling_;
  const Tile& tile_;
  Acc negative_slope_;
};

template <class T, int Width>
__device__ __forceinline__ void store(const View<4>& result, int64_t index,
                                      const Accumulator<T> (&values)[Width]) {
  Pack<T, Width> pack;
#pragma unroll
  for (int k = 0; k < Width; ++k) pack.values[k] = narrow<T>(values[k]);
  packs_of<T, Width>(result)[index] = pack;
}

template <class T, int Width>
__global__ void __launch_bounds__(kThreads, 2)
    normalize_kernel(const Norm norm, const Tiling<Width> tiling, const View<4> y) {
  tiling.for_each_tile([&](const Tile& tile) {
    const Forward<T, Width> forward(norm, tiling, tile);
    forward.for_each([&](auto&, auto& values, int64_t index) { store<T>(y, index, values); });
  });
}

// Writes one channel's results, given the set's sums of dz and of dz * (x - centre).
template <class Acc>
__device__ __forceinline__ void put_sums(const Norm& norm, double* sums, int64_t set,
                                         int64_t channel, Pair<double> total) {
  const Grouping& grouping = norm.grouping;
  const GroupStatistics group = norm.statistics<Acc>(set, channel / grouping.channels, nullptr);
  sums[set * grouping.width() + channel] = total.first;
  sums[(grouping.sets + set) * grouping.width() + channel] =
      normalised_product<Acc>(group, total.first, total.second);
}

// With one split there are no `parts`, and it writes the `sums` itself.
template <class T, int Width>
__global__ void __launch_bounds__(kThreads, 2)
    gradient_sums_kernel(const Norm norm, const Tiling<Width> tiling, const View<4> grad_output,
                         const View<4> grad_residual, Pair<Accumulator<T>>* parts, double* sums) {
  using Acc = Accumulator<T>;
  Pair<Acc>* const of_threads = cuda::shared_memory<Pair<Acc>>();  // (rows, channels)
  tiling.for_each_tile([&](const Tile& tile) {
    Pair<Acc> own[Width] = {};
    const auto add = [&](auto& centred, auto& dz, int64_t index) {
#pragma unroll
      for (int k = 0; k < Width; ++k) {
        own[k].first += dz[k];
        own[k].second += dz[k] * centred[k];
      }
      if (grad_residual.data) store<T>(grad_residual, index, dz);
    };
    Forward<T, Width>(norm, tiling, tile).for_each(add, grad_output);

    __syncthreads();  // The threads' sums take the place of the coefficients.
#pragma unroll
    for (int k = 0; k < Width; ++k) of_threads[threadIdx.x * Width + k] = own[k];
    __syncthreads();
#pragma unroll 1
    for (int k = threadIdx.x; k < tile.channels; k += blockDim.x) {
      Sums<Acc, 2> total;
#pragma unroll 4
      for (int row = 0; row < tiling.layout.rows; ++row) {
        const Pair<Acc> term = of_threads[row * tiling.strip_channels() + k];
        total.run[0] += term.first;
        total.run[1] += term.second;
        total.next();
      }
      if (parts) {
        parts[tiling.part_index(tile, k)] = {total.total(0), total.total(1)};
      } else {
        put_sums<Acc>(norm, sums, tile.set, tile.first_channel + k,
                      {total.total(0), total.total(1)});
      }
    }
  });
}

template <class Acc>
__global__ void __launch_bounds__(kThreads, 2)
    merge_sums_kernel(const Norm norm, const Reduction reduction, const Pair<Acc>* parts,
                      int64_t splits, double* sums) {
  reduction.for_each_result([&](int64_t index, bool is_writer) {
    const auto total = reduction.sum([&](int64_t split) { return parts[index * splits + split]; });
    const int64_t channel = cuda::peel(index, norm.grouping.width());
    if (is_writer) put_sums<Acc>(norm, sums, index, channel, total);
  });
}

// `Norm::statistics` loops over a group's channels, which every block would repeat for each of its
// own. For groups wider than this, a kernel finds those averages first.
constexpr int64_t kWidestLoopedGroup = 16;

template <class Acc>
__global__ void __launch_bounds__(kThreads, 2)
    average_sums_kernel(const Norm norm, const Reduction reduction, const double* sums,
                        Pair<double>* averages) {
  const Grouping& grouping = norm.grouping;
  const double share = 1 / (double(grouping.pixels) * grouping.channels);
  reduction.for_each_result([&](int64_t index, bool is_writer) {
    const int64_t first_channel = index % grouping.groups * grouping.channels;
    const double* const of_gradient = sums + index * grouping.channels;
    const double* const of_product = of_gradient + grouping.sets * grouping.width();
    const auto total = reduction.sum([&](int64_t k) {
      const double weight = norm.weight.data ? *norm.weight.at<Acc>(first_channel + k) : 1;
      return Pair<double>{weight * of_gradient[k], weight * of_product[k]};
    });
    if (is_writer) averages[index] = {share * total.first, share * total.second};
  });
}

template <class T, int Width>
__global__ void __launch_bounds__(kThreads, 2)
    input_gradient_kernel(const Norm norm, const Tiling<Width> tiling, const View<4> grad_output,
                          const double* sums, const Pair<double>* averages, const View<4> grad_x) {
  using Acc = Accumulator<T>;
  tiling.for_each_tile([&](const Tile& tile) {
    const Forward<T, Width> forward(norm, tiling, tile, [&](int64_t group) {
      GroupStatistics result = norm.statistics<Acc>(tile.set, group, averages ? nullptr : sums);
      if (averages) {
        const Pair<double> own = averages[tile.set * norm.grouping.groups + group];
        result.mean_gradient = own.first;
        result.mean_product = own.second;
      }
      return result;
    });
    const auto write = [&](auto& centred, auto& dz, int64_t index) {
      Acc dx[Width];
#pragma unroll
      for (int k = 0; k < Width; ++k) {
        const Coefficients<Acc>& own = forward.of[k];
        // With fixed statistics, an infinite x must not reach its gradient.
        dx[k] = own.scale * dz[k] + (sums ? own.slope * centred[k] + own.offset : 0);
      }
      store<T>(grad_x, index, dx);
    };
    forward.for_each(write, grad_output);
  });
}

}  // namespace

void normalize(const NormalizeParams& p, Stream stream) {
  const auto features = {p.norm.x, p.norm.residual, p.y};
  dispatch_tiling(p.norm.grouping, features, [&]<class T, int Width>(T, Tiling<Width> tiling) {
    const int64_t shared_bytes = Forward<T, Width>::shared_bytes(tiling);
    cuda::launch(normalize_kernel<T, Width>, tiling.launch(shared_bytes, stream), p.norm, tiling,
                 p.y);
  });
}

void gradient_sums(const GradientSumsParams& p, Stream stream) {
  const Grouping& grouping = p.norm.grouping;
  const auto features = {p.norm.x, p.norm.residual, p.grad_output, p.grad_residual};
  dispatch_tiling(grouping, features, [&]<class T, int Width>(T, Tiling<Width> tiling) {
    using Acc = Accumulator<T>;
    const int64_t results = grouping.sets * grouping.width(), splits = tiling.splits;
    auto* const parts = static_cast<Pair<Acc>*>(
        splits > 1 ? p.workspace(results * splits * sizeof(Pair<Acc>)) : nullptr);
    const int64_t shared_bytes = greater(Forward<T, Width>::shared_bytes(tiling),
                                         tiling.layout.threads() * Width * sizeof(Pair<Acc>));
    cuda::launch(gradient_sums_kernel<T, Width>, tiling.launch(shared_bytes, stream), p.norm,
                 tiling, p.grad_output, p.grad_residual, parts, p.sums);
    if (!parts) return;
    const Reduction reduction(results, splits);
    cuda::launch(merge_sums_kernel<Acc>, reduction.launch(stream), p.norm, reduction, parts, splits,
                 p.sums);
  });
}

void input_gradient(const InputGradientParams& p, Stream stream) {
  const Grouping& grouping = p.norm.grouping;
  const auto features = {p.norm.x, p.norm.residual, p.grad_output, p.grad_x};
  dispatch_tiling(grouping, features, [&]<class T, int Width>(T, Tiling<Width> tiling) {
    Pair<double>* averages = nullptr;
    if (p.sums && p.norm.mean && grouping.channels > kWidestLoopedGroup) {
      const int64_t groups = grouping.sets * grouping.groups;
      averages = static_cast<Pair<double>*>(p.workspace(groups * sizeof(Pair<double>)));
      const Reduction reduction(groups, grouping.channels);
      cuda::launch(average_sums_kernel<Accumulator<T>>, reduction.launch(stream), p.norm, reduction,
                   p.sums, averages);
    }
    const int64_t shared_bytes = Forward<T, Width>::shared_bytes(tiling);
    cuda::launch(input_gradient_kernel<T, Width>, tiling.launch(shared_bytes, stream), p.norm,
                 tiling, p.grad_output, p.sums, averages, p.grad_x);
  });
}

}  // namespace gradops::nhwc_conv
