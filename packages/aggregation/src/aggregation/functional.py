"""The public functions: each checks its arguments, follows autocast, and calls its op.

Geometry is an int, or one for each dimension of the map. The output map follows the convolution
formula, and has L pixels; a window has K taps, in row-major order. Along a dimension, tap i of
output h reads the input at h * stride - padding + i * dilation. `pad_mode` is 0 or "zeros", 1 or
"reflect", "replicate" or "circular", as in `F.pad`, or "shift", which moves border windows inward.

A weight has the features' dtype, or is float32 beside 16-bit features. Features come out in the
input's memory format and dtype, or in autocast's dtype while it is on.
"""

from math import prod

from torch import Tensor

from gradops_utils.arguments import alike, autocast, check_tensor

from . import _checks, _dispatch
from ._window import (
    IntOrSizes,
    PadMode,
    make_window,
    positive,
    subtraction_window,
    upsampling_window,
)

__all__ = [
    "aggregation",
    "aggregation_refpad",
    "aggregation_zeropad",
    "carafe",
    "convex_upsample",
    "correlation",
    "involution",
    "subtraction",
    "subtraction2",
    "subtraction2_refpad",
    "subtraction2_zeropad",
    "subtraction_refpad",
    "subtraction_zeropad",
]


def aggregation(
    input: Tensor,
    weight: Tensor,
    kernel_size: IntOrSizes = 3,
    stride: IntOrSizes = 1,
    padding: IntOrSizes = 0,
    dilation: IntOrSizes = 1,
    pad_mode: PadMode = 1,
    *,
    share: str = "modulo",
    softmax: bool = False,
) -> Tensor:
    """Filters each pixel with its own kernel: y[c] = sum over t of weight[g(c), t] * x[c, tap t].

    Args:
        input: (N, C, W), (N, C, H, W) or (N, C, D, H, W).
        weight: (N, Cw, K, L), where Cw divides C.
        share: "modulo" for g(c) = c % Cw, or "block" for g(c) = c // (C // Cw).
        softmax: whether the weights are logits, to be normalised over the taps. Minus infinity
            masks a tap, and a pixel whose taps are all masked gives zero.

    Returns:
        (N, C, *output map).
    """
    dims = _checks.dims_of(input, "input")
    window = make_window(dims, kernel_size, stride, padding, dilation, pad_mode, share)
    batch, channels, *size = input.shape
    pixels = prod(window.fit(size))
    check_tensor(weight, "weight", ("N", "Cw", "K", "L"))
    expected = batch, weight.shape[1], window.taps(), pixels
    _checks.shape(weight, "weight", "N, Cw, K, L", expected, window)
    _checks.groups(weight.shape[1], "weight's Cw", channels)
    input = autocast(input)
    weight = _checks.weight(weight, "weight", input, "input")
    return _dispatch.aggregate(input, weight, window, softmax)


def correlation(
    query: Tensor,
    key: Tensor,
    kernel_size: IntOrSizes = 3,
    stride: IntOrSizes = 1,
    padding: IntOrSizes = 0,
    dilation: IntOrSizes = 1,
    pad_mode: PadMode = "reflect",
    *,
    groups: int = 1,
    share: str = "modulo",
) -> Tensor:
    """Scores each pixel against its window: y[g, t] = sum over c in g of query[c] * key[c, tap t].

    Args:
        query: (N, C, *output map).
        key: (N, C, W), (N, C, H, W) or (N, C, D, H, W).
        groups: divides C. `share` assigns the channels, as in `aggregation`.

    Returns:
        (N, groups, K, L), contiguous: a weight for `aggregation`. It is not scaled.
    """
    check_tensor(query, "query")
    dims = _checks.dims_of(key, "key")
    window = make_window(dims, kernel_size, stride, padding, dilation, pad_mode, share)
    batch, channels, *size = key.shape
    expected = batch, channels, *window.fit(size)
    _checks.shape(query, "query", "N, C, *output map", expected, window)
    groups = positive(groups, "groups")
    _checks.groups(groups, "groups", channels)
    query = autocast(query)
    return _dispatch.correlate(query, alike(key, "key", query, "query"), groups, window)


def involution(
    input: Tensor,
    weight: Tensor,
    stride: IntOrSizes = 1,
    padding: IntOrSizes = 0,
    dilation: IntOrSizes = 1,
) -> Tensor:
    """`aggregation` with block sharing and zero padding.

    Args:
        input: (N, C, H, W).
        weight: (N, G, kh, kw, Ho, Wo), where G divides C.

    Returns:
        (N, C, Ho, Wo).
    """
    check_tensor(weight, "weight", ("N", "G", "kh", "kw", "Ho", "Wo"))
    window = make_window(2, weight.shape[2:4], stride, padding, dilation, "zeros", "block")
    input, size = _checks.planar(input, "input", window)
    expected = input.shape[0], *weight.shape[1:4], *size
    _checks.shape(weight, "weight", "N, G, kh, kw, Ho, Wo", expected, window)
    _checks.groups(weight.shape[1], "weight's G", input.shape[1])
    weight = _checks.weight(weight, "weight", input, "input")
    taps = weight.reshape(*expected[:2], window.taps(), prod(size))
    return _dispatch.aggregate(input, taps, window)


def carafe(
    features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> Tensor:
    """Upsamples by s. Output (y, x) weighs the zero-padded window centred on (y // s, x // s).

    Args:
        features: (N, C, H, W).
        masks: (N, G * k * k, s * H, s * W), already normalised. Channel g * k * k + t is tap t of
            the g-th block of channels.
        kernel_size: k, which is odd.
        group_size: G, the number of groups. It divides C.

    Returns:
        (N, C, s * H, s * W).
    """
    window = upsampling_window(kernel_size, scale_factor, phases_first=False)
    features, size = _checks.planar(features, "features", window)
    groups = positive(group_size, "group_size")
    _checks.groups(groups, "group_size", features.shape[1])
    check_tensor(masks, "masks", ("N", "G * k * k", "s * H", "s * W"))
    expected = features.shape[0], groups * window.taps(), *size
    _checks.shape(masks, "masks", "N, G * k * k, s * H, s * W", expected, window)
    masks = _checks.weight(masks, "masks", features, "features")
    weight = masks.reshape(features.shape[0], groups, window.taps(), prod(size))
    return _dispatch.aggregate(features, weight, window)


def convex_upsample(input: Tensor, mask: Tensor, scale_factor: int) -> Tensor:
    """RAFT's upsampling: each output is a convex combination of a zero-padded 3x3 window.

    Args:
        input: (N, C, H, W). A flow field is not rescaled: pass s * flow.
        mask: (N, 9 * s * s, H, W) logits, whose channels are (9, s, s).

    Returns:
        (N, C, s * H, s * W).
    """
    window = upsampling_window(3, scale_factor, phases_first=True)
    input, size = _checks.planar(input, "input", window)
    check_tensor(mask, "mask", ("N", "9 * s * s", "H", "W"))
    expected = input.shape[0], 9 * window.scale**2, *input.shape[2:]
    _checks.shape(mask, "mask", "N, 9 * s * s, H, W", expected, window)
    mask = _checks.weight(mask, "mask", input, "input")
    logits = mask.reshape(input.shape[0], 1, 9, prod(size))
    return _dispatch.aggregate(input, logits, window, softmax=True)


def subtraction(
    input: Tensor,
    kernel_size: IntOrSizes = 3,
    stride: IntOrSizes = 1,
    padding: IntOrSizes = 0,
    dilation: IntOrSizes = 1,
    pad_mode: PadMode = 1,
) -> Tensor:
    """Each window's centre, tap ((kh - 1) // 2, (kw - 1) // 2), minus each of its taps.

    Args:
        input: (N, C, H, W).

    Returns:
        (N, C, K, L).
    """
    window = subtraction_window(kernel_size, stride, padding, dilation, pad_mode)
    input, _ = _checks.planar(input, "input", window)
    return _dispatch.subtract(input, None, window)


def subtraction2(
    input1: Tensor,
    input2: Tensor,
    kernel_size: IntOrSizes = 3,
    stride: IntOrSizes = 1,
    padding: IntOrSizes = 0,
    dilation: IntOrSizes = 1,
    pad_mode: PadMode = 1,
) -> Tensor:
    """`subtraction` with the centre from `input1`, and the taps from `input2`.

    Args:
        input1: (N, C, H, W).
        input2: the same shape, dtype and device.

    Returns:
        (N, C, K, L), in input1's memory format.
    """
    window = subtraction_window(kernel_size, stride, padding, dilation, pad_mode)
    input1, _ = _checks.planar(input1, "input1", window)
    return _dispatch.subtract(input1, _checks.second_features(input2, input1), window)


def aggregation_zeropad(
    input: Tensor,
    weight: Tensor,
    kernel_size: IntOrSizes = 3,
    stride: IntOrSizes = 1,
    padding: IntOrSizes = 0,
    dilation: IntOrSizes = 1,
) -> Tensor:
    """`aggregation` with zero padding."""
    return aggregation(input, weight, kernel_size, stride, padding, dilation, "zeros")


def aggregation_refpad(
    input: Tensor,
    weight: Tensor,
    kernel_size: IntOrSizes = 3,
    stride: IntOrSizes = 1,
    padding: IntOrSizes = 0,
    dilation: IntOrSizes = 1,
) -> Tensor:
    """`aggregation` with reflect padding."""
    return aggregation(input, weight, kernel_size, stride, padding, dilation, "reflect")


def subtraction_zeropad(
    input: Tensor,
    kernel_size: IntOrSizes = 3,
    stride: IntOrSizes = 1,
    padding: IntOrSizes = 0,
    dilation: IntOrSizes = 1,
) -> Tensor:
    """`subtraction` with zero padding."""
    return subtraction(input, kernel_size, stride, padding, dilation, "zeros")


def subtraction_refpad(
    input: Tensor,
    kernel_size: IntOrSizes = 3,
    stride: IntOrSizes = 1,
    padding: IntOrSizes = 0,
    dilation: IntOrSizes = 1,
) -> Tensor:
    """`subtraction` with reflect padding."""
    return subtraction(input, kernel_size, stride, padding, dilation, "reflect")


def subtraction2_zeropad(
    input1: Tensor,
    input2: Tensor,
    kernel_size: IntOrSizes = 3,
    stride: IntOrSizes = 1,
    padding: IntOrSizes = 0,
    dilation: IntOrSizes = 1,
) -> Tensor:
    """`subtraction2` with zero padding."""
    return subtraction2(input1, input2, kernel_size, stride, padding, dilation, "zeros")


def subtraction2_refpad(
    input1: Tensor,
    input2: Tensor,
    kernel_size: IntOrSizes = 3,
    stride: IntOrSizes = 1,
    padding: IntOrSizes = 0,
    dilation: IntOrSizes = 1,
) -> Tensor:
    """`subtraction2` with reflect padding."""
    return subtraction2(input1, input2, kernel_size, stride, padding, dilation, "reflect")
