#include "streamed_plan.h"

#include <algorithm>

#include "streamed.h"

namespace gradops::conv::streamed {
namespace {

// Each box packs the weights again, which costs as much as multiplying a dozen pixels by them.
constexpr int64_t kBoxPixels = 400;
constexpr int64_t kTileBytes = cpu::kL2Bytes / 4;

// A piece of the weights has about this many rows, if that leaves each tap enough terms to repay
// loading and storing its sums.
constexpr int64_t kPieceRows = 576, kLeastTerms = 32, kMostTerms = 256;

int64_t lanes_of(const Plan& plan) { return cpu::lanes_of(accumulator_of(plan.source.dtype)); }
int64_t bytes_of(const Plan& plan) { return size_of(accumulator_of(plan.source.dtype)); }

Blocked oriented(const View<5>& weight, int64_t groups, bool transposed) {
  const Blocked weights = blocked_weights(weight, groups, 1);
  return transposed ? with_channels_swapped(weights) : weights;
}

// The decisions of Plan's constructor, in its order. Each reads only the fields set before it.

int64_t choose_workers(const Convolution& p, const Plan& plan) {
  constexpr double kPackingPixels = 16;
  const double pixels = double(p.output.size[0]) * p.pixels() + kPackingPixels;
  return cpu::workers_for((pixels * p.weight.numel() + 8.0 * plan.target.numel()) / lanes_of(plan));
}

int64_t choose_slice_channels(const Plan& plan) {
  const int64_t terms =
      std::clamp(kPieceRows / plan.taps() / kLeastTerms * kLeastTerms, kLeastTerms, kMostTerms);
  const int64_t even = even_part(plan.sources(), plan.in_pairs ? 2 * terms : terms);
  return lesser(round_up(even, kLeastTerms), plan.sources());
}

Boxes choose_boxes(const Convolution& p, const Plan& plan) {
  const int64_t vectors = ceil_div(plan.targets(), lanes_of(plan));
  int64_t phases = 1, strides = 1;
  for (const AxisMap& map : plan.stencil) {
    phases *= map.period;
    strides *= map.taps > 1 ? map.stride : 1;
  }
  const int64_t pixel_bytes = strides * plan.slice_channels * bytes_of(plan) +
                              cpu::panel_vectors(vectors) * cpu::kVectorBytes;
  return {plan.stencil,
          {kBoxPixels * lesser(phases, 2), 0, 1},
          {scratch_per_worker(p, plan.workers) / 2, 0, pixel_bytes},
          {1, 1, 1, 1},
          plan.groups() * vectors,
          plan.workers};
}

int64_t choose_task_channels(const Convolution& p, const Plan& plan) {
  const int64_t vectors = ceil_div(plan.targets(), lanes_of(plan));
  const int64_t share = ceil_div(plan.boxes.count() * plan.groups() * vectors, plan.workers);
  const int64_t panel = cpu::panel_vectors(lesser(vectors, share));
  const int64_t room = lesser(kTileBytes, scratch_per_worker(p, plan.workers) / 4);
  const int64_t panels = greater(room / (plan.tile_pixels() * panel * cpu::kVectorBytes), 1);
  return lesser(panels * panel, lesser(vectors, share)) * lanes_of(plan);
}

// The share of the products that fall on no padding.
double unpadded_share(const Stencil& stencil) {
  const Box whole{{}, per_axis([&](int axis) { return stencil[axis].steps; })};
  double share = 1;
  for (int axis = 1; axis < kAxes; ++axis) {
    const AxisMap& map = stencil[axis];
    double steps = 0;
    for (int64_t tap = 0; tap < map.taps; ++tap)
      steps += unpadded_steps(map, tap, whole, axis).count;
    share *= steps / map.taps / map.steps;
  }
  return share;
}

// Whether dot products would be faster than the other kernels' products in float32.
bool suits_pairs(const Convolution& p, int64_t sources, int64_t targets, bool transposed) {
  if (p.input.dtype != DType::kBFloat16 || !cpu::multiplies_pairs() || sources % 2) return false;
  if (p.taps() > 1) return sources >= (suits_winograd(p, transposed) ? 128 : 32);
  // The other kernels need not transpose planes, and share one pass among a 1x1 layer's gradients.
  const bool is_narrow = lesser(sources, targets) < 64;
  return !is_narrow || (is_channels_last(p.input) && !transposed && p.groups == 1 && sources >= 16);
}

// Whether packing all the weights first, or multiplying padding, would cost the other kernels much.
bool suits_streaming(const Convolution& p, bool transposed) {
  const int64_t bytes = p.weight.numel() / p.groups * size_of(accumulator_of(p.input.dtype));
  if (bytes < 256 << 10 || suits_winograd(p, transposed)) return false;
  if (unpadded_share(make_stencil(p, 1, transposed)) < 0.8) return true;
  return p.output.size[0] * p.pixels() <= kBoxPixels && bytes >= (p.taps() > 1 ? 1 : 4) << 20;
}

}  // namespace

Steps unpadded_steps(const AxisMap& map, int64_t tap, const Box& box, int axis) {
  const int64_t first = greater(box.first[axis], -floor_div(map.shift(tap), map.stride));
  const int64_t last = lesser(floor_div(map.sources - 1 - map.shift(tap), map.stride),
                              floor_div(map.targets - 1 - map.phase(tap), map.period));
  const int64_t count = lesser(last + 1, box.first[axis] + box.extent[axis]) - first;
  return count > 0 ? Steps{first, count} : Steps{};
}

Plan::Plan(const Convolution& p, const Fusion& fusion, bool transposed, bool in_pairs)
    : transposed(transposed),
      in_pairs(in_pairs),
      stencil(make_stencil(p, p.input.size[0], transposed)),
      source(blocked_features(transposed ? p.output : p.input, p.groups, 1)),
      target(blocked_features(transposed ? p.input : p.output, p.groups, 1)),
      relu_output(blocked_features(fusion.relu_output, p.groups, 1)),
      residual(blocked_features(fusion.residual, p.groups, 1)),
      weights(oriented(p.weight, p.groups, transposed)),
      scale(
          oriented(broadcast(transposed ? fusion.scale : View<1>{}, p.weight, 0), p.groups, true)),
      workers(choose_workers(p, *this)),
      slice_channels(choose_slice_channels(*this)),
      boxes(choose_boxes(p, *this)),
      task_channels(choose_task_channels(p, *this)),
      panel_channels(cpu::panel_vectors(task_channels / lanes_of(*this)) * lanes_of(*this)) {}

Reach Plan::reach(const Box& box) const {
  Reach reach;
  for (int axis = 0; axis < kAxes; ++axis) {
    const AxisMap& map = stencil[axis];
    // A single tap reads only every stride-th pixel.
    const int64_t step = map.taps == 1 ? map.stride : 1;
    const int64_t start = box.first[axis] * map.stride + map.min_shift;
    const int64_t first = start < 0 ? floor_mod(start, step) : start;
    const int64_t length = lesser(start + map.span(box.extent[axis]), map.sources) - first;
    reach.first[axis] = length > 0 ? first : 0;
    reach.extent[axis] = ceil_div(greater(length, 0), step);
    reach.step[axis] = step;
  }
  return reach;
}

int64_t Plan::patch_pixels() const {
  return volume(per_axis([&](int axis) {
    const AxisMap& map = stencil[axis];
    return lesser(map.taps == 1 ? boxes.extent()[axis] : map.span(boxes.extent()[axis]),
                  map.sources);
  }));
}

int64_t Plan::tile_pixels() const {
  return volume(extent_of(targets_of(stencil, boxes[0], target)));
}

std::optional<Algorithm> algorithm_of(const Convolution& p, bool scaled, bool transposed) {
  const int64_t sources = transposed ? p.group_outputs() : p.group_inputs();
  const int64_t targets = transposed ? p.group_inputs() : p.group_outputs();
  const auto is_usual = [](const Axis& axis) {
    return axis.mode == PadMode::kZeros && axis.stride <= 4;
  };
  if (p.taps() > kMaxTaps || targets < 8 || !std::ranges::all_of(p.axis, is_usual)) return {};

  // An input gradient's weights take the scale, and are then no longer bfloat16.
  const bool in_pairs = !(transposed && scaled) && suits_pairs(p, sources, targets, transposed);
  if (!in_pairs && !(sources >= kLeastTerms && suits_streaming(p, transposed))) return {};

  const Plan plan(p, {}, transposed, false);
  // Each slice of each tap is a run of the sum, and the accuracy bound has room for only so many.
  const double terms = double(sources) * p.taps();
  if (terms / plan.slice_channels > 4 * std::sqrt(terms)) return {};
  // A large dilation on a large map would pack mostly what no tap reads.
  if (plan.patch_pixels() > 8 * volume(plan.boxes.extent())) return {};
  return in_pairs ? Algorithm::kPairs : Algorithm::kStreamed;
}

}  // namespace gradops::conv::streamed
