#include <gradops/cpu/slide.h>

#include <array>

namespace gradops::cpu {
namespace {

// A register for each sum, one for each element of the window, and one for `b`.
constexpr int kWidest = kVectorRegisters == 32 ? 14 : 7;

// Takes `windows` windows of Width sums each, from sum `first` of the row on.
template <class T, int Width>
void microkernel(const Sliding& p, const Line& row, int64_t first, int64_t windows, Lookahead& ahead) {
  using V = Vec<T>;
  const int64_t a_step = p.a_step, b_step = p.b_step, c_step = p.c_step;
  const int64_t low = p.low - row.height, high = p.high - row.height;
  const T* corner = static_cast<const T*>(p.a) + row.a + first * a_step;
  T* c = static_cast<T*>(p.c) + row.other + first * c_step;

  for (; windows > 0; --windows, corner += Width * a_step) {
    V sums[Width] = {};
    for (const Line& term : p.terms) {
      ahead.advance(term.count * Width);
      if (term.height < low || term.height >= high) continue;
      const T* a = corner + term.a;
      const T* b = static_cast<const T*>(p.b) + term.other;
      const auto next = [](const T*& at, int64_t step) GRADOPS_INLINE_LAMBDA {
        const V v = in_register(load<V>(at));
        at = opaque(at + step);
        return v;
      };

      V window[Width];
      unroll<Width - 1>([&](auto k) GRADOPS_INLINE_LAMBDA { window[k] = next(a, a_step); });
      // After Width turns the window is back in the registers where it began, so none is moved.
      int64_t left = term.count;
      const auto turn = [&]<int J>(Int<J>) GRADOPS_INLINE_LAMBDA {
        window[(J + Width - 1) % Width] = next(a, a_step);
        const V factor = next(b, b_step);
        unroll<Width>([&](auto i) GRADOPS_INLINE_LAMBDA {
          sums[i] += window[(J + i) % Width] * factor;
        });
        return --left > 0;
      };
      [&]<int... J>(std::integer_sequence<int, J...>) GRADOPS_INLINE_LAMBDA {
        while ((turn(Int<J>{}) && ...)) continue;
      }(std::make_integer_sequence<int, Width>{});
    }

    if (p.accumulate) {
      unroll<Width>([&](auto i) GRADOPS_INLINE_LAMBDA { sums[i] += load<V>(c + i * c_step); });
    } else if (p.bias) {
      const V bias = load<V>(p.bias);
      unroll<Width>([&](auto i) GRADOPS_INLINE_LAMBDA { sums[i] += bias; });
    }
    unroll<Width>([&](auto i) GRADOPS_INLINE_LAMBDA {
      store(c, sums[i]);
      c = opaque(c + c_step);
    });
  }
}

// By width - 1.
template <class T>
const auto kMicrokernels = [] {
  std::array<void (*)(const Sliding&, const Line&, int64_t, int64_t, Lookahead&), kWidest> all;
  unroll<kWidest>([&]<int W>(Int<W>) { all[W] = microkernel<T, W + 1>; });
  return all;
}();

}  // namespace

void multiply(const Sliding& product, Lookahead& ahead) {
  const auto& by_width =
      product.dtype == DType::kFloat64 ? kMicrokernels<double> : kMicrokernels<float>;
  Sliding pass = product;
  size_t first = 0;
  do {
    size_t last = first;
    for (int64_t terms = 0; last < product.terms.size(); ++last) {
      if ((terms += product.terms[last].count) > product.run && last > first) break;
    }
    pass.terms = product.terms.subspan(first, last - first);
    for (const Line& row : product.rows) {
      const int count = row.count, windows = (count + kWidest - 1) / kWidest;
      const int width = count / windows, wider = count % windows;
      if (wider) by_width[width](pass, row, 0, wider, ahead);
      by_width[width - 1](pass, row, wider * (width + 1), windows - wider, ahead);
    }
    pass.accumulate = true;
    first = last;
  } while (first < product.terms.size());
}

}  // namespace gradops::cpu
