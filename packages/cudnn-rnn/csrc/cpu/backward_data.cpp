// A layer's backward pass for its input and initial state. Each shard (sharding.h) steps back
// through time: a product with the recurrent weights gives h's gradient, and the cell turns the
// reserve's slots into the gates' gradients. A last step, -1, may give the initial state's
// gradient. Then one large product gives the input's gradient at every step.
#include "activations.h"
#include "sharding.h"
#include "weight_in_place.h"

namespace gradops::rnn {
namespace {

// Takes `count` units back over one step. The slots lie `pitch` apart, as do the hidden gates'
// gradients, which are copied out for the next product.
template <Cell C, class T>
void backward_units(T* slots, int64_t pitch, int64_t next_step, T* memory, bool projects,
                    const T* grad, int64_t count, T* grad_memory, T* grad_hidden_gates) {
  using V = cpu::Vec<T>;
  for (int64_t k = 0; k < count; k += cpu::kLanes<V>) {
    V values[slots_of(C)], memory_in{}, grad_carry{};
    cpu::unroll<slots_of(C)>([&](auto g) GRADOPS_INLINE_LAMBDA {
      values[g] = cpu::load<V>(slots + g * pitch + k);
      cpu::prefetch(slots, next_step + g * pitch + k);
    });
    if constexpr (has_memory(C)) {
      memory_in = cpu::load<V>(memory + k);
      grad_carry = cpu::load<V>(grad_memory + k);
      cpu::prefetch(memory, next_step + k);
    }
    const V output =
        cell_backward<C, VectorMath>(values, memory_in, cpu::load<V>(grad + k), grad_carry);
    if (C == Cell::kLstm && projects) cpu::store(memory + k, output);
    if constexpr (has_memory(C)) cpu::store(grad_memory + k, grad_carry);
    cpu::unroll<slots_of(C)>(
        [&](auto g) GRADOPS_INLINE_LAMBDA { cpu::store(slots + g * pitch + k, values[g]); });
    cpu::unroll<gates_of(C)>([&](auto g) GRADOPS_INLINE_LAMBDA {
      cpu::store(grad_hidden_gates + g * pitch + k, values[hidden_gate_slot(C, g)]);
    });
  }
}

// `Weight` is a PackedWeight or a BackwardWeightInPlace.
template <class T, class Weight>
class Backward {
 public:
  Backward(const Layer& layer, const View<3>& grad_output, const States& grad_final,
           const States& grad_initial)
      : layer_(layer),
        schedule_(layer.schedule),
        grad_output_(grad_output),
        grad_final_(grad_final),
        grad_initial_(grad_initial) {
    dispatch_cell(layer.cell, [&](auto cell) { cell_ = backward_units<cell(), T>; });
    for (const Shard& shard : sharding_.weight_shards()) {
      const Weights& weights = layer.weights[shard.direction];
      recurrent_weights_.push_back(
          Weight::backward(weights.recurrent, layer.gates(), shard.outputs));
      if (!layer.projects()) continue;
      projections_.push_back(Weight::backward(weights.projection, 1, shard.hidden));
    }
    Weight::pack({&projections_});
    if (schedule_.steps() > 1 || grad_initial.h.data) Weight::pack({&recurrent_weights_});
  }

  void run() const {
    const int64_t last = schedule_.steps() - 1, end = grad_initial_.h.data ? -2 : -1;
    sharding_.for_each_step(last, end, [&](const Shard& shard, int64_t step, int phase) {
      for_each_block(sharding_.active(shard, step), kBlockRows, [&](int64_t seq, int64_t count) {
        if (phase == 0) sum_grad_h(shard, step, seq, count);
        if (phase == 1 && step >= 0) project_backward(shard, step, seq, count);
      });
    });
  }

 private:
  T* row(const Shard& shard, int64_t seq, int64_t step) const {
    const int64_t index = numbering_.row(sharding_.rank(shard, seq), step);
    return static_cast<T*>(layer_.reserve) +
           (shard.direction * numbering_.rows() + index) * layout_.width;
  }

  // Sums the gradient of the h that leaves `step`: the part from the next step or the final state,
  // and the part from the output. Without a projection it goes straight on through the cell.
  void sum_grad_h(const Shard& shard, int64_t step, int64_t first, int64_t count) const {
    const Columns units = shard.hidden, outputs = shard.outputs;
    const int64_t active_next = sharding_.active(shard, step + 1);
    if (first < active_next) {
      recurrent_weights_[shard.weights].multiply(
          grad_gates_[~step & 1].at(shard, first),
          std::span(recurrent_rows_).first(lesser(active_next - first, count)),
          sums_[shard.worker]);
    }

    for (int64_t seq = first; seq < first + count; ++seq) {
      const int64_t rank = sharding_.rank(shard, seq);
      const auto state = [&](const View<3>& states, Columns columns) {
        return row_of(states, {shard.direction, schedule_.sequence(rank)}, columns.begin,
                      columns.valid);
      };
      T* const grad = sums_[shard.worker] + (seq - first) * sum_stride_;
      T* const grad_memory = grad_memory_.at(shard, seq) + units.begin;
      if (seq >= active_next) {
        read_row(state(grad_final_.h, outputs), grad);
        std::fill_n(grad_memory, units.padded, 0);
        if (grad_final_.c.data) read_row(state(grad_final_.c, units), grad_memory);
      }

      if (step < 0) {
        if (layer_.cell == Cell::kGru) {
          add_row({grad_memory, kDTypeOf<T>, {units.valid}, {1}}, grad);
        }
        write_row(grad, state(grad_initial_.h, outputs));
        if (grad_initial_.c.data) write_row(grad_memory, state(grad_initial_.c, units));
        continue;
      }
      const int64_t column = shard.direction * layer_.outputs + outputs.begin;
      add_row(row_with_prefetch(grad_output_, schedule_, rank, step, shard.direction, column,
                                outputs.valid, -1),
              grad);
      if (layer_.projects()) {
        std::copy_n(grad, outputs.valid, grad_projected_.at(shard, seq) + outputs.begin);
        std::copy_n(grad, outputs.valid,
                    row(shard, seq, step) + layout_.grad_output + outputs.begin);
      } else {
        step_cells(shard, seq, step, grad);
      }
    }
  }

  // Takes h's gradient back through the projection, and then through the cell.
  void project_backward(const Shard& shard, int64_t step, int64_t first, int64_t count) const {
    T* const sums = sums_[shard.worker];
    projections_[shard.weights].multiply(grad_projected_.at(shard, first),
                                         std::span(projected_rows_).first(count), sums);
    for (int64_t k = 0; k < count; ++k) step_cells(shard, first + k, step, sums + k * sum_stride_);
  }

  void step_cells(const Shard& shard, int64_t seq, int64_t step, const T* grad) const {
    const Columns units = shard.hidden;
    T* const saved = row(shard, seq, step) + units.begin;
    T* const grad_memory = grad_memory_.at(shard, seq) + units.begin;
    T* const gates = grad_gates_[step & 1].at(shard, seq) + units.begin;
    cell_(saved, layout_.pitch, -layout_.width, saved + layout_.memory, layer_.projects(), grad,
          units.valid, grad_memory, gates);
    // No gradient crosses a reset.
    if (!layer_.is_reset(sharding_.rank(shard, seq), step)) return;
    std::fill_n(grad_memory, units.padded, 0);
    for (int g = 0; g < layer_.gates(); ++g) {
      std::fill_n(gates + g * layout_.pitch, units.padded, 0);
    }
  }

  const Layer& layer_;
  const Schedule& schedule_;
  const View<3> grad_output_;
  const States grad_final_, grad_initial_;
  const RowLayout layout_{layer_};
  const RowNumbering numbering_{schedule_};
  const Sharding sharding_{layer_};

  decltype(&backward_units<Cell::kLstm, T>) cell_ = nullptr;
  std::vector<Weight> recurrent_weights_, projections_;

  // The hidden gates' gradients are double-buffered: shards read all of one step's while they write
  // their parts of the next.
  const int64_t gate_stride_ = skewed_stride(layer_.gates() * layout_.pitch);
  using Buffers = SequenceBuffers<T, 4>;
  const Buffers buffers_{sharding_,
                         {gate_stride_, gate_stride_, layout_.pitch,
                          layer_.projects() ? skewed_stride(layer_.outputs) : 0}};
  const Buffers::Buffer grad_gates_[2] = {buffers_[0], buffers_[1]}, grad_memory_ = buffers_[2],
                        grad_projected_ = buffers_[3];
  const int64_t sum_stride_ = skewed_stride(sharding_.max_units());
  const cpu::Scratch<T> sums_{sharding_.workers(),
                              lesser(sharding_.max_sequences(), kBlockRows) * sum_stride_};
  const BlockRows recurrent_rows_ = strided_rows(gate_stride_, sum_stride_);
  const BlockRows projected_rows_ = strided_rows(grad_projected_.stride, sum_stride_);
};

template <class T, class Weight>
void compute_grad_input(const Layer& layer, const View<3>& grad_input) {
  std::vector<Weight> weights;
  for (const Weights& each : std::span(layer.weights, layer.directions)) {
    weights.push_back(Weight::backward(each.input, layer.gates(), Columns::split(layer.inputs)));
  }
  Weight::pack({&weights});

  const Schedule& schedule = layer.schedule;
  const RowNumbering numbering(schedule);
  const int64_t width = RowLayout(layer).width, stride = skewed_stride(layer.inputs);
  const double products = double(numbering.rows()) * layer.inputs * layer.gates() * layer.hidden;
  const ProductBlocks blocks(numbering.rows(), weights[0].panels(),
                             cycles_of(products, layer.dtype));
  const cpu::Scratch<T> sums(blocks.workers(), blocks.max_rows() * stride);
  blocks.run(weights[0], [&](int64_t worker, int64_t first, int64_t count, Columns columns) {
    for (int64_t direction = 0; direction < layer.directions; ++direction) {
      cpu::Row rows[kBlockRows];
      numbering.for_each(first, count, [&](int64_t k, int64_t rank, int64_t time) {
        const int64_t step = direction ? schedule.length(rank) - 1 - time : time;
        rows[k] = {(direction * numbering.rows() + numbering.row(rank, step)) * width, k * stride};
      });
      weights[direction].multiply_columns(static_cast<const T*>(layer.reserve),
                                          std::span(rows, count), sums[worker], columns,
                                          {.accumulate = direction > 0});
    }
    numbering.for_each(first, count, [&](int64_t k, int64_t rank, int64_t time) {
      write_row(sums[worker] + k * stride + columns.begin,
                row_with_prefetch(grad_input, schedule, rank, time, 0, columns.begin, columns.valid,
                                  kStepsAhead));
    });
  });
}

}  // namespace

void backward_data(const Layer& layer, const View<3>& grad_output, const States& grad_final,
                   const View<3>& grad_input, const States& grad_initial) {
  if (layer.schedule.batch() == 0) return;
  dispatch_accumulator(layer.dtype, [&]<class T>(T) {
    const auto run = [&]<class Weight>(std::type_identity<Weight>) {
      Backward<T, Weight>(layer, grad_output, grad_final, grad_initial).run();
      if (!grad_input.data) return;
      clear_padding(grad_input, layer.schedule);
      compute_grad_input<T, Weight>(layer, grad_input);
    };
    if (weights_in_place(layer, true) == InPlace::kAll) {
      run(std::type_identity<BackwardWeightInPlace<T>>{});
    } else {
      run(std::type_identity<PackedWeight<T>>{});
    }
  });
}

}  // namespace gradops::rnn
