"""A causal convolution and its derivatives in torch's ops, a tap at a time.

They serve forward mode and higher orders, devices without kernels, and tools that know only torch.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradops_utils import Gradients, Needs, Tensors
from gradops_utils.arguments import accumulator_dtype
from gradops_utils.conv.aten import Optional
from gradops_utils.conv.tensors import channel_sums

from .._standard import known_shape


class Setup(NamedTuple):
    """What the ops take after their tensors."""

    dilation: int
    silu: bool
    channels_last: bool
    """Whether the output, and the gradient of x, have their channels innermost."""


class Taps:
    """The taps over `like`, which has the shape of x. Results are in its accumulator's dtype."""

    def __init__(self, like: Tensor, seq_idx: Optional, width: int, dilation: int) -> None:
        self.span, self.dtype = (width - 1) * dilation, accumulator_dtype(like)
        self._lags = [self.span - tap * dilation for tap in range(width)]
        self._seq_idx = seq_idx
        self._runs = None if seq_idx is None else _number_runs(seq_idx, self.span)

    def convolve(self, x: Tensor, states: Optional, weight: Tensor) -> Tensor:
        terms = zip(self._columns(weight), self._inputs(x, states), strict=True)
        return reduce(torch.add, (column * input for column, input in terms))

    def preactivation(self, x: Tensor, states: Optional, weight: Tensor, bias: Optional) -> Tensor:
        z = self.convolve(x, states, weight)
        return z if bias is None else z + bias.to(self.dtype).unsqueeze(1)

    def grad_history(self, grad: Tensor, weight: Tensor) -> Tensor:
        """The gradient of the states and of x, joined in time."""
        terms = (
            F.pad(self._within_sequence(column * grad, lag), (self.span - lag, lag))
            for column, lag in zip(self._columns(weight), self._lags, strict=True)
        )
        return reduce(torch.add, terms)

    def grad_weight(self, grad: Tensor, x: Tensor, states: Optional) -> Tensor:
        return torch.stack([channel_sums(grad * each, (2,)) for each in self._inputs(x, states)], 1)

    def without_padding(self, values: Tensor) -> Tensor:
        return values if self._seq_idx is None else values.where(self._seq_idx[:, None] >= 0, 0)

    def _columns(self, weight: Tensor) -> Tensors:
        return weight.to(self.dtype).unsqueeze(2).unbind(1)

    def _inputs(self, x: Tensor, states: Optional) -> Iterator[Tensor]:
        history = _history(x, states, self.span).to(self.dtype)
        return (self._within_sequence(self._lagged(history, lag), lag) for lag in self._lags)

    def _lagged(self, history: Tensor, lag: int) -> Tensor:
        return history[:, :, self.span - lag : -lag or None]

    def _within_sequence(self, values: Tensor, lag: int) -> Tensor:
        """Zeroes the steps that are padding, or whose sequence began less than `lag` steps ago."""
        if self._runs is None:
            return values
        is_same = self._lagged(self._runs, lag) == self._lagged(self._runs, 0)
        return self.without_padding(values).where(is_same, 0)


def output(tensors: Tensors, setup: Setup) -> Tensor:
    x, weight, bias, states, seq_idx = tensors
    taps = Taps(x, seq_idx, int(known_shape(weight)[1]), setup.dilation)
    z = taps.preactivation(x, states, weight, bias)
    return in_layout(taps.without_padding(F.silu(z) if setup.silu else z).to(x.dtype), setup)


def tangent(tensors: Tensors, tangents: Tensors, setup: Setup) -> Tensor:
    (x, weight, bias, states, seq_idx), (dx, dw, db, dstates, _) = tensors, tangents
    taps = Taps(x, seq_idx, weight.shape[1], setup.dilation)
    dz = torch.zeros_like(x, dtype=taps.dtype)
    if dx is not None or dstates is not None:
        dz = taps.convolve(torch.zeros_like(x) if dx is None else dx, dstates, weight)
    if dw is not None:
        dz = dz + taps.convolve(x, states, dw)
    if db is not None:
        dz = dz + db.unsqueeze(1)
    if setup.silu:
        dz = dz * _silu_slope(taps.preactivation(x, states, weight, bias))
    return in_layout(taps.without_padding(dz).to(x.dtype), setup)


def gradients(
    grad: Tensor, tensors: Tensors, setup: Setup, width: int, dtype: torch.dtype, needs: Needs
) -> Gradients:
    """Those of x, the weight, the bias and the states. `dtype` is the weight's."""
    x, weight, bias, states, seq_idx = tensors
    taps = Taps(grad, seq_idx, width, setup.dilation)
    dz = grad.to(taps.dtype)
    if setup.silu:
        dz = dz * _silu_slope(taps.preactivation(x, states, weight, bias))
    dz = taps.without_padding(dz)
    history = taps.grad_history(dz, weight).to(grad.dtype) if needs[0] or needs[3] else grad
    return (
        in_layout(history[:, :, taps.span :].clone(), setup) if needs[0] else None,
        taps.grad_weight(dz, x, states).to(dtype) if needs[1] else None,
        channel_sums(dz, (2,)).to(dtype) if needs[2] else None,
        _own_copy(history[:, :, : taps.span]) if needs[3] else None,
    )


def final_states(x: Tensor, states: Optional, seq_idx: Optional, span: int) -> Tensor:
    """The last `span` steps of the states and x, with zeros before the last sequence."""
    if span == 0:
        return _own_copy(x[:, :, :0])
    last = _history(x[:, :, -span:], states, span)[:, :, -span:]
    return _own_copy(_of_last_sequence(last, seq_idx))


def grad_of_last_steps(grad_final: Tensor, seq_idx: Optional, length: int) -> tuple[Tensor, Tensor]:
    """What the final states pass back to the initial ones, and to the last steps of x."""
    span = grad_final.shape[2]
    history = F.pad(_of_last_sequence(grad_final, seq_idx), (torch.sym_min(length, span), 0))
    return history[:, :, :span], history[:, :, span:]


def in_layout(features: Tensor, setup: Setup) -> Tensor:
    if setup.channels_last:
        return features.transpose(1, 2).contiguous().transpose(1, 2)
    return features.contiguous()


def _own_copy(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)


def _history(x: Tensor, states: Optional, span: int) -> Tensor:
    return F.pad(x, (span, 0)) if states is None else torch.cat([states, x], 2)


def _number_runs(seq_idx: Tensor, span: int) -> Tensor:
    """Numbers each run of equal ids, as (B, 1, span + L). The states belong to the first."""
    before = torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)
    return F.pad((seq_idx != before).long().cumsum(1), (span, 0)).unsqueeze(1)


def _of_last_sequence(last: Tensor, seq_idx: Optional) -> Tensor:
    span = known_shape(last)[2]
    if seq_idx is None or span == 0 or known_shape(seq_idx)[1] == 0:
        return last
    runs = _number_runs(seq_idx[:, -span:], span)[:, :, -span:]
    return last.where((runs == runs[:, :, -1:]) & (seq_idx[:, None, -1:] >= 0), 0)


def _silu_slope(z: Tensor) -> Tensor:
    return z.sigmoid() * (1 + z * (-z).sigmoid())
