"""Cells are torch's, but for their speed."""

import copy
import inspect
import io
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.parametrizations import spectral_norm
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import cudnn_rnn
from cudnn_rnn import _cpu_routes
from support import recurrent
from support.accuracy import assert_normwise
from support.recurrent import each_way
from support.torchscript import where_available
from support.twins import map_state, step, tensors

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore")]

KINDS = {
    "lstm": ("LSTMCell", {}),
    "gru": ("GRUCell", {}),
    "tanh": ("RNNCell", {}),
    "relu": ("RNNCell", {"nonlinearity": "relu"}),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_mode = pytest.mark.parametrize("mode", [nullcontext, torch.no_grad])

X, H = torch.randn(3, 4).double(), torch.randn(3, 5).double()


@pytest.fixture(autouse=True)
def trains_on_our_kernels(request, monkeypatch):
    """These cells are so small that their training would be left to torch."""
    if request.node.originalname != "test_only_large_steps_train_on_our_kernels":
        monkeypatch.setattr(_cpu_routes, "_LEAST_CELL_BATCH", 1)
        monkeypatch.setattr(_cpu_routes, "_LEAST_CELL_PRODUCTS", 0)
        monkeypatch.setattr(_cpu_routes, "_LEAST_CELL_WEIGHTS", 0)


def twins(kind, way="converted", inputs=4, hidden=5, **options):
    """Ours, and torch's with the same weights, in float64."""
    name, own = KINDS[kind]
    cells = []
    for library in (cudnn_rnn if way == "constructed" else nn, nn):
        torch.manual_seed(1)
        cells.append(getattr(library, name)(inputs, hidden, **own | options, dtype=torch.float64))
    return cudnn_rnn.convert(cells[0]) if way == "converted" else cells[0], cells[1]


def state_of(cell, h=H):
    return (h, -h) if isinstance(cell, nn.LSTMCell) else h


runs_ours = torch.no_grad()(recurrent.runs_ours)


def assert_same_ending(call, cells):
    """Both give the same result, or raise the same error."""
    results, errors = [], []
    for cell in cells:
        try:
            results.append(call(cell))
        except Exception as error:
            errors.append((type(error), str(error).rpartition("forward()")[2]))
    if errors:
        assert errors == [errors[0]] * 2
    else:
        torch.testing.assert_close(*results)


def assert_alike(ours, theirs, x=X):
    state = state_of(theirs)
    torch.testing.assert_close(step(ours, ours, x, state), step(theirs, theirs, x, state))
    with torch.no_grad():
        torch.testing.assert_close(ours(x, state), theirs(x, state), check_stride=True)


class Model(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return self.cell(-x, self.cell(x))


@each_way
@each_kind
def test_ours_are_torchs(way, kind):
    ours, theirs = twins(kind, way)
    assert (type(ours), repr(ours)) == (type(theirs), repr(theirs))
    classes = cudnn_rnn.LSTMCell, cudnn_rnn.GRUCell, cudnn_rnn.RNNCell, cudnn_rnn.LSTM
    assert [c.__name__ for c in classes if isinstance(ours, c)] == [type(theirs).__name__]
    assert not isinstance(theirs, classes)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert runs_ours(ours, X)
    assert not runs_ours(theirs, X)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
def test_the_signatures_are_torchs(name):
    def arguments(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    ours, theirs = getattr(cudnn_rnn, name), getattr(nn, name)
    assert arguments(ours) == arguments(theirs)
    assert arguments(ours(4, 5).forward) == arguments(theirs(4, 5).forward)
    assert runs_ours(nn.utils.skip_init(ours, 4, 5, dtype=torch.float64), X)
    assert ours(4, 5, False, device="meta")(X.float().to("meta"))[0].is_meta


@pytest.mark.fuzz(40)
def test_random_steps(rng, set_threads):
    inputs, hidden = rng.choice([1, 3, 16, 37, 130]), rng.choice([5, 7, 16, 31, 67, 200])
    ours, theirs = twins(
        rng.choice(list(KINDS)), "converted", inputs, hidden, bias=rng.random() < 0.7
    )
    dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16, torch.float16])
    theirs.load_state_dict(ours.to(dtype).state_dict())
    if rng.random() < 0.2:
        ours.weight_hh.data = ours.weight_hh.data.T.contiguous().T
    batch = rng.choice([(), (0,), (1,), (rng.randint(2, 20),), (rng.randint(21, 300),)])
    x = torch.randn(*batch, inputs, 2).to(dtype)[..., 0]
    state = state_of(ours, torch.randn(*batch, hidden).to(dtype))
    state, wide = rng.choice([(None, None), (state, map_state(torch.Tensor.double, state))])
    set_threads(rng.randint(1, 4))
    with rng.choice([torch.no_grad, torch.inference_mode])():
        actual, expected = ours(x, state), theirs(x.double(), wide)
    assert type(actual) is type(expected)
    assert all(each.dtype == dtype and each.is_contiguous() for each in tensors(actual))
    assert_normwise(list(tensors(actual)), list(tensors(expected)))


@pytest.mark.parametrize("takes_bfloat16", [False, True])
def test_torch_trains_bfloat16_where_onednn_multiplies_it(takes_bfloat16, monkeypatch):
    monkeypatch.setattr(_cpu_routes, "_takes_bfloat16", lambda: takes_bfloat16)
    cell, x = twins("gru")[0].bfloat16(), X.bfloat16()
    assert recurrent.runs_ours(cell, x) != takes_bfloat16
    assert runs_ours(cell, x)


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_large_steps_train_on_our_kernels(kind, dtype, monkeypatch):
    monkeypatch.setattr(_cpu_routes, "_takes_bfloat16", lambda: False)
    ours, theirs = twins(kind, "converted", 211, 283, bias=kind != "tanh")
    theirs.load_state_dict(ours.to(dtype).state_dict())
    x, h = torch.randn(37, 211).to(dtype), torch.randn(37, 283).to(dtype)
    assert recurrent.runs_ours(ours, x)
    assert not recurrent.runs_ours(ours, x[:1])
    expected = step(theirs, theirs, x.double(), state_of(theirs, h.double()))
    assert_normwise(step(ours, ours, x, state_of(ours, h)), expected)


def unrolled(cell, between=lambda part: part):
    state = None
    for x in (X, -X, X):
        state = map_state(between, cell(x, state))
    return sum(part.square().sum() for part in tensors(state))


def gradients(cell, loss, **options):
    return torch.autograd.grad(loss, [p for p in cell.parameters() if p.requires_grad], **options)


def truncated(cell):
    state = cell(X)
    for part in tensors(state):
        part.detach_()
    return gradients(cell, next(tensors(cell(X, state))).sum())


def penalised(cell):
    grads = gradients(cell, unrolled(cell), create_graph=True)
    return gradients(cell, sum(grad.square().sum() for grad in grads))


def twice(cell):
    loss = unrolled(cell)
    return gradients(cell, loss, retain_graph=True), gradients(cell, loss)


def partly_frozen(cell):
    cell.weight_ih.requires_grad_(False)
    return gradients(cell, unrolled(cell))


def offloaded(cell):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return gradients(cell, unrolled(cell))


TRAININGS = {
    "a loop": lambda m: gradients(m, unrolled(m)),
    "a state that is detached in place": truncated,
    "second derivatives": penalised,
    "retain_graph": twice,
    "a frozen weight": partly_frozen,
    "saved-tensor hooks": offloaded,
    "a checkpoint": lambda m: gradients(m, checkpoint(unrolled, m, use_reentrant=False)),
    "the last result alone": lambda m: gradients(m, [*tensors(m(X))][-1].sum()),
    "batched gradients": lambda m: gradients(
        m, unrolled(m), grad_outputs=X[0], is_grads_batched=True
    ),
}


@each_kind
@pytest.mark.parametrize("training", TRAININGS)
def test_training_is_torchs(kind, training):
    ours, theirs = twins(kind)
    assert recurrent.runs_ours(ours, X)
    torch.testing.assert_close(TRAININGS[training](ours), TRAININGS[training](theirs))


@each_kind
def test_a_state_can_be_masked_in_place(kind):
    ours, theirs = twins(kind)
    keep = (torch.arange(3) != 1).unsqueeze(1)
    actual = gradients(ours, unrolled(ours, lambda part: part.mul_(keep)))
    torch.testing.assert_close(actual, gradients(theirs, unrolled(theirs, keep.mul)))


class Tagged(nn.GRUCell):
    tag = "kept"


class Doubled(nn.GRUCell):
    def forward(self, x):
        return 2 * super().forward(x)


class Bare(nn.RNNCellBase):
    def __init__(self):
        super().__init__(4, 5, True, 1)


def test_convert_keeps_objects_and_reports():
    replaced, engined = nn.GRUCell(4, 5), nn.GRUCell(4, 5)
    replaced.forward, engined.engine = lambda x: x, "V8"
    cells = nn.LSTMCell(4, 5), cudnn_rnn.RNNCell(4, 5), Tagged(4, 5), Doubled(4, 5), Bare()
    model = nn.ModuleList([*cells, replaced, engined]).double()
    parameters = list(model.parameters())
    assert "convert has not been called" in cudnn_rnn.conversion_report(model).skipped["0"]
    report = cudnn_rnn.conversion_report(cudnn_rnn.convert(model, engine="cudnn"))
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert report.converted == ["0", "1", "2"]
    causes = {"3": "forward of its own", "4": "is no nn.LSTMCell", "5": "replaced", "6": "`engine`"}
    assert report.skipped.keys() == causes.keys()
    assert all(cause in report.skipped[name] for name, cause in causes.items())
    assert all(runs_ours(cell, X) for cell in model[:3])
    assert (type(model[2]), cudnn_rnn.revert(model)[6].engine) == (Tagged, "V8")


@each_way
@each_kind
def test_revert(way, kind):
    ours, theirs = twins(kind, way)
    assert vars(cudnn_rnn.revert(ours)).keys() == vars(theirs).keys()
    stored = pickle.dumps(ours)
    assert b"cudnn_rnn" not in stored
    assert b"gradops" not in stored
    assert not runs_ours(ours, X)
    assert runs_ours(cudnn_rnn.convert(ours), X)


class Mine(cudnn_rnn.GRUCell):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_subclass_of_ours_keeps_its_class():
    mine, theirs = Mine(4, 5).double(), Doubled(4, 5).double()
    theirs.load_state_dict(mine.state_dict())
    with pytest.warns(cudnn_rnn.ConversionWarning, match=r"reverted: the model \(Mine\)"):
        cudnn_rnn.revert(cudnn_rnn.convert(mine))
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(mine, backend="eager", fullgraph=True)(X), theirs(X))
    for each in (mine, copy.deepcopy(mine), pickle.loads(pickle.dumps(mine))):
        assert type(each) is Mine
        assert runs_ours(each, X)
        with torch.no_grad():
            torch.testing.assert_close(each(X), theirs(X))


@each_way
@pytest.mark.parametrize(
    "remake", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_a_cell_of_its_own(way, remake):
    ours, theirs = twins("relu", way)
    twin = remake(ours)
    ours.nonlinearity = "tanh"
    assert type(twin) is nn.RNNCell
    assert runs_ours(twin, X)
    assert_alike(twin, theirs)


class Drops(nn.Module):
    def forward(self, weight):
        return nn.functional.dropout(weight)


def hook(cell):
    cell.register_forward_pre_hook(lambda _, args: (-args[0], *args[1:]))
    cell.register_forward_hook(lambda _, args, result: 2 * result)


CHANGES = {
    "a write through data": lambda m: m.weight_hh.data.mul_(2),
    "a new Parameter": lambda m: setattr(m, "weight_ih", nn.Parameter(-m.weight_ih)),
    "an attribute that hides a Parameter": lambda m: vars(m).update(weight_ih=-m.weight_ih.data),
    "assigning": lambda m: m.load_state_dict(
        {k: -v for k, v in m.state_dict().items()}, assign=True
    ),
    "one bias": lambda m: setattr(m, "bias_hh", None),
    "pruning": lambda m: prune.l1_unstructured(m, "weight_hh", 0.5),
    "a parametrization with a state": lambda m: spectral_norm(m, "weight_hh"),
    "a random parametrization": lambda m: parametrize.register_parametrization(
        m, "weight_hh", Drops()
    ),
    "hooks": hook,
    "another class": lambda m: setattr(m, "__class__", Doubled),
}


@each_mode
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_sees_a_change(mode, change):
    results = []
    for cell in twins("gru"):
        torch.manual_seed(0)
        given = (X,) if change == "another class" else (X, H)
        with mode():
            before = cell(*given)
        CHANGES[change](cell)
        with mode():
            results.append([cell(*given), cell(*given), cell.state_dict(), torch.rand(1)])
        assert not torch.allclose(results[-1][0], before)
    torch.testing.assert_close(*results)


class Negates(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        args = (-args[0], *args[1:]) if func is torch.gru_cell else args
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("target", ["forward", "op", "mode"])
@torch.no_grad()
def test_patches_and_modes_are_honoured(target, monkeypatch):
    ours, theirs = twins("gru")
    expected, forward = theirs(-X), nn.GRUCell.forward
    ours(X)
    if target == "forward":
        monkeypatch.setattr(nn.GRUCell, "forward", lambda self, x: forward(self, -x))
    if target == "op":
        monkeypatch.setitem(vars(torch._VF), "gru_cell", lambda x, *rest: torch.gru_cell(-x, *rest))
    with Negates() if target == "mode" else nullcontext():
        torch.testing.assert_close(ours(X), expected)


def autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        return model.float()(X.float())


def flops(model):
    with FlopCounterMode(display=False) as counter:
        model(X)
    assert counter.get_total_flops()
    return counter.get_total_flops()


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)(X)


def exported(model, strict=False):
    program = torch.export.export(model, (X,), strict=strict)
    assert "cudnn_rnn" not in program.graph_module.code
    return program.module()(-X)


def reloaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    assert "cudnn_rnn::" not in str(scripted.inlined_graph)
    return torch.jit.load(io.BytesIO(file.getvalue()))(-X)


def quantized(model):
    result = torch.ao.quantization.quantize_dynamic(model.float())
    assert type(result.cell) is not type(model.cell)
    return result(X.float())


def forward_mode(model):
    with torch.autograd.forward_ad.dual_level():
        results = model(torch.autograd.forward_ad.make_dual(X, -X))
        return [tuple(torch.autograd.forward_ad.unpack_dual(each)) for each in tensors(results)]


TOOLS = {
    "autocast": autocast,
    "flops": flops,
    "compile": compiled,
    "export": exported,
    "strict export": lambda model: exported(model, strict=True),
    "jit.script": lambda model: reloaded(torch.jit.script(model)),
    "jit.trace": lambda model: reloaded(torch.jit.trace(model, X)),
    "fx": lambda model: torch.fx.symbolic_trace(model)(X),
    "vmap": lambda model: torch.vmap(model)(torch.stack([X, -X])),
    "forward mode": forward_mode,
    "functional_call": lambda model: torch.func.functional_call(
        model, {name: -weight for name, weight in model.named_parameters()}, X
    ),
    "quantize_dynamic": quantized,
    "complex": lambda model: model.to(torch.complex128)(X * 1j),
}


@each_mode
@pytest.mark.parametrize("tool", where_available(TOOLS))
@pytest.mark.parametrize(("kind", "way"), [("lstm", "converted"), ("gru", "constructed")])
def test_tools_treat_a_cell_as_stock(mode, tool, kind, way):
    if (tool, kind) == ("vmap", "lstm"):
        kind = "tanh"  # Torch has no rule for its LSTM cell.
    with mode():
        torch.testing.assert_close(*(TOOLS[tool](Model(cell)) for cell in twins(kind, way)))


@each_kind
def test_opacus_treats_a_cell_as_stock(kind):
    opacus = pytest.importorskip("opacus")
    cudnn_rnn.opacus.register()
    ours, theirs = (opacus.GradSampleModule(nn.Sequential(cell)) for cell in twins(kind))

    def samples(model):
        next(tensors(model(X))).square().sum().backward()
        return [weight.grad_sample for weight in model.parameters()]

    assert_same_ending(samples, [ours, theirs])
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(X), theirs.eval()(X))


ODD_CALLS = {
    "features": lambda m, h: m(X[:, :3]),
    "0-D": lambda m, h: m(X[0, 0]),
    "3-D": lambda m, h: m(X[None]),
    "float32": lambda m, h: m(X.float()),
    "integers": lambda m, h: m(X.long()),
    "a list": lambda m, h: m(X.tolist()),
    "None": lambda m, h: m(None),
    "sparse": lambda m, h: m(X.to_sparse()),
    "keywords": lambda m, h: m(hx=h(H), input=X),
    "a wrong keyword": lambda m, h: m(X, resets=None),
    "state's batch": lambda m, h: m(X, h(H[:1])),
    "state's features": lambda m, h: m(X, h(H[:, :2])),
    "3-D state": lambda m, h: m(X, h(H[None])),
    "unbatched state": lambda m, h: m(X[:1], h(H[0])),
    "batched state": lambda m, h: m(X[0], h(H[:1])),
    "state's dtype": lambda m, h: m(X, h(H.float())),
    "c's dtype": lambda m, h: m(X, (H, H.float())),
    "state of numbers": lambda m, h: m(X, h(1.0)),
    "other state": lambda m, h: m(X, H if isinstance(m, nn.LSTMCell) else (H, H)),
    "a list of states": lambda m, h: m(X, [H, H]),
    "three states": lambda m, h: m(X, (H, H, H)),
    "half a state": lambda m, h: m(X, (H, None)),
    "nonlinearity": lambda m, h: vars(m).update(nonlinearity="gelu") or m(X),
    "a bias of one number": lambda m, h: setattr(m, "bias_ih", nn.Parameter(H[0, :1])) or m(X),
}


@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
@pytest.mark.parametrize("call", ODD_CALLS)
@each_mode
def test_an_odd_call_ends_as_in_torch(kind, call, mode):
    with mode():
        assert_same_ending(lambda m: ODD_CALLS[call](m, lambda h: state_of(m, h)), twins(kind))


@each_kind
@pytest.mark.parametrize("sizes", [(0, 5), (4, 0)])
@each_mode
def test_a_cell_without_inputs_or_units(kind, sizes, mode):
    with mode():
        torch.testing.assert_close(*(m(X[:, : sizes[0]]) for m in twins(kind, "converted", *sizes)))
