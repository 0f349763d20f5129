"""Where fusing a layer would cost more than it saves, judged from its shapes and dtype.

Each Function of ours costs 50 to 150 microseconds of Python, and torch's nodes almost none. The
thresholds were measured on two cores of AMD's Zen 5.
"""

import math
from typing import Any

import torch

from gradops_utils import Tensors
from gradops_utils._torch_internals import runs_on_onednn
from gradops_utils.conv import aten, cpu_routes
from gradops_utils.conv.onednn import has_onednn_fault_at_any_order
from gradops_utils.conv.problem import Problem, Result
from gradops_utils.conv.tensors import dense_strides
from gradops_utils.ops import is_recorded

from .. import _direct
from .._kernels import epilogue_steps
from .._native import extension, router
from .._norm import direct
from .._plan import Steps
from .._shapes import as_nchw, as_nhwc

Pass = tuple[list[Result], Problem]

_SMALL = 2**19
"""In elements. Up to here, the passes that we save take less time than our Python does."""

_BRIEF = 2**21
"""In multiplications, likewise."""

_LANES = 16
"""The most channels that a vector holds."""

_ONE_RUN = 64
"""Our kernels add this many terms in one running sum, as torch's channels_last ones add all."""


def steps_on_torch(layer: _direct.Layer, tensors: Tensors, has_own_format: bool) -> Steps | None:
    """The options of `torch.conv2d`, if the model's own ops would be faster, and as accurate."""
    if _suits_torch(layer, tensors, has_own_format) and _is_faster_on_torch(layer, tensors):
        stride, padding, dilation, groups, _ = layer.problem.geometry
        return stride, padding[:2], dilation, groups
    return None


def is_one_pixel(problem: Problem) -> bool:
    """Then the input can take the weight's format without a copy."""
    return problem.taps == math.prod(problem.input[2:]) == 1


def _suits_torch(layer: _direct.Layer, tensors: Tensors, has_own_format: bool) -> bool:
    x, weight, _, _, gain, offset, mean, _ = tensors
    problem = layer.problem
    if problem.is_empty or (gain is not None and mean is None):
        return False
    is_faulty = has_onednn_fault_at_any_order(problem.input, problem.weight, problem.geometry)
    if not aten.takes_as_given(problem) or (x.is_cpu and is_recorded(*tensors) and is_faulty):
        return False
    if not has_own_format:
        # The weight's gradient would change its format, and the norm's would be less accurate.
        has_long_sums = math.prod(problem.output) > _ONE_RUN * problem.output[1]
        if is_recorded(weight) and layer.has_planar_weight and not is_one_pixel(problem):
            return False
        if is_recorded(gain, offset) and has_long_sums:
            return False
    return as_nhwc(weight).is_contiguous()  # Torch would copy another slowly.


def _is_faster_on_torch(layer: _direct.Layer, tensors: Tensors) -> bool:
    x, weight, residual, bias, _, _, mean, _ = tensors
    problem, has_norm, trains = layer.problem, mean is not None, is_recorded(*tensors)
    is_clear = _has_clear_strides(x) and min(problem.output[1:]) > 1
    steps = epilogue_steps(has_norm, has_norm or bias is not None, residual is not None, layer.relu)
    passes: list[Pass] = [(["output"], problem._replace(epilogue=steps))]
    passes += [_backward(layer, has_norm)] if trains else []
    chosen = [router.choose_fused(*each, "auto") for each in passes]
    engines = set(chosen)
    if extension.backend(x.device) != "cpu":
        return is_clear and engines == {"aten"} and not has_norm
    if "native" in engines and chosen != [router.fused_default(*each).engine for each in passes]:
        return False  # Tuning has timed it.

    stride, padding, dilation, groups, _ = problem.geometry
    geometry = stride, padding[:2], dilation, False, (0, 0), groups
    if not (layer.casts or runs_on_onednn(as_nchw(x), weight, None, *geometry)):
        # With no oneDNN to set up, a brief layer is one small product.
        is_brief = _multiplications(problem) <= _BRIEF and not has_norm
        if trains and (problem.taps > 1 or problem.dtype == torch.float64):
            is_small = _multiplications(problem) <= 4 * _BRIEF
            is_brief |= is_small and router.choose("output", problem, "auto") == "aten"
        return is_brief and groups == 1 and (is_clear or is_one_pixel(problem))

    is_norm_slow = has_norm and _leaves_lanes_empty(problem.output[1], math.prod(problem.output))
    if is_norm_slow and (trains or engines == {"staged"}):
        return False
    if is_clear and _loses_to_onednn(problem, has_norm, trains):
        return True
    if engines == {"native"} and _keeps_up_with_onednn(problem, has_norm, trains):
        return False
    results: Any = ("output", "grad_input", "grad_weight") if trains else ("output",)
    onednn_wins = all(router.choose(result, problem, "auto") == "aten" for result in results)
    if not (is_clear and (onednn_wins or engines == {"staged"})):
        return False
    # oneDNN adds the bias itself, and a ReLU in place is one pass, like our epilogue.
    saves_little = math.prod(problem.output) <= _SMALL or not (has_norm or residual is not None)
    # In inference, the pass that our own kernel saves does not make up for its slower products.
    return saves_little or not (trains or "staged" in engines)


def _loses_to_onednn(problem: Problem, has_norm: bool, trains: bool) -> bool:
    """Whether the products outweigh all that follows them, and oneDNN's are faster."""
    inputs, outputs = problem.group_inputs, problem.group_outputs
    elements = math.prod(problem.output)
    if inputs == 1:  # Ours packs channels that fill no vector.
        return not trains and problem.input[1] < _LANES
    if problem.dtype == torch.bfloat16 and trains:
        is_narrow = min(problem.input[1], problem.output[1]) <= _LANES
        return has_norm and not is_narrow and _multiplications(problem) >= 8 * _BRIEF
    if problem.dtype == torch.bfloat16:
        return elements >= 2**15 and outputs < 512 and inputs * problem.taps >= outputs
    if router.choose("output", problem, "auto") != "aten" and problem.geometry.groups == 1:
        return False
    terms = inputs * problem.taps
    if terms >= 128 and cpu_routes.tap_shares(problem)[1] < 0.95:  # oneDNN skips the padding.
        return not trains or math.prod(problem.weight) >= 2**16
    return not trains and terms >= 384 and elements < _SMALL


def _keeps_up_with_onednn(problem: Problem, has_norm: bool, trains: bool) -> bool:
    """Whether the passes that our kernels save outweigh oneDNN's faster products."""
    if problem.group_inputs == 1 and problem.is_strided and not trains:
        return False
    if problem.dtype == torch.float32:
        return has_norm or not trains or _multiplications(problem) > 32 * _BRIEF
    is_narrow = min(problem.input[1], problem.output[1]) <= 32
    return has_norm and (is_narrow or not trains or _multiplications(problem) < 8 * _BRIEF)


def _leaves_lanes_empty(channels: int, elements: int) -> bool:
    """Torch's channels_last norms are much slower on channels that fill no whole vectors."""
    return channels % _LANES > 0 and elements >= max(2**15, 512 * channels)


def _multiplications(problem: Problem) -> int:
    return math.prod(problem.output) * problem.group_inputs * problem.taps


def keeps_norm_apart(layer: _direct.Layer, tensors: Tensors) -> bool:
    """A folded weight's gradient takes passes over the filters, and a norm's over the output.

    Our kernels make one such pass, and a layer in stages several.
    """
    x, _, _, _, gain, _, mean, _ = tensors
    if mean is None or not is_recorded(gain) or extension.backend(x.device) != "cpu":
        return False
    weights, outputs = math.prod(layer.problem.weight), math.prod(layer.problem.output)
    if router.choose_fused(*_backward(layer, True), "auto") == "staged":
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
    # Torch's channels_last group norm takes ten times as long in 16 bits.
    is_slow = norm.statistics == "sample" and x.itemsize == 2 and x.numel() >= 2**14
    if is_slow or (is_recorded(*tensors) and _leaves_lanes_empty(x.shape[3], x.numel())):
        return False
    # Torch's channels_last group norm loses a small variance at any size.
    is_one_run = norm.statistics != "sample" and x.numel() <= _ONE_RUN * x.shape[3]
    return x.numel() <= _SMALL and (has_own_format or is_one_run) and _has_clear_strides(x)


def _has_clear_strides(x: torch.Tensor) -> bool:
    """Torch can misread the format of a tensor with a dimension of size 1."""
    image = as_nchw(x)
    return min(x.shape[1:]) > 1 and image.stride() == dense_strides(image.shape, True)


def _backward(layer: _direct.Layer, has_scale: bool) -> Pass:
    problem = layer.problem._replace(epilogue=epilogue_steps(has_scale, False, False, layer.relu))
    return ["grad_input", "grad_weight"], problem
