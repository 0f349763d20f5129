// How the kernels of streamed.h cut a layer, so that a patch, a piece of the weights and a tile of
// sums share the L2 cache. Sources and targets are those of plan.h.
#pragma once

#include <gradops/cpu/gemm.h>

#include "blocked.h"

namespace gradops::conv::streamed {

inline constexpr int64_t kMaxTaps = 27;

// The source pixels that a box reads, without any padding.
struct Reach {
  Index first, extent, step;
};

struct Steps {
  int64_t first, count;
};

// The steps of a box along one axis at which a tap has both a source and a target.
Steps unpadded_steps(const AxisMap& map, int64_t tap, const Box& box, int axis);

struct Plan {
  Plan(const Convolution& p, const Fusion& fusion, bool transposed, bool in_pairs);

  bool transposed, in_pairs;
  Stencil stencil;
  // Each group is a block. The weights have the target channels first.
  Blocked source, target, relu_output, residual, weights;
  // Multiplies the weights of an input gradient, and has their shape. An output's is in its
  // epilogue.
  Blocked scale;
  int64_t workers;
  int64_t slice_channels;  // Of the source.
  Boxes boxes;
  int64_t task_channels, panel_channels;  // Of the target, in whole vectors.

  int64_t groups() const { return source.size[kBlock]; }
  int64_t sources() const { return source.size[kChannel]; }
  int64_t targets() const { return target.size[kChannel]; }
  int64_t taps() const { return stencil[1].taps * stencil[2].taps * stencil[3].taps; }

  Reach reach(const Box& box) const;
  // The most pixels that any box reads, and writes.
  int64_t patch_pixels() const;
  int64_t tile_pixels() const;
};

}  // namespace gradops::conv::streamed
