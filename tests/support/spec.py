"""How an op joins the contract suite: its package's tests/samples.py lists it in `OPS`.

That file's `MODELS` are small networks of the package's layers.
"""

import importlib
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from functools import partial

import torch

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


@dataclass(frozen=True)
class Op:
    function: Callable
    reference: Callable
    unsigned: Callable
    """The reference with every term added and none subtracted. It gives the accuracy bound."""

    tensor_names: tuple[str, ...]
    """The differentiable arguments. The output's layout and dtype follow the first."""

    saves: tuple[set[int], ...]
    """For each tensor, those that its gradient depends on."""

    samples: dict[str, "Sample"]
    """Named for their use: `tiny` for Jacobians, `typical` (and `resized`, with other sizes but the
    same options), `threaded` with work for several threads, `huge` with a result of over 2**31
    elements, and any number of `empty-*`, `long-*` (a dimension over 65,535), `sums-*` (with
    sums of many terms) and `case-*`. The tests of compilation need `tiny`."""

    module: type[torch.nn.Module] | None = None
    takes_any_rank: bool = False
    takes_any_dtype: bool = False
    """As a drop-in for a torch function does."""

    promotes: bool = False
    """Whether tensors of different dtypes give a result of their common one."""

    yields_to_torch: bool = False
    """Whether function modes, tensor subclasses and exports get its namesake in torch."""

    shared: Set[int] = frozenset()
    """The tensors that have no batch dimension, such as weights."""

    filters: Set[int] = frozenset()
    """The tensors, with the output's gradient last, whose taps may multiply zero padding."""

    reshaped: Set[int] = frozenset()
    """The tensors that reach the registered op as views."""

    softmax: Callable | None = None
    """If the last tensor is logits, their probabilities, which `unsigned` takes in their place."""

    composes_gradients: bool = False
    """Its backward pass is made of several ops, or of torch's."""

    sums_batch: bool = False
    keeps_format: bool = True
    """Whether the output is a feature map, in the first tensor's memory format."""

    saves_output: bool = False
    saves_intermediates: int = 0
    """How many tensors it keeps that are neither inputs nor its output."""

    statistics: str = ""
    """If it is a norm: "batch", "sample" or "given". Its kernels give float64 beside any dtype."""

    bounds: Callable | None = None
    """(call, inputs, grad_output): each result's magnitude and roundings, if it is not a plain sum.
    `unsigned` then only tells what depends on what."""

    convolves_in_torch_on_cuda: bool = False
    """Its kernels there only go around torch's convolution, which has torch's accuracy."""

    variant: str = ""
    """Tells apart the entries of one function."""

    recurrent: bool = False
    """Its bound is normwise, it keeps a reserve, and each of its engines has its own inner ops."""

    package_name: str = ""
    """If `function` is an adapter."""

    autocast_lowers: bool = True
    has_own_non_finite_rule: bool = False

    def __str__(self):
        return self.function.__name__ + self.variant

    @property
    def package(self):
        return self.package_name or self.function.__module__.split(".")[0]

    @property
    def extension(self):
        ops = importlib.import_module(f"{self.package}._ops")
        return getattr(ops, "extension", None) or ops._extension

    def call(self, name):
        return Call(self, self.samples[name], name)

    def calls(self, *prefixes):
        return [self.call(name) for name in self.samples if name.startswith(prefixes)]


@dataclass(frozen=True)
class Sample:
    shapes: tuple[tuple[int, ...], ...]
    options: dict = field(default_factory=dict)
    """The other arguments. Tensors among them go to the inputs' device."""

    draw: Callable = torch.randn
    factors: int = 0
    """How many are multiplied together, if a result is a product and not a sum."""


@dataclass(frozen=True)
class Call:
    """An op with a sample's options bound."""

    op: Op
    sample: Sample
    name: str = ""
    _placed: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.op}-{self.name}"

    def __call__(self, *tensors):
        return self.op.function(**self.arguments(tensors))

    def reference(self, *tensors):
        return self.op.reference(**self.arguments(tensors))

    def unsigned(self, *tensors):
        return self.op.unsigned(**self.arguments(tensors))

    def arguments(self, tensors):
        device = tensors[0].device.type if torch.is_tensor(tensors[0]) else "cpu"
        options = self._placed[device] if device in self._placed else self._options_on(device)
        return dict(zip(self.op.tensor_names, tensors, strict=True), **options)

    def on_engine(self, engine):
        """The same call on another engine, if the op has several."""
        if "engine" not in self.sample.options:
            return self
        sample = replace(self.sample, options=self.sample.options | {"engine": engine})
        return Call(self.op, sample, self.name)

    def convolves_in_torch(self, device):
        backend, engine = self.op.extension.backend(device), self.sample.options.get("engine")
        if (device.type == "cuda" and engine == "torch") or (backend, engine) == ("cuda", "auto"):
            return True
        is_left_to_torch = backend is None and engine == "auto"
        return self.op.convolves_in_torch_on_cuda and (backend == "cuda" or is_left_to_torch)

    def may_run_on_cudnn(self, device):
        is_routed = self.op.recurrent or self.sample.options.get("engine") == "auto"
        return device.type == "cuda" and (is_routed or self.convolves_in_torch(device))

    def module(self):
        """The op's own module, or else one that calls its function."""
        make = self.op.module or partial(_Caller, self.op.function, self.op.tensor_names)
        return make(**self.sample.options)

    def inputs(self, device="cpu", dtype=torch.float32):
        # Now, because a copy to the GPU within a call would synchronise.
        self._placed[torch.device(device).type] = self._options_on(device)
        return [self.sample.draw(shape).to(device, dtype) for shape in self.sample.shapes]

    def grad_output(self, device="cpu", dtype=torch.float32):
        shape = self.reference(*(torch.empty(s, device="meta") for s in self.sample.shapes)).shape
        return torch.randn(shape).to(device, dtype)

    def _options_on(self, device):
        options = self.sample.options
        return {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}


@dataclass(frozen=True)
class Model:
    """A network from one batch-first tensor to another, in which samples never meet."""

    name: str
    build: Callable[[], torch.nn.Sequential]
    sample_shape: tuple[int, ...]

    def __str__(self):
        return self.name

    def batch(self, size):
        return torch.randn(size, *self.sample_shape)


class _Caller(torch.nn.Module):
    def __init__(self, function, tensor_names, **options):
        super().__init__()
        self.function, self.tensor_names, self.option_names = function, tensor_names, list(options)
        for name, value in options.items():
            setattr(self, name, torch.nn.Buffer(value) if torch.is_tensor(value) else value)

    def forward(self, *tensors):
        options = {name: getattr(self, name) for name in self.option_names}
        return self.function(**dict(zip(self.tensor_names, tensors, strict=True)), **options)
