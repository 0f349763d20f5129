#include "stage.h"

#include <gradops/cpu/tile.h>

#include <algorithm>
#include <limits>

namespace gradops::prodgrad {
namespace {

// In elements, how far ahead a stream of lines is prefetched.
constexpr int64_t kLookahead = 1024;

// Calls f(index in the range, count, offset) for each run of the axis's fastest dimension.
template <class F>
void for_each_run(const Axis& axis, Range range, Operand operand, F&& f) {
  const int64_t size = axis.dim[0].size;
  int64_t room = axis.rank == 1 ? range.count : size - range.first % size;
  for (int64_t index = 0; index < range.count; index += room, room = size) {
    f(index, lesser(room, range.count - index), axis.offset(range.first + index, operand));
  }
}

bool is_one_run(const Axis& axis, Range range) {
  return axis.rank == 1 || range.first % axis.dim[0].size + range.count <= axis.dim[0].size;
}

// An odd number of cache lines keeps the arrays out of each other's sets.
template <class T>
int64_t array_size(const Plan& plan) {
  return round_up(plan.cells(), 128 / sizeof(T)) + 64 / sizeof(T);
}

int64_t bounds_bytes(const Plan& plan) { return round_up((plan.segments + 1) * 8, 64); }

}  // namespace

template <class T>
int64_t Stage<T>::scratch_bytes(const Plan& plan) {
  const int64_t totals = round_up((plan.slots(plan.lines, plan.segments) + 1) * kLanes, 16);
  return bounds_bytes(plan) + (kOperands * array_size<T>(plan) + totals) * sizeof(T);
}

template <class T>
Stage<T>::Stage(const Params& p, const Plan& plan, char* scratch)
    : p_(p),
      plan_(plan),
      bounds_(reinterpret_cast<int64_t*>(scratch)),
      cells_(reinterpret_cast<T*>(scratch + bounds_bytes(plan))),
      array_size_(array_size<T>(plan)) {
  segments_.size = p.segments.count;
  segments_.rank = 1;
  segments_.dim[0] = {p.segments.count, {}};
  segments_.dim[0].stride[kOutput] = p.segments.total_stride;
}

template <class T>
int64_t Stage<T>::width(Range lines, Range steps) const {
  return plan_.along ? steps.count : round_up(lines.count, kLanes);
}

template <class T>
Matrix<T> Stage<T>::locate(Operand operand, const Bundle& block, int onward) const {
  Matrix<T> staged{scratch(operand), width(block.lines, block.steps), 0};
  if (!is_one_run(p_.lines, block.lines) || !is_one_run(p_.steps, block.steps)) return staged;

  const int64_t line_stride = p_.lines.dim[0].stride[operand];
  const int64_t step_stride = p_.steps.dim[0].stride[operand];
  const auto offset = [&](int64_t line, int64_t step) {
    return p_.lines.offset(line, operand) + p_.steps.offset(step, operand);
  };
  if (p_.is_segmented() && !onward) onward = 1;
  const auto [lines, steps, _] = block;
  const int64_t here = offset(lines.first, steps.first);
  const bool is_in_place =
      p_.dtype[operand] == kDTypeOf<T> && (plan_.along ? step_stride : line_stride) == 1;
  const int64_t lines_ahead =
      plan_.along && is_in_place ? 1 + kLookahead / (steps.count + 1) : lines.count;
  const int64_t next = onward ? offset(lines.first, greater(steps.first + onward * steps.count, 0))
                              : offset(lines.first + lines_ahead, steps.first);

  if (is_in_place) {
    T* const data = static_cast<T*>(p_.data[operand]) + here;
    return {data, plan_.along ? line_stride : step_stride, next - here};
  }
  // A sweep over the scratch then prefetches a dense run of the tensor, where the next block
  // begins.
  const int64_t lowest = next + (step_stride < 0 ? (steps.count - 1) * step_stride : 0);
  const uintptr_t address = uintptr_t(p_.data[operand]) + lowest * size_of(p_.dtype[operand]);
  staged.ahead = int64_t(address - uintptr_t(staged.data)) / int64_t{sizeof(T)};
  return staged;
}

template <class T>
template <bool Inward>
void Stage<T>::move(Operand operand, T* cells, Range lines, const Axis& axis, Range steps) const {
  const bool along = plan_.along;
  const DType dtype = p_.dtype[operand];
  const int64_t line_stride = p_.lines.dim[0].stride[operand];
  const int64_t step_stride = axis.dim[0].stride[operand];
  const int64_t row_stride = along ? line_stride : step_stride;
  const int64_t column_stride = along ? step_stride : line_stride;
  const int64_t width = this->width(lines, steps);

  for_each_run(
      p_.lines, lines, operand, [&](int64_t line, int64_t line_count, int64_t line_offset) {
        for_each_run(
            axis, steps, operand, [&](int64_t step, int64_t step_count, int64_t step_offset) {
              void* data = static_cast<char*>(p_.data[operand]) +
                           (line_offset + step_offset) * size_of(dtype);
              const int64_t rows = along ? line_count : step_count,
                            columns = along ? step_count : line_count;
              View<3> view{data, dtype, {1, rows, columns}, {0, row_stride, column_stride}};
              cpu::Tile<T> tile{cells + (along ? line * width + step : step * width + line), width,
                                width};
              // `copy` transposes planes that lie side by side, in ascending order.
              if (row_stride == 1 || row_stride == -1) {
                if (row_stride < 0)
                  view = view.slice(1, rows - 1, rows, -1), tile = {tile.at(rows - 1), -width, 0};
                view = {view.data, dtype, {rows, 1, columns}, {1, 0, column_stride}};
              }
              Inward ? cpu::copy(view, tile) : cpu::copy(tile, view);
            });
      });
}

template <class T>
Matrix<T> Stage<T>::read(Operand operand, const Bundle& block, int onward) const {
  const Matrix<T> matrix = locate(operand, block, onward);
  if (matrix.data == scratch(operand))
    move<true>(operand, matrix.data, block.lines, p_.steps, block.steps);
  return matrix;
}

template <class T>
Matrix<T> Stage<T>::open(const Bundle& block, int onward) const {
  return locate(p_.result(), block, onward);
}

template <class T>
void Stage<T>::commit(const Bundle& block) const {
  move<false>(p_.result(), scratch(p_.result()), block.lines, p_.steps, block.steps);
}

template <class T>
void Stage<T>::write_empty_result(const Bundle& block) const {
  std::fill_n(scratch(p_.result()), plan_.cells(), p_.empty_result());
  commit(block);
}

template <class T>
T Stage<T>::largest_factor(const Bundle& block) const {
  using Vector = cpu::Vec<T>;
  const Matrix<T> factors = read(kInput, block, 1);
  const int64_t rows = (plan_.along ? block.lines : block.steps).count;
  const int64_t columns = (plan_.along ? block.steps : block.lines).count;
  // Magnitudes are in the same order as their bits, whose maximum is quicker.
  cpu::Indices<Vector> largest{};
  for (int64_t row = 0; row < rows; ++row) {
    cpu::for_each_vector_split<Vector>(
        columns, [&](int64_t column, auto lanes) GRADOPS_INLINE_LAMBDA {
          const auto word = bits::cast<decltype(largest)>(lanes.load(factors.at(row, column)));
          const auto magnitude = word & std::numeric_limits<cpu::Lane<decltype(largest)>>::max();
          largest = largest > magnitude ? largest : magnitude;
        });
  }
  T result = 0;
  for (int k = 0; k < cpu::kLanes<Vector>; ++k)
    result = std::max(result, bits::cast<Vector>(largest)[k]);
  return result;
}

template <class T>
const int64_t* Stage<T>::bounds(const Bundle& block) const {
  bounds_[0] = 0;
  for (int64_t k = 1; k < block.segments.count; ++k) {
    bounds_[k] = p_.segments.bound(block.segments.first + k) - block.steps.first;
  }
  bounds_[block.segments.count] = block.steps.count;
  return bounds_;
}

template <class T>
void Stage<T>::read_totals(const Bundle& bundle) const {
  // Lanes past the last line, too, must have a number.
  const int64_t count =
      width(bundle.lines, bundle.segments) * (plan_.along ? bundle.lines : bundle.segments).count;
  if (!p_.data[kOutput] || (!plan_.along && bundle.lines.count % kLanes))
    std::fill_n(totals(), count, 1);
  if (p_.data[kOutput]) move<true>(kOutput, totals(), bundle.lines, segments_, bundle.segments);
}

template <class T>
void Stage<T>::write_totals(const Bundle& bundle) const {
  move<false>(kOutput, totals(), bundle.lines, segments_, bundle.segments);
}

template class Stage<float>;
template class Stage<double>;

}  // namespace gradops::prodgrad
