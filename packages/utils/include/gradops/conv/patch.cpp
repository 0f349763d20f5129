#include <gradops/conv/patch.h>

namespace gradops::conv {
namespace {

// `count` slots, whose sources are `step` apart from `first` on, or are all zero padding.
struct Stretch {
  int64_t first, step, count;
};

// The longest that starts at `position`, among `limit` positions that are `step` apart.
Stretch stretch_at(const Walk& walk, int64_t position, int64_t step, int64_t limit) {
  const auto until = [&](int64_t end) { return lesser(ceil_div(end - position, step), limit); };
  if (0 <= position && position < walk.sources) return {position, step, until(walk.sources)};
  const int64_t outside = position < 0 ? until(0) : limit;
  if (walk.mode == PadMode::kZeros) return {kZeroPadding, 0, outside};

  const auto source = [&](int64_t k) {
    return padded_source(position + k * step, walk.sources, walk.mode);
  };
  Stretch stretch{source(0), source(1) - source(0), 1};
  while (stretch.count < outside &&
         source(stretch.count) == stretch.first + stretch.count * stretch.step) {
    ++stretch.count;
  }
  return stretch;
}

Buffer make_buffer(const Plan& plan, const Index& extent) {
  Blocked shape = plan.source;
  shape.size[kBlock] = plan.chunk_blocks;
  for (int axis = 0; axis < kAxes; ++axis) {
    shape.size[kBatch + axis] = plan.stencil[axis].slots(extent[axis]);
  }
  const int64_t workers = plan.workers;
  if (plan.planar) {
    return {shape, {kGroup, kWidth, kHeight, kDepth, kChannel, kBlock, kBatch}, workers, kChannel};
  }
  return {shape, {kGroup, kChannel, kBlock, kWidth, kHeight, kDepth, kBatch}, workers, kWidth};
}

}  // namespace

Patch::Patch(const Plan& plan, const Index& extent)
    : plan_(plan), extent_(extent), buffer_(make_buffer(plan, extent)) {
  for (int axis = 0; axis < kAxes; ++axis) {
    const Walk& walk = stencil()[axis];
    const bool skips = extent[axis] > 1 && !walk.is_sparse(extent[axis]);
    step_strides_[axis] = (skips ? walk.stride : 1) * layout().stride[kBatch + axis];
  }
}

bool Patch::can_slide(int64_t taps) const {
  const Walk& walk = stencil()[3];
  return plan_.lanes == Lanes::kGroups && plan_.target.size[kChannel] == 1 && extent_[3] > 1 &&
         !walk.is_sparse(extent_[3]) && walk.longest_line() >= taps;
}

std::pair<int64_t, int64_t> Patch::unpadded_heights(const Box& box) const {
  const Walk& walk = stencil()[2];
  if (walk.mode != PadMode::kZeros) return {INT64_MIN / 2, INT64_MAX / 2};
  const int64_t top = box.first[2] * walk.stride;
  return {-top, walk.sources - top};
}

int64_t Patch::tap_offset(const Index& tap) const {
  const Index slot = per_axis([&](int axis) {
    const Walk& walk = stencil()[axis];
    return walk.is_sparse(extent_[axis]) ? tap[axis] * extent_[axis]
                                         : walk.shift(tap[axis]) - walk.least_shift;
  });
  return dot(slot, axis_strides(layout()));
}

Blocked Patch::reach(Blocked source, const Box& box) const {
  for (int axis = 0; axis < kAxes; ++axis) {
    const Walk& walk = stencil()[axis];
    const int64_t span = lesser(walk.span(extent_[axis]), walk.sources);
    const int64_t first = box.first[axis] * walk.stride + walk.least_shift;
    source = source.slice(kBatch + axis, lesser(greater(first, 0), walk.sources - span),
                          span > 2 * walk.slots(extent_[axis]) ? 0 : span);
  }
  return source;
}

Blocked Patch::load(int64_t worker, const Blocked& source, int64_t groups, const Box& box) const {
  const Blocked patch = buffer_[worker];
  fill(patch, source, groups, box, 0);
  return patch;
}

// Cuts one axis into stretches, and goes on to the next within each.
void Patch::fill(const Blocked& patch, const Blocked& source, int64_t groups, const Box& box,
                 int axis) const {
  if (axis == kAxes) return pack(source, patch, groups);
  const Walk& walk = stencil()[axis];
  const int dim = kBatch + axis;

  const auto fill_slots = [&](int64_t first_slot, int64_t count, int64_t shift, int64_t step) {
    const int64_t origin = box.first[axis] * walk.stride + shift;
    for (int64_t done = 0; done < count;) {
      const Stretch stretch = stretch_at(walk, origin + done * step, step, count - done);
      const Blocked part = patch.slice(dim, first_slot + done, stretch.count);
      if (stretch.first == kZeroPadding) {
        clear(part);
      } else {
        const int64_t apart = stretch.count > 1 ? stretch.step : 1;
        fill(part, source.slice(dim, stretch.first, stretch.count, apart), groups, box, axis + 1);
      }
      done += stretch.count;
    }
  };

  if (!walk.is_sparse(extent_[axis])) {
    return fill_slots(0, walk.span(box.extent[axis]), walk.least_shift, 1);
  }
  for (int64_t tap = 0; tap < walk.taps; ++tap) {
    fill_slots(tap * extent_[axis], box.extent[axis], walk.shift(tap), walk.stride);
  }
}

}  // namespace gradops::conv
