// Read as an integer, a float's bits are nearly its logarithm. So integer sums bound a product, at
// twice the lanes of float64 and with no conversion.
#include "vanishing.h"

#include <gradops/cpu/runtime.h>
#include <gradops/cpu/simd.h>
#include <gradops/cpu/splits.h>

#include <atomic>
#include <cmath>
#include <vector>

#include "range_flags.h"

namespace gradops::prodgrad {
namespace {

using Bits = cpu::Vec<int32_t>;
constexpr int kWidth = cpu::kLanes<Bits>;

// Logarithms are to base 2, in fixed point.
constexpr int kPoint = 7;
constexpr int32_t kOne = 1 << kPoint;

// Logarithms from the top 32 bits of factors of type S. The 16-bit types are read as floats.
template <class S>
struct Logarithm {
  static constexpr bool kIsDouble = std::is_same_v<S, double>;
  static constexpr int kFraction = kIsDouble ? 20 : 23, kMaxExponent = kIsDouble ? 1023 : 127;
  // The bits fall short of a logarithm by at most 0.0861.
  static constexpr int32_t kBias = kMaxExponent * kOne - (kOne * 87 / 1000 + 2);
  static constexpr int32_t kInfinite = (2 * kMaxExponent + 1) * kOne;
  // A product below this rounds to zero.
  static constexpr int64_t kVanished = (kIsDouble ? -1076 : -151) * kOne;

  static GRADOPS_INLINE Bits load(const S* factors, int count) {
    if constexpr (kIsDouble) {
      constexpr int kHalf = kWidth / 2;
      using Half = cpu::Prefix<cpu::Vec<double>>;
      const Bits later = count > kHalf ? Bits(Half(count - kHalf).load(factors + kHalf)) : Bits{};
      return cpu::rearranged<cpu::every_other<1>>(Bits(Half(count).load(factors)), later);
    } else {
      return Bits(cpu::Prefix<cpu::Vec<float>>(count).load(factors));
    }
  }

  // It is too large by kBias.
  static GRADOPS_INLINE Bits of(Bits bits) { return (bits & INT32_MAX) >> (kFraction - kPoint); }
};

// The factors over which a cumulative product is bounded at once, and the most that 32 bits can
// sum.
constexpr int64_t kShortRun = 128, kLongRun = 4096;
// The most adjacent lines that are bounded together.
constexpr int64_t kPanelLines = 1024;

struct Bound {
  int64_t logarithm = 0;  // An upper bound for the product's magnitude.
  int32_t sign = 0;       // In the top bit.
  bool is_finite = true;

  void extend(const Bound& other) {
    logarithm += other.logarithm;
    sign ^= other.sign;
    is_finite &= other.is_finite;
  }
};

// Bounds the product of a run. Calls visit(index, mask, bits, logarithms) for each of its vectors.
template <class S, class F>
GRADOPS_INLINE Bound bound_of(const S* factors, int64_t count, F&& visit) {
  using Log = Logarithm<S>;
  Bits sums{}, signs{}, largest{};
  cpu::for_each_vector_split<Bits>(count, [&](int64_t k, auto mask) GRADOPS_INLINE_LAMBDA {
    const Bits bits = Log::load(factors + k, mask.count()), logarithms = Log::of(bits);
    sums += logarithms;
    signs ^= bits;
    largest = largest > logarithms ? largest : logarithms;
    visit(k, mask, bits, logarithms);
  });
  return {cpu::lane_sum(cpu::in_register(sums)) - count * Log::kBias,
          int32_t(uint32_t(cpu::lane_sum(signs >> 31)) << 31),
          cpu::lane_sum(largest >= Log::kInfinite) == 0};
}

// Extends the bounds of `lines` adjacent lines by a run of steps, which lie `stride` apart.
template <class S>
void extend_across(const S* factors, int64_t lines, int64_t steps, int64_t stride, Bound* bounds) {
  using Log = Logarithm<S>;
  Bits sums[kPanelLines / kWidth] = {}, signs[kPanelLines / kWidth] = {}, largest{};
  cpu::for_each_block<8, 1>(steps, [&](auto rows, int64_t step) GRADOPS_INLINE_LAMBDA {
    cpu::for_each_vector_split<Bits>(lines, [&](int64_t k, auto mask) GRADOPS_INLINE_LAMBDA {
      Bits sum{}, sign{}, most{};
      const S* factor = factors + step * stride + k;
      cpu::unroll<rows>([&](auto) GRADOPS_INLINE_LAMBDA {
        const Bits bits = Log::load(factor, mask.count()), logarithms = Log::of(bits);
        cpu::prefetch(factor, rows * stride);
        factor = cpu::opaque(factor + stride);
        sum += logarithms;
        sign ^= bits;
        most = most > logarithms ? most : logarithms;
      });
      sums[k / kWidth] += sum;
      signs[k / kWidth] ^= sign;
      largest = largest > most ? largest : most;
    });
  });
  const bool is_finite = cpu::lane_sum(largest >= Log::kInfinite) == 0;
  for (int64_t k = 0; k < lines; ++k) {
    bounds[k].extend({sums[k / kWidth][k % kWidth] - steps * Log::kBias,
                      signs[k / kWidth][k % kWidth], is_finite});
  }
}

// Bounds the first line's first few factors.
template <class S>
int64_t first_logarithm(const Params& p) {
  S factors[kShortRun];
  for (int64_t k = 0; k < kShortRun; ++k) {
    factors[k] = static_cast<const S*>(p.data[kInput])[k * p.steps.dim[0].stride[kInput]];
  }
  return bound_of(factors, kShortRun, [](auto...) {}).logarithm;
}

bool has_long_lines(const Params& p) {
  return p.steps.rank == 1 && p.steps.size >= 512 && !p.is_segmented();
}

// A task bounds some steps of a panel: one contiguous line, or many adjacent ones.
template <class S>
bool write_totals(const Params& p) {
  const int64_t steps = p.steps.size, stride = p.steps.dim[0].stride[kInput];
  if (stride != 1 && p.lines.dim[0].stride[kInput] != 1) return false;
  const int64_t rate = first_logarithm<S>(p) / kShortRun;
  if (rate > -kOne / 2 || rate * steps > Logarithm<S>::kVanished * 6 / 5) return false;

  const int64_t adjacent = stride == 1 ? 1 : p.lines.dim[0].size;
  const int64_t width = lesser(adjacent, kPanelLines), row_panels = ceil_div(adjacent, width);
  const int64_t panels = p.lines.size / adjacent * row_panels;
  const int64_t workers = cpu::workers_for(p.lines.size * steps / 4.);
  const int64_t splits = panels < 8 * workers ? cpu::splits_for(panels, workers) : 1;
  std::vector<Bound> bounds(splits * p.lines.size);
  cpu::parallel_for(workers, panels * splits, [&](int64_t, int64_t task) {
    const int64_t panel = task % panels, split = task / panels, column = panel % row_panels * width;
    const int64_t line = panel / row_panels * adjacent + column, end = steps * (split + 1) / splits;
    const S* const factors = static_cast<const S*>(p.data[kInput]) + p.lines.offset(line, kInput);
    Bound* const own = &bounds[split * p.lines.size + line];
    for (int64_t step = steps * split / splits; step < end; step += kLongRun) {
      const int64_t count = lesser(kLongRun, end - step);
      if (stride == 1) {
        own->extend(bound_of(factors + step, count, [](auto...) {}));
      } else {
        extend_across(factors + step * stride, lesser(width, adjacent - column), count, stride,
                      own);
      }
    }
  });

  bool has_vanished = true;
  dispatch(p.dtype[kOutput], [&]<class T>(T) {
    for (int64_t line = 0; line < p.lines.size; ++line) {
      Bound whole;
      for (int64_t k = 0; k < splits; ++k) whole.extend(bounds[k * p.lines.size + line]);
      has_vanished &= whole.is_finite && whole.logarithm < Logarithm<S>::kVanished;
      static_cast<T*>(p.data[kOutput])[p.lines.offset(line, kOutput)] =
          narrow<T>(whole.sign < 0 ? -0.f : 0.f);
    }
  });
  return has_vanished;
}

template <int By>
constexpr int earlier(int k) {
  return k >= By ? k - By : kWidth + k;
}

constexpr int last(int) { return kWidth - 1; }

// Writes a line's cumulative products: in float64 until they are tiny, and then as signed zeros.
bool scan_line(const float* factors, float* results, int64_t count) {
  constexpr int64_t kVanished = Logarithm<float>::kVanished;
  constexpr int32_t kBias = Logarithm<float>::kBias;
  double product = 1;
  int64_t done = 0;
  for (; done < count && std::abs(product) > 0x1p-350; ++done) {
    // A line that is slow to vanish is better left to the vectors. This also stops an overflow.
    if (done == kLongRun / 4 || !(std::abs(product) < 0x1p500)) return false;
    results[done] = product *= factors[done];
  }
  if (!std::isfinite(product)) return false;

  int64_t logarithm = product == 0 ? INT64_MIN / 2 : (std::ilogb(product) + 1) * kOne;
  Bits signs = Bits{} + (std::signbit(product) ? INT32_MIN : 0);
  for (; done < count; done += kShortRun) {
    Bits growth{};
    const auto write = [&](int64_t k, auto mask, Bits bits, Bits logarithms) GRADOPS_INLINE_LAMBDA {
      growth += logarithms > kBias ? logarithms - kBias : Bits{};
      cpu::unroll<__builtin_ctz(kWidth)>([&](auto level) GRADOPS_INLINE_LAMBDA {
        bits ^= cpu::rearranged<earlier<(1 << level)>>(bits, Bits{});
      });
      mask.store(reinterpret_cast<int32_t*>(results + done + k), (signs ^ bits) & INT32_MIN);
      signs ^= cpu::rearranged<last>(bits, bits);
    };
    const Bound run = bound_of(factors + done, lesser(kShortRun, count - done), write);
    if (!run.is_finite || logarithm + cpu::lane_sum(cpu::in_register(growth)) >= kVanished)
      return false;
    logarithm += run.logarithm;
  }
  return true;
}

bool write_cumulative(const Params& p) {
  // The first few hundred results are multiplied one by one.
  const int64_t lines = p.lines.size, steps = p.steps.size;
  if (steps < 2048 || p.steps.dim[0].stride[kOutput] != 1 || !starts_to_vanish(p)) return false;
  // The general kernels are a few times slower, but can split a line.
  const int64_t workers = cpu::workers_for(lines * steps / 4.);
  if (4 * lines < workers) return false;

  const auto line = [&](int64_t k, Operand operand) {
    return static_cast<float*>(p.data[operand]) + p.lines.offset(k, operand);
  };
  std::atomic<bool> has_failed = false;
  cpu::parallel_ranges(workers, lines, [&](int64_t, int64_t first, int64_t end) {
    const DefaultEnvironment environment;
    const int64_t skipped = p.readout == Readout::kExclusive;
    for (int64_t k = first; k < end && !has_failed; ++k) {
      if (skipped) *line(k, kOutput) = 1;
      if (!scan_line(line(k, kInput), line(k, kOutput) + skipped, steps - skipped)) {
        has_failed = true;
      }
    }
  });
  return !has_failed;
}

}  // namespace

bool starts_to_vanish(const Params& p) {
  return has_long_lines(p) && p.steps.dim[0].stride[kInput] == 1 &&
         p.dtype[kInput] == DType::kFloat32 && first_logarithm<float>(p) < -kShortRun / 2 * kOne;
}

bool multiply_vanishing(const Params& p) {
  if (p.backward || p.directed || !has_long_lines(p)) return false;
  if (p.readout != Readout::kTotal) return write_cumulative(p);
  bool is_done = false;
  dispatch(p.dtype[kInput], [&]<class S>(S) { is_done = write_totals<S>(p); });
  return is_done;
}

}  // namespace gradops::prodgrad
