// Copies between views and tiles. Compiled into the library of each instruction set.
#include <gradops/cpu/tile.h>

namespace gradops::cpu {
namespace {

// to[j * to_stride + i] = from[i * from_stride + j], for i < height and j < width.
template <class Acc, class From, class To>
void copy_transposed(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                     int64_t height, int64_t width) {
  using V = Vec<Acc>;
  for_each_vector<V>(height, [&](int64_t i, auto to_lanes) GRADOPS_INLINE_LAMBDA {
    for_each_vector<V>(width, [&](int64_t j, auto from_lanes) GRADOPS_INLINE_LAMBDA {
      V block[kLanes<V>];
      unroll<kLanes<V>>([&](auto k) GRADOPS_INLINE_LAMBDA {
        block[k] = i + k < height ? from_lanes.load(from + (i + k) * from_stride + j) : V{};
      });
      transpose(block);
      unroll<kLanes<V>>([&](auto k) GRADOPS_INLINE_LAMBDA {
        if (j + k < width) to_lanes.store(to + (j + k) * to_stride + i, block[k]);
      });
    });
  });
}

// Whether planes lie side by side, as channels-last ones do, and enough of them to fill a
// transpose.
template <class Acc>
bool is_interleaved(const View<3>& view) {
  return view.stride[0] == 1 && view.stride[2] != 1 && 2 * view.size[0] >= kLanes<Vec<Acc>>;
}

// Calls f(element, cell, length) at the start of each row of `planes` planes of `view` and `tile`.
template <class Acc, class F>
void for_each_row(View<3> view, Tile<Acc> tile, int64_t planes, F&& f) {
  if (view.stride[1] == view.size[2] * view.stride[2] && tile.row_stride == view.size[2]) {
    view.size[2] *= std::exchange(view.size[1], 1);
  }
  dispatch_within<Acc>(view.dtype, [&]<class T>(T) {
    for (int64_t plane = 0; plane < planes; ++plane) {
      for (int64_t row = 0; row < view.size[1]; ++row) {
        f(view.at<T>(plane, row), tile.at(plane, row), view.size[2]);
      }
    }
  });
}

}  // namespace

template <class Acc>
void copy(const View<3>& from, Tile<Acc> to) {
  const int64_t planes = from.size[0], stride = from.stride[2];
  if (is_interleaved<Acc>(from)) {
    return for_each_row(from, to, 1, [&](const auto* element, Acc* cell, int64_t length) {
      copy_transposed<Acc>(element, stride, cell, to.plane_stride, length, planes);
    });
  }
  for_each_row(from, to, planes, [stride](const auto* element, Acc* cell, int64_t length) {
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
  const int64_t planes = to.size[0], stride = to.stride[2];
  if (is_interleaved<Acc>(to)) {
    return for_each_row(to, from, 1, [&](auto* element, const Acc* cell, int64_t length) {
      copy_transposed<Acc>(cell, from.plane_stride, element, stride, planes, length);
    });
  }
  for_each_row(to, from, planes, [stride](auto* element, const Acc* cell, int64_t length) {
    for_each_vector_split<Vec<Acc>>(length, [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
      lanes.store(element + k * stride, stride, lanes.load(cell + k));
    });
  });
}

template void copy(const View<3>&, Tile<float>);
template void copy(const View<3>&, Tile<double>);
template void copy(Tile<float>, const View<3>&);
template void copy(Tile<double>, const View<3>&);

}  // namespace gradops::cpu
