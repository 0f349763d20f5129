// Inner loops work on tiles: stacks of planes, in the accumulator's type, with contiguous rows.
// Every other dtype and layout is dealt with here, once.
#pragma once

#include <gradops/core/view.h>
#include <gradops/cpu/runtime.h>
#include <gradops/cpu/simd.h>

namespace gradops::cpu {

template <class Acc>
struct Tile {
  Acc* data;
  int64_t plane_stride;
  int64_t row_stride;

  GRADOPS_INLINE Acc* at(int64_t plane, int64_t row = 0, int64_t column = 0) const {
    return data + plane * plane_stride + row * row_stride + column;
  }

  // The tile whose corner is that element.
  GRADOPS_INLINE Tile from(int64_t plane, int64_t row, int64_t column = 0) const {
    return {at(plane, row, column), plane_stride, row_stride};
  }
};

// Calls f(element, cell, length) for each row of `view` and the matching row of `tile`.
template <class Acc, class F>
void for_each_row(View<3> view, Tile<Acc> tile, F&& f) {
  if (view.stride[1] == view.size[2] * view.stride[2] && tile.row_stride == view.size[2]) {
    view.size[2] *= std::exchange(view.size[1], 1);
  }
  dispatch_within<Acc>(view.dtype, [&]<class T>(T) {
    for (int64_t plane = 0; plane < view.size[0]; ++plane) {
      for (int64_t row = 0; row < view.size[1]; ++row) {
        f(view.at<T>(plane, row), tile.at(plane, row), view.size[2]);
      }
    }
  });
}

template <class Acc>
void copy(const View<3>& from, Tile<Acc> to) {
  const int64_t stride = from.stride[2];
  for_each_row(from, to, [stride](const auto* element, Acc* cell, int64_t length) {
    if (stride == 1) {
      for_each_vector_split<Vec<Acc>>(length, [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
        lanes.store(cell + k, lanes.load(element + k));
      });
    } else if (stride == 0) {
      const Acc value = widen(*element);
      for (int64_t k = 0; k < length; ++k) cell[k] = value;
    } else {
      for (int64_t k = 0; k < length; ++k) cell[k] = widen(element[k * stride]);
    }
  });
}

template <class Acc>
void copy(Tile<Acc> from, const View<3>& to) {
  const int64_t stride = to.stride[2];
  for_each_row(to, from, [stride]<class T>(T* element, const Acc* cell, int64_t length) {
    for_each_vector_split<Vec<Acc>>(length, [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
      lanes.store(element + k * stride, stride, lanes.load(cell + k));
    });
  });
}

// Whether parts of the tensor are tiles as they stand.
template <class Acc, int Rank>
bool is_tiled(const View<Rank>& tensor) {
  return tensor.dtype == kDTypeOf<Acc> && tensor.stride[Rank - 1] == 1;
}

// Presents parts of one tensor, up to `planes` by `rows` whole rows, as tiles: in place if it can,
// and through scratch if not.
template <class Acc>
class Stage {
 public:
  template <int Rank>
  Stage(const View<Rank>& tensor, int64_t workers, int64_t planes, int64_t rows)
      : in_place_(is_tiled<Acc>(tensor)),
        row_stride_(in_place_ ? tensor.stride[Rank - 2] : tensor.size[Rank - 1]),
        plane_stride_(in_place_ ? tensor.stride[Rank - 3] : rows * row_stride_),
        scratch_(workers, in_place_ ? 0 : planes * plane_stride_) {}

  bool in_place() const { return in_place_; }
  // Of the tile of a part that takes consecutive planes.
  int64_t plane_stride() const { return plane_stride_; }
  int64_t row_stride() const { return row_stride_; }

  // The tile that stands for `part`, without its contents.
  Tile<Acc> open(int64_t worker, const View<3>& part) const {
    if (in_place_) return {part.at<Acc>(), part.stride[0], part.stride[1]};
    return {scratch_[worker], plane_stride_, row_stride_};
  }

  Tile<Acc> read(int64_t worker, const View<3>& part) const {
    const Tile<Acc> tile = open(worker, part);
    if (!in_place_) copy(part, tile);
    return tile;
  }

  // Makes `part` hold what was written to its open tile.
  void commit(int64_t worker, const View<3>& part) const {
    if (!in_place_) copy(open(worker, part), part);
  }

 private:
  bool in_place_;
  int64_t row_stride_;
  int64_t plane_stride_;
  Scratch<Acc> scratch_;
};

}  // namespace gradops::cpu
