// Shares lines and segments out among the workers.
#include <gradops/cpu/runtime.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "range_flags.h"
#include "team.h"

namespace gradops::prodgrad {
namespace {

constexpr int64_t kLeastShare = 16384;  // In factors.
// A factor costs about a cycle, and starting a segment as much as this many.
constexpr int64_t kSegmentCost = 16;

void check_offsets(const Segments& segments) {
  for (int64_t k = 0; k <= segments.count; ++k) {
    if (segments.is_valid(k)) continue;
    const auto entry = [&](int64_t k) {
      return "offsets[" + std::to_string(k) + "] is " + std::to_string(segments.offset(k));
    };
    throw std::runtime_error("offsets must not decrease, and must lie from 0 to the input's " +
                             std::to_string(segments.steps) + " rows, but " +
                             (k ? entry(k - 1) + " and " : "") + entry(k));
  }
}

class Schedule {
 public:
  explicit Schedule(const Params& p)
      : p_(p),
        workers_(cpu::workers_for(double(p.lines.size) *
                                  (p.steps.size + kSegmentCost * p.segments.count))),
        plan_(p_, workers_),
        too_long_(greater(p.steps.size / (4 * workers_), ceil_div(2 * kLeastShare, p.lines.size))) {
    // A worker with nothing to do would still take scratch.
    if (!p.is_segmented())
      workers_ = greater(crew_for(p.steps.size), lesser(plan_.panels, workers_));
    team_ = make_team(p_, plan_, workers_, longest_walk());
  }

  // Steps of every line, that make up one segment of it or the whole.
  void walk(Range steps, int64_t segment) {
    const auto bundle = [&](int64_t k) { return Bundle{plan_.panel(k), steps, {segment, 1}}; };
    if (const int64_t crew = crew_for(steps.count); crew > 1) {
      for (int64_t k = 0; k < plan_.panels; ++k) team_->walk_together(crew, bundle(k));
      return;
    }
    in_workers([&](int64_t worker) {
      const int64_t end = plan_.panels * (worker + 1) / workers_;
      for (int64_t k = plan_.panels * worker / workers_; k < end; ++k) {
        team_->walk_alone(worker, bundle(k));
      }
    });
  }

  void walk_segments() {
    const Segments& segments = p_.segments;
    // Each worker takes a run of segments of equal cost. Those that would unbalance the runs are
    // left for all the workers together.
    const auto cost = [&](int64_t k) {
      return segments.bound(k) - segments.bound(0) + k * kSegmentCost;
    };
    const auto start = [&](int64_t worker) {
      const int64_t due = ceil_div(cost(segments.count), workers_) * worker;
      return bisect(0, segments.count, [&](int64_t k) { return cost(k) <= due; });
    };
    std::vector<int64_t> long_ones(p_.steps.size / too_long_ + 1, -1);

    in_workers([&](int64_t worker) {
      for (int64_t first = start(worker), end = start(worker + 1); first < end;) {
        const int64_t step = segments.bound(first), most = lesser(first + plan_.segments, end);
        int64_t last = first + 1;
        while (last < most && segments.bound(last + 1) - step <= plan_.steps) ++last;
        const Range steps{step, segments.bound(last) - step};
        if (last == first + 1 && steps.count >= too_long_) {
          long_ones[step / too_long_] = first;
        } else {
          for (int64_t k = 0; k < plan_.panels; ++k) {
            team_->walk_alone(worker, {plan_.panel(k), steps, {first, last - first}});
          }
        }
        first = last;
      }
      if (p_.backward || p_.readout != Readout::kTotal) {
        write_empty(worker, {0, segments.bound(0)});
        write_empty(worker, between(segments.bound(segments.count), p_.steps.size));
      }
    });
    for (const int64_t k : long_ones) {
      if (k >= 0) walk(between(segments.bound(k), segments.bound(k + 1)), k);
    }
  }

 private:
  static Range between(int64_t first, int64_t end) { return {first, end - first}; }

  // In steps, the least that is worth a worker's while.
  int64_t least_part() const {
    return round_up(ceil_div(kLeastShare, plan_.planes * plan_.lines), plan_.steps);
  }

  // How many workers share each bundle. Sharing takes an extra pass, so it must be worth that.
  int64_t crew_for(int64_t steps) const {
    const int64_t crew = lesser(workers_, steps / least_part());
    return 2 * crew > 3 * plan_.panels ? crew : 1;
  }

  // A bound on the steps that one worker walks at a time, which its checkpoints must cover.
  int64_t longest_walk() const {
    if (2 * workers_ <= 3 * plan_.panels) return p_.steps.size;
    const int64_t unshared =
        greater(2 * plan_.panels * least_part(), p_.is_segmented() ? too_long_ : 0);
    return lesser(greater(ceil_div(p_.steps.size, workers_), unshared) + least_part(),
                  p_.steps.size);
  }

  template <class F>
  void in_workers(F&& work) const {
    cpu::run_workers(workers_, [&](int64_t worker) {
      const DefaultEnvironment environment;
      work(worker);
    });
  }

  // The worker's share of steps that are in no segment.
  void write_empty(int64_t worker, Range steps) {
    const Range share = steps.piece(worker, ceil_div(steps.count, workers_));
    for (int64_t block = 0; block * plan_.steps < share.count; ++block) {
      for (int64_t k = 0; k < plan_.panels; ++k) {
        team_->write_empty_result(worker,
                                  {plan_.panel(k), share.piece(block, plan_.steps), {0, 1}});
      }
    }
  }

  Params p_;
  int64_t workers_;
  Plan plan_;
  int64_t too_long_;  // A segment of this many steps is not left to one worker.
  std::unique_ptr<Team> team_;
};

}  // namespace

int64_t workspace_bytes(const Params&) { return 0; }

void multiply(const Call& call, Stream) {
  const Params& p = call.params;
  if (p.is_segmented()) check_offsets(p.segments);
  if (p.lines.size == 0) return;
  Schedule schedule(p);
  p.is_segmented() ? schedule.walk_segments() : schedule.walk({0, p.steps.size}, 0);
}

}  // namespace gradops::prodgrad
