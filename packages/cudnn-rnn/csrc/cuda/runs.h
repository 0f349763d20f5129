// The kernels that take a run of steps at once, with a block for each sequence and direction.
//
// A step of a small layer is less work than a launch. Here no block waits for another, and the
// recurrent weights stay in its registers and its cache. There is no projection.
#pragma once

#include <gradops/core/view.h>

#include "steps.h"

namespace gradops::rnn {

inline constexpr int kMostResidentUnits = 512;

// A product's weights are padded with zeros to multiples of this, in both dimensions.
inline constexpr int kQuad = 4;

struct PadParams {
  View<3> weights, padded;
};

void pad_weights(const PadParams& p, Stream stream);

// The schedule travels in a kernel's arguments, so that nothing is copied, and a graph can hold it.
template <class Params>
struct Run {
  static constexpr int kMostSteps = 128;

  Params p;             // Of any step. The gradient of h is all in `waiting`.
  const void* weights;  // (D, rows, columns), padded.
  int steps;
  int64_t time[2];  // The first step's, in the order in which they are taken.
  int64_t first_row[2][kMostSteps];
  int count[2][kMostSteps];
};

void advance_run(const Run<ForwardStep>& run, Stream stream);
void retreat_run(const Run<BackwardStep>& run, Stream stream);

}  // namespace gradops::rnn
