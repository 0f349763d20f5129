// A thread's items are a few steps, usually consecutive, of one line. This base class locates,
// loads and stores them. general_items.cuh and fast_items.cuh add the arithmetic, behind one
// interface: `prefix` and `suffix` reduce the items, and `write_output` and `write_gradient` scan
// them from a carry.
#pragma once

#include <bit>

#include "elements.cuh"
#include "group_scan.cuh"

namespace gradops::prodgrad {

enum class Pass { kForward, kTotalBackward, kScanBackward };

// A place in every operand at once, so that an index is split into coordinates only once.
struct Cursor {
  void* data[kOperands];
  int64_t offset[kOperands] = {};
  int width[kOperands];  // As in `Elements`, for any thread's items.
  // A thread's steps are 2^log2_spacing apart: that many threads take the factors in turn.
  int log2_spacing = 0;

  // The first step of the first line.
  explicit Cursor(const Params& p) {
    for (int operand = 0; operand < kOperands; ++operand) {
      data[operand] = p.data[operand];
      const int64_t stride = p.steps.dim[0].stride[operand], size = size_of(p.dtype[operand]);
      // The lowest bit that is set in the index of any run's start limits the width.
      uint64_t starts = reinterpret_cast<uintptr_t>(data[operand]) / size + (stride < 0);
      for (int d = 1; d < p.steps.rank; ++d) starts |= p.steps.dim[d].stride[operand];
      for (int d = 0; d < p.lines.rank && p.lines.size > 1; ++d) {
        starts |= p.lines.dim[d].stride[operand];
      }
      width[operand] = stride == 1 || stride == -1 ? stride << std::countr_zero(starts | 8) : 0;
    }
  }

  __device__ __forceinline__ void advance(const Dim& dim, int64_t count) {
    for (int operand = 0; operand < kOperands; ++operand) {
      offset[operand] += count * dim.stride[operand];
    }
  }

  // Advances by a flat index into the dimensions from `first` on.
  __device__ __forceinline__ void advance(const Axis& axis, int64_t index, int first = 0) {
    if (axis.rank == first + 1) return advance(axis.dim[first], index);
#pragma unroll 1
    for (int d = first; d < axis.rank; ++d) {
      advance(axis.dim[d], d + 1 < axis.rank ? cuda::peel(index, axis.dim[d].size) : index);
    }
  }
};

template <class A, Pass Kind, int Steps, bool Segmented>
class ThreadItems {
 public:
  using Algebra = A;
  using Float = typename A::Float;
  using Factor = typename A::Factor;
  // What the backward pass scans: the later steps' effect on the adjoint or, for a total, just
  // their product.
  using Suffix = std::conditional_t<Kind == Pass::kScanBackward, Affine<A>, Factor>;
  using PrefixPartial = Partial<Factor, Segmented>;
  using SuffixPartial = Partial<Suffix, Segmented>;

  static constexpr Pass kPass = Kind;
  static constexpr bool kSegmented = Segmented;
  // A total's gradient does not depend on the order of the factors.
  static constexpr bool kUnordered = Kind == Pass::kTotalBackward && !Segmented;
  static constexpr bool kBackward = Kind != Pass::kForward;
  static constexpr int kSteps = Steps;

  // A thread's items stay within one run of the fastest dimension, so that they have one stride.
  static GRADOPS_INLINE int64_t per_run(const Params& p) {
    return ceil_div(p.steps.dim[0].size, kSteps);
  }
  static int64_t per_line(const Params& p) {
    return p.steps.size / p.steps.dim[0].size * per_run(p);
  }

  static GRADOPS_INLINE PrefixPartial identity_prefix() { return {A::one()}; }
  static GRADOPS_INLINE SuffixPartial identity_suffix() {
    if constexpr (Kind == Pass::kScanBackward) {
      return {Suffix::identity()};
    } else {
      return identity_prefix();
    }
  }

  // Whether the result is just the reduction of each line, which `write_total` writes.
  static GRADOPS_INLINE bool is_reduction(const Params& p) {
    return !kBackward && p.readout == Readout::kTotal && !(Segmented && p.is_segmented());
  }

  static __device__ __forceinline__ void write_total(const Params& p, Cursor line, Factor total) {
    at_element<Float>(line.data[kOutput], p.dtype[kOutput], line.offset[kOutput],
                      [&]<class T>(T* output) { *output = narrow<T>(A::to_float(total)); });
  }

 protected:
  // The items are the line's `index`th. A line that does not exist has no steps.
  __device__ __forceinline__ ThreadItems(const Params& p, Cursor line, bool exists, int64_t index)
      : p_(p), first_(line) {
    const int64_t run = p.steps.dim[0].size;
    const int spacing = 1 << log2_spacing(), turn = index & (spacing - 1);
    int64_t within = (index - turn) * kSteps + turn;
    step_ = within;
    if (p.steps.rank > 1) {
      within = cuda::peel(index, per_run(p)) * kSteps;
      step_ = index * run + within;
      first_.advance(p.steps, index, 1);
    }
    first_.advance(p.steps.dim[0], within);
    const int64_t left = (run - within + spacing - 1) >> log2_spacing();
    count_ = exists && step_ < p.steps.size ? lesser(left, kSteps) : 0;
  }

  // The items are a whole line of `count` steps.
  __device__ __forceinline__ ThreadItems(const Params& p, Cursor line, int count)
      : p_(p), first_(line), step_(0), count_(count) {}

  __device__ __forceinline__ int log2_spacing() const {
    return Segmented || Kind == Pass::kScanBackward ? 0 : first_.log2_spacing;
  }

  template <class F>
  static __device__ __forceinline__ void for_each_step(F&& f) {
#pragma unroll
    for (int k = 0; k < kSteps; ++k) f(k);
  }

  // Extends `suffix` back over one step. Returns the value that, times the step's prefix, is its
  // gradient (for a total, before the upstream gradient).
  __device__ __forceinline__ auto step_back(Suffix& suffix, Factor factor,
                                            typename A::Adjoint upstream) const {
    if constexpr (Kind == Pass::kScanBackward) {
      const bool is_inclusive = p_.readout == Readout::kInclusive;
      const auto rest = is_inclusive ? suffix.shift + upstream : suffix.shift;
      suffix = {factor * suffix.scale, factor * rest};
      if (!is_inclusive) suffix.shift = suffix.shift + upstream;
      return rest;
    } else {
      const Factor rest = suffix;
      suffix = factor * suffix;
      return rest;
    }
  }

  // Calls f(Elements) for the operand's elements at these steps.
  template <class F>
  __device__ __forceinline__ void at_items(Operand operand, F&& f) const {
    const auto visit = [&]<class T>(T* first) {
      const int64_t stride = p_.steps.dim[0].stride[operand] << log2_spacing();
      f(Elements<T>{first, stride, first_.width[operand], count_});
    };
    at_element<Float>(first_.data[operand], p_.dtype[operand], first_.offset[operand], visit);
  }

  // Steps that do not exist read as factors of one, with no tangent or gradient.
  __device__ __forceinline__ void read(Operand operand, Float (&values)[kSteps]) const {
    at_items(operand, [&](auto elements) { load(elements, values, operand == kInput); });
  }

  __device__ __forceinline__ void write(Operand operand, const Float (&values)[kSteps]) const {
    if (count_) at_items(operand, [&](auto elements) { store(elements, values); });
  }

  const Params& p_;
  Cursor first_;
  int64_t step_;
  int count_;
};

}  // namespace gradops::prodgrad
