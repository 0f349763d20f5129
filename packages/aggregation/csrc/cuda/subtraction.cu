// output[c, t, h, w] = centre[c, centre tap of (h, w)] - neighbours[c, tap t of (h, w)], and its
// transpose. The output is K times the size of the inputs, so threads are laid out along its
// innermost dimension, and the inputs are left to the cache.
#include <gradops/core/sum.h>

#include <gradops/cuda/launch.cuh>

#include "../params.h"

namespace gradops::aggregation {
namespace {

using namespace cuda;

constexpr int kThreads = 256;

// An element of an (N, C, height, width) grid, numbered in the memory order of `differences`.
struct Element {
  int64_t n, c;
  int row, column;

  __device__ Element(int64_t index, const View<5>& differences, int height, int width) {
    const bool channels_last = is_channels_last(differences);
    if (channels_last) c = peel(index, differences.size[1]);
    column = peel(index, width);
    row = peel(index, height);
    if (!channels_last) c = peel(index, differences.size[1]);
    n = index;
  }
};

// A thread writes every tap of one output pixel.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) subtract(const SubtractionParams p, int64_t count) {
  using Acc = Accumulator<T>;
  const Axis &rows = p.window.rows, &columns = p.window.columns;
  grid_stride(count, [&](int64_t index) {
    const Element e(index, p.output, rows.output, columns.output);
    const auto read = [&](const View<4>& input, int i, int j) {
      const int y = rows.source(e.row, i), x = columns.source(e.column, j);
      return y == Axis::kZero || x == Axis::kZero ? Acc{} : widen(*input.at<T>(e.n, e.c, y, x));
    };
    const Acc centre = read(p.centre, rows.centre(), columns.centre());
    T* output = p.output.at<T>(e.n, e.c, 0, e.row, e.column);
    for (int i = 0; i < rows.kernel; ++i) {
      for (int j = 0; j < columns.kernel; ++j, output += p.output.stride[2]) {
        *output = narrow<T>(centre - read(p.neighbours, i, j));
      }
    }
  });
}

// A thread gathers both gradients of one input pixel.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) gather(const SubtractionParams p, int64_t count) {
  using Acc = Accumulator<T>;
  const Axis &rows = p.window.rows, &columns = p.window.columns;
  const int64_t taps = p.window.taps(), tap_stride = p.output.stride[2];
  grid_stride(count, [&](int64_t index) {
    const Element e(index, p.output, rows.input, columns.input);
    Sums<Acc> centre, neighbours;
    rows.for_each_reader(e.row, [&](int h, int i) {
      columns.for_each_reader(e.column, [&](int w, int j) {
        const T* pixel = p.output.at<T>(e.n, e.c, 0, h, w);
        if (p.neighbours.data) neighbours.add(widen(pixel[p.window.tap(i, j) * tap_stride]));
        if (!p.centre.data || i != rows.centre() || j != columns.centre()) return;
        for (int64_t tap = 0; tap < taps; ++tap) centre.add(widen(pixel[tap * tap_stride]));
      });
    });

    const auto write = [&](const View<4>& gradient, Acc value) {
      if (gradient.data) *gradient.at<T>(e.n, e.c, e.row, e.column) = narrow<T>(value);
    };
    if (p.summed()) return write(p.centre, centre.total() - neighbours.total());
    write(p.centre, centre.total());
    write(p.neighbours, -neighbours.total());
  });
}

}  // namespace

void subtraction(const SubtractionParams& p, Stream stream) {
  const int64_t count = p.output.numel() / p.window.taps();
  dispatch(p.output.dtype, [&]<class T>(T) {
    launch(subtract<T>, {ceil_div(count, kThreads), kThreads, 0, stream}, p, count);
  });
}

void subtraction_grad_input(const SubtractionParams& p, Stream stream) {
  const int64_t count = (p.centre.data ? p.centre : p.neighbours).numel();
  dispatch(p.output.dtype, [&]<class T>(T) {
    launch(gather<T>, {ceil_div(count, kThreads), kThreads, 0, stream}, p, count);
  });
}

}  // namespace gradops::aggregation
