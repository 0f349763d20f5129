// Convolution on the CPU, for any geometry, dtype and strides, as implicit matrix products.
//
// A task packs a padded patch of its source, small enough for the L2 cache, and hands cpu/gemm.h
// two tables of offsets into it: where each pixel's window starts, and where each tap lies. plan.h
// decides what the vector lanes hold, and when a cheaper form of that product applies.
#pragma once

#include <gradops/conv/problem.h>

namespace gradops::conv {

void write_output(const Convolution& p);

// For zero padding only.
void write_input(const Convolution& p);

void write_weight(const Convolution& p);

// The L2 norm of each set's weight gradient, in the accumulator's type. `p.weight` has no data.
void write_weight_norms(const Convolution& p, const View<1>& norms);

}  // namespace gradops::conv
