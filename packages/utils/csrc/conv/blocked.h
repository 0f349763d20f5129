// The engine's view of a tensor, with its groups in blocks, and the scratch buffers that tensors
// are packed into.
#pragma once

#include <gradops/conv/fusion.h>
#include <gradops/cpu/prefetcher.h>
#include <gradops/cpu/runtime.h>

#include <initializer_list>
#include <vector>

#include "stencil.h"

namespace gradops::conv {

// A block is the set of groups that one product computes: a single group, or as many as a vector
// has lanes. The dimensions are
//
//   features:  block, group of the block, channel of the group, then the stencil's four axes
//   weights:   block, group of the block, target channel, source channel, then three of taps
using Blocked = View<7>;
enum Dim { kBlock, kGroup, kChannel, kBatch, kDepth, kHeight, kWidth };
inline constexpr Dim kSourceChannel = kBatch;

// The last block may reach past the tensor's groups. The copies below take care of that.
Blocked blocked_features(const View<5>& features, int64_t groups, int64_t block_groups);
Blocked blocked_weights(const View<5>& weights, int64_t groups, int64_t block_groups);

inline Index extent_of(const Blocked& features) {
  return per_axis([&](int axis) { return features.size[kBatch + axis]; });
}

inline Index axis_strides(const Blocked& features) {
  return per_axis([&](int axis) { return features.stride[kBatch + axis]; });
}

// Takes `extent` indices of each axis, `step` apart, from `first` on.
Blocked slice_axes(Blocked features, const Index& first, const Index& extent,
                   const Index& step = {1, 1, 1, 1});

// The part of a target that a box writes.
Blocked targets_of(const Stencil& stencil, const Box& box, const Blocked& target);

// The weights as an input gradient sees them.
inline Blocked with_channels_swapped(Blocked weights) {
  std::swap(weights.size[kChannel], weights.size[kSourceChannel]);
  std::swap(weights.stride[kChannel], weights.stride[kSourceChannel]);
  return weights;
}

// The address `offset` elements into a view.
inline char* address(const Blocked& view, int64_t offset) {
  return static_cast<char*>(view.data) + offset * size_of(view.dtype);
}

// Whether one channel of successive pixels falls in only a few of the cache's sets.
inline bool has_cache_conflicts(const Blocked& features) {
  return features.stride[kWidth] * size_of(features.dtype) % (8 * cpu::kCacheLine) == 0;
}

// The share of the lanes that hold something, when `used` values are spread over whole vectors.
inline double filled(int64_t used, int64_t lanes) { return double(used) / round_up(used, lanes); }

// Torch's convolution holds a copy of the weights, and its layers about one more tensor of
// features.
inline int64_t scratch_per_worker(const Convolution& p, int64_t workers, double spent = 0) {
  const double elements = (double(p.input.numel()) + p.output.numel()) / 2 + p.weight.numel();
  return cpu::scratch_per_worker(workers,
                                 elements * size_of(accumulator_of(p.input.dtype)) - spent);
}

// Scratch for each worker, in the accumulator's type.
class Buffer {
 public:
  // The buffer has the sizes of `shape`, and `order` lists its dimensions from the innermost. The
  // strides of those in `padded` grow by a cache line if they would cause cache conflicts.
  Buffer(const Blocked& shape, std::initializer_list<Dim> order, int64_t workers,
         std::initializer_list<Dim> padded = {});

  const Blocked& layout() const { return layout_; }
  int64_t elements() const { return elements_; }

  Blocked operator[](int64_t worker) const {
    Blocked view = layout_;
    view.data = memory_[worker];
    return view;
  }

 private:
  int64_t lay_out(std::initializer_list<Dim> order, std::initializer_list<Dim> padded);

  Blocked layout_;
  int64_t elements_;
  cpu::Scratch<char> memory_;
};

// These copy the first `groups` groups, converting the dtype. `tensor` gives the other sizes.
void pack(const Blocked& tensor, const Blocked& buffer, int64_t groups);
void unpack(const Blocked& buffer, const Blocked& tensor, int64_t groups);

// Like `pack`, through the prologue if there is one.
void pack(const Blocked& tensor, const Blocked& buffer, int64_t groups, const Prologue* prologue);

// These update `buffer` elementwise. `tensor` holds the factors or the ReLU's output, and is
// indexed as in `pack`.
void multiply_by(const Blocked& tensor, const Blocked& buffer, int64_t groups);
void apply_relu_backward(const Blocked& tensor, const Blocked& buffer, int64_t groups);

void clear(const Blocked& buffer);

// Whether any element is zero. The buffer's blocks must have one group each.
bool has_zero(const Blocked& buffer);

// Sums over the first `groups` groups, in float64, where the square of a float32 cannot overflow.
double sum_of_squares(const Blocked& buffer, int64_t groups);

// Returns the byte offset of about one element in each of the tensor's cache
// lines, in memory order.
std::vector<int64_t> cache_lines(const Blocked& tensor);

}  // namespace gradops::conv
