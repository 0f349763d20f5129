"""How an op joins the contract suite: its package's tests/samples.py lists it in `OPS`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


@dataclass(frozen=True)
class Op:
    function: Callable
    reference: Callable
    unsigned: Callable
    """The reference with every term added and none subtracted. It gives the accuracy bound."""

    module: type[torch.nn.Module]
    tensor_names: tuple[str, ...]
    saves: tuple[set[int], ...]
    """For each tensor, those that its gradient depends on."""

    samples: dict[str, "Sample"]
    """Named for their use: `tiny` for Jacobians, `typical` (and `resized`, with other sizes but the
    same options), `threaded` with work for several threads, `huge` with a result of over 2**31
    elements, and any number of `empty-*`, `long-*` (a dimension over 65,535), `sums-*` (with
    sums of many terms) and `case-*`."""

    def __str__(self):
        return self.function.__name__

    @property
    def package(self):
        return self.function.__module__.split(".")[0]

    def call(self, name):
        return Call(self, self.samples[name], name)

    def calls(self, *prefixes):
        return [self.call(name) for name in self.samples if name.startswith(prefixes)]


@dataclass(frozen=True)
class Sample:
    shapes: tuple[tuple[int, ...], ...]
    options: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    """An op with a sample's options bound."""

    op: Op
    sample: Sample
    name: str = ""

    def __str__(self):
        return f"{self.op}-{self.name}"

    def __call__(self, *tensors):
        return self.op.function(*tensors, **self.sample.options)

    @property
    def reference(self):
        return partial(self.op.reference, **self.sample.options)

    @property
    def unsigned(self):
        return partial(self.op.unsigned, **self.sample.options)

    def inputs(self, device="cpu", dtype=torch.float32):
        return [torch.randn(shape).to(device, dtype) for shape in self.sample.shapes]

    def grad_output(self, device="cpu", dtype=torch.float32):
        shape = self.reference(*(torch.empty(s, device="meta") for s in self.sample.shapes)).shape
        return torch.randn(shape).to(device, dtype)
