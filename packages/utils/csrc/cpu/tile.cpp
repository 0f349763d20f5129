// Copies between views and tiles, converting the dtype on the way.
//
// Each copy picks a path by the view's strides: a transpose in registers if the planes lie side
// by side, shuffles if those are only a few, scalar moves for very short rows, and otherwise
// vectors along rows.
#include <gradops/cpu/tile.h>

namespace gradops::cpu {
namespace {

// How many bytes ahead to prefetch each of the many streams of a transpose.
constexpr int64_t kAhead = 256;

// Sets to[j * to_stride + i] = from[i * from_stride + j] for i < height and j < width, each of
// which is capped at the lanes of a vector.
template <class V, class From, class To>
GRADOPS_INLINE void transpose_block(const From* from, int64_t from_stride, To* to,
                                    int64_t to_stride, int64_t height, int64_t width) {
  const auto transpose = [&](auto rows, auto columns) GRADOPS_INLINE_LAMBDA {
    V block[kLanes<V>];
    unroll<kLanes<V>>([&](auto i) GRADOPS_INLINE_LAMBDA {
      block[i] = i < rows ? Prefix<V>(columns).load(from) : V{};
      from = opaque(from + from_stride);
    });
    interleave(block);
    unroll<kLanes<V>>([&](auto j) GRADOPS_INLINE_LAMBDA {
      if (j < columns) Prefix<V>(rows).store(to, block[j]);
      to = opaque(to + to_stride);
    });
  };
  // A whole block needs no masks or branches.
  if (height >= kLanes<V> && width >= kLanes<V>) {
    transpose(Int<kLanes<V>>{}, Int<kLanes<V>>{});
  } else {
    transpose(height, width);
  }
}

// Calls f(pixel, plane) at the corner of each block of an interleaved row, in memory order.
template <class V, class T, class F>
GRADOPS_INLINE void for_each_corner(const T* row, int64_t stride, int64_t pixels, int64_t planes,
                                    F&& f) {
  // The prefetches run further along the row, unless the row is only one block wide.
  const int64_t ahead = pixels > kLanes<V> ? 2 * kLanes<V> * stride : kAhead / sizeof(T);
  for (int64_t pixel = 0; pixel < pixels; pixel += kLanes<V>) {
    for (int64_t plane = 0; plane < planes; plane += kLanes<V>) {
      unroll<kLanes<V>>([&](auto k) GRADOPS_INLINE_LAMBDA {
        prefetch(row, (pixel + k) * stride + plane + ahead);
      });
      f(pixel, plane);
    }
  }
}

// Whether planes lie side by side, as channels-last ones do: with no gaps, or enough of them to
// fill a transpose.
template <class Acc>
bool is_interleaved(const View<3>& view) {
  return view.stride[0] == 1 && view.stride[2] != 1 &&
         (view.stride[2] == view.size[0] || 2 * view.size[0] >= kLanes<Vec<Acc>>);
}

// Separates or merges a few planes that are interleaved with no gaps, as the colours of an image
// are. A square transpose would be mostly padding. Instead a vector holds several pixels, each
// widened to N lanes, and log2(N) rounds of shuffles turn N such vectors into planes, or back.
template <class V, int N>
class Interleaver {
 public:
  static constexpr int kPixels = kLanes<V> / N;

  explicit Interleaver(int planes) : planes_(planes) {
    Indices<V> lane;
    unroll<kLanes<V>>([&](auto k) GRADOPS_INLINE_LAMBDA { lane[k()] = k; });
    widened_ = lane / N * planes + lane % N;
    // This finds lane / planes by counting, because vectors have no integer division.
    Indices<V> pixel{};
    for (int k = 1; k < kPixels; ++k) pixel -= lane >= k * planes;
    packed_ = lane + pixel * (N - planes);
  }

  // `separate` and `merge` each move as many pixels as a vector has lanes.
  template <class T>
  GRADOPS_INLINE void separate(const T* pixels, Lane<V>* cell, int64_t plane_stride) const {
    V v[N];
    unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA {
      v[k] = Prefix<V>(kPixels * planes_).load(pixels + k * kPixels * planes_);
      if (planes_ < N) v[k] = permuted(v[k], widened_);
    });
    deinterleave(v);
    unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA {
      if (k < planes_) store(cell + k * plane_stride, v[k]);
    });
  }

  template <class T>
  GRADOPS_INLINE void merge(const Lane<V>* cell, int64_t plane_stride, T* pixels) const {
    V v[N];
    unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA {
      v[k] = k < planes_ ? load<V>(cell + k * plane_stride) : V{};
    });
    interleave(v);
    unroll<N>([&](auto k) GRADOPS_INLINE_LAMBDA {
      if (planes_ < N) v[k] = permuted(v[k], packed_);
      Prefix<V>(kPixels * planes_).store(pixels + k * kPixels * planes_, v[k]);
    });
  }

 private:
  int planes_;
  Indices<V> widened_, packed_;
};

// Calls f(interleaver) and returns true, if the view's planes are few enough and have no gaps.
template <class V, int N = 2, class F>
GRADOPS_INLINE bool with_interleaver(const View<3>& view, F&& f) {
  if constexpr (N < kLanes<V>) {
    if (view.size[0] > N) return with_interleaver<V, 2 * N>(view, f);
    if (view.stride[2] != view.size[0]) return false;
    f(Interleaver<V, N>(view.size[0]));
    return true;
  }
  return false;
}

template <class Acc>
bool are_rows_joined(const View<3>& view, Tile<Acc> tile) {
  return view.stride[1] == view.size[2] * view.stride[2] && tile.row_stride == view.size[2];
}

template <class Acc>
int64_t row_length(const View<3>& view, Tile<Acc> tile) {
  return view.size[2] * (are_rows_joined(view, tile) ? view.size[1] : 1);
}

// Calls f(start) for whole vectors that cover a row, the last of which may overlap the one before.
// The row must be at least one vector long.
template <class V, class F>
GRADOPS_INLINE void for_each_overlapping(int64_t length, F&& f) {
  for (int64_t start = 0; start < length; start += kLanes<V>) f(lesser(start, length - kLanes<V>));
}

// Calls f(element, cell, length) at the start of each row of `planes` planes of `view` and `tile`.
template <class Acc, class F>
void for_each_row(View<3> view, Tile<Acc> tile, int64_t planes, F&& f) {
  if (are_rows_joined(view, tile)) view.size[2] *= std::exchange(view.size[1], 1);
  dispatch(view.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) <= sizeof(Acc)) {
      for (int64_t plane = 0; plane < planes; ++plane) {
        for (int64_t row = 0; row < view.size[1]; ++row) {
          f(view.at<T>(plane, row), tile.at(plane, row), view.size[2]);
        }
      }
    }
  });
}

// Whether each column of the view is one contiguous run of planes and rows. That happens when
// planar maps are packed with padding and with their channels innermost.
template <class Acc>
bool are_columns_contiguous(const View<3>& view) {
  return view.stride[0] == 1 && view.stride[1] == view.size[0] && view.stride[2] != 1 &&
         view.size[1] > 1;
}

// Transposes across the ends of rows, which keeps the vectors full however short those are.
template <class V, class T>
void transpose_runs(const View<3>& from, Tile<Lane<V>> to) {
  const int64_t planes = from.size[0], length = planes * from.size[1], stride = from.stride[2];
  const int64_t skip = to.row_stride - planes * to.plane_stride;
  for_each_vector_split<V>(from.size[2], [&](int64_t column, auto columns) GRADOPS_INLINE_LAMBDA {
    Lane<V>* cell = to.at(0, 0, column);
    int64_t left = planes;
    for_each_vector_split<V>(length, [&](int64_t first, auto run) GRADOPS_INLINE_LAMBDA {
      const T* element = from.at<T>() + column * stride + first;
      V block[kLanes<V>];
      unroll<kLanes<V>>([&](auto i) GRADOPS_INLINE_LAMBDA {
        block[i] = V{};
        if (i >= columns.count()) return;
        block[i] = run.load(element);
        prefetch(element, kAhead / sizeof(T));
        element = opaque(element + stride);
      });
      interleave(block);
      unroll<kLanes<V>>([&](auto j) GRADOPS_INLINE_LAMBDA {
        if (j >= run.count()) return;
        columns.store(cell, block[j]);
        cell += to.plane_stride;
        if (--left == 0) {
          left = planes;
          cell += skip;
        }
      });
    });
  });
}

// A masked vector move costs more than this many scalar ones.
constexpr int64_t kFewColumns = 4;

// Calls f(element, cell) for the whole of a view of few columns, with the rows innermost.
template <class Acc, class F>
void for_each_cell_by_columns(const View<3>& view, Tile<Acc> tile, F&& f) {
  dispatch(view.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) <= sizeof(Acc)) {
      for (int64_t plane = 0; plane < view.size[0]; ++plane) {
        for (int64_t column = 0; column < view.size[2]; ++column) {
          T* const element = view.at<T>(plane) + column * view.stride[2];
          Acc* const cell = tile.at(plane) + column;
#pragma GCC unroll 4
          for (int64_t row = 0; row < view.size[1]; ++row) {
            f(element[row * view.stride[1]], cell[row * tile.row_stride]);
          }
        }
      }
    }
  });
}

// Whether rows are too short for vectors, and cannot be joined into longer ones.
template <class Acc>
bool has_few_columns(const View<3>& view, Tile<Acc> tile) {
  return view.size[2] <= kFewColumns && view.size[1] > kFewColumns && !are_rows_joined(view, tile);
}

}  // namespace

template <class Acc>
void copy(const View<3>& from, Tile<Acc> to) {
  const int64_t planes = from.size[0], stride = from.stride[2];
  if (are_columns_contiguous<Acc>(from)) {
    dispatch(from.dtype, [&]<class T>(T) {
      if constexpr (sizeof(T) <= sizeof(Acc)) transpose_runs<Vec<Acc>, T>(from, to);
    });
  } else if (is_interleaved<Acc>(from)) {
    using V = Vec<Acc>;
    const auto separate = [&](const auto& interleaver) {
      for_each_row(from, to, 1, [&, interleaver](const auto* element, Acc* cell, int64_t length) {
        for_each_overlapping<V>(length, [&](int64_t x) GRADOPS_INLINE_LAMBDA {
          interleaver.separate(element + x * stride, cell + x, to.plane_stride);
        });
      });
    };
    if (row_length(from, to) >= kLanes<V> && with_interleaver<V>(from, separate)) return;
    for_each_row(from, to, 1, [&](const auto* element, Acc* cell, int64_t length) {
      for_each_corner<V>(element, stride, length, planes, [&](int64_t x, int64_t plane) {
        transpose_block<V>(element + x * stride + plane, stride, cell + plane * to.plane_stride + x,
                           to.plane_stride, length - x, planes - plane);
      });
    });
  } else if (has_few_columns(from, to)) {
    for_each_cell_by_columns(from, to, [](auto x, Acc& cell) { cell = widen(x); });
  } else {
    for_each_row(from, to, planes, [stride](const auto* element, Acc* cell, int64_t length) {
      if (stride == 1) {
        for_each_vector_split<Vec<Acc>>(length, [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
          lanes.store(cell + k, lanes.load(element + k));
        });
      } else if (stride == -1) {
        for_each_vector_split<Vec<Acc>>(length, [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
          lanes.store(cell + k, lanes.load(element - k, -1));
        });
      } else if (stride == 0) {
        const Acc value = widen(*element);
        for (int64_t k = 0; k < length; ++k) cell[k] = value;
      } else {
        for (int64_t k = 0; k < length; ++k) cell[k] = widen(element[k * stride]);
      }
    });
  }
}

template <class Acc>
void copy(Tile<Acc> from, const View<3>& to) {
  const int64_t planes = to.size[0], stride = to.stride[2];
  if (is_interleaved<Acc>(to)) {
    using V = Vec<Acc>;
    const auto merge = [&](const auto& interleaver) {
      for_each_row(to, from, 1, [&, interleaver](auto* element, const Acc* cell, int64_t length) {
        for_each_overlapping<V>(length, [&](int64_t x) GRADOPS_INLINE_LAMBDA {
          interleaver.merge(cell + x, from.plane_stride, element + x * stride);
        });
      });
    };
    if (row_length(to, from) >= kLanes<V> && with_interleaver<V>(to, merge)) return;
    for_each_row(to, from, 1, [&](auto* element, const Acc* cell, int64_t length) {
      for_each_corner<V>(element, stride, length, planes, [&](int64_t x, int64_t plane) {
        transpose_block<V>(cell + plane * from.plane_stride + x, from.plane_stride,
                           element + x * stride + plane, stride, planes - plane, length - x);
      });
    });
  } else if (has_few_columns(to, from)) {
    for_each_cell_by_columns(to, from, []<class T>(T& x, Acc cell) { x = narrow<T>(cell); });
  } else {
    for_each_row(to, from, planes, [stride](auto* element, const Acc* cell, int64_t length) {
      for_each_vector_split<Vec<Acc>>(length, [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
        lanes.store(element + k * stride, stride, lanes.load(cell + k));
      });
    });
  }
}

template void copy(const View<3>&, Tile<float>);
template void copy(const View<3>&, Tile<double>);
template void copy(Tile<float>, const View<3>&);
template void copy(Tile<double>, const View<3>&);

}  // namespace gradops::cpu
