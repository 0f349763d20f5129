#include "planar.h"

#include <gradops/cpu/tile.h>

#include "bands.h"

namespace gradops::aggregation {
namespace {

// With few channels a line holds several pixels. A stage transposes by itself if there is one
// group, or a group has many adjacent channels.
bool is_scattered(const View<6>& features, const AggregationParams& p) {
  const bool is_channels_last = features.stride[3] == 1 && features.stride[5] > 1;
  const bool is_together = p.groups() == 1 || (p.shares_blocks && p.group_size() >= 8);
  return is_channels_last && features.size[3] >= 8 && !is_together && features.numel() > 0;
}

// One tensor's chunks: as they are, or transposed through scratch.
template <class Acc>
class Chunks {
 public:
  Chunks(const View<6>& features, const AggregationParams& p, int64_t samples, bool is_written)
      : features_(features),
        in_place_(!is_scattered(features, p)),
        is_written_(is_written),
        scratch_(1, in_place_ ? 0 : samples * features[0].numel()) {}

  View<6> open(int64_t first, int64_t samples) const {
    if (in_place_) return features_.slice(0, first, samples);
    if (!is_written_) transfer(first, samples);
    return planar(samples);
  }

  void commit(int64_t first, int64_t samples) const {
    if (!in_place_ && is_written_) transfer(first, samples);
  }

 private:
  View<6> planar(int64_t samples) const {
    View<6> chunk = features_.slice(0, 0, samples);
    chunk.data = scratch_[0], chunk.dtype = kDTypeOf<Acc>, chunk.stride[5] = 1;
    for (int dim = 5; dim > 0; --dim) chunk.stride[dim - 1] = chunk.stride[dim] * chunk.size[dim];
    return chunk;
  }

  void transfer(int64_t first, int64_t samples) const {
    const View<6> chunk = planar(samples);
    const auto [_, slices, phases, channels, height, width] = chunk.size;
    const double row_bytes = 2.0 * sizeof(Acc) * channels * width;
    Bands(samples, phases, {slices}, height, row_bytes, chunk.numel()).run([&](const Band& band) {
      const View<3> planes = features_[first + band.n][band.slice][band.group];
      const View<3> rows = planes.slice(1, band.row, band.rows);
      const Tile<Acc> tile{chunk.at<Acc>(band.n, band.slice, band.group, 0, band.row),
                           chunk.stride[3], chunk.stride[4]};
      is_written_ ? copy(tile, rows) : copy(rows, tile);
    });
  }

  View<6> features_;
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
  const Chunks<Acc> inputs(p.input, p, samples, writes == Writes::kInput);
  const Chunks<Acc> outputs(p.output, p, samples, writes == Writes::kOutput);
  for (int64_t first = 0; first < p.batch(); first += samples) {
    const int64_t count = lesser(samples, p.batch() - first);
    AggregationParams chunk = p;
    chunk.input = inputs.open(first, count), chunk.output = outputs.open(first, count);
    for (View<7>* taps : {&chunk.weight, &chunk.logits, &chunk.norms, &chunk.phase_sums}) {
      *taps = taps->slice(0, first, count);
    }
    kernel(chunk);
    inputs.commit(first, count);
    outputs.commit(first, count);
  }
}

}  // namespace

void run_planar(const AggregationParams& p, Writes writes,
                void (*kernel)(const AggregationParams&)) {
  for (const AggregationParams& part : segments_of(p, writes)) {
    if (!is_scattered(part.input, part) && !is_scattered(part.output, part)) {
      kernel(part);
    } else {
      dispatch_accumulator(p.input.dtype,
                           [&]<class Acc>(Acc) { run_in_chunks<Acc>(part, writes, kernel); });
    }
  }
}

}  // namespace gradops::aggregation
