// A thread's items for any call: with segments, tangents or float64. All the arithmetic is in
// extended range.
//
// Steps are divided among threads without regard to segments, so the work is even however long
// those are. The offsets only ever choose among valid indices, so bad ones cannot lead out of
// bounds.
#pragma once

#include "thread_items.cuh"

namespace gradops::prodgrad {

// The larger the numbers, the fewer steps fit a thread's registers.
template <class A, Pass Kind>
constexpr int general_steps() {
  if (sizeof(typename A::Float) == 4) return A::kDirected ? 4 : 8;
  return A::kDirected && Kind == Pass::kScanBackward ? 2 : 4;
}

template <class A, Pass Kind>
class GeneralItems : public ThreadItems<A, Kind, general_steps<A, Kind>(), true> {
  using Base = typename GeneralItems::ThreadItems;
  using Base::at_items, Base::for_each_step, Base::read, Base::step_back, Base::write;
  using Base::count_, Base::p_, Base::step_;

 public:
  using Base::kSteps, Base::identity_suffix;
  using typename Base::Factor, typename Base::Float, typename Base::Suffix;

  static constexpr int kMinBlocksPerSm = 1;

  // Steps that do not exist, or are in no segment, act as factors of one with no gradient.
  __device__ __forceinline__ GeneralItems(const Params& p, Cursor line, bool exists, int64_t index)
      : Base(p, line, exists, index) {
    for_each_step([&](int k) {
      x_[k] = 1;
      v_[k] = 0;
      g_[k] = 0;
      g_tangent_[k] = 0;
      segment_[k] = -1;
    });
    if (count_ == 0) return;
    read(kInput, x_);
    if (A::kDirected) read(kDirection, v_);
    if (Kind == Pass::kScanBackward) read(kOutput, g_);
    if (Kind == Pass::kScanBackward && has_grad_direction()) read(kGradDirection, g_tangent_);
    find_segments();
    if (Kind == Pass::kTotalBackward) read_totals(kOutput, g_);
    if (Kind == Pass::kTotalBackward && has_grad_direction()) {
      read_totals(kGradDirection, g_tangent_);
    }
  }

  __device__ __forceinline__ Partial<Factor> prefix() const {
    return {scan_forward(A::one(), [](int, Factor, Factor) {}), ends_ != 0};
  }

  __device__ __forceinline__ Partial<Suffix> suffix() const {
    return {scan_backward(identity_suffix().value, [](int, auto) {}), ends_ != 0};
  }

  __device__ __forceinline__ void write_output(Factor carry_in) const {
    Float y[kSteps];
    scan_forward(carry_in, [&](int k, Factor before, Factor after) {
      y[k] = A::to_float(p_.readout == Readout::kExclusive ? before : after);
    });
    if (p_.readout != Readout::kTotal) return write(kOutput, y);
    for_each_total(kOutput, [&]<class T>(int k, T* total) {
      if (is_end(k)) *total = narrow<T>(y[k]);
    });
  }

  __device__ __forceinline__ void write_gradient(Factor carry_in, Suffix suffix_in) const {
    Factor prefixes[kSteps];
    Float dx[kSteps];
    scan_forward(carry_in, [&](int k, Factor before, Factor) { prefixes[k] = before; });
    scan_backward(suffix_in, [&](int k, auto rest) {
      if constexpr (Kind == Pass::kScanBackward) {
        dx[k] = A::to_float(prefixes[k] * rest);
      } else {
        dx[k] = A::to_float(prefixes[k] * rest * upstream(k));
      }
    });
    write(kGradInput, dx);
  }

 private:
  __device__ __forceinline__ bool is_end(int k) const { return ends_ >> k & 1; }

  __device__ __forceinline__ auto upstream(int k) const {
    return A::upstream(g_[k], g_tangent_[k]);
  }
  __device__ __forceinline__ bool has_grad_direction() const {
    return A::kDirected && p_.data[kGradDirection];
  }

  // Calls visit(k, prefix before, prefix after) for each step, and returns the prefix after the
  // last.
  template <class F>
  __device__ __forceinline__ Factor scan_forward(Factor prefix, F&& visit) const {
    for_each_step([&](int k) {
      const Factor next = prefix * A::factor(x_[k], v_[k]);
      visit(k, prefix, next);
      prefix = is_end(k) ? A::one() : next;
    });
    return prefix;
  }

  // Calls visit(k, what `step_back` returns), last to first, and returns the suffix before the
  // first step.
  template <class F>
  __device__ __forceinline__ Suffix scan_backward(Suffix suffix, F&& visit) const {
    for_each_step([&](int back) {
      const int k = kSteps - 1 - back;
      if (is_end(k)) suffix = identity_suffix().value;
      visit(k, step_back(suffix, A::factor(x_[k], v_[k]), upstream(k)));
    });
    return suffix;
  }

  __device__ __forceinline__ void find_segments() {
    const Segments& segments = p_.segments;
    int64_t segment = p_.is_segmented() ? segments.find(step_) : 0;
    for_each_step([&](int k) {
      if (k >= count_) return;
      const int64_t step = step_ + k;
      if (p_.is_segmented() && k && is_end(k - 1)) segment = segments.find(step, segment);
      if (p_.is_segmented() && (segment < 0 || segment == segments.count)) {
        x_[k] = 1;
        v_[k] = 0;
        g_[k] = 0;
        g_tangent_[k] = 0;
        ends_ |= 1 << k;
        return;
      }
      ends_ |= (p_.is_segmented() && step + 1 >= segments.bound(segment + 1)) << k;
      segment_[k] = segment;
    });
  }

  // Calls f(k, address) for the total of each step that has one.
  template <class F>
  __device__ __forceinline__ void for_each_total(Operand operand, F&& f) const {
    if (count_ == 0) return;
    at_items(operand, [&](auto totals) {
      for_each_step([&](int k) {
        if (segment_[k] >= 0) f(k, totals.first + segment_[k] * p_.segments.totals.stride[operand]);
      });
    });
  }

  __device__ __forceinline__ void read_totals(Operand operand, Float (&values)[kSteps]) const {
    if (!p_.data[operand]) return for_each_step([&](int k) { values[k] = segment_[k] >= 0; });
    for_each_total(operand, [&](int k, auto* total) { values[k] = widen(*total); });
  }

  unsigned ends_ = 0;  // Bit k says that step k is the last of its segment.
  Float x_[kSteps], v_[kSteps], g_[kSteps], g_tangent_[kSteps];
  int64_t segment_[kSteps];  // -1 for a step that is in no segment.
};

}  // namespace gradops::prodgrad
