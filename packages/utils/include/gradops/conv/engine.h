// Convolution on the CPU, for any geometry, dtype and strides, as implicit matrix products.
//
// A task packs a padded patch of its source, small enough for the L2 cache, and hands cpu/gemm.h
// two tables of offsets into it: where each pixel's window starts, and where each tap lies. plan.h
// decides what the vector lanes hold, and when a cheaper form of that product applies.
#pragma once

#include <gradops/conv/fusion.h>
#include <gradops/conv/problem.h>

namespace gradops::conv {

void write_output(const Convolution& p, const Fusion& fusion = {});

// For zero padding only.
void write_input(const Convolution& p, const Fusion& fusion = {});

// `p.weight` may also have the accumulator's type, as a bias may.
void write_weight(const Convolution& p, const Fusion& fusion = {});

// The L2 norm of each set's weight gradient, in the accumulator's type. `p.weight` has no data.
void write_weight_norms(const Convolution& p, const View<1>& norms);

}  // namespace gradops::conv
