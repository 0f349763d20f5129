"""A layer with lengths or resets, on a recurrence that has neither: torch's op, or ONNX's.

Nothing here reads a size as a number, so a traced graph serves every batch and length.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from . import _fallback
from ._checks import check_steps
from ._stack import Stack, Values
from .reference import choose, live_steps

OPS: dict[str, Any] = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}

Recur = Callable[[Stack], Values]


def on_torchs_op(layer: Stack) -> Values:
    if type(layer.lengths) is Tensor and not layer.lengths.is_meta:
        check_steps(layer.replace(lengths=layer.lengths.cpu(), resets=None))
    if layer.input.is_meta:  # Packing needs values, so every step counts.
        return torchs_op(layer.replace(lengths=None, resets=None))
    return lower(layer, torchs_op) if layer.input.numel() else _fallback.results(layer)


def lower(layer: Stack, recur: Recur) -> Values:
    """Runs one layer of padded input on `recur`, which takes no lengths or positive ones."""
    if layer.resets is not None:
        return _by_episodes(layer, recur)
    return recur(layer) if layer.lengths is None else _with_lengths(layer, recur)


def _with_lengths(layer: Stack, recur: Recur) -> Values:
    """Gives each empty sequence one step of zeros, and discards its results."""
    live = live_steps(layer.input, layer.lengths)
    input, lengths = torch.where(live, layer.input, 0), layer.lengths.clamp(min=1)
    output, h, c = recur(layer.replace(input=input, lengths=lengths))
    return Values(torch.where(live, output, 0), *choose(live[:1], (h, c), (layer.h, layer.c)))


def _by_episodes(layer: Stack, recur: Recur) -> Values:
    """Cuts each sequence at its resets, and runs all the episodes as one batch."""
    live = live_steps(layer.input, layer.lengths).squeeze(2).t()
    resets = layer.resets.t() & live  # type: ignore[union-attr]
    times = torch.arange(live.shape[1], device=live.device)
    starts = resets | (times == 0)
    rows, firsts = starts.nonzero().unbind(1)
    episodes = starts.flatten().long().cumsum(0).view_as(starts) - 1
    lengths = torch.zeros_like(rows).scatter_add(0, episodes.flatten(), live.flatten().long())

    longest: Any = lengths.max().clamp(min=1)
    steps = torch.arange(longest, device=live.device).unsqueeze(1)
    input = layer.input[torch.minimum(firsts + steps, times[-1]), rows]
    state = layer.h[:, rows], None if layer.c is None else layer.c[:, rows]
    h, c = choose(resets[rows, firsts].unsqueeze(1), (0, 0), state)
    batch = layer.replace(input=input, h=h, c=c, lengths=lengths, resets=None)
    output, h, c = _with_lengths(batch, recur)

    places, lasts = torch.where(live, times - firsts[episodes], 0), episodes[:, -1]
    output = torch.where(live.t().unsqueeze(2), output[places.t(), episodes.t()], 0)
    return Values(output, h[:, lasts], None if c is None else c[:, lasts])


def torchs_op(layer: Stack, layers: int = 1, dropout: float = 0.0) -> Values:
    """It also takes several layers, and packed input, but no resets or empty sequences."""
    op, has_bias = OPS[layer.cell], len(layer.weights) > 3 * layer.directions * layers
    # Always in training, without which cuDNN has no backward pass.
    settings = list(layer.weights), has_bias, layers, dropout, True, layer.bidirectional
    state = [layer.h] if layer.c is None else [layer.h, layer.c]
    if layer.batch_sizes is not None:
        hx = state[0] if layer.c is None else state
        output, *state = op(layer.input, layer.batch_sizes, hx, *settings)
    elif layer.lengths is None:
        output, *state = op(layer.input, state[0] if layer.c is None else state, *settings, False)
    else:
        packed: Any = pack_padded_sequence(layer.input, layer.lengths.cpu(), enforce_sorted=False)
        state = [part.index_select(1, packed.sorted_indices) for part in state]
        hx = state[0] if layer.c is None else state
        data, *state = op(packed.data, packed.batch_sizes, hx, *settings)
        steps = layer.input.shape[0]
        output, _ = pad_packed_sequence(PackedSequence(data, *packed[1:]), total_length=steps)
        state = [part.index_select(1, packed.unsorted_indices) for part in state]
    return Values(output, state[0], None if layer.c is None else state[1])
