"""Recurrent layers in the forms that tests want: for other tools, and for the contract suite.

That suite's ops are functions of tensors, batch first. The one result is (B, T + states, F): the
output, and then each final state, padded with zeros. Where cuDNN does not serve the device, the
engine "cudnn" stands for "auto".
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnn_rnn
from cudnn_rnn import _cudnn, reference
from cudnn_rnn._call import Call
from support.twins import KINDS, twins

each_way = pytest.mark.parametrize("way", ["converted", "constructed"])


def twins_by(kind, engine="auto", way="converted", **options):
    """`twins`, of which ours is converted, or constructed from our class."""
    ours, theirs = twins(kind, engine, **options)
    if way == "constructed":
        name, own = KINDS[kind]
        sizes = theirs.input_size, theirs.hidden_size
        ours = getattr(cudnn_rnn, name)(*sizes, **own | options, engine=engine).double()
        ours.load_state_dict(theirs.state_dict())
    return ours, theirs


class Holder(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, hx=None, lengths=None, resets=None):
        if lengths is None and resets is None:
            return self.layer(x, hx)
        return self.layer(x, hx, lengths=lengths, resets=resets)


def schedule(steps, batch, form):
    """The keywords for "lengths", "resets", "both" or "dense". Some lengths are 0, some full."""
    lengths = torch.tensor([steps, 1, 0, steps - 1, 2] * batch)[:batch]
    resets = torch.arange(steps * batch).view(steps, batch) % 4 == 2
    both = {"lengths": lengths, "resets": resets}
    return {name: value for name, value in both.items() if form in (name, "both")}


def runs_ours(function, *args, **kwargs):
    """Whether the call reaches our op, and never torch's."""
    with torch.autograd.profiler.profile() as profile:
        function(*args, **kwargs)
    names = {event.name for event in profile.function_events}
    stock = {"aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"}
    stock |= {f"{name}_cell" for name in stock}
    return any(name.startswith("cudnn_rnn::") for name in names) and not names & stock


class _Settings:
    def __init__(self, **settings):
        for name, value in settings.items():
            setattr(self, name, value)


def recurrence(input, h_0, c_0=None, *, mode, sizes, engine, lengths=None, resets=None, **weights):
    module = _Settings(
        mode=mode,
        input_size=sizes[0],
        hidden_size=sizes[1],
        proj_size=sizes[2],
        num_layers=sum(name.startswith("weight_ih") and "reverse" not in name for name in weights),
        bidirectional="weight_ih_l0_reverse" in weights,
        bias="bias_ih_l0" in weights,
        batch_first=True,
        dropout=0.0,
        training=True,
        engine="auto" if engine == "cudnn" and not _has_cudnn(input) else engine,
    )
    hx = (_layers_first(h_0), _layers_first(c_0)) if mode == "LSTM" else _layers_first(h_0)
    output, state = Call(module, list(weights.values()), input, hx, lengths, resets).run()
    return _joined(output, *(state if mode == "LSTM" else [state]))


def _has_cudnn(input):
    return torch.is_tensor(input) and input.device.type in _cudnn.DEVICES


def defined(input, h_0, c_0=None, *, mode, sizes, engine, lengths=None, resets=None, **weights):
    if h_0 is None:
        layers = sum(name.startswith("weight_ih") for name in weights)
        h_0 = input.new_zeros(len(input), layers, sizes[2] or sizes[1])
    output, h, c = reference.recurrence(
        mode,
        *map(_layers_first, (input, h_0, c_0)),
        list(weights.values()),
        bidirectional="weight_ih_l0_reverse" in weights,
        lengths=lengths,
        resets=None if resets is None else resets.transpose(0, 1).to(input.device),
    )
    return _joined(output.transpose(0, 1), *([h] if c is None else [h, c]))


def _layers_first(state):
    is_whole = (
        isinstance(state, torch.Tensor) and state.layout == torch.strided and not state.is_nested
    )
    return state.transpose(0, 1) if is_whole and state.dim() > 1 else state


def _joined(output, *states):
    parts = [output, *(state.transpose(0, 1) for state in states)]
    width = max(part.shape[2] for part in parts)
    return torch.cat([F.pad(part, (0, width - part.shape[2])) for part in parts], 1)
