#include "plan.h"

#include <algorithm>

#include "vanishing.h"

namespace gradops::prodgrad {
namespace {

// The factors in a block: few enough to stay in the L1 cache between its passes.
constexpr int64_t kBlockElements = 2048;
// The most lines or segments whose slots are kept at once.
constexpr int64_t kMaxSlots = 128;
// Shorter lines than this are transposed, even if their steps are contiguous.
constexpr int64_t kMinStepsAlong = 32;
// Up to this many short lines are not transposed, since the vectors would be mostly padding.
constexpr int64_t kFewLines = 4;

bool runs_along(const Params& p) {
  if (p.lines_are_adjacent()) return p.lines.size < 3;
  return p.steps.dim[0].size >= kMinStepsAlong || p.lines.size <= kFewLines;
}

int64_t lines_along(const Params& p, int64_t length, int64_t workers) {
  // A few interleaved lines share cache lines, so one worker takes them all.
  const Dim& line = p.lines.dim[0];
  const bool is_interleaved = line.spacing() < p.steps.dim[p.steps.rank - 1].spacing();
  if (is_interleaved && line.size <= kFewLines && p.steps.size >= kMinStepsAlong) return line.size;
  if (p.is_segmented() || length > kBlockElements) return 1;
  // Lines that are read in place need not fit the cache together. But the extended-range path
  // copies them all to scratch, which must stay small beside the input.
  const bool is_in_place = p.steps.dim[0].stride[kInput] == 1 && size_of(p.dtype[kInput]) >= 4;
  const int64_t streamed =
      is_in_place ? lesser(8 * kBlockElements / length, p.lines.size / (64 * workers)) : 0;
  return std::min({greater(kBlockElements / length, streamed), kMaxSlots, line.size});
}

int64_t lines_across(const Params& p, int64_t length, int64_t workers) {
  // Rows of up to a KiB of floats use memory bandwidth best, as long as every worker still gets
  // some lines.
  constexpr int64_t kStrip = kChains * kLanes;
  const int64_t per_worker = p.is_segmented() ? p.lines.size : ceil_div(p.lines.size, workers);
  const int64_t width = p.lines_are_adjacent() ? std::clamp<int64_t>(per_worker, 128, 256) : kStrip;
  return lesser(round_up(greater(kBlockElements / length, width), kStrip), p.lines.dim[0].size);
}

// A block's rows may all map to one set of the L1 cache, so few rows are best. But each block needs
// a checkpoint, and those must stay small beside a long line.
int64_t steps_across(int64_t lines, int64_t length) {
  const int64_t rows = length <= 32 ? length : std::clamp<int64_t>(length / 128, 8, 64);
  return greater(kBlockElements / round_up(lines, kLanes), rows);
}

}  // namespace

Plan::Plan(Params& p, int64_t workers) : along(runs_along(p)) {
  Dim* const dim = p.lines.dim;
  // Lines that are transposed anyway can fill the lanes from the longer of their dimensions.
  if (!along && !p.lines_are_adjacent() && p.lines.rank > 1 &&
      dim[0].size < lesser(dim[1].size, 16)) {
    std::swap(dim[0], dim[1]);
  }
  inner_size_ = dim[0].size;
  outer_size_ = p.lines.rank > 1 ? dim[1].size : 1;

  const int64_t length = greater(p.steps.size, 1), step_run = greater(p.steps.dim[0].size, 1);
  lines = (along ? lines_along : lines_across)(p, length, workers);
  steps = along ? kBlockElements : steps_across(lines, length);
  // Carries are renormalised between the blocks of a lone line, so a short block cannot underflow.
  if (along && p.readout != Readout::kTotal && length > kBlockElements && starts_to_vanish(p))
    steps = 384;
  // A block that keeps to one run of the steps needs no copy.
  steps = lesser(steps, 8 * step_run >= steps ? step_run : length);

  const int64_t capacity = greater(kMaxSlots / slots({0, lines, 1}, 1), 1);
  segments = p.is_segmented() ? capacity : 1;
  planes = p.is_segmented()
               ? 1
               : std::min({capacity, outer_size_, ceil_div(kBlockElements, lines * length)});
  panels = ceil_div(inner_size_, lines) * ceil_div(outer_size_, planes) *
           (p.lines.size / (inner_size_ * outer_size_));
}

Panel Plan::panel(int64_t k) const {
  if (outer_size_ == 1) return {k * lines, lesser(lines, inner_size_ - k * lines), 1};
  const int64_t inner_panels = ceil_div(inner_size_, lines);
  const int64_t outer_panels = ceil_div(outer_size_, planes);
  const Range inner = Range{0, inner_size_}.piece(k % inner_panels, lines);
  const Range all_outer{k / inner_panels / outer_panels * outer_size_, outer_size_};
  const Range outer = all_outer.piece(k / inner_panels % outer_panels, planes);
  return {outer.first * inner_size_ + inner.first, inner.count, outer.count};
}

}  // namespace gradops::prodgrad
