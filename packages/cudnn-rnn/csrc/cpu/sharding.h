// How threads share a time loop.
//
// The directions and the batch are split first, among groups of threads that need nothing from each
// other. If the batch is too small for that, or the weights outgrow the cache, each group also
// splits the hidden units, and so the weights. Its threads must then synchronise after every step.
#pragma once

#include <gradops/cpu/denormals.h>
#include <gradops/cpu/runtime.h>

#include <array>
#include <atomic>

#include "packed_matrix.h"

namespace gradops::rnn {

// The estimated cycles that one thread takes to multiply a few rows by so many weights.
double product_cycles(double rows, double weights, DType dtype);

// One thread's work: some hidden units of one direction of some sequences.
struct Shard {
  int64_t worker, group, direction, part;
  int64_t weights;  // Which packed weights it uses, in the order of `weight_shards`.
  Columns hidden, outputs;
};

class Sharding {
 public:
  // Chooses the splits that a cost model expects to be fastest.
  explicit Sharding(const Layer& layer);

  int64_t workers() const { return workers_; }

  // Part p of the batch has ranks p, p + batch_splits and so on, so that the parts shrink together
  // as sequences end. `seq` numbers the sequences within a part.
  int64_t rank(const Shard& shard, int64_t seq) const { return seq * batch_splits_ + shard.part; }
  int64_t max_sequences() const { return ceil_div(layer_.schedule.batch(), batch_splits_); }
  int64_t active(const Shard& shard, int64_t step) const {
    return ceil_div(greater(layer_.schedule.active(step) - shard.part, 0), batch_splits_);
  }

  // One shard for each distinct slice of the weights. Parts of the batch share them.
  std::vector<Shard> weight_shards() const;

  // The most hidden units that any shard has, with their padding.
  int64_t max_units() const {
    return ceil_div(ceil_div(layer_.hidden, kAlign), unit_splits_) * kAlign;
  }

  int64_t groups() const { return layer_.directions * batch_splits_; }

  // Calls f(shard, step, phase) for steps from `first` up or down to just short of `last`. A
  // projection is a second phase. If the units are split, every phase of every step is a parallel
  // region of its own, whose end is the barrier.
  template <class F>
  void for_each_step(int64_t first, int64_t last, F&& f) const {
    const int64_t stride = first < last ? 1 : -1, phases = layer_.projects() ? 2 : 1;
    const auto in_parallel = [&](auto work) {
      cpu::parallel_for(workers_, groups() * unit_splits_, [&](int64_t worker, int64_t task) {
        const cpu::FlushDenormals flush;
        work(shard(worker, task));
      });
    };
    const auto in_order = [&](auto work) {
      for (int64_t step = first; step != last; step += stride) {
        for (int phase = 0; phase < phases; ++phase) work(step, phase);
      }
    };
    if (unit_splits_ == 1) {
      in_parallel([&](const Shard& shard) { in_order([&](int64_t s, int p) { f(shard, s, p); }); });
    } else {
      in_order([&](int64_t s, int p) { in_parallel([&](const Shard& shard) { f(shard, s, p); }); });
    }
  }

 private:
  Shard shard(int64_t worker, int64_t task) const;

  const Layer& layer_;
  int64_t workers_ = 1, batch_splits_ = 1, unit_splits_ = 1;
};

// Scratch for N arrays, each with a row of its own stride for each sequence of each group.
template <class T, int N>
class SequenceBuffers {
 public:
  struct Buffer {
    T* data;
    int64_t group_stride, stride;

    T* at(const Shard& shard, int64_t seq) const {
      return data + shard.group * group_stride + seq * stride;
    }
  };

  SequenceBuffers(const Sharding& sharding, std::array<int64_t, N> strides)
      : strides_(strides),
        sequences_(sharding.max_sequences()),
        rows_(sharding.groups(), sequences_ * std::reduce(strides.begin(), strides.end())) {}

  Buffer operator[](int index) const {
    const int64_t before = std::reduce(strides_.begin(), strides_.begin() + index);
    return {rows_[0] + sequences_ * before, rows_[1] - rows_[0], strides_[index]};
  }

 private:
  std::array<int64_t, N> strides_;
  int64_t sequences_;
  cpu::Scratch<T> rows_;
};

// Calls f(first, count) for blocks that cover `total`, each of at most `limit`.
template <class F>
void for_each_block(int64_t total, int64_t limit, F&& f) {
  const int64_t block = total <= limit ? total : even_part(total, limit);
  for (int64_t first = 0; first < total; first += block) f(first, lesser(block, total - first));
}

// Calls f(worker, task) for each task. Each worker starts on the task of its own number. Then
// whoever is free takes the next, since cores differ in speed.
template <class F>
void parallel_for_dynamic(int64_t workers, int64_t tasks, F&& f) {
  std::atomic<int64_t> next = workers;
  cpu::report_division(workers, tasks);
  cpu::run_workers(workers, [&](int64_t worker) {
    const cpu::FlushDenormals flush;
    for (int64_t task = worker; task < tasks; task = next++) f(worker, task);
  });
}

// Divides a product of many rows by a packed matrix. Each worker streams the columns that it
// computes, so where it would get too few rows to hide that, the columns are divided too.
class ProductBlocks {
 public:
  ProductBlocks(int64_t rows, int64_t panels, double cycles) : rows_(rows) {
    constexpr int64_t kFewRows = 24;
    if (rows == 0) return;
    const int64_t threads = cpu::workers_for(cycles);
    const int64_t wanted = lesser(ceil_div(kFewRows * threads, rows), lesser(panels, threads));
    const int64_t row_workers = lesser(threads / greater(wanted, 1), rows);
    column_splits_ = std::clamp<int64_t>(panels, 1, threads / row_workers);
    blocks_ = round_up(ceil_div(rows, kBlockRows), row_workers);
    workers_ = row_workers * column_splits_;
  }

  int64_t workers() const { return workers_; }
  int64_t max_rows() const { return ceil_div(rows_, greater(blocks_, 1)); }

  // Calls f(worker, first row, rows, columns).
  template <class Matrix, class F>
  void run(const Matrix& matrix, F&& f) const {
    parallel_for_dynamic(workers_, blocks_ * column_splits_, [&](int64_t worker, int64_t task) {
      const int64_t block = task / column_splits_, first = rows_ * block / blocks_;
      f(worker, first, rows_ * (block + 1) / blocks_ - first,
        matrix.split(task % column_splits_, column_splits_));
    });
  }

 private:
  int64_t rows_, blocks_ = 0, column_splits_ = 1, workers_ = 1;
};

}  // namespace gradops::rnn
