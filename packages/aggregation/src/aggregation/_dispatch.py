"""From checked arguments to an op, or while a model is exported to ONNX, to plain torch."""

import torch
from torch import Tensor

from gradops_utils.arguments import is_channels_last

from . import _ops, _plain
from ._window import Window


def aggregate(input: Tensor, weight: Tensor, window: Window, softmax: bool = False) -> Tensor:
    if _exports_onnx():
        weight = _plain.softmax(weight) if softmax else weight
        return _plain.aggregate(input, weight, window).to(input.dtype)
    op = _ops.softmax_aggregate if softmax else _ops.aggregate
    return op(input, weight, *window, is_channels_last(input))


def correlate(query: Tensor, key: Tensor, groups: int, window: Window) -> Tensor:
    if _exports_onnx():
        return _plain.correlate(query, key, groups, window).to(query.dtype)
    return _ops.correlate(query, key, groups, query.dtype, *window)


def subtract(input1: Tensor, input2: Tensor | None, window: Window) -> Tensor:
    if _exports_onnx():
        taps = input1 if input2 is None else input2
        return _plain.subtract(input1, taps, window).to(input1.dtype)
    tail = *window.geometry(), is_channels_last(input1)
    if input2 is None:
        return _ops.subtraction(input1, *tail)
    return _ops.subtraction2(input1, input2, *tail)


def _exports_onnx() -> bool:
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    # `torch.onnx` is slow to import, so it is asked last.
    return (is_traced or torch.compiler.is_exporting()) and torch.onnx.is_in_onnx_export()
