// The weights of a 1x1 layer, packed to turn a tile of source channels into one of target channels.
#pragma once

#include <gradops/conv/problem.h>

#include <algorithm>

#include "pointwise_tiles.h"

namespace gradops::conv::pointwise {

inline bool is_pointwise(const Convolution& p) {
  const auto is_identity = [](const Axis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.padding == 0 && axis.input == axis.output;
  };
  return p.groups == 1 && p.sets == 1 && std::ranges::all_of(p.axis, is_identity);
}

// A 1x1 weight as a matrix, with a row for each output channel.
inline Blocked as_matrix(const View<5>& weight) {
  Blocked matrix = matrix_shape(weight.dtype, weight.size[0], weight.size[1]);
  matrix.data = weight.data;
  matrix.stride[kWidth] = weight.stride[0];
  matrix.stride[kChannel] = weight.stride[1];
  return matrix;
}

// The target channels go in panels for cpu/gemm.h. If the last few would leave most of a vector
// empty, they are dot products (cpu/dots.h) instead.
class PackedMatrix {
 public:
  // Packs `p.bias`, and `p.weight` times `scale`. If `transposed`, the target is the input.
  PackedMatrix(const Convolution& p, const View<1>& scale, bool transposed, const Tiling& tiling,
               const TiledFeatures& source, const TiledFeatures& target);

  // The vector multiplications that a tile takes.
  double work() const;

  // Whether results bypass the cache, so that prefetching the target would be wasted.
  bool is_non_temporal() const { return non_temporal_; }

  // target = relu(source * weights + bias + residual). `residual` is null, or laid
  // out like `target`.
  void multiply(const Blocked& source, const Blocked& target, const void* residual, bool relu,
                cpu::Prefetcher& prefetcher) const;

 private:
  int64_t lanes() const { return cpu::lanes_of(dtype_); }

  DType dtype_;
  int64_t terms_;
  int64_t dot_columns_, panel_columns_, panel_width_;
  bool non_temporal_;
  Buffer panels_, dots_, bias_;
  std::vector<cpu::Row> row_table_;
  std::vector<cpu::Term> term_table_;
};

}  // namespace gradops::conv::pointwise
