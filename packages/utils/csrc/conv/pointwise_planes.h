// 1x1 convolutions of planar tensors. Each sample is a product of the weights with a (channels,
// pixels) matrix. With pixels in the lanes, neither tensor needs the general kernels' transposes.
#pragma once

#include <gradops/conv/problem.h>

namespace gradops::conv::pointwise {

// Whether the kernel applies, and should be the faster.
bool suits_planes(const Convolution& p, bool transposed);

// Writes the output or, if `transposed`, the input.
void write_planes(const Convolution& p, bool transposed);

}  // namespace gradops::conv::pointwise
