"""Where fusing a layer would cost more than it saves, judged from its shapes and dtype.

Each Function of ours costs 50 to 150 microseconds of Python, and torch's nodes almost none. The
thresholds were measured on two cores of AMD's Zen 5.
"""

import math
from typing import Any

import torch

from gradops_utils import Tensors
from gradops_utils._torch_internals import runs_on_onednn
from gradops_utils.conv import aten
from gradops_utils.conv.problem import Problem
from gradops_utils.conv.tensors import dense_strides
from gradops_utils.ops import is_recorded

from .. import _direct
from .._kernels import epilogue_steps
from .._native import extension, router
from .._norm import direct
from .._plan import Steps
from .._shapes import as_nchw, as_nhwc

_SMALL = 2**19
"""In elements. Up to here, the passes that we save take less time than our Python does."""

_BRIEF = 2**21
"""In multiplications, likewise."""

_ONE_RUN = 64
"""Our kernels add this many terms in one running sum, as torch's channels_last ones add all."""


def steps_on_torch(layer: _direct.Layer, tensors: Tensors, has_own_format: bool) -> Steps | None:
    """The options of `torch.conv2d`, if the model's own ops would be faster, and as accurate."""
    x, weight, residual, bias, gain, offset, mean, _ = tensors
    problem, has_norm = layer.problem, mean is not None
    is_one_pixel = x.shape[1] == x.shape[2] == problem.taps == 1 and x.is_cpu
    is_laid_out = _has_clear_strides(x) and min(problem.output[1:]) > 1
    # Torch would copy another weight slowly.
    if not ((is_laid_out or is_one_pixel) and as_nhwc(weight).is_contiguous()):
        return None
    # Its gradient would be channels_last, which the model's was not.
    if layer.has_planar_weight and is_recorded(weight) and not has_own_format:
        return None
    if (gain is not None and not has_norm) or not _is_safe_on_torch(problem, is_recorded(*tensors)):
        return None
    steps = epilogue_steps(has_norm, has_norm or bias is not None, residual is not None, layer.relu)
    engines = {router.choose_fused(["output"], problem._replace(epilogue=steps), "auto")}
    if is_recorded(*tensors):
        engines.add(_backward_engine(layer, has_norm))
    stride, padding, dilation, groups, _ = problem.geometry

    if extension.backend(x.device) != "cpu":
        is_faster = engines == {"aten"} and not (has_norm or is_one_pixel)
    elif has_norm and is_recorded(gain, offset) and not _sums_alike(problem, has_own_format):
        is_faster = False
    elif engines == {"staged"}:
        # oneDNN adds the bias itself, and a ReLU in place is one pass, like our epilogue.
        is_level = math.prod(problem.output) <= _SMALL or not (has_norm or residual is not None)
        is_faster = is_level and not is_one_pixel
    else:
        # Without oneDNN to set up, torch's brief layer is one small product.
        geometry = stride, padding[:2], dilation, False, (0, 0), groups
        is_faster = (
            math.prod(problem.output) * problem.group_inputs * problem.taps <= _BRIEF
            and groups == 1
            and not (has_norm or layer.casts)
            and not runs_on_onednn(as_nchw(x), weight, None, *geometry)
        )
    return (stride, padding[:2], dilation, groups) if is_faster else None


def keeps_norm_apart(layer: _direct.Layer, tensors: Tensors) -> bool:
    """A folded weight's gradient takes passes over the filters, and a norm's over the output.

    Our kernels make one such pass, and a layer in stages several.
    """
    x, _, _, _, gain, _, mean, _ = tensors
    if mean is None or not is_recorded(gain) or extension.backend(x.device) != "cpu":
        return False
    weights, outputs = math.prod(layer.problem.weight), math.prod(layer.problem.output)
    if _backward_engine(layer, True) == "staged":
        return outputs <= 4 * weights
    return weights >= 2**19 and 4 * outputs <= weights


def is_norm_on_torch(layer: direct.Layer, tensors: Tensors, has_own_format: bool) -> bool:
    """Whether the model's own ops would be faster, and as accurate."""
    x, norm = tensors[0], layer.norm
    if layer.conv or not x.is_contiguous():  # A pair shares one Function.
        return False
    if norm.statistics == "none":
        # Our float64 GELU is not vectorised.
        return x.numel() <= _SMALL or (norm.activation == "gelu" and x.dtype == torch.float64)
    # Torch's channels_last group norm loses a small variance at any size.
    is_one_run = norm.statistics != "sample" and x.numel() <= _ONE_RUN * x.shape[3]
    return x.numel() <= _SMALL and (has_own_format or is_one_run) and _has_clear_strides(x)


def _is_safe_on_torch(problem: Problem, has_gradients: bool) -> bool:
    """oneDNN's faults need a stride, and torch's double backward makes one of a dilation."""
    spacing = max(*problem.geometry.stride, *problem.geometry.dilation)
    may_fault = problem.device.type == "cpu" and has_gradients and spacing > 1
    return not (problem.is_empty or may_fault) and aten.takes_as_given(problem)


def _has_clear_strides(x: torch.Tensor) -> bool:
    """Torch can misread the format of a tensor with a dimension of size 1."""
    image = as_nchw(x)
    return min(x.shape[1:]) > 1 and image.stride() == dense_strides(image.shape, True)


def _sums_alike(problem: Problem, has_own_format: bool) -> bool:
    return has_own_format or math.prod(problem.output) <= _ONE_RUN * problem.output[1]


def _backward_engine(layer: _direct.Layer, has_scale: bool) -> str:
    problem = layer.problem._replace(epilogue=epilogue_steps(has_scale, False, False, layer.relu))
    results: Any = "grad_input", "grad_weight"
    return router.choose_fused(results, problem, "auto")
