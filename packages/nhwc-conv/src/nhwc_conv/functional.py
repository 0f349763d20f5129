"""Functions of (N, H, W, C) tensors. They take any strides, and their results are contiguous."""

from typing import Any

from torch import Tensor

from gradops_utils.arguments import check_tensor
from gradops_utils.conv.engines import Engine
from gradops_utils.conv.geometry import Ints, Padding, make_geometry
from gradops_utils.conv.padding import pad

from . import _ops, _plan, _tracing
from ._activations import Activation, activate
from ._norm import ops as _norm_ops
from ._norm import plan as _norm_plan
from ._norm import running as _running
from ._shapes import as_nchw, as_nhwc, y_shape

__all__ = ["batch_norm", "conv2d", "conv_transpose2d", "group_norm"]


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
    engine: Engine = "auto",
    pad_channels: bool = True,
) -> Tensor:
    """activation(scale * convolution(x, weight) + bias + residual).

    Args:
        x: (N, H, W, C).
        weight: (K, R, S, C / groups).
        bias: (K,). Like `scale`, it may be float32 beside 16-bit tensors.
        scale: (K,).
        residual: (N, Ho, Wo, K), like the result.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "gelu", "gelu_tanh" or "hardswish".
        negative_slope: that of "leaky_relu".
        pad_channels: whether to pad each group's channels for tensor cores, on CUDA.
    """
    tensors, steps = (x, weight, bias, scale, residual), (stride, padding, dilation, groups)
    epilogue = activation, negative_slope
    plan = _plan.conv2d(tensors, steps, epilogue, engine, pad_channels)
    if plan is _tracing.ON_TORCH:
        return _tracing.conv2d(tensors, steps, epilogue)
    y = _ops.conv2d.run(plan, *tensors)
    if activation is None or activation == "relu":
        return y
    # The other derivatives need the activation's input, which must therefore be written too.
    if engine == "torch" or (engine == "auto" and not y.is_cpu):
        return activate(y, *epilogue)
    operands = y, None, None, None, None, None
    return _norm_ops.norm.run(_norm_plan.activation(operands, epilogue), *operands)[0]


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    engine: Engine = "auto",
    pad_channels: bool = True,
) -> Tensor:
    """Takes x (N, H, W, Cin) and a weight (Cin, R, S, Cout / groups). The rest is as in conv2d."""
    steps = stride, padding, dilation, groups
    plan = _plan.conv_transpose2d((x, weight, bias), steps, output_padding, engine, pad_channels)
    if plan is _tracing.ON_TORCH:
        options = stride, padding, output_padding, groups, dilation
        return _tracing.conv_transpose2d(x, weight, bias, *options)
    return _ops.conv_transpose2d.run(plan, x, weight, bias)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """activation(norm(x) + residual), with the arguments of `torch.nn.functional.batch_norm`.

    Args:
        x: (N, H, W, C), like the residual and the result.
        running_mean: (C,), like the other three. In training both statistics are updated in place.
        activation: as in `conv2d`.
    """
    tensors = x, weight, bias, residual, running_mean, running_var
    epilogue = activation, negative_slope
    plan = _norm_plan.batch_norm(tensors, training, eps, epilogue)
    if plan is _tracing.ON_TORCH:
        return _tracing.batch_norm(tensors, training, momentum, eps, epilogue)
    return _running.batch_norm(plan, tensors, momentum)[0]


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: Activation = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """As `batch_norm`, but with the arguments of `torch.nn.functional.group_norm`."""
    tensors, epilogue = (x, weight, bias, residual, None, None), (activation, negative_slope)
    plan = _norm_plan.group_norm(tensors, num_groups, eps, epilogue)
    if plan is _tracing.ON_TORCH:
        return _tracing.group_norm(tensors, num_groups, eps, epilogue)
    return _norm_ops.norm.run(plan, *tensors)[0]


def layer_conv2d(
    layer: Any, padding: Padding, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
) -> Tensor:
    """`conv2d` with a module's geometry. Padding other than zeros is done first, on a copy."""
    steps = layer.stride, padding, layer.dilation, layer.groups
    if layer.padding_mode != "zeros":
        sizes = layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size
        geometry = make_geometry(sizes, *steps, layer.padding_mode)
        if _tracing.needs_torchs_ops(x):
            padded = _tracing.pad(as_nchw(x), geometry)
        else:
            check_tensor(x, "x", ("N", "H", "W", "C"))
            y_shape(x.shape, weight.shape, geometry)  # This checks that the padding fits.
            padded = pad(as_nchw(x), geometry)
        x, steps = as_nhwc(padded), (layer.stride, 0, *steps[2:])
    return conv2d(x, weight, bias, *steps, **options)
