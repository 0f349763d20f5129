// The AVX-512 instructions that the CPU kernels name, written out for AVX2. Included ahead of each
// source of the AVX2 library, it makes that take the AVX-512 library's paths: its vector width, its
// blocking and its masks. The compiler splits plain arithmetic itself. This shows logic, not speed.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#define __AVX512F__ 1
#define GRADOPS_EMULATED_AVX512 1

namespace avx512 {

template <class Half>
struct Halves {
  Half low, high;
};

// Calls `f` on each half of `v`, and joins the results.
template <class Result, class Half, class V, class F>
Result by_halves(V v, F f) {
  const auto [low, high] = std::bit_cast<Halves<Half>>(v);
  return std::bit_cast<Result>(Halves{f(low), f(high)});
}

// Copies the lanes of the mask and touches no others. So ASan sees it, unlike a real masked access.
[[gnu::noinline]] inline void copy(void* to, const void* from, uint64_t mask, int lane_bytes) {
  while (mask) {
    const int first = std::countr_zero(mask), count = std::countr_one(mask >> first);
    memcpy(static_cast<char*>(to) + first * lane_bytes,
           static_cast<const char*>(from) + first * lane_bytes, count * lane_bytes);
    mask &= mask + (uint64_t{1} << first);
  }
}

template <class V>
V load(uint64_t mask, const void* from, int lane_bytes) {
  V v{};
  copy(&v, from, mask, lane_bytes);
  return v;
}

template <class V>
void store(void* to, uint64_t mask, V v) {
  copy(to, &v, mask, 1);
}

inline void stream(float* to, __m512 v) {
  if (reinterpret_cast<uintptr_t>(to) % sizeof v) __builtin_trap();
  memcpy(to, &v, sizeof v);
}

inline __m512d to_doubles(__m256 v) {
  return by_halves<__m512d, __m128>(v, [](__m128 half) { return _mm256_cvtps_pd(half); });
}

template <int Rounding>
[[gnu::noinline]] __m256 to_floats(__m512d v) {
  static_assert(Rounding == _MM_FROUND_NO_EXC);
  const unsigned flags = _mm_getcsr();
  asm volatile("" : "+m"(v));
  __m256 floats = __builtin_convertvector(v, __m256);
  asm volatile("" : "+m"(floats));
  _mm_setcsr(flags);
  return floats;
}

inline __m512 from_float16(__m256i v) {
  return by_halves<__m512, __m128i>(v, [](__m128i half) { return _mm256_cvtph_ps(half); });
}

template <int Rounding>
__m256i to_float16(__m512 v) {
  return by_halves<__m256i, __m256>(v, [](__m256 half) { return _mm256_cvtps_ph(half, Rounding); });
}

inline __m512i widened(__m256i v) {
  return by_halves<__m512i, __m128i>(v, [](__m128i half) { return _mm256_cvtepu16_epi32(half); });
}

// vdpbf16ps: adds the product of each pair's upper terms, then that of its lower ones. Subnormal
// terms and sums count as zero.
[[gnu::noinline]] inline __m512 multiply_pairs(__m512 a, __m512 b, __m512 sum) {
  const auto flushed = [](float x) { return std::abs(x) < FLT_MIN ? std::copysign(0.0f, x) : x; };
  for (int lane = 0; lane < 16; ++lane) {
    for (const int shift : {0, 16}) {
      const auto term = [&](float pair) {
        return flushed(std::bit_cast<float>(std::bit_cast<uint32_t>(pair) << shift & 0xffff0000));
      };
      sum[lane] = flushed(std::fma(term(a[lane]), term(b[lane]), flushed(sum[lane])));
    }
  }
  return sum;
}

// The kernels convert whole vectors, so no other mask is written out.
template <int Mask, class V>
V whole(V v) {
  static_assert(Mask == -1);
  return v;
}

}  // namespace avx512

// Without optimization, the compiler's own are macros.
#undef _mm512_maskz_cvt_roundpd_ps
#undef _mm512_maskz_cvtps_ph
#undef _mm512_maskz_slli_epi32

#define _mm_maskz_loadu_epi8(mask, from) avx512::load<__m128i>(mask, from, 1)
#define _mm256_maskz_loadu_epi8(mask, from) avx512::load<__m256i>(mask, from, 1)
#define _mm512_maskz_loadu_epi8(mask, from) avx512::load<__m512i>(mask, from, 1)
#define _mm512_maskz_loadu_ps(mask, from) avx512::load<__m512>(__mmask16(mask), from, 4)
#define _mm512_maskz_loadu_pd(mask, from) avx512::load<__m512d>(__mmask8(mask), from, 8)
#define _mm_mask_storeu_epi8 avx512::store
#define _mm256_mask_storeu_epi8 avx512::store
#define _mm512_mask_storeu_epi8 avx512::store
#define _mm512_stream_ps avx512::stream
#define _mm512_maskz_cvtps_pd(mask, v) avx512::whole<mask>(avx512::to_doubles(v))
#define _mm512_maskz_cvt_roundpd_ps(mask, v, rounding) \
  avx512::whole<mask>(avx512::to_floats<rounding>(v))
#define _mm512_maskz_cvtph_ps(mask, v) avx512::whole<mask>(avx512::from_float16(v))
#define _mm512_maskz_cvtps_ph(mask, v, rounding) \
  avx512::whole<mask>(avx512::to_float16<rounding>(v))
#define _mm512_maskz_cvtepu16_epi32(mask, v) avx512::whole<mask>(avx512::widened(v))
#define _mm512_maskz_slli_epi32(mask, v, bits) avx512::whole<mask>(__m512i(__v16su(v) << bits))
