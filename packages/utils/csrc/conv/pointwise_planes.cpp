// A worker packs a span of one sample's pixels, and multiplies a few rows of the weights by it at a
// time. So it writes only a few planes at once, each in order.
#include "pointwise_planes.h"

#include "pointwise_weights.h"

namespace gradops::conv::pointwise {
namespace {

// The unit of work is this many target channels of one span: two blocks of the microkernel.
constexpr int64_t kRows = 12;
constexpr int64_t kRowsToPack = 16;  // A whole transpose, with any vectors.
// With fewer, the transposes are small beside the weights.
constexpr int64_t kFewestPixels = 128;
constexpr int64_t kPanelVectors = cpu::panel_vectors(12);

bool has_dense_planes(const View<5>& features) {
  int64_t pixels = 1;
  for (const int dim : {4, 3, 2}) {
    if (features.size[dim] > 1 && features.stride[dim] != pixels) return false;
    pixels *= features.size[dim];
  }
  return true;
}

int64_t choose_workers(const Convolution& p) {
  return cpu::workers_for(double(p.input.numel()) * p.output.size[1] /
                          cpu::lanes_of(p.input.dtype));
}

// The panels of pixels that a worker has room to pack.
int64_t most_panels(const Convolution& p, int64_t terms) {
  const int64_t room = lesser(cpu::kL2Bytes / 4, scratch_per_worker(p, choose_workers(p)));
  return room / (terms * kPanelVectors * cpu::kVectorBytes);
}

// Returns a matrix with a row for each target channel. Any bias is a last column.
Buffer pack_weights(const Convolution& p, bool transposed) {
  const Blocked weights = transposed ? transpose(as_matrix(p.weight)) : as_matrix(p.weight);
  const int64_t targets = weights.size[kWidth], sources = weights.size[kChannel];
  const Buffer buffer =
      matrix_buffer(matrix_shape(weights.dtype, targets, sources + !!p.bias.data), 1, {kWidth});
  const int64_t blocks = ceil_div(targets, kRowsToPack);
  cpu::parallel_for(
      lesser(cpu::workers_for(weights.numel()), blocks), blocks, [&](int64_t, int64_t block) {
        const int64_t first = block * kRowsToPack, count = lesser(kRowsToPack, targets - first);
        pack(weights.slice(kWidth, first, count), buffer[0].slice(kWidth, first, count), 1);
      });
  if (p.bias.data) {
    pack(broadcast(p.bias, matrix_shape(p.bias.dtype, targets, 1), kWidth),
         buffer[0].slice(kChannel, sources, 1), 1);
  }
  return buffer;
}

// Copies `pixels` of each plane into panels of `width` pixels. The bias multiplies a row of ones.
template <class T>
void pack_span(const T* planes, int64_t plane_stride, int64_t channels, int64_t pixels,
               int64_t terms, int64_t width, T* panels) {
  using V = cpu::Vec<T>;
  for (int64_t term = 0; term < terms; ++term) {
    const T* const plane = planes + lesser(term, channels - 1) * plane_stride;
    for (int64_t first = 0; first < pixels; first += width) {
      T* const row = panels + first * terms + term * width;
      cpu::prefetch(plane, first + 2 * plane_stride);
      cpu::for_each_vector_split<V>(
          lesser(width, pixels - first), [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
            cpu::store(row + k, term < channels ? lanes.load(plane + first + k) : 1 - V{});
          });
    }
  }
}

template <class T>
void write_planes_as(const Convolution& p, bool transposed) {
  constexpr int64_t kLanes = cpu::kLanes<cpu::Vec<T>>, kPanel = kPanelVectors * kLanes;
  const View<5>& source = transposed ? p.output : p.input;
  const View<5>& target = transposed ? p.input : p.output;
  const int64_t sources = source.size[1], targets = target.size[1], pixels = p.pixels();
  const int64_t terms = sources + !!p.bias.data, workers = choose_workers(p);
  const int64_t span = even_part(ceil_div(pixels, kPanel), most_panels(p, terms)) * kPanel;
  const int64_t spans = ceil_div(pixels, span), groups = ceil_div(targets, kRows);

  const Buffer weights = pack_weights(p, transposed);
  const auto rows =
      linear_table<cpu::Row>(targets, weights.layout().stride[kWidth], target.stride[1]);
  const auto steps = linear_table<cpu::Term>(terms, 1, kPanel);
  const cpu::Scratch<T> panels(workers, terms * span);

  const int64_t units = source.size[0] * spans * groups;
  cpu::parallel_ranges(workers, units, [&](int64_t worker, int64_t begin, int64_t end) {
    cpu::Prefetcher none;
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t sample = unit / groups / spans, first = unit / groups % spans * span;
      const int64_t row = unit % groups * kRows, count = lesser(span, pixels - first);
      if (unit == begin || row == 0) {
        pack_span(source.at<T>(sample) + first, source.stride[1], sources, count, terms, kPanel,
                  panels[worker]);
      }
      for (int64_t done = 0; done < count; done += kPanel) {
        const int64_t columns = lesser(kPanel, count - done);
        cpu::multiply(
            cpu::Product{.dtype = kDTypeOf<T>,
                         .a = weights[0].data,
                         .b = panels[worker] + done * terms,
                         .c = target.at<T>(sample) + first + done,
                         .rows = std::span(rows).subspan(row, lesser(kRows, targets - row)),
                         .terms = steps,
                         .vectors = ceil_div(columns, kLanes),
                         .run = cpu::longest_run(terms),
                         .tail = int(columns % kLanes)},
            none);
      }
    }
  });
}

}  // namespace

bool suits_planes(const Convolution& p, bool transposed) {
  const int64_t sources = (transposed ? p.output : p.input).size[1];
  return is_pointwise(p) && p.input.dtype == accumulator_of(p.input.dtype) &&
         has_dense_planes(p.input) && has_dense_planes(p.output) &&
         filled(p.pixels(), kPanelVectors * cpu::lanes_of(p.input.dtype)) >= 0.75 &&
         p.input.size[0] * p.pixels() >= kFewestPixels && most_panels(p, sources + 1) > 0;
}

void write_planes(const Convolution& p, bool transposed) {
  dispatch_accumulator(p.input.dtype, [&]<class T>(T) { write_planes_as<T>(p, transposed); });
}

}  // namespace gradops::conv::pointwise
