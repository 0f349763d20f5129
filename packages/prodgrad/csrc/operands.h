// From torch's tensors to the descriptions of lines.h.
#pragma once

#include <gradops/torch/tensor.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "lines.h"

namespace gradops::prodgrad {

using Optional = std::optional<Tensor>;

inline Offsets offsets_of(const Tensor& offsets, int64_t rows, bool reversed = false) {
  const ScalarType type = offsets.scalar_type();
  check(type == ScalarType::Long || type == ScalarType::Int,
        "offsets must be int32 or int64, but is ", toString(type));
  check(offsets.dim() == 1 && offsets.size(0) > 0,
        "offsets must have shape (S + 1,), but has shape ", offsets.sizes());
  return {.offsets = data_of(offsets, "offsets"),
          .is_64_bit = type == ScalarType::Long,
          .stride = offsets.stride(0),
          .count = offsets.size(0) - 1,
          .steps = rows,
          .reversed = reversed};
}

// The dimensions in the first operand's memory order, merged wherever every operand allows.
template <int Operands>
AxisOf<Operands> axis_of(std::vector<DimOf<Operands>> dims) {
  using Dim = DimOf<Operands>;
  using Axis = AxisOf<Operands>;
  std::erase_if(dims, [](const Dim& dim) { return dim.size == 1; });
  if (dims.empty()) std::ranges::fill(dims.emplace_back(Dim{1, {}}).stride, 1);
  std::ranges::sort(dims, {}, &Dim::spacing);

  Axis axis{dims[0].size, 1, {dims[0]}};
  for (size_t d = 1; d < dims.size(); ++d) {
    Dim& last = axis.dim[axis.rank - 1];
    const auto follows = [&](uint64_t inner, uint64_t outer) { return inner * last.size == outer; };
    if (std::ranges::equal(last.stride, dims[d].stride, follows)) {
      last.size *= dims[d].size;
    } else {
      check(axis.rank < Axis::kMaxRank, "input has more than ", Axis::kMaxRank,
            " dimensions that cannot be merged");
      axis.dim[axis.rank++] = dims[d];
    }
    axis.size *= dims[d].size;
  }
  return axis;
}

}  // namespace gradops::prodgrad
