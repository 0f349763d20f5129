// A matrix product whose operands are found through tables of offsets:
//
//   c[row.c + n] = sum over terms of a[row.a + term.a] * b[term.b + n]
//
// With pixels for rows and taps for terms, `a` is a convolution's patch matrix, which is never
// built. With the two swapped, the product is its weight gradient.
#pragma once

#include <gradops/cpu/epilogue.h>
#include <gradops/cpu/prefetcher.h>

#include <cmath>
#include <span>

namespace gradops::cpu {

// The offsets of one row of the product, in `a` and in `c`.
struct Row {
  int64_t a, c;
};

// The offsets of one term of its sums, in `a` and in `b`.
struct Term {
  int64_t a, b;
};

constexpr int64_t lanes_of(DType dtype) { return kVectorBytes / size_of(dtype); }

// The microkernel keeps the sums of a panel of columns in registers. This is the width in vectors
// of every panel but the last.
constexpr int64_t panel_vectors(int64_t vectors) {
  return even_part(vectors, kVectorRegisters == 32 ? 4 : 2);
}

// Returns how many terms of a sum of `terms` may be added in one run. That leaves room in the
// accuracy bound for adding up the runs, sqrt(terms) at a time, and then those subtotals.
inline int64_t longest_run(double terms) { return greater(96, 5 * std::sqrt(terms)); }

// What the elements of `a` are.
enum class Elements {
  kScalars,
  kVectors,  // Each lane is a product of its own.
  // Like the lanes of `b`, each is two bfloat16 terms in place of a float32. Subnormal terms and
  // sums count as zero, and no range flag is raised.
  kPairs,
};

// Whether this processor takes Elements::kPairs, and multiplies them twice as fast as float32.
bool multiplies_pairs();

struct Product {
  DType dtype;  // float32 or float64.
  const void* a;
  const void* b;
  void* c;
  std::span<const Row> rows;
  std::span<const Term> terms;
  int64_t vectors;  // The number of columns, in vectors. `b` and the bias hold whole vectors.
  int64_t run;      // The most terms to add in one run. See longest_run.

  Elements elements = Elements::kScalars;
  // The stride between panels of `b`, or 0 if they lie side by side.
  int64_t panel_stride = 0;
  // Whether to add the sums to what `c` holds, in place of any bias and residual.
  bool accumulate = false;
  Epilogue epilogue{};
  // If not 0, rows of `c` and the residual end after this many lanes of their last vector.
  int tail = 0;
  // Whether to write `c` with non-temporal stores. They need aligned rows, and
  // sums of a single run.
  bool non_temporal = false;
};

void multiply(const Product& product, Prefetcher& prefetcher);

}  // namespace gradops::cpu
