// One product gives the input's share of every step's gates. Then the teams step through time.
#include "activations.h"
#include "matrix.h"
#include "teams.h"

namespace gradops::rnn {
namespace {

// If nothing is kept, the input's shares are made about this many at a time.
constexpr int64_t kWindowElements = 1 << 20;

// `count` units of one step. Their slots lie `pitch` apart, and their recurrent shares `count`.
template <Cell C, bool Keeps, class T>
void advance_units(T* slots, int64_t pitch, int64_t next_step, const T* recurrent, int64_t count,
                   T* memory, T* output) {
  using V = cpu::Vec<T>;
  for (int64_t k = 0; k < count; k += cpu::kLanes<V>) {
    V kept[slots_of(C)], shares[gates_of(C)], carried{};
    cpu::unroll<gates_of(C)>([&](auto g) GRADOPS_INLINE_LAMBDA {
      kept[g] = cpu::load<V>(slots + g * pitch + k);
      shares[g] = cpu::load<V>(recurrent + g * count + k);
      cpu::prefetch(slots, next_step + g * pitch + k);
    });
    if constexpr (has_memory(C)) carried = cpu::load<V>(memory + k);
    cpu::store(output + k, advance<C, VectorMath>(kept, shares, carried));
    if constexpr (has_memory(C)) cpu::store(memory + k, carried);
    cpu::unroll<Keeps * slots_of(C)>(
        [&](auto g) GRADOPS_INLINE_LAMBDA { cpu::store(slots + g * pitch + k, kept[g]); });
  }
}

template <class T>
class Forward {
 public:
  Forward(const Layer& layer, const View<3>& output, const States& final)
      : layer_(layer), schedule_(layer.schedule), output_(output), final_(final) {
    dispatch_cell(layer.cell, [&](auto cell) {
      advance_ = layer.reserve ? advance_units<cell(), true, T> : advance_units<cell(), false, T>;
    });
    for (const Weights& weights : std::span(layer.weights, layer.directions)) {
      input_weights_.push_back(PackedWeight<T>::forward(
          weights.input, weights.input_bias, layer.gates(), Columns::share(layer.hidden)));
    }
    for (const Member& member : teams_.packers()) {
      const Weights& weights = layer.weights[member.direction];
      recurrent_weights_.push_back(PackedWeight<T>::forward(
          weights.recurrent, weights.recurrent_bias, layer.gates(), member.hidden));
      if (!layer.projects()) continue;
      projections_.push_back(PackedWeight<T>::forward(weights.projection, {}, 1, member.outputs));
    }
    PackedWeight<T>::pack({&input_weights_, &projections_, &recurrent_weights_});
  }

  void run(const View<3>& input, const States& initial) {
    const int64_t steps = schedule_.steps(),
                  per_step = layer_.directions * schedule_.batch() * width_;
    const int64_t span =
        layer_.reserve ? steps : lesser(ceil_div(kWindowElements, per_step), steps);
    const cpu::Scratch<T> scratch(1, layer_.reserve ? 0 : span * per_step);
    rows_ = layer_.reserve ? static_cast<T*>(layer_.reserve) : scratch[0];

    teams_.sweep(-1, 0, [&](const Member& member, int64_t, int phase) {
      if (phase == 0) start(member, initial);
    });
    for (int64_t first = 0; first < steps; first += span) {
      const int64_t last = lesser(first + span, steps);
      const Window window(schedule_, first, last);
      multiply_input(input, window);
      teams_.sweep(first, last, [&](const Member& member, int64_t step, int phase) {
        for_each_block(teams_.going(member, step), kBlockRows, [&](int64_t seat, int64_t count) {
          phase ? project(member, step, seat, count) : advance(member, window, step, seat, count);
        });
      });
    }
  }

 private:
  T* row(const Window& window, int64_t direction, int64_t index) const {
    return rows_ + (direction * window.rows() + index) * width_;
  }

  void multiply_input(const View<3>& input, const Window& window) const {
    const int64_t stride = skewed(layer_.inputs), block = lesser(kBlockRows, window.rows());
    const double products = double(window.rows()) * layer_.inputs * layer_.gates() * layer_.hidden;
    const int64_t workers = cpu::workers_for(cycles_of(products, layer_.dtype));
    const cpu::Scratch<T> gathered(workers, block * stride);
    const auto rows = strided_rows(stride, width_);
    for (int64_t direction = 0; direction < layer_.directions; ++direction) {
      share_blocks(
          workers, window.rows(), block, [&](int64_t worker, int64_t first, int64_t count) {
            window.for_each(first, count, [&](int64_t k, int64_t rank, int64_t step) {
              read_row(stream_row(input, schedule_, rank, step, direction, 0, layer_.inputs,
                                  kStepsAhead),
                       gathered[worker] + k * stride);
            });
            input_weights_[direction].multiply(gathered[worker], std::span(rows).first(count),
                                               row(window, direction, first));
          });
    }
  }

  void start(const Member& member, const States& initial) const {
    for (int64_t seat = 0; seat < teams_.going(member, -1); ++seat) {
      const int64_t rank = teams_.rank(member, seat);
      const auto load = [&](const View<3>& from, const View<3>& final, Columns columns, T* state) {
        const Place place{member.direction, schedule_.sequence(rank)};
        read_row(row_of(from, place, columns.begin, columns.real), state + columns.begin);
        pass_on(member, rank, -1, state, columns, final);
      };
      load(initial.h, final_.h, member.outputs, h_[0].at(member, seat));
      if (!has_memory(layer_.cell)) continue;
      load(initial.c.data ? initial.c : initial.h, final_.c, member.hidden,
           memory_.at(member, seat));
    }
  }

  void advance(const Member& member, const Window& window, int64_t step, int64_t first,
               int64_t count) const {
    const Columns units = member.hidden, outputs = member.outputs;
    T* const shares = shares_[member.worker];
    recurrent_weights_[member.weights].multiply(h_[step & 1].at(member, first),
                                                std::span(recurrent_rows_).first(count), shares);
    for (int64_t seat = first; seat < first + count; ++seat) {
      const int64_t rank = teams_.rank(member, seat);
      T* const kept = row(window, member.direction, window.row(rank, step));
      T* const memory = memory_.at(member, seat);
      T* const output = (layer_.projects() ? unprojected_ : h_[~step & 1]).at(member, seat);
      if (layer_.reserve && has_memory(layer_.cell)) {
        std::copy_n(h_[step & 1].at(member, seat) + outputs.begin, outputs.padded,
                    kept + layout_.entering + outputs.begin);
      }
      if (layer_.reserve && layer_.cell == Cell::kLstm) {
        std::copy_n(memory + units.begin, units.padded, kept + layout_.memory + units.begin);
      }
      if (layer_.reserve && layer_.projects()) {  // So that equal calls give equal reserves.
        std::fill_n(kept + layout_.grad_output + outputs.begin, outputs.padded, 0);
      }
      advance_(kept + units.begin, layout_.pitch, width_, shares + recurrent_rows_[seat - first].c,
               units.padded, memory + units.begin, output + units.begin);
      pass_on(member, rank, step, memory, units, final_.c);
      if (!layer_.projects()) emit(member, seat, step);
    }
  }

  void project(const Member& member, int64_t step, int64_t first, int64_t count) const {
    projections_[member.weights].multiply(unprojected_.at(member, first),
                                          std::span(projected_rows_).first(count),
                                          h_[~step & 1].at(member, first) + member.outputs.begin);
    for (int64_t seat = first; seat < first + count; ++seat) emit(member, seat, step);
  }

  void emit(const Member& member, int64_t seat, int64_t step) const {
    const int64_t rank = teams_.rank(member, seat), begin = member.outputs.begin;
    const int64_t column = member.direction * layer_.outputs + begin;
    T* const h = h_[~step & 1].at(member, seat);
    write_row(h + begin, stream_row(output_, schedule_, rank, step, member.direction, column,
                                    member.outputs.real, 1));
    pass_on(member, rank, step, h, member.outputs, final_.h);
  }

  // A state that leaves a step is final, or is reset, or goes on as it is.
  void pass_on(const Member& member, int64_t rank, int64_t step, T* state, Columns columns,
               const View<3>& final) const {
    if (step + 1 < schedule_.length(rank)) {
      if (layer_.is_reset(rank, step + 1)) std::fill_n(state + columns.begin, columns.padded, 0);
    } else if (final.data) {
      const Place place{member.direction, schedule_.sequence(rank)};
      write_row(state + columns.begin, row_of(final, place, columns.begin, columns.real));
    }
  }

  const Layer& layer_;
  const Schedule& schedule_;
  const View<3> output_;
  const States final_;
  const RowLayout layout_{layer_};
  const int64_t width_ = layer_.reserve ? layout_.width : skewed(layer_.gates() * layout_.pitch);
  const Teams teams_{layer_};

  decltype(&advance_units<Cell::kLstm, true, T>) advance_ = nullptr;
  std::vector<PackedWeight<T>> input_weights_, recurrent_weights_, projections_;
  T* rows_ = nullptr;

  // Members read all of one step's h while they write their parts of the next.
  const Seated<T> h_[2] = {{teams_, skewed(layer_.outputs)}, {teams_, skewed(layer_.outputs)}};
  const Seated<T> memory_{teams_, layout_.pitch};
  const Seated<T> unprojected_{teams_, layer_.projects() ? skewed(layer_.hidden) : 0};
  const int64_t share_stride_ = skewed(layer_.gates() * teams_.widest());
  const cpu::Scratch<T> shares_{teams_.workers(),
                                lesser(teams_.seats(), kBlockRows) * share_stride_};
  const std::vector<cpu::Row> recurrent_rows_ = strided_rows(h_[0].stride(), share_stride_);
  const std::vector<cpu::Row> projected_rows_ = strided_rows(unprojected_.stride(), h_[0].stride());
};

}  // namespace

void forward(const Layer& layer, const View<3>& input, const States& initial, const View<3>& output,
             const States& final) {
  if (layer.schedule.batch() == 0) return;
  clear_padding(output, layer.schedule);
  dispatch_accumulator(layer.dtype,
                       [&]<class T>(T) { Forward<T>(layer, output, final).run(input, initial); });
}

}  // namespace gradops::rnn
