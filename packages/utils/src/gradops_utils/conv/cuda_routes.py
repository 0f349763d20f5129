"""What "auto" runs on CUDA. docs/gpu.md has the same table.

Where torch has the op, a kernel of ours needs evidence: a GPU timed it at 1.3 times torch's speed,
or its machine code shows that it takes at most half the time of ATen's. Nothing can show that of
cuDNN's kernels, which are closed.
"""

import math
from collections.abc import Sequence

import torch

from .._torch_internals import is_cudnn_deterministic, is_cudnn_enabled, is_deterministic
from ..arguments import cudnn_allows_tf32
from ..routes import Route
from .problem import Problem, Result

_PER_SAMPLE = Route("native", "torch has no per-sample kernel")
_PATCHES = Route("patches", "cuDNN would launch kernels for each sample")
_DEPTHWISE = Route("native", "by their machine code, ours take at most half the time of ATen's")
_BRIEF = Route("aten", "on so little work, launching takes much of the time on either engine")
_SMALL_MAP = Route("aten", "on maps of this shape, ours would not halve ATen's time")
_SHORT = Route("aten", "on rows this short, ours would not halve ATen's time")
_FUSED = Route("staged", "by its machine code, our one pass takes at most half the time of torch's")
_UNFUSED = Route("aten", "one pass of ours would not halve torch's")


def route(result: Result, problem: Problem) -> Route:
    if result in ("per_sample", "norm"):
        return _PER_SAMPLE if _is_depthwise(problem) else _PATCHES
    if reason := why_not_native(problem):
        return Route("aten", reason)
    if math.prod(problem.input) > 2**30:
        return Route("aten", "ours would need 64-bit indices")
    return (_route_of_rows if len(problem.input) == 3 else _route_of_maps)(result, problem)


def _route_of_rows(result: Result, problem: Problem) -> Route:
    """The gradients count together, since one kernel gives both for up to eight taps."""
    length, (dilation,) = min(problem.input[2], problem.output[2]), problem.geometry.dilation
    if math.prod(problem.output) < 2**22:
        return _BRIEF
    if result == "output" and problem.taps > 16:
        return Route("aten", "with so many taps, our output would not halve ATen's time")
    return _SHORT if length < max(384, 32 * dilation) else _DEPTHWISE


def _route_of_maps(result: Result, problem: Problem) -> Route:
    batch, channels, height, width = problem.input
    pixels, elements = batch * height * width, batch * channels * height * width
    if pixels < 2**10 or elements < 2**19 or elements * problem.taps < 2**24:
        return _BRIEF
    # ATen's gradients are further from the speed of memory than its output is.
    is_ragged = problem.taps == 9 and width % 2 == 1
    least_side = 14 if result == "output" else 7
    if min(height, width) < least_side or (result == "output" and is_ragged):
        return _SMALL_MAP
    return _DEPTHWISE


def why_not_native(problem: Problem) -> str | None:
    """Why a layer of this kind stays on ATen. It reads no size of the input but its channels."""
    stride, padding, dilation, groups, mode = problem.geometry
    side, is_1d = problem.kernel_size[0], len(problem.kernel_size) == 1
    if not _is_depthwise(problem):
        return "our kernels are made for depthwise layers"
    if problem.channels_last:
        return "torch runs channels_last layers on cuDNN, and ours have not been timed against it"
    if problem.dtype == torch.float16 and groups >= 32 and (side <= 5 or is_1d):
        return "torch may run it on cuDNN, and ours have not been timed against that"
    if is_1d:
        is_usual = (
            side in range(3, 32)
            and mode == "zeros"
            and min(padding) == max(padding) <= (side - 1) * dilation[0]
            and (side <= 4 or dilation[0] == 1)
        )
    else:
        is_usual = (
            tuple(problem.kernel_size) == (side, side)
            and side in range(3, 32 if mode == "zeros" else 8, 2)
            and all(each == side // 2 for each in padding)
            and max(dilation) == 1
        )
    is_usual &= max(*stride, problem.group_outputs) == 1 and problem.dtype != torch.float64
    return None if is_usual else "for this geometry or dtype, ours would not halve ATen's time"


def fused_route(results: Sequence[Result], problem: Problem) -> Route:
    """Counts trips through memory, since elementwise kernels do little else.

    A ReLU after a bias or a scale takes torch 4, or 7 with a residual, and our kernel 2 or 3 if it
    can load vectors. Our backward pass saves fewer than half of torch's.
    """
    steps, has_vectors = problem.epilogue, problem.output[1] * problem.dtype.itemsize % 16 == 0
    is_halved = "relu" in steps and ("scale" in steps or "bias" in steps) and has_vectors
    return _FUSED if is_halved and "output" in results else _UNFUSED


def engines(result: Result, problem: Problem) -> list[str]:
    others = {"native": suits_native(problem), "patches": result in ("per_sample", "norm")}
    return ["aten", *filter(others.__getitem__, others)]


def fused_engines(problem: Problem) -> list[str]:
    multiple = tensor_core_multiple(problem)
    is_ragged = problem.group_inputs % multiple or problem.group_outputs % multiple
    return ["aten", "staged", "padded"] if is_ragged else ["aten", "staged"]


def suits_fused_cudnn(problem: Problem) -> bool:
    """Whether ATen's `cudnn_convolution_relu` and its kin compute this forward pass."""
    steps, padding = problem.epilogue, problem.geometry.padding
    has_cudnn = torch.backends.cudnn.is_available() and torch.version.hip is None
    # They take no scale, so it goes into the weight, for which float16 has too little range.
    dtypes = torch.float32, torch.bfloat16, *([] if "scale" in steps else [torch.float16])
    return (
        problem.device.type == "cuda"
        and has_cudnn
        and is_cudnn_enabled()
        and not (is_cudnn_deterministic() or is_deterministic())  # They ignore those flags.
        and "relu" in steps
        and problem.dtype in dtypes
        and padding[:2] == padding[2:]
        and max(map(math.prod, (problem.input, problem.weight, problem.output))) < 2**31
    )


def suits_native(problem: Problem) -> bool:
    """Whether our kernels could win. They loop over a group's channels, without tensor cores."""
    return problem.geometry.groups > 1 and problem.group_inputs <= 8


def tensor_core_multiple(problem: Problem) -> int:
    """What to pad a group's channels to a multiple of, for cuDNN's tensor-core kernels."""
    # cuDNN has other kernels for depthwise layers, whose work padding would multiply by 64.
    if _is_depthwise(problem):
        return 1
    # Padded float16 layers have lost infinities on an H100, and loss scaling relies on those.
    if problem.dtype == torch.bfloat16:
        return 8
    return 4 if problem.dtype == torch.float32 and cudnn_allows_tf32("conv") else 1


def _is_depthwise(problem: Problem) -> bool:
    return problem.geometry.groups > 1 and problem.group_inputs == 1
