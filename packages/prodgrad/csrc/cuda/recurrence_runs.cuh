// Runs of steps in the hardware's numbers, and their composition by a group of threads.
//
// States, adjoints and products of gates are held kHeadroom times too large. An underflow then errs
// by so little that it cannot show in a result, provided that gates do not grow and that the line's
// peaks are low. So a state may decay to nothing, and only those two need checking.
#pragma once

#include "recurrence_plan.cuh"

namespace gradops::prodgrad::recurrence {

template <class F>
inline constexpr F kHeadroom = F(std::is_same_v<F, float> ? 0x1p44 : 0x1p340);
template <class F>
inline constexpr F kUnscale = 1 / kHeadroom<F>;

// The largest magnitudes in a line, with headroom. NaN and growth count as infinite.
template <class F>
struct alignas(2 * sizeof(F)) Peaks {
  F state, adjoint;

  __device__ __forceinline__ bool are_low() const {
    return (1 + state * kUnscale<F>)*(1 + adjoint * kUnscale<F>) <= kHeadroom<F> / kMostGrowth;
  }
};

// Takes x to scale * x + shift.
template <class F>
struct alignas(2 * sizeof(F)) Affine {
  F scale = kHeadroom<F>, shift = 0;
};

// What enters a run. `growth` bounds the products of consecutive gates that end there.
template <class F>
struct Carry {
  F value, growth;
};

// What a run does to a carry. `growth` is the least that the carry leaves with.
template <class F>
struct alignas(16) Run {
  Affine<F> map;
  F growth = 1;
};

template <class F>
__device__ __forceinline__ F then(F value, Affine<F> map) {
  return map.scale * value * kUnscale<F> + map.shift;
}

template <class F>
__device__ __forceinline__ Affine<F> then(Affine<F> first, Affine<F> second) {
  return {first.scale * second.scale * kUnscale<F>, then(first.shift, second)};
}

template <class F>
__device__ __forceinline__ Carry<F> then(Carry<F> carry, Run<F> run) {
  return {then(carry.value, run.map),
          std::fmax(std::abs(run.map.scale) * kUnscale<F> * carry.growth, run.growth)};
}

template <class F>
__device__ __forceinline__ Run<F> then(Run<F> first, Run<F> second) {
  return {then(first.map, second.map), then(Carry<F>{0, first.growth}, second).growth};
}

template <class F>
__device__ __forceinline__ F from_lane(F x, int lane) {
  return __shfl_sync(~0u, x, lane);
}

template <class F>
__device__ __forceinline__ Affine<F> from_lane(Affine<F> x, int lane) {
  return {from_lane(x.scale, lane), from_lane(x.shift, lane)};
}

template <class F>
__device__ __forceinline__ Carry<F> from_lane(Carry<F> x, int lane) {
  return {from_lane(x.value, lane), from_lane(x.growth, lane)};
}

template <class F>
__device__ __forceinline__ Run<F> from_lane(Run<F> x, int lane) {
  return {from_lane(x.map, lane), from_lane(x.growth, lane)};
}

enum Direction { kForwards = 1, kBackwards = -1 };

// The threads that share an item. A group that spans warps spans its block, and the whole block
// must then make the same calls. Otherwise the whole warp must.
template <class F>
class Group {
 public:
  // There are two sets of slots, which are used in turn, so that an exchange takes one barrier.
  static int64_t shared_bytes(const Plan& plan) {
    return 1 << (plan.log_ways + plan.log_apart) > kWarp ? 2 * plan.threads * sizeof(Run<F>) : 0;
  }

  __device__ __forceinline__ explicit Group(const Plan& plan)
      : apart_(1 << plan.log_apart), span_(apart_ << plan.log_ways) {}

  // Returns `carry` after the runs before this thread's, and takes `carry` itself past them all.
  template <Direction direction, class R, class C>
  __device__ __forceinline__ C scan(R own, C& carry) {
    if (span_ == apart_) {
      const C before = carry;
      carry = then(carry, own);
      return before;
    }
    const int lane = threadIdx.x % kWarp, width = span_ < kWarp ? span_ : kWarp;
    const int place = (direction == kForwards ? lane : ~lane) & (width - 1);
#pragma unroll 1
    for (int distance = apart_; distance < width; distance *= 2) {
      const R earlier = from_lane(own, lane - direction * distance);
      if (place >= distance) own = then(earlier, own);
    }

    C before = carry;
    if (span_ > kWarp) {
      const R* const totals = publish(own, place >= kWarp - apart_, apart_);
      const int own_warp = threadIdx.x / kWarp * kWarp;
#pragma unroll 4
      for (int k = 0; k < span_; k += kWarp) {
        const int warp = direction == kForwards ? k : span_ - kWarp - k;
        if (warp == own_warp) before = carry;
        carry = then(carry, totals[warp]);
      }
      if (apart_ == kWarp) return before;
    }
    const C after = then(before, own);
    if (span_ <= kWarp) {
      const int last = direction == kForwards ? lane | (width - apart_) : lane & ~(width - apart_);
      carry = from_lane(after, last);
    }
    const C neighbour = from_lane(after, lane - direction * apart_);
    return place >= apart_ ? neighbour : before;
  }

  // Combines the group's values, and gives every thread the result.
  template <class T, class Op>
  __device__ __forceinline__ T reduce(T value, Op op) {
    return reduce(value, op, apart_, span_);
  }

  // The greatest count among the threads that must make the same calls.
  __device__ __forceinline__ int64_t longest(int64_t count) {
    const auto op = [](int64_t a, int64_t b) { return greater(a, b); };
    return reduce(count, op, 1, span_ > kWarp ? span_ : kWarp);
  }

  __device__ __forceinline__ void sync() const { span_ > kWarp ? __syncthreads() : __syncwarp(); }

 private:
  static constexpr int kWarp = cuda::kWarpSize;

  // Returns this line's value from the first warp. The others follow, kWarp apart.
  template <class T>
  __device__ __forceinline__ const T* publish(T value, bool is_writer, int apart) {
    turn_ ^= blockDim.x;
    T* const slots =
        reinterpret_cast<T*>(cuda::shared_memory<Run<F>>() + turn_) + (threadIdx.x & (apart - 1));
    if (is_writer) slots[threadIdx.x / kWarp * kWarp] = value;
    __syncthreads();
    return slots;
  }

  template <class T, class Op>
  __device__ __forceinline__ T reduce(T value, Op op, int apart, int span) {
#pragma unroll 1
    for (int distance = apart; distance < span && distance < kWarp; distance *= 2)
      value = op(value, __shfl_xor_sync(~0u, value, distance));
    if (span <= kWarp) return value;
    const T* const parts = publish(value, int(threadIdx.x % kWarp) < apart, apart);
    value = parts[0];
#pragma unroll 1
    for (int warp = kWarp; warp < span; warp += kWarp) value = op(value, parts[warp]);
    return value;
  }

  int apart_, span_, turn_ = 0;
};

}  // namespace gradops::prodgrad::recurrence
