// A Plan decides how the general kernels lay a convolution over vector lanes, the
// cache and the workers.
//
// A kernel reads a source and writes a target: the input and the output or, for the input gradient,
// the reverse. The weight gradient reads both. A task takes one box of pixels (stencil.h) for one
// chunk of blocks of groups (blocked.h), and for all or some of their channels.
#pragma once

#include <gradops/conv/engine.h>
#include <gradops/cpu/gemm.h>

#include "../cpu/slide_blocks.h"
#include "blocked.h"

namespace gradops::conv {

// What the lanes of a vector hold. A plan takes whichever wastes the fewest.
enum class Lanes {
  kChannels,  // A group's target channels: dense convolutions.
  kGroups,    // The same channel of several groups: depthwise and small-group ones.
  kPixels,    // Adjacent pixels: few groups of few target channels, as in a stem's input gradient.
};

// The tensor of a Convolution that a kernel writes.
enum class Result { kOutput, kInput, kWeight };

struct Plan {
  // It takes Winograd's algorithm only where that suits the layer, and otherwise direct products.
  Plan(const Convolution& p, Result result, const Fusion& fusion, Algorithm algorithm);

  bool for_weights;
  Stencil stencil;
  int64_t groups;
  DType dtype;  // The accumulator's type.
  Lanes lanes;
  Blocked source, target;
  // The fusion's tensors. `relu_output` masks the source or, for a weight gradient, the target.
  Blocked relu_output, residual;
  const Prologue* prologue;
  double terms;  // The average number of terms in a target element's sum.
  int64_t workers;
  int64_t scratch_bytes;  // What each worker may take.

  // A task takes a chunk of this many blocks.
  int64_t chunk_blocks;
  // A task takes at most this many of each group's channels. A weight gradient is cut by both.
  int64_t source_channels, target_channels;
  // Whether to pack the source as planes, which spares a transpose if it has them.
  bool planar;
  // Whether the products are those of cpu/slide.h, and whether they then take a chunk's blocks
  // together, as in cpu/slide_blocks.h.
  bool slides, joins_blocks;
  // Whether the products are those of winograd.h.
  bool winograd;
  // Whether the products read the source without packing a patch.
  bool source_in_place;
  // Whether the products write the target, or for a weight gradient read it, without a buffer.
  bool target_in_place;

  int64_t chunks() const { return ceil_div(source.size[kBlock], chunk_blocks); }
  int64_t groups_in(int64_t chunk) const;
  int64_t blocks_in(int64_t chunk) const { return ceil_div(groups_in(chunk), source.size[kGroup]); }
  Blocked chunk_of(const Blocked& tensor, int64_t chunk) const {
    return tensor.slice(kBlock, chunk * chunk_blocks, blocks_in(chunk));
  }

  cpu::Elements elements() const {
    return lanes == Lanes::kGroups ? cpu::Elements::kVectors : cpu::Elements::kScalars;
  }

  // These give the number of target channels in a vector, and of vectors that `channels` take.
  int64_t vector_channels() const;
  int64_t vectors(int64_t channels) const { return ceil_div(channels, vector_channels()); }
  // The target channels whose sums a microkernel keeps in registers.
  int64_t panel_channels() const;

  // Rounds an extent up to whole 2x2 tiles, if the plan is for Winograd.
  Index whole_tiles(const Index& extent) const {
    const int side = winograd ? 2 : 1;
    return {extent[0], extent[1], round_up(extent[2], side), round_up(extent[3], side)};
  }

  // Whether each pixel of `features` is a row of whole vectors, without a copy.
  bool has_whole_vectors(const Blocked& features) const;
  // Allocates each worker's buffer for that much of a chunk's target, unless the
  // target is in place.
  Buffer target_buffer(const Index& pixels) const;

  // Describes a chunk to cpu/slide_blocks.h. `other` is a box of the target, and `weights` is a
  // block of the weights or of their gradient.
  cpu::ChannelBlocks blocks(const Blocked& patch, const Blocked& other,
                            const Blocked& weights) const;

  // Chooses the boxes, for `repeats` tasks each.
  Boxes boxes(int64_t repeats) const;
};

// A task's parts of the source, of the target, and of the ReLU's output or the residual. The last
// is a piece of a weight gradient that is about to be written.
using Footprint = std::array<Blocked, 4>;

// Lists the cache lines of a typical footprint once, and from those makes the
// prefetcher of any task.
class PrefetchPlan {
 public:
  PrefetchPlan(const Plan& plan, int64_t tasks, const Footprint& typical);

  cpu::Prefetcher operator()(const Footprint& next) const {
    const auto region = [&](int k) { return cpu::Prefetcher::Region{next[k].data, lines_[k]}; };
    return {{region(0), region(1), region(2), region(3)}, work_};
  }

 private:
  std::vector<int64_t> lines_[4];
  double work_;
};

}  // namespace gradops::conv
