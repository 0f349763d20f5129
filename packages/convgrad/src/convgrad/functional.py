"""Drop-ins for the convolutions of `torch.nn.functional`.

They take the same arguments, and `engine`. The ordinary ones also take `padding_mode`, which is
"zeros", "reflect", "replicate" or "circular", as in `torch.nn.Conv2d`.
"""

from torch import Tensor

from gradops_utils._torch_internals.tracers import script_as
from gradops_utils.arguments import KERNEL_DTYPES
from gradops_utils.conv.engines import Engine
from gradops_utils.conv.geometry import Ints, Padding, PaddingMode

from . import _ops, _plan, _standard, reference
from ._plan import FOR_TOOLS, Steps

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """Convolves an input (N, C, L), with or without N, with a weight (K, C / groups, k)."""
    return conv(1, input, weight, bias, (stride, padding, dilation, groups, padding_mode), engine)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """Convolves an input (N, C, H, W), with or without N, with a weight (K, C / groups, kh, kw)."""
    return conv(2, input, weight, bias, (stride, padding, dilation, groups, padding_mode), engine)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    engine: Engine = "auto",
) -> Tensor:
    """Convolves (N, C, D, H, W), with or without N, with a weight (K, C / groups, kd, kh, kw)."""
    return conv(3, input, weight, bias, (stride, padding, dilation, groups, padding_mode), engine)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    engine: Engine = "auto",
) -> Tensor:
    """Takes an input (N, C, L), with or without N, and a weight (C, K / groups, k)."""
    steps = stride, padding, dilation, groups, "zeros"
    return conv_transpose(1, input, weight, bias, steps, output_padding, engine)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    engine: Engine = "auto",
) -> Tensor:
    """Takes an input (N, C, H, W), with or without N, and a weight (C, K / groups, kh, kw)."""
    steps = stride, padding, dilation, groups, "zeros"
    return conv_transpose(2, input, weight, bias, steps, output_padding, engine)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    engine: Engine = "auto",
) -> Tensor:
    """Takes (N, C, D, H, W), with or without N, and a weight (C, K / groups, kd, kh, kw)."""
    steps = stride, padding, dilation, groups, "zeros"
    return conv_transpose(3, input, weight, bias, steps, output_padding, engine)


def conv(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    steps: Steps,
    engine: str,
    keeps_node: bool = False,
) -> Tensor:
    plan = _plan.convolution((input, weight, bias), dims, steps, engine)
    if plan.handover and (output := plan.handover.run(input, weight, bias, keeps_node)) is not None:
        _ops.convolution.show_to_tuning(plan, (input, weight, bias))
        return output
    if plan is FOR_TOOLS:
        return _standard.conv(dims, input, weight, bias, steps)
    if input.dtype not in KERNEL_DTYPES:
        stride, padding, dilation, groups, mode = steps
        return reference.conv(
            input, weight, bias, stride, padding, dilation, groups, padding_mode=mode
        )
    if input.dim() == dims + 2:
        return _ops.convolution.run(plan, input, weight, bias)
    return _ops.convolution.run(plan, input.unsqueeze(0), weight, bias).squeeze(0)


def conv_transpose(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    steps: Steps,
    output_padding: Ints,
    engine: str,
    keeps_node: bool = False,
) -> Tensor:
    plan = _plan.transposed((input, weight, bias), dims, steps, output_padding, engine)
    if plan.handover and (output := plan.handover.run(input, weight, bias, keeps_node)) is not None:
        _ops.grad_input.show_to_tuning(plan, (input, weight, bias))
        return output
    if plan is FOR_TOOLS:
        return _standard.conv_transpose(dims, input, weight, bias, steps, output_padding)
    if input.dtype not in KERNEL_DTYPES:
        stride, padding, dilation, groups, _ = steps
        return reference.conv_transpose(
            input, weight, bias, stride, padding, output_padding, groups, dilation
        )
    if input.dim() == dims + 2:
        return _ops.grad_input.run(plan, input, weight, bias)
    return _ops.grad_input.run(plan, input.unsqueeze(0), weight, bias).squeeze(0)


for _name in __all__:
    script_as(globals()[_name], f"aten::{_name}")
