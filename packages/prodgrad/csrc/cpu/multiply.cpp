// The CPU entry point, which divides the work. Each worker normally scans whole panels of lines, or
// a run of segments. If there are too few panels, or a segment is too long, the workers split its
// steps and scan it together (see block_scan.h).
#include <gradops/cpu/runtime.h>

#include <optional>
#include <vector>

#include "long_segments.h"
#include "range_flags.h"
#include "short_rows.h"
#include "vanishing.h"
#include "workers.h"

namespace gradops::prodgrad {
namespace {

constexpr int64_t kMinFactorsPerWorker = 16384;

class Schedule {
 public:
  explicit Schedule(const Params& p)
      : p_(p),
        worker_count_(cpu::workers_for(double(p.lines.size) *
                                       (p.steps.size + kSegmentCost * p.segments.count))),
        plan_(p_, worker_count_),
        long_segment_(greater(p.steps.size / (4 * worker_count_),
                              ceil_div(2 * kMinFactorsPerWorker, p.lines.size))) {
    if (p.is_segmented()) {
      long_segments_.emplace(p_.segments, long_segment_);
      long_segments_->deal(p.lines.size, plan_.panels, worker_count_);
    } else {
      // A worker with nothing to do would still take scratch.
      worker_count_ = lesser(plan_.panels * partitions_for(p.steps.size), worker_count_);
    }
    workers_ = make_workers(p_, plan_, worker_count_, longest_scan());
  }

  // Scans these steps of every line. They are the whole line, or one segment of it.
  void scan(Range steps, int64_t segment) {
    const auto region = [&](int64_t k) { return Region{plan_.panel(k), steps, {segment, 1}}; };
    if (const int64_t partitions = partitions_for(steps.count); partitions > 1) {
      std::vector<Region> regions;
      for (int64_t k = 0; k < plan_.panels; ++k) regions.push_back(region(k));
      return workers_->scan_parallel(regions, partitions);
    }
    cpu::report_division(worker_count_, plan_.panels);
    on_each_worker(worker_count_, [&](int64_t worker) {
      const int64_t end = plan_.panels * (worker + 1) / worker_count_;
      for (int64_t k = plan_.panels * worker / worker_count_; k < end; ++k) {
        workers_->scan_serial(worker, region(k));
      }
    });
  }

  void scan_segments() {
    const Segments& segments = p_.segments;
    // Each worker takes a run of segments of equal cost.
    const auto start = [&](int64_t worker) {
      return first_segment(segments, worker, worker_count_);
    };
    long_segments_->report_short_runs(worker_count_);
    on_each_worker(worker_count_, [&](int64_t worker) {
      for (int64_t first = start(worker), end = start(worker + 1); first < end;) {
        const int64_t step = segments.bound(first), limit = lesser(first + plan_.segments, end);
        int64_t last = first + 1;
        while (last < limit && segments.bound(last + 1) - step <= plan_.steps) ++last;
        const Range steps{step, segments.bound(last) - step};
        if (last > first + 1 || steps.count < long_segment_) {
          for (int64_t k = 0; k < plan_.panels; ++k) {
            workers_->scan_serial(worker, {plan_.panel(k), steps, {first, last - first}});
          }
        }
        first = last;
      }
      if (p_.backward || p_.readout != Readout::kTotal) {
        write_empty(worker, {0, segments.bound(0)});
        write_empty(worker, between(segments.bound(segments.count), p_.steps.size));
      }
    });
    scan_long_segments(*long_segments_);
  }

 private:
  static Range between(int64_t first, int64_t end) { return {first, end - first}; }

  void scan_long_segments(const LongSegments& segments) {
    const auto steps = [&](int64_t k) { return Range{p_.segments.bound(k), segments.length(k)}; };
    for (const int64_t k : segments.shared()) scan(steps(k), k);
    if (segments.workers() == 0) return;
    segments.report_hands();
    on_each_worker(segments.workers(), [&](int64_t worker) {
      for (const auto& [k, panel] : segments.hand(worker)) {
        workers_->scan_serial(worker, {plan_.panel(panel), steps(k), {k, 1}});
      }
    });
  }

  // The fewest steps that are worth giving to a worker.
  int64_t min_partition() const {
    return round_up(ceil_div(kMinFactorsPerWorker, plan_.planes * plan_.lines), plan_.steps);
  }

  // How many workers split each panel's steps. They all run at once.
  int64_t partitions_for(int64_t steps) const {
    return greater(lesser(worker_count_ / greater(plan_.panels, 1), steps / min_partition()), 1);
  }

  // A bound on the steps that one worker scans at a time, which its checkpoints must cover.
  int64_t longest_scan() const {
    const auto partition = [&](int64_t steps) {
      return round_up(ceil_div(steps, partitions_for(steps)), plan_.steps);
    };
    if (!long_segments_) return partition(p_.steps.size);
    int64_t most = lesser(long_segment_, p_.steps.size);
    for (const int64_t k : long_segments_->shared())
      most = greater(most, partition(long_segments_->length(k)));
    for (const int64_t k : long_segments_->dealt()) most = greater(most, long_segments_->length(k));
    return most;
  }

  template <class F>
  static void on_each_worker(int64_t workers, F&& work) {
    cpu::run_workers(workers, [&](int64_t worker) {
      const DefaultEnvironment environment;
      work(worker);
    });
  }

  // Writes the empty product, or its derivative, to this worker's part of steps that are in no
  // segment.
  void write_empty(int64_t worker, Range steps) {
    const Range part = steps.piece(worker, ceil_div(steps.count, worker_count_));
    for (int64_t block = 0; block * plan_.steps < part.count; ++block) {
      for (int64_t k = 0; k < plan_.panels; ++k) {
        workers_->write_empty_result(worker,
                                     {plan_.panel(k), part.piece(block, plan_.steps), {0, 1}});
      }
    }
  }

  Params p_;
  int64_t worker_count_;
  Plan plan_;
  int64_t long_segment_;  // A segment of this many steps is set aside.
  std::optional<LongSegments> long_segments_;
  std::unique_ptr<Workers> workers_;
};

}  // namespace

int64_t workspace_bytes(const Params&) { return 0; }

void multiply(const Call& call, Stream) {
  Params p = call.params;
  if (p.is_segmented()) check_offsets(p.segments);
  if (p.lines.size == 0 || multiply_vanishing(p)) return;
  if (has_short_rows(p)) multiply_short_rows(p);
  Schedule schedule(p);
  if (p.is_segmented()) {
    schedule.scan_segments();
  } else {
    schedule.scan({0, p.steps.size}, 0);
  }
}

}  // namespace gradops::prodgrad
