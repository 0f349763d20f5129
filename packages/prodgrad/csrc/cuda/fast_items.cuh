// A thread's items for the usual call: float32 factors or narrower, with no segments or tangents.
//
// Extended-range arithmetic costs several times a step's memory traffic, so it is used only between
// threads. A thread multiplies its factors onto the carry's mantissa in plain float32, and applies
// the carry's exponent last. Items whose products could leave float32's range, or are not finite,
// fall back on extended range, one step at a time.
#pragma once

#include "thread_items.cuh"

namespace gradops::prodgrad {

template <Pass Kind, int Steps = 16>
class FastItems : public ThreadItems<Algebra<ExtendedRange<float>, false>, Kind, Steps, false> {
  using Base = typename FastItems::ThreadItems;
  using A = typename Base::Algebra;
  using Base::at_items, Base::for_each_step, Base::read, Base::step_back, Base::write;
  using Base::count_, Base::p_, Base::step_;

 public:
  using Base::kSteps, Base::identity_suffix;
  using typename Base::Factor, typename Base::Suffix;
  using typename Base::PrefixPartial, typename Base::SuffixPartial;

  // As many as the registers allow without spilling.
  static constexpr int kMinBlocksPerSm = Kind == Pass::kForward ? 3 : 2;

  // `place` is as for a constructor of ThreadItems.
  __device__ __forceinline__ FastItems(const Params& p, Cursor line, auto... place)
      : Base(p, line, place...) {
    read(kInput, x_);
    if (Kind == Pass::kScanBackward) read(kOutput, g_);
    if (Kind == Pass::kTotalBackward) g_[0] = count_ && p.data[kOutput] ? element(kOutput, 0) : 1;

    // Whichever factors are picked, their product is at most that of all the 1 + |x|, and unless it
    // is zero, at least that of all the nonzero |x| / (1 + |x|).
    for_each_step([&](int k) {
      product_ *= x_[k];
      growth_ = fmaf(growth_, fabsf(x_[k]), growth_);
    });
    nonzero_product_ = product_;
    if (product_ == 0) {
      nonzero_product_ = 1;
      for_each_step([&](int k) {
        if (x_[k] != 0) nonzero_product_ *= x_[k];
      });
    }

    if (Kind != Pass::kScanBackward) return;
    for_each_step([&](int k) {
      g_sum_ += fabsf(g_[k]);
      if (g_[k] != 0) g_least_ = fminf(g_least_, fabsf(g_[k]));
    });
    // An exclusive output is the inclusive one of the step before.
    if (is_inclusive()) return;
    g_before_ = g_[0];
    for_each_step([&](int k) { g_[k] = k + 1 < kSteps ? g_[(k + 1) % kSteps] : 0; });
  }

  __device__ __forceinline__ PrefixPartial prefix() const {
    return {fits(1, 1) ? A::factor(product_, 0) : extended_prefix(A::one(), count_)};
  }

  __device__ __forceinline__ SuffixPartial suffix() const {
    if constexpr (Kind == Pass::kScanBackward) {
      if (!fits(g_least_, g_sum_ + 1)) {
        return {extended_scan_backward(identity_suffix().value, [](int, auto) {})};
      }
      float sum = 0, times_infinity = 0;
      const auto step = [&](float g, float x) {
        if (g != 0) times_infinity = fmaf(g, INFINITY, times_infinity);
        times_infinity *= x;
        sum = (sum + g) * x;
      };
      for_each_step([&](int back) { step(g_[kSteps - 1 - back], x_[kSteps - 1 - back]); });
      step(g_before_, 1);
      return {{A::factor(product_, 0), {extended::normalised(sum), times_infinity}}};
    } else {
      return prefix();
    }
  }

  __device__ __forceinline__ void write_output(Factor carry_in) const {
    if (!fits(1, 1)) {
#pragma unroll 1
      for (int k = 0; k < count_; ++k) {
        const Factor next = carry_in * A::factor(element(kInput, k), 0);
        set_element(kOutput, k, A::to_float(is_inclusive() ? next : carry_in));
        carry_in = next;
      }
      return;
    }
    const Scale scaled(carry_in.exponent);
    float y[kSteps], product = carry_in.mantissa;
    for_each_step([&](int k) {
      const float next = product * x_[k];
      y[k] = scaled(is_inclusive() ? next : product);
      product = next;
    });
    write(kOutput, y);
  }

  __device__ __forceinline__ void write_gradient(Factor carry_in, Suffix suffix_in) const {
    // Each gradient is `outside` times a float32 product or sum, which starts from `rest`.
    Factor outside = carry_in;
    float rest = 1;
    bool is_in_range;
    if constexpr (Kind == Pass::kScanBackward) {
      // The adjoint that enters is one more upstream gradient. If it is the only one, it may have
      // any exponent. An infinite prefix must multiply each upstream gradient separately.
      const Factor adjoint = suffix_in.shift.value;
      rest = g_sum_ == 0 ? adjoint.mantissa : rounded(adjoint);
      if (g_sum_ == 0) outside.exponent += adjoint.exponent;
      const float least = adjoint.mantissa == 0 ? g_least_ : fminf(g_least_, fabsf(rest));
      is_in_range = fits(least, g_sum_ + fabsf(rest) + 1) && 0 * carry_in.mantissa == 0;
    } else {
      outside = (carry_in * suffix_in * A::upstream(g_[0], 0)).value;
      is_in_range = fits(1, 1);
    }
    if (!is_in_range) {
      extended_scan_backward(suffix_in, [&](int k, auto rest) {
        const auto term = extended_prefix(carry_in, k) * rest;
        if constexpr (Kind == Pass::kScanBackward) {
          set_element(kGradInput, k, A::to_float(term));
        } else {
          set_element(kGradInput, k, A::to_float(term * A::upstream(g_[0], 0)));
        }
      });
      return;
    }

    float dx[kSteps];
    for_each_step([&](int back) {
      const int k = kSteps - 1 - back;
      dx[k] = Kind == Pass::kScanBackward ? rest + g_[k] : rest;
      rest = dx[k] * x_[k];
    });
    const Scale scaled(outside.exponent);
    float product = outside.mantissa;
    for_each_step([&](int k) {
      dx[k] = scaled(product * dx[k]);
      product *= x_[k];
    });
    write(kGradInput, dx);
  }

 private:
  // Multiplies by a power of two, in two halves. The exponent is clamped to where every value that
  // `fits`, times a mantissa, has already underflowed or overflowed.
  struct Scale {
    float first, second;

    __device__ __forceinline__ explicit Scale(int64_t exponent) {
      const int clamped = lesser(greater(exponent, -252), 252);
      first = extended::power_of_two<float>(clamped >> 1);
      second = extended::power_of_two<float>(clamped - (clamped >> 1));
    }
    __device__ __forceinline__ float operator()(float x) const { return x * first * second; }
  };

  // Whether any of the factors, times a weight from `least` to `most`, give zero or a product from
  // 2^-120 to 2^96. `least` is at most 1, and `most` at least 1. A NaN never fits.
  __device__ __forceinline__ bool fits(float least, float most) const {
    return growth_ * most <= 0x1p96f && fabsf(nonzero_product_) * least >= growth_ * 0x1p-120f;
  }

  __device__ __forceinline__ bool is_inclusive() const { return p_.readout == Readout::kInclusive; }

  // A total has zero strides along its line, so any k finds it.
  __device__ __forceinline__ float element(Operand operand, int k) const {
    float value;
    at_items(operand, [&](auto from) { value = widen(from.first[k * from.stride]); });
    return value;
  }

  __device__ __forceinline__ void set_element(Operand operand, int k, float value) const {
    at_items(operand, [&]<class T>(Elements<T> to) { to.first[k * to.stride] = narrow<T>(value); });
  }

  // The fallbacks load the items again: indexing x_ or g_ at run time would move them from
  // registers to local memory.
  __device__ __forceinline__ Factor extended_prefix(Factor prefix, int end) const {
#pragma unroll 1
    for (int k = 0; k < end; ++k) prefix = prefix * A::factor(element(kInput, k), 0);
    return prefix;
  }

  template <class F>
  __device__ __forceinline__ Suffix extended_scan_backward(Suffix suffix, F&& visit) const {
#pragma unroll 1
    for (int k = count_ - 1; k >= 0; --k) {
      const float g = Kind == Pass::kScanBackward ? element(kOutput, k) : 0;
      visit(k, step_back(suffix, A::factor(element(kInput, k), 0), A::upstream(g, 0)));
    }
    return suffix;
  }

  float x_[kSteps], g_[kSteps];  // For a total, g_[0] is the upstream gradient.
  float product_ = 1, nonzero_product_, growth_ = 1;
  float g_before_ = 0;             // The upstream gradient of the prefix that enters.
  float g_sum_ = 0, g_least_ = 1;  // Of the nonzero magnitudes.
};

}  // namespace gradops::prodgrad
