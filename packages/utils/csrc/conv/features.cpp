// The general kernel of the output and of the input gradient.
//
// The weights are packed once. Each task then packs the patch of one box, and multiplies: the
// product's rows are pixels, and its terms are the taps of every source channel. A strided input
// gradient takes one product for each phase, all from the same patch. The sums go to the target in
// place or through a buffer. Workers divide the boxes, and where a box falls between two of them,
// its target channels. So a wide layer keeps them all busy on a small map.

#include <gradops/cpu/gemm.h>

#include "general.h"
#include "packed_weights.h"
#include "tables.h"
#include "winograd.h"

namespace gradops::conv {
namespace {

// A phase is the targets whose positions are congruent to `index` modulo the periods, with the
// terms that they sum.
template <class Term>
struct Phase {
  Index index;
  std::vector<Term> terms;
};

template <class Term>
std::vector<Phase<Term>> make_phases(const Patch& patch, const PackedWeights& weights) {
  const Stencil& stencil = patch.stencil();
  const Index counts =
      per_axis([&](int axis) { return lesser(stencil[axis].period, stencil[axis].targets); });
  std::vector<Phase<Term>> phases;
  for_each_index(counts, [&](const Index& index) { phases.push_back({index, {}}); });

  for_each_tap<Term>(patch, weights.layout(), [&](const Index& tap, const Term& term) {
    int64_t place = 0;
    for (int axis = 1; axis < kAxes; ++axis) {
      const int64_t phase = stencil[axis].phase(tap[axis]);
      if (phase >= counts[axis]) return;
      place = place * counts[axis] + phase;
    }
    phases[place].terms.push_back(term);
  });
  return phases;
}

class Correlation {
 public:
  Correlation(const Plan& plan, const Blocked& weights, const Blocked& scale, const View<1>& bias,
              bool relu)
      : plan_(plan),
        relu_(relu),
        channels_(plan.target.size[kChannel]),
        periods_(per_axis([&](int axis) { return plan.stencil[axis].period; })),
        boxes_(plan.boxes(plan.chunks())),
        patch_(plan, boxes_.extent()),
        weights_(plan, weights, scale, bias),
        run_(cpu::longest_run(weights.size[kSourceChannel] * unpadded_taps(plan.stencil))) {}

  // Returns false if the plan is for Winograd, and these values need direct products.
  [[nodiscard]] bool run() const {
    if (plan_.winograd) return !weights_.has_zero_tap() && by_winograd();
    if (plan_.lanes == Lanes::kPixels) {
      along_pixels();
    } else if (plan_.slides) {
      across_lanes<cpu::Line, cpu::Line>();
    } else {
      across_lanes<cpu::Row, cpu::Term>();
    }
    return true;
  }

 private:
  struct Task {
    int64_t worker, chunk, first_channel;
    Box box;
    Blocked patch, target, residual;  // The last two have only the task's channels.
    cpu::Prefetcher prefetcher;
  };

  // Calls f(task) on the workers for each task, once its patch is loaded.
  template <class F>
  void for_each_task(F&& f) const {
    const int64_t chunks = plan_.chunks(), tasks = boxes_.count() * chunks;
    const auto chunk_of = [&](const Blocked& all, int64_t task) {
      return plan_.chunk_of(all, task % chunks);
    };
    const auto read_by = [&](const Blocked& all, int64_t task) {
      return patch_.reach(chunk_of(all, task), boxes_[task / chunks]);
    };
    const auto written_by = [&](const Blocked& all, int64_t task) {
      return targets_of(plan_.stencil, boxes_[task / chunks], chunk_of(all, task));
    };
    const auto footprint = [&](int64_t reader, int64_t writer) {
      return Footprint{read_by(plan_.source, reader),
                       written_by(plan_.target, writer),
                       plan_.relu_output.data ? read_by(plan_.relu_output, reader)
                                              : written_by(plan_.residual, reader),
                       {}};
    };
    const PrefetchPlan prefetch_plan(plan_, tasks, footprint(0, 0));
    // A task writes a target in place from its very start, so the task before it must prefetch
    // that. A buffered target is written last, so a task prefetches its own.
    const int64_t lead = plan_.target_in_place;

    // The unit of work is a vector of one task's target channels, if those are in the lanes.
    const int64_t unit = plan_.lanes == Lanes::kChannels ? plan_.vector_channels() : channels_;
    const int64_t units = ceil_div(channels_, unit);
    const auto start = [&](int64_t worker) -> int64_t {
      return std::llround(boxes_.holding(double(worker) / plan_.workers) * chunks * units);
    };

    cpu::report_division(plan_.workers, std::ceil(boxes_.whole_count() * chunks * units));
    cpu::run_workers(plan_.workers, [&](int64_t worker) {
      for (int64_t at = start(worker), end = start(worker + 1); at < end;
           at = round_up(at + 1, units)) {
        const int64_t index = at / units, chunk = index % chunks, first = at % units * unit;
        const int64_t channels = lesser((end - at) * unit, channels_ - first);
        const Box box = boxes_[index / chunks];
        Task task{worker,
                  chunk,
                  first,
                  box,
                  patch_.load(worker, chunk_of(plan_.source, index),
                              chunk_of(plan_.relu_output, index), plan_.groups_in(chunk), box),
                  written_by(plan_.target, index).slice(kChannel, first, channels),
                  written_by(plan_.residual, index).slice(kChannel, first, channels),
                  {}};
        if ((index + 1) * units < end) {
          task.prefetcher = prefetch_plan(footprint(index + 1, index + lead));
        }
        f(task);
      }
    });
  }

  // Calls f(weights, epilogue, sums) for each panel of one block of a task. `sums` and `residual`
  // start at the task's first channel.
  template <class F>
  void for_each_panel(const Task& task, int64_t block, const Blocked& sums, const Blocked& residual,
                      F&& f) const {
    const int64_t index = task.chunk * plan_.chunk_blocks + block;
    for (int64_t done = 0, all = task.target.size[kChannel]; done < all;) {
      const Blocked weights = weights_.weights_of(index, task.first_channel + done);
      const int64_t channels = lesser(weights.size[kChannel], all - done);
      const auto panel_of = [&](const Blocked& features) {
        return features.slice(kBlock, block, 1).slice(kChannel, done, channels);
      };
      const void* const bias = weights_.bias_of(index, task.first_channel + done).data;
      f(weights, cpu::Epilogue{bias, panel_of(residual).data, relu_}, panel_of(sums));
      done += channels;
    }
  }

  // Returns the task's residual laid out like `tile`, copying it into the tile if
  // it is not already.
  Blocked residual_for(const Blocked& tile, const Task& task) const {
    if (!task.residual.data || (plan_.target_in_place && is_laid_out_like(task.residual, tile))) {
      return task.residual;
    }
    pack(task.residual, tile, plan_.groups_in(task.chunk));
    return tile;
  }

  Blocked in_phase(const Index& phase, const Blocked& targets) const {
    const Index extent = per_axis([&](int axis) {
      return ceil_div(greater(targets.size[kBatch + axis] - phase[axis], 0), periods_[axis]);
    });
    return slice_axes(targets, phase, extent, periods_);
  }

  // Computes with channels or groups in the lanes, by cpu/gemm.h or, for lines, by cpu/slide.h.
  template <class Row, class Term>
  void across_lanes() const {
    const auto phases = make_phases<Term>(patch_, weights_);
    const bool in_place = plan_.target_in_place;
    const Index largest = extent_of(targets_of(plan_.stencil, boxes_[0], plan_.target));
    const Buffer tiles = plan_.target_buffer(largest);
    const Index strides = axis_strides(in_place ? plan_.target : tiles.layout());
    PixelTable<Row> pixels(
        patch_, per_axis([&](int axis) { return strides[axis] * periods_[axis]; }), plan_.workers);

    for_each_task([&](Task& task) {
      const Blocked& target = task.target;
      const Blocked tile =
          in_place ? target : slice_axes(tiles[task.worker], {}, extent_of(target));
      const Blocked residual = residual_for(tile, task);
      for (const Phase<Term>& phase : phases) {
        const Blocked sums = in_phase(phase.index, tile).slice(kBlock, 0, target.size[kBlock]);
        if (sums.numel() == 0) continue;
        const std::span<const Row> rows = pixels.of(task.worker, extent_of(sums));
        for (int64_t block = 0; block < (plan_.joins_blocks ? 1 : sums.size[kBlock]); ++block) {
          const void* const patch = task.patch.slice(kBlock, block, 1).data;
          for_each_panel(task, block, sums, residual,
                         [&](const Blocked& weights, cpu::Epilogue epilogue, const Blocked& panel) {
                           auto job =
                               product(rows, phase.terms, task.box, patch, weights.data, panel);
                           job.epilogue = epilogue;
                           multiply(job, task, sums);
                         });
        }
      }
      if (!in_place) unpack(tile, target, plan_.groups_in(task.chunk));
    });
  }

  void multiply(const cpu::Product& job, Task& task, const Blocked&) const {
    cpu::multiply(job, task.prefetcher);
  }

  void multiply(const cpu::SlidingProduct& job, Task& task, const Blocked& sums) const {
    if (!plan_.joins_blocks) return cpu::multiply(job, task.prefetcher);
    const cpu::ChannelBlocks blocks = plan_.blocks(task.patch, sums, weights_.layout());
    cpu::multiply_to_pixels(job, blocks, task.prefetcher);
  }

  cpu::Product product(std::span<const cpu::Row> rows, std::span<const cpu::Term> terms, const Box&,
                       const void* patch, const void* weights, const Blocked& sums) const {
    return {.dtype = plan_.dtype,
            .a = patch,
            .b = weights,
            .c = sums.data,
            .rows = rows,
            .terms = terms,
            .vectors = plan_.vectors(sums.size[kChannel]),
            .run = run_,
            .elements = plan_.elements(),
            .tail = int(plan_.target_in_place ? sums.size[kChannel] % plan_.vector_channels() : 0)};
  }

  cpu::SlidingProduct product(std::span<const cpu::Line> rows, std::span<const cpu::Line> terms,
                              const Box& box, const void* patch, const void* weights,
                              const Blocked& sums) const {
    const auto [origin, size] = patch_.bounds(box);
    return {.dtype = plan_.dtype,
            .a = patch,
            .b = weights,
            .c = sums.data,
            .rows = rows,
            .terms = terms,
            .a_step = patch_.line_stride(),
            .b_step = plan_.stencil[3].tap_spacing() * weights_.layout().stride[kWidth],
            .c_step = plan_.stencil[3].step_spacing() * sums.stride[kWidth],
            .run = run_,
            .origin = origin,
            .size = size};
  }

  bool by_winograd() const {
    const bool in_place = plan_.target_in_place;
    const Buffer tiles = plan_.target_buffer(boxes_.extent());
    const Winograd winograd(plan_, patch_, weights_.layout());
    std::atomic<bool> is_finite = true;
    for_each_task([&](Task& task) {
      if (!is_finite) return;
      const Blocked tile =
          in_place ? task.target : slice_axes(tiles[task.worker], {}, task.box.extent);
      winograd.transform_source(task.worker, task.patch, task.box.extent);
      for_each_panel(
          task, 0, tile, residual_for(tile, task),
          [&](const Blocked& weights, cpu::Epilogue epilogue, const Blocked& panel) {
            if (!winograd.write_target(task.worker, weights, epilogue, panel, task.prefetcher)) {
              is_finite = false;
            }
          });
      if (!in_place) unpack(tile, task.target, 1);
    });
    return is_finite;
  }

  // Computes with pixels in the lanes. The product is transposed: its rows are channels,
  // and its columns run over a plane of the patch. The sums that fall between the plane's
  // rows are thrown away.
  void along_pixels() const {
    const int64_t width = cpu::lanes_of(plan_.dtype), pitch = patch_.layout().stride[kHeight];
    Blocked shape = slice_axes(plan_.target.slice(kBlock, 0, 1), {}, {1, 1, 1, 1});
    shape.size[kWidth] = round_up(boxes_.extent()[2] * pitch, width);
    const Buffer tiles(shape, {kGroup, kWidth, kHeight, kChannel, kDepth, kBatch, kBlock},
                       plan_.workers);
    std::vector<cpu::Row> rows;
    for (int64_t k = 0; k < channels_; ++k) rows.push_back({k, k * shape.size[kWidth]});
    auto phases = make_phases<cpu::Term>(patch_, weights_);
    for (auto& phase : phases) {
      for (cpu::Term& term : phase.terms) std::swap(term.a, term.b);
    }

    for_each_task([&](Task& task) {
      const Blocked& patch = task.patch;
      Blocked tile = tiles[task.worker];
      tile.stride[kHeight] = pitch;
      for (const auto& phase : phases) {
        const Blocked target = in_phase(phase.index, task.target);
        if (target.numel() == 0) continue;
        const Index extent = extent_of(target);
        const int64_t vectors = ceil_div((extent[2] - 1) * pitch + extent[3], width);
        for_each_index({target.size[kBlock], extent[0], extent[1], 1}, [&](const Index& at) {
          const int64_t block = task.chunk * plan_.chunk_blocks + at[0];
          const Index plane{at[1], at[2], 0, 0};
          const Blocked bias = weights_.bias_of(block);
          if (bias.data) pack(bias.slice(kWidth, 0, vectors * width, 0), tile, 1);
          cpu::multiply(cpu::Product{.dtype = plan_.dtype,
                                     .a = weights_.weights_of(block).data,
                                     .b = address(patch, at[0] * patch.stride[kBlock] +
                                                             dot(plane, patch_.step_strides())),
                                     .c = tile.data,
                                     .rows = rows,
                                     .terms = phase.terms,
                                     .vectors = vectors,
                                     .run = run_,
                                     .accumulate = bias.data != nullptr,
                                     .epilogue = {.relu = relu_}},
                        task.prefetcher);
          const Blocked part = target.slice(kBlock, at[0], 1);
          unpack(tile, slice_axes(part, plane, {1, 1, extent[2], extent[3]}), 1);
        });
      }
    });
  }

  const Plan& plan_;
  bool relu_;
  int64_t channels_;  // The target channels of one group.
  Index periods_;
  Boxes boxes_;
  Patch patch_;
  PackedWeights weights_;
  int64_t run_;
};

// Returns the weight with the plan's target channels first.
Blocked oriented(const View<5>& weight, const Plan& plan, bool transposed) {
  Blocked weights = blocked_weights(weight, plan.groups, plan.source.size[kGroup]);
  if (!transposed) return weights;
  weights = with_channels_swapped(weights);
  // Winograd's transform takes the taps in the order in which they read the source.
  return plan.winograd ? weights.slice(kHeight, 2, 3, -1).slice(kWidth, 2, 3, -1) : weights;
}

}  // namespace

void general::write_features(const Convolution& p, const Fusion& fusion, bool transposed) {
  for (const Algorithm algorithm : {Algorithm::kWinograd, Algorithm::kDirect}) {
    const Plan plan(p, transposed ? Result::kInput : Result::kOutput, fusion, algorithm);
    const Blocked weights = oriented(p.weight, plan, transposed);
    const Blocked scale = oriented(broadcast(fusion.scale, p.weight, 0), plan, transposed);
    if (Correlation(plan, weights, scale, p.bias, fusion.relu).run()) return;
  }
}

}  // namespace gradops::conv
