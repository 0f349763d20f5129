#include "plan.h"

#include <gradops/conv/engine.h>
#include <gradops/cpu/gemm.h>

#include <algorithm>

namespace gradops::conv {
namespace {

// A box's patch and target may take this much of the cache. The rest is for the weights, and for
// the tensors on their way in and out.
constexpr int64_t kBoxBytes = cpu::kL2Bytes * 5 / 16;

// A task reads up to this much of each channels-last pixel, so that the hardware can prefetch it.
constexpr int64_t kChunkBytes = cpu::kMaxPixelBytes;

// A weight gradient's sums for one task stay in the L2 cache while boxes pass.
constexpr int64_t kSumBytes = 320 << 10;
// A worker has up to this many copies of them (split_k.h), in half of its scratch.
constexpr int64_t kSumCopies = 3;

// The share of the lanes that would hold real pixels. Vectors run over the patch's rows, padding
// and all, so each step must be the next slot.
double filled_by_pixels(const Stencil& stencil, int64_t lanes) {
  const AxisMap &rows = stencil[2], &columns = stencil[3];
  for (const AxisMap& map : {rows, columns}) {
    if (map.stride > 1 || map.is_sparse(1)) return 0;
  }
  const int64_t run = (rows.steps - 1) * columns.span(columns.steps) + columns.steps;
  return double(rows.steps) * columns.steps / round_up(run, lanes);
}

Lanes choose_lanes(const Stencil& stencil, int64_t groups, int64_t channels, int64_t lanes,
                   bool allows_pixels) {
  const double by_channels = filled(channels, lanes);
  // Groups in the lanes cost more: they load a vector in place of a scalar, and shuffle
  // channels-last pixels.
  const double by_groups = 0.85 * filled(groups, lanes);
  // Unaligned loads take twice as long, which shows unless several channels share each.
  const double by_pixels =
      allows_pixels ? (channels > 1 ? 0.7 : 0.45) * filled_by_pixels(stencil, lanes) : 0;
  if (by_pixels > by_channels && by_pixels > by_groups) return Lanes::kPixels;
  return by_groups > by_channels ? Lanes::kGroups : Lanes::kChannels;
}

// Whether the axis has one tap, which never falls on padding.
bool is_pointwise(const AxisMap& map) {
  return map.taps == 1 && map.min_shift == 0 && (map.steps - 1) * map.stride < map.sources;
}

// The decisions of Plan's constructor, in its order. Each reads only the fields set before it.

// The kernel's taps, over all the source channels of a group.
double count_taps(const Plan& plan) {
  double taps = plan.source.size[kChannel];
  for (const AxisMap& map : plan.stencil) taps *= map.taps;
  return taps;
}

// A strided input gradient divides the taps among its phases.
double count_terms(const Plan& plan) {
  double terms = plan.source.size[kChannel];
  for (const AxisMap& map : plan.stencil) terms *= double(map.taps) / map.period;
  return terms;
}

int64_t choose_workers(const Plan& plan, int64_t target_elements) {
  constexpr double kCopyCycles = 8;
  return cpu::workers_for(target_elements * (plan.terms + kCopyCycles) / cpu::lanes_of(plan.dtype));
}

// Winograd's algorithm saves nothing on boxes of a few tiles, and larger ones may not fit the
// scratch of each of many workers.
bool has_room_for_winograd(const Plan& plan, int64_t scratch_bytes) {
  const int64_t width = cpu::lanes_of(plan.dtype), tiles = Boxes::kLeastSteps / 2;
  const int64_t sources = plan.for_weights ? width : plan.source.size[kChannel];
  const int64_t targets = cpu::panel_vectors(plan.vectors(plan.target.size[kChannel])) * width;
  constexpr int64_t kPoints = 16, kPatchPixels = 6;
  const int64_t box = tiles * ((kPoints + kPatchPixels) * sources + kPoints * targets);
  const int64_t sums = plan.for_weights ? kSumCopies * kPoints * sources * targets : 0;
  return (box + sums) * size_of(plan.dtype) <= scratch_bytes;
}

// Pixels in the lanes need planes. Otherwise a planar patch only spares a planar
// source a transpose.
bool packs_planes(const Plan& plan, bool source_is_channels_last) {
  if (plan.lanes == Lanes::kPixels) return true;
  return plan.lanes == Lanes::kChannels && !source_is_channels_last && !plan.winograd;
}

bool is_depthwise(const Plan& plan) {
  return plan.lanes == Lanes::kGroups && plan.target.size[kChannel] == 1;
}

// Whether the kernels of cpu/slide_blocks.h have room for the taps.
bool has_few_taps(const Plan& plan) {
  return count_taps(plan) <= (plan.for_weights ? cpu::kMaxGradientTaps : cpu::kMaxTaps);
}

// Whether the source must be widened or masked on its way to the products.
bool converts_source(const Plan& plan) {
  return plan.source.dtype != plan.dtype || plan.prologue ||
         (!plan.for_weights && plan.relu_output.data);
}

// Whether a window can slide over the source itself. The window's bounds then supply the padding.
bool slides_in_place(const Plan& plan) {
  const AxisMap& columns = plan.stencil[3];
  const auto is_padded_with_zeros = [](const AxisMap& map) { return map.mode == PadMode::kZeros; };
  return is_depthwise(plan) && !converts_source(plan) && plan.has_whole_vectors(plan.source) &&
         plan.source.stride[kWidth] > 0 && columns.has_lines() &&
         columns.steps > 2 * columns.step_spacing() &&
         (count_taps(plan) <= cpu::kMaxTaps || !has_cache_conflicts(plan.source)) &&
         std::ranges::all_of(plan.stencil, is_padded_with_zeros);
}

// Whether a sliding window pays on a packed patch. A weight gradient has one sum for each tap of a
// line, and with few of them it would wait on their latency.
bool slides_in_patch(const Plan& plan) {
  const AxisMap& columns = plan.stencil[3];
  return is_depthwise(plan) && columns.step_spacing() == 1 && columns.steps >= 4 &&
         columns.longest_line() >= (plan.for_weights ? 4 : 2);
}

// Whether the source is its own patch matrix, as that of a channels-last 1x1 layer is.
bool multiplies_in_place(const Plan& plan, bool source_is_channels_last) {
  return plan.lanes == Lanes::kChannels && source_is_channels_last && !converts_source(plan) &&
         std::ranges::all_of(plan.stencil, is_pointwise) &&
         !(plan.for_weights && has_cache_conflicts(plan.source));
}

// The target must have whole vectors, except that a direct product can mask the
// last that it writes.
bool writes_target_in_place(const Plan& plan, bool target_is_channels_last) {
  const bool can_mask = plan.lanes == Lanes::kChannels && !plan.winograd &&
                        plan.target.dtype == plan.dtype && target_is_channels_last;
  return plan.has_whole_vectors(plan.target) || can_mask;
}

// A weight gradient reads the target once for each block of taps. With many taps, a copy that is
// free of cache conflicts pays for itself.
bool reads_target_in_place(const Plan& plan) {
  const bool is_reread = plan.lanes == Lanes::kChannels && !plan.winograd &&
                         count_taps(plan) >= 16 * cpu::lanes_of(plan.dtype);
  return plan.has_whole_vectors(plan.target) && !plan.relu_output.data &&
         !(is_reread && has_cache_conflicts(plan.target));
}

bool uses_target_in_place(const Plan& plan, bool target_is_channels_last) {
  const Index extent = extent_of(plan.target);
  if (plan.whole_tiles(extent) != extent) return false;
  return plan.for_weights ? reads_target_in_place(plan)
                          : writes_target_in_place(plan, target_is_channels_last);
}

// A chunk is as wide as leaves room for boxes that are taller than their halo.
int64_t max_chunk_bytes(const Plan& plan) {
  if (slides_in_place(plan) && has_few_taps(plan)) return kChunkBytes;
  const auto& [batch, depth, rows, columns] = plan.stencil;
  const double min_slots =
      3.0 * (depth.halo + 1) * (rows.halo + 1) * columns.slots(lesser(columns.steps, 64));
  return lesser(kBoxBytes / min_slots, kChunkBytes);
}

// A task takes several blocks only where they lie side by side in memory.
int64_t choose_chunk_blocks(const Plan& plan, bool source_is_channels_last) {
  if (!source_is_channels_last || plan.winograd) return 1;
  const Blocked& source = plan.source;
  const int64_t block_bytes = source.size[kGroup] * source.size[kChannel] * size_of(plan.dtype);
  return even_part(source.size[kBlock], greater(max_chunk_bytes(plan) / block_bytes, 1));
}

// Cuts a weight gradient into pieces whose sums fit the cache and the scratch. Each piece packs its
// own inputs and outputs, so a square one packs the least.
void choose_piece(Plan& plan, int64_t sets) {
  constexpr int64_t kFewPixels = 128;
  const int64_t inputs = plan.source_channels, vectors = plan.vectors(plan.target_channels);
  const int64_t panel = cpu::panel_vectors(vectors), width = cpu::lanes_of(plan.dtype);
  const bool has_few_pixels = volume(extent_of(plan.target)) / sets <= kFewPixels;
  // With few pixels, writing a piece costs as much as summing it, unless its place is prefetched.
  // Both must then fit the cache. Winograd's transforms cost more than some cache misses.
  const int64_t cached = has_few_pixels  ? kSumBytes / 2
                         : plan.winograd ? kSumBytes
                                         : lesser(kSumBytes, cpu::kL2Bytes * 2 / 5);
  // Winograd's sums are larger than the taps counted here.
  const int64_t room = plan.scratch_bytes / (2 * kSumCopies) * (plan.winograd ? 9.0 / 16 : 1);
  // The sums of this many inputs fit, if the piece is one panel wide.
  const double most_inputs = lesser(cached, room) / (count_taps(plan) / inputs * plan.chunk_blocks *
                                                     panel * cpu::kVectorBytes);

  // A piece of few pixels takes all the inputs that it can, since it writes them as one run.
  const bool is_square = plan.lanes == Lanes::kChannels && !has_few_pixels;
  const int64_t side = is_square ? std::sqrt(most_inputs / (panel * width)) : 0;
  const int64_t most_panels = greater(greater(side, most_inputs / inputs), 1);
  const int64_t panels = even_part(ceil_div(vectors, panel), most_panels);
  plan.target_channels = lesser(panels * panel, vectors) * plan.vector_channels();

  const int64_t most_vectors = greater(most_inputs / (panels * width), 1);
  const int64_t part = even_part(ceil_div(inputs, width), most_vectors) * width;
  if (plan.lanes == Lanes::kChannels) plan.source_channels = lesser(part, inputs);
}

}  // namespace

Plan::Plan(const Convolution& p, Result result, const Fusion& fusion, Algorithm algorithm)
    : for_weights(result == Result::kWeight),
      stencil(make_stencil(p, p.set_size(), result == Result::kInput)),
      groups(p.groups),
      dtype(accumulator_of(p.input.dtype)) {
  const bool transposed = result == Result::kInput;
  const View<5>& from = transposed ? p.output : p.input;
  const View<5>& to = transposed ? p.input : p.output;

  const int64_t width = cpu::lanes_of(dtype);
  const bool allows_pixels = !for_weights && !fusion.residual.data;
  lanes = choose_lanes(stencil, groups, to.size[1] / groups, width, allows_pixels);

  const int64_t block_groups = lanes == Lanes::kGroups ? width : 1;
  source = blocked_features(from, groups, block_groups);
  target = blocked_features(to, groups, block_groups);
  relu_output = blocked_features(fusion.relu_output, groups, block_groups);
  residual = blocked_features(fusion.residual, groups, block_groups);
  prologue = fusion.prologue;

  terms = count_terms(*this);
  workers = choose_workers(*this, to.numel());
  // Winograd's packed weights have 16 points in place of 9 taps.
  const double points = for_weights ? 0 : p.weight.numel() * (7.0 / 9) * size_of(dtype);
  const int64_t beside_points = scratch_per_worker(p, workers, points);
  winograd = algorithm == Algorithm::kWinograd && lanes == Lanes::kChannels &&
             suits_winograd(p, transposed) && has_room_for_winograd(*this, beside_points);
  scratch_bytes = winograd ? beside_points : scratch_per_worker(p, workers);
  planar = packs_planes(*this, is_channels_last(from));
  slides = slides_in_place(*this) || slides_in_patch(*this);
  source_in_place = slides_in_place(*this) || multiplies_in_place(*this, is_channels_last(from));
  target_in_place = uses_target_in_place(*this, is_channels_last(to));
  chunk_blocks = choose_chunk_blocks(*this, is_channels_last(from));
  joins_blocks = slides && has_few_taps(*this) && chunk_blocks > 1;
  source_channels = source.size[kChannel];
  target_channels = target.size[kChannel];
  if (for_weights) choose_piece(*this, p.sets);
}

int64_t Plan::groups_in(int64_t chunk) const {
  const int64_t chunk_groups = chunk_blocks * source.size[kGroup];
  return lesser(chunk_groups, groups - chunk * chunk_groups);
}

int64_t Plan::vector_channels() const {
  return lanes == Lanes::kChannels ? cpu::lanes_of(dtype) : 1;
}

int64_t Plan::panel_channels() const {
  if (lanes == Lanes::kPixels) return target_channels;
  return cpu::panel_vectors(vectors(target_channels)) * vector_channels();
}

bool Plan::has_whole_vectors(const Blocked& features) const {
  const int64_t width = cpu::lanes_of(dtype), channels = features.size[kChannel];
  if (features.dtype != dtype || lanes == Lanes::kPixels) return false;
  if (lanes == Lanes::kChannels) return features.stride[kChannel] == 1 && channels % width == 0;
  return channels == 1 && features.stride[kGroup] == 1 && groups % width == 0;
}

Buffer Plan::target_buffer(const Index& pixels) const {
  Blocked shape = target;
  shape.size[kBlock] = chunk_blocks;
  shape.size[kChannel] = round_up(target_channels, vector_channels());
  for (int axis = 0; axis < kAxes; ++axis) shape.size[kBatch + axis] = whole_tiles(pixels)[axis];
  return {shape,
          {kGroup, kChannel, kBlock, kWidth, kHeight, kDepth, kBatch},
          target_in_place ? 0 : workers,
          {kWidth}};
}

cpu::ChannelBlocks Plan::blocks(const Blocked& patch, const Blocked& other,
                                const Blocked& weights) const {
  return {.count = other.size[kBlock],
          .a = patch.stride[kBlock],
          .b = (for_weights ? other : weights).stride[kBlock],
          .c = (for_weights ? weights : other).stride[kBlock],
          .a_pitch = source_in_place ? stencil[2].stride * source.stride[kHeight] : 0,
          .other_pitch = target_in_place ? other.stride[kHeight] : 0,
          .new_rows = stencil[2].stride};
}

Boxes Plan::boxes(int64_t repeats) const {
  const int64_t bytes = chunk_blocks * source.size[kGroup] * size_of(dtype);
  const int64_t sources = bytes * source_channels;
  const int64_t targets = bytes * round_up(target_channels, vector_channels());

  // When both tensors stream through in place, only a few rows need stay cached, so
  // boxes can be larger. Winograd's points take room too.
  const bool streams = joins_blocks && source_in_place && target_in_place && stencil[2].period == 1;
  const BoxLimit cache{streams ? 8 * kBoxBytes : kBoxBytes / (winograd ? 2 : 1), sources, targets};

  // There are four points for each pixel. A weight gradient leaves half the scratch to its sums.
  const int64_t points = 4 * (sources + (for_weights ? targets : bytes * panel_channels()));
  const BoxLimit scratch{scratch_bytes / (for_weights ? 2 : 1), source_in_place ? 0 : sources,
                         (target_in_place ? 0 : targets) + (winograd ? points : 0)};
  return {stencil, cache, scratch, whole_tiles({1, 1, 1, 1}), repeats, workers};
}

PrefetchPlan::PrefetchPlan(const Plan& plan, int64_t tasks, const Footprint& typical)
    : work_(typical[1].numel() * plan.terms * (plan.winograd ? 16.0 / 36 : 1) *
            plan.source_channels / plan.source.size[kChannel] / cpu::lanes_of(plan.dtype)) {
  if (tasks <= plan.workers) return;
  // The kernels of cpu/slide_blocks.h do their own prefetching of the tensors that
  // they use in place.
  const bool is_prefetched[] = {plan.source_in_place, plan.target_in_place, false, false};
  // A strided depthwise layer has too few products to hide its source behind. A prologue can.
  const bool hides_loads = plan.prologue && is_depthwise(plan) && plan.stencil[3].stride > 1;
  for (int k = hides_loads ? 1 : 0; k < 4; ++k) {
    if (!(plan.joins_blocks && is_prefetched[k])) lines_[k] = cache_lines(typical[k]);
  }
}

}  // namespace gradops::conv
