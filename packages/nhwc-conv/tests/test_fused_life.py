"""A fused model computes what the original does, whatever is done to it later."""

import copy
import functools
import gc
import inspect
import pickle
import random
import threading
import weakref
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.swa_utils import update_bn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from nhwc_conv import FrozenBatchNorm2d, _direct, freeze_norms, fuse
from nhwc_conv._fusion import backend, capture
from support.blocks import (
    WHOLE,
    Block,
    assert_equivalent,
    conv,
    convolutions_on_torch,
    images,
    ops_of,
    prepared,
    residual,
    step,
    unit,
)
from support.torchscript import needs_jit

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::nhwc_conv.FusionWarning")]


def network():
    return prepared(nn.Sequential(Block(residual), unit(nn.ReLU())))


def pair(model=None):
    """A fused model that has run, and a stock copy."""
    model = network() if model is None else prepared(model)
    fused, stock = fuse(model), copy.deepcopy(model)
    assert_equivalent(fused, stock)
    return fused, stock


def train(model, x):
    optimiser = torch.optim.SGD(model.train().parameters(), 0.1)
    for _ in range(3):
        optimiser.zero_grad()
        (model(x) - x).square().mean().backward()
        optimiser.step()


def test_train_means_train():
    (fused, stock), x = pair(), images()
    for model in fused, stock:
        train(model, x)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict())
    assert fused[0].norm.num_batches_tracked == 3
    assert fused.fusion_report.fused["0.conv"] == WHOLE


def test_update_bn_gives_the_statistics_that_stock_does():
    (fused, stock), batches = pair(), [images(), images()]
    for model in fused, stock:
        update_bn(batches, model)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict())
    assert_equivalent(fused, stock)


def test_it_shares_all_its_state_with_the_original():
    model = network()
    fused = fuse(model)
    assert (type(model), repr(fused), list(fused.state_dict())) == (
        nn.Sequential,
        repr(model),
        list(model.state_dict()),
    )
    assert convolutions_on_torch(model) == 2
    fused.float().train().append(nn.Tanh())
    assert (model.training, len(model), {t.dtype for t in model.buffers()}) == (
        True,
        3,
        {torch.float32, torch.int64},
    )
    assert_equivalent(fused.double().eval(), model)


def hook(layer, args, y):
    return 2 * y


def merge_an_adapter(m):
    m[0].conv.weight.data = m[0].conv.weight.data * 2


def drop_statistics(m):
    m[0].norm.running_mean = m[0].norm.running_var = None


CHANGES = {
    "a hook on a convolution": lambda m: m[0].conv.register_forward_hook(hook),
    "a hook on a container": lambda m: m[1].register_forward_pre_hook(lambda _, args: args[0] + 1),
    "a backward hook": lambda m: m[1][0].register_full_backward_hook(
        lambda _, grads, __: (2 * grads[0],)
    ),
    "a longer container": lambda m: m[1].insert(1, nn.Tanh()),
    "another dilation": lambda m: vars(m[0].conv).update(dilation=(2, 2), padding=(2, 2)),
    "seamless tiling": lambda m: setattr(
        m[0].conv, "_conv_forward", lambda x, w, b: F.conv2d(F.pad(x, [1] * 4, "circular"), w, b)
    ),
    "a frozen weight": lambda m: m[0].conv.requires_grad_(False),
    "a merged adapter": merge_an_adapter,
    "no statistics": drop_statistics,
    "synchronised norms": nn.SyncBatchNorm.convert_sync_batchnorm,
    "channels_last weights": lambda m: m.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", CHANGES)
def test_later_changes_take_effect(name):
    fused, stock = pair()
    for model in fused, stock:
        CHANGES[name](model)
    assert_equivalent(fused, stock)
    assert fused.fusion_report.fused


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function is torch.conv2d else result


PATCHES = {
    "ReLU.forward": lambda: mock.patch.object(nn.ReLU, "forward", lambda self, x: x.tanh()),
    "Conv2d._conv_forward": lambda: mock.patch.object(
        nn.Conv2d, "_conv_forward", lambda self, x, w, b: torch.conv2d(x, -w, b, padding=1)
    ),
    "F.conv2d": lambda: mock.patch.object(F, "conv2d", lambda *args: 2 * torch.conv2d(*args)),
    "F.batch_norm": lambda: mock.patch.object(F, "batch_norm", lambda x, *args: x + 1),
    "a function mode": Doubling,
    "a global hook": lambda: nn.modules.module.register_module_forward_hook(hook),
}


@pytest.mark.parametrize("name", PATCHES)
def test_patches_take_effect_for_as_long_as_they_last(name):
    fused, stock = pair()
    with PATCHES[name]():
        assert_equivalent(fused, stock)
    assert_equivalent(fused, stock)
    assert convolutions_on_torch(fused) == 0


@torch.no_grad()
def teacher(m, x):
    return m.teacher(x)


@torch.autocast("cpu", enabled=False)
def float32_head(m, x):
    return m.head(x.float())


def test_decorators_hold():
    model = Block(
        lambda m, x: float32_head(m, residual(m, x) * teacher(m, x)), teacher=unit(), head=unit()
    )
    fused = fuse(prepared(model).float())
    with torch.autocast("cpu", torch.bfloat16):
        y = fused(images().float())
    y.sum().backward()
    assert (y.dtype, fused.teacher[0].weight.grad) == (torch.float32, None)
    assert len(fused.fusion_report.fused) == 3


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def test_double_backward_through_a_function_and_numpys_generator():
    fused, stock = pair(Block(lambda m, x: Cube.apply(residual(m, x))))

    def penalty(model, x):
        np.random.seed(0)
        (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), model.conv.weight)

    x = images().requires_grad_()
    for model in fused, stock:
        model.function = lambda m, x: Cube.apply(residual(m, x)) * np.random.rand()
    torch.testing.assert_close(penalty(fused, x), penalty(stock, x))


@functools.lru_cache
def projection(size):
    return torch.randn(size, dtype=torch.float64)


def shuffled(m, x):
    order = list(range(4))
    random.shuffle(order)
    return residual(m, x)[:, order]


def forgiving(m, x):
    try:
        return torch.linalg.cholesky(-residual(m, x))
    except RuntimeError:
        return x


@pytest.mark.parametrize(
    "function",
    [
        shuffled,
        lambda m, x: residual(m, x) * m.generator.random(),
        lambda m, x: residual(m, x) * projection(6),
        forgiving,
    ],
)
def test_python_does_at_each_call_what_it_did(function):
    model, x = prepared(Block(function, generator=random.Random(0))), images()

    def calls(model):
        random.seed(0)
        return [model(x) for _ in range(3)]

    torch.testing.assert_close(calls(fuse(copy.deepcopy(model))), calls(model))


@pytest.mark.parametrize("asks", ["is_compiling", "is_dynamo_compiling", "is_exporting"])
def test_the_model_is_not_told_that_it_is_compiled_unless_it_is(asks):
    model = Block(lambda m, x: residual(m, x) + (5 if getattr(torch.compiler, asks)() else 1))
    (fused, stock), x = pair(model), images()
    assert fused.fusion_report.fused == {"conv": WHOLE}
    torch.compiler.reset()  # An older torch counts earlier tests' graphs against its limit.
    compiled = [torch.compile(each, backend="eager")(x) for each in (fused, stock)]
    torch.testing.assert_close(*compiled)


def test_other_threads_are_not_told_so_either():
    answers = []

    def find(*args, find_chains=backend.find_chains, **named):
        answers.append(torch.compiler.is_compiling())
        return find_chains(*args, **named)

    with mock.patch.object(backend, "find_chains", find):
        fuse(network())(images())
    assert answers == [False]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_transformer_encoder_gives_the_same_padding():
    def function(m, x):
        tokens = residual(m, x).flatten(2).transpose(1, 2)
        return m.encoder(tokens, src_key_padding_mask=(torch.arange(36) > 20).expand(len(x), 36))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    model, x = prepared(Block(function, encoder=encoder)), images()
    with torch.no_grad():
        torch.testing.assert_close(fuse(model)(x), model(x))


class Counting(Block):
    def __init__(self, has_break):
        super().__init__(None)
        self.calls, self.seen, self.has_break = 0, [], has_break

    def forward(self, x, index):
        if self.has_break:
            torch._dynamo.graph_break()
        self.calls += 1
        y = F.dropout(residual(self, x))
        self.seen.append(y.detach().sum())
        y = y.index_select(1, index)
        self.calls += 100
        return y


@pytest.mark.parametrize("has_break", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_an_error_leaves_what_it_would_in_the_original(has_break, training):
    stock, x = prepared(Counting(has_break)).train(training), images()
    fused, states = fuse(copy.deepcopy(stock)), []
    for model in fused, stock:
        torch.manual_seed(0)
        model(x, torch.tensor([0]))
        with pytest.raises((IndexError, RuntimeError), match=r"out of (DATA bounds|range)"):
            model(x, torch.tensor([9]))
        states.append([model.calls, model.seen, model.state_dict(), torch.rand(1)])
    torch.testing.assert_close(*states)
    assert states[0][0] == 102
    assert fused.fusion_report.fused == {"conv": WHOLE}


def selected(m, x):
    return residual(m, x).index_select(1, m.index)


def with_except(m, x):
    try:
        with torch.no_grad():
            return selected(m, x)
    except (IndexError, RuntimeError):
        return x


def with_finally(m, x):
    try:
        return selected(m, x)
    finally:
        m.lock.release()


def with_a_context(m, x):
    with suppress(IndexError, RuntimeError):
        x = selected(m, x)
    return x


@torch.no_grad()
@torch.autocast("cpu")
def with_modes(m, x):
    return selected(m, x)


@torch.inference_mode()
def with_inference_mode(m, x):
    return selected(m, x)


def with_one_attention(m, x):
    with sdpa_kernel(SDPBackend.MATH):
        return selected(m, x)


def with_a_transform(m, x):
    return torch.func.grad(lambda y: y.index_select(1, m.index).sum())(residual(m, x))


@pytest.mark.parametrize(
    "function",
    [
        with_except,
        with_finally,
        with_a_context,
        with_modes,
        with_inference_mode,
        with_one_attention,
        with_a_transform,
    ],
)
def test_an_error_is_handled_as_in_the_original(function):
    stock, x, outcomes = prepared(Block(function, index=torch.tensor([9]))), images(), []
    fused = fuse(copy.deepcopy(stock))
    for model in fused, stock:
        model.lock, has_returned = threading.Lock(), False
        model.lock.acquire()
        with suppress(IndexError, RuntimeError):
            has_returned = model(x) is x
        assert torch.is_grad_enabled()
        assert not torch.is_inference_mode_enabled()
        assert not torch.is_autocast_enabled("cpu")
        assert torch.backends.cuda.flash_sdp_enabled()
        with torch.autograd.graph.save_on_cpu():
            outcomes.append([has_returned, model.lock.locked()])
    assert outcomes[0] == outcomes[1]
    assert fused.fusion_report.fused == {"conv": WHOLE}


def test_the_rerun_after_an_error_hides_no_fault_of_a_kernel():
    fused = fuse(prepared(Counting(has_break=False)))
    with (
        mock.patch.object(_direct, "run", side_effect=KeyError("slip")),
        pytest.raises(KeyError, match="slip"),
    ):
        fused(images(), torch.tensor([0]))


class Keeping(Block):
    def __init__(self):
        super().__init__(None)
        self.conv.register_forward_hook(self.keep)

    def keep(self, layer, args, y):
        self.kept = y.detach()

    def forward(self, x):
        return residual(self, x) + self.kept


@pytest.mark.parametrize("remake", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copys_hooks_are_bound_to_the_copy(remake):
    fused, stock = pair(Keeping())
    assert_equivalent(remake(fused), stock)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_write_to_the_original_is_seen_at_once(is_compiled):
    model = prepared(Keeping())
    stock, fused = copy.deepcopy(model), fuse(model)

    def call(m, x):
        return m(x) * m.kept

    run = torch.compile(call, backend="eager", fullgraph=True) if is_compiled else call
    for x in images(), images(), images():
        torch.testing.assert_close(run(fused, x), call(stock, x))
        torch.testing.assert_close([fused.kept, model.kept], [stock.kept] * 2)
    assert not fused.fusion_report.untraced


def test_a_forward_on_the_instance_and_the_name_of_its_class():
    model = network()
    model.forward = functools.partial(lambda m, x: 2 * nn.Sequential.forward(m, x), model)
    fused = fuse(model)
    assert_equivalent(fused, model)
    assert (len(fused.fusion_report.fused), str(type(fused))) == (2, str(type(model)))


def test_a_checkpoint_inside_with_a_norm_that_trains():
    model = Block(lambda m, x: checkpoint(residual, m, x, use_reentrant=False))
    (fused, stock), x = pair(model), images()
    for each in fused, stock:
        train(each, x)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict())


@pytest.mark.parametrize("make", [network, lambda: unit(nn.ReLU(), conv(), nn.Conv2d(4, 4, 1))])
@pytest.mark.parametrize("training", [False, True])
def test_weights_that_are_offloaded_between_the_passes(make, training):
    stock, x = prepared(make()).train(training), images().requires_grad_()
    fused = fuse(copy.deepcopy(stock))
    loss = fused(x).sum()
    for weight in (each for each in fused.parameters() if each.dim() == 4):
        buffer, weight.data = weight.data, weight.data.clone()
        buffer.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(stock(x).sum(), x))


def test_a_torchvision_feature_extractor_keeps_its_mode():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    model = prepared(
        nn.Sequential(
            unit(nn.ReLU()), Block(lambda m, x: residual(m, x) * (2 if m.training else 3))
        )
    )
    extractor = extraction.create_feature_extractor(model, ["1"]).eval()
    stock, fused, x = copy.deepcopy(extractor).eval(), fuse(extractor), images()
    assert not any(module.training for module in fused.modules())
    for training in False, True, False:
        torch.testing.assert_close(fused.train(training)(x), stock.train(training)(x))
        torch.testing.assert_close(extractor(x), stock(x))
    assert len(fused.fusion_report.fused) == 2


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_inside_saves_its_memory_and_draws_the_same_masks(is_reentrant):
    def function(m, x):
        return checkpoint(lambda x: F.dropout(residual(m, x)).sin(), x, use_reentrant=is_reentrant)

    model, x = prepared(Block(function)), images()
    fused, grads, saved = fuse(copy.deepcopy(model)), [], []
    for each in fused, model:
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = each(x.clone().requires_grad_())
        y.sum().backward()
        grads.append([p.grad for p in each.parameters()])
    torch.testing.assert_close(*grads)
    assert fused.fusion_report.fused == {"conv": WHOLE}
    assert sum(t.shape == x.shape for t in saved) == 2


@pytest.mark.parametrize("watch", ["nothing", "a hook", "a FLOP counter"])
def test_a_checkpoint_around_it_that_is_watched_on_the_way_forward(watch):
    (fused, stock), x, seen = pair(), images().requires_grad_(), []
    watchers = {
        "nothing": nullcontext,
        "a hook": lambda: fused[0].conv.register_forward_hook(lambda *args: seen.append(args[2])),
        "a FLOP counter": lambda: FlopCounterMode(display=False),
    }
    with watchers[watch]():
        loss = checkpoint(fused, x * 1, use_reentrant=False).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(stock(x).sum(), x))
    assert bool(fused.fusion_report.fused) == (watch == "nothing")


def test_another_thread_can_run_a_plain_model_meanwhile():
    plain, x, errors, done = network(), images(), [], threading.Event()
    expected = plain(x)

    def work():
        try:
            while not done.wait(0.001):
                assert torch.equal(plain(x), expected)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        copy.deepcopy(pair()[0])(x)
    finally:
        done.set()
        thread.join()
    assert not errors


def test_an_interrupted_capture_leaves_nothing_behind():
    model, call = network(), nn.Module.__call__
    fused = fuse(model)
    with (
        mock.patch.object(backend, "find_chains", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        fused(images())
    assert nn.Module.__call__ is call
    assert convolutions_on_torch(model) == 2
    assert convolutions_on_torch(fused) == 0


def test_a_fault_of_the_pass_is_not_hidden():
    with (
        mock.patch.object(backend, "find_chains", side_effect=KeyError("slip")),
        pytest.raises(RuntimeError, match="slip"),
    ):
        fuse(network())(images())


def test_the_twentieth_model_fuses_like_the_first():
    for width in range(1, 21):
        parts = (
            Block(lambda m, x: residual(m, x * 2 if x.sum() > 0 else x)),
            nn.Conv2d(4, width, 1),
        )
        fused = fuse(prepared(nn.Sequential(*parts)))
        fused(images(width).abs())
        assert fused.fusion_report.fused == {"0.conv": WHOLE}


def test_changing_sizes_settle_on_one_graph():
    model = network()
    fused = fuse(model)
    with mock.patch.object(backend, "find_chains", wraps=backend.find_chains) as traced:
        for side in range(5, 17):
            x = images(side)
            torch.testing.assert_close(step(fused, x), step(model, x))
            assert len(fused.fusion_report.fused) == 2
    assert traced.call_count == 2


def test_a_model_that_never_settles_stops_being_traced(monkeypatch):
    monkeypatch.setattr(capture, "_MOST_RETRACES", 3)
    model, x = prepared(Block(lambda m, x: residual(m, x) * len(m.tag), tag="")), images()
    fused = fuse(model)
    for _ in range(5):
        model.tag += "x"
        torch.testing.assert_close(fused(x), model(x))
    assert "traced again 3 times" in fused.fusion_report.untraced["the model"]


def test_it_is_freed():
    fused = pair()[0]
    alive = weakref.ref(fused[0].conv.weight)
    del fused
    gc.collect()
    assert alive() is None


class WithFeatures(Block):
    def forward_features(self, x):
        return residual(self, x)

    def forward(self, x, mask=None):
        return self.forward_features(x) if mask is None else self.forward_features(x) * mask


def test_its_signature_other_arguments_and_other_forward_methods():
    model, x = prepared(WithFeatures(None)), images()
    fused = fuse(model)
    assert inspect.signature(fused.forward) == inspect.signature(model.forward)
    for args, kwargs in [((x, x), {}), ((x,), {"mask": x}), ((), {"x": x})]:
        torch.testing.assert_close(fused(*args, **kwargs), model(*args, **kwargs))
        assert fused.fusion_report.fused == {"conv": WHOLE}
    assert convolutions_on_torch(fused.forward_features) == 0


@pytest.mark.filterwarnings("ignore")
def test_transforms_and_tracers_get_torchs_own_ops():
    (fused, stock), x = pair(), images()
    torch.testing.assert_close(torch.vmap(fused)(x[None]), stock(x)[None])
    torch.testing.assert_close(torch.func.jvp(fused, (x,), (x,)), torch.func.jvp(stock, (x,), (x,)))
    frozen = freeze_norms(prepared(unit(nn.ReLU())))
    torch.testing.assert_close(torch.fx.symbolic_trace(frozen)(x), frozen(x))
    for traced in torch.fx.symbolic_trace(fused), torch.export.export(fused, (x,)).module():
        torch.testing.assert_close(traced(x), stock(x))


@needs_jit
@pytest.mark.filterwarnings("ignore")
def test_torchscript_gets_torchs_own_ops():
    (fused, stock), frozen, x = pair(), freeze_norms(prepared(unit(nn.ReLU()))), images()
    torch.testing.assert_close(torch.jit.script(fuse(frozen))(x), frozen(x))
    torch.testing.assert_close(torch.jit.trace(fused, x)(x), stock(x))


@pytest.mark.parametrize(
    "remake",
    [copy.deepcopy, copy.copy, lambda m: pickle.loads(pickle.dumps(m)), fuse, lambda m: m[:]],
)
def test_it_can_be_copied(remake):
    fused, stock = pair(freeze_norms(network()))
    again = remake(fused).train()
    assert_equivalent(again, stock)
    assert again.fusion_report.fused == {"0.conv": WHOLE, "1.0": "conv -> norm -> relu"}


def with_a_break(m, x):
    y = residual(m, x)
    torch._dynamo.graph_break()
    return m.last(y)


@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize("is_nested", [False, True])
def test_it_stays_fused_under_torch_compile(is_whole, is_nested):
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model = network() if is_whole else prepared(Block(with_a_break, last=unit()))
    fused, x = fuse(model), images()
    outer = nn.Sequential(nn.Identity(), fused) if is_nested else fused
    torch.compiler.reset()
    compiled = torch.compile(outer, fullgraph=is_whole, backend=compiler)
    torch.testing.assert_close(step(compiled, x), step(model, x))
    assert len(fused.fusion_report.fused) == 2
    assert graphs
    assert convolutions_on_torch(compiled) == 0


@pytest.mark.example
def test_the_pass_is_a_backend_that_hands_the_rest_to_inductor():
    model, x = prepared(unit(nn.ReLU(), nn.Tanh())), images()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="nhwc_conv")
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))
        ops = ops_of(compiled, x)
    assert (ops["nhwc_conv::_native_conv2d"], ops["aten::tanh"]) == (1, 0)


class NormAndActivation(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(4)
        self.activation = nn.ReLU()

    def forward(self, x):
        return self.activation(super().forward(x))


def test_frozen_norms_stay_frozen_and_their_affine_terms_train():
    stock, x = prepared(nn.Sequential(Block(residual), conv(), NormAndActivation())), images()
    model = copy.deepcopy(stock)
    assert freeze_norms(model) is model
    assert list(model.state_dict()) == list(stock.state_dict())
    fused = fuse(model)
    update_bn([x], fused)
    assert nn.SyncBatchNorm.convert_sync_batchnorm(fused) is fused
    train(fused, x)
    assert fused.fusion_report.fused == {"0.conv": WHOLE, "1": "conv -> norm -> relu"}

    with mock.patch.object(stock, "train", return_value=stock):
        train(stock, x)
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert FrozenBatchNorm2d.from_torch(model[0].norm).eps == 1e-5


def test_pickles_of_format_1_open_with_their_norms_frozen():
    for model, x, y in torch.load(Path(__file__).with_name("fused-1.pt"), weights_only=False):
        again = pickle.loads(pickle.dumps(model.train()))
        torch.testing.assert_close([model(x), again(x)], [y, y])
        assert ops_of(model, x)["aten::batch_norm"] == 0
        assert model.fusion_report.fused["0.0"] == "conv -> norm -> relu"
