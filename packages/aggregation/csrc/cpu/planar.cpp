#include "planar.h"

#include <gradops/cpu/tile.h>

#include "bands.h"

namespace gradops::aggregation {
namespace {

// With few channels a line holds several pixels, and with one group Stage transposes by itself.
bool is_scattered(const View<4>& features, int64_t groups) {
  return is_channels_last(features) && features.stride[3] > 1 && features.size[1] >= 8 &&
         groups > 1 && features.numel() > 0;
}

// One tensor's chunks: as they are, or transposed through scratch.
template <class Acc>
class Chunks {
 public:
  Chunks(const View<4>& features, int64_t groups, int64_t samples, bool is_written)
      : features_(features),
        in_place_(!is_scattered(features, groups)),
        is_written_(is_written),
        scratch_(1, in_place_ ? 0 : samples * features[0].numel()) {}

  View<4> open(int64_t first, int64_t samples) const {
    if (in_place_) return features_.slice(0, first, samples);
    if (!is_written_) transfer(first, samples);
    return planar(samples);
  }

  void commit(int64_t first, int64_t samples) const {
    if (!in_place_ && is_written_) transfer(first, samples);
  }

 private:
  View<4> planar(int64_t samples) const {
    const auto [_, channels, height, width] = features_.size;
    return {scratch_[0],
            kDTypeOf<Acc>,
            {samples, channels, height, width},
            {channels * height * width, height * width, width, 1}};
  }

  void transfer(int64_t first, int64_t samples) const {
    const View<4> chunk = planar(samples);
    const double row_bytes = 2.0 * sizeof(Acc) * chunk.size[1] * chunk.size[3];
    Bands(samples, 1, chunk.size[2], row_bytes, chunk.numel()).run([&](const Band& band) {
      const View<3> rows = features_[first + band.n].slice(1, band.row, band.rows);
      const Tile<Acc> tile{chunk.at<Acc>(band.n, 0, band.row), chunk.stride[1], chunk.stride[2]};
      is_written_ ? copy(tile, rows) : copy(rows, tile);
    });
  }

  View<4> features_;
  bool in_place_, is_written_;
  Scratch<Acc> scratch_;
};

template <class Acc>
void run_in_chunks(const AggregationParams& p, Writes writes,
                   void (*kernel)(const AggregationParams&)) {
  constexpr int64_t kElementsPerThread = 128 * 1024;  // Stays in cache, and outweighs the set-up.
  const int64_t sample = p.input[0].numel() + p.output[0].numel();
  const int64_t most = ceil_div(kElementsPerThread * thread_count(), sample);
  const int64_t samples = even_part(p.batch(), most);
  const Chunks<Acc> inputs(p.input, p.groups(), samples, writes == Writes::kInput);
  const Chunks<Acc> outputs(p.output, p.groups(), samples, writes == Writes::kOutput);
  for (int64_t first = 0; first < p.batch(); first += samples) {
    const int64_t count = lesser(samples, p.batch() - first);
    kernel({p.window, inputs.open(first, count), p.weight.slice(0, first, count),
            outputs.open(first, count)});
    inputs.commit(first, count);
    outputs.commit(first, count);
  }
}

}  // namespace

void run_planar(const AggregationParams& p, Writes writes,
                void (*kernel)(const AggregationParams&)) {
  if (!is_scattered(p.input, p.groups()) && !is_scattered(p.output, p.groups())) return kernel(p);
  p.input.dtype == DType::kFloat64 ? run_in_chunks<double>(p, writes, kernel)
                                   : run_in_chunks<float>(p, writes, kernel);
}

}  // namespace gradops::aggregation
