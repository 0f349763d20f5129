"""`fuse` keeps what a model computes and holds, and says what it left."""

import copy
import gc
import inspect
import pickle
import random
import signal
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from nhwc_conv import FusionWarning, fuse
from support.recorder import Recorder

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("error::nhwc_conv.FusionWarning")]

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
    """In eval mode, with norms that do something."""
    for module in model.modules():
        for name in ("weight", "bias", "running_mean", "running_var"):
            if hasattr(module, "running_var") and getattr(module, name) is not None:
                getattr(module, name).data.uniform_(0.5, 1.5)
    return model.double().eval()


def step(model, x):
    torch.manual_seed(2)
    x = x.detach().clone().requires_grad_()
    y = model(x * 1)
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    return y, torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True)


def assert_equivalent(fused, model, x=None):
    """Returns how many convolutions were left to torch."""
    x = torch.randn(2, 4, 6, 6, dtype=torch.float64) if x is None else x
    for layout in (torch.contiguous_format, torch.channels_last):
        x = x.contiguous(memory_format=layout)
        actual, expected = step(fused, x), step(model, x)
        torch.testing.assert_close(actual, expected)
        assert actual[0].is_contiguous() == expected[0].is_contiguous()
    return convolutions_on_torch(fused, x)


def convolutions_on_torch(fused, x):
    with Recorder("aten") as recorder:
        fused(x.clone())
    return sum(op is torch.ops.aten.convolution.default for op, *_ in recorder.calls)


@pytest.fixture
def torchvision():
    return pytest.importorskip("torchvision")


@pytest.mark.parametrize(("name", "convs", "blocks"), [("resnet18", 20, 8), ("resnet50", 53, 16)])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_torchvision_resnet(torchvision, name, convs, blocks, frozen):
    norm = torchvision.ops.FrozenBatchNorm2d if frozen else None
    model = prepared(getattr(torchvision.models, name)(norm_layer=norm, num_classes=5))
    for module in model.modules():
        if hasattr(module, "running_var"):
            module.running_var *= 4
    fused = fuse(model).train()
    report = fused.fusion_report
    assert (len(report.fused), list(report.fused.values()).count(WHOLE)) == (convs, blocks)
    assert (report.unfused, report.untraced, report.needs_channels_last) == ({}, {}, None)
    assert list(fused.state_dict()) == list(model.state_dict())
    assert isinstance(fused, torchvision.models.ResNet)
    assert assert_equivalent(fused, model, torch.randn(2, 3, 33, 40).double()) == 0


def test_torchvisions_detection_backbone(torchvision):
    make = torchvision.models.detection.backbone_utils.resnet_fpn_backbone
    model = prepared(make(backbone_name="resnet18", weights=None))
    with pytest.warns(FusionWarning, match="Not traced"):
        fused = fuse(model)
    assert len(fused.fusion_report.fused) == 20
    x = torch.randn(1, 3, 64, 64).double()
    torch.testing.assert_close(fused(x), model(x))
    assert type(fused.body(x)) is type(model.body(x))


def test_it_shares_parameters_keeps_keys_and_trains():
    model = prepared(nn.Sequential(Block(residual, unused=nn.Linear(2, 2)), nn.BatchNorm2d(4)))
    before, fused = copy.deepcopy(model), fuse(model).train()
    assert list(map(id, fused.parameters())) == list(map(id, model.parameters()))
    assert list(fused.state_dict()) == list(model.state_dict())
    assert repr(fused) == repr(model)
    assert [type(m) for m in model.modules()] == [type(m) for m in before.modules()]
    assert not any(m.training for m in model.modules())
    assert (fused[0].training, fused[0].norm.training, fused[1].training) == (True, False, True)

    before[1].train()
    x = torch.randn(2, 4, 6, 6).double()
    for each in (fused, before):
        optimiser = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            (each(x) - x).square().mean().backward()
            optimiser.step()
    torch.testing.assert_close(model.state_dict(), before.state_dict())


class LibrarysFrozenNorm(nn.Module):
    def __init__(self, eps_used=1e-5, names_eps=True):
        super().__init__()
        self.eps_used = eps_used
        if names_eps:
            self.eps = 1e-5
        self.register_buffer("num_batches_tracked", None)
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(4))

    def forward(self, x):
        state = self.running_mean, self.running_var, self.weight, self.bias
        return F.batch_norm(x, *state, eps=self.eps_used)


def weight_normed():
    return nn.utils.parametrizations.weight_norm(conv())


FUSIBLE = {
    "in-place add": (lambda: Block(residual), {"conv": WHOLE}),
    "functions": (
        lambda: Block(lambda m, x: torch.relu(torch.add(x, m.norm(m.conv(x))))),
        {"conv": WHOLE},
    ),
    "methods": (
        lambda: Block(lambda m, x: m.conv(x).add_(x).relu_()),
        {"conv": "conv -> add -> relu"},
    ),
    "sequential": (lambda: unit(nn.Identity(), nn.ReLU(True)), {"0": "conv -> norm -> relu"}),
    "no affine": (lambda: Block(residual, norm=nn.BatchNorm2d(4, affine=False)), {"conv": WHOLE}),
    "frozen class": (lambda: Block(residual, norm=LibrarysFrozenNorm()), {"conv": WHOLE}),
    "no eps": (lambda: Block(residual, norm=LibrarysFrozenNorm(names_eps=False)), {"conv": WHOLE}),
    "reflection": (
        lambda: Block(residual, conv=conv(padding_mode="reflect", groups=2)),
        {"conv": WHOLE},
    ),
    "same": (
        lambda: Block(residual, conv=conv(padding="same", dilation=2, bias=False)),
        {"conv": WHOLE},
    ),
    "parametrized": (lambda: Block(residual, conv=weight_normed()), {"conv": WHOLE}),
    "across modules": (
        lambda: Block(
            lambda m, x: m.norm(m.conv(x) + m.short(x)), conv=unit(), short=unit(), norm=nn.ReLU()
        ),
        {"conv.0": WHOLE, "short.0": "conv -> norm"},
    ),
    "called twice": (lambda: Block(lambda m, x: residual(m, residual(m, x))), {"conv": WHOLE}),
    "broadcast": (
        lambda: Block(lambda m, x: (m.norm(m.conv(x)) + x.mean((2, 3), True)).relu()),
        {"conv": WHOLE},
    ),
    "scaled add": (
        lambda: Block(lambda m, x: torch.add(m.norm(m.conv(x)), x, alpha=2)),
        {"conv": "conv -> norm"},
    ),
    "doubled": (lambda: Block(lambda m, x: (y := m.norm(m.conv(x))) + y), {"conv": "conv -> norm"}),
    "view": (lambda: Block(lambda m, x: residual(m, x).contiguous().view(2, -1)), {"conv": WHOLE}),
    "added to the input": (
        lambda: Block(lambda m, x: x.add_(m.norm(m.conv(x.clone()))) * x),
        {"conv": "conv -> norm"},
    ),
}


@pytest.mark.parametrize("name", FUSIBLE)
def test_chains(name):
    make, chains = FUSIBLE[name]
    model = prepared(make())
    fused = fuse(model)
    assert fused.fusion_report.fused == chains
    assert assert_equivalent(fused, model) == 0
    assert assert_equivalent(fused.train(), model) == 0


def dawdling(m, x):
    lists = []
    for _ in range(2000):
        lists = [lists]
    return residual(m, x)


def test_finalizers_that_interrupt_the_trace_are_left_alone():
    seen = SimpleNamespace(count=0, enough=False)

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            seen.count += 1
            if not seen.enough:
                Garbage()

    Garbage()
    try:
        assert fuse(prepared(Block(dawdling))).fusion_report.fused == {"conv": WHOLE}
        before = seen.count
        gc.collect()
        assert seen.count > before
    finally:
        seen.enough = True
    assert gc.isenabled()


def test_so_are_signal_handlers():
    seen = SimpleNamespace(count=0)

    def handler(*_):
        seen.count += 1

    model, before = prepared(Block(dawdling)), signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
    try:
        assert fuse(model).fusion_report.fused == {"conv": WHOLE}
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert seen.count > 0


def test_a_model_that_reads_strides_keeps_its_memory_format():
    model = prepared(Block(lambda m, x: residual(m, x).view(2, -1)))
    fused, x = fuse(model), torch.randn(2, 4, 6, 6).double()
    assert fused.fusion_report.needs_channels_last == "the model calls view"
    torch.testing.assert_close(fused(x), model(x))


class OwnForward(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight, self.bias, self.stride)


def residual_then_last(m, x):
    return m.last(residual(m, x))


def then(last):
    return Block(residual_then_last, last=last)


def then_by_function(stride):
    def function(m, x):
        return F.conv2d(residual(m, x), m.last.weight, stride=m.stride)

    return Block(function, last=nn.Conv2d(4, 8, 1), stride=stride)


def fuse_quietly(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FusionWarning)
        return fuse(model)


def assert_last_layer_learns_alike(fused, model):
    """`fused` is in float32, for oneDNN. The other gradients jump where a ReLU's input is tiny."""
    x = torch.randn(2, 4, 48, 48)
    (got,) = torch.autograd.grad(fused(x).sin().sum(), fused.last.weight)
    (want,) = torch.autograd.grad(model(x.double()).sin().sum(), model.last.weight)
    assert (got - want).norm() <= 1e-4 * want.norm()


@pytest.mark.parametrize(
    "model",
    [
        then(nn.Conv2d(4, 8, 1, stride=2)),
        then(OwnForward(4, 8, 1, stride=2)),
        then(nn.ConvTranspose2d(4, 2, 1, stride=2, output_padding=1)),
        then_by_function(stride=2),
    ],
)
def test_a_layer_that_torch_gets_wrong_in_channels_last_is_not_given_it(model):
    fused = fuse_quietly(copy.deepcopy(prepared(model)).float())
    assert "torch can get" in fused.fusion_report.needs_channels_last
    assert_last_layer_learns_alike(fused, model)


def test_a_pickle_that_would_give_it_channels_last_no_longer_does():
    model = prepared(then(nn.Conv2d(4, 8, 1, stride=2)))
    stored = fuse(copy.deepcopy(model).float())
    stored._fused_recipe.converts_layout = True  # As 0.1.0 left it.
    with pytest.warns(FusionWarning, match="torch can get"):
        loaded = pickle.loads(pickle.dumps(stored))
    assert_last_layer_learns_alike(loaded, model)
    assert convolutions_on_torch(loaded, torch.randn(2, 4, 6, 6)) == 1


@pytest.mark.parametrize(
    "model",
    [
        then(nn.Conv2d(4, 8, 1)),
        then(OwnForward(4, 8, 3, stride=2)),
        then(nn.ConvTranspose2d(4, 16, 1, stride=2)),
        then_by_function(stride=1),
        then_by_function(stride=(1, 1)),
    ],
)
def test_other_layers_on_torch_allow_channels_last(model):
    report = fuse_quietly(prepared(model)).fusion_report
    assert (report.fused, report.needs_channels_last) == ({"conv": WHOLE}, None)


def hooked(module):
    module.register_forward_hook(lambda module, args, output: 2 * output)
    return module


class Standardised(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


UNFUSIBLE = {
    "its norm has hooks": lambda: Block(residual, norm=hooked(nn.BatchNorm2d(4))),
    "it has hooks": lambda: Block(residual, conv=hooked(conv())),
    "its class has its own forward": lambda: Block(residual, conv=Standardised(4, 4, 1)),
    "its norm is not a plain batch norm": lambda: Block(residual, norm=LibrarysFrozenNorm(1e-3)),
    "its norm has no running statistics": lambda: Block(
        residual, norm=nn.BatchNorm2d(4, track_running_stats=False)
    ),
    "its output is also used elsewhere": lambda: Block(lambda m, x: m.norm(y := m.conv(x)) * y),
}


@pytest.mark.parametrize("reason", UNFUSIBLE)
def test_what_is_left_is_reported(reason):
    model = prepared(UNFUSIBLE[reason]())
    with pytest.warns(FusionWarning, match=f"conv: {reason}"):
        fused = fuse(model)
    assert (fused.fusion_report.fused, fused.fusion_report.unfused) == ({}, {"conv": reason})
    assert assert_equivalent(fused, model) == 1


@pytest.mark.parametrize(
    "change", [lambda x: x.mul_(2), lambda x: F.relu(x, True), lambda x: x[:1].zero_() + x]
)
def test_a_convolution_does_not_move_past_a_change_of_its_input(change):
    model = prepared(Block(lambda m, x: m.norm(m.conv(x)) + m.change(x), change=change))
    with pytest.warns(FusionWarning, match="may change in place"):
        fused = fuse(model)
    x = torch.randn(2, 4, 6, 6).double()
    with torch.no_grad():
        torch.testing.assert_close(fused(x.clone()), model(x.clone()))


def test_a_norm_in_training_mode_is_left_to_train():
    model = prepared(Block(residual)).train()
    with pytest.warns(FusionWarning, match="its norm is in training mode"):
        fused = fuse(model)
    assert fused.norm.training
    assert assert_equivalent(fused, model) == 1


def without_gradients(m, x):
    with torch.no_grad():
        y = m.conv(x)
    return m.norm(y) + m.inner(x)


def without_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return m.inner(residual(m, x))


def counting(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return m.inner(residual(m, x))


def recording(m, x):
    m.seen.append(x)
    return m.inner(residual(m, x))


def pruning(m, x):
    m.conv.weight.data *= m.conv.weight > 0
    return m.inner(residual(m, x))


def clipping(m, x):
    for parameter in m.conv.parameters():
        parameter.data.clamp_(-0.01, 0.01)
    return m.inner(residual(m, x))


def forgiving(m, x):
    try:
        count = len(x)
    except Exception:
        count = 1
    return m.inner(residual(m, x)) / count


class Sometimes(nn.Module):
    def forward(self, x):
        return x if len(x) > 8 else None


OUTSIDE = []


def scaled(factor):
    return lambda m, x: m.inner(residual(m, x) * factor)


UNTRACEABLE = {
    "control flow": lambda m, x: m.inner(residual(m, x) if x.sum() < 1e9 else x),
    "has a `with`": without_gradients,
    "a `with`": without_autocast,
    "or a `try`": forgiving,
    "assigns to calls": counting,
    "assigns to data": pruning,
    "alters seen": recording,
    "uses parameters": clipping,
    "uses OUTSIDE": lambda m, x: m.inner(residual(m, OUTSIDE.append(x) or x)),
    "uses factor": scaled(2),
    "uses config": lambda m, x: m.inner(residual(m, x) * m.config.gain),
    "uses plain": lambda m, x: m.inner(residual(m, x) * float(m.plain)),
    "uses random": lambda m, x: m.inner(residual(m, x) if random.random() < 2 else x),
    "uses rand": lambda m, x: m.inner(residual(m, x) + torch.rand(1, 1, 1, 1)),
    "uses type": lambda m, x: m.inner(residual(m, x) * (2 if type(x) is torch.Tensor else 3)),
    "uses is_grad_enabled": lambda m, x: m.inner(residual(m, x) * torch.is_grad_enabled()),
    "uses is_autocast_enabled": lambda m, x: m.inner(residual(m, x) + torch.is_autocast_enabled()),
    "uses checkpoint": lambda m, x: checkpoint(m.inner, residual(m, x), use_reentrant=False),
    "tests the type": lambda m, x: m.inner(
        residual(m, x) * (2 if isinstance(x, torch.Tensor) else 3)
    ),
    "type of a value": lambda m, x: m.inner(residual(m, x) * (2 if torch.is_tensor(x) else 3)),
    "for .mask": lambda m, x: m.inner(residual(m, x) * (2 if hasattr(x, "mask") else 3)),
    "for .grad": lambda m, x: m.inner(residual(m, x) * (2 if m.conv.bias.grad is None else 3)),
    "by identity": lambda m, x: m.inner(residual(m, x) * (2 if x.dtype is torch.double else 3)),
    "which maybe may return": lambda m, x: m.inner(
        residual(m, x) * (2 if m.maybe(x) is None else 3)
    ),
}


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_a_forward_that_a_graph_would_change_is_kept_and_its_parts_are_fused(reason):
    state = {"seen": [], "config": SimpleNamespace(gain=2), "plain": torch.tensor(2)}
    model = prepared(Block(UNTRACEABLE[reason], inner=Block(residual), maybe=Sometimes(), **state))
    before = copy.deepcopy(model.state_dict())
    OUTSIDE.clear()
    with pytest.warns(FusionWarning, match=f"Not traced: the model: .*{reason}"):
        fused = fuse(model)
    assert fused.fusion_report.fused == {"inner.conv": WHOLE}
    assert (fused.seen, model.seen, OUTSIDE, hasattr(fused, "calls")) == ([], [], [], False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert assert_equivalent(fused, model) == 1


def test_each_mode_has_its_own_graph():
    model = prepared(Block(lambda m, x: residual(m, x) * (2 if m.training else 3)))
    fused = fuse(model)
    assert assert_equivalent(fused, model) == 0
    model.train().norm.eval()
    assert assert_equivalent(fused.train(), model) == 0


class WithMask(Block):
    def forward(self, x, mask=None):
        return residual(self, x) if mask is None else residual(self, x) * mask


def test_other_arguments_and_unbatched_input_take_the_original_code():
    model = prepared(WithMask(None))
    fused, x = fuse(model), torch.randn(2, 4, 6, 6).double()
    assert assert_equivalent(fused, model) == 0
    for args, kwargs in [((x, x), {}), ((x,), {"mask": x}), ((), {"x": x})]:
        torch.testing.assert_close(fused(*args, **kwargs), model(*args, **kwargs))
    plain = nn.Sequential(conv(), nn.ReLU()).double()
    torch.testing.assert_close(fuse(plain)(x[0]), plain(x[0]))


CHANGES = {
    "an attribute": lambda m: setattr(m, "gain", 5),
    "a hook on a member": lambda m: hooked(m.conv[1]),
    "a hook on a container": lambda m: hooked(m.conv),
    "a longer container": lambda m: m.conv.append(nn.Tanh()),
    "another activation": lambda m: setattr(m, "norm", nn.Tanh()),
    "another dilation": lambda m: vars(m.conv[0]).update(dilation=(2, 2), padding=(2, 2)),
    "a thawed norm": lambda m: setattr(m.conv[1], "training", True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_later_changes_take_effect(name):
    model = prepared(
        Block(lambda m, x: m.gain * m.norm(m.conv(x) + x), conv=unit(), norm=nn.ReLU(), gain=2)
    )
    fused = fuse(model)
    CHANGES[name](model)
    CHANGES[name](fused)
    breaks_the_chain = name in ("a hook on a member", "a longer container", "a thawed norm")
    assert assert_equivalent(fused, model) == breaks_the_chain


GAIN = 2


def configurable(m, x):
    y = m.act(residual(m, x)) * m.gains[0] * m.options["gain"] * getattr(m, "extra", 1) * GAIN
    for layer in m.layers:
        y = layer(y)
    return y * m.drop.p * (2 if m.conv.bias is None else 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.gains.insert(0, 5),
        lambda m: m.options.update(gain=5),
        lambda m: setattr(m, "act", torch.sigmoid),
        lambda m: setattr(m, "extra", 5),
        lambda m: setattr(m.drop, "p", 0.1),
        lambda m: setattr(m.conv, "bias", None),
        lambda m: m.layers.append(nn.Tanh()),
        lambda m: globals().update(GAIN=5),
    ],
)
def test_whatever_a_forward_read_is_watched(change, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 2)
    state = {"act": torch.tanh, "gains": [2], "options": {"gain": 2}, "drop": nn.Dropout()}
    model = prepared(Block(configurable, layers=nn.ModuleList([nn.Softplus()]), **state))
    fused = fuse(model)
    assert assert_equivalent(fused, model) == 0
    change(model)
    change(fused)
    assert assert_equivalent(fused, model) == 1


def test_an_argument_that_may_hold_none():
    model = prepared(Block(lambda m, x: residual(m, x[0]) * (2 if x[1] is None else 3)))
    x = torch.randn(2, 4, 6, 6).double()
    torch.testing.assert_close(fuse(model)([x, None]), model([x, None]))


def test_global_hooks_and_those_bound_to_the_model():
    model = prepared(Block(lambda m, x: m.last(residual(m, x)), last=nn.Tanh(), gain=1))
    model.last.register_forward_hook(partial(lambda owner, _, args, y: y * owner.gain, model))
    fused, expected = fuse(model), copy.deepcopy(model)
    fused.gain = expected.gain = 3
    assert assert_equivalent(fused, expected) == 0
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: 2 * y):
        assert assert_equivalent(fused, expected) == 1


def through_a_view(m, x):
    y = residual(m, x) * 1
    y.flatten(1).add_(1)
    return y


@pytest.mark.parametrize("function", [through_a_view, lambda m, x: residual(m, x.mul_(2))])
def test_a_change_in_place_reaches_what_it_did(function):
    model = prepared(Block(function))
    fused, (ours, theirs) = fuse(model), torch.randn(2, 4, 6, 6).double().repeat(2, 1, 1, 1, 1)
    assert "changes in place" in fused.fusion_report.needs_channels_last
    torch.testing.assert_close((fused(ours), ours), (model(theirs), theirs))


def test_a_later_hook_sees_the_layout_that_it_would_have():
    fused, seen = fuse(prepared(unit(nn.ReLU(), nn.Tanh()))), []
    fused[3].register_forward_hook(lambda module, args, y: seen.append(y.is_contiguous()))
    fused(torch.randn(2, 4, 6, 6).double())
    assert seen == [True]


def test_calls_of_a_parametrized_convolution_keep_their_order():
    normed = nn.utils.parametrizations.spectral_norm(conv())
    model = Block(lambda m, x: F.relu(m.conv(x) + m.conv(x * x)), conv=normed).double()
    normed.parametrizations.weight.original.data.normal_()
    expected, x = copy.deepcopy(model), torch.randn(2, 4, 6, 6).double()
    fused = fuse(model)
    assert fused.fusion_report.fused == {"conv": "conv -> add -> relu"}
    torch.testing.assert_close(fused(x), expected(x))


def test_compiled_parts_are_left_alone():
    model = prepared(nn.Sequential(unit(nn.ReLU()), torch.fx.symbolic_trace(unit(nn.ReLU()))))
    with pytest.warns(FusionWarning, match=r"Not traced: 1: .*torch\.fx"):
        fused = fuse(model)
    assert assert_equivalent(fused, model) == 1


def test_vmap_and_the_signature():
    model, x = prepared(WithMask(None)), torch.randn(3, 2, 4, 6, 6).double()
    torch.testing.assert_close(torch.vmap(fuse(model))(x), torch.vmap(model)(x))
    assert inspect.signature(fuse(model).forward) == inspect.signature(model.forward)


@pytest.mark.parametrize("remake", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), fuse])
def test_a_fused_model_can_be_copied(remake):
    model = prepared(nn.Sequential(Block(residual), unit(nn.ReLU())))
    again = remake(fuse(model)).train()
    assert again.fusion_report.fused == {"0.conv": WHOLE, "1.0": "conv -> norm -> relu"}
    assert assert_equivalent(again, model) == 0
    assert assert_equivalent(again[:1], model[:1]) == 0


def test_a_fused_model_compiles_and_exports():
    model = prepared(nn.Sequential(Block(residual), unit(nn.ReLU())))
    fused, x = fuse(model), torch.randn(2, 4, 6, 6).double()
    torch.compiler.reset()
    torch.testing.assert_close(
        step(torch.compile(fused, fullgraph=True, backend="aot_eager"), x), step(model, x)
    )
    program = torch.export.export(fused, (x,))
    assert (
        sum(node.target is torch.ops.nhwc_conv.conv2d.default for node in program.graph.nodes) == 2
    )
    torch.testing.assert_close(program.module()(x), model(x))


def test_under_autocast(device):
    model = prepared(nn.Sequential(unit(nn.ReLU()), Block(residual))).to(device, torch.float32)
    x = torch.randn(2, 4, 6, 6, device=device)
    with torch.autocast(device, torch.bfloat16):
        actual, expected = fuse(model)(x), model(x)
    assert actual.dtype == expected.dtype
    assert torch.dist(actual.float(), model(x)) < torch.finfo(torch.bfloat16).eps * model(x).norm()


def test_bad_arguments_and_a_model_with_nothing_to_fuse():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        fuse(residual)
    with pytest.raises(ValueError, match="lazy parameters"):
        fuse(nn.LazyConv2d(4, 1))
    with pytest.warns(FusionWarning, match="Fused 0"):
        fuse(conv())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(fuse(unit(nn.Tanh(), conv()).eval()).fusion_report.unfused) == ["3"]
