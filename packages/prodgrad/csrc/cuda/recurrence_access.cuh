// Loads and stores in an operand's own dtype and layout. The branches on those are the same for
// every thread, and far cheaper to compile than a kernel for each combination.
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
  with_type<F>(plan.operand[k].dtype,
               [&]<class T>(T) { *reinterpret_cast<T*>(to) = narrow<T>(value); });
}

// A kernel is compiled for the type that its runs have in memory. Narrow ones leave little time for
// each element. For the others, and for mixtures, this stands for any type that accumulates in F.
template <class F>
struct Any {};

template <class Stored>
struct Storage {
  using F = float;

  template <class Body>
  static __device__ __forceinline__ void with_type(DType, Body&& f) {
    f(Stored{});
  }
};

template <class Float>
struct Storage<Any<Float>> {
  using F = Float;

  template <class Body>
  static __device__ __forceinline__ void with_type(DType dtype, Body&& f) {
    recurrence::with_type<F>(dtype, f);
  }
};

// A run's first step, and a bit for each of its steps that is in the line.
struct Window {
  static constexpr unsigned kWhole = (1 << kRun) - 1;

  int64_t first;
  unsigned mask = kWhole;

  __device__ __forceinline__ Window(const Line& line, int64_t step) : first(step) {
    if (line.begin <= step && step + kRun <= line.end) return;
    mask &= kWhole << clamped(line.begin - step, kRun);
    mask &= kWhole >> clamped(step + kRun - line.end, kRun);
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
// of all operands are in flight together. Steps outside the line are `neutral`.
template <class Stored>
class Load {
 public:
  using F = typename Storage<Stored>::F;

  __device__ __forceinline__ Load(const Plan& plan, const Line& line, Operand which, Window window,
                                  F neutral)
      : operand_(plan.operand[which]), window_(window), neutral_(neutral) {
    if (!operand_.data) return;
    const int64_t step = operand_.step;
    const char* from = line.data[which] + window.first * step;
    Storage<Stored>::with_type(operand_.dtype, [&]<class T>(T) {
      using Code = std::conditional_t<sizeof(T) == 2, uint16_t, Word>;
      if (!window.is_whole()) {
#pragma unroll
        for (int k = 0; k < kRun; ++k, from += step) {
          words_[k] = bits::cast<Code>(narrow<T>(neutral));
          if (window.has(k)) words_[k] = *reinterpret_cast<const Code*>(from);
        }
      } else if (operand_.is_packed) {
        constexpr int kWords = kRun * sizeof(T) / sizeof(Word);
        const auto packed = *reinterpret_cast<const cuda::Packed<Word, kWords>*>(
            step < 0 ? from - (kRun - 1) * sizeof(T) : from);
#pragma unroll
        for (int k = 0; k < kWords; ++k) words_[k] = packed.values[k];
      } else {
#pragma unroll
        for (int k = 0; k < kRun; ++k, from += step)
          words_[k] = *reinterpret_cast<const Code*>(from);
      }
    });
  }

  // An absent operand is `absent` throughout the line.
  __device__ __forceinline__ Values<F> get(F absent) const {
    Values<F> run;
    if (operand_.data) {
      Storage<Stored>::with_type(operand_.dtype, [&]<class T>(T) { run = decoded<T>(); });
    } else {
#pragma unroll
      for (int k = 0; k < kRun; ++k) run.values[k] = window_.has(k) ? absent : neutral_;
    }
    return run;
  }

 private:
  using Word = std::conditional_t<sizeof(F) == 4, uint32_t, uint64_t>;

  template <class T>
  __device__ __forceinline__ Values<F> decoded() const {
    const auto element = [&](int k, bool is_paired) {
      if constexpr (sizeof(T) == 2) {
        return widen(T(is_paired ? words_[k / 2] >> k % 2 * 16 : words_[k]));
      } else {
        return bits::cast<F>(words_[k]);
      }
    };
    Values<F> run;
    if (!operand_.is_packed || !window_.is_whole()) {
#pragma unroll
      for (int k = 0; k < kRun; ++k) run.values[k] = element(k, false);
    } else if (operand_.step > 0) {
#pragma unroll
      for (int k = 0; k < kRun; ++k) run.values[k] = element(k, true);
    } else {
#pragma unroll
      for (int k = 0; k < kRun; ++k) run.values[k] = element(kRun - 1 - k, true);
    }
    return run;
  }

  const Strided& operand_;
  Window window_;
  F neutral_;
  Word words_[kRun] = {};
};

template <class Stored, class F>
__device__ __forceinline__ void store(const Plan& plan, const Line& line, Operand which,
                                      Window window, const Values<F>& run) {
  const Strided& operand = plan.operand[which];
  char* to = line.data[which] + window.first * operand.step;
  Storage<Stored>::with_type(operand.dtype, [&]<class T>(T) {
    const auto narrowed = [](const Values<F>& wide) {
      Values<T> elements;
#pragma unroll
      for (int k = 0; k < kRun; ++k) elements.values[k] = narrow<T>(wide.values[k]);
      return elements;
    };
    if (!window.is_whole()) {
#pragma unroll
      for (int k = 0; k < kRun; ++k, to += operand.step) {
        if (window.has(k)) *reinterpret_cast<T*>(to) = narrow<T>(run.values[k]);
      }
    } else if (!operand.is_packed) {
#pragma unroll
      for (int k = 0; k < kRun; ++k, to += operand.step)
        *reinterpret_cast<T*>(to) = narrow<T>(run.values[k]);
    } else if (operand.step > 0) {
      *reinterpret_cast<Values<T>*>(to) = narrowed(run);
    } else {
      *reinterpret_cast<Values<T>*>(to - (kRun - 1) * sizeof(T)) = narrowed(reversed(run));
    }
  });
}

}  // namespace gradops::prodgrad::recurrence
