#include <gradops/conv/plan.h>
#include <gradops/cpu/gemm.h>

namespace gradops::conv {
namespace {

// Of each channels-last pixel, a task reads up to this much, for the hardware to prefetch.
#define kChunkBytes (KNOB("CHUNK", 1024))

double filled(int64_t used, int64_t lanes) { return double(used) / round_up(used, lanes); }

// The share of the lanes that would hold real pixels. Vectors run over the patch's rows, padding and
// all, so each step must be the next slot.
double filled_by_pixels(const Stencil& stencil, int64_t lanes) {
  const Walk &rows = stencil[2], &columns = stencil[3];
  for (const Walk& walk : {rows, columns}) {
    if (walk.stride > 1 || walk.is_sparse(1)) return 0;
  }
  const int64_t run = (rows.steps - 1) * columns.span(columns.steps) + columns.steps;
  return double(rows.steps) * columns.steps / round_up(run, lanes);
}

Lanes choose_lanes(const Stencil& stencil, int64_t groups, int64_t channels, int64_t lanes,
                   bool allows_pixels) {
  const double by_channels = filled(channels, lanes);
  // A whole vector is loaded in place of a scalar, and channels-last pixels must be shuffled.
  const double by_groups = 0.85 * filled(groups, lanes);
  // Unaligned loads take twice as long, which shows unless several channels share each.
  const double by_pixels =
      allows_pixels ? (channels > 1 ? 0.7 : 0.45) * filled_by_pixels(stencil, lanes) : 0;
  if (by_pixels > by_channels && by_pixels > by_groups) return Lanes::kPixels;
  return by_groups > by_channels ? Lanes::kGroups : Lanes::kChannels;
}

}  // namespace

Plan::Plan(const Stencil& stencil, const View<5>& source_features, const View<5>& target_features,
           int64_t groups, bool allows_pixels)
    : stencil(stencil), groups(groups), dtype(accumulator_of(source_features.dtype)) {
  const int64_t width = cpu::lanes_of(dtype);
  lanes = choose_lanes(stencil, groups, target_features.size[1] / groups, width, allows_pixels);
  const int64_t block_groups = lanes == Lanes::kGroups ? width : 1;
  source = blocked_features(source_features, groups, block_groups);
  target = blocked_features(target_features, groups, block_groups);

  const bool interleaved = is_channels_last(source_features);
  planar = lanes == Lanes::kPixels || (lanes == Lanes::kChannels && !interleaved);

  terms = source.size[kChannel];
  for (const Walk& walk : stencil) terms *= double(walk.taps) / walk.period;
  constexpr double kCopyCycles = 8;
  workers = cpu::workers_for(target_features.numel() * (terms + kCopyCycles) / width);

  const int64_t block_bytes = block_groups * source.size[kChannel] * size_of(dtype);
  const bool streams = interleaved && terms <= KNOB("STREAM", 32);
  chunk_blocks = streams ? even_part(source.size[kBlock], ceil_div(kChunkBytes, block_bytes)) : 1;
}

int64_t Plan::groups_in(int64_t chunk) const {
  const int64_t chunk_groups = chunk_blocks * source.size[kGroup];
  return lesser(chunk_groups, groups - chunk * chunk_groups);
}

int64_t Plan::vector_channels() const {
  return lanes == Lanes::kChannels ? cpu::lanes_of(dtype) : 1;
}

bool Plan::is_target_in_place() const {
  const int64_t width = cpu::lanes_of(dtype);
  const bool off = KNOB("OFF", 0);
  if (off || target.dtype != dtype || lanes == Lanes::kPixels) return false;
  if (lanes == Lanes::kChannels) {
    return target.stride[kChannel] == 1 && target.size[kChannel] % width == 0;
  }
  return target.size[kChannel] == 1 && target.stride[kGroup] == 1 && groups % width == 0;
}

Buffer Plan::target_buffer(const Index& pixels, int64_t channels) const {
  Blocked shape = target;
  shape.size[kBlock] = chunk_blocks;
  shape.size[kChannel] = round_up(channels, vector_channels());
  for (int axis = 0; axis < kAxes; ++axis) shape.size[kBatch + axis] = pixels[axis];
  return {shape,
          {kGroup, kChannel, kBlock, kWidth, kHeight, kDepth, kBatch},
          is_target_in_place() ? 0 : workers,
          kWidth};
}

Boxes Plan::boxes(int64_t channels, int64_t repeats) const {
  const int64_t bytes = chunk_blocks * source.size[kGroup] * size_of(dtype);
  return {stencil, bytes * source.size[kChannel], bytes * round_up(channels, vector_channels()),
          repeats, workers};
}

Forecast::Forecast(const Plan& plan, int64_t tasks, const Blocked& source, const Blocked& target)
    : work_(target.numel() * plan.terms / cpu::lanes_of(plan.dtype)) {
  if (tasks <= plan.workers) return;
  if (KNOB("PF", 3) & 1) source_lines_ = cache_lines(source);
  if (KNOB("PF", 3) & 2) target_lines_ = cache_lines(target);
}

}  // namespace gradops::conv
