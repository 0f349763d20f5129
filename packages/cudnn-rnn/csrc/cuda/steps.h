// The kernels of one step of both directions. ATen multiplies between them.
//
// Every array is contiguous. N counts the rows of a sequence tensor, padding and all, G the gates,
// and S the slots. Those marked "wide" are in the accumulator's type. What a cell lacks is null.
#pragma once

#include "../dims.h"

namespace gradops::rnn {

// The second direction starts at the last time, where a shorter sequence waits for its own end.
struct Step : Dims {
  int64_t batch, rows, steps;
  int64_t width;  // The sequences that either direction has a row for.
  int64_t time[2], first_row[2], count[2];
  const int64_t* lengths;  // (B)
  const bool* resets;      // (N)
};

// Without a backward pass there are only the slots.
struct Reserve {
  void* slots;     // (D, N, S, hidden)
  void* entering;  // (D, N, outputs): the h that entered the step.
  void* memory;    // (D, N, hidden), wide. With a projection, it makes way for what was projected.
  void* grad_output;  // (D, N, outputs), with a projection.
};

struct ForwardStep : Step {
  Reserve reserve;
  const void* biases;     // (D, 2, G, hidden)
  const void* shares;     // (D, B, G, hidden): h times the recurrent weights.
  void* h;                // (D, B, outputs)
  void* memory;           // (D, B, hidden), wide.
  void* unprojected;      // (D, B, hidden)
  const void* projected;  // (D, B, outputs)
  void* output;           // (N, D, outputs)
};

void advance_step(const ForwardStep& p, Stream stream);

// After a projection.
void emit_step(const ForwardStep& p, Stream stream);

struct BackwardStep : Step {
  Reserve reserve;
  const void* grad_output;  // (N, D, outputs)
  // h's gradient is the sum of these two, each (D, B, outputs).
  void* waiting;            // Wide.
  const void* returned;     // `gates` times the recurrent weights.
  void* grad_memory;        // (D, B, hidden), wide.
  void* gates;              // (D, B, G, hidden): the gradients of the recurrent shares.
  void* projected;          // (D, B, outputs)
  const void* unprojected;  // (D, B, hidden)
};

// Before a projection.
void gather_step(const BackwardStep& p, Stream stream);

void retreat_step(const BackwardStep& p, Stream stream);

}  // namespace gradops::rnn
