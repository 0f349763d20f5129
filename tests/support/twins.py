"""Our recurrent layers beside torch's own, which is the oracle of their tests."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

import cudnn_rnn
from cudnn_rnn import _cudnn

KINDS = {
    "lstm": ("LSTM", {}),
    "projected": ("LSTM", {"proj_size": 3}),
    "gru": ("GRU", {}),
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
}

each_kind = pytest.mark.parametrize("kind", KINDS)
each_engine = pytest.mark.parametrize("engine", ["native", *["cudnn"] * bool(_cudnn.DEVICES)])


def twins(kind, engine="auto", device="cpu", inputs=4, hidden=5, **options):
    """Ours, and torch's with the same weights, in float64."""
    if engine == "cudnn" and device not in _cudnn.DEVICES:
        pytest.skip(f"cuDNN does not serve {device}")
    name, own = KINDS[kind]
    theirs = getattr(nn, name)(inputs, hidden, **own | options).to(device, torch.float64)
    return cudnn_rnn.convert(copy.deepcopy(theirs), engine=engine), theirs


def random_state(module, *batch):
    count, like = module.num_layers * (1 + module.bidirectional), module.weight_ih_l0
    h, c = (
        torch.randn(count, *batch, n).to(like)
        for n in (module.proj_size or module.hidden_size, module.hidden_size)
    )
    return (h, c) if module.mode == "LSTM" else h


def tensors(*nest):
    """The floating-point ones, flat."""
    for item in nest:
        if isinstance(item, PackedSequence):
            yield item.data
        elif isinstance(item, (tuple, list)):
            yield from tensors(*item)
        elif item is not None:
            yield item


def map_state(function, state):
    return tuple(map(function, state)) if isinstance(state, tuple) else function(state)


def step(module, forward, input, state=None):
    """The results of `forward(input, state)`, and every gradient of a loss on them all."""
    data = next(tensors(input)).detach().requires_grad_()
    input = PackedSequence(data, *input[1:]) if isinstance(input, PackedSequence) else data
    state = None if state is None else map_state(lambda part: part.detach().requires_grad_(), state)
    results = list(tensors(forward(input, state)))
    ramps = [
        torch.linspace(-1, 2, each.numel()).view(each.shape).to(each.device) for each in results
    ]
    loss = sum((each * ramp.sin()).sum() for each, ramp in zip(results, ramps, strict=True))
    leaves = [*tensors(input, state), *module.parameters()]
    return [*results, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def one_by_one(module, input, state, lengths=None, resets=None):
    """What `lengths` and `resets` mean, with torch's module. `input` is (T, B, F)."""
    outputs, finals = [], []
    width = (1 + module.bidirectional) * (module.proj_size or module.hidden_size)
    for b in range(input.shape[1]):
        length = len(input) if lengths is None else int(lengths[b])
        cuts = [t for t in range(length) if resets is not None and resets[t, b]]
        own, pieces = map_state(lambda part, b=b: part[:, b].contiguous(), state), []
        starts = sorted({0, *cuts}) if length else []
        for start, end in zip(starts, [*starts[1:], length], strict=False):
            own = map_state(torch.zeros_like, own) if start in cuts else own
            piece, own = module(input[start:end, b], own)
            pieces.append(piece)
        outputs.append(torch.cat([*pieces, input.new_zeros(len(input) - length, width)]))
        finals.append(list(tensors(own)))
    return torch.stack(outputs, 1), [torch.stack(parts, 1) for parts in zip(*finals, strict=True)]
