// The lanewise product of gemm.h, where rows and terms both come in lines that advance through `a`
// alike. Then a window of registers slides along `a`, and one load serves a whole line of rows:
//
//   c[row.other + i * c_step] = sum over terms, and j < term.count, of
//                               a[row.a + term.a + (i + j) * a_step] * b[term.other + j * b_step]
//
// for each i < row.count. Every element is a vector.
#pragma once

#include <gradops/cpu/lookahead.h>

#include <span>

namespace gradops::cpu {

// Four windows, and short enough to be added in a row.
inline constexpr int64_t kLongestLine = 56;

struct Line {
  int64_t a, other, count;
  int64_t height;
};

struct Sliding {
  DType dtype;
  const void* a;
  const void* b;
  void* c;
  std::span<const Line> rows, terms;
  int64_t a_step, b_step, c_step;
  int64_t run;

  // `a` is taken for zero, and skipped, unless low <= row.height + term.height < high.
  int64_t low, high;
  bool accumulate = false;
  const void* bias = nullptr;
};

void multiply(const Sliding& product, Lookahead& ahead);

}  // namespace gradops::cpu
