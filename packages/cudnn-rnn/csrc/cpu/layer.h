// The three passes of one layer on the CPU, split as in cuDNN: forward, backward data and backward
// weights. They communicate through the reserve. Views have any strides, and may be empty.
#pragma once

#include <gradops/core/view.h>

#include "../dims.h"
#include "../schedule.h"

namespace gradops::rnn {

// Rows are padded to a multiple of this on every instruction set, so that a reserve's size does
// not depend on the machine.
inline constexpr int64_t kAlign = 16;

// The reserve has a row for each direction and each step that is not padding, in the accumulator's
// type. A row starts with the cell's slots, and holds all that the gradients of its step depend on.
// But a cell without memory keeps only its slot: its h would double the reserve, so that is read
// from the output.
struct RowLayout {
  explicit RowLayout(const Dims& dims)
      : pitch(round_up(dims.hidden, kAlign)),
        output_pitch(round_up(dims.outputs, kAlign)),
        h_prev(slots_of(dims.cell) * pitch),
        memory(dims.cell == Cell::kLstm ? h_prev + output_pitch : h_prev),
        grad_output(memory + pitch),
        width(has_memory(dims.cell) ? grad_output + dims.projects() * output_pitch : pitch) {}

  int64_t pitch, output_pitch;  // The padded sizes of `hidden` and `outputs`.

  // Offsets within a row.
  int64_t h_prev;  // The h that entered the step.
  // The memory that entered the step. With a projection, backward_data overwrites it with the
  // unprojected h.
  int64_t memory;
  int64_t grad_output;  // Only with a projection.

  int64_t width;  // The size of a row.
};

// The weights of one direction. Any that the layer lacks have no data.
struct Weights {
  View<2> input, recurrent;
  View<1> input_bias, recurrent_bias;
  View<2> projection;
};

// Each is (directions, B, F). Only an LSTM's c has data.
struct States {
  View<3> h, c;
};

struct Layer : Dims {
  Weights weights[2];
  const Schedule& schedule;
  const bool* resets;  // (T, B), or null.
  void* reserve;       // Null for inference, which saves nothing.

  bool is_reset(int64_t rank, int64_t step) const {
    return resets && resets[step * schedule.batch() + schedule.sequence(rank)];
  }
};

// Sequences are (T, B, F), or (N, 1, F) if packed.
void forward(const Layer& layer, const View<3>& input, const States& initial, const View<3>& output,
             const States& final);

// Leaves the gates' gradients in the reserve. `grad_input` and `grad_initial` may have no data.
void backward_data(const Layer& layer, const View<3>& grad_output, const States& grad_final,
                   const View<3>& grad_input, const States& grad_initial);

// The forward tensors that the weights' gradients need, beside the reserve.
struct SavedTensors {
  View<3> input, initial_h;
  View<3> output;  // Only for a cell without memory.
};

// `grads` has an entry for each direction. Each view is the first of `sets` contiguous gradients in
// the accumulator's type, or has no data. Sequence b adds to set b % sets.
void backward_weight(const Layer& layer, const SavedTensors& tensors, int64_t sets,
                     const Weights* grads);

}  // namespace gradops::rnn
