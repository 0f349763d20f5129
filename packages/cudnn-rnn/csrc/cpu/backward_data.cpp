// The teams step back through time. Then one product gives every step's input gradient.
#include "activations.h"
#include "matrix.h"
#include "teams.h"

namespace gradops::rnn {
namespace {

// `count` units of one step. Their slots lie `pitch` apart, as do their copies in `recurrent`.
template <Cell C, class T>
void retreat_units(T* slots, int64_t pitch, int64_t next_step, T* memory, bool projects,
                   const T* grad, int64_t count, T* grad_memory, T* recurrent) {
  using V = cpu::Vec<T>;
  for (int64_t k = 0; k < count; k += cpu::kLanes<V>) {
    V kept[slots_of(C)], entered{}, carried{};
    cpu::unroll<slots_of(C)>([&](auto g) GRADOPS_INLINE_LAMBDA {
      kept[g] = cpu::load<V>(slots + g * pitch + k);
      cpu::prefetch(slots, next_step + g * pitch + k);
    });
    if constexpr (has_memory(C)) {
      entered = cpu::load<V>(memory + k), carried = cpu::load<V>(grad_memory + k);
      cpu::prefetch(memory, next_step + k);
    }
    const V output = retreat<C, VectorMath>(kept, entered, cpu::load<V>(grad + k), carried);
    if (C == Cell::kLstm && projects) cpu::store(memory + k, output);
    if constexpr (has_memory(C)) cpu::store(grad_memory + k, carried);
    cpu::unroll<slots_of(C)>(
        [&](auto g) GRADOPS_INLINE_LAMBDA { cpu::store(slots + g * pitch + k, kept[g]); });
    cpu::unroll<gates_of(C)>([&](auto g) GRADOPS_INLINE_LAMBDA {
      cpu::store(recurrent + g * pitch + k, kept[recurrent_slot(C, g)]);
    });
  }
}

template <class T>
class Backward {
 public:
  Backward(const Layer& layer, const View<3>& grad_output, const States& grad_final,
           const States& grad_initial)
      : layer_(layer),
        schedule_(layer.schedule),
        grad_output_(grad_output),
        grad_final_(grad_final),
        grad_initial_(grad_initial) {
    dispatch_cell(layer.cell, [&](auto cell) { retreat_ = retreat_units<cell(), T>; });
    for (const Member& member : teams_.packers()) {
      const Weights& weights = layer.weights[member.direction];
      recurrent_weights_.push_back(
          PackedWeight<T>::backward(weights.recurrent, layer.gates(), member.outputs));
      if (!layer.projects()) continue;
      projections_.push_back(PackedWeight<T>::backward(weights.projection, 1, member.hidden));
    }
    PackedWeight<T>::pack({&projections_, &recurrent_weights_});
  }

  void run() const {
    teams_.sweep(schedule_.steps() - 1, -2, [&](const Member& member, int64_t step, int phase) {
      for_each_block(teams_.going(member, step), kBlockRows, [&](int64_t seat, int64_t count) {
        if (phase == 0) gather(member, step, seat, count);
        if (phase == 1 && step >= 0) unproject(member, step, seat, count);
      });
    });
  }

 private:
  T* row(const Member& member, int64_t seat, int64_t step) const {
    const int64_t index = window_.row(teams_.rank(member, seat), step);
    return static_cast<T*>(layer_.reserve) +
           (member.direction * window_.rows() + index) * layout_.width;
  }

  // The gradient of the h that leaves `step`: from the next step or the final state, and the
  // output.
  void gather(const Member& member, int64_t step, int64_t first, int64_t count) const {
    const Columns units = member.hidden, outputs = member.outputs;
    const int64_t going_on = teams_.going(member, step + 1);
    if (first < going_on) {
      recurrent_weights_[member.weights].multiply(
          gates_[~step & 1].at(member, first),
          std::span(recurrent_rows_).first(lesser(going_on - first, count)), sums_[member.worker]);
    }

    for (int64_t seat = first; seat < first + count; ++seat) {
      const int64_t rank = teams_.rank(member, seat);
      const auto state = [&](const View<3>& states, Columns columns) {
        return row_of(states, {member.direction, schedule_.sequence(rank)}, columns.begin,
                      columns.real);
      };
      T* const grad = sums_[member.worker] + (seat - first) * sum_stride_;
      T* const grad_memory = grad_memory_.at(member, seat) + units.begin;
      if (seat >= going_on) {
        read_row(state(grad_final_.h, outputs), grad);
        std::fill_n(grad_memory, units.padded, 0);
        if (grad_final_.c.data) read_row(state(grad_final_.c, units), grad_memory);
      }

      if (step < 0) {
        if (layer_.cell == Cell::kGru) add_row({grad_memory, kDTypeOf<T>, {units.real}, {1}}, grad);
        write_row(grad, state(grad_initial_.h, outputs));
        if (grad_initial_.c.data) write_row(grad_memory, state(grad_initial_.c, units));
        continue;
      }
      const int64_t column = member.direction * layer_.outputs + outputs.begin;
      add_row(stream_row(grad_output_, schedule_, rank, step, member.direction, column,
                         outputs.real, -1),
              grad);
      if (layer_.projects()) {
        std::copy_n(grad, outputs.real, projected_.at(member, seat) + outputs.begin);
        std::copy_n(grad, outputs.real,
                    row(member, seat, step) + layout_.grad_output + outputs.begin);
      } else {
        retreat(member, seat, step, grad);
      }
    }
  }

  void unproject(const Member& member, int64_t step, int64_t first, int64_t count) const {
    T* const sums = sums_[member.worker];
    projections_[member.weights].multiply(projected_.at(member, first),
                                          std::span(projected_rows_).first(count), sums);
    for (int64_t k = 0; k < count; ++k) retreat(member, first + k, step, sums + k * sum_stride_);
  }

  void retreat(const Member& member, int64_t seat, int64_t step, const T* grad) const {
    const Columns units = member.hidden;
    T* const kept = row(member, seat, step) + units.begin;
    T* const grad_memory = grad_memory_.at(member, seat) + units.begin;
    T* const gates = gates_[step & 1].at(member, seat) + units.begin;
    retreat_(kept, layout_.pitch, -layout_.width, kept + layout_.memory, layer_.projects(), grad,
             units.real, grad_memory, gates);
    if (!layer_.is_reset(teams_.rank(member, seat), step)) return;
    std::fill_n(grad_memory, units.padded, 0);
    for (int g = 0; g < layer_.gates(); ++g)
      std::fill_n(gates + g * layout_.pitch, units.padded, 0);
  }

  const Layer& layer_;
  const Schedule& schedule_;
  const View<3> grad_output_;
  const States grad_final_, grad_initial_;
  const RowLayout layout_{layer_};
  const Window window_{schedule_};
  const Teams teams_{layer_};

  decltype(&retreat_units<Cell::kLstm, T>) retreat_ = nullptr;
  std::vector<PackedWeight<T>> recurrent_weights_, projections_;

  // Members read all of one step's gradients while they write their parts of the next.
  const int64_t gate_stride_ = skewed(layer_.gates() * layout_.pitch);
  const Seated<T> gates_[2] = {{teams_, gate_stride_}, {teams_, gate_stride_}};
  const Seated<T> grad_memory_{teams_, layout_.pitch};
  const Seated<T> projected_{teams_, layer_.projects() ? skewed(layer_.outputs) : 0};
  const int64_t sum_stride_ = skewed(teams_.widest());
  const cpu::Scratch<T> sums_{teams_.workers(), lesser(teams_.seats(), kBlockRows) * sum_stride_};
  const std::vector<cpu::Row> recurrent_rows_ = strided_rows(gate_stride_, sum_stride_);
  const std::vector<cpu::Row> projected_rows_ = strided_rows(projected_.stride(), sum_stride_);
};

template <class T>
void multiply_gates(const Layer& layer, const View<3>& grad_input) {
  std::vector<PackedWeight<T>> weights;
  for (const Weights& each : std::span(layer.weights, layer.directions)) {
    weights.push_back(
        PackedWeight<T>::backward(each.input, layer.gates(), Columns::share(layer.inputs)));
  }
  PackedWeight<T>::pack({&weights});

  const Schedule& schedule = layer.schedule;
  const Window window(schedule);
  const int64_t width = RowLayout(layer).width, stride = skewed(layer.inputs);
  const int64_t block = lesser(kBlockRows, window.rows());
  const double products = double(window.rows()) * layer.inputs * layer.gates() * layer.hidden;
  const int64_t workers = cpu::workers_for(cycles_of(products, layer.dtype));
  const cpu::Scratch<T> sums(workers, block * stride);
  share_blocks(workers, window.rows(), block, [&](int64_t worker, int64_t first, int64_t count) {
    for (int64_t direction = 0; direction < layer.directions; ++direction) {
      cpu::Row rows[kBlockRows];
      window.for_each(first, count, [&](int64_t k, int64_t rank, int64_t time) {
        const int64_t step = direction ? schedule.length(rank) - 1 - time : time;
        rows[k] = {(direction * window.rows() + window.row(rank, step)) * width, k * stride};
      });
      weights[direction].multiply(static_cast<const T*>(layer.reserve), std::span(rows, count),
                                  sums[worker], {.adds = direction > 0});
    }
    window.for_each(first, count, [&](int64_t k, int64_t rank, int64_t time) {
      write_row(sums[worker] + k * stride,
                stream_row(grad_input, schedule, rank, time, 0, 0, layer.inputs, kStepsAhead));
    });
  });
}

}  // namespace

void backward_data(const Layer& layer, const View<3>& grad_output, const States& grad_final,
                   const View<3>& grad_input, const States& grad_initial) {
  if (layer.schedule.batch() == 0) return;
  dispatch_accumulator(layer.dtype, [&]<class T>(T) {
    Backward<T>(layer, grad_output, grad_final, grad_initial).run();
    if (!grad_input.data) return;
    clear_padding(grad_input, layer.schedule);
    multiply_gates<T>(layer, grad_input);
  });
}

}  // namespace gradops::rnn
