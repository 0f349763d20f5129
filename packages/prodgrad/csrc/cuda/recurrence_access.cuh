// Loads and stores in an operand's own dtype. The branch on it is the same for every thread, and
// far cheaper to compile than a kernel for each combination.
#pragma once

#include <gradops/cuda/packed.cuh>

#include "recurrence_plan.cuh"

namespace gradops::prodgrad::recurrence {

// Calls f(T{}) for the element type of a dtype that accumulates in F.
template <class F, class Body>
__device__ __forceinline__ void with_type(DType dtype, Body&& f) {
  if constexpr (std::is_same_v<F, float>) {
    if (dtype == DType::kBFloat16) return f(BFloat16{});
    if (dtype == DType::kFloat16) return f(Float16{});
  }
  f(F{});
}

template <class F>
__device__ __forceinline__ F read(const Plan& plan, const Line& line, Operand k, int64_t step) {
  const char* const from = line.data[k] + step * plan.operand[k].step;
  F value;
  with_type<F>(plan.operand[k].dtype,
               [&]<class T>(T) { value = widen(*reinterpret_cast<const T*>(from)); });
  return value;
}

template <class F>
__device__ __forceinline__ void write(const Plan& plan, const Line& line, Operand k, int64_t step,
                                      F value) {
  char* const to = line.data[k] + step * plan.operand[k].step;
  with_type<F>(plan.operand[k].dtype, [&]<class T>(T) { *reinterpret_cast<T*>(to) = narrow<T>(value); });
}

// A run's first step, and a bit for each of its steps that is in the line.
struct Window {
  static constexpr unsigned kWhole = (1 << kRun) - 1;

  int64_t first;
  unsigned mask = kWhole;

  __device__ __forceinline__ Window(const Line& line, int64_t step) : first(step) {
    if (step < line.begin) mask &= kWhole << lesser(line.begin - step, kRun);
    if (step + kRun > line.end) mask &= kWhole >> lesser(step + kRun - line.end, kRun);
  }

  __device__ __forceinline__ bool has(int k) const { return mask >> k & 1; }
  __device__ __forceinline__ bool is_whole() const { return mask == kWhole; }
};

template <class F>
using Values = cuda::Packed<F, kRun>;

template <class T>
__device__ __forceinline__ Values<T> reversed(const Values<T>& run) {
  Values<T> result;
#pragma unroll
  for (int k = 0; k < kRun; ++k) result.values[k] = run.values[kRun - 1 - k];
  return result;
}

// A run of an operand, on its way from memory. Nothing waits for it until `get`, so that the loads
// of all operands are in flight together.
template <class F>
class Load {
 public:
  __device__ __forceinline__ Load(const Plan& plan, const Line& line, Operand k, Window window)
      : operand_(plan.operand[k]), window_(window) {
    if (!operand_.data) return;
    const int64_t step = operand_.step;
    const char* from = line.data[k] + window.first * step;
    if (is_packed()) {
      from += step < 0 ? (kRun - 1) * step : 0;
      if (is_narrow()) {
        const auto pairs = *reinterpret_cast<const cuda::Packed<Word, kRun / 2>*>(from);
#pragma unroll
        for (int j = 0; j < kRun / 2; ++j) words_.values[j] = pairs.values[j];
      } else {
        words_ = *reinterpret_cast<const Values<Word>*>(from);
      }
    } else if (is_narrow()) {
      gather<uint16_t>(from);
    } else {
      gather<Word>(from);
    }
  }

  // An absent operand is `absent` throughout. Steps outside the line are `neutral`.
  __device__ __forceinline__ Values<F> get(F absent, F neutral) const {
    Values<F> run;
    if (operand_.data) {
      with_type<F>(operand_.dtype, [&]<class T>(T) { run = decoded<T>(); });
    } else {
#pragma unroll
      for (int k = 0; k < kRun; ++k) run.values[k] = absent;
    }
    if (window_.is_whole()) return run;
#pragma unroll
    for (int k = 0; k < kRun; ++k) run.values[k] = window_.has(k) ? run.values[k] : neutral;
    return run;
  }

 private:
  using Word = std::conditional_t<sizeof(F) == 4, uint32_t, uint64_t>;

  __device__ __forceinline__ bool is_packed() const {
    return operand_.is_packed && window_.is_whole();
  }

  __device__ __forceinline__ bool is_narrow() const {
    return sizeof(F) == 4 && operand_.dtype != DType::kFloat32;
  }

  template <class T>
  __device__ __forceinline__ void gather(const char* from) {
#pragma unroll
    for (int k = 0; k < kRun; ++k, from += operand_.step) {
      if (window_.has(k)) words_.values[k] = *reinterpret_cast<const T*>(from);
    }
  }

  template <class T>
  __device__ __forceinline__ Values<F> decoded() const {
    const auto element = [&](int k, bool is_paired) {
      if constexpr (sizeof(T) == 2) {
        return widen(T(is_paired ? words_.values[k / 2] >> k % 2 * 16 : words_.values[k]));
      } else {
        return bits::cast<F>(words_.values[k]);
      }
    };
    Values<F> run;
    if (!is_packed()) {
#pragma unroll
      for (int k = 0; k < kRun; ++k) run.values[k] = element(k, false);
      return run;
    }
#pragma unroll
    for (int k = 0; k < kRun; ++k) run.values[k] = element(k, true);
    return operand_.step < 0 ? reversed(run) : run;
  }

  const Strided& operand_;
  Window window_;
  Values<Word> words_{};
};

template <class F>
__device__ __forceinline__ void store(const Plan& plan, const Line& line, Operand which,
                                      Window window, const Values<F>& run) {
  const Strided& operand = plan.operand[which];
  char* to = line.data[which] + window.first * operand.step;
  with_type<F>(operand.dtype, [&]<class T>(T) {
    Values<T> elements;
#pragma unroll
    for (int k = 0; k < kRun; ++k) elements.values[k] = narrow<T>(run.values[k]);
    if (!operand.is_packed || !window.is_whole()) {
#pragma unroll
      for (int k = 0; k < kRun; ++k, to += operand.step) {
        if (window.has(k)) *reinterpret_cast<T*>(to) = elements.values[k];
      }
    } else if (operand.step > 0) {
      *reinterpret_cast<Values<T>*>(to) = elements;
    } else {
      *reinterpret_cast<Values<T>*>(to - (kRun - 1) * sizeof(T)) = reversed(elements);
    }
  });
}

}  // namespace gradops::prodgrad::recurrence
