// Loads and stores in an operand's own dtype and layout. The branches on those are the same for
// every thread, and far cheaper to compile than a kernel for each combination.
#pragma once

#include <gradops/cuda/packed.cuh>

#include "recurrence_runs.cuh"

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

// What a kernel knows about its runs in memory: only that they accumulate in `Float`.
template <class Float>
struct Any {
  using F = Float;

  static __device__ __forceinline__ bool is_packed(const Strided& operand) {
    return operand.is_packed;
  }

  static __device__ __forceinline__ bool is_narrow(const Strided& operand) {
    return std::is_same_v<F, float> && operand.dtype != DType::kFloat32;
  }

  template <class Body>
  static __device__ __forceinline__ void with_type(const Strided& operand, Body&& f) {
    recurrence::with_type<F>(operand.dtype, f);
  }
};

// All have 16 bits, and all or none are packed. Such elements leave little time for branches.
template <bool kIsPacked>
struct Narrow {
  using F = float;

  static __device__ __forceinline__ bool is_packed(const Strided&) { return kIsPacked; }
  static __device__ __forceinline__ bool is_narrow(const Strided&) { return true; }

  template <class Body>
  static __device__ __forceinline__ void with_type(const Strided& operand, Body&& f) {
    operand.dtype == DType::kBFloat16 ? f(BFloat16{}) : f(Float16{});
  }
};

// A run's first step, and a bit for each of its steps that is in the line.
struct Window {
  static constexpr unsigned kWhole = (1 << kRun) - 1;

  int64_t first;
  unsigned mask = kWhole;
  bool is_readable = true;  // The whole run is in the tensor, even if it is not in the segment.

  __device__ __forceinline__ Window(const Plan& plan, const Line& line, int64_t step)
      : first(step) {
    if (line.begin <= step && step + kRun <= line.end) return;
    is_readable = plan.skew <= step && step + kRun <= plan.skew + plan.steps;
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

// Keeps the compiler from moving a word's zero-extension away from its load, which does it for
// free. Anywhere else it would wait for memory.
template <class Word>
__device__ __forceinline__ Word pinned(Word word) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Word) == 4) asm("" : "+r"(word));
#endif
  return word;
}

// A run of an operand, on its way from memory. Nothing waits for it until `get`, so that the loads
// of all operands are in flight together, and during the work on the tile before.
template <class Layout, Operand which>
class Load {
 public:
  using F = typename Layout::F;

  __device__ __forceinline__ explicit Load(const Plan& plan) : operand_(plan.operand[which]) {}

  __device__ __forceinline__ void start(const Line& line, Window window) {
    if (!operand_.data || !window.mask) return;
    const char* const from = line.data[which] + window.first * operand_.step;
    Layout::is_narrow(operand_) ? fetch<uint16_t>(from, window) : fetch<Word>(from, window);
  }

  // An absent operand is `absent` throughout. Steps outside the line are not defined.
  __device__ __forceinline__ Values<F> get(Window window, F absent = 0) const {
    Values<F> run;
    if (operand_.data) {
      Layout::with_type(operand_, [&]<class T>(T) { run = decoded<T>(window); });
    } else {
#pragma unroll
      for (int k = 0; k < kRun; ++k) run.values[k] = absent;
    }
    return run;
  }

 private:
  using Word = std::conditional_t<sizeof(F) == 4, uint32_t, uint64_t>;

  template <class Code>
  __device__ __forceinline__ void fetch(const char* from, Window window) {
    const int64_t step = operand_.step;
    if (!window.is_readable) {
#pragma unroll
      for (int k = 0; k < kRun; ++k, from += step) {
        if (window.has(k)) words_[k] = pinned<Word>(*reinterpret_cast<const Code*>(from));
      }
    } else if (Layout::is_packed(operand_)) {
      constexpr int kWords = kRun * sizeof(Code) / sizeof(Word);
      const auto packed = *reinterpret_cast<const cuda::Packed<Word, kWords>*>(
          step < 0 ? from - (kRun - 1) * sizeof(Code) : from);
#pragma unroll
      for (int k = 0; k < kWords; ++k) words_[k] = pinned(packed.values[k]);
    } else {
#pragma unroll
      for (int k = 0; k < kRun; ++k, from += step)
        words_[k] = pinned<Word>(*reinterpret_cast<const Code*>(from));
    }
  }

  template <class T>
  __device__ __forceinline__ Values<F> decoded(Window window) const {
    const auto element = [&](int k, bool is_paired) {
      if constexpr (sizeof(T) == 2) {
        return widen(T(is_paired ? words_[k / 2] >> k % 2 * 16 : words_[k]));
      } else {
        return bits::cast<F>(words_[k]);
      }
    };
    Values<F> run;
    if (!Layout::is_packed(operand_) || !window.is_readable) {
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

  Word words_[kRun] = {};
};

template <class F>
struct Steps {
  Window window;
  Values<F> gates, inputs, upstream;  // The last two have headroom.
};

// Reads a thread's runs, each while the one before is worked on. Steps outside the line pass a
// carry on unchanged.
template <class Layout, bool kHasUpstream>
class Reader {
 public:
  using F = typename Layout::F;

  __device__ __forceinline__ Reader(const Plan& plan, const Line& line, F gate, int64_t step)
      : plan_(plan),
        line_(line),
        gate_(gate),
        window_(plan, line, step),
        gates_(plan),
        inputs_(plan),
        upstream_(plan) {
    start();
  }

  // Where the run that comes next begins.
  __device__ __forceinline__ int64_t step() const { return window_.first; }

  template <Direction direction>
  __device__ __forceinline__ Steps<F> next(bool has_more) {
    Steps<F> run{window_, gates_.get(window_, gate_), inputs_.get(window_), {}};
    if (kHasUpstream) run.upstream = upstream_.get(window_);
    if (!window_.is_whole()) {
#pragma unroll
      for (int k = 0; k < kRun; ++k) {
        if (window_.has(k)) continue;
        run.gates.values[k] = 1;
        run.inputs.values[k] = run.upstream.values[k] = 0;
      }
    }
#pragma unroll
    for (int k = 0; k < kRun; ++k) {
      run.inputs.values[k] *= kHeadroom<F>;
      run.upstream.values[k] *= kHeadroom<F>;
    }
    if (has_more) {
      window_ = {plan_, line_, window_.first + direction * (1 << plan_.log_tile())};
      start();
    }
    return run;
  }

 private:
  __device__ __forceinline__ void start() {
    gates_.start(line_, window_);
    inputs_.start(line_, window_);
    if (kHasUpstream) upstream_.start(line_, window_);
  }

  const Plan& plan_;
  const Line& line_;
  F gate_;
  Window window_;
  Load<Layout, kGates> gates_;
  Load<Layout, kInputs> inputs_;
  Load<Layout, kOutput> upstream_;
};

template <class Layout, class F>
__device__ __forceinline__ void store(const Plan& plan, const Line& line, Operand which,
                                      Window window, const Values<F>& run) {
  const Strided& operand = plan.operand[which];
  char* to = line.data[which] + window.first * operand.step;
  Layout::with_type(operand, [&]<class T>(T) {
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
    } else if (!Layout::is_packed(operand)) {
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
