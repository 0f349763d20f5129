"""The specification, in plain torch. It holds every tap of every pixel: slow, and large."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gradops_utils.arguments import IntOrPair

from ._window import PadMode, Window, make_window

__all__ = ["aggregation", "subtraction", "subtraction2"]


def aggregation(
    input: Tensor,
    weight: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    pad_mode: PadMode = 1,
) -> Tensor:
    window = make_window(kernel_size, stride, padding, dilation, pad_mode)
    taps = _by_group(_gather(_widen(input), window), weight.shape[1])
    output = (taps * weight.unsqueeze(1)).sum(3).flatten(1, 2)
    return output.unflatten(2, window.output_size(input.shape[2:])).to(input.dtype)


def subtraction(
    input: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    pad_mode: PadMode = 1,
) -> Tensor:
    wide = _widen(input)
    output = subtraction2(wide, wide, kernel_size, stride, padding, dilation, pad_mode)
    return output.to(input.dtype)


def subtraction2(
    input1: Tensor,
    input2: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    pad_mode: PadMode = 1,
) -> Tensor:
    window = make_window(kernel_size, stride, padding, dilation, pad_mode)
    centre = _gather(_widen(input1), window).narrow(2, window.centre(), 1)
    return (centre - _gather(_widen(input2), window)).to(input1.dtype)


# The transposes, in the accumulator's dtype. They serve as backward ops on devices without kernels.


def _aggregation_grad_input(
    grad_output: Tensor, weight: Tensor, size: list[int], window: Window
) -> Tensor:
    grad = _by_group(_widen(grad_output).flatten(2).unsqueeze(2), weight.shape[1])
    return _scatter((grad * weight.unsqueeze(1)).flatten(1, 2), size, window)


def _aggregation_grad_weight(
    grad_output: Tensor, input: Tensor, groups: int, window: Window
) -> Tensor:
    products = _widen(grad_output).flatten(2).unsqueeze(2) * _gather(_widen(input), window)
    return _by_group(products, groups).sum(1)


def _subtraction2_grad_input1(grad_output: Tensor, size: list[int], window: Window) -> Tensor:
    grad = _widen(grad_output)
    taps = torch.zeros_like(grad)
    taps[:, :, window.centre()] = grad.sum(2)
    return _scatter(taps, size, window)


def _subtraction2_grad_input2(grad_output: Tensor, size: list[int], window: Window) -> Tensor:
    return -_scatter(_widen(grad_output), size, window)


def _gather(features: Tensor, window: Window) -> Tensor:
    """(N, C, H, W) to (N, C, K, L): what each tap of each output pixel reads."""
    (kh, kw), (sh, sw), (ph, pw), (dh, dw), mode = window
    # The channels join the batch, the one dimension that F.pad allows to be empty.
    planes = features.flatten(0, 1).unsqueeze(1)
    padded = F.pad(planes, (pw, pw, ph, ph), "constant" if mode == "zeros" else mode)[:, 0]
    windows = padded.unfold(1, (kh - 1) * dh + 1, sh).unfold(2, (kw - 1) * dw + 1, sw)
    taps = windows[..., ::dh, ::dw].permute(0, 3, 4, 1, 2).flatten(3).flatten(1, 2)
    return taps.reshape(*features.shape[:2], *taps.shape[1:])


def _scatter(taps: Tensor, size: list[int], window: Window) -> Tensor:
    """The transpose of `_gather`."""
    # Pixels are numbered from 1, so zero padding lands in a slot of its own.
    pixels = size[0] * size[1]
    numbers = torch.arange(1, pixels + 1, dtype=torch.float64, device="cpu").view(1, 1, *size)
    index = _gather(numbers, window).flatten().long()
    return _sum_by_index(taps.flatten(2), index, pixels + 1)[:, :, 1:].unflatten(2, size)


def _sum_by_index(terms: Tensor, index: Tensor, count: int) -> Tensor:
    """`index_add` on dimension 2, in runs of 64 like the kernels: one running sum would drift."""
    place = index.argsort(stable=True).argsort()
    run, runs = index + place // 64, count + len(index) // 64
    owner = index.new_zeros(runs).scatter_(0, run, index)
    for into, size in (run, runs), (owner, count):
        terms = terms.new_zeros(*terms.shape[:2], size).index_add_(2, into.to(terms.device), terms)
    return terms


def _by_group(taps: Tensor, groups: int) -> Tensor:
    """(N, C, ...) to (N, C / G, G, ...), where channel c is in group c mod G."""
    return taps.unflatten(1, (taps.shape[1] // max(groups, 1), groups))


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
