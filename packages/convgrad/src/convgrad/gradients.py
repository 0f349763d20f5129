"""A convolution's gradients as functions, in 1, 2 or 3 dimensions. Each is differentiable.

The geometry is that of the forward call, and tensors have a batch dimension. If `transposed`, the
output padding is read off the shapes.
"""

from collections.abc import Sequence

from torch import Tensor, fx

from gradops_utils import Tensors
from gradops_utils._torch_internals.tracers import is_exporting_to_onnx, is_jit_tracing
from gradops_utils.arguments import autocast_dtype
from gradops_utils.conv.engines import Engine
from gradops_utils.conv.geometry import Ints, Padding, PaddingMode, Shape

from . import _ops, _plan, _standard_gradients
from ._plan import FOR_TOOLS, Gradient, Steps

__all__ = [
    "conv_backward",
    "grad_bias",
    "grad_input",
    "grad_weight",
    "per_sample_grad_norm",
    "per_sample_grad_weight",
]


def conv_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    padding_mode: PaddingMode = "zeros",
    needs: Sequence[bool] = (True, True, True),
    engine: Engine = "auto",
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the input, the weight and the bias, with None where `needs` is false.

    The first two have the memory formats of `input` and `weight`.
    """
    if not isinstance(needs, (tuple, list)) or len(needs) != 3:
        raise ValueError(f"needs must be three bools, but is {needs!r}")
    steps = stride, padding, dilation, groups, padding_mode
    tensors = grad_output, input, weight
    plan = _plan.gradient(tensors, "input", None, steps, transposed, engine)
    if not needs[0]:
        of_input = None
    elif plan is FOR_TOOLS:
        of_input = _traced("input", tensors, None, steps, transposed, engine)
    else:
        op = _ops.convolution if transposed else _ops.grad_input
        of_input = op.run(plan, grad_output, weight, None)
    return (
        of_input,
        weight_gradient("weight", tensors, None, steps, transposed, engine) if needs[1] else None,
        grad_bias(grad_output, engine=engine) if needs[2] else None,
    )


def grad_input(
    input_size: Shape,
    weight: Tensor,
    grad_output: Tensor,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """The gradient of an input of that shape, in the memory format of `grad_output`."""
    steps = stride, padding, dilation, groups, padding_mode
    tensors = grad_output, None, weight
    plan = _plan.gradient(tensors, "input", input_size, steps, transposed, engine)
    if plan is FOR_TOOLS:
        return _traced("input", tensors, input_size, steps, transposed, engine)
    op = _ops.convolution if transposed else _ops.grad_input
    return op.run(plan, grad_output, weight, None)


def grad_weight(
    input: Tensor,
    weight_size: Shape,
    grad_output: Tensor,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """The gradient of a weight of that shape, in the memory format of `input`."""
    steps = stride, padding, dilation, groups, padding_mode
    tensors = grad_output, input, None
    return weight_gradient("weight", tensors, weight_size, steps, transposed, engine)


def grad_bias(grad_output: Tensor, *, engine: Engine = "auto") -> Tensor:
    """The bias's gradient: `grad_output` summed over all but the channels."""
    plan = _plan.bias_gradient((grad_output,), engine)
    if plan is FOR_TOOLS:
        return _traced_bias(grad_output, engine)
    return _ops.grad_bias.run(plan, grad_output)


def per_sample_grad_weight(
    input: Tensor,
    weight_size: Shape,
    grad_output: Tensor,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """Each sample's term of the weight's gradient: (N, *weight_size), contiguous."""
    steps = stride, padding, dilation, groups, padding_mode
    tensors = grad_output, input, None
    return weight_gradient("per_sample", tensors, weight_size, steps, transposed, engine)


def per_sample_grad_norm(
    input: Tensor,
    weight_size: Shape,
    grad_output: Tensor,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """The L2 norm of each sample's weight gradient, (N,), without ever holding them all."""
    steps = stride, padding, dilation, groups, padding_mode
    tensors = grad_output, input, None
    norms = weight_gradient("norm", tensors, weight_size, steps, transposed, engine)
    return norms.to(autocast_dtype(input))


def weight_gradient(
    which: Gradient,
    tensors: Tensors,
    size: Shape | None,
    steps: Steps,
    transposed: bool,
    engine: str,
) -> Tensor:
    """Plans and runs a weight's gradient, or its norms, which have the accumulator's dtype."""
    plan = _plan.gradient(tensors, which, size, steps, transposed, engine)
    if plan is FOR_TOOLS:
        return _traced(which, tensors, size, steps, transposed, engine)
    grad_output, input, _ = tensors
    first, second = (input, grad_output) if transposed else (grad_output, input)
    result = (_ops.grad_weight_norm if which == "norm" else _ops.grad_weight).run(
        plan, first, second
    )
    return result.reshape(*first.shape[:2], *result.shape[1:]) if which == "per_sample" else result


def _traced(
    which: Gradient,
    tensors: Tensors,
    size: Shape | None,
    steps: Steps,
    transposed: bool,
    engine: str,
) -> Tensor:
    """A gradient for a tracer. fx records this very call, and its graph makes it with tensors."""
    if is_jit_tracing() or is_exporting_to_onnx():
        return _standard_gradients.gradient(which, tensors, size, steps, transposed)
    if which != "input":
        return weight_gradient(which, tensors, size, steps, transposed, engine)
    plan = _plan.gradient(tensors, which, size, steps, transposed, engine)
    op = _ops.convolution if transposed else _ops.grad_input
    return op.run(plan, tensors[0], tensors[2], None)


def _traced_bias(grad_output: Tensor, engine: Engine) -> Tensor:
    if is_jit_tracing() or is_exporting_to_onnx():
        return _standard_gradients.grad_bias(grad_output)
    return grad_bias(grad_output, engine=engine)


fx.wrap("_traced")
fx.wrap("_traced_bias")
fx.wrap("autocast_dtype")
