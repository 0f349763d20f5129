"""The causal functions under torch's compiler, exporter and tracers."""

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from convgrad import causal_conv1d_fn, causal_conv1d_update
from support.causal import KINDS, SIZES
from support.recorder import Recorder
from support.torchscript import needs_jit, where_available

pytestmark = pytest.mark.once

each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def step(model, inputs):
    leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
    results = model(*leaves)
    trained = [*(t for t in leaves if t.requires_grad), model.weight]
    return *results, *torch.autograd.grad(sum(each.sin().sum() for each in results), trained)


def assert_same(traced, model):
    for inputs in (model.inputs(*sizes) for sizes in SIZES):
        assert_close(step(traced, inputs), step(model, inputs))


@each_kind
@pytest.mark.costly
def test_compile_with_dynamic_shapes(kind):
    model = kind()
    assert_same(torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"), model)


@each_kind
def test_export(kind):
    model, inputs = kind(), kind.inputs(2, 9)
    sizes = [dict.fromkeys(range(each.dim()), torch.export.Dim.AUTO) for each in inputs]
    program = torch.export.export(model, inputs, dynamic_shapes=sizes)
    assert "convgrad.causal_conv1d" in program.graph_module.code
    for inputs in kind.inputs(3, 17), kind.inputs(4, 2):
        assert_close(step(program.module(), inputs), step(model, inputs))


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.state = nn.Parameter(torch.randn(5, 4)), nn.Buffer(torch.zeros(2, 5, 4))

    def forward(self, x):
        return causal_conv1d_update(x, self.state, self.weight, activation="silu")


TOOLS = {
    "inductor": lambda model, x: torch.compile(model, fullgraph=True),
    "export": lambda model, x: torch.export.export(model, (x,)).run_decompositions().module(),
    "fx": lambda model, x: fx.symbolic_trace(model),
    "jit": lambda model, x: torch.jit.trace(model, x, check_trace=False),
}


@pytest.mark.costly
@pytest.mark.parametrize("tool", where_available(TOOLS))
@torch.no_grad()
def test_the_state_really_changes(tool):
    model, x = Stream(), torch.randn(2, 5, 6)
    traced = TOOLS[tool](model, x[:, :, 0])
    traced.state.zero_()
    steps = [traced(each) for each in x.unbind(2)]
    assert_close(torch.stack(steps, 2), causal_conv1d_fn(x, model.weight, activation="silu"))
    assert torch.equal(traced.state, x[:, :, 2:])


@each_kind
def test_fx_keeps_our_kernels(kind):
    model = kind()
    traced = fx.symbolic_trace(model)
    assert_same(traced, model)
    with Recorder("convgrad") as recorder:
        traced(*kind.inputs(2, 9))
    assert len(recorder.calls) == 1


@needs_jit
@each_kind
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_jit_trace_gives_torchs_ops_for_every_size(kind):
    model = kind()
    traced = torch.jit.trace(model, kind.inputs(2, 9))
    assert "convgrad::" not in str(traced.graph)
    assert_same(traced, model)


@pytest.mark.parametrize("trains_x", [False, True])
def test_flops(trains_x):
    x, weight = torch.randn(2, 5, 9, requires_grad=trains_x), torch.randn(5, 4, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        causal_conv1d_fn(x, weight, activation="silu").sum().backward()
    assert counter.get_total_flops() == 2 * x.numel() * 4 * (2 + trains_x)


def test_dtensors_sharded_by_channel(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    tensors = [torch.randn(shape, requires_grad=True) for shape in [(2, 6, 9), (6, 4), (6,)]]
    shards = [distribute_tensor(t, mesh, [Shard(t.dim() // 3)]) for t in tensors]
    y, expected = (causal_conv1d_fn(*each, activation="silu") for each in (shards, tensors))
    actual = y, *torch.autograd.grad(y.square().sum(), shards)
    expected = expected, *torch.autograd.grad(expected.square().sum(), tensors)
    assert_close([each.full_tensor() for each in actual], expected)
