"""What "auto" runs on the CPU. The thresholds were measured on two cores of AMD's Zen 3 to 5."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch

from .._torch_internals import onednn_takes_bfloat16
from ..loader import cpu_isa
from ..routes import Route
from .chunks import samples_per_chunk
from .onednn import has_onednn, has_onednn_fault
from .problem import Problem, Result

Algorithm = Literal["direct", "winograd", "streamed", "pairs"]
"""How the native engine computes a result, in the order of conv/engine.h."""

_GRAM = Route("gram", "its Gram matrices are smaller than its gradients")
_PER_SAMPLE = Route("native", "torch has no per-sample kernel")
_NO_ONEDNN = Route("native", "oneDNN is off, lacks the dtype, or could get the layer wrong")
_FUSED = Route("native", "after oneDNN, the epilogue would be a pass of its own each way")
_DEPTHWISE = Route("native", "ours are faster on depthwise layers")
_PACKED_DEPTHWISE = Route("aten", "oneDNN reads this depthwise layer in place, and ours cannot")
_NARROW = Route("native", "oneDNN cannot fill its vectors with so few channels")
_BRIEF = Route("native", "setting oneDNN up would take longer than the work")
_BFLOAT16 = Route("aten", "oneDNN multiplies bfloat16 twice as fast")
_PADDED = Route("native", "torch would pad a copy")
_WINOGRAD = Route("native", "Winograd's algorithm saves multiplications")
_DEAD_TAPS = Route("native", "most taps only ever read padding, and ours drops them")
_MOSTLY_PADDING = Route("aten", "oneDNN skips the many products that fall on padding")
_SKIPS_PADDING = Route("native", "ours skips the many products that fall on padding")
_ONE_PRODUCT = Route("aten", "torch runs so small a sample as one product, without oneDNN")
_STREAMED = Route("native", "oneDNN would reorder all the weights, for few products with each")
_LEVEL = Route("aten", "ours would not gain what a node in Python costs")
_UNFOLDED = Route("native", "torch would unfold so small a volume, and not call oneDNN")
_REORDERED = Route("native", "oneDNN would first reorder the tensors")
_WEIGHT_GRADIENT = Route("native", "ours is faster at weight gradients")
_STRIDED = Route("native", "ours is faster at strided input gradients")
_ANY_WEIGHTS = Route("native", "ours is as fast, and need not copy weights to channels_last")
_ONE_CALL = Route("native", "so brief a layer is faster in one call than in stages")
_STRIDED_STAGES = Route("native", "with a stride, oneDNN gains less than the stages cost")
_AVX2 = Route("aten", "with AVX2, torch multiplies so wide a layer a tenth faster")
_LARGE_PATCHES = Route("aten", "torch's gradients of such large patches are one product each")
_DENSE = Route("aten", "oneDNN is at least as fast on this dense layer")


def route(
    result: Result, problem: Problem, algorithm: Callable[[Result, Problem], Algorithm]
) -> Route:
    if result == "norm" and _gram_cost(problem) < 1:
        return _GRAM
    if result in ("per_sample", "norm"):
        return _PER_SAMPLE
    if not _can_use_aten(problem):
        return _NO_ONEDNN
    if cpu_isa() == "avx2" and _loses_with_avx2(result, problem):
        return _AVX2
    if problem.dtype == torch.float64:
        return _float64(result, problem)
    inputs, outputs = problem.group_inputs, problem.group_outputs
    groups, is_bfloat16 = problem.geometry.groups, problem.dtype == torch.bfloat16
    live, useful = tap_shares(problem)
    if live < 0.5:
        return _DEAD_TAPS
    method = algorithm(result, problem)
    if useful < 0.75 and min(inputs, outputs) >= 128 and _work(problem) > 2**23:
        skips = method == "streamed" or (method == "pairs" and useful < 0.5)
        # With scant products, packing the weights is the work, and AVX2 is slow at that.
        is_scant = result == "output" and useful < 0.25 and useful * _pixels(problem) < 48
        skips = skips and not (is_scant and cpu_isa() == "avx2")
        if result != "grad_weight":
            return _SKIPS_PADDING if skips else _MOSTLY_PADDING

    # Only bfloat16's faster products repay the epilogue's passes, and only in a layer that is not
    # limited by memory.
    is_narrow = min(inputs, outputs) <= (16 if problem.taps == 1 else 8)
    is_head = result == "output" and inputs >= 8 * outputs  # Its epilogue has little to pass over.
    has_epilogue = _has_epilogue(problem)
    if has_epilogue and (not is_bfloat16 or (is_narrow and not is_head)):
        return _FUSED
    if (
        has_epilogue
        and result == "output"
        and method == "pairs"
        and (_pixels(problem) <= 1024 or inputs * problem.taps <= 128)
    ):
        return _FUSED
    if groups > 1 and inputs == outputs == 1:
        return _depthwise(result, problem)
    # oneDNN fills a vector with the channels of one group.
    most = 4 if is_bfloat16 and result != "grad_weight" else 8
    if groups > 1 and max(inputs, outputs) <= most:
        return _NARROW
    if is_bfloat16:
        return _bfloat16(result, problem, method)
    return _float32(result, problem, method)


def fused_route(
    results: Sequence[Result], problem: Problem, algorithm: Callable[[Result, Problem], Algorithm]
) -> Route:
    """One engine computes all the results of a pass."""
    each = [route(result, problem, algorithm) for result in results]
    on_aten = next((one for one in each if one.engine == "aten"), None)
    if on_aten is None:
        return each[0]
    if on_aten is _LEVEL or _is_brief_in_stages(problem):
        return _ONE_CALL
    if on_aten is _DENSE:
        return _ANY_WEIGHTS
    gains_much = on_aten is _MOSTLY_PADDING or problem.dtype == torch.float64
    most = 2**26 if problem.dtype == torch.bfloat16 else 2**28
    if problem.is_strided and not gains_much and _work(problem) <= most:
        return _STRIDED_STAGES
    return Route("staged", on_aten.reason)


def engines(result: Result, problem: Problem) -> list[str]:
    """The engines that keep the contract for the problem, in results and in memory."""
    others = {
        "aten": _can_use_aten(problem),
        "gram": result == "norm" and _gram_cost(problem) < 4,
    }
    return ["native", *filter(others.__getitem__, others)]


def fused_engines(problem: Problem) -> list[str]:
    return ["native", "staged"] if _can_use_aten(problem) else ["native"]


def _can_use_aten(problem: Problem) -> bool:
    """In float64, torch multiplies the patch matrix. Without overlaps, that is the input's size."""
    if problem.dtype != torch.float64:
        return _can_use_onednn(problem)
    is_own_matrix = problem.taps == 1 and not problem.is_strided
    is_small = is_own_matrix or samples_per_chunk(8 * math.prod(problem.input), problem.device) > 1
    return has_onednn() and len(problem.input) <= 4 and _has_disjoint_patches(problem) and is_small


def _can_use_onednn(problem: Problem) -> bool:
    """Whether oneDNN runs the problem, and correctly. Without it, torch unfolds the input."""
    dtype = problem.dtype
    takes_dtype = dtype == torch.float32 or (dtype == torch.bfloat16 and onednn_takes_bfloat16())
    is_faulty = has_onednn_fault(problem.input[2:], problem.kernel_size, problem.geometry)
    return has_onednn() and takes_dtype and not is_faulty


def _has_epilogue(problem: Problem) -> bool:
    """A bias alone is none, since oneDNN adds it as it goes."""
    return problem.epilogue not in ((), ("bias",))


def _has_disjoint_patches(problem: Problem) -> bool:
    stride, padding, dilation, groups, _ = problem.geometry
    is_dense = groups == 1 and max(dilation) == 1 and not any(padding)
    return is_dense and tuple(stride) == tuple(problem.kernel_size)


def _loses_with_avx2(result: Result, problem: Problem) -> bool:
    """Whether the sums are so long that no pass which ours saves makes up for its products."""
    inputs, outputs, pixels = problem.group_inputs, problem.group_outputs, _pixels(problem)
    if problem.dtype.itemsize < 4 or problem.geometry.padding_mode != "zeros":
        return False
    if inputs <= 4:  # A patch embedding.
        return outputs >= 256 and problem.taps > 1 and _has_disjoint_patches(problem)
    terms = inputs * problem.taps
    if problem.dtype == torch.float64:
        return terms >= 96 and outputs >= 128 and pixels >= 64 and _work(problem) >= 2**23
    if result != "output" or not problem.channels_last:
        return False
    if problem.is_strided:
        return terms >= 1024 and pixels >= 256
    is_wide = problem.taps == 1 and inputs >= 192 and outputs >= 128
    return is_wide and pixels >= 64 and _work(problem) >= 2**25


def _depthwise(result: Result, problem: Problem) -> Route:
    """Ours packs channels_last input that does not fill float32 vectors, and oneDNN need not."""
    is_bfloat16, channels = problem.dtype == torch.bfloat16, problem.geometry.groups
    is_dilated, is_3x3 = max(problem.geometry.dilation) > 1, tuple(problem.kernel_size) == (3, 3)
    # oneDNN has a fast weight gradient only for 3x3, and no fast gradient at all with a dilation.
    is_level = cpu_isa() != "avx2" or problem.is_strided
    if is_3x3 and is_level and not (is_bfloat16 or is_dilated) and _work(problem) > 2**17:
        # Ours gain by their traffic with memory, and in planes by sliding along rows.
        is_cached = math.prod(problem.input) <= (2**21 if channels <= 128 else 2**20)
        if is_cached if problem.channels_last else math.prod(problem.input[2:]) < 16:
            return _LEVEL
        has_many_planes = channels >= 256 and math.prod(problem.input) <= 2**21
        if result == "output" and problem.is_strided and has_many_planes:
            return _LEVEL
    if not (problem.channels_last and len(problem.weight) == 4 and problem.taps <= 49):
        return _DEPTHWISE
    is_packed = is_bfloat16 or channels % (16 if cpu_isa() == "avx512" else 8) > 0
    if result == "output":
        loses = is_packed or problem.is_strided
    elif result == "grad_input":
        loses = is_packed and not (is_dilated or (is_bfloat16 and problem.is_strided))
    else:
        is_column = problem.kernel_size[1] == 1 and not is_bfloat16
        loses = is_packed and (is_3x3 or is_column) and not is_dilated
    return _PACKED_DEPTHWISE if loses else _DEPTHWISE


def _float64(result: Result, problem: Problem) -> Route:
    """Torch multiplies a patch matrix, which here is no larger than the input."""
    is_small = _pixels(problem) <= 64 and math.prod(problem.weight) <= 2**16
    if problem.taps == 1 and is_small and problem.input[0] <= 8:  # It takes a sample at a time.
        return _ONE_PRODUCT
    return _LARGE_PATCHES if problem.taps >= 256 and result != "output" else _NO_ONEDNN


def _float32(result: Result, problem: Problem, algorithm: Algorithm) -> Route:
    """Both multiply at about the processor's peak, so the rest of the work decides."""
    inputs, outputs, pixels = problem.group_inputs, problem.group_outputs, _pixels(problem)
    batch, weights, work = problem.input[0], math.prod(problem.weight), _work(problem)
    if (outputs <= 4) if result == "output" else (inputs <= 4 and problem.taps > 1):
        return _NARROW
    if problem.geometry.padding_mode != "zeros":
        return _PADDED
    skips_onednn = batch == problem.geometry.groups == 1 and math.prod(problem.input[:4]) <= 20480
    if skips_onednn and len(problem.input) == 5:
        return _UNFOLDED
    if pixels == problem.taps == 1 or (
        skips_onednn and problem.taps <= 9 and 2**18 < work <= 2**23
    ):
        return _ONE_PRODUCT
    if work <= 2**20:
        return _BRIEF
    gains_by_stride = problem.is_strided and problem.geometry.groups == 1
    if problem.channels_last and pixels > 32 and work <= 2**25 and not gains_by_stride:
        return _LEVEL
    is_wide = min(inputs, outputs) >= 128
    is_wide |= cpu_isa() == "avx2" and outputs >= 128 and inputs * problem.taps >= 1024
    if result == "grad_weight":
        return _weight_gradient(problem, algorithm)
    # Winograd's transformed weights must stay in the cache, or serve many pixels.
    if algorithm == "winograd" and inputs * outputs <= 128 * pixels:
        return _WINOGRAD
    # In planes, oneDNN is quick forward on an image, and on a wide 1x1 layer of few samples.
    is_quick = inputs <= 4 or (is_wide and problem.taps == 1 and batch <= 2)
    if result == "output" and is_quick and not problem.channels_last:
        return _DENSE
    if algorithm == "streamed" and (pixels <= 128 or (problem.is_strided and problem.taps > 1)):
        return _STREAMED
    # On few pixels, oneDNN overtakes ours at a smaller weight if the layer is 1x1.
    is_matrix = problem.channels_last and problem.taps == 1 and pixels <= 256
    if result == "grad_input" and problem.is_strided and weights <= 2 ** (18 if is_matrix else 20):
        return _STRIDED
    # Reordering counts if weights serve few pixels, or contiguous features few channels.
    if pixels <= 128 and (problem.channels_last or batch > 2):
        return _REORDERED
    has_long_sums = result != "output" or inputs * problem.taps > 32
    return _REORDERED if has_long_sums and not (problem.channels_last or is_wide) else _DENSE


def _weight_gradient(problem: Problem, algorithm: Algorithm) -> Route:
    """Alone, it must gain more than it costs to part a layer between the engines."""
    if problem.taps == 1 and math.prod(problem.weight) > 2**17 and _pixels(problem) > 128:
        return _DENSE
    is_alone = _float32("grad_input", problem, algorithm).engine == "aten"
    return _LEVEL if is_alone and _work(problem) <= 2**27 else _WEIGHT_GRADIENT


def _bfloat16(result: Result, problem: Problem, algorithm: Algorithm) -> Route:
    """oneDNN multiplies faster, so ours wins only where multiplying is not most of the work."""
    pixels, weights = _pixels(problem), math.prod(problem.weight)
    if _work(problem) <= (2**20 if problem.channels_last else 2**23):
        return _BRIEF
    if not problem.channels_last and weights <= 4096:
        return _REORDERED
    if (
        weights >= 2**16
        and algorithm == "pairs"
        and result != "grad_weight"
        and pixels <= (128 if problem.channels_last else 64)
    ):
        return _STREAMED
    if weights >= 2**16 and result == "grad_weight" and pixels <= 64:
        return _REORDERED
    if result == "output":
        is_narrow = problem.group_outputs <= 4 and not (problem.channels_last and problem.taps == 1)
    else:
        is_image = problem.group_inputs <= 4 and 1 < problem.taps <= 121
        is_narrow = result == "grad_input" and is_image and not problem.channels_last
    return _NARROW if is_narrow else _BFLOAT16


def _work(problem: Problem) -> int:
    """The multiplications of each result."""
    return _pixels(problem) * math.prod(problem.weight)


def _is_brief_in_stages(problem: Problem) -> bool:
    """Whether the stages' calls and passes would take longer than oneDNN could save."""
    terms = problem.group_inputs * problem.taps
    if problem.dtype == torch.bfloat16 and problem.group_inputs == 1:  # Ours packs both ways.
        return _work(problem) <= 2**20
    is_bare_product = problem.taps == 1 and not _has_epilogue(problem)
    if problem.dtype == torch.bfloat16 and is_bare_product and _pixels(problem) >= 2**13:
        return False  # The stages then add only their calls.
    return math.prod(problem.output) * max(terms, 64) <= 2**25


def _pixels(problem: Problem) -> int:
    return problem.output[0] * math.prod(problem.output[2:])


def tap_shares(problem: Problem) -> tuple[float, float]:
    """The share of taps that ever miss the zero padding, and of their products that do."""
    live = useful = 1.0
    stride, padding, dilation, _, mode = problem.geometry
    if mode != "zeros" or problem.is_empty:
        return live, useful
    axes = problem.input[2:], problem.output[2:], problem.kernel_size, stride, padding, dilation
    for size, outputs, taps, step, pad, spacing in zip(*axes, strict=False):
        starts = (pad - tap * spacing for tap in range(taps))
        counts = [min(-(-(at + size) // step), outputs) - max(-(-at // step), 0) for at in starts]
        if counts := [each for each in counts if each > 0]:
            live *= len(counts) / taps
            useful *= sum(counts) / (len(counts) * outputs)
    return live, useful


def _gram_cost(problem: Problem) -> float:
    """The work of norms by Gram matrices over that by gradients, in float32 multiplications.

    The Gram route's other work is counted as extra channels. It needs a dtype wider than its input.
    """
    if problem.dtype == torch.float64:
        return math.inf
    inputs, outputs = problem.group_inputs, problem.group_outputs
    pixels, padded = math.prod(problem.output[2:]), math.prod(problem.padded().input[2:])
    # Zeros pad the products, and are never multiplied.
    multiplied = (
        math.prod(problem.input[2:]) if problem.geometry.padding_mode == "zeros" else padded
    )
    grams = 5 * (multiplied**2 * inputs + padded**2 * 64 + pixels**2 * (outputs + 64))
    overhead = 3e7 / max(problem.output[0] * problem.geometry.groups, 1)
    return (grams + overhead) / max((pixels + 16) * problem.taps * inputs * outputs, 1)
