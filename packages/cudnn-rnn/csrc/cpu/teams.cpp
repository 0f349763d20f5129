#include "teams.h"

#include "matrix.h"

namespace gradops::rnn {
namespace {

// With fewer rows, the microkernel waits for its own sums.
constexpr double kFewestRows = 4;
// Weights beyond a small L2 cache come from further away at every step, at about this rate.
constexpr double kCachedBytes = 384 << 10, kBytesPerCycle = 16;
constexpr double kCyclesPerMeeting = 5000;

// Of a step, for one member.
double step_cycles(const Layer& layer, double rows, int64_t members) {
  const double weights =
      (layer.gates() + layer.projects()) * layer.hidden * double(layer.outputs) / members;
  const double bytes = weights * size_of(accumulator_of(layer.dtype));
  const double arithmetic = cycles_of(std::max(rows, kFewestRows) * weights, layer.dtype);
  // About half of the wait overlaps with arithmetic.
  const double waiting = bytes > kCachedBytes ? bytes / kBytesPerCycle / 2 : 0;
  return arithmetic + waiting + (members > 1 ? kCyclesPerMeeting * (1 + layer.projects()) : 0);
}

}  // namespace

Teams::Teams(const Layer& layer) : layer_(layer) {
  const Schedule& schedule = layer.schedule;
  const double rows = double(schedule.rows()) / greater(schedule.steps(), 1);
  const double total = layer.directions * schedule.steps() * step_cycles(layer, rows, 1);
  const int64_t threads = cpu::workers_for(total);

  double best = INFINITY;
  for (int64_t members = 1; members <= lesser(threads, ceil_div(layer.outputs, kUnit)); ++members) {
    const int64_t teams = threads / members;
    const int64_t parts =
        lesser(greater(teams / layer.directions, 1), greater(schedule.batch(), 1));
    const int64_t turns = ceil_div(layer.directions * parts, teams);
    const double cycles = turns * step_cycles(layer, std::ceil(rows / parts), members);
    if (cycles < best) best = cycles, parts_ = parts, members_ = members;
  }
  workers_ = lesser(threads / members_, count()) * members_;
}

Member Teams::member(int64_t worker, int64_t task) const {
  const int64_t team = task / members_, index = task % members_, direction = team / parts_;
  return {worker,
          team,
          direction,
          team % parts_,
          direction * members_ + index,
          Columns::share(layer_.hidden, index, members_),
          Columns::share(layer_.outputs, index, members_)};
}

std::vector<Member> Teams::packers() const {
  std::vector<Member> packers;
  for (int64_t task = 0; task < count() * members_; ++task) {
    if (const Member each = member(0, task); each.part == 0) packers.push_back(each);
  }
  return packers;
}

}  // namespace gradops::rnn
