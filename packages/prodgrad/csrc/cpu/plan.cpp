#include "plan.h"

#include <algorithm>

namespace gradops::prodgrad {
namespace {

// The factors in a block that passes through the L1 cache more than once.
constexpr int64_t kCells = 2048;
// The most lines or segments whose slots are kept at once.
constexpr int64_t kSlots = 128;
// Shorter lines than this are transposed, even if their steps are contiguous.
constexpr int64_t kLeastStepsAlong = 32;
// Unless there are only this many: a transpose of them would be mostly padding.
constexpr int64_t kFewLines = 4;

bool runs_along(const Params& p) {
  if (p.lines_are_adjacent()) return p.lines.size < 3;
  return p.steps.dim[0].size >= kLeastStepsAlong || p.lines.size <= kFewLines;
}

int64_t lines_along(const Params& p, int64_t length, int64_t workers) {
  // A few lines that are woven into each other share cache lines, so one worker takes them all.
  const Dim& line = p.lines.dim[0];
  const bool is_woven = line.spacing() < p.steps.dim[p.steps.rank - 1].spacing();
  if (is_woven && line.size <= kFewLines && p.steps.size >= kLeastStepsAlong) return line.size;
  if (p.is_segmented() || length > kCells) return 1;
  // Lines that are swept where they lie need not fit the cache together. But the careful path needs
  // scratch for them all, which must stay small beside the input.
  const bool is_in_place = p.steps.dim[0].stride[kInput] == 1 && size_of(p.dtype[kInput]) >= 4;
  const int64_t streamed =
      is_in_place ? lesser(8 * kCells / length, p.lines.size / (64 * workers)) : 0;
  return std::min({greater(kCells / length, streamed), kSlots, line.size});
}

int64_t lines_across(const Params& p, int64_t length, int64_t workers) {
  // Rows of up to a KiB, for the memory system's sake, if that leaves every worker some.
  constexpr int64_t kStrip = kChains * kLanes;
  const int64_t share = p.is_segmented() ? p.lines.size : ceil_div(p.lines.size, workers);
  const int64_t width = p.lines_are_adjacent() ? std::clamp<int64_t>(share, 128, 256) : kStrip;
  return lesser(round_up(greater(kCells / length, width), kStrip), p.lines.dim[0].size);
}

// Rows may all fall in one set of the L1 cache, so few are best. But each block of a line takes a
// checkpoint, and those must stay a small part of a long one.
int64_t steps_across(int64_t lines, int64_t length) {
  const int64_t rows = length <= 32 ? length : std::clamp<int64_t>(length / 128, 8, 64);
  return greater(kCells / round_up(lines, kLanes), rows);
}

}  // namespace

Plan::Plan(Params& p, int64_t workers) : along(runs_along(p)) {
  Dim* const dim = p.lines.dim;
  // Lines that are transposed anyway can fill the lanes from the longer of their dimensions.
  if (!along && !p.lines_are_adjacent() && p.lines.rank > 1 &&
      dim[0].size < lesser(dim[1].size, 16)) {
    std::swap(dim[0], dim[1]);
  }
  run_ = dim[0].size;
  stack_ = p.lines.rank > 1 ? dim[1].size : 1;

  const int64_t length = greater(p.steps.size, 1), step_run = greater(p.steps.dim[0].size, 1);
  lines = (along ? lines_along : lines_across)(p, length, workers);
  steps = along ? kCells : steps_across(lines, length);
  // A block that keeps to one run of the steps needs no copy.
  steps = lesser(steps, 8 * step_run >= steps ? step_run : length);

  const int64_t room = greater(kSlots / slots({0, lines, 1}, 1), 1);
  segments = p.is_segmented() ? room : 1;
  planes = p.is_segmented() ? 1 : std::min({room, stack_, ceil_div(kCells, lines * length)});
  panels = ceil_div(run_, lines) * ceil_div(stack_, planes) * (p.lines.size / (run_ * stack_));
}

Panel Plan::panel(int64_t k) const {
  if (stack_ == 1) return {k * lines, lesser(lines, run_ - k * lines), 1};
  const int64_t per_run = ceil_div(run_, lines), per_stack = ceil_div(stack_, planes);
  const Range across = Range{0, run_}.piece(k % per_run, lines);
  const Range deep =
      Range{k / per_run / per_stack * stack_, stack_}.piece(k / per_run % per_stack, planes);
  return {deep.first * run_ + across.first, across.count, deep.count};
}

}  // namespace gradops::prodgrad
