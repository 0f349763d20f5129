// Compositing (render.h) with a warp for each ray. It takes a tile of samples at a time, one for
// each lane, and both recurrences are scans across the lanes.
#include "../render.h"

#include <cmath>
#include <gradops/cuda/launch.cuh>

#include "offsets.cuh"

namespace gradops::prodgrad::render {
namespace {

constexpr int kTile = cuda::kWarpSize, kThreads = 128;

struct Plan {
  Samples samples, grads;
  Rays rays;
  Offsets segments;
  int64_t rows, row_length, rays_per_row, channels;
  // Where values are read or written whole, 2^log_width adjacent lanes take adjacent channels.
  int log_width;
  int64_t slices;     // The warps that share a ray's channels, in the forward pass.
  void* checkpoints;  // (rows, tiles): the transmittance that enters each tile

  GRADOPS_INLINE int64_t tiles_per_row() const { return row_length / kTile + 1; }

  __device__ __forceinline__ int64_t bound(int64_t k) const {
    return segments.offsets ? clamped(segments.offset(k), row_length) : k * row_length;
  }
};

// A lane's element in the current tile. It moves by additions, which cost far less than finding it.
template <class T>
struct Cursor {
  T* element;
  int64_t stride;  // From one sample to the next.

  template <int Rank, class... Index>
  __device__ __forceinline__ Cursor(const View<Rank>& view, Index... index)
      : element(view.template at<T>(index...)), stride(view.stride[1]) {}

  __device__ __forceinline__ void move(int tiles) { element += tiles * kTile * stride; }
};

template <class T>
class Ray {
 public:
  using F = Accumulator<T>;

  __device__ __forceinline__ Ray(const Plan& plan, int64_t ray)
      : p_(plan),
        lane_(threadIdx.x % kTile),
        index_(!plan.segments.offsets ? 0
               : plan.rows > 1        ? cuda::peel(ray, plan.rays_per_row)
                                      : ray),
        row_(plan.rows > 1 ? ray : 0),
        begin_(plan.bound(index_)),
        length_(plan.bound(index_ + 1) - begin_),
        alphas_(plan.samples.alphas, row_, begin_ + lane_),
        deltas_(plan.samples.deltas, row_, begin_ + lane_) {}

  __device__ __forceinline__ void forward(int64_t slice) {
    const int width = 1 << p_.log_width, pace = kTile >> p_.log_width, own = lane_ >> p_.log_width;
    const int64_t channel = slice * kTile + (lane_ & (width - 1));
    const bool has_channel = channel < p_.channels;
    Cursor<const T> values(p_.samples.values, row_, begin_ + own, channel);
    const int64_t stride = pace * values.stride;
    T* weights = p_.rays.weights.template at<T>(row_, begin_ + lane_);
    F transmittance = 1, opacity = 0, colour = 0;
    for (int64_t left = length_; left > 0; left -= kTile, weights += kTile) {
      const int count = lesser(left, kTile), readable = has_channel ? count - own : 0;
      const Sample sample = read(count);
      // The first values are on their way while the weights are found.
      const T* value = values.element;
      T batch[kBatch] = {};
      const auto fetch = [&](int done) {
#pragma unroll
        for (int k = 0; k < kBatch; ++k, value += stride) {
          if (done + k * pace < readable) batch[k] = *value;
        }
      };
      fetch(0);
      const Light light = light_of(sample);
      const F weight = light.alpha * transmit(light.kept, transmittance);
      if (lane_ < count) {
        opacity += weight;
        if (slice == 0) *weights = narrow<T>(weight);
      }
#pragma unroll 1
      for (int done = 0;;) {
#pragma unroll
        for (int k = 0; k < kBatch; ++k, done += pace) {
          const F factor = __shfl_sync(~0u, weight, done + own);
          if (done < readable) colour += factor * widen(batch[k]);
        }
        if (done >= count) break;
        fetch(done);
      }
      move(1);
      values.move(1);
    }
    colour = sum_of_lanes(colour, width);
    opacity = sum_of_lanes(opacity, 1);
    if (has_channel && own == 0)
      *p_.rays.accumulated.template at<T>(row_, index_, channel) = narrow<T>(colour);
    if (slice == 0 && lane_ == 0)
      *p_.rays.opacity.template at<T>(row_, index_) = narrow<T>(opacity);
  }

  // Goes to the ray's end for the transmittances and the values' gradient, and back for the rest.
  __device__ __forceinline__ void backward() {
    // A ray's first tile saves none, so the checkpoints of different rays are a tile or more apart.
    F* const checkpoints = static_cast<F*>(p_.checkpoints);
    int64_t slot = row_ * p_.tiles_per_row() + uint64_t(begin_) / kTile;
    const int channel = lane_ & ((1 << p_.log_width) - 1);
    const F colour = grad_colour(channel);
    Cursor<T> grad_values(p_.grads.values, row_, begin_ + (lane_ >> p_.log_width), channel);
    F transmittance = 1;
    int64_t done = 0;
    for (; done < length_; done += kTile, ++slot) {
      const int count = lesser(length_ - done, kTile);
      if (checkpoints && done > 0 && lane_ == 0) checkpoints[slot] = transmittance;
      const Light light = light_of(read(count));
      const F weight = light.alpha * transmit(light.kept, transmittance);
      if (p_.grads.values.data) write_grad_values(grad_values.element, count, weight, colour);
      move(1);
      grad_values.move(1);
    }
    if (!checkpoints) return;
    __syncwarp();

    F colours[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) colours[k] = __shfl_sync(~0u, colour, k);
    Cursor<const T> values(p_.samples.values, row_, begin_ + done + lane_);
    Cursor<const T> grad_weights(p_.rays.weights, row_, begin_ + done + lane_);
    const int64_t first = row_ * p_.row_length + begin_ + lane_;
    F adjoint = p_.rays.opacity.data ? widen(*p_.rays.opacity.template at<T>(row_, index_)) : 0;
    while (done > 0) {
      done -= kTile;
      --slot;
      move(-1);
      values.move(-1);
      grad_weights.move(-1);
      const int count = lesser(length_ - done, kTile);
      const Sample sample = read(count);
      transmittance = done > 0 ? checkpoints[slot] : 1;
      const F upstream =
          lane_ < count ? upstream_of(grad_weights.element, values.element, colours) : 0;
      const Light light = light_of(sample);
      const F of_alpha = transmit(light.kept, transmittance) *
                         (upstream + pull_back(light.kept, -light.alpha * upstream, adjoint));
      if (lane_ < count) write_grad_alphas(first + done, sample, light.kept, of_alpha);
    }
  }

 private:
  static constexpr int kBatch = 4;

  struct Sample {
    T alpha, delta;  // The alpha is a density if there are deltas.
  };

  struct Light {
    F alpha, kept;
  };

  __device__ __forceinline__ void move(int tiles) {
    alphas_.move(tiles);
    deltas_.move(tiles);
  }

  // A lane past the ray's end has a transparent sample.
  __device__ __forceinline__ Sample read(int count) const {
    return {lane_ < count ? *alphas_.element : T{},
            lane_ < count && p_.samples.deltas.data ? *deltas_.element : T{}};
  }

  __device__ __forceinline__ Light light_of(Sample sample) const {
    if (!p_.samples.deltas.data) return {widen(sample.alpha), 1 - widen(sample.alpha)};
    const F density = widen(sample.alpha), delta = widen(sample.delta), depth = density * delta;
    // The exponential would magnify the product's rounding error by the depth.
    const F error = std::abs(depth) < 1024 ? std::fma(density, delta, -depth) : 0;
    return {-std::expm1(-depth), std::exp(-depth) * (1 - error)};
  }

  // Returns the transmittance before this lane's sample, and takes `carry` past the tile.
  __device__ __forceinline__ F transmit(F kept, F& carry) const {
    if (lane_ == 0) kept *= carry;
#pragma unroll
    for (int distance = 1; distance < kTile; distance *= 2) {
      const F earlier = __shfl_up_sync(~0u, kept, distance);
      if (lane_ >= distance) kept *= earlier;
    }
    const F earlier = __shfl_up_sync(~0u, kept, 1), before = lane_ ? earlier : carry;
    carry = __shfl_sync(~0u, kept, kTile - 1);
    return before;
  }

  // Returns the adjoint after this lane's sample, and takes `carry` back to the tile's start.
  __device__ __forceinline__ F pull_back(F scale, F shift, F& carry) const {
    if (lane_ == kTile - 1) shift += scale * carry;
#pragma unroll
    for (int distance = 1; distance < kTile; distance *= 2) {
      const F later_shift = __shfl_down_sync(~0u, shift, distance);
      const F later_scale = __shfl_down_sync(~0u, scale, distance);
      if (lane_ + distance < kTile) {
        shift += scale * later_shift;
        scale *= later_scale;
      }
    }
    const F later = __shfl_down_sync(~0u, shift, 1), after = lane_ < kTile - 1 ? later : carry;
    carry = __shfl_sync(~0u, shift, 0);
    return after;
  }

  static __device__ __forceinline__ F sum_of_lanes(F value, int apart) {
    for (; apart < kTile; apart *= 2) value += __shfl_xor_sync(~0u, value, apart);
    return value;
  }

  __device__ __forceinline__ F grad_colour(int64_t channel) const {
    if (channel >= p_.channels) return 0;
    return widen(*p_.rays.accumulated.template at<T>(row_, index_, channel));
  }

  // `colour` is the gradient of this lane's first channel, which `first` points into.
  __device__ __forceinline__ void write_grad_values(T* first, int count, F weight, F colour) const {
    const int pace = kTile >> p_.log_width, own = lane_ >> p_.log_width;
    const int channel = lane_ & ((1 << p_.log_width) - 1);
    const int64_t stride = pace * p_.channels;
#pragma unroll 1
    for (int64_t slice = 0;;) {
      const int writable = slice + channel < p_.channels ? count - own : 0;
      T* to = first + slice;
#pragma unroll 1
      for (int done = 0; done < count;) {
#pragma unroll
        for (int k = 0; k < kBatch; ++k, done += pace, to += stride) {
          const F factor = __shfl_sync(~0u, weight, done + own);
          if (done < writable) *to = narrow<T>(factor * colour);
        }
      }
      slice += kTile;
      if (slice >= p_.channels) break;
      colour = grad_colour(slice + channel);
    }
  }

  // `colours` are the gradients of the first channels.
  __device__ __forceinline__ F upstream_of(const T* grad_weight, const T* value,
                                           const F (&colours)[kBatch]) const {
    const int64_t stride = p_.samples.values.stride[2];
    T batch[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k, value += stride) {
      if (k < p_.channels) batch[k] = *value;
    }
    F sum = p_.rays.weights.data ? widen(*grad_weight) : 0;
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (k < p_.channels) sum += colours[k] * widen(batch[k]);
    }
#pragma unroll 4
    for (int64_t channel = kBatch; channel < p_.channels; ++channel, value += stride)
      sum += grad_colour(channel) * widen(*value);
    return sum;
  }

  __device__ __forceinline__ void write_grad_alphas(int64_t at, Sample sample, F kept,
                                                    F of_alpha) const {
    const auto write = [&](const View<2>& to, F value) {
      if (to.data) static_cast<T*>(to.data)[at] = narrow<T>(value);
    };
    if (!p_.samples.deltas.data) return write(p_.grads.alphas, of_alpha);
    const F of_depth = of_alpha * kept;
    write(p_.grads.alphas, of_depth == 0 ? 0 : of_depth * widen(sample.delta));
    write(p_.grads.deltas, of_depth == 0 ? 0 : of_depth * widen(sample.alpha));
  }

  const Plan& p_;
  int lane_;
  int64_t index_, row_, begin_, length_;
  Cursor<const T> alphas_, deltas_;
};

// The shuffle tells the compiler that all lanes have one ray, and so never part in its loops.
__device__ __forceinline__ int64_t warp_of(int64_t thread) {
  return __shfl_sync(~0u, thread / kTile, 0);
}

// Zeroes the samples of a contiguous result that are in no ray.
template <class T>
__device__ __forceinline__ void zero_uncovered(const Plan& p, void* result, int64_t width) {
  if (!p.segments.offsets || !result) return;
  const int64_t head = p.bound(0) * width, tail = (p.row_length - p.bound(p.rays_per_row)) * width;
  const int64_t row_size = p.row_length * width;
  cuda::grid_stride(p.rows * (head + tail), [&](int64_t row) {
    const int64_t k = cuda::peel(row, head + tail);
    static_cast<T*>(result)[row * row_size + (k < head ? k : row_size - tail + k - head)] = T{};
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) render_forward(const __grid_constant__ Plan p) {
  cuda::grid_stride(p.rows * p.rays_per_row * p.slices * kTile, [&](int64_t thread) {
    int64_t ray = warp_of(thread);
    const int64_t slice = p.slices > 1 ? cuda::peel(ray, p.slices) : 0;
    Ray<T>(p, ray).forward(slice);
  });
  zero_uncovered<T>(p, p.rays.weights.data, 1);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) render_backward(const __grid_constant__ Plan p) {
  cuda::grid_stride(p.rows * p.rays_per_row * kTile,
                    [&](int64_t thread) { Ray<T>(p, warp_of(thread)).backward(); });
  zero_uncovered<T>(p, p.grads.values.data, p.channels);
  zero_uncovered<T>(p, p.grads.alphas.data, 1);
  zero_uncovered<T>(p, p.grads.deltas.data, 1);
}

Plan plan_of(const Params& p) {
  Plan plan{p.samples,        p.grads,      p.rays, p.segments, p.rows(), p.row_length(),
            p.rays_per_row(), p.channels(), 0,      1,          nullptr};
  while (1 << plan.log_width < lesser(plan.channels, kTile)) ++plan.log_width;
  return plan;
}

void launch(void (*kernel)(Plan), const Plan& p, Stream stream) {
  const int64_t zeroing = p.segments.offsets ? lesser(p.rows * p.row_length, 1 << 16) : 0;
  const int64_t threads = greater(p.rows * p.rays_per_row * p.slices * kTile, zeroing);
  cuda::launch(kernel, {ceil_div(threads, kThreads), kThreads, 0, stream}, p);
  if (p.segments.offsets) check_offsets(p.segments, stream);
}

}  // namespace

void forward(const Params& p, Stream stream) {
  Plan plan = plan_of(p);
  plan.slices = greater(ceil_div(plan.channels, kTile), 1);
  dispatch(p.samples.alphas.dtype, [&]<class T>(T) { launch(render_forward<T>, plan, stream); });
}

void backward(const Params& p, Stream stream) {
  Plan plan = plan_of(p);
  dispatch(p.samples.alphas.dtype, [&]<class T>(T) {
    if (p.grads.alphas.data || p.grads.deltas.data)
      plan.checkpoints = p.workspace(plan.rows * plan.tiles_per_row() * sizeof(Accumulator<T>));
    launch(render_backward<T>, plan, stream);
  });
}

}  // namespace gradops::prodgrad::render
