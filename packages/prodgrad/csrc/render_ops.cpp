// The ops of _render/ops.py: each checks its arguments, allocates, and calls the kernel.
#include <gradops/torch/device.h>

#include <tuple>

#include "operands.h"
#include "render.h"

namespace gradops::prodgrad::render {
namespace {

using Results = std::tuple<Tensor, Tensor, Tensor>;

// Holds the alphas, whose device and dtype every other tensor must match.
class RenderCall {
 public:
  RenderCall(const Tensor& alphas, const Optional& deltas, const Optional& offsets)
      : alphas_(alphas) {
    p.samples.alphas = view_of<2>(alphas, "alphas");
    p.samples.deltas = view<2>(deltas, "deltas", alphas.sizes());
    p.workspace = workspace_in(workspace_, alphas);
    if (!offsets) return;
    check_same_device(*offsets, "offsets", alphas, "alphas");
    p.segments = offsets_of(*offsets, alphas.size(1));
  }

  Params p{};

  template <int Rank>
  View<Rank> view(const Optional& tensor, const char* name, Sizes shape) const {
    if (!tensor) return {};
    check_alike(*tensor, name, alphas_, "alphas");
    check_shape(*tensor, name, shape);
    return view_of<Rank>(*tensor, name);
  }

  // Allocates a result, and sets its view. One that is not wanted is empty.
  template <int Rank>
  Tensor result(View<Rank>& view, Sizes shape, bool is_wanted = true) const {
    if (!is_wanted) return empty({0}, alphas_.scalar_type(), alphas_);
    const Tensor tensor = empty(shape, alphas_.scalar_type(), alphas_);
    view = view_of<Rank>(tensor, "a result");
    return tensor;
  }

 private:
  const Tensor& alphas_;
  Tensor workspace_;
};

Results render_op(Tensor values, Tensor alphas, Optional deltas, Optional offsets) {
  RenderCall call(alphas, deltas, offsets);
  Params& p = call.p;
  const int64_t channels = view_of<3>(values, "values").size[2];
  p.samples.values = call.view<3>(values, "values", {p.rows(), p.row_length(), channels});
  const Results results{call.result(p.rays.accumulated, {p.rows(), p.rays_per_row(), channels}),
                        call.result(p.rays.opacity, {p.rows(), p.rays_per_row()}),
                        call.result(p.rays.weights, alphas.sizes())};
  run(forward, p, alphas);
  return results;
}

Results render_backward_op(Tensor alphas, Optional deltas, Optional values, Optional offsets,
                           Optional grad_accumulated, Optional grad_opacity, Optional grad_weights,
                           bool needs_values, bool needs_alphas, bool needs_deltas) {
  RenderCall call(alphas, deltas, offsets);
  Params& p = call.p;
  const bool reads_values = grad_accumulated && (needs_alphas || needs_deltas);
  check(grad_accumulated || !needs_values, "the gradient of values needs grad_accumulated");
  check(deltas || !needs_deltas, "the gradient of deltas needs deltas");
  check(values || !reads_values, "the gradients of alphas and deltas need values");
  const int64_t channels =
      grad_accumulated ? view_of<3>(*grad_accumulated, "grad_accumulated").size[2] : 0;
  const int64_t shape[] = {p.rows(), p.row_length(), channels};
  if (reads_values) p.samples.values = call.view<3>(values, "values", shape);
  p.rays = {
      call.view<3>(grad_accumulated, "grad_accumulated", {p.rows(), p.rays_per_row(), channels}),
      call.view<2>(grad_opacity, "grad_opacity", {p.rows(), p.rays_per_row()}),
      call.view<2>(grad_weights, "grad_weights", alphas.sizes())};
  const Results results{call.result(p.grads.values, shape, needs_values),
                        call.result(p.grads.alphas, alphas.sizes(), needs_alphas),
                        call.result(p.grads.deltas, alphas.sizes(), needs_deltas)};
  run(backward, p, alphas);
  return results;
}

}  // namespace

GRADOPS_LIBRARY_IMPL(prodgrad, library) {
  library.impl("render", TORCH_BOX(&render_op));
  library.impl("_render_backward", TORCH_BOX(&render_backward_op));
}

}  // namespace gradops::prodgrad::render
