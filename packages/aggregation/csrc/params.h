// What ops.cpp asks of a backend. cpu/ and cuda/ each define these functions, and a library links
// one of the two. Views may have any strides; a tensor that is written is never empty.
#pragma once

#include <gradops/core/view.h>

#include "window.h"

namespace gradops::aggregation {

// The trilinear form  sum of output[n, c, p] * weight[n, c mod G, t, p] * input[n, c, tap t of p].
// Each kernel writes one of the three tensors: the form's derivative by it.
struct AggregationParams {
  Window window;
  View<4> input;   // (N, C, H, W)
  View<5> weight;  // (N, G, K, Ho, Wo), in the others' dtype or its accumulator
  View<4> output;  // (N, C, Ho, Wo)

  GRADOPS_INLINE int64_t batch() const { return input.size[0]; }
  GRADOPS_INLINE int64_t groups() const { return weight.size[1]; }
  GRADOPS_INLINE int64_t group_size() const { return input.size[1] / groups(); }
};

void aggregation(const AggregationParams& p, Stream stream);
void aggregation_grad_input(const AggregationParams& p, Stream stream);
void aggregation_grad_weight(const AggregationParams& p, Stream stream);

// output[n, c, t, p] = centre[n, c, centre tap of p] - neighbours[n, c, tap t of p].
struct SubtractionParams {
  Window window;
  View<4> centre;      // (N, C, H, W)
  View<4> neighbours;  // (N, C, H, W)
  View<5> output;      // (N, C, K, Ho, Wo)

  GRADOPS_INLINE bool summed() const { return centre.data == neighbours.data; }
};

void subtraction(const SubtractionParams& p, Stream stream);

// The transpose. It skips a gradient whose data is null, and if the two are one tensor, writes
// their sum, rounded once.
void subtraction_grad_input(const SubtractionParams& p, Stream stream);

}  // namespace gradops::aggregation
