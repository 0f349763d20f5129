// bfloat16 operands for the dot products of cpu/gemm.h. Two successive terms share a 32-bit word,
// the first in its low half. A word is typed as a float32, so that every copy can move it.
#pragma once

#include <optional>

#include "blocked.h"

namespace gradops::conv {

// Views a bfloat16 tensor as words, if its strides already pair it along `dim`.
std::optional<Blocked> as_pairs(const Blocked& tensor, Dim dim);

// Joins a dense matrix of widened bfloat16 values into the first half of its memory. Each even row
// pairs with the next. `columns` is 1, or a whole number of vectors.
void join_pairs(float* matrix, int64_t rows, int64_t columns);

// Whether both halves of each word are zero, or from 2^-56 to below 2^40 in magnitude. Every sum
// of their products is then a multiple of 2^-126, so the dot products flush nothing to zero, and
// is far from the overflow that they would not report.
bool are_moderate(const float* words, int64_t count);

}  // namespace gradops::conv
