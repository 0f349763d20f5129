// centre[c, y, x]     =  sum over the outputs (h, w) centred on (y, x), and all t, of output[c, t, h, w]
// neighbours[c, y, x] = -sum over the taps t of outputs (h, w) that read (y, x) of output[c, t, h, w]
//
// Both are gathered in one sweep, so the second reading of the large tensor comes from cache.
#include <gradops/cpu/tile.h>

#include "bands.h"
#include "readers.h"

namespace gradops::aggregation {
namespace {

// Vectors run along a row. As in aggregation_grad_input.cpp, each tap column gets a partial row, and
// a RowMap folds them; the centre's sum belongs to the centre column.
template <class V, class T>
void gather_planar(const SubtractionParams& p) {
  using Acc = Lane<V>;
  const Axis rows = p.window.rows, columns = p.window.columns;
  const int64_t pitch = round_up(columns.output, kLanes<V>), taps = p.window.taps();
  const int64_t tap_stride = p.output.stride[2], row_stride = p.output.stride[3];
  const int64_t stride = p.output.stride[4];
  const bool summed = p.summed();

  const Bands bands(p.output.size[0], p.output.size[1], rows.input, sizeof(Acc) * columns.input,
                    p.output.numel() / 4.0);
  const Readers readers(rows);
  const Lookahead lookahead(p.output);
  const RowMap<V> fold = fold_columns<V>(columns, pitch);
  const RowMap<V> fold_centre(pitch, columns.input, [&](int64_t index, auto add) {
    columns.for_each_reader(index, [&](int64_t out, int64_t tap) {
      if (tap == columns.centre()) add(out);
    });
  });
  const Scratch<Acc> partials(bands.workers(), (columns.kernel + 1) * pitch);
  const Stage<Acc> stage(p.centre.data ? p.centre : p.neighbours, bands.workers(), 1, 1);

  bands.run(false, [&](const Band& band) {
    const T* plane = p.output.at<T>(band.n, band.group);
    Acc* partial = partials[band.worker];
    Acc* total = partial + columns.kernel * pitch;
    for (int64_t row = band.row; row < band.row + band.rows; ++row) {
      const std::span<const Reader> own = readers.of(row);
      for_each_vector<V>(columns.output, [&](int64_t w, auto lanes) GRADOPS_INLINE_LAMBDA {
        // `Count` consecutive taps of one output row, added to as many sums.
        const auto add = [&]<int Count>(V(&sum)[Count], int64_t out, int64_t tap)
                             GRADOPS_INLINE_LAMBDA {
          const T* first = plane + tap * tap_stride + out * row_stride + w * stride;
          unroll<Count>([&](auto k) GRADOPS_INLINE_LAMBDA {
            prefetch(first + k * tap_stride, lookahead.from(out));
            sum[k] += lanes.load(first + k * tap_stride, stride);
          });
        };
        V centre{};
        for (const Reader& reader : own) {
          if (!p.centre.data || reader.tap != rows.centre()) continue;
          for_each_block<4, 1>(taps, [&](auto count, int64_t tap) GRADOPS_INLINE_LAMBDA {
            V sum[count] = {};
            add(sum, reader.out, tap);
            unroll<count - 1>([&](auto k) GRADOPS_INLINE_LAMBDA { sum[0] += sum[k + 1]; });
            centre += sum[0];
          });
        }
        store(total + w, centre);
        if (!p.neighbours.data) return;
        for_each_block<4, 3, 1>(columns.kernel, [&](auto count, int64_t j) GRADOPS_INLINE_LAMBDA {
          V sum[count] = {};
          for (const Reader& reader : own) add(sum, reader.out, reader.tap * columns.kernel + j);
          unroll<count>([&](auto k) GRADOPS_INLINE_LAMBDA {
            const bool takes_centre = summed && j + k == columns.centre();
            store(partial + (j + k) * pitch + w, takes_centre ? centre - sum[k] : -sum[k]);
          });
        });
      });

      const auto write = [&](const View<4>& gradient, const RowMap<V>& map, const Acc* from) {
        const View<3> line = gradient[band.n].slice(0, band.group, 1).slice(1, row, 1);
        map.template apply<1>(from, 0, stage.open(band.worker, line).data, 0);
        stage.commit(band.worker, line);
      };
      if (p.centre.data && !summed) write(p.centre, fold_centre, total);
      if (p.neighbours.data) write(p.neighbours, fold, partial);
    }
  });
}

// Vectors run along the channels.
template <class V, class T>
void gather_channels_last(const SubtractionParams& p) {
  const Axis rows = p.window.rows, columns = p.window.columns;
  const int64_t channels = p.output.size[1], taps = p.window.taps();
  const int64_t tap_stride = p.output.stride[2];
  const bool summed = p.summed();
  const Bands bands(p.output.size[0], 1, rows.input, sizeof(T) * channels * columns.input,
                    p.output.numel() / 4.0);
  const Readers row_readers(rows), column_readers(columns);

  bands.run(true, [&](const Band& band) {
    for (int64_t y = band.row; y < band.row + band.rows; ++y) {
      for (int64_t x = 0; x < columns.input; ++x) {
        for_each_vector<V>(channels, [&](int64_t c, auto lanes) GRADOPS_INLINE_LAMBDA {
          const auto read = [&](const T* address) GRADOPS_INLINE_LAMBDA {
            prefetch(address, 512 / sizeof(T));
            return lanes.load(address);
          };
          V centre{}, neighbours{};
          for (const auto [h, i] : row_readers.of(y)) {
            V line{};
            for (const auto [w, j] : column_readers.of(x)) {
              const T* pixel = p.output.at<T>(band.n, c, 0, h, w);
              if (p.neighbours.data) line += read(pixel + (i * columns.kernel + j) * tap_stride);
              if (!p.centre.data || i != rows.centre() || j != columns.centre()) continue;
              for (int64_t tap = 0; tap < taps; ++tap) centre += read(pixel + tap * tap_stride);
            }
            neighbours -= line;
          }
          const auto write = [&](const View<4>& gradient, V value) GRADOPS_INLINE_LAMBDA {
            lanes.store(gradient.at<T>(band.n, c, y, x), gradient.stride[1], value);
          };
          if (p.centre.data && !summed) write(p.centre, centre);
          if (p.neighbours.data) write(p.neighbours, summed ? centre + neighbours : neighbours);
        });
      }
    }
  });
}

}  // namespace

void subtraction_grad_input(const SubtractionParams& p, Stream) {
  const bool channels_last = is_channels_last(p.output);
  dispatch_vector(p.output.dtype, p.output.size[channels_last ? 1 : 4], [&]<class V>(V) {
    dispatch_within<Lane<V>>(p.output.dtype, [&]<class T>(T) {
      channels_last ? gather_channels_last<V, T>(p) : gather_planar<V, T>(p);
    });
  });
}

}  // namespace gradops::aggregation
