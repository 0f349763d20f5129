// Convolution on the CPU, for any geometry, dtype and strides. Each call chooses one of four
// families of kernels, in packages/utils/csrc/conv:
//
//   planes.h      depthwise convolutions of contiguous tensors, in place
//   streamed.h    dense layers whose weights outweigh their pixels, and bfloat16 ones in pairs
//   pointwise.h   channels-last 1x1 convolutions whose weights stay in the cache
//   general.h     everything else, as implicit matrix products over packed patches
#pragma once

#include <gradops/conv/fusion.h>
#include <gradops/conv/problem.h>

namespace gradops::conv {

// Writes `p.output`, with the fusion's scale, residual and ReLU.
void write_output(const Convolution& p, const Fusion& fusion = {});

// Writes `p.input`: the input gradient, or a transposed convolution. The padding must be zeros.
void write_input(const Convolution& p, const Fusion& fusion = {});

// Writes the weight gradient of each set to `p.weight`, which may have the accumulator's type.
void write_weight(const Convolution& p, const Fusion& fusion = {});

// Writes the L2 norm of each set's weight gradient, in the accumulator's type.
// `p.weight` has no data.
void write_weight_norms(const Convolution& p, const View<1>& norms);

// The results of a layer's backward pass. Those that are not wanted have no data.
struct Gradients {
  View<5> input{};     // Dense and channels-last.
  View<5> weight{};    // The fusion's scale is left out of it. It may have the accumulator's type.
  View<1> bias{};      // In the accumulator's type.
  View<5> residual{};  // Dense and channels-last.

  bool any() const { return input.data || weight.data || bias.data || residual.data; }
};

// Whether `write_gradients` takes this layer. It does not depend on which gradients are wanted.
bool has_fused_backward(const Convolution& p, const Fusion& fusion);

// Writes several gradients in one pass over the output's gradient, `p.output`. A gradient
// does not depend on which others are wanted. `p` has no bias, and `fusion` has only a scale
// and a ReLU's output.
void write_gradients(const Convolution& p, const Fusion& fusion, Gradients gradients);

// How the engine multiplies. kStreamed and kPairs are those of streamed.h.
enum class Algorithm { kDirect, kWinograd, kStreamed, kPairs };

// The one for the output or, if `transposed`, the input, of a fusion with or without a scale. No
// data is read, so the views need only their sizes, and their channels' stride if that is 1.
Algorithm algorithm_of(const Convolution& p, bool scaled, bool transposed);

// Whether the shape suits Winograd's F(2x2, 3x3): a dense 3x3 kernel of stride 1, with enough
// channels to amortise the transforms of the features, and enough pixels for those of the weights.
// `transposed` asks about the input gradient. No data is read, so the views need only their sizes.
inline bool suits_winograd(const Convolution& p, bool transposed = false) {
  const auto is_dense = [](const Axis& axis, int64_t taps) {
    return axis.kernel == taps && axis.stride == 1 && (taps == 1 || axis.dilation == 1);
  };
  const auto size = [&](const Axis& axis) { return transposed ? axis.input : axis.output; };
  const auto& [depth, rows, columns] = p.axis;
  const double pixels = double(p.set_size()) * size(depth) * size(rows) * size(columns);
  return is_dense(depth, 1) && is_dense(rows, 3) && is_dense(columns, 3) &&
         lesser(size(rows), size(columns)) >= 6 && pixels >= (p.sets > 1 ? 64 : 256) &&
         lesser(p.group_inputs(), p.group_outputs()) >= 16;
}

}  // namespace gradops::conv
