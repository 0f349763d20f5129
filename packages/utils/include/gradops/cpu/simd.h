// SIMD on the vector extensions of GCC and Clang: arithmetic and comparison are the language's own,
// and this file adds what they lack. Only `stream` needs an aligned address.
#pragma once

#include <gradops/core/dtype.h>

#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace gradops::cpu {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kVectorRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kVectorRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kVectorRegisters = 32;
#else
inline constexpr int kVectorBytes = 16, kVectorRegisters = 16;
#endif

// The L2 cache size of most cores with this instruction set.
inline constexpr int64_t kL2Bytes = (kVectorBytes == 64 ? 1024 : 512) << 10;

template <class T, int N>
struct VecType {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N = kVectorBytes / sizeof(T)>
using Vec = typename VecType<T, N>::type;

template <class V>
using Lane = std::remove_cvref_t<decltype(V{}[0])>;

template <class V>
inline constexpr int kLanes = sizeof(V) / sizeof(Lane<V>);

// Signed integers, one for each lane of V and as wide.
template <class V>
using Indices = Vec<std::conditional_t<sizeof(Lane<V>) == 8, int64_t, int32_t>, kLanes<V>>;

// Calls f(Int<0>), ..., f(Int<N - 1>). Arrays indexed this way stay in registers.
template <int N, class F>
GRADOPS_INLINE void unroll(F&& f) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      GRADOPS_INLINE_LAMBDA { (f(Int<I>{}), ...); }(std::make_integer_sequence<int, N>{});
}

// Covers [0, total) with calls f(Int<size>, start), taking the largest of `Sizes` that fits.
template <int... Sizes, class F>
GRADOPS_INLINE void for_each_block(int64_t total, F&& f) {
  static_assert(((Sizes == 1) || ...));
  for (int64_t start = 0; start < total;) {
    // The fold stops at the first size that fits.
    (void)((total - start >= Sizes && (f(Int<Sizes>{}, start), start += Sizes)) || ...);
  }
}

template <class V>
GRADOPS_INLINE V load(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
GRADOPS_INLINE void store(void* to, V v) {
  memcpy(to, &v, sizeof v);
}

// A non-temporal store of an aligned vector, which does not first read its cache line. Other
// threads may not see it until `stream_fence`.
template <class V>
GRADOPS_INLINE void stream(void* to, V v) {
#if defined(__AVX512F__)
  _mm512_stream_ps(static_cast<float*>(to), __m512(v));
#else
  store(to, v);
#endif
}

inline void stream_fence() {
#ifdef __AVX512F__
  _mm_sfence();
#endif
}

// Keeps the compiler from repeating the load of `v` as the memory operand of each use.
template <class V>
GRADOPS_INLINE V in_register(V v) {
#if defined(__x86_64__) && !defined(GRADOPS_EMULATED_AVX512)
  asm("" : "+v"(v));
#endif
  return v;
}

// Gives a pointer or an offset a register of its own. Left to itself, the compiler would derive it
// from another with arithmetic before every load.
template <class T>
GRADOPS_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

// N opaque pointers, `stride` apart.
template <class T, int N>
struct Pointers {
  T* at[N];

  GRADOPS_INLINE Pointers(T* first, int64_t stride) {
    unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { at[k] = opaque(first + k * stride); });
  }
};

// Prefetches the line `ahead` elements past `base` into the L2 cache. The address
// need not be mapped.
template <class T>
GRADOPS_INLINE void prefetch(const T* base, int64_t ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + ahead * sizeof(T)), 0, 2);
}

// Lane k of the result is v[index[k] mod the number of lanes].
template <class V>
GRADOPS_INLINE V permuted(V v, Indices<V> index) {
#ifdef __clang__
  V picked;
  unroll<kLanes<V>>([&](auto k) { picked[k()] = v[index[k()] & (kLanes<V> - 1)]; });
  return picked;
#else
  return __builtin_shuffle(v, index);
#endif
}

// Like `permuted`, but a lane whose index is negative becomes zero.
template <class V>
GRADOPS_INLINE V shuffle(V v, Indices<V> index) {
  return index < 0 ? V{} : permuted(v, index);
}

// Lane k of the result is lane Source(k) of a and b side by side.
template <auto Source, class V>
GRADOPS_INLINE V rearranged(V a, V b) {
  return [&]<int... K>(std::integer_sequence<int, K...>) GRADOPS_INLINE_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Source(K)...);
#else
    return __builtin_shuffle(a, b, Indices<V>{Int<Source(K)>::value...});
#endif
  }(std::make_integer_sequence<int, kLanes<V>>{});
}

// The shuffle that gives a[From], b[From], a[From + 1], b[From + 1], and so on.
template <int From, int Lanes>
constexpr int interleaving(int k) {
  return From + k / 2 + k % 2 * Lanes;
}

template <int Lanes>
constexpr int reversing(int k) {
  return Lanes - 1 - k;
}

template <class V>
GRADOPS_INLINE V reversed(V v) {
  return rearranged<reversing<kLanes<V>>>(v, v);
}

template <int From>
constexpr int every_other(int k) {
  return From + 2 * k;
}

// Reorders N rows into the sequence rows[0][0], rows[1][0], ..., rows[0][1], and so on, by
// interleaving their two halves log2(N) times. For a square matrix, that is the transpose.
template <class V, int N>
GRADOPS_INLINE void interleave(V (&rows)[N]) {
  unroll<__builtin_ctz(N)>([&](auto) GRADOPS_INLINE_LAMBDA {
    V next[N];
    unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA {
      next[k] = rearranged<interleaving<k % 2 * kLanes<V> / 2, kLanes<V>>>(rows[k / 2],
                                                                           rows[(k + N) / 2]);
    });
    unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { rows[k] = next[k]; });
  });
}

// Undoes `interleave`.
template <class V, int N>
GRADOPS_INLINE void deinterleave(V (&rows)[N]) {
  unroll<__builtin_ctz(N)>([&](auto) GRADOPS_INLINE_LAMBDA {
    V next[N];
    unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA {
      next[k] = rearranged<every_other<2 * k / N>>(rows[2 * k % N], rows[2 * k % N + 1]);
    });
    unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { rows[k] = next[k]; });
  });
}

// Returns the lower half of the lanes if Which is 0, and the upper half if it is 1.
template <int Which, class V>
GRADOPS_INLINE auto half(V v) {
  return [&]<int... K>(std::integer_sequence<int, K...>) GRADOPS_INLINE_LAMBDA {
    return Vec<Lane<V>, kLanes<V> / 2>{v[Which * kLanes<V> / 2 + K]...};
  }(std::make_integer_sequence<int, kLanes<V> / 2>{});
}

// Widens floats to doubles in one instruction, where GCC 12 would convert in two halves.
template <class V>
GRADOPS_INLINE V to_doubles(Vec<float, kLanes<V>> v) {
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) return _mm512_maskz_cvtps_pd(-1, v);
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32) return _mm256_cvtps_pd(v);
#endif
  return __builtin_convertvector(v, V);
}

template <class V, class T>
GRADOPS_INLINE V decode(T, Vec<uint16_t, kLanes<V>> codes) {
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) {
    if constexpr (std::is_same_v<T, Float16>) return _mm512_maskz_cvtph_ps(-1, __m256i(codes));
    return V(_mm512_maskz_slli_epi32(-1, _mm512_maskz_cvtepu16_epi32(-1, __m256i(codes)), 16));
  }
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32) {
    if constexpr (std::is_same_v<T, Float16>) return _mm256_cvtph_ps(__m128i(codes));
    return V(_mm256_slli_epi32(_mm256_cvtepu16_epi32(__m128i(codes)), 16));
  }
  if constexpr (sizeof(V) == 16 && std::is_same_v<T, Float16>) {
    return _mm_cvtph_ps(_mm_cvtsi64_si128(bits::cast<int64_t>(codes)));
  }
#endif
  return bits::decode<V>(T{}, __builtin_convertvector(codes, Vec<uint32_t, kLanes<V>>));
}

template <class T, class V>
GRADOPS_INLINE Vec<uint16_t, kLanes<V>> encode(T, V v) {
  using Codes = Vec<uint16_t, kLanes<V>>;
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, Float16> && sizeof(V) == 64) {
    return Codes(_mm512_maskz_cvtps_ph(-1, v, _MM_FROUND_TO_NEAREST_INT));
  }
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<T, Float16> && sizeof(V) == 32) {
    return Codes(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }
  if constexpr (std::is_same_v<T, Float16> && sizeof(V) == 16) {
    return bits::cast<Codes>(_mm_cvtsi128_si64(_mm_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)));
  }
#endif
  return __builtin_convertvector((bits::encode<Vec<uint32_t, kLanes<V>>>(T{}, v)), Codes);
}

// Masked loads and stores of the first lanes of a V, for the end of a row. Memory past those lanes
// is never touched, and the other lanes load as zeros. T is V's lane type, or a narrower type that
// is converted on the way.
template <class V>
class Prefix {
 public:
  GRADOPS_INLINE explicit Prefix(int64_t available) : count_(lesser(available, kLanes<V>)) {}

  GRADOPS_INLINE int count() const { return count_; }

  template <class T>
  GRADOPS_INLINE V load(const T* from) const {
    if constexpr (std::is_same_v<T, Lane<V>>) {
      return load_bits<V>(from);
    } else if constexpr (std::is_same_v<Lane<V>, double>) {
      return to_doubles<V>(Prefix<Floats>(count_).load(from));
    } else {
      return decode<V>(T{}, load_bits<Vec<uint16_t, kLanes<V>>>(from));
    }
  }

  template <class T>
  GRADOPS_INLINE void store(T* to, V v) const {
    if constexpr (std::is_same_v<T, Lane<V>>) {
      store_bits(to, v);
    } else if constexpr (std::is_same_v<Lane<V>, double>) {
      Prefix<Floats>(count_).store(to, __builtin_convertvector(v, Floats));
    } else {
      store_bits(to, encode(T{}, v));
    }
  }

  // Stores rows that lie `stride` apart or, for the later runs of a long sum, adds to them.
  template <int N>
  GRADOPS_INLINE void store_rows(Lane<V>* to, int64_t stride, V (&rows)[N], bool add) const {
    if (add) [[unlikely]] {
      unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { rows[k] += load(to + k * stride); });
    }
    unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA { store(to + k * stride, rows[k]); });
  }

  // Loads elements that lie `stride` apart. With a stride of 0, the one value fills every lane.
  template <class T>
  GRADOPS_INLINE V load(const T* from, int64_t stride) const {
    if (stride == 1) return load(from);
    if (stride == 0) return Lane<V>(widen(*from)) - V{};
    if (stride == -1 && count_ == kLanes<V>) return reversed(load(from - (kLanes<V> - 1)));
    T lanes[kLanes<V>] = {};
    for (int k = 0; k < count_; ++k) lanes[k] = from[k * stride];
    return Prefix(kLanes<V>).load(lanes);
  }

  template <class T>
  GRADOPS_INLINE void store(T* to, int64_t stride, V v) const {
    if (stride == 1) {
      store(to, v);
    } else if (stride == -1 && count_ == kLanes<V>) {
      store(to - (kLanes<V> - 1), reversed(v));
    } else {
      T lanes[kLanes<V>];
      Prefix(kLanes<V>).store(lanes, v);
      for (int k = 0; k < count_; ++k) to[k * stride] = lanes[k];
    }
  }

 private:
  using Floats = Vec<float, kLanes<V>>;

#ifdef __AVX512F__
  template <class Bits>
  GRADOPS_INLINE uint64_t byte_mask() const {
    return ~uint64_t{0} >> (64 - count_ * sizeof(Lane<Bits>));
  }

  template <class Bits>
  GRADOPS_INLINE Bits load_bits(const void* from) const {
    const uint64_t mask = byte_mask<Bits>();
    if constexpr (sizeof(Bits) == 64) return Bits(_mm512_maskz_loadu_epi8(mask, from));
    if constexpr (sizeof(Bits) == 32) return Bits(_mm256_maskz_loadu_epi8(mask, from));
    if constexpr (sizeof(Bits) == 16) return Bits(_mm_maskz_loadu_epi8(mask, from));
  }

  template <class Bits>
  GRADOPS_INLINE void store_bits(void* to, Bits v) const {
    const uint64_t mask = byte_mask<Bits>();
    if constexpr (sizeof(Bits) == 64) _mm512_mask_storeu_epi8(to, mask, __m512i(v));
    if constexpr (sizeof(Bits) == 32) _mm256_mask_storeu_epi8(to, mask, __m256i(v));
    if constexpr (sizeof(Bits) == 16) _mm_mask_storeu_epi8(to, mask, __m128i(v));
  }
#else
#ifdef __AVX2__
  GRADOPS_INLINE __m256i word_mask() const {
    return __m256i(Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < count_ * int{sizeof(Lane<V>) / 4});
  }
#endif

  template <class Bits>
  GRADOPS_INLINE Bits load_bits(const void* from) const {
#ifdef __AVX2__
    if constexpr (sizeof(Bits) == 32) {
      // The compiler would keep even a mask that it knows to be full.
      if (__builtin_constant_p(count_) && count_ == kLanes<V>) return cpu::load<Bits>(from);
      return Bits(_mm256_maskload_ps(static_cast<const float*>(from), word_mask()));
    }
#endif
    if (count_ == kLanes<V>) [[likely]] {
      return cpu::load<Bits>(from);
    }
#ifdef __AVX2__
    if constexpr (sizeof(Bits) == 16 && sizeof(Lane<Bits>) == 2) {
      // Masks go by words, so the last lane may need a load of its own.
      const auto words = __m128i(Vec<int32_t, 4>{0, 1, 2, 3} < count_ / 2);
      const auto last = cpu::load<uint16_t>(static_cast<const uint16_t*>(from) + count_ - 1);
      const Bits is_last = Bits(Bits{1, 2, 3, 4, 5, 6, 7, 8} == uint16_t(count_));
      return Bits(_mm_maskload_ps(static_cast<const float*>(from), words)) | (is_last & last);
    }
#endif
    Bits v{};
    unroll<kLanes<V> - 1>([&](auto k) GRADOPS_INLINE_LAMBDA {
      if (k < count_) v[k()] = cpu::load<Lane<Bits>>(static_cast<const Lane<Bits>*>(from) + k);
    });
    return v;
  }

  // A partial vector is stored in pieces, because AVX2's masked store is very slow
  // on older AMD cores.
  template <class Bits>
  GRADOPS_INLINE void store_bits(void* to, Bits v) const {
    if (count_ == kLanes<V>) [[likely]] {
      cpu::store(to, v);
    } else {
      store_pieces(static_cast<Lane<Bits>*>(to), v);
    }
  }

  // Stores half the vector, then a quarter, and so on, for each bit that is set in the count.
  template <class Bits>
  GRADOPS_INLINE void store_pieces(Lane<Bits>* to, Bits v) const {
    constexpr int kHalf = kLanes<Bits> / 2;
    if constexpr (kHalf == 1) {
      if (count_ & 1) cpu::store(to, v[0]);
    } else {
      auto rest = half<0>(v);
      if (count_ & kHalf) {
        cpu::store(to, rest);
        to += kHalf;
        rest = half<1>(v);
      }
      store_pieces(to, rest);
    }
  }
#endif

  int count_;
};

// Masked loads of lanes [begin, end) of a V, for a vector that may hang over either end of a row.
// The other lanes load as zeros, and their memory is never touched.
template <class V>
class LaneRange {
 public:
  GRADOPS_INLINE LaneRange(int64_t begin, int64_t end) {
    const int first = lesser(greater(begin, 0), kLanes<V>),
              last = lesser(greater(end, 0), kLanes<V>);
#if defined(__AVX512F__)
    mask_ = ~(~0u << last) & ~0u << first;
#elif defined(__AVX2__)
    const auto lane = Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} / int{sizeof(Lane<V>) / 4};
    mask_ = __m256i((lane >= first) & (lane < last));
#else
    first_ = first;
    last_ = last;
#endif
  }

  GRADOPS_INLINE V load(const Lane<V>* from) const {
#if defined(__AVX512F__)
    if constexpr (sizeof(Lane<V>) == 8) {
      return _mm512_maskz_loadu_pd(mask_, from);
    } else {
      return _mm512_maskz_loadu_ps(mask_, from);
    }
#elif defined(__AVX2__)
    return V(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask_));
#else
    return first_ == 0 && last_ == kLanes<V> ? cpu::load<V>(from) : load_some(from, first_, last_);
#endif
  }

 private:
#if defined(__AVX512F__)
  __mmask16 mask_;
#elif defined(__AVX2__)
  __m256i mask_;
#else
  [[gnu::noinline]] static V load_some(const Lane<V>* from, int first, int last) {
    V v{};
    for (int lane = first; lane < last; ++lane) v[lane] = from[lane];
    return v;
  }

  int first_, last_;
#endif
};

// Sums the lanes pairwise.
template <class V>
GRADOPS_INLINE Lane<V> lane_sum(V v) {
  if constexpr (kLanes<V> == 2) {
    return v[0] + v[1];
  } else {
    using Half = Vec<Lane<V>, kLanes<V> / 2>;
    return lane_sum(load<Half>(&v) + load<Half>(reinterpret_cast<const char*>(&v) + sizeof(Half)));
  }
}

// Lane k is from a if bit `Bit` of k is clear, and otherwise from b. `Flip` takes its partner.
template <int Bit, int Flip, int Lanes>
constexpr int alternating(int k) {
  return (k ^ Flip * Bit) + (k & Bit ? Lanes : 0);
}

// Lane k of the result is the sum of the lanes of sums[k]. N is a power of two, up to the lanes.
template <int Bit = 1, class V, int N>
GRADOPS_INLINE auto lane_sums(const V (&sums)[N]) {
  if constexpr (N > 1) {
    V merged[N / 2];
    unroll<N / 2>([&](auto k) GRADOPS_INLINE_LAMBDA {
      const V a = sums[2 * k], b = sums[2 * k + 1];
      merged[k] = rearranged<alternating<Bit, 0, kLanes<V>>>(a, b) +
                  rearranged<alternating<Bit, 1, kLanes<V>>>(a, b);
    });
    return lane_sums<2 * Bit>(merged);
  } else if constexpr (kLanes<V> > Bit) {
    const decltype(half<0>(sums[0])) folded[] = {half<0>(sums[0]) + half<1>(sums[0])};
    return lane_sums<Bit>(folded);
  } else {
    return sums[0];
  }
}

// Calls f(start, Prefix<V>) for each vector of a row.
template <class V, class F>
GRADOPS_INLINE void for_each_vector(int64_t length, F&& f) {
  for (int64_t start = 0; start < length; start += kLanes<V>) f(start, Prefix<V>(length - start));
}

// Like `for_each_vector`, but f is compiled twice so that whole vectors need no mask. That suits
// short loop bodies.
template <class V, class F>
GRADOPS_INLINE void for_each_vector_split(int64_t length, F&& f) {
  const int64_t whole = length & -kLanes<V>;
  for (int64_t start = 0; start < whole; start += kLanes<V>) f(start, Prefix<V>(kLanes<V>));
  if (whole < length) f(whole, Prefix<V>(length & (kLanes<V> - 1)));
}

// Calls f(V{}) for the vector V in which rows of `dtype` and `length` accumulate. Short rows take
// half an AVX-512 register, which runs at twice the rate on many cores.
template <class F>
void dispatch_vector(DType dtype, int64_t length, F&& f) {
  using Short = std::conditional_t<kVectorBytes == 64, Vec<float, 8>, Vec<float>>;
  if (dtype == DType::kFloat64) {
    f(Vec<double>{});
  } else if (kVectorBytes == 64 && length <= 8) {
    f(Short{});
  } else {
    f(Vec<float>{});
  }
}

}  // namespace gradops::cpu
