// Copies and elementwise updates between seven-dimensional views. A LoopNest merges the dimensions
// that it can, three of those left go to a copy of cpu/tile.h, and the rest are plain loops.
#include "blocked.h"

#include <gradops/core/relu.h>
#include <gradops/core/sum.h>
#include <gradops/cpu/prefetcher.h>
#include <gradops/cpu/tile.h>

#include <algorithm>

#include "prologue.h"

namespace gradops::conv {
namespace {

using cpu::kCacheLine;

// One loop of a copy: its length, and its strides in the tensor and in the buffer.
struct Loop {
  int64_t size = 1, tensor = 0, buffer = 0;
};

// The loops of a copy, merged into as few as possible, and ordered from the buffer's innermost.
class LoopNest {
 public:
  LoopNest(const Blocked& tensor, const Blocked& buffer) {
    Loop all[7];
    for (int dim = 0; dim < 7; ++dim) {
      all[dim] = {tensor.size[dim], tensor.stride[dim], buffer.stride[dim]};
    }
    std::ranges::sort(all, {}, &Loop::buffer);
    for (const Loop& loop : all) {
      if (loop.size == 1) continue;
      Loop* const inner = count_ ? &loops_[count_ - 1] : nullptr;
      if (inner && loop.tensor == inner->size * inner->tensor &&
          loop.buffer == inner->size * inner->buffer) {
        inner->size *= loop.size;
      } else {
        loops_[count_++] = loop;
      }
    }
  }

  // Removes and returns the innermost loop that `wanted` accepts, or else returns
  // a loop of length 1.
  template <class F>
  Loop take(F&& wanted) {
    Loop *const end = loops_ + count_, *const found = std::find_if(loops_, end, wanted);
    if (found == end) return {};
    std::rotate(found, found + 1, end);
    return loops_[--count_];
  }

  Loop take_long() {
    const Loop loop = take([](const Loop& loop) { return loop.size >= 8; });
    return loop.size > 1 ? loop : take([](const Loop&) { return true; });
  }

  // Calls f(tensor offset, buffer offset) for each iteration of the loops that remain.
  template <class F>
  void run(F&& f) const {
    int64_t turn[7] = {}, tensor = 0, buffer = 0;
    for (int level = 0;; level = 0) {
      f(tensor, buffer);
      for (; level < count_ && ++turn[level] == loops_[level].size; turn[level++] = 0) {
        tensor -= (turn[level] - 1) * loops_[level].tensor;
        buffer -= (turn[level] - 1) * loops_[level].buffer;
      }
      if (level == count_) return;
      tensor += loops_[level].tensor;
      buffer += loops_[level].buffer;
    }
  }

 private:
  Loop loops_[7];
  int count_ = 0;
};

// Calls f(view, tile) for three-dimensional parts, arranged for the fast paths of cpu/tile.h.
template <class F>
void for_each_tile(const Blocked& tensor, const Blocked& buffer, F&& f) {
  if (tensor.numel() == 0) return;
  LoopNest nest(tensor, buffer);
  const Loop columns = nest.take([](const Loop& loop) { return loop.buffer == 1; });
  const bool is_straight = columns.tensor == 1 || columns.size == 1;
  Loop planes = nest.take([&](const Loop& loop) { return !is_straight && loop.tensor == 1; });
  Loop rows = nest.take([&](const Loop& loop) {
    return planes.size > 1 && loop.tensor == planes.size && columns.tensor > planes.size;
  });
  if (rows.size == 1) rows = nest.take_long();
  if (planes.size == 1) planes = nest.take([](const Loop&) { return true; });

  dispatch_accumulator(buffer.dtype, [&]<class Acc>(Acc) {
    nest.run([&](int64_t in_tensor, int64_t in_buffer) {
      f(View<3>{address(tensor, in_tensor),
                tensor.dtype,
                {planes.size, rows.size, columns.size},
                {planes.tensor, rows.tensor, columns.size == 1 ? 1 : columns.tensor}},
        cpu::Tile<Acc>{buffer.at<Acc>() + in_buffer, planes.buffer, rows.buffer});
    });
  });
}

// Covers only the first `groups` groups: the whole blocks, and then part of the next.
template <class F>
void for_each_tile(const Blocked& tensor, const Blocked& buffer, int64_t groups, F&& f) {
  const int64_t whole = groups / tensor.size[kGroup], rest = groups % tensor.size[kGroup];
  for_each_tile(tensor.slice(kBlock, 0, whole), buffer, f);
  if (!rest) return;
  for_each_tile(tensor.slice(kBlock, whole, 1).slice(kGroup, 0, rest),
                buffer.slice(kBlock, whole, 1), f);
}

// Sets cell = f(cell, element) throughout the tile, for a view whose rows are cheap to load.
template <class Acc, class F>
void combine_rows(const View<3>& view, cpu::Tile<Acc> tile, F f) {
  dispatch_within<Acc>(view.dtype, [&]<class T>(T) {
    const int64_t length = view.size[2], stride = view.stride[2];
    for (int64_t plane = 0; plane < view.size[0]; ++plane) {
      for (int64_t row = 0; row < view.size[1]; ++row) {
        const T* const element = view.at<T>(plane, row);
        Acc* const cell = tile.at(plane, row);
        cpu::for_each_vector_split<cpu::Vec<Acc>>(length, [&](int64_t k,
                                                              auto lanes) GRADOPS_INLINE_LAMBDA {
          lanes.store(cell + k, f(lanes.load(cell + k), lanes.load(element + k * stride, stride)));
        });
      }
    }
  });
}

// Like `combine_rows`, for any view. If that needs a transpose, it goes through
// the stack in blocks.
template <class Acc, class F>
void combine(const View<3>& view, cpu::Tile<Acc> tile, F f) {
  if (view.stride[2] <= 1 || view.stride[0] != 1) {
    combine_rows(view, tile, f);
    return;
  }
  constexpr int64_t kSide = 64;
  Acc block[kSide * kSide];
  const int64_t planes = lesser(view.size[0], kSide), columns = lesser(view.size[2], kSide);
  const Index step{1, planes, kSide * kSide / (planes * columns), columns};
  const auto blocks = [&](int axis) {
    return axis ? ceil_div(view.size[axis - 1], step[axis]) : 1;
  };
  for_each_index(per_axis(blocks), [&](Index at) {
    View<3> part = view;
    for (int dim = 0; dim < 3; ++dim) {
      at[dim + 1] *= step[dim + 1];
      const int64_t first = at[dim + 1];
      part = part.slice(dim, first, lesser(step[dim + 1], view.size[dim] - first));
    }
    cpu::copy(part, cpu::Tile<Acc>{block, columns, planes * columns});
    part = {block,
            kDTypeOf<Acc>,
            {part.size[0], part.size[1], part.size[2]},
            {columns, planes * columns, 1}};
    combine_rows(part, tile.from(at[1], at[2], at[3]), f);
  });
}

// Splits dimension `channels` into block, group and channel, and puts dimension `other` after them.
Blocked split(const View<5>& tensor, int channels, int other, int64_t groups, int64_t width) {
  const int64_t each = tensor.size[channels] / groups, step = tensor.stride[channels];
  return {tensor.data,
          tensor.dtype,
          {ceil_div(groups, width), width, each, tensor.size[other], tensor.size[2], tensor.size[3],
           tensor.size[4]},
          {width * each * step, each * step, step, tensor.stride[other], tensor.stride[2],
           tensor.stride[3], tensor.stride[4]}};
}

}  // namespace

Blocked blocked_features(const View<5>& features, int64_t groups, int64_t block_groups) {
  return split(features, 1, 0, groups, block_groups);
}

Blocked blocked_weights(const View<5>& weights, int64_t groups, int64_t block_groups) {
  return split(weights, 0, 1, groups, block_groups);
}

Blocked slice_axes(Blocked features, const Index& first, const Index& extent, const Index& step) {
  for (int axis = 0; axis < kAxes; ++axis) {
    features = features.slice(kBatch + axis, first[axis], extent[axis], step[axis]);
  }
  return features;
}

Blocked targets_of(const Stencil& stencil, const Box& box, const Blocked& target) {
  const Index first = per_axis([&](int axis) { return box.first[axis] * stencil[axis].period; });
  const Index extent = per_axis([&](int axis) {
    return lesser(box.extent[axis] * stencil[axis].period, stencil[axis].targets - first[axis]);
  });
  return slice_axes(target, first, extent);
}

Buffer::Buffer(const Blocked& shape, std::initializer_list<Dim> order, int64_t workers,
               std::initializer_list<Dim> padded)
    : layout_(shape),
      elements_(lay_out(order, padded)),
      // A row of vectors may end past the last element.
      memory_(workers, workers ? elements_ * size_of(layout_.dtype) + cpu::kVectorBytes : 0) {}

int64_t Buffer::lay_out(std::initializer_list<Dim> order, std::initializer_list<Dim> padded) {
  layout_.dtype = accumulator_of(layout_.dtype);
  const int64_t line = kCacheLine / size_of(layout_.dtype);
  int64_t stride = 1;
  for (const Dim dim : order) {
    if (std::ranges::count(padded, dim) && stride % (4 * line) == 0) stride += line;
    layout_.stride[dim] = stride;
    if (stride > (int64_t{1} << 56) / layout_.size[dim]) throw std::bad_alloc();
    stride *= layout_.size[dim];
  }
  return stride;
}

void pack(const Blocked& tensor, const Blocked& buffer, int64_t groups) {
  for_each_tile(tensor, buffer, groups, [](const View<3>& view, auto tile) { copy(view, tile); });
}

void pack(const Blocked& tensor, const Blocked& buffer, int64_t groups, const Prologue* prologue) {
  if (!prologue) return pack(tensor, buffer, groups);
  for_each_tile(tensor, buffer, groups, [&]<class Acc>(const View<3>& view, cpu::Tile<Acc> tile) {
    if constexpr (std::is_same_v<Acc, float>) copy_through(*prologue, view, tile);
  });
}

void unpack(const Blocked& buffer, const Blocked& tensor, int64_t groups) {
  for_each_tile(tensor, buffer, groups, [](const View<3>& view, auto tile) { copy(tile, view); });
}

void multiply_by(const Blocked& tensor, const Blocked& buffer, int64_t groups) {
  for_each_tile(tensor, buffer, groups, [](const View<3>& view, auto tile) {
    combine(view, tile, [](auto cell, auto factor) { return cell * factor; });
  });
}

void apply_relu_backward(const Blocked& tensor, const Blocked& buffer, int64_t groups) {
  for_each_tile(tensor, buffer, groups, [](const View<3>& view, auto tile) {
    combine(view, tile, [](auto cell, auto y) { return relu_backward(cell, y); });
  });
}

bool has_zero(const Blocked& buffer) {
  bool found = false;
  for_each_tile(buffer, buffer, [&]<class Acc>(const View<3>& view, cpu::Tile<Acc> tile) {
    using V = cpu::Vec<Acc>;
    V ones{};
    for (int64_t plane = 0; plane < view.size[0]; ++plane) {
      for (int64_t row = 0; row < view.size[1]; ++row) {
        const Acc* const cells = tile.at(plane, row);
        int64_t k = 0;
        for (; k + cpu::kLanes<V> <= view.size[2]; k += cpu::kLanes<V>) {
          ones = cpu::load<V>(cells + k) == 0 ? V{} + 1 : ones;
        }
        for (; k < view.size[2]; ++k) found |= cells[k] == 0;
      }
    }
    found |= cpu::lane_sum(ones) > 0;
  });
  return found;
}

double sum_of_squares(const Blocked& buffer, int64_t groups) {
  using V = cpu::Vec<double>;
  constexpr int kSums = 4;  // Independent sums hide the latency of an addition.
  Sums<V, kSums> sums;
  for_each_tile(buffer, buffer, groups, [&](const View<3>& view, auto tile) {
    Sums<V, kSums> local = sums;
    for (int64_t plane = 0; plane < view.size[0]; ++plane) {
      for (int64_t row = 0; row < view.size[1]; ++row) {
        for (int64_t first = 0; first < view.size[2]; first += kSums * cpu::kLanes<V>) {
          cpu::unroll<kSums>([&](auto k) GRADOPS_INLINE_LAMBDA {
            const int64_t column = first + k * cpu::kLanes<V>;
            if (column >= view.size[2]) return;
            const V x = cpu::Prefix<V>(view.size[2] - column).load(tile.at(plane, row, column));
            local.run[k] += x * x;
          });
          local.next();
        }
      }
    }
    sums = local;
  });
  return cpu::lane_sum((sums.total(0) + sums.total(1)) + (sums.total(2) + sums.total(3)));
}

std::vector<int64_t> cache_lines(const Blocked& tensor) {
  std::vector<int64_t> lines;
  if (!tensor.data || tensor.numel() == 0) return lines;
  LoopNest nest(tensor, tensor);
  nest.take([](const Loop& loop) { return loop.tensor == 0; });
  const int64_t size = size_of(tensor.dtype);
  const Loop run = nest.take([&](const Loop& loop) { return loop.tensor * size <= kCacheLine; });
  const int64_t bytes = greater(run.size * run.tensor, 1) * size;
  nest.run([&](int64_t first, int64_t) {
    for (int64_t byte = 0; byte < bytes; byte += kCacheLine) lines.push_back(first * size + byte);
  });
  return lines;
}

void clear(const Blocked& buffer) {
  for_each_tile(buffer, buffer, []<class Acc>(const View<3>& view, cpu::Tile<Acc> tile) {
    for (int64_t plane = 0; plane < view.size[0]; ++plane) {
      for (int64_t row = 0; row < view.size[1]; ++row) {
        cpu::for_each_vector_split<cpu::Vec<Acc>>(view.size[2], [&](int64_t k, auto lanes) {
          lanes.store(tile.at(plane, row, k), cpu::Vec<Acc>{});
        });
      }
    }
  });
}

}  // namespace gradops::conv
