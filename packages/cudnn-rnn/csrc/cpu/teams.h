// How threads share a time loop.
//
// A team takes one direction of a part of the batch, and needs nothing from any other. Its members
// each take some of the hidden units, and so some of the weights, but must meet after every step.
#pragma once

#include <gradops/cpu/denormals.h>
#include <gradops/cpu/runtime.h>

#include <atomic>

#include "rows.h"

namespace gradops::rnn {

struct Member {
  int64_t worker, team, direction, part;
  int64_t weights;  // Its index among those of all directions and members.
  Columns hidden, outputs;
};

class Teams {
 public:
  explicit Teams(const Layer& layer);

  int64_t workers() const { return workers_; }

  // Part p has every `parts`-th sequence from the p-th longest on, so that parts shrink together.
  int64_t rank(const Member& member, int64_t seat) const { return seat * parts_ + member.part; }
  int64_t seats() const { return ceil_div(layer_.schedule.batch(), parts_); }
  int64_t going(const Member& member, int64_t step) const {
    return ceil_div(greater(layer_.schedule.going(step) - member.part, 0), parts_);
  }

  // One of each set of weights, in order.
  std::vector<Member> packers() const;

  // The widest of the members' shares of the hidden units.
  int64_t widest() const { return ceil_div(ceil_div(layer_.hidden, kUnit), members_) * kUnit; }

  int64_t count() const { return layer_.directions * parts_; }

  // Calls f(member, step, phase) for steps from `first` up or down to just short of `last`. A
  // projection is a second phase.
  template <class F>
  void sweep(int64_t first, int64_t last, F&& f) const {
    const int64_t stride = first < last ? 1 : -1, phases = layer_.projects() ? 2 : 1;
    const auto in_parallel = [&](auto work) {
      cpu::parallel_for(workers_, count() * members_, [&](int64_t worker, int64_t task) {
        const cpu::FlushDenormals flush;
        work(member(worker, task));
      });
    };
    const auto in_order = [&](auto work) {
      for (int64_t step = first; step != last; step += stride) {
        for (int phase = 0; phase < phases; ++phase) work(step, phase);
      }
    };
    if (members_ == 1) {
      in_parallel([&](const Member& m) { in_order([&](int64_t s, int p) { f(m, s, p); }); });
    } else {
      in_order([&](int64_t s, int p) { in_parallel([&](const Member& m) { f(m, s, p); }); });
    }
  }

 private:
  Member member(int64_t worker, int64_t task) const;

  const Layer& layer_;
  int64_t workers_ = 1, parts_ = 1, members_ = 1;
};

// A row for each seat of each team.
template <class T>
class Seated {
 public:
  Seated(const Teams& teams, int64_t stride)
      : stride_(stride), rows_(teams.count(), teams.seats() * stride) {}

  int64_t stride() const { return stride_; }
  T* at(const Member& member, int64_t seat) const { return rows_[member.team] + seat * stride_; }

 private:
  int64_t stride_;
  cpu::Scratch<T> rows_;
};

// Calls f(first, count) for blocks that cover `total`, each of at most `limit`.
template <class F>
void for_each_block(int64_t total, int64_t limit, F&& f) {
  const int64_t block = total <= limit ? total : even_part(total, limit);
  for (int64_t first = 0; first < total; first += block) f(first, lesser(block, total - first));
}

// Calls f(worker, task) for each task. Whoever is free takes the next, since cores differ in speed.
template <class F>
void share_tasks(int64_t workers, int64_t tasks, F&& f) {
  std::atomic<int64_t> next = 0;
  cpu::run_workers(workers, [&](int64_t worker) {
    const cpu::FlushDenormals flush;
    for (int64_t task; (task = next++) < tasks;) f(worker, task);
  });
}

// Calls f(worker, first, count) for blocks of at most `limit` that cover `total`.
template <class F>
void share_blocks(int64_t workers, int64_t total, int64_t limit, F&& f) {
  const int64_t blocks = total ? round_up(ceil_div(total, limit), workers) : 0;
  share_tasks(workers, blocks, [&](int64_t worker, int64_t block) {
    const int64_t first = total * block / blocks, count = total * (block + 1) / blocks - first;
    if (count) f(worker, first, count);
  });
}

}  // namespace gradops::rnn
