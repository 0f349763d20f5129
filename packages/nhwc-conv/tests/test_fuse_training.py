"""`fuse` on norms that train: the chains that it finds, and what it keeps for the backward pass."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from nhwc_conv import fuse
from support.blocks import WHOLE, Block, conv, images, ops_of, prepared, residual, step, unit

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::nhwc_conv.FusionWarning")]


def assert_trains_alike(stock, run=lambda model: model):
    """In values, gradients, strides and statistics. Returns the fused model."""
    fused = fuse(copy.deepcopy(prepared(stock).train()))
    for layout in torch.contiguous_format, torch.channels_last:
        x = images().contiguous(memory_format=layout)
        actual, expected = step(run(fused), x), step(stock, x)
        torch.testing.assert_close([actual, fused.state_dict()], [expected, stock.state_dict()])
        assert actual[0].stride() == expected[0].stride()
    return fused


def every_activation():
    kinds = nn.ReLU(True), nn.ReLU6(True), nn.LeakyReLU(0.2), nn.SiLU(True), nn.Hardswish()
    return nn.Sequential(*map(unit, (*kinds, nn.GELU(), nn.GELU("tanh"), nn.Hardtanh(0, 1))))


def dense(m, x):
    maps = [x, m.conv(x)]
    for layer in m.layers:
        maps.append(layer(torch.cat(maps, 1)))
    return torch.cat(maps, 1)


def dense_block():
    layers = (nn.Sequential(nn.BatchNorm2d(c), nn.ReLU(), nn.Conv2d(c, 4, 1)) for c in (8, 12, 16))
    return Block(dense, layers=nn.ModuleList(layers))


def by_builtin(m, x):
    state = m.norm.weight, m.norm.bias, m.norm.running_mean, m.norm.running_var
    return torch.batch_norm(m.conv(x), *state, True, 0.3, 0.5, False).relu()


NAMES = "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu", "gelu_tanh"
CHAINS = {
    "activations": (
        every_activation,
        {f"{k}.0": f"conv -> norm -> {name}" for k, name in enumerate(NAMES)}
        | {"7.0": "conv -> norm"},
    ),
    "shortcut": (
        lambda: Block(lambda m, x: (m.norm(m.conv(x)) + m.short(x)).relu(), short=unit()),
        {"conv": WHOLE, "short.0": "conv -> norm"},
    ),
    "group norm first": (
        lambda: Block(lambda m, x: m.conv(F.silu(m.norm(x))) + x, norm=nn.GroupNorm(2, 4)),
        {"norm": "norm -> silu", "conv": "conv -> add"},
    ),
    "dense": (dense_block, {f"layers.{k}.0": "norm -> relu" for k in range(3)}),
    "builtin": (lambda: Block(by_builtin), {"conv": "conv -> norm -> relu"}),
    "no momentum": (lambda: Block(residual, norm=nn.BatchNorm2d(4, momentum=None)), None),
    "no state": (
        lambda: Block(residual, norm=nn.BatchNorm2d(4, affine=False, track_running_stats=False)),
        {"conv": WHOLE},
    ),
    "no norm": (lambda: nn.Sequential(conv(), nn.GELU(), conv()), {"0": "conv -> gelu"}),
    "as a weight": (
        lambda: Block(lambda m, x: F.conv2d(x, m.norm(m.conv(x)).relu(), padding=2).relu()),
        None,
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains(name):
    make, chains = CHAINS[name]
    report = assert_trains_alike(make()).fusion_report
    assert chains is None or report.fused == chains


def reads_statistics(m, x):
    return m.norm(m.conv(x)) + x * m.norm.running_mean.clone().view(-1, 1, 1)


def frozen_and_then_training(m, x):
    state = m.norm.running_mean, m.norm.running_var, m.norm.weight, m.norm.bias
    return m.conv(F.batch_norm(x, *state).relu()) + m.norm(x * 3 + 1)


def changes_the_residual(m, x):
    shortcut = x + 1
    y = (m.norm(m.conv(x)) + shortcut).relu()
    return y + shortcut.mul_(-1)


def changes_the_result(m, x):
    return m.conv(m.norm(x).mul_(2))


def assigns_to_the_residual(m, x):
    shortcut = x + 1
    y = (m.norm(m.conv(x)) + shortcut).relu()
    shortcut[:, 0] = 0
    return y + shortcut


def rounds_straight_through(m, x):
    y = m.norm(x)
    y.data.round_()
    return m.conv(y)


def takes_a_gradient(m, x):
    return torch.func.grad(lambda y: y.sin().sum())(m.norm(m.conv(x)).relu())


def adds_an_inference(m, x):
    with torch.inference_mode():
        shortcut = x * 2
    return (m.norm(x) + shortcut).relu()


@pytest.mark.parametrize(
    "function",
    [
        adds_an_inference,
        lambda m, x: F.dropout(F.silu(F.group_norm(m.conv(x), 2))),
        lambda m, x: m.conv(m.norm(x[:, :, ::4]).relu()),
        lambda m, x: m.norm(x[:1].expand_as(x)).relu(),
        reads_statistics,
        changes_the_residual,
        changes_the_result,
        assigns_to_the_residual,
        rounds_straight_through,
        takes_a_gradient,
        lambda m, x: torch.vmap(torch.sin)(m.norm(m.conv(x)).relu()),
        lambda m, x: m.norm(m.conv(x)) + m.norm(x * 2),
        lambda m, x: F.dropout(m.norm(x).relu()[:, 1:, ::2]).square(),
        lambda m, x: checkpoint(residual, m, residual(m, x), use_reentrant=False).square(),
    ],
)
def test_state_and_tensors_change_in_the_order_that_they_did(function):
    assert_trains_alike(Block(function))


def adds_its_input(m, x):
    return (m.norm(m.conv(x + 1)) + x).relu(), x


def returns_its_residual(m, x):
    shortcut = x + 1
    return F.silu(m.norm(m.conv(x)) + shortcut), shortcut[:1]


def joins_its_input(m, x):
    return m.norm(torch.cat([x, x + 1])) * torch.cat([x, x + 2]), x


@pytest.mark.parametrize("function", [adds_its_input, returns_its_residual, joins_its_input])
def test_the_caller_may_change_what_torch_would_not_have_saved(function):
    def gradients(model):
        y, other = model(x * 1)
        other.mul_(-1)
        return torch.autograd.grad(y.sin().sum(), [x, model.norm.weight])

    stock = prepared(Block(function)).train()
    x = images().contiguous(memory_format=torch.channels_last).requires_grad_()
    torch.testing.assert_close(gradients(fuse(copy.deepcopy(stock))), gradients(stock))


def updates_its_input(m, x):
    x = x + 1
    x += m.conv(m.norm(x).relu())
    return x


def adds_a_branch_that_trains(m, x):
    branch, x = m.conv(x).tanh(), x + 1
    return (m.norm(x) + branch).relu() + x.mul_(2)


@pytest.mark.parametrize("function", [updates_its_input, adds_a_branch_that_trains])
def test_the_input_of_a_norm_with_no_gradient_may_change(function):
    stock = Block(function, conv=nn.Conv2d(16, 16, 1), norm=nn.BatchNorm2d(16, affine=False))
    x = torch.randn(2, 16, 5, 5).contiguous(memory_format=torch.channels_last)
    models = fuse(copy.deepcopy(stock)), stock
    grads = [torch.autograd.grad(m(x).sin().mean(), m.conv.weight) for m in models]
    torch.testing.assert_close(*grads)


def test_a_batch_norm_whose_weight_has_more_dimensions():
    def function(m, x):
        return F.batch_norm(x, None, None, m.norm.weight.view(1, 4, 1, 1), None, True).relu()

    model, x = prepared(Block(function)), images()
    with torch.no_grad():
        torch.testing.assert_close(fuse(model)(x), model(x))


def test_a_bias_that_trains_alone_may_step_between_the_passes():
    def gradients(model):
        biases, y = [model[0].bias, model[3].bias], model(x)
        with torch.no_grad():
            for bias in biases:
                bias += 1
        return torch.autograd.grad(y.sin().mean(), biases)

    layers = nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 1), nn.GroupNorm(2, 16), nn.SiLU()
    stock = nn.Sequential(*layers)
    for norm in stock[0], stock[3]:
        norm.weight.requires_grad_(False)
    x = torch.randn(2, 16, 5, 5).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(gradients(fuse(copy.deepcopy(stock))), gradients(stock))


def test_statistics_that_change_before_the_backward_pass_do_not_change_a_recomputed_result():
    stock, x = prepared(Block(frozen_and_then_training)).train(), images()
    fused = fuse(copy.deepcopy(stock))
    grads = [torch.autograd.grad(m(x).sum(), m.conv.weight) for m in (fused, stock)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("outputs", [4, 16], ids=["recomputed", "prologue"])
def test_nor_do_affine_terms_that_change_through_data(outputs):
    stock = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, outputs, 1))
    x, grads = torch.randn(2, 16, 5, 5).contiguous(memory_format=torch.channels_last), []
    for model in fuse(copy.deepcopy(stock)), stock:
        loss = model(x).square().sum()
        model[0].weight.data.neg_()
        model[0].bias.data.add_(1)
        grads.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def test_under_torch_compile():
    torch.compiler.reset()
    model = nn.Sequential(Block(residual), dense_block())
    fused = assert_trains_alike(
        model, lambda m: torch.compile(m, backend="aot_eager", fullgraph=True)
    )
    ops = ops_of(
        torch.compile(fused, backend="aot_eager", fullgraph=True), images().requires_grad_() * 1
    )
    assert (ops["nhwc_conv::_native_moments"], ops["aten::native_batch_norm"]) == (4, 0)


def test_a_compiled_group_norm_keeps_its_format_and_so_the_dropout_mask():
    torch.compiler.reset()
    model = nn.Sequential(conv(), nn.GroupNorm(2, 4), nn.SiLU(), nn.Dropout())
    assert_trains_alike(model, lambda m: torch.compile(m, backend="eager", dynamic=False))


def test_a_gradient_penalty_and_a_retained_graph():
    def penalty(model):
        (grad,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        loss = grad.square().sum()
        first = torch.autograd.grad(loss, model[0].conv.weight, retain_graph=True)
        return first, torch.autograd.grad(loss, model[1][1].weight)

    stock = prepared(nn.Sequential(Block(residual), unit(nn.SiLU()), conv())).train()
    x = images().requires_grad_()
    torch.testing.assert_close(penalty(fuse(copy.deepcopy(stock))), penalty(stock))


def test_a_change_to_a_saved_tensor_is_still_an_error():
    fused, x = fuse(prepared(unit(nn.ReLU(), nn.Tanh())).train()), images()
    x = x.contiguous(memory_format=torch.channels_last)
    for change in lambda y: y.mul_(2), lambda y: x.mul_(2):
        y = fused(x)
        change(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def live_images(model, x):
    """How many times x's size the forward pass leaves allocated, and then the backward pass."""
    model(x).sum().backward()
    sizes = []
    with torch.profiler.profile(profile_memory=True) as forward:
        loss = model(x).sum()
    with torch.profiler.profile(profile_memory=True) as backward:
        loss.backward()
    for profile in forward, backward:
        sizes.append(sum(event.self_cpu_memory_usage for event in profile.events()))
    return round(sizes[0] / x.nbytes), round(sum(sizes) / x.nbytes)


@pytest.mark.parametrize(
    ("make", "ours", "torchs"),
    [
        (lambda: nn.Sequential(*(unit(nn.SiLU()) for _ in range(3)), conv()), 3, 9),
        (lambda: nn.Sequential(*(Block(residual) for _ in range(4)), conv()), 4, 8),
        (dense_block, 3, 18),
    ],
)
def test_it_keeps_one_tensor_for_each_convolution(make, ours, torchs):
    """Smaller maps are not worth it, and stay on torch."""
    model, x = prepared(make()).train(), images(260).contiguous(memory_format=torch.channels_last)
    gc.disable()
    try:
        assert [live_images(each, x) for each in (fuse(model), model)] == [(ours, 0), (torchs, 0)]
    finally:
        gc.enable()


def test_a_result_that_is_dropped_frees_its_graph():
    fused, x = fuse(prepared(unit(nn.ReLU(), conv())).train()), images().requires_grad_()
    fused(x * 1)
    gc.disable()
    try:
        given = x * 1
        alive = weakref.ref(given.untyped_storage())
        fused(given)
        del given
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("layers", "training"),
    [
        (lambda: (nn.BatchNorm2d(24), nn.SiLU(), nn.Conv2d(24, 32, 1)), True),
        (lambda: (nn.BatchNorm2d(24), nn.ReLU6(), nn.Conv2d(24, 24, 3, 2, 1, groups=24)), True),
        (lambda: (nn.BatchNorm2d(24, affine=False), nn.ReLU(), nn.Conv2d(24, 16, 3, 1, 1)), False),
    ],
)
def test_a_convolution_normalises_as_it_packs(layers, training):
    model = prepared(nn.Sequential(*layers())).train(training)
    x = torch.randn(2, 24, 9, 11).contiguous(memory_format=torch.channels_last)
    fused = fuse(copy.deepcopy(model).float())
    for _ in range(2):
        actual, expected = step(fused, x), step(model, x.double())
        state = fused.state_dict(), model.state_dict()
        torch.testing.assert_close(
            [actual, state[0]], [expected, state[1]], rtol=1e-4, atol=1e-3, check_dtype=False
        )
    ops = ops_of(step, fused, x)
    assert (ops["nhwc_conv::_native_norm_conv2d"], ops["nhwc_conv::_native_normalize"]) == (1, 0)

    def penalty(model, x):
        (grad,) = torch.autograd.grad(model(x).sin().mean(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), model[2].weight)[0].double()

    x.requires_grad_()
    exact = penalty(model, x.double())
    assert torch.dist(penalty(fused, x), exact) < 1e-4 * exact.norm()


@pytest.mark.parametrize("outputs", [4, 16], ids=["recomputed", "prologue"])
def test_a_norm_and_its_convolution_give_any_of_their_gradients(outputs):
    stock = nn.Sequential(nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, outputs, 3))
    x = torch.randn(2, 16, 8, 8).contiguous(memory_format=torch.channels_last).requires_grad_()
    fused, exact = fuse(stock), copy.deepcopy(stock).double()
    expected = torch.autograd.grad(exact(x.double()).sin().sum(), [x, *exact.parameters()])
    for leaf, theirs in zip([x, *stock.parameters()], expected, strict=True):
        (ours,) = torch.autograd.grad(fused(x).sin().sum(), leaf)
        torch.testing.assert_close(ours, theirs.float(), rtol=1e-4, atol=1e-4)


def test_the_inputs_gradient_alone_needs_no_recomputation():
    fused = fuse(nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 1)))
    x = torch.randn(2, 16, 8, 8).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert ops_of(torch.autograd.grad, fused(x).sum(), x)["nhwc_conv::_native_normalize"] == 0


def test_a_contiguous_input_is_transposed_once_for_all_passes():
    def function(m, x):
        return m.conv(m.norm(x.sin()).relu())

    fused = fuse(Block(function, norm=nn.BatchNorm2d(16), conv=nn.Conv2d(16, 16, 1)))
    ops = ops_of(step, fused, torch.randn(2, 16, 8, 8))
    assert (ops["nhwc_conv::_native_norm_conv2d"], ops["nhwc_conv::_native_normalize"]) == (1, 0)


def test_a_lazy_clone_keeps_its_running_statistics():
    norm = nn.BatchNorm2d(4)
    before = torch._lazy_clone(norm.running_mean)
    fuse(nn.Sequential(norm, nn.ReLU()))(1 + torch.randn(2, 4, 5, 5))
    assert not before.any()
    assert norm.running_mean.all()
