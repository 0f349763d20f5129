#include "plan.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <span>

#include "short_rows.h"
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
// The side of the largest squares that are transposed in registers.
constexpr int64_t kSquare = 16;

bool is_adjacent(const Dim& dim, Operand operand) {
  return dim.size > 1 && std::abs(dim.stride[operand]) == 1;
}

// Whether blocks should suit the output's layout too. A long line's total is too small to matter.
bool heeds_output(const Params& p) {
  return !p.is_segmented() && !(p.is_total(kOutput) && p.steps.size > kMinStepsAlong);
}

// Whether just one of the input and the output is contiguous in this dimension.
bool is_transposed(const Params& p, const Dim& dim) {
  return heeds_output(p) && dim.stride[kInput] && dim.stride[kOutput] &&
         is_adjacent(dim, kInput) != is_adjacent(dim, kOutput);
}

// The dimension of the lines in which the output or its gradient is contiguous, or else null.
Dim* output_lines(Params& p) {
  const std::span dims(p.lines.dim, heeds_output(p) ? p.lines.rank : 0);
  const auto found = std::ranges::find_if(dims, [](Dim dim) { return is_adjacent(dim, kOutput); });
  return found == dims.end() ? nullptr : &*found;
}

// Returns whether vectors run along the lines. It puts the dimension that would fill the lanes
// first, and second any with which that must be transposed.
bool arrange(Params& p) {
  Dim *const dim = p.lines.dim, *const output = output_lines(p);
  // Short rows must round alike whether or not their shortcut fails, and it runs across them.
  const bool is_long = p.steps.dim[0].size >= kMinStepsAlong && !has_short_rows(p);
  if (p.lines_are_adjacent()) {
    if (!output || output == dim) {
      const bool is_written_along = !p.backward && is_adjacent(p.steps.dim[0], kOutput);
      const bool is_few = is_written_along ? dim[0].size <= kFewLines : 2 * p.lines.size <= kLanes;
      return p.lines.size < 3 || (is_long && is_few && !p.is_segmented());
    }
    std::swap(*output, dim[1]);
    if (is_long && greater(dim[0].size, dim[1].size) < kSquare) return true;
  } else if (output && output->size >= kSquare && !p.backward && !p.is_total(kOutput)) {
    // One operand must be transposed either way, and vectors across lines need no scan.
    std::swap(*output, dim[0]);
    return false;
  } else if (is_long || p.lines.size <= kFewLines) {
    return true;
  }
  // Lines that are transposed anyway can fill the lanes from the longer of their dimensions.
  if (p.lines.rank > 1 && dim[0].size < lesser(dim[1].size, kSquare)) std::swap(dim[0], dim[1]);
  return false;
}

// A block of whole lines needs no slots for their totals, so it may have more of them.
int64_t max_slots(const Params& p) {
  const bool needs_none = p.is_total(kOutput) && !p.backward && !p.is_segmented();
  return needs_none ? 4 * kMaxSlots : kMaxSlots;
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
  return std::min({greater(kBlockElements / length, streamed), max_slots(p), line.size});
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

struct BlockShape {
  int64_t planes, lines, steps;
};

// Where the input and the output are contiguous in different dimensions, a block must be wide in
// both, or its transposes would be mostly padding. `lines` is what it would have otherwise.
std::optional<BlockShape> transposed_block(const Params& p, bool along, int64_t lines) {
  constexpr int64_t kElements = 2 * kBlockElements, kSteps = 2 * kSquare;
  const Dim* const dim = p.lines.dim;
  const bool has_steps = is_transposed(p, p.steps.dim[0]);
  const bool has_planes = p.lines.rank > 1 && is_transposed(p, dim[1]);
  if (!is_transposed(p, dim[0]) || !(has_steps || has_planes)) return {};

  const int64_t length = p.steps.size, planes = has_planes ? lesser(dim[1].size, kSquare) : 1;
  if (along) {
    lines = greater(lines, lesser(dim[0].size, kSquare));
    return {{planes, lines, round_up(ceil_div(kElements, planes * lines), kSteps)}};
  }
  const int64_t rows = lesser(length, has_steps ? kSteps : 4);
  lines = lesser(round_up(kElements / (planes * rows), kChains * kLanes), dim[0].size);
  const int64_t steps = round_up(ceil_div(kElements, planes * round_up(lines, kLanes)), rows);
  // A total is quickest in one block, and a backward pass has a checkpoint for each.
  const int64_t least = p.is_total(kOutput) ? length : p.backward * lesser(length / 128, 64);
  return {{planes, lines, greater(steps, least)}};
}

}  // namespace

Plan::Plan(Params& p, int64_t workers) : along(arrange(p)) {
  const Dim* const dim = p.lines.dim;
  inner_size_ = dim[0].size;
  outer_size_ = p.lines.rank > 1 ? dim[1].size : 1;

  const int64_t length = greater(p.steps.size, 1), step_run = greater(p.steps.dim[0].size, 1);
  lines = (along ? lines_along : lines_across)(p, length, workers);
  const BlockShape plain{1, lines, along ? kBlockElements : steps_across(lines, length)};
  const BlockShape shape = transposed_block(p, along, lines).value_or(plain);
  lines = shape.lines;
  steps = shape.steps;
  // Carries are renormalised between the blocks of a lone line, so a short block cannot underflow.
  if (along && p.readout != Readout::kTotal && length > kBlockElements && starts_to_vanish(p))
    steps = 384;
  // A block that keeps to one run of the steps needs no copy.
  steps = lesser(steps, 8 * step_run >= steps ? step_run : length);

  const int64_t capacity = greater(max_slots(p) / slots({0, lines, 1}, 1), 1);
  segments = p.is_segmented() ? capacity : 1;
  const int64_t fitting =
      std::min({capacity, outer_size_, ceil_div(kBlockElements, lines * length)});
  planes = p.is_segmented() ? 1 : greater(shape.planes, fitting);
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
