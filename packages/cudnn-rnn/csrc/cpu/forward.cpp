// A layer's forward pass. One large product gives the input gates of every step, straight into the
// reserve's slots. Then each shard (sharding.h) steps through time: a product with the recurrent
// weights for the hidden gates, the cell, and for a projection a second product.
#include "activations.h"
#include "sharding.h"
#include "weight_in_place.h"

namespace gradops::rnn {
namespace {

// Without a reserve, the input gates are computed about this many at a time, to bound the scratch.
constexpr int64_t kChunkElements = 1 << 20;

// Runs the cell on `count` units of one step. The slots lie `pitch` apart, and the hidden gates
// `count` apart. `next_step` is the distance to the next step's slots, for prefetching.
template <Cell C, bool Training, class T>
void forward_units(T* slots, int64_t pitch, int64_t next_step, const T* hidden_gates, int64_t count,
                   T* memory, T* output) {
  using V = cpu::Vec<T>;
  for (int64_t k = 0; k < count; k += cpu::kLanes<V>) {
    V values[slots_of(C)], hidden[gates_of(C)], carry{};
    cpu::unroll<gates_of(C)>([&](auto g) GRADOPS_INLINE_LAMBDA {
      values[g] = cpu::load<V>(slots + g * pitch + k);
      hidden[g] = cpu::load<V>(hidden_gates + g * count + k);
      cpu::prefetch(slots, next_step + g * pitch + k);
    });
    if constexpr (has_memory(C)) carry = cpu::load<V>(memory + k);
    cpu::store(output + k, cell_forward<C, VectorMath>(values, hidden, carry));
    if constexpr (has_memory(C)) cpu::store(memory + k, carry);
    cpu::unroll<Training * slots_of(C)>(
        [&](auto g) GRADOPS_INLINE_LAMBDA { cpu::store(slots + g * pitch + k, values[g]); });
  }
}

// Each kind of weight is a PackedWeight or a WeightInPlace.
template <class T, class InputWeight, class Weight>
class Forward {
 public:
  Forward(const Layer& layer, const View<3>& output, const States& final)
      : layer_(layer), schedule_(layer.schedule), output_(output), final_(final) {
    dispatch_cell(layer.cell, [&](auto cell) {
      cell_ = layer.reserve ? forward_units<cell(), true, T> : forward_units<cell(), false, T>;
    });
    for (const Weights& weights : std::span(layer.weights, layer.directions)) {
      input_weights_.push_back(InputWeight::forward(weights.input, weights.input_bias,
                                                    layer.gates(), Columns::split(layer.hidden)));
    }
    for (const Shard& shard : sharding_.weight_shards()) {
      const Weights& weights = layer.weights[shard.direction];
      recurrent_weights_.push_back(
          Weight::forward(weights.recurrent, weights.recurrent_bias, layer.gates(), shard.hidden));
      if (!layer.projects()) continue;
      projections_.push_back(Weight::forward(weights.projection, {}, 1, shard.outputs));
    }
    InputWeight::pack({&input_weights_});
    Weight::pack({&projections_, &recurrent_weights_});
  }

  void run(const View<3>& input, const States& initial) {
    const int64_t steps = schedule_.steps();
    const int64_t per_step = layer_.directions * schedule_.batch() * width_;
    const int64_t chunk =
        layer_.reserve ? steps : lesser(ceil_div(kChunkElements, per_step), steps);
    const cpu::Scratch<T> scratch(1, layer_.reserve ? 0 : chunk * per_step);
    rows_ = layer_.reserve ? static_cast<T*>(layer_.reserve) : scratch[0];

    sharding_.for_each_step(-1, 0, [&](const Shard& shard, int64_t, int phase) {
      if (phase == 0) load_initial_state(shard, initial);
    });
    for (int64_t first = 0; first < steps; first += chunk) {
      const int64_t last = lesser(first + chunk, steps);
      const RowNumbering numbering(schedule_, first, last);
      compute_input_gates(input, numbering);
      sharding_.for_each_step(first, last, [&](const Shard& shard, int64_t step, int phase) {
        for_each_block(sharding_.active(shard, step), kBlockRows, [&](int64_t seq, int64_t count) {
          if (phase) {
            project(shard, step, seq, count);
          } else {
            step_cells(shard, numbering, step, seq, count);
          }
        });
      });
    }
  }

 private:
  T* row(const RowNumbering& numbering, int64_t direction, int64_t index) const {
    return rows_ + (direction * numbering.rows() + index) * width_;
  }

  // Copies `count` rows of the input from `first` on, in the order of their numbering.
  void gather(const View<3>& input, const RowNumbering& numbering, int64_t direction, int64_t first,
              int64_t count, T* to) const {
    numbering.for_each(first, count, [&](int64_t k, int64_t rank, int64_t step) {
      read_row(
          row_with_prefetch(input, schedule_, rank, step, direction, 0, layer_.inputs, kStepsAhead),
          to + k * skewed_stride(layer_.inputs));
    });
  }

  // With few rows, the threads divide the weights, so that each is read once.
  void compute_input_gates(const View<3>& input, const RowNumbering& numbering) const
    requires std::is_same_v<InputWeight, WeightInPlace<T>>
  {
    const int64_t stride = skewed_stride(layer_.inputs),
                  block = lesser(kBlockRows, numbering.rows());
    const double weights = double(layer_.inputs) * layer_.gates() * layer_.hidden;
    const int64_t workers = lesser(cpu::workers_for(product_cycles(block, weights, layer_.dtype)),
                                   layout_.pitch / kAlign);
    const cpu::Scratch<T> gathered(1, block * stride);
    const auto rows = strided_rows(stride, width_);
    for (int64_t direction = 0; direction < layer_.directions; ++direction) {
      for_each_block(numbering.rows(), block, [&](int64_t first, int64_t count) {
        gather(input, numbering, direction, first, count, gathered[0]);
        parallel_for_dynamic(workers, workers, [&](int64_t, int64_t split) {
          input_weights_[direction].multiply(gathered[0], std::span(rows).first(count),
                                             row(numbering, direction, first), split, workers);
        });
      });
    }
  }

  void compute_input_gates(const View<3>& input, const RowNumbering& numbering) const {
    const int64_t stride = skewed_stride(layer_.inputs);
    const double products =
        double(numbering.rows()) * layer_.inputs * layer_.gates() * layer_.hidden;
    const ProductBlocks blocks(numbering.rows(), input_weights_[0].panels(),
                               cycles_of(products, layer_.dtype));
    const cpu::Scratch<T> gathered(blocks.workers(), blocks.max_rows() * stride);
    const auto rows = strided_rows(stride, width_);
    for (int64_t direction = 0; direction < layer_.directions; ++direction) {
      const InputWeight& weight = input_weights_[direction];
      blocks.run(weight, [&](int64_t worker, int64_t first, int64_t count, Columns columns) {
        gather(input, numbering, direction, first, count, gathered[worker]);
        weight.multiply_columns(gathered[worker], std::span(rows).first(count),
                                row(numbering, direction, first), columns);
      });
    }
  }

  void load_initial_state(const Shard& shard, const States& initial) const {
    for (int64_t seq = 0; seq < sharding_.active(shard, -1); ++seq) {
      const int64_t rank = sharding_.rank(shard, seq);
      const auto load = [&](const View<3>& from, const View<3>& final, Columns columns, T* state) {
        const RowIndex row_index{shard.direction, schedule_.sequence(rank)};
        read_row(row_of(from, row_index, columns.begin, columns.valid), state + columns.begin);
        carry_state(shard, rank, -1, state, columns, final);
      };
      load(initial.h, final_.h, shard.outputs, h_[0].at(shard, seq));
      if (!has_memory(layer_.cell)) continue;
      load(initial.c.data ? initial.c : initial.h, final_.c, shard.hidden, memory_.at(shard, seq));
    }
  }

  void step_cells(const Shard& shard, const RowNumbering& numbering, int64_t step, int64_t first,
                  int64_t count) const {
    const Columns units = shard.hidden, outputs = shard.outputs;
    T* const hidden_gates = hidden_gates_[shard.worker];
    recurrent_weights_[shard.weights].multiply(
        h_[step & 1].at(shard, first), std::span(recurrent_rows_).first(count), hidden_gates);
    for (int64_t seq = first; seq < first + count; ++seq) {
      const int64_t rank = sharding_.rank(shard, seq);
      T* const saved = row(numbering, shard.direction, numbering.row(rank, step));
      T* const memory = memory_.at(shard, seq);
      T* const output = (layer_.projects() ? unprojected_ : h_[~step & 1]).at(shard, seq);
      if (layer_.reserve && has_memory(layer_.cell)) {
        std::copy_n(h_[step & 1].at(shard, seq) + outputs.begin, outputs.padded,
                    saved + layout_.h_prev + outputs.begin);
      }
      if (layer_.reserve && layer_.cell == Cell::kLstm) {
        std::copy_n(memory + units.begin, units.padded, saved + layout_.memory + units.begin);
      }
      if (layer_.reserve && layer_.projects()) {  // So that the reserve is deterministic.
        std::fill_n(saved + layout_.grad_output + outputs.begin, outputs.padded, 0);
      }
      cell_(saved + units.begin, layout_.pitch, width_,
            hidden_gates + recurrent_rows_[seq - first].c, units.padded, memory + units.begin,
            output + units.begin);
      carry_state(shard, rank, step, memory, units, final_.c);
      if (!layer_.projects()) write_output(shard, seq, step);
    }
  }

  void project(const Shard& shard, int64_t step, int64_t first, int64_t count) const {
    projections_[shard.weights].multiply(unprojected_.at(shard, first),
                                         std::span(projected_rows_).first(count),
                                         h_[~step & 1].at(shard, first) + shard.outputs.begin);
    for (int64_t seq = first; seq < first + count; ++seq) write_output(shard, seq, step);
  }

  void write_output(const Shard& shard, int64_t seq, int64_t step) const {
    const int64_t rank = sharding_.rank(shard, seq), begin = shard.outputs.begin;
    const int64_t column = shard.direction * layer_.outputs + begin;
    T* const h = h_[~step & 1].at(shard, seq);
    write_row(h + begin, row_with_prefetch(output_, schedule_, rank, step, shard.direction, column,
                                           shard.outputs.valid, 1));
    carry_state(shard, rank, step, h, shard.outputs, final_.h);
  }

  // Handles a state that leaves `step`: after a sequence's last step it is written to `final`, and
  // before a reset it is zeroed.
  void carry_state(const Shard& shard, int64_t rank, int64_t step, T* state, Columns columns,
                   const View<3>& final) const {
    if (step + 1 < schedule_.length(rank)) {
      if (layer_.is_reset(rank, step + 1)) std::fill_n(state + columns.begin, columns.padded, 0);
    } else if (final.data) {
      const RowIndex row_index{shard.direction, schedule_.sequence(rank)};
      write_row(state + columns.begin, row_of(final, row_index, columns.begin, columns.valid));
    }
  }

  const Layer& layer_;
  const Schedule& schedule_;
  const View<3> output_;
  const States final_;
  const RowLayout layout_{layer_};
  const int64_t width_ =
      layer_.reserve ? layout_.width : skewed_stride(layer_.gates() * layout_.pitch);
  const Sharding sharding_{layer_};

  decltype(&forward_units<Cell::kLstm, true, T>) cell_ = nullptr;
  std::vector<InputWeight> input_weights_;
  std::vector<Weight> recurrent_weights_, projections_;
  T* rows_ = nullptr;

  // h is double-buffered: shards read all of one step's while they write their parts of the next.
  using Buffers = SequenceBuffers<T, 4>;
  const int64_t h_stride_ = skewed_stride(layer_.outputs);
  const Buffers buffers_{
      sharding_,
      {h_stride_, h_stride_, layout_.pitch, layer_.projects() ? skewed_stride(layer_.hidden) : 0}};
  const Buffers::Buffer h_[2] = {buffers_[0], buffers_[1]}, memory_ = buffers_[2],
                        unprojected_ = buffers_[3];
  const int64_t gate_stride_ = skewed_stride(layer_.gates() * sharding_.max_units());
  const cpu::Scratch<T> hidden_gates_{sharding_.workers(),
                                      lesser(sharding_.max_sequences(), kBlockRows) * gate_stride_};
  const BlockRows recurrent_rows_ = strided_rows(h_stride_, gate_stride_);
  const BlockRows projected_rows_ = strided_rows(unprojected_.stride, h_stride_);
};

}  // namespace

void forward(const Layer& layer, const View<3>& input, const States& initial, const View<3>& output,
             const States& final) {
  if (layer.schedule.batch() == 0) return;
  clear_padding(output, layer.schedule);
  dispatch_accumulator(layer.dtype, [&]<class T>(T) {
    using Packed = PackedWeight<T>;
    using Unpacked = WeightInPlace<T>;
    switch (weights_in_place(layer, false)) {
      case InPlace::kNone:
        return Forward<T, Packed, Packed>(layer, output, final).run(input, initial);
      case InPlace::kRecurrent:
        return Forward<T, Packed, Unpacked>(layer, output, final).run(input, initial);
      case InPlace::kAll:
        return Forward<T, Unpacked, Unpacked>(layer, output, final).run(input, initial);
    }
  });
}

}  // namespace gradops::rnn
