"""The ATen engine, which is oneDNN on the CPU and cuDNN on CUDA.

Each function binds a kernel to a problem that has been checked, and is not empty.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_internals import runs_on_onednn, without_frame
from ..arguments import is_channels_last, memory_format, without_autocast
from .geometry import Shape
from .onednn import has_onednn_fault, overruns_onednn_buffer, skips_pixels, unstrided
from .padding import grad_input_through_padding, pad
from .problem import Problem
from .tensors import dense_strides, empty, in_format

Kernel = Callable[..., Tensor]
Optional = Tensor | None

CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d
TRANSPOSED = torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d

_ONLY_INPUT, _ONLY_WEIGHT = (True, False, False), (False, True, False)
_convolution_backward = without_frame(torch.ops.aten.convolution_backward.default)


class _Options(NamedTuple):
    """What `aten.convolution` takes after its tensors."""

    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: int


class Convolution:
    """ATen's forward and backward calls, given the exact strides of the problem's format."""

    def __init__(self, problem: Problem, transposed: bool = False) -> None:
        self._problem, self._options = problem, _options(problem, transposed)
        shapes = problem.input, problem.weight, problem.output
        self._shapes = shapes[::-1] if transposed else shapes
        self._bias = (self._shapes[2][1],)
        self._strides = [dense_strides(shape, problem.channels_last) for shape in self._shapes]

    def forward(self, features: Tensor, weight: Tensor, bias: Optional) -> Tensor:
        of_features, of_weight, of_result = self._strides
        layout = self._problem.channels_last
        features = features if features.stride() == of_features else in_format(features, layout)
        weight = weight if weight.stride() == of_weight else in_format(weight, layout)
        result = torch.convolution(features, weight, bias, *self._options)
        return result if result.stride() == of_result else in_format(result, layout)

    def backward(
        self, grad: Tensor, features: Optional, weight: Optional, needs: Sequence[bool]
    ) -> tuple[Any, Any, Any]:
        """The features', weight's and bias's gradients. The bias's needs the weight's too."""
        of_features, of_weight, of_result = self._strides
        layout = self._problem.channels_last
        grad = grad if grad.stride() == of_result else in_format(grad, layout)
        if features is None:
            features = _placeholder(self._shapes[0], grad, layout)
        elif features.stride() != of_features:
            features = in_format(features, layout)
        if weight is None:
            weight = empty(self._shapes[1], grad, layout)
        elif weight.stride() != of_weight:
            weight = in_format(weight, layout)
        dx, dw, db = _convolution_backward(
            grad, features, weight, self._bias, *self._options, needs
        )
        if needs[0] and dx.stride() != of_features:
            dx = in_format(dx, layout)
        return dx if needs[0] else None, dw if needs[1] else None, db if needs[2] else None


def takes_as_given(problem: Problem, transposed: bool = False) -> bool:
    """Whether a `Convolution` computes the problem with no padding, cast or gather first."""
    is_gathered = problem.device.type == "cpu" and overruns_onednn_buffer(
        problem.group_inputs, problem.kernel_size, problem.geometry.stride
    )
    return _can_pad(problem) and not is_gathered and _wider_dtype(problem, transposed) is None


def output(problem: Problem) -> Kernel:
    """A kernel that computes the output from (input, weight, bias)."""
    if _can_pad(problem):
        return _widened(Convolution(problem).forward, problem)
    padded = output(problem.padded())
    return lambda input, weight, bias: padded(pad(input, problem.geometry), weight, bias)


def grad_input(problem: Problem, has_bias: bool = False) -> Kernel:
    """A kernel that computes the input's gradient from (grad_output, weight, bias)."""
    if not _can_pad(problem):
        return partial(grad_input_through_padding, grad_input, problem)
    if has_bias:  # Only as a transposed convolution does ATen add a bias before it rounds.
        return _widened(Convolution(problem, transposed=True).forward, problem, transposed=True)
    backward = Convolution(problem).backward
    return _widened(lambda grad, weight, _: backward(grad, None, weight, _ONLY_INPUT)[0], problem)


def grad_weight(problem: Problem) -> Kernel:
    """A kernel of (grad_output, input), whose result may have any strides or a wider dtype."""
    geometry, kernel_size = problem.geometry, problem.kernel_size
    if not _can_pad(problem):
        padded = grad_weight(problem.padded())
        return lambda grad, input: padded(grad, pad(input, geometry))
    is_gathered = skips_pixels(kernel_size, geometry.stride) and not any(geometry.padding)
    if is_gathered and problem.device.type == "cpu":
        shape = *problem.input[:2], *problem.output[2:]
        steps = geometry._replace(stride=(1,) * len(kernel_size))
        dense = grad_weight(problem._replace(input=shape, geometry=steps))
        return lambda grad, input: dense(grad, unstrided(input, kernel_size, geometry)[0])
    backward, dtype = Convolution(problem).backward, _wider_dtype(problem) or problem.dtype
    return lambda grad, input: backward(grad.to(dtype), input.to(dtype), None, _ONLY_WEIGHT)[1]


def gradients(problem: Problem) -> Callable[..., tuple[Any, Any, Any]]:
    """Like `Convolution.backward` without a bias, for any problem."""
    if takes_as_given(problem):
        return Convolution(problem).backward
    of_input, of_weight = grad_input(problem), grad_weight(problem)
    return lambda grad, input, weight, needs: (
        of_input(grad, weight, None) if needs[0] else None,
        of_weight(grad, input) if needs[1] else None,
        None,
    )


def traced(
    features: Tensor, weight: Tensor, bias: Optional, problem: Problem, transposed: bool
) -> Tensor:
    """`Convolution.forward` for a compiler, which differentiates it and picks the strides."""
    layout = memory_format(problem.channels_last, features.dim())

    def laid_out(tensor: Tensor) -> Tensor:
        if tensor.is_cpu and tensor.stride() != dense_strides(tensor.shape, problem.channels_last):
            return tensor.clone(memory_format=layout)  # oneDNN needs the exact strides.
        return tensor.contiguous(memory_format=layout)

    if is_channels_last(weight) != problem.channels_last:
        # The backward pass of a flat view returns the gradient to the weight's own format.
        channels = 1 if problem.channels_last else -1
        dense = weight.movedim(1, channels).contiguous()
        weight = dense.view(-1).view(dense.shape).movedim(channels, 1)
    features, weight = laid_out(features), laid_out(weight)
    with without_autocast(problem.device):
        result = torch.convolution(features, weight, bias, *_options(problem, transposed))
    return result.contiguous(memory_format=layout)


def namesake(problem: Problem, transposed: bool) -> tuple[Kernel, Sequence[Any]]:
    """The function that torch's layer would call, and what that takes after its tensors."""
    stride, padding, dilation, _, unread, groups = _options(problem, transposed)
    if transposed:
        return TRANSPOSED[len(stride) - 1], (stride, padding, unread, groups, dilation)
    return CONVOLUTIONS[len(stride) - 1], (stride, padding, dilation, groups)


def _options(problem: Problem, transposed: bool) -> _Options:
    stride, padding, dilation, groups, _ = problem.geometry
    padding, unread = padding[: len(stride)], [0] * len(stride)
    if transposed:
        axes = problem.input[2:], problem.output[2:], padding, problem.kernel_size, dilation, stride
        unread = [
            n + 2 * p - (k - 1) * d - 1 - (m - 1) * s
            for n, m, p, k, d, s in zip(*axes, strict=True)
        ]
    return _Options(stride, padding, dilation, transposed, unread, groups)


def _can_pad(problem: Problem) -> bool:
    dims, padding = len(problem.kernel_size), problem.geometry.padding
    is_zeros = problem.geometry.padding_mode == "zeros" or not any(padding)
    return is_zeros and padding[:dims] == padding[dims:]


def _wider_dtype(problem: Problem, transposed: bool = False) -> torch.dtype | None:
    """A wider dtype to run in, if ATen would get the problem wrong in its own."""
    if problem.device.type != "cpu" or problem.dtype == torch.float64:
        return None
    if has_onednn_fault(problem.input[2:], problem.kernel_size, problem.geometry):
        return torch.float64  # oneDNN has no float64 kernels, so torch's own run.
    if problem.dtype.itemsize > 2:
        return None
    # Torch's own CPU kernels round their partial sums to 16 bits.
    one = torch.empty((), dtype=problem.dtype, device="cpu")
    features = one.expand(problem.output if transposed else problem.input)
    arguments = features, one.expand(problem.weight), None, *_options(problem, transposed)
    return None if runs_on_onednn(*arguments) else torch.float32


def _widened(kernel: Kernel, problem: Problem, transposed: bool = False) -> Kernel:
    if (wide := _wider_dtype(problem, transposed)) is None:
        return kernel

    def run(*tensors: Optional) -> Tensor:
        return kernel(*(t if t is None else t.to(wide) for t in tensors)).to(problem.dtype)

    return run


def _placeholder(shape: Shape, like: Tensor, channels_last: bool) -> Tensor:
    """A tensor that only gives ATen a shape and a layout. ATen would copy an expanded one."""
    if like.untyped_storage().nbytes() < math.prod(shape) * like.itemsize:
        return empty(shape, like, channels_last)
    return like.as_strided(shape, dense_strides(shape, channels_last), 0)
