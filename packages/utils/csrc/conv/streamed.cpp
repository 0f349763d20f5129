// The loops of streamed.h. A task sums some target channels of one box in a tile:
//
//   for each slice of the source channels:  pack the pixels that the box reaches
//     for each panel of the target channels:  pack that piece of the weights
//       for each tap:  tile += pixels * weights
//
// and then applies the epilogue on the tile's way to the target.
#include "streamed.h"

#include <gradops/cpu/tile.h>

#include <atomic>

#include "pairs.h"
#include "streamed_plan.h"

namespace gradops::conv::streamed {
namespace {

// Gives `shape` the memory at `data`, as a dense matrix with a row of `pitch` elements for each
// index of the dimensions in `rows`, which are listed from the innermost.
Blocked as_matrix(Blocked shape, void* data, int64_t pitch, std::initializer_list<Dim> rows) {
  shape.data = data;
  shape.dtype = accumulator_of(shape.dtype);
  shape.stride[kChannel] = 1;
  for (const Dim dim : rows) shape.stride[dim] = std::exchange(pitch, pitch * shape.size[dim]);
  return shape;
}

Blocked pixel_matrix(const Blocked& features, void* data, int64_t pitch) {
  return as_matrix(features, data, pitch, {kWidth, kHeight, kDepth, kBatch});
}

Blocked weight_matrix(const Blocked& weights, void* data, int64_t pitch) {
  return as_matrix(weights, data, pitch, {kSourceChannel, kWidth, kHeight, kDepth});
}

// The `index`-th of `count` equal parts of a region.
cpu::Prefetcher::Region part_of(const void* base, std::span<const int64_t> lines, int64_t index,
                                int64_t count) {
  const int64_t first = lines.size() * index / count;
  return {base, lines.subspan(first, lines.size() * (index + 1) / count - first)};
}

// result = relu(sum * scale + bias + residual). The residual may have no data.
template <class Acc>
struct Epilogue {
  const Acc *scale, *bias;
  Blocked residual;
  bool relu;
};

// Writes the tile through the epilogue to a target whose channels are adjacent. It may be the tile.
template <class Acc>
void apply_epilogue(const Blocked& tile, const Epilogue<Acc>& epilogue, const Blocked& target) {
  using V = cpu::Vec<Acc>;
  const Blocked& residual = epilogue.residual;
  const auto write_row = [&]<class T, class Result>(const Acc* sums, const T* addends,
                                                    Result* results) {
    // These are local copies, because after each store the compiler would have to read them again.
    const Acc *const scale = epilogue.scale, *const bias = epilogue.bias;
    const int64_t channels = tile.size[kChannel], spacing = residual.stride[kChannel];
    const int64_t steps[] = {tile.stride[kWidth], residual.stride[kWidth], target.stride[kWidth]};
    const bool has_relu = epilogue.relu;
    for (int64_t x = 0, width = tile.size[kWidth]; x < width; ++x) {
      cpu::for_each_vector_split<V>(channels, [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
        V sum = lanes.load(sums + x * steps[0] + k) * lanes.load(scale + k) + lanes.load(bias + k);
        if (addends) sum += lanes.load(addends + x * steps[1] + k * spacing, spacing);
        lanes.store(results + x * steps[2] + k, has_relu ? relu(sum) : sum);
      });
    }
  };
  const Index rows{tile.size[kBatch], tile.size[kDepth], tile.size[kHeight], 1};
  dispatch_within<Acc>(residual.data ? residual.dtype : target.dtype, [&]<class T>(T) {
    for_each_index(rows, [&](const Index& at) {
      const Acc* const sums = tile.at<Acc>(0, 0, 0, at[0], at[1], at[2]);
      const T* const addends =
          residual.data ? residual.at<T>(0, 0, 0, at[0], at[1], at[2]) : nullptr;
      if (target.dtype == kDTypeOf<Acc>) {
        write_row(sums, addends, target.at<Acc>(0, 0, 0, at[0], at[1], at[2]));
      } else {
        write_row(sums, addends, target.at<T>(0, 0, 0, at[0], at[1], at[2]));
      }
    });
  });
}

template <class Acc>
class Correlation {
 public:
  Correlation(const Plan& plan, const View<1>& bias, const Fusion& fusion)
      : plan_(plan),
        fusion_(fusion),
        units_(ceil_div(plan.targets(), kLanes)),
        tile_pitch_(plan.task_channels + (plan.task_channels % (4 * kLanes) ? 0 : kLanes)),
        // Alike products of pairs have 16 bits, so hundreds of them add up without rounding.
        run_(plan.in_pairs ? plan.slice_channels : cpu::longest_run(plan.sources())),
        patches_(plan.workers, plan.patch_pixels() * plan.slice_channels + kLanes),
        pieces_(plan.workers, plan.taps() * plan.slice_channels * plan.panel_channels),
        tiles_(plan.workers, plan.tile_pixels() * tile_pitch_),
        rows_(plan.workers, plan.taps() * volume(plan.boxes.extent())),
        bias_(per_channel(bias, 0)),
        scale_(per_channel(plan.transposed ? View<1>{} : fusion.scale, 1)) {
    for (int64_t k = 0; k < words(plan.slice_channels); ++k) {
      terms_.push_back({k, k * plan.panel_channels});
    }
    const Task first = task_at(0, units_);
    weight_lines_ = cache_lines(piece_of(plan.weights, first, 0, 0));
    source_lines_ = cache_lines(slice_of(plan.source, first, 0));
    target_lines_ = cache_lines(targets_of(plan.target, first));
    residual_lines_ = cache_lines(targets_of(plan.residual, first));
  }

  // Returns false if the plan is for pairs, and these values need products in float32.
  [[nodiscard]] bool run() const {
    // The unit of work is a vector of one box's target channels, in one group.
    const int64_t units = plan_.groups() * units_;
    const auto start = [&](int64_t worker) -> int64_t {
      return std::llround(plan_.boxes.holding(double(worker) / plan_.workers) * units);
    };
    std::atomic<bool> is_exact = true;
    cpu::report_division(plan_.workers, std::ceil(plan_.boxes.whole_count() * units));
    cpu::run_workers(plan_.workers, [&](int64_t worker) {
      const int64_t end = start(worker + 1);
      for (Task task = task_at(start(worker), end); task.channels && is_exact;) {
        const Task next = task_at(task.end, end);
        if (!compute(worker, task, next)) is_exact = false;
        task = next;
      }
    });
    return is_exact;
  }

 private:
  using V = cpu::Vec<Acc>;
  static constexpr int64_t kLanes = cpu::kLanes<V>;

  struct Task {
    int64_t group, first_channel, channels;
    int64_t end;  // The unit after its last.
    Box box;
    Reach reach;
  };

  // For each tap, the pixels that it adds to.
  struct Taps {
    std::array<std::span<const cpu::Row>, kMaxTaps> rows;
    int64_t products = 0;
  };

  // The task that starts at a unit. At the worker's `end` it has no channels.
  Task task_at(int64_t unit, int64_t end) const {
    if (unit >= end) return {};
    const int64_t index = unit / units_, first = unit % units_ * kLanes;
    const int64_t left = lesser((end - unit) * kLanes, plan_.targets() - first);
    const int64_t channels = lesser(plan_.task_channels, left);
    const Box box = plan_.boxes[index / plan_.groups()];
    return {.group = index % plan_.groups(),
            .first_channel = first,
            .channels = channels,
            .end = unit + ceil_div(channels, kLanes),
            .box = box,
            .reach = plan_.reach(box)};
  }

  int64_t words(int64_t channels) const { return plan_.in_pairs ? channels / 2 : channels; }
  int64_t channels_in(int64_t slice) const {
    return lesser(plan_.slice_channels, plan_.sources() - slice * plan_.slice_channels);
  }

  Blocked slice_of(const Blocked& source, const Task& task, int64_t slice) const {
    return slice_axes(source.slice(kBlock, task.group, 1), task.reach.first, task.reach.extent,
                      task.reach.step)
        .slice(kChannel, slice * plan_.slice_channels, channels_in(slice));
  }

  Blocked piece_of(const Blocked& weights, const Task& task, int64_t slice, int64_t panel) const {
    const int64_t first = panel * plan_.panel_channels;
    return weights.slice(kBlock, task.group, 1)
        .slice(kChannel, task.first_channel + first,
               lesser(plan_.panel_channels, task.channels - first))
        .slice(kSourceChannel, slice * plan_.slice_channels, channels_in(slice));
  }

  Blocked targets_of(const Blocked& target, const Task& task) const {
    return conv::targets_of(plan_.stencil, task.box, target.slice(kBlock, task.group, 1))
        .slice(kChannel, task.first_channel, task.channels);
  }

  bool compute(int64_t worker, const Task& task, const Task& next) const {
    const Blocked target = targets_of(plan_.target, task);
    const Blocked residual = targets_of(plan_.residual, task);
    const Blocked tile = pixel_matrix(target, tiles_[worker], tile_pitch_);
    const Taps taps = list_pixels(worker, task, tile);
    // If one tap writes every sum, they need not start at zero.
    const bool overwrites = std::ssize(taps.rows[0]) == volume(extent_of(tile));
    if (!overwrites) clear(tile.slice(kChannel, 0, round_up(task.channels, kLanes)));

    const int64_t slices = ceil_div(plan_.sources(), plan_.slice_channels);
    const int64_t panels = ceil_div(task.channels, plan_.panel_channels);
    for (int64_t slice = 0; slice < slices; ++slice) {
      if (!pack_patch(worker, task, slice)) return false;
      const bool is_last = slice + 1 == slices;
      const Task& later = is_last ? next : task;
      const int64_t later_slice = is_last ? 0 : slice + 1, terms = words(channels_in(slice));
      const void* const source =
          later.channels ? slice_of(plan_.source, later, later_slice).data : nullptr;

      for (int64_t panel = 0; panel < panels; ++panel) {
        if (!pack_piece(worker, task, slice, panel)) return false;
        const int64_t first = panel * plan_.panel_channels;
        const int64_t vectors =
            ceil_div(lesser(plan_.panel_channels, task.channels - first), kLanes);
        const void* const weights =
            panel + 1 < panels ? piece_of(plan_.weights, task, slice, panel + 1).data
            : later.channels   ? piece_of(plan_.weights, later, later_slice, 0).data
                               : nullptr;
        cpu::Prefetcher prefetcher(
            {{weights, weight_lines_},
             part_of(source, source_lines_, panel, panels),
             part_of(is_last ? target.data : nullptr, target_lines_, panel, panels),
             part_of(is_last ? residual.data : nullptr, residual_lines_, panel, panels)},
            taps.products * terms * vectors);
        for (int64_t tap = 0; tap < plan_.taps(); ++tap) {
          cpu::multiply(cpu::Product{.dtype = kDTypeOf<Acc>,
                                     .a = patches_[worker],
                                     .b = pieces_[worker] + tap * terms * plan_.panel_channels,
                                     .c = tiles_[worker] + first,
                                     .rows = taps.rows[tap],
                                     .terms = std::span(terms_).first(terms),
                                     .vectors = vectors,
                                     .run = run_,
                                     .elements = plan_.in_pairs ? cpu::Elements::kPairs
                                                                : cpu::Elements::kScalars,
                                     .accumulate = !overwrites || slice > 0 || tap > 0},
                        prefetcher);
        }
      }
    }

    const int64_t channel = task.group * plan_.targets() + task.first_channel;
    const Epilogue<Acc> epilogue{&scale_[channel], &bias_[channel], residual, fusion_.relu};
    if (target.stride[kChannel] == 1) {
      apply_epilogue(tile, epilogue, target);
    } else {
      apply_epilogue(tile, epilogue, tile);
      unpack(tile, target, 1);
    }
    return true;
  }

  Taps list_pixels(int64_t worker, const Task& task, const Blocked& tile) const {
    const Stencil& stencil = plan_.stencil;
    const Index in_tile = axis_strides(tile);
    const Index in_patch = axis_strides(
        pixel_matrix(slice_of(plan_.source, task, 0), nullptr, words(plan_.slice_channels)));
    Taps taps;
    cpu::Row* row = rows_[worker];
    auto* list = taps.rows.data();
    for_each_index(per_axis([&](int axis) { return stencil[axis].taps; }), [&](const Index& tap) {
      cpu::Row origin{};
      Index extent, a_step, c_step;
      for (int axis = 0; axis < kAxes; ++axis) {
        const AxisMap& map = stencil[axis];
        const auto [first, count] = unpadded_steps(map, tap[axis], task.box, axis);
        const int64_t read = first * map.stride + map.shift(tap[axis]) - task.reach.first[axis];
        const int64_t written = (first - task.box.first[axis]) * map.period + map.phase(tap[axis]);
        origin.a += read / task.reach.step[axis] * in_patch[axis];
        origin.c += written * in_tile[axis];
        extent[axis] = count;
        a_step[axis] = map.stride / task.reach.step[axis] * in_patch[axis];
        c_step[axis] = map.period * in_tile[axis];
      }
      *list++ = {row, size_t(volume(extent))};
      for_each_index(extent, [&](const Index& at) {
        *row++ = {origin.a + dot(at, a_step), origin.c + dot(at, c_step)};
      });
    });
    taps.products = row - rows_[worker];
    return taps;
  }

  // This and `pack_piece` return false if pairs would not be exact.
  bool pack_patch(int64_t worker, const Task& task, int64_t slice) const {
    const Blocked source = slice_of(plan_.source, task, slice);
    const int64_t pitch = plan_.slice_channels, count = volume(task.reach.extent) * pitch;
    Acc* const patch = patches_[worker];
    if (plan_.in_pairs && source.size[kChannel] < pitch) std::fill_n(patch, count, 0);

    const bool is_masked = plan_.relu_output.data;
    const auto pairs = plan_.in_pairs && !is_masked ? as_pairs(source, kChannel) : std::nullopt;
    if (pairs) {
      pack(*pairs, pixel_matrix(*pairs, patch, pitch / 2), 1);
    } else {
      const Blocked matrix = pixel_matrix(source, patch, pitch);
      pack(source, matrix, 1, fusion_.prologue);
      if (is_masked) apply_relu_backward(slice_of(plan_.relu_output, task, slice), matrix, 1);
    }
    return finish_pairs(patch, count, 1, pairs.has_value());
  }

  bool pack_piece(int64_t worker, const Task& task, int64_t slice, int64_t panel) const {
    const Blocked weights = piece_of(plan_.weights, task, slice, panel);
    const int64_t pitch = plan_.panel_channels, rows = plan_.taps() * channels_in(slice);
    Acc* const piece = pieces_[worker];
    // Unused lanes could hold subnormals, which some processors multiply slowly.
    if (weights.size[kChannel] < pitch) std::fill_n(piece, rows * pitch, 0);

    const auto pairs = plan_.in_pairs ? as_pairs(weights, kSourceChannel) : std::nullopt;
    const Blocked matrix = weight_matrix(pairs.value_or(weights), piece, pitch);
    pack(pairs.value_or(weights), matrix, 1);
    if (plan_.scale.data) multiply_by(piece_of(plan_.scale, task, slice, panel), matrix, 1);
    return finish_pairs(piece, rows, pitch, pairs.has_value());
  }

  bool finish_pairs(Acc* matrix, int64_t rows, int64_t columns, bool are_joined) const {
    if constexpr (std::is_same_v<Acc, float>) {
      if (!plan_.in_pairs) return true;
      if (!are_joined) join_pairs(matrix, rows, columns);
      return are_moderate(matrix, rows / 2 * columns);
    }
    return true;
  }

  std::vector<Acc> per_channel(const View<1>& values, Acc otherwise) const {
    std::vector<Acc> all(plan_.groups() * plan_.targets(), otherwise);
    if (values.data) {
      cpu::copy(
          View<3>{values.data, values.dtype, {1, 1, values.size[0]}, {0, 0, values.stride[0]}},
          cpu::Tile<Acc>{all.data(), 0, 0});
    }
    return all;
  }

  const Plan& plan_;
  const Fusion& fusion_;
  int64_t units_;  // In one group.
  int64_t tile_pitch_, run_;
  cpu::Scratch<Acc> patches_, pieces_, tiles_;
  cpu::Scratch<cpu::Row> rows_;
  std::vector<Acc> bias_, scale_;
  std::vector<cpu::Term> terms_;
  // The cache lines of a typical task's parts, which are prefetched.
  std::vector<int64_t> weight_lines_, source_lines_, target_lines_, residual_lines_;
};

}  // namespace

void write_features(const Convolution& p, const Fusion& fusion, bool transposed,
                    Algorithm algorithm) {
  dispatch_accumulator(p.input.dtype, [&]<class Acc>(Acc) {
    for (const bool in_pairs : {algorithm == Algorithm::kPairs, false}) {
      const Plan plan(p, fusion, transposed, in_pairs);
      if (Correlation<Acc>(plan, p.bias, fusion).run()) return;
    }
  });
}

}  // namespace gradops::conv::streamed
