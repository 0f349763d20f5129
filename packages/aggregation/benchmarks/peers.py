"""The ops in stock torch, the two ways that people write them, with reflect padding k // 2."""

import torch
import torch.nn.functional as F
from torch import Tensor


def aggregation_unfold(input: Tensor, weight: Tensor, k: int, stride: int) -> Tensor:
    batch, channels, height, width = input.shape
    taps = windows_unfold(input, k, stride).unflatten(1, (-1, weight.shape[1]))
    size = (height - 1) // stride + 1, (width - 1) // stride + 1
    return (taps * weight.unsqueeze(1)).sum(3).reshape(batch, channels, *size)


def aggregation_shift(input: Tensor, weight: Tensor, k: int, stride: int) -> Tensor:
    taps = [tap.unflatten(1, (-1, weight.shape[1])) for tap in _shifts(input, k, stride)]
    weights = weight.unflatten(3, taps[0].shape[-2:]).unsqueeze(1).unbind(3)
    output = taps[0] * weights[0]
    for tap, tap_weight in zip(taps[1:], weights[1:], strict=True):
        output = torch.addcmul(output, tap, tap_weight)
    return output.flatten(1, 2)


def subtraction2_unfold(input1: Tensor, input2: Tensor, k: int, stride: int) -> Tensor:
    return _centre(input1, stride) - windows_unfold(input2, k, stride)


def subtraction2_shift(input1: Tensor, input2: Tensor, k: int, stride: int) -> Tensor:
    return _centre(input1, stride) - windows_shift(input2, k, stride)


def windows_unfold(input: Tensor, k: int, stride: int) -> Tensor:
    return F.unfold(_pad(input, k), k, stride=stride).unflatten(1, (-1, k * k))


def windows_shift(input: Tensor, k: int, stride: int) -> Tensor:
    return torch.stack(_shifts(input, k, stride), 2).flatten(3)


def _pad(input: Tensor, k: int) -> Tensor:
    return F.pad(input, [k // 2] * 4, "reflect")


def _shifts(input: Tensor, k: int, stride: int) -> list[Tensor]:
    padded, (height, width) = _pad(input, k), input.shape[2:]
    return [
        padded[:, :, i : i + height : stride, j : j + width : stride]
        for i in range(k)
        for j in range(k)
    ]


def _centre(input: Tensor, stride: int) -> Tensor:
    return input[:, :, ::stride, ::stride].flatten(2).unsqueeze(2)
