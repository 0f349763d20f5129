#include <gradops/conv/norms.h>
#include <gradops/conv/planes.h>
#include <gradops/conv/stencil.h>
#include <gradops/cpu/gemm.h>
#include <gradops/cpu/runtime.h>
#include <gradops/cpu/window.h>

#include <algorithm>
#include <vector>

namespace gradops::conv::planes {
namespace {

using namespace cpu;

// How far to prefetch beyond the rows that a window reads.
constexpr int64_t kAheadBytes = 4096;

// Yields vectors down a column of a plane, and zeros above and below it.
template <class V>
struct Column {
  const Lane<V>* top;
  uint64_t at, step, end;  // In elements from the top.
  LaneRange<V> lanes;

  GRADOPS_INLINE V operator()() {
    const uint64_t offset = std::exchange(at, opaque(at + step));
    if (offset >= end) [[unlikely]]
      return V{};
    return lanes.load(top + offset);
  }
};

// The source of a correlation of stride 1: target (z, y, x) reads it at (z, y, x) + origin +
// tap * dilation.
struct Source {
  View<5> view;
  int64_t origin[3], dilation[3], kernel[3];

  Source(const Convolution& p, bool transposed) : view(transposed ? p.output : p.input) {
    for (int dim = 0; dim < 3; ++dim) {
      const Axis& axis = p.axis[dim];
      origin[dim] = Walk{axis, transposed}.least_shift;
      dilation[dim] = axis.dilation, kernel[dim] = axis.kernel;
    }
  }

  int64_t shift(int dim, int64_t tap) const { return origin[dim] + tap * dilation[dim]; }

  // What row y of the target reads, from `left` on, for `count` lanes.
  template <class V>
  GRADOPS_INLINE Column<V> column(const Lane<V>* plane, int64_t y, int64_t left,
                                  int64_t count) const {
    const uint64_t pitch = view.stride[3];
    return {plane + left, (y + origin[1]) * pitch, dilation[1] * pitch, view.size[3] * pitch,
            LaneRange<V>(-left, lesser(view.size[4] - left, count))};
  }
};

// Rows that are a dilation apart read each other's taps. A strip is up to kLongestLine of them.
struct Strip {
  int64_t y, count;
  int64_t rank;  // The rows of the strips before it.
};

std::vector<Strip> make_strips(int64_t height, int64_t dilation) {
  std::vector<Strip> strips;
  int64_t rank = 0;
  for_each_line(height, dilation, kLongestLine, [&](int64_t y, int64_t count) {
    strips.push_back({y, count, std::exchange(rank, rank + count)});
  });
  return strips;
}

// A column of taps: how deep and how far across it reads, and where its weights start.
struct Taps {
  int64_t deep, across, weight;
};

struct Features {
  Source source;
  View<5> target;
  int64_t weight_step;  // Down a column.
  int64_t ahead;        // In elements.
};

// A target plane, and one run of the columns that it sums.
template <class T>
struct Plane {
  const T* source;  // At the same depth.
  const T* weights;
  T* target;
  int64_t z;
  std::span<const Taps> columns;
  T bias;
  bool accumulate;
};

// Takes `windows` windows of Height rows each, from row y on. `rank` rows have been done before.
template <class T, int Height>
void write_rows(const Features& p, const Plane<T>& plane, int64_t y, int64_t rank, int windows) {
  using V = Vec<T>;
  const Source& source = p.source;
  const int64_t width = p.target.size[4], step = source.dilation[1] * p.target.stride[3];

  for (; windows > 0; --windows, y += Height * source.dilation[1], rank += Height) {
    for (int64_t x = 0; x < width; x += kLanes<V>) {
      // In memory order, though the windows are not.
      const auto prefetch_from = [&](const T* corner, int64_t pitch) GRADOPS_INLINE_LAMBDA {
        const int64_t first = rank * pitch + x * Height + p.ahead;
        unroll<ceil_div(Height * kVectorBytes, kCacheLine)>([&](auto line) GRADOPS_INLINE_LAMBDA {
          prefetch(corner, first + line * kCacheLine / sizeof(T));
        });
      };
      prefetch_from(plane.source, source.view.stride[3]);

      V sums[Height] = {};
      for (const Taps& taps : plane.columns) {
        if (uint64_t(plane.z + taps.deep) >= uint64_t(source.view.size[2])) continue;
        const T* weight = plane.weights + taps.weight;
        slide(sums, source.kernel[1],
              source.column<V>(plane.source + taps.deep * source.view.stride[2], y, x + taps.across,
                               kLanes<V>),
              [&, down = p.weight_step]() GRADOPS_INLINE_LAMBDA {
                return *std::exchange(weight, opaque(weight + down)) - V{};
              });
      }

      prefetch_from(plane.target, p.target.stride[3]);
      const V bias = plane.bias - V{};
      unroll<Height>([&](auto i) GRADOPS_INLINE_LAMBDA { sums[i] += bias; });
      Prefix<V>(width - x).store_rows(plane.target + y * p.target.stride[3] + x, step, sums,
                                      plane.accumulate);
    }
  }
}

struct Weights {
  Source source;
  View<5> gradient;
  int64_t source_ahead, gradient_ahead;
};

// Adds a strip's terms to the sums of Height rows of taps, from row `first` on, in every column.
// `sums` holds a vector for each tap of the plane.
template <class T, int Height>
void add_strip(const Weights& p, const T* plane, const T* gradient, Strip strip, int64_t first,
               T* totals) {
  using V = Vec<T>;
  const Source& source = p.source;
  const int64_t width = p.gradient.size[4], columns = source.kernel[2];
  const int64_t step = source.dilation[1] * p.gradient.stride[3];
  const int64_t y = strip.y + first * source.dilation[1];

  for (int64_t x = 0; x < width; x += kLanes<V>) {
    const LaneRange<V> lanes(0, width - x);
    for (int64_t j = 0; j < columns; ++j) {
      V sums[Height] = {};
      const T* row = gradient + strip.y * p.gradient.stride[3] + x;
      // One prefetch a row: the columns of taps take turns at the two tensors.
      const int64_t ahead = j % 2 ? (plane - gradient) + p.source_ahead : p.gradient_ahead;
      slide(sums, strip.count, source.column<V>(plane, y, x + source.shift(2, j), width - x),
            [&]() GRADOPS_INLINE_LAMBDA {
              prefetch(row, ahead);
              return lanes.load(std::exchange(row, opaque(row + step)));
            });
      unroll<Height>([&](auto i) GRADOPS_INLINE_LAMBDA {
        T* const total = totals + ((first + i) * columns + j) * kLanes<V>;
        store(total, load<V>(total) + sums[i]);
      });
    }
  }
}

template <class T>
constexpr auto kWriteRows = for_each_width([]<int H>(Int<H>) { return &write_rows<T, H>; });
template <class T>
constexpr auto kAddStrip = for_each_width([]<int H>(Int<H>) { return &add_strip<T, H>; });

int64_t workers_of(const Convolution& p) {
  return workers_for(double(p.output.numel()) * (p.taps() + 8) / lanes_of(p.input.dtype));
}

// Compares the cycles for a vector of the output: here, where its `products` take that many, and
// with channels in the lanes.
bool is_faster(const Convolution& p, double products, int64_t tasks) {
  const auto is_plain = [](const Axis& axis) {
    return axis.stride == 1 && axis.mode == PadMode::kZeros;
  };
  const auto has_rows = [](const View<5>& view) {
    return view.stride[4] == 1 && view.stride[3] > 0 && view.size[3] > 1;
  };
  if (p.group_inputs() > 1 || p.group_outputs() > 1 || size_of(p.input.dtype) == 2 ||
      !std::ranges::all_of(p.axis, is_plain) || !has_rows(p.input) || !has_rows(p.output) ||
      p.axis[1].kernel > kLongestLine) {
    return false;
  }
  constexpr double kStreaming = 6, kTransposing = 30;
  const int64_t lanes = lanes_of(p.input.dtype), width = p.axis[2].output;
  const double here = (products + kStreaming) * round_up(width, lanes) / width;
  const double there = (p.taps() + kTransposing) * round_up(p.groups, lanes) / p.groups;
  return here * round_up(tasks, workers_of(p)) / tasks < there;
}

}  // namespace

bool suits_features(const Convolution& p) {
  return is_faster(p, p.taps(),
                   p.input.size[0] * p.groups * ceil_div(p.axis[1].output, kLongestLine));
}

bool suits_weights(const Convolution& p) {
  // A lane adds up its share of a strip's width in a row, which the accuracy bound must allow.
  const int64_t width = p.axis[2].output;
  if (width / lanes_of(p.input.dtype) > longest_run(double(width) * p.axis[1].output) / 2)
    return false;

  // A column of taps takes at least the latency of a sum, and starts anew with each strip.
  constexpr double kLatency = 4, kStart = 30;
  const Axis& rows = p.axis[1];
  const double column =
      std::max<double>(rows.kernel, kLatency) + kStart / ceil_div(rows.output, rows.dilation);
  return is_faster(p, p.taps() / rows.kernel * column, p.sets * p.groups);
}

void write_features(const Convolution& p, bool transposed) {
  View<5> weight = p.weight;
  for (int dim = 2; transposed && dim < 5; ++dim) {
    weight = weight.slice(dim, weight.size[dim] - 1, weight.size[dim], -1);
  }
  const Source source(p, transposed);
  const int64_t dilation = source.dilation[1],
                rows = (kWidestWindow + source.kernel[1] / 2) * dilation;
  const Features job{source, transposed ? p.input : p.output, weight.stride[3],
                     lesser(rows, source.view.size[3]) * source.view.stride[3] +
                         kAheadBytes / size_of(weight.dtype)};
  const std::vector<Strip> strips = make_strips(job.target.size[3], dilation);
  std::vector<Taps> columns;
  for_each_index({1, source.kernel[0], 1, source.kernel[2]}, [&](const Index& tap) {
    columns.push_back({source.shift(0, tap[1]), source.shift(2, tap[3]),
                       tap[1] * weight.stride[2] + tap[3] * weight.stride[4]});
  });
  const size_t run = longest_run(unpadded_taps(make_stencil(p, 1, transposed))) / source.kernel[1];

  const Index extent{job.target.size[0], p.groups, job.target.size[2], int64_t(strips.size())};
  const int64_t workers = workers_of(p), tasks = volume(extent);
  dispatch_accumulator(p.input.dtype, [&]<class T>(T) {
    run_workers(workers, [&](int64_t worker) {
      const int64_t begin = tasks * worker / workers, end = tasks * (worker + 1) / workers;
      Index at = index_at(begin, extent);
      for (int64_t task = begin; task < end; ++task, advance(at, extent)) {
        const int64_t n = at[0], channel = at[1], z = at[2];
        const Strip strip = strips[at[3]];
        for (size_t done = 0; done < columns.size(); done += run) {
          const Plane<T> plane{source.view.at<const T>(n, channel, z),
                               weight.at<const T>(channel),
                               job.target.at<T>(n, channel, z),
                               z,
                               std::span(columns).subspan(done, lesser(run, columns.size() - done)),
                               p.bias.data && !done ? *p.bias.at<const T>(channel) : 0,
                               done > 0};
          for_each_window_run(strip.count, [&](int height, int first, int windows) {
            kWriteRows<T>[height - 1](job, plane, strip.y + first* dilation, strip.rank + first,
                                      windows);
          });
        }
      }
    });
  });
}

void write_weights(const Convolution& p, const View<1>& norms) {
  const int64_t taps = p.taps(), plane_taps = p.axis[1].kernel * p.axis[2].kernel;
  const int64_t workers = workers_of(p), lanes = lanes_of(p.input.dtype);
  const std::vector<Strip> strips = make_strips(p.axis[1].output, p.axis[1].dilation);
  // What follows a small plane is that of the next sample. A large one has strips still to come.
  const auto ahead = [&](const View<5>& view) {
    const bool is_small = p.pixels() <= kLongestLine * kLongestLine * 4;
    return is_small ? view.stride[p.set_size() > 1 ? 0 : 1]
                    : strips[0].count * p.axis[1].dilation * view.stride[3];
  };
  const Weights job{Source(p, false), p.output, ahead(p.input), ahead(p.output)};
  const int64_t strips_per_run = greater(64 / ceil_div(p.axis[2].output, lanes), 1);
  std::vector<double> squares(norms.data ? p.sets * p.groups : 0);

  dispatch_accumulator(p.input.dtype, [&]<class T>(T) {
    const Scratch<T> vectors(workers, taps * lanes);
    const Scratch<double> scalars(workers, taps);
    parallel_for(workers, p.sets * p.groups, [&](int64_t worker, int64_t filter) {
      const int64_t first = filter / p.groups * p.set_size(), channel = filter % p.groups;
      T* const sums = vectors[worker];
      double* const totals = scalars[worker];
      std::fill_n(sums, taps * lanes, 0), std::fill_n(totals, taps, 0);
      const auto end_run = [&] {
        for (int64_t tap = 0; tap < taps; ++tap) {
          totals[tap] += lane_sum(load<Vec<T>>(sums + tap * lanes));
          store(sums + tap * lanes, Vec<T>{});
        }
      };

      int64_t pending = 0;
      for_each_index({1, p.set_size(), p.axis[0].output, int64_t(strips.size())}, [&](Index at) {
        const int64_t n = first + at[1], z = at[2];
        for (int64_t u = 0; u < p.axis[0].kernel; ++u) {
          const int64_t deep = z + job.source.shift(0, u);
          if (deep < 0 || deep >= p.axis[0].input) continue;
          const T* const plane = p.input.at<const T>(n, channel, deep);
          for_each_window_run(p.axis[1].kernel, [&](int height, int row, int windows) {
            for (; windows > 0; --windows, row += height) {
              kAddStrip<T>[height - 1](job, plane, p.output.at<const T>(n, channel, z),
                                       strips[at[3]], row, sums + u* plane_taps* lanes);
            }
          });
        }
        if (++pending == strips_per_run) end_run(), pending = 0;
      });
      end_run();

      if (norms.data) {
        squares[filter] = std::inner_product(totals, totals + taps, totals, 0.0);
        return;
      }
      const double* total = totals;
      for_each_index({1, p.axis[0].kernel, p.axis[1].kernel, p.axis[2].kernel}, [&](Index tap) {
        *p.weight.at<T>(filter, 0, tap[1], tap[2], tap[3]) = *total++;
      });
    });
  });
  if (norms.data) write_roots(squares, norms);
}

}  // namespace gradops::conv::planes
