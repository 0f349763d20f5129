"""Small models for the tests of `fuse`, and how they are compared with the originals."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

WHOLE = "conv -> norm -> add -> relu"


def conv(**options):
    return nn.Conv2d(4, 4, 3, **{"padding": 1} | options)


def unit(*rest):
    return nn.Sequential(conv(), nn.BatchNorm2d(4), *rest)


class Block(nn.Module):
    """Runs any function of itself and x."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in ({"conv": conv(), "norm": nn.BatchNorm2d(4)} | children).items():
            setattr(self, name, child)

    def forward(self, x):
        return self.function(self, x)


def residual(m, x):
    y = m.norm(m.conv(x))
    y += x
    return F.relu(y)


def prepared(model):
    """In float64 and eval mode, with norms that do something."""
    for module in model.modules():
        for name in ("weight", "bias", "running_mean", "running_var"):
            if hasattr(module, "running_var") and getattr(module, name) is not None:
                getattr(module, name).data.uniform_(0.5, 1.5)
    return model.double().eval()


def images(side=6):
    return torch.randn(2, 4, side, side, dtype=torch.float64)


def step(model, x):
    torch.manual_seed(2)
    x = x.detach().clone().requires_grad_()
    y = model(x * 1)
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    return y, torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True)


def assert_equivalent(fused, model, x=None):
    """In values, gradients and strides, for both formats of the input."""
    x = images() if x is None else x
    for layout in (torch.channels_last, torch.contiguous_format):
        x = x.contiguous(memory_format=layout)
        actual, expected = step(fused, x), step(model, x)
        torch.testing.assert_close(actual, expected)
        assert actual[0].stride() == expected[0].stride()


def ops_of(function, *args):
    """How often each ran. A dispatch mode would be shown torch's own."""
    with torch.profiler.profile() as profile:
        function(*args)
    return Counter(event.name for event in profile.events())


def convolutions_on_torch(fused, x=None):
    x = images() if x is None else x
    fused(x.clone().requires_grad_() * 1)
    return ops_of(fused, x.clone().requires_grad_() * 1)["aten::convolution"]
