// Each weight's gradient is one product, over all steps, of two parts of the reserve or the input.
#include <gradops/cpu/tile.h>

#include <optional>

#include "matrix.h"
#include "teams.h"

namespace gradops::rnn {
namespace {

// The steps that go together: as many as keep the packed ones within a few megabytes.
int64_t chunk_for(const Layer& layer) {
  constexpr int64_t kMostSteps = 384, kElements = 1 << 20;
  const int64_t features = layer.inputs + layer.hidden + layer.outputs;
  return lesser(std::clamp(kElements / features, kUnit, kMostSteps),
                greater(layer.schedule.rows(), 1));
}

// A weight's gradient, as left^T * right over chunks of steps.
template <class T>
class OuterSum {
 public:
  OuterSum(int64_t chunk, int64_t columns)
      : columns_(columns), right_(1, chunk, columns), rows_(strided_rows(skewed(chunk), columns)) {}

  void set_right(int64_t step, const View<1>& values) const { right_.set_row(step, values); }

  // `left` has been transposed, and is that of `count` rows of `grad` from `row` on.
  void add(const T* left, int64_t steps, T* grad, int64_t row, int64_t count, bool adds) const {
    right_.multiply(left, std::span(rows_).first(count), grad + row * columns_, {adds, true},
                    steps);
  }

 private:
  int64_t columns_;
  Matrix<T> right_;
  std::vector<cpu::Row> rows_;
};

// One thread's scratch, and what it does with it.
template <class T>
class Summer {
 public:
  Summer(const Layer& layer, const Sources& sources, const Window& window)
      : layer_(layer), sources_(sources), window_(window) {
    if (layer.projects()) projection_.emplace(chunk_, layer.hidden);
  }

  struct Target {
    int64_t direction, set;
    const Weights& grads;
    Columns hidden, outputs;
  };

  // Puts the sums over some rows of the reserve in the target, or adds them to it.
  void sum(const Target& target, int64_t first, int64_t rows, bool adds) const {
    for_each_block(rows, chunk_, [&](int64_t offset, int64_t steps) {
      sum_chunk(target, first + offset, steps, adds || offset > 0);
    });
  }

 private:
  void sum_chunk(const Target& target, int64_t first, int64_t steps, bool adds) const {
    const Weights& grads = target.grads;
    T* const rows = static_cast<T*>(layer_.reserve) +
                    (target.direction * window_.rows() + first) * layout_.width;
    window_.for_each(first, steps, [&](int64_t k, int64_t rank, int64_t step) {
      const auto kept = [&](int64_t offset, int64_t count) {
        const auto row = [&](int64_t index) {
          return View<1>{rows + index * layout_.width + offset, kDTypeOf<T>, {count}, {1}};
        };
        if (k + kStepsAhead < steps) prefetch_row(row(k + kStepsAhead));
        return row(k);
      };
      if (grads.input.data)
        input_sum_.set_right(k, stream_row(sources_.input, layer_.schedule, rank, step,
                                           target.direction, 0, layer_.inputs, kStepsAhead));
      if (grads.recurrent.data) {
        recurrent_sum_.set_right(k, has_memory(layer_.cell)
                                        ? kept(layout_.entering, layer_.outputs)
                                        : entering(rank, step, target.direction));
      }
      if (grads.projection.data) projection_->set_right(k, kept(layout_.memory, layer_.hidden));
    });

    const auto data_of = [&](const auto& grad) {
      return grad.data ? grad.template at<T>() + target.set * grad.numel() : nullptr;
    };
    // Calls f(column, count) with each block of those columns of the rows in `left_`, transposed.
    const auto for_each_left = [&](int64_t offset, Columns columns, auto f) {
      for (int64_t done = 0; done < columns.real; done += kBlockRows) {
        const int64_t column = columns.begin + done,
                      count = lesser(kBlockRows, columns.real - done);
        cpu::copy({rows + offset + column, kDTypeOf<T>, {count, 1, steps}, {1, 0, layout_.width}},
                  cpu::Tile<T>{left_[0], skewed(chunk_), 0});
        f(column, count);
      }
    };

    for (int slot = 0; slot < slots_of(layer_.cell); ++slot) {
      const int gate = lesser(slot, layer_.gates() - 1);
      const bool of_input = slot == gate, of_state = slot == recurrent_slot(layer_.cell, gate);
      T* const input = of_input ? data_of(grads.input) : nullptr;
      T* const recurrent = of_state ? data_of(grads.recurrent) : nullptr;
      T* const biases[] = {of_input ? data_of(grads.input_bias) : nullptr,
                           of_state ? data_of(grads.recurrent_bias) : nullptr};
      if (!input && !recurrent && !biases[0] && !biases[1]) continue;
      for_each_left(slot * layout_.pitch, target.hidden, [&](int64_t unit, int64_t count) {
        const int64_t row = gate * layer_.hidden + unit;
        if (input) input_sum_.add(left_[0], steps, input, row, count, adds);
        if (recurrent) recurrent_sum_.add(left_[0], steps, recurrent, row, count, adds);
        for (int64_t k = 0; (biases[0] || biases[1]) && k < count; ++k) {
          const T total = sum_of(left_[0] + k * skewed(chunk_), steps);
          for (T* const bias : biases) {
            if (bias) bias[row + k] = adds ? bias[row + k] + total : total;
          }
        }
      });
    }
    if (T* const projection = data_of(grads.projection)) {
      for_each_left(layout_.grad_output, target.outputs, [&](int64_t row, int64_t count) {
        projection_->add(left_[0], steps, projection, row, count, adds);
      });
    }
  }

  View<1> entering(int64_t rank, int64_t step, int64_t direction) const {
    static T zero = 0;
    const int64_t count = layer_.outputs;
    if (layer_.is_reset(rank, step)) return {&zero, kDTypeOf<T>, {count}, {0}};
    if (step == 0)
      return row_of(sources_.initial_h, {direction, layer_.schedule.sequence(rank)}, 0, count);
    return stream_row(sources_.output, layer_.schedule, rank, step - 1, direction,
                      direction * count, count, kStepsAhead);
  }

  static T sum_of(const T* values, int64_t count) {
    cpu::Vec<T> sum{};
    cpu::for_each_vector_split<cpu::Vec<T>>(
        count, [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA { sum += lanes.load(values + k); });
    return cpu::lane_sum(sum);
  }

  const Layer& layer_;
  const Sources sources_;
  const Window& window_;
  const RowLayout layout_{layer_};
  const int64_t chunk_ = chunk_for(layer_);
  const OuterSum<T> input_sum_{chunk_, layer_.inputs}, recurrent_sum_{chunk_, layer_.outputs};
  std::optional<OuterSum<T>> projection_;
  const cpu::Scratch<T> left_{1, kBlockRows * skewed(chunk_)};
};

template <class T>
void clear(const Weights& grads, int64_t set) {
  const auto clear_one = [&](const auto& grad) {
    if (grad.data) std::fill_n(grad.template at<T>() + set * grad.numel(), grad.numel(), 0);
  };
  clear_one(grads.input), clear_one(grads.recurrent), clear_one(grads.projection);
  clear_one(grads.input_bias), clear_one(grads.recurrent_bias);
}

template <class T>
void sum_sets(const Layer& layer, const Sources& sources, int64_t sets, const Weights* grads) {
  const Schedule& schedule = layer.schedule;
  const Window window(schedule);
  // Each set's runs of rows, as the first and the count.
  std::vector<std::vector<std::pair<int64_t, int64_t>>> runs(sets);
  if (sets == 1 && window.rows()) runs[0].emplace_back(0, window.rows());
  for (int64_t rank = 0; sets > 1 && rank < schedule.going(0); ++rank) {
    runs[schedule.sequence(rank) % sets].emplace_back(window.row(rank, 0), schedule.length(rank));
  }

  const double per_row = double(layer.inputs + layer.outputs) * layer.gates() * layer.hidden;
  const int64_t sums = layer.directions * sets;
  const int64_t threads =
      cpu::workers_for(cycles_of(layer.directions * window.rows() * per_row, layer.dtype));
  // A sum is shared out by its rows, unless there are enough sums to go round evenly.
  const int64_t even_shares = sums >= 4 * threads ? 1 : threads / std::gcd(sums, threads);
  const int64_t shares = lesser(even_shares, ceil_div(layer.hidden, kUnit));
  const int64_t tasks = sums * shares, workers = lesser(threads, tasks);
  std::vector<Summer<T>> summers;
  summers.reserve(workers);
  while (std::ssize(summers) < workers) summers.emplace_back(layer, sources, window);

  share_tasks(workers, tasks, [&](int64_t worker, int64_t task) {
    const int64_t share = task % shares, set = task / shares % sets,
                  direction = task / shares / sets;
    if (runs[set].empty() && share == 0) clear<T>(grads[direction], set);
    const typename Summer<T>::Target target{direction, set, grads[direction],
                                            Columns::share(layer.hidden, share, shares),
                                            Columns::share(layer.outputs, share, shares)};
    for (const auto& run : runs[set]) {
      summers[worker].sum(target, run.first, run.second, &run != runs[set].data());
    }
  });
}

}  // namespace

void backward_weight(const Layer& layer, const Sources& sources, int64_t sets,
                     const Weights* grads) {
  if (sets == 0) return;
  dispatch_accumulator(layer.dtype, [&]<class T>(T) { sum_sets<T>(layer, sources, sets, grads); });
}

}  // namespace gradops::rnn
