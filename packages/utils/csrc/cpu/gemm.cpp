// The register-blocked microkernel of gemm.h, and the loops around it.
//
// From the outside in, the loops take panels of columns, runs of terms, and blocks of rows.
// The microkernel keeps the sums of one block of one panel in registers. For each term it
// loads a row of `b`, and multiplies it by a broadcast element of each row of `a`. Later runs
// add to what `c` holds.
#include <gradops/core/relu.h>
#include <gradops/cpu/gemm.h>

#include <array>

namespace gradops::cpu {
namespace {

constexpr int kPanel = panel_vectors(12);

// A row takes a vector register for each of its sums, and one of x86's 16 general ones.
constexpr int max_rows(int vectors) {
  return lesser(9, (kVectorRegisters - vectors - 1) / vectors);
}

// A core has only so many misses in flight, and a larger burst of prefetches would stall it.
template <bool Lanewise>
constexpr int64_t kTermsPerPrefetch = Lanewise ? 9 : 64;

// The arguments of one run of terms in one panel. `addend` is the residual, or `c` for a later run.
template <class T>
struct Pass {
  const T *a, *b;
  T* c;
  const T *bias, *addend;
  std::span<const Term> terms;
  bool relu, non_temporal;
  int tail;
  Prefetcher& prefetcher;
};

// Applies the epilogue to the partial vector at `column` of each row, and stores it. Inlining these
// masks would double the size of every microkernel.
template <class T>
[[gnu::noinline]] void store_tails(const Pass<T>& pass, const Row* rows, int count, int column,
                                   const Vec<T>* sums) {
  const Prefix<Vec<T>> lanes(pass.tail);
  for (int m = 0; m < count; ++m) {
    Vec<T> sum = sums[m];
    if (pass.addend) sum += lanes.load(pass.addend + rows[m].c + column);
    lanes.store(pass.c + rows[m].c + column, pass.relu ? relu(sum) : sum);
  }
}

template <Elements Kind, class T>
GRADOPS_INLINE Vec<T> load_element(const T* from) {
  if constexpr (Kind == Elements::kPairs) return Vec<T>(load<uint32_t>(from) + Vec<uint32_t>{});
  return Kind == Elements::kVectors ? load<Vec<T>>(from) : *from - Vec<T>{};
}

template <Elements Kind, class V>
GRADOPS_INLINE V multiply_add(V a, V b, V sum) {
  if constexpr (Kind != Elements::kPairs) {
    return sum + a * b;
  } else {
#ifdef GRADOPS_EMULATED_AVX512
    return avx512::multiply_pairs(a, b, sum);
#else
    // An intrinsic would need a compiler flag that lets the instruction into all other code too.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#endif
  }
}

// Computes `blocks` blocks of Rows rows each.
template <class T, Elements Kind, int Vectors, int Rows>
void microkernel(const Pass<T>& pass, const Row* rows, int64_t blocks) {
  using V = Vec<T>;
  constexpr bool kLanewise = Kind == Elements::kVectors;
  for (; blocks > 0; --blocks, rows += Rows) {
    const T* a[Rows];
    V sums[Rows][Vectors];
    unroll<Rows>([&](auto m) GRADOPS_INLINE_LAMBDA {
      a[m] = opaque(pass.a + rows[m].a);
      unroll<Vectors>([&](auto v) GRADOPS_INLINE_LAMBDA { sums[m][v] = V{}; });
    });

    for (const Term *term = pass.terms.data(), *end = term + pass.terms.size(); term < end;) {
      const int64_t count = lesser(end - term, kTermsPerPrefetch<kLanewise>);
      pass.prefetcher.advance(count * Rows * Vectors);
      for (const Term* const stop = term + count; term < stop; ++term) {
        V b[Vectors];
        unroll<Vectors>([&](auto v) GRADOPS_INLINE_LAMBDA {
          b[v] = in_register(load<V>(pass.b + term->b + v * kLanes<V>));
        });
        unroll<Rows>([&](auto m) GRADOPS_INLINE_LAMBDA {
          V x = load_element<Kind>(a[m] + term->a);
          if constexpr (Vectors > 1) x = in_register(x);
          unroll<Vectors>([&](auto v) GRADOPS_INLINE_LAMBDA {
            sums[m][v] = multiply_add<Kind>(x, b[v], sums[m][v]);
          });
        });
      }
    }

    // These are local copies, because after each store the compiler would have to
    // read `pass` again.
    T* const c = pass.c;
    const T *const bias = pass.bias, *const addend = pass.addend;
    const bool has_relu = pass.relu, non_temporal = !kLanewise && pass.non_temporal;
    // Applies the rest of the epilogue to vectors [First, Last) of each row, and stores them.
    const auto store_vectors = [&]<int First, int Last>(Int<First>,
                                                        Int<Last>) GRADOPS_INLINE_LAMBDA {
      const auto for_each_sum = [&](auto f) GRADOPS_INLINE_LAMBDA {
        unroll<Rows>([&](auto m) GRADOPS_INLINE_LAMBDA {
          const int64_t row = rows[m].c;
          unroll<Last - First>([&](auto v) GRADOPS_INLINE_LAMBDA {
            f(sums[m][First + v], row + (First + v) * kLanes<V>);
          });
        });
      };
      if (addend) {
        for_each_sum([=](V& sum, int64_t at)
                         GRADOPS_INLINE_LAMBDA { sum += load<V>(addend + at); });
      }
      if (has_relu) for_each_sum([](V& sum, int64_t) GRADOPS_INLINE_LAMBDA { sum = relu(sum); });
      if (non_temporal) {
        for_each_sum([=](V& sum, int64_t at) GRADOPS_INLINE_LAMBDA { stream(c + at, sum); });
      } else {
        for_each_sum([=](V& sum, int64_t at) GRADOPS_INLINE_LAMBDA { store(c + at, sum); });
      }
    };

    if (bias) {
      unroll<Vectors>([&](auto v) GRADOPS_INLINE_LAMBDA {
        const V row = load<V>(bias + v * kLanes<V>);
        unroll<Rows>([&](auto m) GRADOPS_INLINE_LAMBDA { sums[m][v] += row; });
      });
    }
    if constexpr (kLanewise) {
      store_vectors(Int<0>{}, Int<Vectors>{});
    } else {
      store_vectors(Int<0>{}, Int<Vectors - 1>{});
      if (pass.tail) [[unlikely]] {
        V tails[Rows];
        unroll<Rows>([&](auto m) GRADOPS_INLINE_LAMBDA { tails[m] = sums[m][Vectors - 1]; });
        store_tails(pass, rows, Rows, (Vectors - 1) * kLanes<V>, tails);
      } else {
        store_vectors(Int<Vectors - 1>{}, Int<Vectors>{});
      }
    }
  }
}

// The microkernels, indexed by [vectors - 1][rows - 1].
template <class T, Elements Kind>
const auto kMicrokernels = [] {
  std::array<std::array<void (*)(const Pass<T>&, const Row*, int64_t), max_rows(1)>, kPanel> all{};
  unroll<kPanel>([&]<int V>(Int<V>) {
    unroll<max_rows(V + 1)>([&]<int M>(Int<M>) { all[V][M] = microkernel<T, Kind, V + 1, M + 1>; });
  });
  return all;
}();

template <class T>
const auto& microkernels_for(Elements kind) {
  if constexpr (kVectorBytes == 64 && std::is_same_v<T, float>) {
    if (kind == Elements::kPairs) return kMicrokernels<T, Elements::kPairs>;
  }
  return kind == Elements::kVectors ? kMicrokernels<T, Elements::kVectors>
                                    : kMicrokernels<T, Elements::kScalars>;
}

template <class T>
void multiply_as(const Product& p, Prefetcher& prefetcher) {
  constexpr int64_t kWidth = kLanes<Vec<T>>;
  const int64_t panel = panel_vectors(p.vectors), rows = p.rows.size(), terms = p.terms.size();
  const int64_t run = terms ? even_part(terms, p.run) : 1;
  const auto& microkernels = microkernels_for<T>(p.elements);

  const T* b = static_cast<const T*>(p.b);
  for (int64_t column = 0; column < p.vectors; column += panel) {
    const int vectors = lesser(panel, p.vectors - column);
    // The blocks have nearly equal heights, because a short one would wait on the
    // latency of its few sums.
    const int64_t blocks = ceil_div(rows, max_rows(vectors));
    const int64_t height = rows / blocks, taller = rows % blocks;
    const auto& by_height = microkernels[vectors - 1];
    const auto panel_of = [&](const void* row) {
      return row ? static_cast<const T*>(row) + column * kWidth : nullptr;
    };

    for (int64_t first = 0; first < greater(terms, 1); first += run) {
      const bool accumulates = p.accumulate || first > 0;
      const Pass<T> pass{.a = static_cast<const T*>(p.a),
                         .b = b,
                         .c = static_cast<T*>(p.c) + column * kWidth,
                         .bias = accumulates ? nullptr : panel_of(p.epilogue.bias),
                         .addend = panel_of(accumulates ? p.c : p.epilogue.residual),
                         .terms = p.terms.subspan(first, lesser(run, terms - first)),
                         .relu = p.epilogue.relu && first + run >= terms,
                         .non_temporal = p.non_temporal,
                         .tail = column + vectors == p.vectors ? p.tail : 0,
                         .prefetcher = prefetcher};
      if (taller) by_height[height](pass, p.rows.data(), taller);
      by_height[height - 1](pass, p.rows.data() + taller * (height + 1), blocks - taller);
    }
    b += p.panel_stride ? p.panel_stride : panel * kWidth;
  }
}

}  // namespace

bool multiplies_pairs() {
#if defined(GRADOPS_EMULATED_AVX512)
  return true;
#elif defined(__AVX512F__)
  // Intel's cores have the instruction too, but keep their speed for their tile unit.
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void multiply(const Product& product, Prefetcher& prefetcher) {
  if (product.rows.empty()) return;
  dispatch_accumulator(product.dtype, [&]<class T>(T) { multiply_as<T>(product, prefetcher); });
  if (product.non_temporal) stream_fence();
}

}  // namespace gradops::cpu
