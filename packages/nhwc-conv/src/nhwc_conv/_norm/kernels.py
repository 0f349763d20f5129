"""The four compiled kernels, and the backward pass that two of them make."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradops_utils import Gradients, Needs, Tensors
from gradops_utils.arguments import accumulator_dtype

from .._activations import SMOOTH
from .._native import extension
from . import fallback
from .formulas import Setup, statistics_dtype

TENSORS = "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mean, Tensor? variance"
OPTIONS = "float eps, str activation, float negative_slope"

_CACHED = 16 << 20  # In bytes.


def _empty_sums(grad_output: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    mean, needs_residual = rest[3], rest[-1]
    shape = 2, 1 if mean is None else mean.shape[0], x.shape[3]
    return x.new_empty(shape, dtype=statistics_dtype(x)), x.new_empty(
        x.shape if needs_residual else 0
    )


moments = extension.define_inner(
    "_native_moments(Tensor x, int groups, bool per_sample) -> (Tensor, Tensor)", fallback.moments
)
normalize = extension.define_inner(
    f"_native_normalize({TENSORS}, {OPTIONS}) -> Tensor", fallback.normalize
)
gradient_sums = extension.define_inner(
    f"_native_gradient_sums(Tensor grad_output, {TENSORS}, {OPTIONS}, bool needs_residual) "
    "-> (Tensor, Tensor)",
    fallback.gradient_sums,
    fake=_empty_sums,
)
input_gradient = extension.define_inner(
    f"_native_input_gradient(Tensor grad_output, {TENSORS}, Tensor? sums, {OPTIONS}) -> Tensor",
    fallback.input_gradient,
    fake=lambda grad_output, x, *_: x.new_empty(x.shape),
)


def output(tensors: Tensors, setup: Setup) -> Tensor:
    """`tensors` are x, the weight, the bias, the residual, the mean and the variance."""
    return normalize(*tensors, setup.eps, setup.activation, setup.negative_slope)


def gradients(
    grad: Tensor,
    tensors: Tensors,
    needs: Needs,
    setup: Setup,
    reduce: Callable[[Tensor], Tensor] | None = None,
) -> Gradients:
    """Those of x, the weight, the bias and the residual. `reduce` joins other processes' sums."""
    x, weight, bias, residual, mean, variance = tensors
    activation, wide = setup.activation, accumulator_dtype(x)
    needs_sums = setup.depends_on_x and (needs[0] or reduce is not None)
    # Reading dz spares the residual, or in the CPU's cache an exponential, unless storing it has
    # rounded it. The two ways may round differently, so the choice must not depend on `needs`.
    spares = residual is not None or (activation in SMOOTH and x.is_cpu and x.nbytes <= _CACHED)
    reads_dz = spares and (x.dtype == wide or activation in ("relu", "relu6"))
    writes_dz = activation != "none" and (needs[3] or (reads_dz and needs_sums and needs[0]))
    grads: list[Tensor | None] = [None, None, None, grad if needs[3] else None]
    sums = None

    if needs_sums or needs[1] or needs[2] or writes_dz:
        options = setup.eps, activation, setup.negative_slope, writes_dz
        sums, dz = gradient_sums(grad, *tensors, *options)
        if needs[1] or needs[2]:
            totals = (sums if sums.shape[1] == 1 else sums.sum(1)).flatten(1)
            for place, index in (1, 1), (2, 0):
                grads[place] = totals[index].to(wide, copy=True) if needs[place] else None
        if writes_dz and needs[3]:
            grads[3] = dz
        if writes_dz and reads_dz:
            grad, activation, residual = dz, "none", None
        sums = sums if reduce is None else reduce(sums)
    if needs[0]:
        operands = x, weight, bias, residual, mean, variance, sums if needs_sums else None
        grads[0] = input_gradient(grad, *operands, setup.eps, activation, setup.negative_slope)
    return grads
