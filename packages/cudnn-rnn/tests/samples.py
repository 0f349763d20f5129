"""This package's entries in the contract suite."""

from functools import cache

import torch
from torch import nn

import cudnn_rnn
from support import recurrent
from support.spec import Model, Op, Sample


def draw(shape):
    """Weights about as large as a new layer's, which make the recurrence forget its errors."""
    return torch.randn(shape) * (1 if len(shape) == 3 else 0.6 / max(shape[-1], 4) ** 0.5)


def entry(variant, cell, engine, sizes, **options):
    """`sizes` are (B, T, inputs, hidden), and then any keywords."""
    projects = options.pop("projects", False)

    @cache
    def layer(inputs, hidden):
        own = {"proj_size": (hidden + 1) // 2} if projects else {}
        return getattr(cudnn_rnn, cell)(inputs, hidden, device="meta", **options, **own)

    def sample(batch, steps, inputs, hidden, keywords=None):
        module = layer(inputs, hidden)
        count = module.num_layers * (1 + module.bidirectional)
        states = [(batch, count, module.proj_size or hidden), (batch, count, hidden)]
        shapes = [(batch, steps, inputs), *states[: 1 + (cell == "LSTM")]]
        shapes += [tuple(parameter.shape) for parameter in module.parameters()]
        fixed = {"mode": module.mode, "sizes": (inputs, hidden, module.proj_size), "engine": engine}
        return Sample(tuple(shapes), fixed | (keywords or {}), draw)

    weights = [name for name, _ in layer(2, 2).named_parameters()]
    names = "input", *("h_0", "c_0")[: 1 + (cell == "LSTM")], *weights
    return Op(
        recurrent.recurrence,
        recurrent.defined,
        unsigned=None,
        tensor_names=names,
        saves=(set(range(len(names))),) * len(names),
        samples={name: sample(*each) for name, each in sizes.items()},
        takes_any_rank=True,
        takes_any_dtype=True,
        shared=set(range(len(names) - len(weights), len(names))),
        composes_gradients=True,
        keeps_format=False,
        variant=f"-{variant}",
        recurrent=True,
        has_own_non_finite_rule=True,
        package_name="cudnn_rnn",
    )


def lengths(*values):
    return {"lengths": torch.tensor(values)}


def resets(batch, steps):
    return {"resets": torch.arange(batch * steps).view(batch, steps) % 5 == 0}


OPS = [
    entry(
        "lstm",
        "LSTM",
        "native",
        {
            "tiny": (2, 2, 2, 2),
            "typical": (3, 4, 5, 19),
            "resized": (4, 6, 5, 19),
            "threaded": (9, 5, 40, 150),
            "case-lengths": (5, 6, 3, 35, lengths(2, 6, 0, 1, 6)),
            "case-resets": (4, 7, 17, 16, resets(4, 7)),
            "empty-batch": (0, 3, 2, 4),
            "empty-time": (2, 0, 2, 4),
        },
        projects=True,
    ),
    entry(
        "gru",
        "GRU",
        "cudnn",
        {
            "typical": (3, 4, 5, 18, lengths(4, 0, 2) | {"engine": "auto"}),
            "typical-dense": (3, 4, 5, 18),
            "threaded": (12, 6, 20, 64),
            "case-one": (1, 1, 1, 1),
            "case-auto": (12, 6, 20, 64, {"engine": "auto"}),
            "case-blocks": (110, 3, 2, 5),
        },
        bias=False,
        bidirectional=True,
    ),
    entry("unprojected", "LSTM", "native", {"case-resets": (4, 7, 5, 21, resets(4, 7))}),
    entry(
        "rnn",
        "RNN",
        "native",
        {
            "case-stacked": (4, 5, 7, 33, lengths(5, 1, 3, 5)),
            "long-batch": (
                66_000,
                1,
                1,
                1,
                {"lengths": (torch.arange(66_000) % 300 == 299).long()},
            ),
        },
        num_layers=2,
    ),
    entry("one-layer", "RNN", "native", {"huge": (2**14, 2**10, 1, 129)}),
]


class Padded(nn.Module):
    """Each sample's length follows from its values."""

    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x, lengths=(x[..., 0] > 0).sum(1))[0]


def recurrences():
    return nn.Sequential(
        Padded(cudnn_rnn.LSTM(3, 7, 2, batch_first=True, bidirectional=True, proj_size=3)),
        Padded(cudnn_rnn.convert(nn.GRU(6, 5, batch_first=True))),
        Padded(cudnn_rnn.RNN(5, 1, batch_first=True)),
    )


MODELS = [Model("recurrences", recurrences, (6, 3))]
