#include "recurrence_plan.cuh"

#include <algorithm>
#include <bit>
#include <vector>

namespace gradops::prodgrad::recurrence {
namespace {

// These are constants so that the order of operations, and so the bits, do not depend on the card.
constexpr int64_t kEnoughThreads = 1 << 16;
// Chunks read their operands twice, so they pay only where most of a GPU would be idle.
constexpr int64_t kTooFewThreads = 1 << 15;
constexpr int kMostRounds = 8;

int ceil_log2(int64_t count) { return std::bit_width(uint64_t(greater(count, 1) - 1)); }

// A sort key for the memory order of the operand that matters most. An upstream gradient is often
// broadcast, and then says nothing.
int64_t spacing(const Params& p, const Dim& dim) {
  const int64_t stride = dim.stride[p.data[kGradInputs] ? kGradInputs
                                    : p.data[kInputs]   ? kInputs
                                                        : kOutput];
  const int64_t known = stride ? stride : dim.stride[kOutput];
  return dim.size > 1 && known ? known : INT64_MAX;
}

// Shortens a dimension of lines that share gates, so that the partial sums are not full-size.
void choose_rounds(Plan& plan) {
  for (int d = 0; d < plan.lines.rank; ++d) {
    const Dim& dim = plan.lines.dim[d];
    const int rounds = even_part(dim.size, kMostRounds);
    if (dim.stride[kGradGates] == 0 && rounds >= plan.rounds) {
      plan.shared_dim = d;
      plan.rounds = rounds;
    }
  }
  Dim& dim = plan.lines.dim[plan.shared_dim];
  plan.shared_size = dim.size;
  dim.size = ceil_div(dim.size, plan.rounds);
  plan.lines.size = plan.lines.size / plan.shared_size * dim.size;
  for (int k = 0; k < kOperands; ++k) plan.operand[k].round = dim.size * dim.stride[k];
}

void choose_groups(const Params& p, Plan& plan) {
  const int64_t count = plan.lines.size * plan.segments;
  const int64_t length = ceil_div(plan.steps, greater(plan.segments, 1));
  const int most_ways = length <= 2 * kRun ? 0 : ceil_log2(ceil_div(length, kRun));
  const int most_span = ceil_log2(most_threads(p.dtype[kOutput]));
  int ways = ceil_log2(ceil_div(kEnoughThreads, greater(count, 1))), apart = 0;
  if (spacing(p, plan.lines.dim[0]) < spacing(p, p.steps)) {
    // Adjacent threads take adjacent lines: a warp's worth, or a sector's to make room for ways.
    const int sector = ceil_log2(32 / size_of(p.dtype[kOutput]));
    apart = std::clamp(most_span - std::min(ways, most_ways), sector, 5);
    apart = std::min(apart, ceil_log2(plan.lines.dim[0].size));
  }
  // Groups that share a warp wait for the longest segment among them, so few should.
  ways = std::max(ways, (p.is_segmented() ? std::clamp(most_ways - 2, 3, 5) : 3) - apart);
  plan.log_ways = std::min({ways, most_ways, most_span - apart});
  plan.log_apart = apart;

  plan.chunks = 1;
  if (0 < count && count << plan.log_ways < kTooFewThreads && plan.tiles_in(length) > 4) {
    // Chunks bring threads enough, and a group with fewer warps composes its runs sooner.
    plan.log_ways = std::min(plan.log_ways, std::max(7 - apart, 4));
    const int64_t tiles = plan.tiles_in(length), wanted = kEnoughThreads / (count << plan.log_ways);
    plan.chunks = ceil_div(tiles, ceil_div(tiles, wanted));
  }
  const int span = 1 << (plan.log_ways + apart);
  plan.threads = span > cuda::kWarpSize ? span : 128;
  plan.blocks = ceil_div(plan.items() << plan.log_ways, plan.threads);
}

// Lays the partial sums out in the others' memory order, and gives them the place of the result.
void divert_to_sums(const Params& p, Plan& plan, Dim& steps, GateSums& sums) {
  sums = {{1, 0, {}}, {1, 0, {}}, p.data[kGradGates], p.dtype[kGradGates]};
  std::vector<Dim*> dims;
  for (int d = 0; d < plan.lines.rank; ++d) dims.push_back(plan.lines.dim + d);
  const auto is_outer = [&](const Dim* dim) { return spacing(p, *dim) >= spacing(p, p.steps); };
  dims.insert(plan.sums_steps ? dims.end() : std::ranges::find_if(dims, is_outer), &steps);
  if (plan.sums_steps) steps.size = plan.segments * plan.chunks;

  for (int64_t stride = 1; Dim* const dim : dims) {
    AxisOf<2>& axis = dim->stride[kGradGates] ? sums.kept : sums.summed;
    axis.dim[axis.rank++] = {greater(dim->size, 1), {stride, dim->stride[kGradGates]}};
    axis.size *= dim->size;
    dim->stride[kGradGates] = stride;
    stride *= dim->size;
  }
  if (sums.kept.rank == 0) sums.kept.dim[sums.kept.rank++] = {1, {}};
  plan.operand[kGradGates].dtype = accumulator_of(sums.dtype);
}

// Turns an operand's strides into bytes, and its steps into the scan's order.
void bind(Plan& plan, Operand k, int64_t step, bool is_diverted) {
  Strided& operand = plan.operand[k];
  const int64_t bytes = operand.data ? size_of(operand.dtype) : 0;
  operand.step = step * bytes;
  operand.round *= bytes;
  uint64_t alignment = is_diverted ? 0 : reinterpret_cast<uintptr_t>(operand.data);
  for (int d = 0; d < plan.lines.rank; ++d) {
    Dim& dim = plan.lines.dim[d];
    dim.stride[k] *= bytes;
    if (dim.size > 1) alignment |= dim.stride[k];
  }
  operand.is_packed = bytes && step == 1 && (alignment | operand.round) % 16 == 0;

  const bool has_steps = k != kInitial && k != kGradInitial && !(is_diverted && plan.sums_steps);
  if (plan.reverse && has_steps) {
    operand.origin = (plan.steps + plan.skew - 1) * operand.step;
    operand.step = -operand.step;
  }
}

}  // namespace

Plan plan_of(const Params& p, GateSums& sums) {
  Plan plan{};
  plan.backward = p.backward;
  plan.reverse = p.reverse;
  for (int k = 0; k < kOperands; ++k) {
    plan.operand[k].data = static_cast<char*>(p.data[k]);
    plan.operand[k].dtype = p.dtype[k];
  }
  plan.lines = p.lines;
  std::stable_sort(plan.lines.dim, plan.lines.dim + plan.lines.rank,
                   [&](const Dim& a, const Dim& b) { return spacing(p, a) < spacing(p, b); });
  plan.steps = p.steps.size;
  plan.skew = p.reverse ? floor_mod(-plan.steps, kRun) : 0;
  plan.offsets = p.segments;
  plan.segments = p.is_segmented() ? p.segments.count : 1;
  plan.sums_steps = p.sums_gates() && p.steps.stride[kGradGates] == 0;
  plan.rounds = 1;
  plan.shared_dim = -1;
  if (p.sums_gates() && !plan.sums_steps) choose_rounds(plan);
  choose_groups(p, plan);

  Dim steps = p.steps;
  if (p.sums_gates()) divert_to_sums(p, plan, steps, sums);
  for (int k = 0; k < kOperands; ++k)
    bind(plan, Operand(k), steps.stride[k], k == kGradGates && p.sums_gates());
  return plan;
}

}  // namespace gradops::prodgrad::recurrence
