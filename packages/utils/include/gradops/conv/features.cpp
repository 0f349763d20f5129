// The output and the input gradient. The rows of the product are pixels, and its terms are taps.
#include <gradops/conv/engine.h>
#include <gradops/conv/patch.h>
#include <gradops/conv/pixel_table.h>
#include <gradops/conv/plan.h>
#include <gradops/cpu/gemm.h>

#include <algorithm>

namespace gradops::conv {
namespace {

// The weights in the order that the products read them, a panel of target channels at a time.
class PackedWeights {
 public:
  PackedWeights(const Plan& plan, const Blocked& weights)
      : panel_channels_(plan.lanes == Lanes::kPixels
                            ? weights.size[kChannel]
                            : cpu::panel_vectors(plan.vectors(weights.size[kChannel])) *
                                  plan.vector_channels()),
        panels_(ceil_div(weights.size[kChannel], panel_channels_)),
        buffer_(make_buffer(plan, weights)) {
    const int64_t workers = cpu::workers_for(weights.numel());
    cpu::parallel_for(workers, plan.chunks() * panels_, [&](int64_t, int64_t task) {
      const int64_t chunk = task / panels_, first = task % panels_ * panel_channels_;
      const int64_t channels = lesser(panel_channels_, weights.size[kChannel] - first);
      const Blocked packed = buffer_[0].slice(
          kBlock, chunk * plan.chunk_blocks * panels_ + task % panels_, plan.blocks_in(chunk), panels_);
      // Unused lanes could hold subnormals, which some processors multiply slowly.
      if (channels < panel_channels_ || plan.groups_in(chunk) % weights.size[kGroup]) clear(packed);
      pack(plan.chunk_of(weights, chunk).slice(kChannel, first, channels), packed,
           plan.groups_in(chunk));
    });
  }

  const void* block(int64_t index) const {
    return address(buffer_[0], index * panels_ * panel_stride());
  }
  int64_t panel_stride() const { return buffer_.layout().stride[kBlock]; }

  int64_t offset(int64_t source_channel, Index tap) const {
    tap[0] = source_channel;
    return dot(tap, axis_strides(buffer_.layout()));
  }

 private:
  Buffer make_buffer(const Plan& plan, Blocked shape) const {
    shape.size[kBlock] *= panels_;
    shape.size[kChannel] = panel_channels_;
    if (plan.planar) {
      return {shape, {kGroup, kChannel, kWidth, kHeight, kDepth, kSourceChannel, kBlock}, 1};
    }
    return {shape, {kGroup, kChannel, kSourceChannel, kWidth, kHeight, kDepth, kBlock}, 1};
  }

  int64_t panel_channels_, panels_;
  Buffer buffer_;
};

// The targets that are congruent to `index`, and the terms that they sum.
struct Phase {
  Index index;
  std::vector<cpu::Term> terms;
};

std::vector<Phase> make_phases(const Plan& plan, const Patch& patch, const PackedWeights& weights) {
  const Stencil& stencil = plan.stencil;
  const Index counts =
      per_axis([&](int axis) { return lesser(stencil[axis].period, stencil[axis].targets); });
  std::vector<Phase> phases;
  for_each_index(counts, [&](const Index& index) { phases.push_back({index, {}}); });

  struct Tap {
    Phase* phase;
    int64_t offset;
  };
  std::vector<Tap> taps;
  const Index kernel = per_axis([&](int axis) { return stencil[axis].taps; });
  for_each_index(kernel, [&](const Index& tap) {
    int64_t place = 0;
    for (int axis = 0; axis < kAxes && place >= 0; ++axis) {
      const int64_t phase = stencil[axis].phase(tap[axis]);
      place = phase < counts[axis] ? place * counts[axis] + phase : -1;
    }
    taps.push_back({place < 0 ? nullptr : &phases[place], patch.tap_offset(tap)});
  });

  patch.for_each_term(kernel, [&](int64_t channel, const Index& at) {
    const Tap& tap = taps[(at[1] * kernel[2] + at[2]) * kernel[3] + at[3]];
    if (!tap.phase) return;
    cpu::Term term{tap.offset + channel * patch.layout().stride[kChannel],
                   weights.offset(channel, at)};
    if (plan.lanes == Lanes::kPixels) std::swap(term.a, term.b);
    tap.phase->terms.push_back(term);
  });
  return phases;
}

// The bias as one pixel of the target, with every block.
Buffer pack_bias(const Plan& plan, const View<1>& bias) {
  const View<5> pixel{bias.data, bias.dtype, {1, bias.size[0], 1, 1, 1}, {0, bias.stride[0]}};
  const Blocked tensor = blocked_features(pixel, plan.groups, plan.target.size[kGroup]);
  Blocked shape = tensor;
  shape.size[kChannel] = round_up(greater(shape.size[kChannel], 1), plan.vector_channels());
  Buffer buffer(shape, {kGroup, kChannel, kBlock, kWidth, kHeight, kDepth, kBatch}, !!bias.data);
  if (bias.data) clear(buffer[0]), pack(tensor, buffer[0], plan.groups);
  return buffer;
}

class Correlation {
 public:
  Correlation(const Plan& plan, const Blocked& weights, const View<1>& bias)
      : plan_(plan),
        channels_(plan.target.size[kChannel]),
        periods_(per_axis([&](int axis) { return plan.stencil[axis].period; })),
        boxes_(plan.boxes(channels_, plan.chunks())),
        patch_(plan.stencil, boxes_.extent(), plan.source, plan.chunk_blocks, plan.planar,
               plan.workers),
        weights_(plan, weights),
        bias_(pack_bias(plan, bias)),
        phases_(make_phases(plan, patch_, weights_)) {}

  void run() const { plan_.lanes == Lanes::kPixels ? along_pixels() : across_channels(); }

 private:
  // Calls f(worker, chunk, box, patch) for each task.
  template <class F>
  void for_each_task(F&& f) const {
    const int64_t chunks = plan_.chunks();
    cpu::parallel_for(plan_.workers, boxes_.count() * chunks, [&](int64_t worker, int64_t task) {
      const int64_t chunk = task % chunks;
      const Box box = boxes_[task / chunks];
      const Blocked source = plan_.chunk_of(plan_.source, chunk);
      f(worker, chunk, box, patch_.load(worker, source, plan_.groups_in(chunk), box));
    });
  }

  // The part of `target` that a box writes.
  Blocked targets_of(const Box& box, const Blocked& target) const {
    const Index first = per_axis([&](int axis) { return box.first[axis] * periods_[axis]; });
    return slice_axes(target, first, per_axis([&](int axis) {
                        return lesser(box.extent[axis] * periods_[axis],
                                      plan_.stencil[axis].targets - first[axis]);
                      }));
  }

  Blocked targets_of(const Phase& phase, const Blocked& targets) const {
    const Index extent = per_axis([&](int axis) {
      return ceil_div(greater(targets.size[kBatch + axis] - phase.index[axis], 0), periods_[axis]);
    });
    return slice_axes(targets, phase.index, extent, periods_);
  }

  static Index extent_of(const Blocked& features) {
    return per_axis([&](int axis) { return features.size[kBatch + axis]; });
  }

  const void* bias_of(int64_t block) const {
    return bias_[0].data ? address(bias_[0], block * bias_.layout().stride[kBlock]) : nullptr;
  }

  void across_channels() const {
    const bool in_place = plan_.is_target_in_place();
    const Blocked largest = targets_of(boxes_[0], plan_.target);
    const Buffer tiles = plan_.target_buffer(extent_of(largest), channels_, plan_.workers);
    const Index strides = axis_strides(in_place ? plan_.target : tiles.layout());
    PixelTable<cpu::Row> pixels(boxes_.extent(), patch_.step_strides(),
                                per_axis([&](int axis) { return strides[axis] * periods_[axis]; }),
                                plan_.workers);

    for_each_task([&](int64_t worker, int64_t chunk, const Box& box, const Blocked& patch) {
      const Blocked target = targets_of(box, plan_.chunk_of(plan_.target, chunk));
      const Blocked tile = in_place ? target : slice_axes(tiles[worker], {}, extent_of(target));
      for (const Phase& phase : phases_) {
        const Blocked sums = targets_of(phase, tile);
        if (sums.numel() == 0) continue;
        const auto rows = pixels.of(worker, extent_of(sums));
        for (int64_t block = 0; block < target.size[kBlock]; ++block) {
          const int64_t index = chunk * plan_.chunk_blocks + block;
          cpu::multiply({.dtype = plan_.dtype,
                         .a = address(patch, block * patch.stride[kBlock]),
                         .b = weights_.block(index),
                         .c = address(sums, block * sums.stride[kBlock]),
                         .rows = rows,
                         .terms = phase.terms,
                         .vectors = plan_.vectors(channels_),
                         .run = cpu::longest_run(phase.terms.size()),
                         .lanewise = plan_.lanes == Lanes::kGroups,
                         .panel_stride = weights_.panel_stride(),
                         .bias = bias_of(index)});
        }
      }
      if (!in_place) unpack(tile, target, plan_.groups_in(chunk));
    });
  }

  // The transposed product: rows are channels, and columns run over a plane of the patch. The sums
  // that fall between its rows are thrown away.
  void along_pixels() const {
    const int64_t width = cpu::lanes_of(plan_.dtype), pitch = patch_.layout().stride[kHeight];
    const Index steps = patch_.step_strides();
    Blocked shape = plan_.target;
    shape.size[kBlock] = shape.size[kBatch] = shape.size[kDepth] = shape.size[kHeight] = 1;
    shape.size[kWidth] = round_up(boxes_.extent()[2] * pitch, width);
    const Buffer tiles(shape, {kGroup, kWidth, kHeight, kChannel, kDepth, kBatch, kBlock},
                       plan_.workers);
    std::vector<cpu::Row> rows;
    for (int64_t k = 0; k < channels_; ++k) rows.push_back({k, k * shape.size[kWidth]});

    for_each_task([&](int64_t worker, int64_t chunk, const Box& box, const Blocked& patch) {
      Blocked tile = tiles[worker];
      tile.stride[kHeight] = pitch;
      for (const Phase& phase : phases_) {
        const Blocked target = targets_of(phase, targets_of(box, plan_.chunk_of(plan_.target, chunk)));
        if (target.numel() == 0) continue;
        const Index extent = extent_of(target);
        const int64_t vectors = ceil_div((extent[2] - 1) * pitch + extent[3], width);
        for_each_index({target.size[kBlock], extent[0], extent[1], 1}, [&](const Index& at) {
          const int64_t block = at[0], index = chunk * plan_.chunk_blocks + block;
          const Index plane{at[1], at[2], 0, 0};
          if (bias_of(index)) {
            const Blocked bias = bias_[0].slice(kBlock, index, 1).slice(kWidth, 0, vectors * width, 0);
            pack(bias, tile, 1);
          }
          cpu::multiply({.dtype = plan_.dtype,
                         .a = weights_.block(index),
                         .b = address(patch, block * patch.stride[kBlock] + dot(plane, steps)),
                         .c = tile.data,
                         .rows = rows,
                         .terms = phase.terms,
                         .vectors = vectors,
                         .run = cpu::longest_run(phase.terms.size()),
                         .accumulate = bias_of(index) != nullptr});
          unpack(tile, slice_axes(target.slice(kBlock, block, 1), plane, {1, 1, extent[2], extent[3]}), 1);
        });
      }
    });
  }

  const Plan& plan_;
  int64_t channels_;  // A group's, in the target.
  Index periods_;
  Boxes boxes_;
  Patch patch_;
  PackedWeights weights_;
  Buffer bias_;
  std::vector<Phase> phases_;
};

void correlate(const Convolution& p, bool transposed) {
  const Plan plan(make_stencil(p, p.input.size[0], transposed), transposed ? p.output : p.input,
                  transposed ? p.input : p.output, p.groups, true);
  Blocked weights = blocked_weights(p.weight, p.groups, plan.source.size[kGroup]);
  if (transposed) {
    std::swap(weights.size[kChannel], weights.size[kSourceChannel]);
    std::swap(weights.stride[kChannel], weights.stride[kSourceChannel]);
  }
  Correlation(plan, weights, p.bias).run();
}

}  // namespace

void write_output(const Convolution& p) { correlate(p, false); }
void write_input(const Convolution& p) { correlate(p, true); }

}  // namespace gradops::conv
