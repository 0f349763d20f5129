// One worker's passes over a panel, block by block. An operand is read in place if it has the type
// T and adjacent lines, and is otherwise converted or transposed through scratch.
//
// The backward pass visits the blocks last to first. For the gates' gradient, an upsweep first
// saves the states that enter each block, from which it recomputes the others.
#pragma once

#include <gradops/cpu/tile.h>

#include "range_flags.h"
#include "recurrence_block.h"
#include "recurrence_grid.h"

namespace gradops::prodgrad::recurrence {

// What a worker learnt about the validity of its results in the hardware's numbers.
struct Verdict {
  RangeStatus status = RangeStatus::kValid;
  bool has_growth = false;  // Whether a gate's magnitude exceeds 1.

  void merge(Verdict other) {
    status = std::max(status, other.status);
    has_growth |= other.has_growth;
  }
};

template <class Kernels, class T>
class PanelScan {
 public:
  using Number = typename Kernels::Number;

  static int64_t scratch_bytes(const Params& p, const Grid& grid, int64_t steps) {
    const int64_t blocks = p.data[kGradGates] ? ceil_div(steps, grid.block_steps) : 0;
    return sizeof(Buffers) + (blocks + 1) * ceil_div(grid.width, kLanes) * sizeof(Number);
  }

  // `gate_sums` takes the gates' gradient if that is summed. `end_carries` are the gradients of the
  // final states, laid out like the initial ones, or null for zeros.
  PanelScan(const Params& p, const Grid& grid, char* scratch, double* gate_sums,
            const double* end_carries)
      : p_(p),
        grid_(grid),
        buffers_(*new (scratch) Buffers),
        checkpoints_(reinterpret_cast<Number*>(scratch + sizeof(Buffers))),
        gate_sums_(gate_sums),
        end_carries_(end_carries) {}

  void scan(const Panel& panel) {
    if (Kernels::kIsAlong && has_growth()) return;  // The call will be repeated anyway.
    for (int k = 0; k < kOperands; ++k)
      hop_[k] = panel.offset[k] - std::exchange(latest_[k], panel.offset[k]);
    p_.backward ? backward(panel) : forward(panel);
  }

  // Calls f(index of the line's initial state, its summary) for each line.
  template <class F>
  void summarise(const Panel& panel, F&& f) {
    Summary<V> summaries[kMaxPanelLines / kLanes];
    for (int64_t k = 0; k < blocks(panel); ++k) {
      Kernels::summarise(read(panel, k, 1, p_.backward), summaries);
      if (Kernels::kIsAlong && std::abs(summaries->scale[0]) < kNegligible) {
        summaries->shift = final_state(panel, k + 1, summaries->shift);
        summaries->scale = V{};
        break;
      }
      // Products of gates would linger among the subnormal numbers, which are slow.
      for (Summary<V>& each : summaries)
        each.scale = magnitude(each.scale) < 0x1p-1000 ? V{} : each.scale;
    }
    for (int64_t line = 0; line < panel.lines; ++line) {
      const auto [scale, shift, back_shift, growth, recent, upstream] = summaries[line / kLanes];
      const int k = line % kLanes;
      f(element(kInitial, panel, 0, line),
        Summary<double>{scale[k], shift[k], back_shift[k], growth[k], recent[k], upstream[k]});
    }
  }

  // For steps that are in no segment.
  void write_zeros(const Panel& panel) {
    std::fill_n(tile(kOutput).data, kBlockElements, T{});
    for (const Operand operand : {kOutput, kGradInputs, kGradGates}) {
      const bool is_result =
          p_.backward == (operand != kOutput) && !(operand == kGradGates && gate_sums_);
      if (!is_result || !p_.data[operand]) continue;
      for (int64_t k = 0; k < blocks(panel); ++k)
        cpu::copy(tile(kOutput), view(operand, panel, span(panel, k)));
    }
  }

  Verdict verdict() {
    status_ = std::max(status_, take_range_flags());
    if (any(flushed_ != 0)) status_ = std::max(status_, RangeStatus::kUnderflowed);
    return {any(poison_ != 0) ? RangeStatus::kInvalid : status_, has_growth()};
  }

 private:
  static constexpr int64_t kMaxVectors = kMaxPanelLines / kLanes;

  static constexpr int64_t kAhead = 1024;  // How many elements ahead a line is prefetched.

  // This times any float32 state, and any upstream gradient, is far below the least float32.
  static constexpr double kNegligible = 0x1p-600;

  struct Span {
    int64_t first, count;
  };

  // The spare cache line keeps the arrays out of each other's sets.
  template <class U>
  struct alignas(64) Array {
    U cells[kBlockElements + 64 / sizeof(U)];
  };

  struct Buffers {
    Array<T> staged[kOperands];
    Array<double> shared_gates, gate_terms;
    Number history[kBlockElements / kLanes];
  };

  // The state at the end of a line whose gates do not grow, from the one that enters block `first`.
  // Where gates decay, only the last few blocks can reach it.
  V final_state(const Panel& panel, int64_t first, V state) const {
    Summary<V> tail;
    for (int64_t k = blocks(panel) - 1; k >= first; --k) {
      Summary<V> block[kMaxVectors];
      Kernels::summarise(read(panel, k, -1, false), block);
      tail.shift += tail.scale * block->shift;
      tail.scale *= block->scale;
      if (std::abs(tail.scale[0]) < kNegligible) return tail.shift;
    }
    return tail.shift + tail.scale * state;
  }

  void forward(const Panel& panel) {
    Number states[kMaxVectors];
    load_carries(panel, p_.data[kInitial], p_.dtype[kInitial], states);
    for (int64_t k = 0; k < blocks(panel); ++k) {
      if (k > 0) flush(panel, states);
      Block<T> block = read(panel, k, 1, false);
      block.output = locate(kOutput, panel, k, 1);
      largest_gate_ = larger(largest_gate_, Kernels::forward(block, states));
      commit(kOutput, panel, k);
    }
    check(panel, states);
  }

  void backward(const Panel& panel) {
    const int64_t count = blocks(panel), size = p_.data[kGradGates] ? vectors(panel) : 0;
    if (size) load_carries(panel, p_.data[kInitial], p_.dtype[kInitial], checkpoints_);
    for (int64_t k = 1; size && k < count; ++k) {
      Number* const states = checkpoints_ + k * size;
      std::copy_n(states - size, size, states);
      Kernels::forward(read(panel, k - 1, 1, false), states);
      flush(panel, states);
    }

    Number carries[kMaxVectors];
    load_carries(panel, end_carries_, DType::kFloat64, carries);
    for (int64_t k = count - 1; k >= 0; --k) {
      Block<T> block = read(panel, k, -1, true);
      block.grad_inputs = locate(kGradInputs, panel, k, -1);
      if (gate_sums_) {
        block.gate_terms = in_order(buffers_.gate_terms.cells, grid_.pitch, block.steps);
      } else {
        block.grad_gates = locate(kGradGates, panel, k, -1);
      }
      Number* const states = checkpoints_ + k * size;
      largest_gate_ =
          larger(largest_gate_, Kernels::backward(block, states, carries, buffers_.history));
      if (size && k == count - 1) check(panel, states);
      if (k > 0) flush(panel, carries);
      commit(kGradInputs, panel, k);
      gate_sums_ ? add_gate_terms(panel, span(panel, k)) : commit(kGradGates, panel, k);
    }
    check(panel, carries);
    if (!p_.data[kGradInitial]) return;
    dispatch(p_.dtype[kGradInitial], [&]<class U>(U) {
      for (int64_t line = 0; line < panel.lines; ++line) {
        static_cast<U*>(p_.data[kGradInitial])[element(kGradInitial, panel, 0, line)] =
            narrow<U>(Kernels::to_float(carries[line / kLanes])[line % kLanes]);
      }
    });
  }

  bool has_growth() const { return any(largest_gate_ > 1); }

  static int64_t vectors(const Panel& panel) { return ceil_div(panel.lines, kLanes); }

  int64_t blocks(const Panel& panel) const {
    return panel.steps <= grid_.block_steps ? panel.steps > 0
                                            : ceil_div(panel.steps, grid_.block_steps);
  }

  // The steps of the scan's block k, by their place in memory.
  Span span(const Panel& panel, int64_t k) const {
    const int64_t done = k * grid_.block_steps,
                  count = lesser(grid_.block_steps, panel.steps - done);
    return {p_.reverse ? panel.steps - done - count : done, count};
  }

  int64_t element(Operand operand, const Panel& panel, int64_t step, int64_t line = 0) const {
    return panel.offset[operand] + step * grid_.steps.stride[operand] +
           line * grid_.across.stride[operand];
  }

  // As `cpu::copy` takes it, which transposes if the planes are adjacent.
  View<3> view(Operand operand, const Panel& panel, Span steps) const {
    const int64_t step_stride = grid_.steps.stride[operand],
                  line_stride = grid_.across.stride[operand];
    void* const data = static_cast<char*>(p_.data[operand]) +
                       element(operand, panel, steps.first) * size_of(p_.dtype[operand]);
    if (Kernels::kIsAlong)
      return {data, p_.dtype[operand], {1, 1, steps.count}, {0, 0, step_stride}};
    if (step_stride == 1 && line_stride > 1) {
      return {data, p_.dtype[operand], {steps.count, 1, panel.lines}, {1, 1, line_stride}};
    }
    return {data, p_.dtype[operand], {1, steps.count, panel.lines}, {0, step_stride, line_stride}};
  }

  cpu::Tile<T> tile(Operand operand) const {
    return {buffers_.staged[operand].cells, grid_.pitch, grid_.pitch};
  }

  // An operand's stride from one lane of a vector to the next.
  int64_t lane_stride(Operand operand) const {
    return Kernels::kIsAlong  ? grid_.steps.stride[operand]
           : grid_.width == 1 ? 1
                              : grid_.across.stride[operand];
  }

  bool is_in_place(Operand operand) const {
    return p_.dtype[operand] == kDTypeOf<T> && lane_stride(operand) == 1;
  }

  template <class U>
  Rows<U> in_order(U* first, int64_t stride, int64_t steps) const {
    return p_.reverse && !Kernels::kIsAlong ? Rows<U>{first + (steps - 1) * stride, -stride}
                                            : Rows<U>{first, stride};
  }

  // `next` is 1 if the blocks are visited first to last, and -1 if last to first.
  Rows<T> locate(Operand operand, const Panel& panel, int64_t k, int next) const {
    if (!p_.data[operand]) return {};
    const Span steps = span(panel, k);
    if (!is_in_place(operand)) return in_order(tile(operand).data, grid_.pitch, steps.count);
    Rows<T> rows =
        in_order(static_cast<T*>(p_.data[operand]) + element(operand, panel, steps.first),
                 grid_.steps.stride[operand], steps.count);
    if (panel.steps <= (Kernels::kIsAlong ? kAhead : grid_.block_steps)) {
      rows.ahead = hop_[operand] * (Kernels::kIsAlong ? 2 : 1);
    } else if (Kernels::kIsAlong) {
      const bool is_last = p_.backward && k == 0 && next < 0;
      rows.ahead = is_last ? hop_[operand] : p_.reverse == (next > 0) ? -kAhead : kAhead;
    } else {
      rows.ahead = next * steps.count * rows.stride;
    }
    return rows;
  }

  Rows<T> load(Operand operand, const Panel& panel, int64_t k, int next) const {
    if (p_.data[operand] && !is_in_place(operand))
      cpu::copy(view(operand, panel, span(panel, k)), tile(operand));
    return locate(operand, panel, k, next);
  }

  Block<T> read(const Panel& panel, int64_t k, int next, bool with_upstream) const {
    const Span steps = span(panel, k);
    Block<T> block{steps.count, panel.lines, p_.reverse};
    block.inputs = load(kInputs, panel, k, next);
    if (with_upstream) block.output = load(kOutput, panel, k, next);
    double* const shared = buffers_.shared_gates.cells;
    if (!p_.data[kGates]) {
      *shared = p_.gate;
      block.shared_gates = {shared};
    } else if (lane_stride(kGates) == 0) {
      dispatch(p_.dtype[kGates], [&]<class U>(U) {
        const U* const gates =
            static_cast<U*>(p_.data[kGates]) + element(kGates, panel, steps.first);
        const int64_t rows = Kernels::kIsAlong ? 1 : steps.count;
        for (int64_t step = 0; step < rows; ++step) {
          shared[step] = widen(gates[step * grid_.steps.stride[kGates]]);
        }
      });
      block.shared_gates = in_order(shared, 1, steps.count);
    } else {
      block.gates = load(kGates, panel, k, next);
    }
    return block;
  }

  void commit(Operand operand, const Panel& panel, int64_t k) {
    if (!p_.data[operand] || is_in_place(operand)) return;
    // Narrowing a valid result to float16 may raise a range flag, which must not fail the scan.
    const bool may_raise = p_.dtype[operand] == DType::kFloat16;
    if (may_raise) status_ = std::max(status_, take_range_flags());
    cpu::copy(tile(operand), view(operand, panel, span(panel, k)));
    if (may_raise) take_range_flags();
  }

  void add_gate_terms(const Panel& panel, Span steps) const {
    const int64_t rows = Kernels::kIsAlong ? 1 : steps.count, stride = lane_stride(kGradGates);
    const int64_t lanes = Kernels::kIsAlong ? steps.count : panel.lines;
    for (int64_t row = 0; row < rows; ++row) {
      const double* const terms = buffers_.gate_terms.cells + row * grid_.pitch;
      double* const sums = gate_sums_ + element(kGradGates, panel, steps.first + row);
      if (stride == 0) {
        V total{};
        cpu::for_each_vector_split<V>(lanes, [&](int64_t k, Mask mask) GRADOPS_INLINE_LAMBDA {
          total += mask.load(terms + k);
        });
        *sums += cpu::lane_sum(cpu::in_register(total));
      } else {
        for (int64_t k = 0; k < lanes; ++k) sums[k * stride] += terms[k];
      }
    }
  }

  // Loads a number for each line, from data that is laid out like the initial states.
  void load_carries(const Panel& panel, const void* data, DType dtype, Number* carries) const {
    for (int64_t first = 0; first < panel.lines; first += kLanes) {
      V values{};
      if (data) {
        dispatch(dtype, [&]<class U>(U) {
          values = Mask(panel.lines - first)
                       .load(static_cast<const U*>(data) + element(kInitial, panel, 0, first),
                             grid_.across.stride[kInitial]);
        });
      }
      carries[first / kLanes] = Kernels::number(values);
    }
  }

  // A decaying carry would linger among the subnormal numbers, so it underflows early.
  void flush([[maybe_unused]] const Panel& panel, [[maybe_unused]] Number* carries) {
    if constexpr (std::is_same_v<Number, V> && std::is_same_v<T, float>) {
      for (int64_t k = 0; k < vectors(panel); ++k) {
        const V tiny = magnitude(carries[k]) < kNegligible ? carries[k] : V{};
        flushed_ += magnitude(tiny);
        carries[k] -= tiny;
      }
    }
  }

  // An infinity or NaN survives to the end of its recurrence, so the last carries tell of any.
  void check(const Panel& panel, const Number* carries) {
    for (int64_t k = 0; k < vectors(panel); ++k) poison_ += Kernels::to_float(carries[k]) * 0;
  }

  const Params& p_;
  const Grid& grid_;
  Buffers& buffers_;
  Number* checkpoints_;
  double* gate_sums_;
  const double* end_carries_;
  // The latest panel's offsets, and its distance from the one before, which predicts the next.
  int64_t latest_[kOperands] = {}, hop_[kOperands] = {};
  V largest_gate_{}, flushed_{}, poison_{};
  RangeStatus status_ = RangeStatus::kValid;
};

}  // namespace gradops::prodgrad::recurrence
