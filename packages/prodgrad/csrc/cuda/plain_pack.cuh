// The usual item: float32 factors or narrower, with no segments and no direction.
//
// Careful numbers cost several times a step's memory traffic, so they only pass between items.
// Within one, float64 has the range for all but the wildest factors. Those that it lacks it for,
// and any that are not finite, take the careful steps one by one.
#pragma once

#include "item.cuh"

namespace gradops::prodgrad {

// The more steps share a scan the better, as long as they leave registers for two blocks.
template <Pass Kind>
class PlainPack
    : public Item<Algebra<Careful<float>, false>, Kind, Kind == Pass::kScanBackward ? 8 : 16> {
  using A = Algebra<Careful<float>, false>;
  using Base = typename PlainPack::Item;
  using Base::at_first, Base::for_each_step, Base::read, Base::step_back, Base::write;
  using Base::count_, Base::line_, Base::p_, Base::step_;

 public:
  using Base::kSteps, Base::no_suffix;
  using typename Base::Factor, typename Base::Suffix;

  static constexpr int kResidentBlocks = 2;

  // Steps that do not exist act as factors of one with no gradient.
  __device__ __forceinline__ PlainPack(const Params& p, int64_t line, int64_t index)
      : Base(p, line, index) {
    for_each_step([&](int k) { x_[k] = 1, g_[k] = 0; });
    if (count_) read(kInput, x_);
    if (count_ && Kind == Pass::kScanBackward) read(kOutput, g_);
    if (count_ && Kind == Pass::kTotalBackward) g_[0] = p.data[kOutput] ? element(kOutput, 0) : 1;

    int binades = 0;
    float not_finite = 0;
    for_each_step([&](int k) {
      const int exponent = (bits::cast<int>(x_[k]) >> 23 & 0xff) - 127;
      if (x_[k] != 0) binades += abs(exponent);
      not_finite += 0 * x_[k];
      if (Kind == Pass::kScanBackward) not_finite += 0 * g_[k];
    });
    is_tame_ = binades <= kTameBinades && not_finite == 0;
  }

  __device__ __forceinline__ Stretch<Factor> prefix() const {
    if (!is_tame_) return {careful_prefix(A::one(), count_), false};
    double product = 1;
    for_each_step([&](int k) { product *= x_[k]; });
    return {term_of(product), false};
  }

  __device__ __forceinline__ Stretch<Suffix> suffix() const {
    if constexpr (Kind == Pass::kScanBackward) {
      if (!is_tame_) return {careful_retreat(no_suffix().value, [](int, auto) {}), false};
      // An inclusive step is an exclusive one and then its factor.
      double sum = 0;
      float times_infinity = 0;
      const auto times = [&](float x) {
        sum *= x, times_infinity = times_infinity == 0 ? 0 : x * times_infinity;
      };
      for_each_step([&](int back) {
        const int k = kSteps - 1 - back;
        times(is_inclusive() ? (back ? x_[(k + 1) % kSteps] : 1) : x_[k]);
        sum += g_[k], times_infinity += A::weight(g_[k], 0).times_infinity;
      });
      if (is_inclusive()) times(x_[0]);
      return {{prefix().value, {term_of(sum), times_infinity}}, false};
    } else {
      return prefix();
    }
  }

  __device__ __forceinline__ void write_output(Factor entering) const {
    if (p_.readout == Readout::kTotal) {
      if (!count_ || step_ + count_ < p_.steps.size) return;
      return set_element(kOutput, 0, A::read(entering * prefix().value));
    }
    if (!is_tame_) {
#pragma unroll 1
      for (int k = 0; k < count_; ++k) {
        const Factor next = entering * A::factor(element(kInput, k), 0);
        set_element(kOutput, k, A::read(is_inclusive() ? next : entering));
        entering = next;
      }
      return;
    }
    float y[kSteps];
    double product = within_reach(entering);
    for_each_step([&](int k) {
      product *= is_inclusive() ? x_[k] : k ? x_[(k + kSteps - 1) % kSteps] : 1;
      y[k] = product;
    });
    write(kOutput, y);
  }

  __device__ __forceinline__ void write_gradient(Factor entering, Suffix leaving) const {
    Factor through;  // What multiplies the products of all of the item's other factors.
    bool is_tame = is_tame_;
    if constexpr (Kind == Pass::kScanBackward) {
      through = (entering * leaving.shift).value;
      is_tame = is_tame && can_be_added(entering) && can_be_added(through);
    } else {
      through = (entering * leaving * A::weight(g_[0], 0)).value;
    }
    if (!is_tame) {
      careful_retreat(leaving, [&](int k, auto rest) {
        const auto term = careful_prefix(entering, k) * rest;
        if constexpr (Kind == Pass::kScanBackward) {
          set_element(kGradInput, k, A::read(term));
        } else {
          set_element(kGradInput, k, A::read(term * A::weight(g_[0], 0)));
        }
      });
      return;
    }

    double rests[kSteps], rest = within_reach(through);
    const double scale = within_reach(entering);
    for_each_step([&](int back) {
      const int k = kSteps - 1 - back;
      if constexpr (Kind == Pass::kScanBackward) {
        rest += scale * (is_inclusive() ? g_[k] : back ? g_[(k + 1) % kSteps] : 0);
      }
      rests[k] = rest, rest *= x_[k];
    });
    float dx[kSteps];
    double product = 1;
    for_each_step([&](int k) { dx[k] = product * rests[k], product *= x_[k]; });
    write(kGradInput, dx);
  }

 private:
  // With these in all, the product of any of the factors lies within 2^320 of one, or is zero.
  static constexpr int kTameBinades = 256;

  static __device__ __forceinline__ Factor term_of(double value) {
    const Term<double> term = wide::normalised(value);
    return {float(term.mantissa), term.exponent};
  }

  // From beyond this, no tame factors and no weight lead back into float32's range.
  static __device__ __forceinline__ double within_reach(Factor term) {
    constexpr int kFarthest = 640;
    const int64_t exponent = lesser(greater(term.exponent, -kFarthest), kFarthest);
    return term.mantissa * wide::power_of_two<double>(exponent);
  }

  // Two huge terms could cancel, and one that is not finite must meet each weight apart.
  static __device__ __forceinline__ bool can_be_added(Factor term) {
    return term.mantissa == 0 || (0 * term.mantissa == 0 && term.exponent < 500);
  }

  __device__ __forceinline__ bool is_inclusive() const { return p_.readout == Readout::kInclusive; }

  // A total's strides are zero along its line.
  __device__ __forceinline__ float element(Operand operand, int k) const {
    float value;
    at_first(operand, [&](auto* first, int64_t stride) { value = widen(first[k * stride]); });
    return value;
  }

  __device__ __forceinline__ void set_element(Operand operand, int k, float value) const {
    at_first(operand,
             [&]<class T>(T* first, int64_t stride) { first[k * stride] = narrow<T>(value); });
  }

  // These two read memory again: indexing the registers would move them there for good.
  __device__ __forceinline__ Factor careful_prefix(Factor prefix, int end) const {
#pragma unroll 1
    for (int k = 0; k < end; ++k) prefix = prefix * A::factor(element(kInput, k), 0);
    return prefix;
  }

  template <class F>
  __device__ __forceinline__ Suffix careful_retreat(Suffix suffix, F&& visit) const {
#pragma unroll 1
    for (int k = count_ - 1; k >= 0; --k) {
      const float g = Kind == Pass::kScanBackward ? element(kOutput, k) : 0;
      visit(k, step_back(suffix, A::factor(element(kInput, k), 0), A::weight(g, 0)));
    }
    return suffix;
  }

  float x_[kSteps], g_[kSteps];  // A total's gradient is the first.
  bool is_tame_;
};

}  // namespace gradops::prodgrad
