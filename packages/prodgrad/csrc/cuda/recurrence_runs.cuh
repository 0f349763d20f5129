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
    return (1 + state * kUnscale<F>) * (1 + adjoint * kUnscale<F>) <= kHeadroom<F> / kMostGrowth;
  }
};

// What enters a run. `growth` bounds the products of consecutive gates that end there.
template <class F>
struct Carry {
  F value, growth;
};

// Takes a carry's value x to scale * x + shift. `growth` is that of the carry that leaves it.
template <class F>
struct alignas(16) Run {
  F scale = kHeadroom<F>, shift = 0, growth = 1;
};

template <class F>
__device__ __forceinline__ Carry<F> then(Carry<F> carry, Run<F> run) {
  return {run.scale * carry.value * kUnscale<F> + run.shift,
          std::fmax(std::abs(run.scale) * kUnscale<F> * carry.growth, run.growth)};
}

template <class F>
__device__ __forceinline__ Run<F> then(Run<F> first, Run<F> second) {
  const Carry<F> carry = then(Carry<F>{first.shift, first.growth}, second);
  return {first.scale * second.scale * kUnscale<F>, carry.value, carry.growth};
}

template <class F>
__device__ __forceinline__ Carry<F> from_lane(Carry<F> x, int lane) {
  return {__shfl_sync(~0u, x.value, lane), __shfl_sync(~0u, x.growth, lane)};
}

template <class F>
__device__ __forceinline__ Run<F> from_lane(Run<F> x, int lane) {
  return {__shfl_sync(~0u, x.scale, lane), __shfl_sync(~0u, x.shift, lane),
          __shfl_sync(~0u, x.growth, lane)};
}

enum Direction { kForwards = 1, kBackwards = -1 };

// The threads that share an item. A group that spans warps spans its block, and the whole block must
// then make the same calls. Otherwise the whole warp must.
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
  template <Direction direction, class C>
  __device__ __forceinline__ C scan(Run<F> own, C& carry) {
    const int lane = threadIdx.x % kWarp, width = span_ < kWarp ? span_ : kWarp;
    const int place = (direction == kForwards ? lane : ~lane) & (width - 1);
#pragma unroll 1
    for (int distance = apart_; distance < width; distance *= 2) {
      const Run<F> earlier = from_lane(own, lane - direction * distance);
      if (place >= distance) own = then(earlier, own);
    }

    C before = carry;
    if (span_ > kWarp) {
      const Run<F>* const totals = publish(own, place >= kWarp - apart_, apart_);
      const int own_warp = threadIdx.x & -kWarp;
#pragma unroll 2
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
    if (is_writer) slots[threadIdx.x & -kWarp] = value;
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
