// Compositing (render.h) in float64, a ray at a time. A block of its samples first becomes arrays
// of doubles, with vectors. Only the two recurrences then go sample by sample.
#include "../render.h"

#include <gradops/cpu/exp.h>
#include <gradops/cpu/runtime.h>

#include <algorithm>
#include <cmath>

#include "offsets.h"
#include "range_flags.h"
#include "vector.h"

namespace gradops::prodgrad::render {
namespace {

constexpr int64_t kBlock = 256;

// Samples of one row. Ray `index` has them, if any does.
struct Ray {
  int64_t row, index, first, count;

  Ray block(int64_t k) const {
    return {row, index, first + k * kBlock, lesser(kBlock, count - k * kBlock)};
  }
};

// Calls f(Int<count>, first) to cover the channels, a few at a time.
template <class F>
GRADOPS_INLINE void for_few_channels(int64_t channels, F&& f) {
  cpu::for_each_block<3, 2, 1>(channels, f);
}

template <class T>
class Renderer {
 public:
  static int64_t scratch_size(const Params& p) {
    return round_up(p.channels(), kLanes) + p.row_length() / kBlock + 1;
  }

  Renderer(const Params& p, double* scratch)
      : p_(p),
        channels_(p.channels()),
        colour_(scratch),
        checkpoints_(scratch + round_up(channels_, kLanes)) {}

  void forward(Ray ray) {
    std::fill_n(colour_, channels_, 0.);
    double transmittance = 1;
    V opacity{};
    for (int64_t k = 0; k * kBlock < ray.count; ++k) {
      const Ray block = ray.block(k);
      transmittance = trace(block, transmittance);
      for_each_vector(block, [&](int64_t i, Mask mask) GRADOPS_INLINE_LAMBDA {
        const V weight = mask.load(weights_ + i);
        opacity += weight;
        mask.store(p_.rays.weights.template at<T>(ray.row, block.first + i), weight);
      });
      accumulate(block);
    }
    *p_.rays.opacity.template at<T>(ray.row, ray.index) = narrow<T>(cpu::lane_sum(opacity));
    for (int64_t c = 0; c < channels_; ++c) {
      *p_.rays.accumulated.template at<T>(ray.row, ray.index, c) = narrow<T>(colour_[c]);
    }
  }

  void backward(Ray ray) {
    const int64_t blocks = ceil_div(ray.count, kBlock);
    checkpoints_[0] = 1;
    for (int64_t k = 1; k < blocks; ++k)
      checkpoints_[k] = trace(ray.block(k - 1), checkpoints_[k - 1]);
    for (int64_t c = 0; c < channels_; ++c)
      colour_[c] = widen(*p_.rays.accumulated.template at<T>(ray.row, ray.index, c));
    double adjoint =
        p_.rays.opacity.data ? widen(*p_.rays.opacity.template at<T>(ray.row, ray.index)) : 0;

    for (int64_t k = blocks - 1; k >= 0; --k) {
      const Ray block = ray.block(k);
      trace(block, checkpoints_[k]);
      if (p_.grads.values.data) write_grad_values(block);
      if (!p_.grads.alphas.data && !p_.grads.deltas.data) continue;
      gather_upstream(block);
      for (int64_t i = block.count - 1; i >= 0; --i) {
        const double upstream = upstream_[i];
        upstream_[i] = upstream + adjoint;
        adjoint = kept_[i] * adjoint - alphas_[i] * upstream;
      }
      write_grad_alphas(block);
    }
  }

 private:
  template <class F>
  static GRADOPS_INLINE void for_each_vector(Ray block, F&& f) {
    cpu::for_each_vector_split<V>(block.count, f);
  }

  static GRADOPS_INLINE V load(const View<2>& view, Ray block, int64_t i, Mask mask) {
    return mask.load(view.at<T>(block.row, block.first + i), view.stride[1]);
  }

  // Fills the block's alphas, transmittances and weights. Returns the transmittance after it.
  double trace(Ray block, double transmittance) {
    const Samples& samples = p_.samples;
    for_each_vector(block, [&](int64_t i, Mask mask) GRADOPS_INLINE_LAMBDA {
      V alpha = load(samples.alphas, block, i, mask), kept = 1 - alpha;
      if (samples.deltas.data) {
        constexpr double kLimit = cpu::kLargestExponent<double>;
        const V exponent = -alpha * load(samples.deltas, block, i, mask);
        const auto [scale, excess] = cpu::exp_parts(exponent);
        const V infinity = V{} + INFINITY;
        kept = exponent < -kLimit ? V{} : exponent > kLimit ? infinity : scale + scale * excess;
        alpha =
            (exponent < -kLimit) | (exponent > kLimit) ? 1 - kept : (1 - scale) - scale * excess;
      }
      cpu::store(alphas_ + i, alpha);
      cpu::store(kept_ + i, kept);
    });
    for (int64_t i = 0; i < block.count; ++i) {
      transmittances_[i] = transmittance;
      weights_[i] = alphas_[i] * transmittance;
      transmittance *= kept_[i];
    }
    return transmittance;
  }

  // Whether vectors should run along the channels.
  bool is_wide() const { return channels_ >= 6; }

  void accumulate(Ray block) {
    const View<3>& values = p_.samples.values;
    const T* const first = values.at<T>(block.row, block.first);
    const int64_t stride = values.stride[1], across = values.stride[2];
    if (is_wide()) {
      cpu::for_each_vector_split<V>(channels_, [&](int64_t c, Mask mask) GRADOPS_INLINE_LAMBDA {
        V sum = mask.load(colour_ + c);
        for (int64_t i = 0; i < block.count; ++i)
          sum += weights_[i] * mask.load(first + i * stride + c * across, across);
        mask.store(colour_ + c, sum);
      });
      return;
    }
    for_few_channels(channels_, [&](auto count, int64_t c) GRADOPS_INLINE_LAMBDA {
      double sums[count] = {};
      for (int64_t i = 0; i < block.count; ++i) {
        cpu::unroll<count>([&](auto j) GRADOPS_INLINE_LAMBDA {
          sums[j] += weights_[i] * widen(first[i * stride + (c + j) * across]);
        });
      }
      cpu::unroll<count>([&](auto j) GRADOPS_INLINE_LAMBDA { colour_[c + j] += sums[j]; });
    });
  }

  void write_grad_values(Ray block) const {
    T* const first = p_.grads.values.template at<T>(block.row, block.first);
    if (is_wide()) {
      for (int64_t i = 0; i < block.count; ++i) {
        cpu::for_each_vector_split<V>(channels_, [&](int64_t c, Mask mask) GRADOPS_INLINE_LAMBDA {
          mask.store(first + i * channels_ + c, weights_[i] * mask.load(colour_ + c));
        });
      }
      return;
    }
    cpu::for_each_vector<V>(channels_, [&](int64_t c, Mask mask) GRADOPS_INLINE_LAMBDA {
      const V colour = mask.load(colour_ + c);
      for (int64_t i = 0; i < block.count; ++i)
        mask.store(first + i * channels_ + c, weights_[i] * colour);
    });
  }

  // Sums the upstream gradient of each weight.
  void gather_upstream(Ray block) {
    for_each_vector(block, [&](int64_t i, Mask mask) GRADOPS_INLINE_LAMBDA {
      cpu::store(upstream_ + i, p_.rays.weights.data ? load(p_.rays.weights, block, i, mask) : V{});
    });
    const View<3>& values = p_.samples.values;
    if (!values.data) return;
    const T* const first = values.at<T>(block.row, block.first);
    const int64_t stride = values.stride[1], across = values.stride[2];
    if (is_wide()) {
      for (int64_t i = 0; i < block.count; ++i) {
        V sum{};
        cpu::for_each_vector_split<V>(channels_, [&](int64_t c, Mask mask) GRADOPS_INLINE_LAMBDA {
          sum += mask.load(colour_ + c) * mask.load(first + i * stride + c * across, across);
        });
        upstream_[i] += cpu::lane_sum(sum);
      }
      return;
    }
    for_few_channels(channels_, [&](auto count, int64_t c) GRADOPS_INLINE_LAMBDA {
      for (int64_t i = 0; i < block.count; ++i) {
        double sum = upstream_[i];
        cpu::unroll<count>([&](auto j) GRADOPS_INLINE_LAMBDA {
          sum += colour_[c + j] * widen(first[i * stride + (c + j) * across]);
        });
        upstream_[i] = sum;
      }
    });
  }

  // `upstream_` now includes the adjoints.
  void write_grad_alphas(Ray block) const {
    const Samples &samples = p_.samples, &grads = p_.grads;
    for_each_vector(block, [&](int64_t i, Mask mask) GRADOPS_INLINE_LAMBDA {
      const auto write = [&](const View<2>& to, V value) GRADOPS_INLINE_LAMBDA {
        mask.store(to.at<T>(block.row, block.first + i), value);
      };
      const V of_alpha = mask.load(transmittances_ + i) * mask.load(upstream_ + i);
      if (!samples.deltas.data) return write(grads.alphas, of_alpha);
      const V of_product = of_alpha * mask.load(kept_ + i);
      const auto times = [&](const View<2>& other) GRADOPS_INLINE_LAMBDA {
        return of_product == 0 ? V{} : of_product * load(other, block, i, mask);
      };
      if (grads.alphas.data) write(grads.alphas, times(samples.deltas));
      if (grads.deltas.data) write(grads.deltas, times(samples.alphas));
    });
  }

  const Params& p_;
  int64_t channels_;
  double* colour_;  // The ray's accumulated values, or their gradient.
  double* checkpoints_;
  alignas(64) double alphas_[kBlock], kept_[kBlock],
      transmittances_[kBlock], weights_[kBlock], upstream_[kBlock];
};

// Zeroes a contiguous result's samples from `first` to `end`, in every row.
template <int Rank>
void write_zeros(const View<Rank>& result, int64_t first, int64_t end) {
  for (int64_t row = 0; result.data && first < end && row < result.size[0]; ++row) {
    const View<Rank - 1> part = result[row].slice(0, first, end - first);
    memset(part.data, 0, part.numel() * size_of(part.dtype));
  }
}

// Calls f(renderer, ray) for each ray, and zeroes the results' samples that are in none.
template <class F>
void for_each_ray(const Params& p, F f, const auto&... results) {
  const bool is_ragged = p.segments.offsets;
  if (is_ragged) check_offsets(p.segments);
  (write_zeros(results, 0, p.bound(0)), ...);
  (write_zeros(results, p.bound(p.rays_per_row()), p.row_length()), ...);
  const int64_t workers =
      cpu::workers_for(1. * p.rows() * (p.row_length() + p.rays_per_row()) * (8 + p.channels()));
  dispatch(p.samples.alphas.dtype, [&]<class T>(T) {
    const cpu::Scratch<double> scratch(workers, Renderer<T>::scratch_size(p));
    cpu::run_workers(workers, [&](int64_t worker) {
      const DefaultEnvironment environment;
      Renderer<T> renderer(p, scratch[worker]);
      // A worker takes some rays of every row, or else some rows.
      const auto start = [&](int64_t k) {
        return is_ragged ? first_segment(p.segments, k, workers) : p.rows() * k / workers;
      };
      for (int64_t k = start(worker), end = start(worker + 1); k < end; ++k) {
        if (!is_ragged) f(renderer, Ray{k, 0, 0, p.row_length()});
        for (int64_t row = 0; is_ragged && row < p.rows(); ++row)
          f(renderer, Ray{row, k, p.bound(k), p.bound(k + 1) - p.bound(k)});
      }
    });
  });
}

}  // namespace

void forward(const Params& p, Stream) {
  for_each_ray(p, [](auto& renderer, Ray ray) { renderer.forward(ray); }, p.rays.weights);
}

void backward(const Params& p, Stream) {
  for_each_ray(
      p, [](auto& renderer, Ray ray) { renderer.backward(ray); }, p.grads.values, p.grads.alphas,
      p.grads.deltas);
}

}  // namespace gradops::prodgrad::render
