#include "stage.h"

#include <gradops/cpu/tile.h>

#include <algorithm>

namespace gradops::prodgrad {
namespace {

// In elements, how far ahead a stream of lines is prefetched.
constexpr int64_t kPrefetchDistance = 1024;

// A dimension of a copy, with its strides in the tensor and in the scratch.
struct Extent {
  int64_t size, stride, scratch_stride;
};

// Moves `outer` into `inner`, if it follows on both in the tensor and in the scratch.
void join(Extent& inner, Extent& outer) {
  if (outer.stride == inner.size * inner.stride &&
      outer.scratch_stride == inner.size * inner.scratch_stride) {
    inner.size *= std::exchange(outer.size, 1);
  }
}

// Copies a 4-D box between a tensor and the scratch, in which `columns` is contiguous.
template <bool ToScratch, class T>
void copy_box(View<1> corner, T* buffer, Extent columns, Extent loop, Extent planes, Extent rows) {
  if (columns.size == 1) columns.stride = 1;
  // The longest dimensions go innermost, except that `copy` can transpose adjacent planes.
  const auto is_adjacent = [&](Extent e) {
    return columns.stride != 1 && e.size > 1 && std::abs(e.stride) == 1;
  };
  if (loop.size > planes.size || is_adjacent(loop)) std::swap(loop, planes);
  if (is_adjacent(rows) || (planes.size > rows.size && !is_adjacent(planes))) {
    std::swap(planes, rows);
  }
  if (loop.size > rows.size) std::swap(loop, rows);

  View<4> view{corner.data,
               corner.dtype,
               {loop.size, planes.size, rows.size, columns.size},
               {loop.stride, planes.stride, rows.stride, columns.stride}};
  cpu::Tile<T> tile{buffer, planes.scratch_stride, rows.scratch_stride};
  if (planes.stride == -1) {
    view = view.slice(1, planes.size - 1, planes.size, -1);
    tile = {tile.at(planes.size - 1), -planes.scratch_stride, rows.scratch_stride};
  }
  for (int64_t k = 0; k < loop.size; ++k, tile.data += loop.scratch_stride) {
    if constexpr (ToScratch) {
      cpu::copy(view[k], tile);
    } else {
      cpu::copy(tile, view[k]);
    }
  }
}

// Covers a range with rectangles in the axis's two fastest dimensions. Calls f(index in the range,
// length, runs) for each.
template <class F>
void for_each_rectangle(const Axis& axis, Range range, F&& f) {
  if (axis.rank == 1) {
    if (range.count) f(0, range.count, 1);
    return;
  }
  const int64_t run = axis.dim[0].size, outer_size = axis.dim[1].size;
  for (int64_t index = 0; index < range.count;) {
    const int64_t at = range.first + index, left = range.count - index;
    const int64_t length = lesser(run - at % run, left);
    const int64_t runs = length == run ? lesser(left / run, outer_size - at / run % outer_size) : 1;
    f(index, length, runs);
    index += length * runs;
  }
}

bool is_one_run(const Axis& axis, Range range) {
  return axis.rank == 1 || range.first % axis.dim[0].size + range.count <= axis.dim[0].size;
}

int64_t second_stride(const Axis& axis, Operand operand) {
  return axis.rank > 1 ? axis.dim[1].stride[operand] : 0;
}

// An odd number of cache lines keeps the arrays out of each other's sets.
template <class T>
int64_t array_size(const Params& p, const Plan& plan, int operand) {
  if (!p.data[operand] || p.is_total(operand)) return 0;
  return round_up(plan.block_elements(), 128 / sizeof(T)) + 64 / sizeof(T);
}

int64_t totals_size(const Plan& plan) {
  return round_up((plan.slots(plan.largest_panel(), plan.segments) + 1) * kLanes, 16);
}

int64_t bounds_bytes(const Plan& plan) { return round_up((plan.segments + 1) * 8, 64); }

}  // namespace

template <class T>
int64_t Stage<T>::scratch_bytes(const Params& p, const Plan& plan) {
  int64_t size = 2 * totals_size(plan);
  for (int operand = 0; operand < kOperands; ++operand) size += array_size<T>(p, plan, operand);
  return bounds_bytes(plan) + size * sizeof(T);
}

template <class T>
Stage<T>::Stage(const Params& p, const Plan& plan, char* scratch)
    : p_(p),
      plan_(plan),
      bounds_(reinterpret_cast<int64_t*>(scratch)),
      totals_size_(totals_size(plan)) {
  buffers_[0] = reinterpret_cast<T*>(scratch + bounds_bytes(plan));
  for (int k = 0; k < kOperands; ++k) buffers_[k + 1] = buffers_[k] + array_size<T>(p, plan, k);
  segments_.size = p.segments.count;
  segments_.rank = 1;
  segments_.dim[0] = p.segments.totals;
}

template <class T>
Matrix<T> Stage<T>::scratch_matrix(Operand operand, Panel panel, Range steps) const {
  // Rows that have no gaps in the tensor get none here, so that they are copied as one.
  const bool is_total = p_.is_total(operand);
  const bool is_dense = !is_total && p_.steps.dim[0].stride[operand] == panel.lines;
  const int64_t width = plan_.along ? steps.count : round_up(panel.lines, is_dense ? 1 : kLanes);
  // Lines keep the tensor's order for the same reason.
  if (plan_.along && !is_total && second_stride(p_.lines, operand) == 1) {
    return {scratch(operand), width * panel.planes, width, 0};
  }
  return {is_total ? totals(operand) : scratch(operand), width,
          width * (plan_.along ? panel.lines : steps.count), 0};
}

template <class T>
Matrix<T> Stage<T>::locate(Operand operand, const Region& block, int next_block) const {
  const Panel panel = block.panel;
  const Range steps = block.steps;
  Matrix<T> staged = scratch_matrix(operand, panel, steps);
  if (!is_one_run(p_.steps, steps)) return staged;

  const int64_t line_stride = p_.lines.dim[0].stride[operand];
  const int64_t step_stride = p_.steps.dim[0].stride[operand];
  const bool is_in_place =
      p_.dtype[operand] == kDTypeOf<T> && (plan_.along ? step_stride : line_stride) == 1;

  const auto offset = [&](int64_t line, int64_t step) {
    return p_.lines.offset(line, operand) + p_.steps.offset(step, operand);
  };
  if (p_.is_segmented() && !next_block) next_block = 1;
  const bool is_stream = plan_.along && is_in_place && panel.planes == 1;
  const int64_t lines_ahead =
      is_stream ? 1 + kPrefetchDistance / (steps.count + 1) : panel.lines * panel.planes;
  const int64_t here = offset(panel.first, steps.first);
  const int64_t next = next_block
                           ? offset(panel.first, greater(steps.first + next_block * steps.count, 0))
                           : offset(panel.first + lines_ahead, steps.first);
  if (is_in_place) {
    return {static_cast<T*>(p_.data[operand]) + here, plan_.along ? line_stride : step_stride,
            second_stride(p_.lines, operand), next - here};
  }
  // While the microkernel reads the scratch, its prefetches are aimed at the tensor: at consecutive
  // addresses from where the next block begins.
  const int64_t lowest = next + (step_stride < 0 ? (steps.count - 1) * step_stride : 0);
  const uintptr_t address = uintptr_t(p_.data[operand]) + lowest * size_of(p_.dtype[operand]);
  staged.ahead = int64_t(address - uintptr_t(staged.data)) / int64_t{sizeof(T)};
  return staged;
}

template <class T>
template <bool ToScratch>
void Stage<T>::transfer(Operand operand, Panel panel, const Axis& axis, Range steps) const {
  const bool along = plan_.along;
  const Matrix<T> matrix = scratch_matrix(operand, panel, steps);
  const View<1> tensor{p_.data[operand], p_.dtype[operand], {}, {1}};
  Extent planes{panel.planes, second_stride(p_.lines, operand), matrix.plane_stride};
  Extent lines{panel.lines, p_.lines.dim[0].stride[operand], along ? matrix.stride : 1};
  if (along) {
    join(lines, planes);
    join(planes, lines);
  }

  for_each_rectangle(axis, steps, [&](int64_t index, int64_t length, int64_t count) {
    const Extent run{length, axis.dim[0].stride[operand], along ? 1 : matrix.stride};
    const Extent runs{count, second_stride(axis, operand), length * run.scratch_stride};
    const int64_t offset =
        p_.lines.offset(panel.first, operand) + axis.offset(steps.first + index, operand);
    copy_box<ToScratch>(tensor.slice(0, offset, 1), matrix.data + index * run.scratch_stride,
                        along ? run : lines, planes, runs, along ? lines : run);
  });
}

template <class T>
Matrix<T> Stage<T>::read(Operand operand, const Region& block, int next_block) const {
  const Matrix<T> matrix = locate(operand, block, next_block);
  if (matrix.data == scratch(operand)) {
    transfer<true>(operand, block.panel, p_.steps, block.steps);
  }
  return matrix;
}

template <class T>
Matrix<T> Stage<T>::open(const Region& block, int next_block) const {
  return locate(p_.result(), block, next_block);
}

template <class T>
void Stage<T>::commit(const Region& block) const {
  transfer<false>(p_.result(), block.panel, p_.steps, block.steps);
}

template <class T>
void Stage<T>::write_empty_result(const Region& block) const {
  std::fill_n(scratch(p_.result()), plan_.block_elements(), p_.empty_result());
  commit(block);
}

template <class T>
const int64_t* Stage<T>::bounds(const Region& block) const {
  bounds_[0] = 0;
  for (int64_t k = 1; k < block.segments.count; ++k) {
    bounds_[k] = p_.segments.bound(block.segments.first + k) - block.steps.first;
  }
  bounds_[block.segments.count] = block.steps.count;
  return bounds_;
}

template <class T>
const T* Stage<T>::read_totals(Operand operand, const Region& region, T if_null) const {
  const auto [panel, _, segments] = region;
  T* const buffer = totals(operand);
  // The lanes past the last line are loaded too, so they must be initialised.
  if (!p_.data[operand] || (!plan_.along && panel.lines % kLanes)) {
    std::fill_n(buffer, panel.planes * scratch_matrix(operand, panel, segments).plane_stride,
                if_null);
  }
  if (p_.data[operand]) transfer<true>(operand, panel, segments_, segments);
  return buffer;
}

template <class T>
void Stage<T>::write_totals(const Region& region) const {
  transfer<false>(kOutput, region.panel, segments_, region.segments);
}

template <class T>
Matrix<T> Stage<T>::open_totals(const Region& region) const {
  if (p_.dtype[kOutput] != kDTypeOf<T> || p_.lines.dim[0].stride[kOutput] != 1) {
    return scratch_matrix(kOutput, region.panel, region.segments);
  }
  return {static_cast<T*>(p_.data[kOutput]) + p_.lines.offset(region.panel.first, kOutput), 0,
          second_stride(p_.lines, kOutput), 0};
}

template class Stage<float>;
template class Stage<double>;

}  // namespace gradops::prodgrad
