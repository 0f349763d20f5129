#include "segments.h"

namespace gradops::aggregation {
namespace {

bool is_absent(const Axis& axis) {
  return axis.input == 1 && axis.kernel == 1 && axis.padding == 0;
}

// `rows` rows of a sequence, each `pitch` after the last.
template <int Rank>
void fold(View<Rank>& view, int64_t first, int64_t length, int64_t rows, int64_t pitch) {
  view = view.slice(Rank - 1, first, length);
  view.size[Rank - 2] = rows, view.stride[Rank - 2] = pitch * view.stride[Rank - 1];
}

// `rows` windows of `columns`, from that input and output on, and `pitch` outputs apart.
AggregationParams folded(AggregationParams p, const Axis& columns, int64_t input, int64_t output,
                         int rows = 1, int64_t pitch = 0) {
  p.window = {{rows, rows, 1, 1, 0, 1, PadMode::kZeros}, columns};
  fold(p.input, input, columns.input, rows, pitch * columns.stride);
  fold(p.output, output, columns.output, rows, pitch);
  for (View<7>* taps : {&p.weight, &p.logits, &p.norms})
    fold(*taps, output, columns.output, rows, pitch);
  return p;
}

}  // namespace

// Each end is solved as a short sequence of its own, which is wrong only near its cut. The middle,
// which no padding reaches, then overwrites that.
std::vector<AggregationParams> segments_of(const AggregationParams& p, Writes writes) {
  constexpr int64_t kLeastPitch = 512;
  const Axis& whole = p.window.columns;
  const int64_t stride = whole.stride, padding = whole.padding;
  const int64_t margin = ceil_div(int64_t{whole.kernel} * whole.dilation + 2 * padding, stride) + 1;
  const int64_t pitch = greater(kLeastPitch, round_up(4 * margin, 16));
  const int64_t rows = (whole.input / stride - 2 * margin) / pitch;
  const bool wraps = whole.mode == PadMode::kCircular && !whole.shifts;
  if (rows < 2 || wraps || p.phases() > 1 || !is_absent(p.depth) || !is_absent(p.window.rows))
    return {p};

  Axis head = whole, tail = whole, middle = whole;
  const int64_t after_head = whole.input / stride - 2 * margin, before_tail = rows * pitch;
  head.input -= after_head * stride, head.output -= after_head;
  tail.input -= before_tail * stride, tail.output -= before_tail;

  int64_t input = margin * stride, output = margin;
  middle.mode = PadMode::kZeros, middle.shifts = false;
  if (writes == Writes::kInput) {
    const int64_t earlier = ceil_div(whole.span(1) - 1, stride);
    middle.input = pitch * stride, middle.output = earlier + pitch + ceil_div(padding, stride);
    middle.padding += earlier * stride, output -= earlier;
  } else {
    middle.input = whole.span(pitch), middle.output = pitch;
    middle.padding = 0, input -= padding;
  }
  return {folded(p, head, 0, 0), folded(p, tail, before_tail * stride, before_tail),
          folded(p, middle, input, output, rows, pitch)};
}

}  // namespace gradops::aggregation
