"""Torch's own convolutions, of any rank, but in float64 on the CPU where oneDNN could be wrong."""

from collections.abc import Callable

from torch import Tensor

from ..arguments import autocast_dtype
from .aten import CONVOLUTIONS, TRANSPOSED
from .geometry import Geometry, Ints, Padding, Shape, make_geometry, transposed_size
from .onednn import has_onednn_fault, overruns_onednn_buffer


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    function = CONVOLUTIONS[weight.dim() - 3]
    options = stride, padding, dilation, groups
    size, geometry = input.shape[2 - weight.dim() :], make_geometry(weight.shape, *options)
    return _run(function, input, weight, bias, options, size, geometry)


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    options = stride, padding, output_padding, groups, dilation
    geometry = make_geometry(weight.shape, stride, padding, dilation, groups)
    sample = 1, *input.shape[1 - weight.dim() :]
    size, geometry = transposed_size(sample, weight.shape, geometry, output_padding)
    return _run(TRANSPOSED[weight.dim() - 3], input, weight, bias, options, size, geometry)


def _run(
    function: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: tuple[Padding, ...],
    size: Shape,
    geometry: Geometry,
) -> Tensor:
    """Convolves, in float64 if oneDNN could err. `size` is the ordinary convolution's input's."""
    kernel_size = weight.shape[2:]
    overruns = overruns_onednn_buffer(weight.shape[1], kernel_size, geometry.stride)
    if not (overruns or has_onednn_fault(size, kernel_size, geometry)):
        return function(input, weight, bias, *options)
    wide = [
        None if tensor is None else tensor.to(autocast_dtype(tensor)).double()
        for tensor in (input, weight, bias)
    ]
    return function(*wide, *options).to(autocast_dtype(input))
