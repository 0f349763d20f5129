// Alpha compositing along rays, which cpu/ and cuda/ each define. A sample passes k = 1 - alpha of
// the light. Given a density, k = exp(-density * delta), and alpha comes from expm1.
//
//   transmittance  T(0) = 1,  T(i + 1) = T(i) k(i)
//   weight         w(i) = alpha(i) T(i)
//
// `accumulated` sums w(i) values(i). `opacity` sums w(i), so that a faint ray keeps it. With e(i)
// the upstream gradient of w(i), through `weights` and `accumulated`:
//
//   adjoint   D(n) = the opacity's gradient,  D(i) = k(i) D(i + 1) - alpha(i) e(i)
//   gradient  of alpha(i): T(i) (e(i) + D(i + 1))
//
// Nothing is divided, so an alpha of 1 is like any other. The gradient of density * delta is k
// times that of alpha. Where it is zero, so are those of both factors, even if the other is
// infinite.
#pragma once

#include <gradops/core/view.h>
#include <gradops/core/workspace.h>

#include "lines.h"

namespace gradops::prodgrad::render {

// All views have one dtype, and any strides. One that is absent, or not wanted, has no data.
struct Samples {
  View<3> values;  // (rows, samples, channels)
  View<2> alphas;  // (rows, samples). These are densities if there are deltas.
  View<2> deltas;
};

struct Rays {
  View<3> accumulated;  // (rows, rays in each, channels)
  View<2> opacity;      // (rows, rays in each)
  View<2> weights;      // (rows, samples)
};

struct Params {
  Samples samples;
  // Without offsets, a row is one ray. A sample in no ray has a weight and gradients of zero.
  Offsets segments;
  Rays rays;      // The results, or in the backward pass their gradients.
  Samples grads;  // The backward pass's results.
  Workspace workspace;

  GRADOPS_INLINE int64_t rows() const { return samples.alphas.size[0]; }
  GRADOPS_INLINE int64_t row_length() const { return samples.alphas.size[1]; }
  GRADOPS_INLINE int64_t channels() const { return rays.accumulated.size[2]; }
  GRADOPS_INLINE int64_t rays_per_row() const { return segments.offsets ? segments.count : 1; }

  // Ray k of a row has the samples from bound(k) to bound(k + 1).
  GRADOPS_INLINE int64_t bound(int64_t k) const {
    return segments.offsets ? segments.offset(k) : k * row_length();
  }
};

// Both write the whole of each result, which is contiguous. Any size may be 0.
void forward(const Params& p, Stream stream);

// It has `values` only if it has the gradient of `accumulated`, and is asked for that of alphas or
// deltas. It is asked for that of `values` only if it has the gradient of `accumulated`.
void backward(const Params& p, Stream stream);

}  // namespace gradops::prodgrad::render
