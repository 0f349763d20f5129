// The time loops that _cuda.py defines: at each step, a product in ATen and a kernel of ours, or if
// the weights are `resident`, a kernel for many steps.
#include <gradops/torch/device.h>
#include <gradops/torch/text.h>

#include <tuple>

#include "cuda/runs.h"
#include "operands.h"

namespace gradops::rnn {
namespace {

// result = left * right, for the first few sequences of each direction.
class Product {
 public:
  Product(const Tensor& left, const Tensor& right, const Tensor& result)
      : left_(left), right_(right), result_(result) {}

  void operator()(int64_t sequences) {
    if (sequences != sequences_) {
      sequences_ = sequences;
      some_left_ = torch::stable::narrow(left_, 1, 0, sequences);
      some_result_ = torch::stable::narrow(result_, 1, 0, sequences);
    }
    using torch::stable::detail::from;
    StableIValue stack[] = {from(some_left_), from(right_), from(some_result_)};
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::bmm", "out", stack, TORCH_ABI_VERSION));
    torch::stable::detail::to<Tensor>(stack[0]);  // Releases it.
  }

 private:
  Tensor left_, right_, result_, some_left_, some_result_;
  int64_t sequences_ = -1;
};

// What the two loops have in common. `h` and `c` are states or their gradients.
class Sweep {
 public:
  Sweep(const Tensor& slots, const Tensor& h, const Optional& c, const Optional& lengths,
        const Optional& batch_sizes, const Optional& resets, const std::string& cell)
      : dims(dims_of(parse_cell(cell), view_of<3>(h, "h").size[0], 1, h, c)),
        wide(accumulator_type(dims.dtype)),
        h_(h),
        leading_(leading_of(slots)),
        schedule_(schedule_of(leading_, h.size(1), std::nullopt, batch_sizes)) {
    check(!batch_sizes || (!lengths && !resets), "packed sequences have no lengths or resets");
    check(!resets || dims.directions == 1, "resets need one direction");
    step_ = {dims, h.size(1), schedule_.rows(), schedule_.steps(), 0, {}, {}, {}, nullptr, nullptr};
    step_.lengths = dense_beside<int64_t>(lengths, "lengths", ScalarType::Long, {h.size(1)}, h);
    step_.resets = dense_beside<bool>(resets, "resets", ScalarType::Bool, leading_, h);
  }

  int64_t steps() const { return schedule_.steps(); }

  // The count of the first direction's times, and of the second's from the end.
  Step at(int64_t count) const {
    Step step = step_;
    for (int64_t direction = 0; direction < dims.directions; ++direction) {
      const int64_t time = step.time[direction] = direction ? steps() - 1 - count : count;
      step.first_row[direction] = schedule_.rows_before(time);
      step.count[direction] = schedule_.going(time);
      step.width = greater(step.width, step.count[direction]);
    }
    return step;
  }

  Reserve reserve(const Tensor& slots, const Optional& entering, const Optional& memory,
                  const Optional& grad_output) const {
    check(memory.has_value() == (entering && has_memory(dims.cell)),
          "memory must be kept along with h, for an LSTM or a GRU alone");
    const auto part = [&](const Optional& tensor, const char* name, ScalarType type,
                          int64_t width) {
      auto shape = with_features(leading_, width);
      shape.insert(shape.begin(), dims.directions);
      return dense_beside(tensor, name, type, shape, h_);
    };
    const ScalarType own = h_.scalar_type();
    return {part(slots, "slots", own, slots_of(dims.cell) * dims.hidden),
            part(entering, "entering", own, dims.outputs),
            part(memory, "memory", wide, dims.hidden),
            part(grad_output, "projected", own, dims.outputs)};
  }

  std::vector<int64_t> output_shape() const {
    return with_features(leading_, dims.directions * dims.outputs);
  }

  // Each direction's, ready to multiply from the right.
  const Tensor& checked(const Tensor& weight, const char* name, int64_t rows,
                        int64_t columns) const {
    view_of<3>(weight, name);
    check_alike(weight, name, h_, "h");
    check_shape(weight, name, {dims.directions, rows, columns});
    return weight;
  }

  Tensor new_rows(int64_t width, std::optional<ScalarType> type = {}) const {
    return empty({dims.directions, step_.batch, width}, type.value_or(h_.scalar_type()), h_);
  }

  // Shaped like h.
  Tensor zeros(ScalarType type) const {
    Tensor result = new_rows(dims.outputs, type);
    return torch::stable::zero_(result);
  }

  Tensor copy_of(const Tensor& state, ScalarType type) const {
    Tensor copy = new_rows(state.size(2), type);
    return torch::stable::copy_(copy, state);
  }

  // Takes all the steps, from the last if `backwards`, with these checked weights.
  template <class Params>
  void in_runs(void (*kernel)(const Run<Params>&, Stream), Params p, const Tensor& weights,
               bool backwards) const {
    check(!dims.projects() && dims.hidden <= kMostResidentUnits && step_.batch <= INT32_MAX / 2,
          "resident weights need at most ", kMostResidentUnits, " units, and no projection");
    const int64_t rows = round_up(weights.size(1), kQuad),
                  columns = round_up(weights.size(2), kQuad);
    const Tensor padded = empty({dims.directions, rows, columns}, h_.scalar_type(), h_);
    run(pad_weights, {view_of<3>(weights, "recurrent"), view_of<3>(padded, "recurrent")}, h_);

    static_cast<Step&>(p) = step_;
    Run<Params> next{p, padded.data_ptr(), 0, {}, {}, {}};
    for (int64_t done = 0; done < steps(); done += next.steps) {
      next.steps = lesser(steps() - done, next.kMostSteps);
      for (int k = 0; k < next.steps; ++k) {
        const Step step = at(backwards ? steps() - 1 - done - k : done + k);
        for (int direction = 0; direction < dims.directions; ++direction) {
          if (k == 0) next.time[direction] = step.time[direction];
          next.first_row[direction][k] = step.first_row[direction];
          next.count[direction][k] = step.count[direction];
        }
      }
      run(kernel, next, h_);
    }
  }

  const Dims dims;
  const ScalarType wide;

 private:
  static Sizes leading_of(const Tensor& slots) {
    check(slots.defined() && (slots.dim() == 3 || slots.dim() == 4),
          "slots must have shape (D, T, B, F) or (D, N, F)");
    return slots.sizes().slice(1, slots.dim() - 2);
  }

  const Tensor h_;
  const Sizes leading_;
  const Schedule schedule_;
  Step step_;
};

// Returns the output, and the final h and wide memory.
std::tuple<Tensor, Tensor, Tensor> forward_op(Tensor slots, Optional entering, Optional kept_memory,
                                              Tensor initial_h, Optional initial_c,
                                              Optional lengths, Optional batch_sizes,
                                              Optional resets, Tensor recurrent, Optional biases,
                                              Optional projection, Text cell, bool resident) {
  const Sweep sweep(slots, initial_h, initial_c, lengths, batch_sizes, resets, cell);
  const Dims& dims = sweep.dims;
  const int64_t gates = dims.gates() * dims.hidden;
  const ScalarType own = initial_h.scalar_type();
  check(projection.has_value() == dims.projects(), "there is a projection if h is narrower than c");

  ForwardStep p{};
  p.reserve = sweep.reserve(slots, entering, kept_memory, std::nullopt);
  p.biases = dense_beside(biases, "biases", own, {dims.directions, 2, gates}, initial_h);
  const Tensor output = empty(sweep.output_shape(), own, initial_h);
  const Tensor h = sweep.copy_of(initial_h, own);
  const Tensor memory = sweep.copy_of(initial_c.value_or(initial_h), sweep.wide);
  p.h = h.data_ptr(), p.memory = memory.data_ptr(), p.output = output.data_ptr();
  sweep.checked(recurrent, "recurrent", dims.outputs, gates);
  if (resident) {
    sweep.in_runs(advance_run, p, recurrent, false);
    return {output, h, memory};
  }

  const Tensor shares = sweep.new_rows(gates);
  const Tensor unprojected = sweep.new_rows(projection ? dims.hidden : 0);
  const Tensor projected = sweep.new_rows(projection ? dims.outputs : 0);
  p.shares = shares.data_ptr();
  p.unprojected = unprojected.data_ptr(), p.projected = projected.data_ptr();
  Product recur(h, recurrent, shares);
  std::optional<Product> project;
  if (projection) {
    project.emplace(unprojected,
                    sweep.checked(*projection, "projection", dims.hidden, dims.outputs), projected);
  }
  for (int64_t count = 0; count < sweep.steps(); ++count) {
    static_cast<Step&>(p) = sweep.at(count);
    recur(p.width);
    run(advance_step, p, h);
    if (project) (*project)(p.width), run(emit_step, p, h);
  }
  return {output, h, memory};
}

// Returns the two parts of the initial h's gradient, and that of the memory. With resident weights
// the second has no elements.
std::tuple<Tensor, Tensor, Tensor> backward_op(Tensor slots, Tensor entering, Optional kept_memory,
                                               Optional kept_projected, Tensor grad_output,
                                               Tensor grad_h, Optional grad_c, Optional lengths,
                                               Optional batch_sizes, Optional resets,
                                               Tensor recurrent, Optional projection, Text cell,
                                               bool resident) {
  const Sweep sweep(slots, grad_h, grad_c, lengths, batch_sizes, resets, cell);
  const Dims& dims = sweep.dims;
  const int64_t width = dims.gates() * dims.hidden;
  check(projection.has_value() == dims.projects() && kept_projected.has_value() == dims.projects(),
        "there is a projection if h is narrower than c");

  BackwardStep p{};
  p.reserve = sweep.reserve(slots, entering, kept_memory, kept_projected);
  p.grad_output =
      dense_beside(grad_output, "grad_output", grad_h.scalar_type(), sweep.output_shape(), grad_h);
  const Tensor waiting = sweep.copy_of(grad_h, sweep.wide);
  Tensor grad_memory = grad_c ? sweep.copy_of(*grad_c, sweep.wide) : sweep.zeros(sweep.wide);
  p.waiting = waiting.data_ptr(), p.grad_memory = grad_memory.data_ptr();
  sweep.checked(recurrent, "recurrent", width, dims.outputs);
  if (resident) {
    sweep.in_runs(retreat_run, p, recurrent, true);
    return {waiting, sweep.new_rows(0), grad_memory};
  }

  const Tensor gates = sweep.new_rows(width), returned = sweep.zeros(grad_h.scalar_type());
  const Tensor projected = sweep.new_rows(projection ? dims.outputs : 0);
  const Tensor unprojected = sweep.new_rows(projection ? dims.hidden : 0);
  p.returned = returned.data_ptr(), p.gates = gates.data_ptr();
  p.projected = projected.data_ptr(), p.unprojected = unprojected.data_ptr();
  Product recur(gates, recurrent, returned);
  std::optional<Product> unproject;
  if (projection) {
    unproject.emplace(projected,
                      sweep.checked(*projection, "projection", dims.outputs, dims.hidden),
                      unprojected);
  }
  for (int64_t count = sweep.steps() - 1; count >= 0; --count) {
    static_cast<Step&>(p) = sweep.at(count);
    if (unproject) run(gather_step, p, waiting), (*unproject)(p.width);
    run(retreat_step, p, waiting);
    recur(p.width);
  }
  return {waiting, returned, grad_memory};
}

}  // namespace

GRADOPS_LIBRARY_IMPL(cudnn_rnn, library) {
  library.impl("_cuda_forward", TORCH_BOX(&forward_op));
  library.impl("_cuda_backward", TORCH_BOX(&backward_op));
}

}  // namespace gradops::rnn
