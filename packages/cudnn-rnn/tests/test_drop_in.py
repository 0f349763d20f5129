"""Torch's own tools treat our layers as they do stock ones."""

import copy
import functools
import io
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import cudnn_rnn
from support.recurrent import Holder, each_way, runs_ours, schedule, twins_by
from support.torchscript import needs_jit
from support.twins import each_kind, random_state, step, tensors

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore")]

X, LONGER = torch.randn(3, 2, 4).double(), torch.randn(7, 5, 4).double()
H = torch.zeros(1, 2, 5).double()
DEEP = {"num_layers": 2, "bidirectional": True}


class Doubled(nn.GRU):
    def forward(self, x):
        return 2 * super().forward(x)[0], None


def compiled(model, **options):
    """The compiled model, and the list of its graphs' code."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    return torch.compile(model, backend=backend, **options), graphs


@each_way
@pytest.mark.parametrize("wrap", [Holder, lambda layer: layer])
def test_one_graph(way, wrap):
    ours, theirs = map(wrap, twins_by("lstm", way=way))
    model, graphs = compiled(ours, fullgraph=True)
    torch.testing.assert_close(step(ours, model, X), step(theirs, theirs, X))
    assert ["cudnn_rnn.recurrence" in code for code in graphs] == [True]


@each_way
def test_layers_of_one_shape_share_a_graph(way):
    call, graphs = compiled(lambda layer: layer(X), fullgraph=True)
    for _ in range(3):
        ours, theirs = twins_by("gru", way=way)
        torch.testing.assert_close(call(ours), theirs(X))
    assert len(graphs) == 1
    ours.forward = functools.partial(lambda layer, x: -x, ours)
    torch.testing.assert_close(call(ours), -X)
    ours.forward = (other := twins_by("gru")[0]).forward
    torch.testing.assert_close(call(ours), other(X))


def test_a_patch_after_compilation_is_honoured(monkeypatch):
    ours, theirs = map(Holder, twins_by("gru"))
    (model, _), forward = compiled(ours), nn.GRU.forward
    model(X)
    monkeypatch.setattr(nn.GRU, "forward", lambda self, x, hx=None: forward(self, -x, hx))
    torch.testing.assert_close(model(X), theirs(X))


def test_a_subclass_compiles_in_one_graph():
    theirs = nn.Sequential(Doubled(4, 5).double())
    model, graphs = compiled(cudnn_rnn.convert(copy.deepcopy(theirs)), fullgraph=True)
    torch.testing.assert_close(model(X), theirs(X))
    assert ["cudnn_rnn.recurrence" in code for code in graphs] == [True]


def test_stock_layers_compile_as_they_did():
    ours, theirs = map(Holder, twins_by("gru"))
    model, _ = compiled(ours, fullgraph=True)
    model(X)
    cudnn_rnn.revert(ours)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN, GRU, or LSTM"):
        model(X)
    torch.testing.assert_close(compiled(theirs)[0](X), theirs(X))


def test_dynamo_is_imported_only_when_it_is_used():
    script = """
import sys, torch, cudnn_rnn
layer, x = cudnn_rnn.convert(torch.nn.GRU(2, 3)), torch.ones(1, 1, 2)
layer(x)[0].sum().backward()
assert "torch._dynamo" not in sys.modules
torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)(x)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@each_way
@pytest.mark.parametrize("target", ["forward", "op"])
def test_patches_are_honoured(way, target, monkeypatch):
    ours, theirs = twins_by("gru", way=way)
    options = schedule(3, 2, "both")
    expected, unbatched = ours(-X, **options), {k: v[..., 0] for k, v in options.items()}
    ours(X)
    forward = nn.GRU.forward
    if target == "forward":
        monkeypatch.setattr(nn.GRU, "forward", lambda self, x, hx=None: forward(self, -x, hx))
    else:
        monkeypatch.setitem(vars(torch._VF), "gru", lambda x, *rest: torch.gru(-x, *rest))
    torch.testing.assert_close(step(ours, ours, X), step(theirs, theirs, X))
    torch.testing.assert_close(ours(X, **options), expected)
    torch.testing.assert_close(ours(X[:, 0], **unbatched)[0], expected[0][:, 0])
    assert runs_ours(ours, X)
    with pytest.raises(TypeError, match="patched forward"):
        cudnn_rnn.forward(ours, X)


def test_lengths_that_a_patch_would_lose_are_refused(monkeypatch):
    monkeypatch.setattr(nn.GRU, "forward", lambda self, x: (x, None))
    with pytest.raises(RuntimeError, match="lengths and resets cannot be applied"):
        twins_by("gru")[0](X, lengths=[1, 2])


class Passes(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Negates(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        args = (-args[0], *args[1:]) if func is torch.gru else args
        return func(*args, **(kwargs or {}))


@each_way
def test_function_modes_are_honoured(way):
    ours, theirs = twins_by("gru", way=way)
    subclass, options = Doubled(4, 5).double(), schedule(3, 2, "both")
    expected = theirs(-X), ours(-X, **options), subclass(-X)
    with Negates():
        actual = ours(X), ours(X, **options), cudnn_rnn.convert(subclass)(X)
    torch.testing.assert_close(actual, expected)
    with torch.device("cpu"):
        assert runs_ours(ours, X)


def flops(module, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        next(tensors(module(*args, **kwargs))).sum().backward()
    return counter.get_total_flops()


@each_way
@each_kind
def test_flops_are_counted_as_for_stock(way, kind):
    ours, theirs = twins_by(kind, way=way, **DEEP)
    assert flops(ours, X) == flops(theirs, X) > 0
    packed = pack_padded_sequence(X, [1, 3], enforce_sorted=False)
    assert flops(ours, X, lengths=[1, 3]) == flops(theirs, packed)
    assert flops(ours, X[:, :0], lengths=[]) == 0
    x = X.to("meta")
    assert flops(ours.to("meta"), x, lengths=[3, 3]) == flops(theirs.to("meta"), x)


@each_kind
@pytest.mark.parametrize("form", ["lengths", "resets", "both"])
def test_lengths_and_resets_on_torchs_op(kind, form):
    ours, _ = twins_by(kind, num_layers=2, bidirectional=form == "lengths")
    options, state = schedule(7, 5, form), random_state(ours, 5)
    expected = step(ours, lambda x, s: ours(x, s, **options), LONGER, state)
    with Passes():
        assert not runs_ours(ours, LONGER, **options)
        actual = step(ours, lambda x, s: ours(x, s, **options), LONGER, state)
    torch.testing.assert_close(actual, expected)


@each_way
def test_fx_keeps_a_layer_whole(way):
    ours, options = Holder(twins_by("lstm", way=way)[0]), schedule(3, 2, "both")
    traced = torch.fx.symbolic_trace(copy.deepcopy(ours))
    assert [n.target for n in traced.graph.nodes if n.op == "call_module"] == ["layer"]
    torch.testing.assert_close(traced(X, None, **options), ours(X, **options))
    assert runs_ours(traced, X)


def reloaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    assert "cudnn_rnn::" not in str(scripted.inlined_graph)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@needs_jit
@each_way
@each_kind
def test_jit_trace(way, kind):
    ours, theirs = twins_by(kind, way=way, **DEEP)
    torch.testing.assert_close(reloaded(torch.jit.trace(ours, X))(LONGER), theirs(LONGER))


@needs_jit
@pytest.mark.parametrize("kind", ["projected", "gru"])
@pytest.mark.parametrize("form", ["lengths", "resets", "both"])
def test_jit_trace_with_lengths_and_resets(kind, form):
    model = Holder(twins_by(kind, num_layers=2)[0])
    traced = torch.jit.trace(model, example_kwarg_inputs={"x": X, **schedule(3, 2, form)})
    options = schedule(7, 5, form)
    torch.testing.assert_close(reloaded(traced)(LONGER, **options), model(LONGER, **options))


class Scriptable(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


@needs_jit
@each_way
@pytest.mark.parametrize("kind", ["lstm", "gru", "relu"])
def test_jit_script(way, kind):
    ours, theirs = twins_by(kind, "native", way=way)
    model = Scriptable(ours)
    for _ in range(2):
        torch.testing.assert_close(reloaded(torch.jit.script(model))(X), theirs(X))
    assert model.layer is ours
    assert runs_ours(model, X)


@each_way
@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_op(way, strict):
    ours, theirs = twins_by("lstm", way=way)
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(ours, (X,), dynamic_shapes=sizes, strict=strict)
    assert "cudnn_rnn.recurrence" in program.graph_module.code
    torch.testing.assert_close(program.module()(LONGER), theirs(LONGER))


@pytest.mark.parametrize(
    ("kind", "form", "is_dynamic"),
    [("relu", "both", False), ("projected", "lengths", True), ("gru", "both", True)],
)
def test_decompositions(kind, form, is_dynamic):
    model = Holder(twins_by(kind, bidirectional=form == "lengths")[0])
    given, any_size = {"x": X, **schedule(3, 2, form)}, torch.export.Dim.DYNAMIC
    sizes = {k: dict.fromkeys(range(min(v.dim(), 2)), any_size) for k, v in given.items()}
    program = torch.export.export(model, (), given, dynamic_shapes=sizes if is_dynamic else None)
    program = program.run_decompositions(cudnn_rnn.decompositions())
    assert "cudnn_rnn" not in program.graph_module.code
    given = {"x": LONGER, **schedule(7, 5, form)} if is_dynamic else given
    torch.testing.assert_close(program.module()(**given), model(**given))


BAD_CALLS = {
    "features": lambda m, h: m(X[..., :3]),
    "1-D": lambda m, h: m(X[0, 0]),
    "4-D": lambda m, h: m(X[None]),
    "float32": lambda m, h: m(X.float()),
    "integers": lambda m, h: m(X.long()),
    "a list": lambda m, h: m(X.tolist()),
    "None": lambda m, h: m(None),
    "sparse": lambda m, h: m(X.to_sparse()),
    "packed 3-D": lambda m, h: m(PackedSequence(X, torch.tensor([1, 1, 1]))),
    "packed float32": lambda m, h: m(pack_padded_sequence(X.float(), [3, 2])),
    "state's batch": lambda m, h: m(X, h(H[:, :1])),
    "state's layers": lambda m, h: m(X, h(H.repeat(2, 1, 1))),
    "state's features": lambda m, h: m(X, h(H[..., :2])),
    "unbatched state": lambda m, h: m(X, h(H[0])),
    "batched state": lambda m, h: m(X[:, 0], h(H)),
    "state's dtype": lambda m, h: m(X, h(H.float())),
    "state of numbers": lambda m, h: m(X, h(1.0)),
    "other state": lambda m, h: m(X, H if m.mode == "LSTM" else (H, H)),
    "one state": lambda m, h: m(X, (H,)),
    "three states": lambda m, h: m(X, (H, H, H)),
    "half a state": lambda m, h: m(X, (H, None)),
    "keyword": lambda m, h: m(X, mask=None),
}


@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
@pytest.mark.parametrize("call", BAD_CALLS)
def test_an_error_is_also_of_torchs_type(kind, call):
    ours, theirs = twins_by(kind)
    state = (lambda h: (h, h)) if kind == "lstm" else lambda h: h
    with pytest.raises(Exception) as stock:  # noqa: PT011
        BAD_CALLS[call](theirs, state)
    # Torch's missing kernel for sparse tensors is a kind of RuntimeError.
    expected = RuntimeError if stock.type is NotImplementedError else stock.type
    with pytest.raises(expected, match=r"must|unexpected keyword"):
        BAD_CALLS[call](ours, state)


@each_way
@pytest.mark.parametrize("change", [{"num_layers": 2}, {"bidirectional": True}, {"bias": False}])
def test_a_changed_structure_is_named(way, change):
    ours, _ = twins_by("gru", way=way)
    ours(X)
    vars(ours).update(change)
    with pytest.raises(RuntimeError, match="cannot be changed after construction"):
        ours(X)


@each_kind
@pytest.mark.parametrize("form", ["dense", "lengths", "func", "kept"])
def test_the_output_can_be_changed_in_place(kind, form):
    ours, _ = twins_by(kind)
    options = {"lengths": [2, 3]} if form == "lengths" else {}

    def gradients(change):
        def loss(weights):
            output = torch.func.functional_call(ours, weights, X, options)[0]
            return change(output).square().sum()

        weights = dict(ours.named_parameters())
        if form == "func":
            return torch.func.grad(loss)(weights)
        total = loss(weights)
        if form == "kept":
            total.backward(retain_graph=True)
        return torch.autograd.grad(total, list(weights.values()))

    torch.testing.assert_close(
        gradients(lambda y: y.sub_(0.1).relu_()), gradients(lambda y: y.sub(0.1).relu())
    )


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"batch_first": True, **DEEP}])
def test_results_have_torchs_strides(kind, dtype, options):
    modules, x = [module.to(dtype) for module in twins_by(kind, **options)], X.to(dtype)
    for input in (x, x[0], x.transpose(0, 1), pack_padded_sequence(x[:2], [1, 2], False, False)):
        ours, theirs = ([each.stride() for each in tensors(m(input))] for m in modules)
        assert ours == theirs


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
@each_way
def test_dtensors(way):
    from torch.distributed.tensor import DTensor, distribute_module, init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        ours, theirs = (distribute_module(m, mesh) for m in twins_by("tanh", way=way))
        x, h = (DTensor.from_local(each, mesh) for each in (X, H))
        actual, expected = ([each.full_tensor() for each in m(x, h)] for m in (ours, theirs))
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(actual, expected)
