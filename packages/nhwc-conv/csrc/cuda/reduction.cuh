// Many float64 sums of equally many terms, in a fixed order. Each is made by `ways` adjacent
// threads, a power of two up to a block.
#pragma once

#include <gradops/cuda/launch.cuh>

namespace gradops::nhwc_conv {

// Two sums that are made together.
template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T first, second;
};

class Reduction {
 public:
  Reduction(int64_t results, int64_t terms) : results_(results), terms_(terms) {
    while (ways_ < cuda::kThreads && kInFlight * ways_ < terms) ways_ *= 2;
  }

  // Blocks are small, to spread the work over the few float64 units of a consumer card.
  cuda::Launch launch(Stream stream) const {
    const int threads = greater(ways_, 2 * cuda::kWarpSize);
    return {ceil_div(results_ * ways_, threads), threads, threads * int{sizeof(Pair<double>)},
            stream};
  }

  // Calls f(result, is_writer) in all of a result's threads, of which one is the writer. Spare
  // threads repeat the last result, so that all reach the barriers.
  template <class F>
  __device__ __forceinline__ void for_each_result(F&& f) const {
    const int in_block = blockDim.x / ways_;
    for (int64_t first = int64_t{blockIdx.x} * in_block; first < results_;
         first += int64_t{gridDim.x} * in_block) {
      const int64_t result = first + threadIdx.x / ways_;
      f(lesser(result, results_ - 1), result < results_ && way() == 0);
    }
  }

  // Returns the sums of the pairs term(index), to each thread. The whole block must call this.
  template <class F>
  __device__ __forceinline__ Pair<double> sum(F&& term) const {
    Pair<double> total{};
#pragma unroll 1
    for (int64_t first = way(); first < terms_; first += kInFlight * ways_) {
      decltype(term(0)) terms[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) terms[j] = term(lesser(first + j * ways_, terms_ - 1));
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        add(total, first + j * ways_ < terms_ ? terms[j] : decltype(term(0)){});
      }
    }
    Pair<double>* const totals = cuda::shared_memory<Pair<double>>();
    for (int apart = ways_ / 2; apart > 0; apart /= 2) {
      totals[threadIdx.x] = total;
      __syncthreads();
      if (way() < apart) add(total, totals[threadIdx.x + apart]);
      __syncthreads();
    }
    totals[threadIdx.x] = total;
    __syncthreads();
    total = totals[threadIdx.x - way()];
    __syncthreads();
    return total;
  }

 private:
  static constexpr int kInFlight = 4;

  __device__ __forceinline__ int way() const { return threadIdx.x & (ways_ - 1); }

  template <class T>
  __device__ __forceinline__ static void add(Pair<double>& total, Pair<T> term) {
    total.first += term.first;
    total.second += term.second;
  }

  int64_t results_, terms_;
  int ways_ = 1;
};

}  // namespace gradops::nhwc_conv
