"""What `fuse` finds in a graph, what it leaves, and what it says of both."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from nhwc_conv import FusionWarning, fuse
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


def test_a_torchvision_resnet():
    torchvision = pytest.importorskip("torchvision")
    model = prepared(torchvision.models.resnet18(num_classes=5))
    for module in model.modules():
        if hasattr(module, "running_var"):
            module.running_var *= 4
    fused, x = fuse(model), torch.randn(2, 3, 33, 40).double()
    assert_equivalent(fused, model, x)
    report = fused.fusion_report
    assert (len(report.fused), list(report.fused.values()).count(WHOLE)) == (20, 8)
    assert (report.unfused, report.untraced, report.needs_channels_last) == ({}, {}, None)
    assert isinstance(fused, torchvision.models.ResNet)
    assert convolutions_on_torch(fused, x) == 0


class SpelledOutNorm(nn.BatchNorm2d):
    def forward(self, x):
        mean, variance, weight, bias = (
            t.view(-1, 1, 1) for t in (self.running_mean, self.running_var, self.weight, self.bias)
        )
        return weight * ((x - mean) / (variance + self.eps).sqrt()) + bias


class Standardised(nn.Conv2d):
    def forward(self, x):
        weight = self.weight - self.weight.mean((1, 2, 3), True)
        return F.conv2d(F.pad(x, (0, 2, 1, 1)), weight=weight, bias=self.bias, dilation=1)


def by_builtin(m, x):
    state = m.norm.weight, m.norm.bias, m.norm.running_mean, m.norm.running_var
    return torch.batch_norm(m.conv(x), *state, False, 0.1, 0.5, cudnn_enabled=False)


NORM = {"conv": "conv -> norm"}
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
    "spelled out": (lambda: Block(residual, norm=SpelledOutNorm(4)), {"conv": WHOLE}),
    "builtin": (lambda: Block(by_builtin), NORM),
    "two norms": (lambda: Block(lambda m, x: m.norm(m.norm(m.conv(x)))), NORM),
    "functional": (lambda: Block(residual, conv=Standardised(4, 4, 3)), {"conv": WHOLE}),
    "reflection": (
        lambda: Block(residual, conv=conv(padding_mode="reflect", groups=2)),
        {"conv": WHOLE},
    ),
    "same": (
        lambda: Block(residual, conv=conv(padding="same", dilation=2, bias=False)),
        {"conv": WHOLE},
    ),
    "parametrized": (
        lambda: Block(residual, conv=nn.utils.parametrizations.weight_norm(conv())),
        {"conv": WHOLE},
    ),
    "across modules": (
        lambda: Block(
            lambda m, x: m.norm(m.conv(x) + m.short(x)), conv=unit(), short=unit(), norm=nn.ReLU()
        ),
        {"conv.0": WHOLE, "short.0": "conv -> norm"},
    ),
    "called twice": (lambda: Block(lambda m, x: residual(m, residual(m, x))), {"conv": WHOLE}),
    "broadcast": (
        lambda: Block(lambda m, x: (m.norm(m.conv(x)) + x.mean((2, 3), True)).relu()),
        NORM,
    ),
    "scaled add": (lambda: Block(lambda m, x: torch.add(m.norm(m.conv(x)), x, alpha=2)), NORM),
    "subtracted": (
        lambda: Block(lambda m, x: m.norm.bias.view(-1, 1, 1) - m.norm(m.conv(x))),
        NORM,
    ),
    "doubled": (lambda: Block(lambda m, x: (y := m.norm(m.conv(x))) + y), NORM),
    "in-place activation": (
        lambda: unit(nn.SiLU(True), nn.ReLU6(True)),
        {"0": "conv -> norm -> silu"},
    ),
    "added to the input": (lambda: Block(lambda m, x: x.add_(m.norm(m.conv(x.clone()))) * x), NORM),
    "transposed": (lambda: unit(nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, 2)), {"0": "conv -> norm"}),
}


@pytest.mark.parametrize("name", FUSIBLE)
def test_chains(name):
    make, chains = FUSIBLE[name]
    model = prepared(make())
    fused = fuse(model)
    assert_equivalent(fused, model)
    assert fused.fusion_report.fused == chains
    assert convolutions_on_torch(fused) == 0


def spoiled(change):
    return Block(lambda m, x: m.norm((m.conv(x), change(m, x))[0]))


UNFUSIBLE = {
    "its norm is in training mode": lambda: Block(lambda m, x: m.norm.train()(m.conv(x))),
    "its norm has no running statistics": lambda: Block(
        residual, norm=nn.BatchNorm2d(4, track_running_stats=False)
    ),
    "its output is also used elsewhere": lambda: Block(lambda m, x: m.norm(y := m.conv(x)) * y),
    "what it reads may change in place": lambda: spoiled(lambda m, x: x.detach()[:1].mul_(1)),
    "it is transposed": lambda: Block(residual, conv=nn.ConvTranspose2d(4, 4, 3, padding=1)),
    "no norm, add or activation follows it": lambda: Block(lambda m, x: m.conv(x).tanh()),
    "its graph reshapes a tensor in place": lambda: Block(
        lambda m, x: m.norm(m.conv(x)).unsqueeze_(0)
    ),
    "it is not a batched 2-D": lambda: Block(lambda m, x: m.conv(x[0]).relu()),
    "it did not run in a captured graph": lambda: Block(lambda m, x: x.relu()),
}


@pytest.mark.parametrize("reason", UNFUSIBLE)
def test_what_is_left_is_reported(reason):
    model, x = prepared(UNFUSIBLE[reason]()), images()
    fused = fuse(copy.deepcopy(model), engine="torch")  # Or a norm would be fused on its own.
    with pytest.warns(FusionWarning, match=f"conv: {reason}"):
        torch.testing.assert_close(fused(x.clone()), model(x.clone()))
    assert fused.fusion_report.fused == {}
    with warnings.catch_warnings():
        warnings.simplefilter("error", FusionWarning)
        fused(x)  # It warns only once, and only if nothing was fused.
        fuse(prepared(unit(nn.Tanh(), conv())))(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda m, x: x.mul_(2),
        lambda m, x: F.relu(x, True),
        lambda m, x: x[:1].zero_(),
        lambda m, x: x.__setitem__(0, 1),
        lambda m, x: torch.neg(x, out=x),
        lambda m, x: m.conv.weight.detach().mul_(2),
        lambda m, x: torch._foreach_mul_([x], 2),
    ],
)
def test_a_convolution_does_not_move_past_a_change_of_what_it_reads(change):
    model, x = prepared(spoiled(change)), images()
    with torch.no_grad():
        torch.testing.assert_close(fuse(copy.deepcopy(model))(x.clone()), model(x.clone()))


def test_nor_a_norm_past_a_change_of_its_statistics():
    def function(m, x):
        y = m.norm(m.conv(x))
        return y + F.batch_norm(x, m.norm.running_mean, m.norm.running_var, training=True)

    model, x = prepared(Block(function)), images()
    torch.testing.assert_close(fuse(copy.deepcopy(model))(x), model(x))


def through_a_view(m, x):
    y = residual(m, x) * 1
    flat = y.flatten(1)
    y.mul_(3)
    flat.add_(1)
    return y * flat.sum()


class NeedsContiguousGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.view(-1).view(grad.shape)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: residual(m, x).view(2, -1),
        lambda m, x: residual(m, x).tanh().as_strided((9,), (3,)),
        lambda m, x: F.dropout(residual(m, x)),
        lambda m, x: residual(m, x) + torch.randn_like(residual(m, x)),
        lambda m, x: F.group_norm(F.adaptive_avg_pool2d(residual(m, x), 1), 2).view(2, -1),
        lambda m, x: residual(m, NeedsContiguousGradient.apply(x)),
        lambda m, x: m.conv(x).relu() * NeedsContiguousGradient.apply(x),
        lambda m, x: F.dropout(x.mT + m.norm(m.conv(x))),
        through_a_view,
    ],
)
def test_the_model_cannot_tell_that_its_format_has_changed(function):
    model, x = prepared(Block(function)), images()
    actual, expected = step(fuse(model), x), step(model, x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(actual[1], expected[1], check_stride=True)


def test_a_change_of_the_input_reaches_the_caller():
    model = prepared(Block(lambda m, x: residual(m, x.mul_(2))))
    ours, theirs = images().repeat(2, 1, 1, 1, 1)
    torch.testing.assert_close((fuse(model)(ours), ours), (model(theirs), theirs))


def test_a_result_made_without_gradients_can_be_changed_with_them():
    fused, bias = fuse(prepared(unit())), torch.ones(1, requires_grad=True)
    with torch.no_grad():
        y = fused(images().contiguous(memory_format=torch.channels_last))
    y.add_(bias).sum().backward()
    assert bias.grad == y.numel()


@pytest.mark.parametrize("norm", [nn.GroupNorm(32, 32), nn.BatchNorm2d(32), nn.InstanceNorm2d(32)])
def test_torchs_norms_are_as_accurate_as_they_were_on_a_white_page(norm):
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), norm)
    page = torch.ones(2, 3, 224, 224)
    page[..., 100:102, 50:60] = 0
    exact, fused = copy.deepcopy(model).double()(page.double()), fuse(model)
    ours, torchs = ((each(page) - exact).abs().max() for each in (fused, model))
    assert ours <= 4 * torchs
    assert fused.fusion_report.needs_channels_last.endswith(": 2")


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(4, 8, 1, stride=2), (2, 4, 48, 48)),
        (nn.ConvTranspose2d(4, 2, 1, stride=2, output_padding=1), (2, 4, 48, 48)),
        (nn.Conv3d(4, 8, 1, stride=2), (2, 4, 4, 24, 24)),
        (nn.ConvTranspose3d(4, 8, 3, 2, 1, 1), (2, 4, 1, 2, 2)),
        (nn.Conv1d(4, 8, 3, padding="same", dilation=2), (2, 4, 9)),
    ],
)
def test_no_layer_is_left_to_onednns_faults(layer, shape):
    """In channels_last, it corrupts the heap for the strided 1x1 layers."""
    x = torch.randint(-2, 3, shape).float().movedim(1, -1).contiguous().movedim(-1, 1)
    layer.weight.data.mul_(8).round_()

    def gradient(layer, x):
        return torch.autograd.grad((layer(x) * 3).sum(), layer.weight)[0]

    assert torch.equal(
        gradient(fuse(layer), x), gradient(copy.deepcopy(layer).double(), x.double())
    )


@pytest.mark.parametrize("mode", ["zeros", "circular"])
def test_a_converted_model_loses_nothing(mode):
    convgrad = pytest.importorskip("convgrad")
    model = prepared(
        nn.Sequential(
            Block(residual, conv=conv(padding_mode=mode)),
            nn.GroupNorm(2, 4),
            nn.Softsign(),
            conv(groups=4),
        )
    )
    fused = fuse(convgrad.convert(model))
    assert_equivalent(fused, model)
    assert fused.fusion_report.fused == {"0.conv": WHOLE, "1": "norm"}
    ops = ops_of(fused, images().requires_grad_() * 1)
    assert (ops["aten::convolution"], ops["convgrad::_native_output"]) == (0, 1)


@pytest.mark.parametrize("remake", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_one_converted_layer_stays_fused(remake):
    convgrad, layer = pytest.importorskip("convgrad"), prepared(conv())
    again = remake(fuse(convgrad.convert(copy.deepcopy(layer))))
    assert_equivalent(again, layer)
    assert "" in again.fusion_report.unfused


def test_a_converted_model_stays_channels_last_between_its_layers():
    convgrad = pytest.importorskip("convgrad")
    fused = fuse(convgrad.convert(prepared(nn.Sequential(unit(nn.ReLU()), unit(nn.ReLU())))))
    fused(images())
    assert fused.fusion_report.needs_channels_last == "Transposed back to contiguous: 1.0"


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(4), SpelledOutNorm(4)])
def test_under_autocast(norm, device):
    model = prepared(nn.Sequential(unit(nn.ReLU()), Block(residual, norm=norm))).to(
        device, torch.float32
    )
    fused, x = fuse(model), images().to(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        actual, expected = fused(x), model(x)
    assert actual.dtype == expected.dtype
    assert torch.dist(actual.float(), model(x)) < torch.finfo(torch.bfloat16).eps * model(x).norm()
    assert fused.fusion_report.fused["0.0"] == "conv -> norm -> relu"


def test_a_result_that_autocast_promotes_keeps_its_range_and_digits():
    def function(m, x):
        return m.last((m.conv(x) * m.gain).relu()) * m.gain * 1e5

    model = Block(function, last=conv(), gain=torch.full((4, 1, 1), 2.0))
    fused = fuse(model)
    model.conv.weight.data.mul_(8).round_()
    model.last.weight.data.mul_(8).round_()
    model.conv.bias = model.last.bias = None
    x = torch.randint(-2, 3, (2, 4, 6, 6)).float()
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(fused(x), model(x))
    assert fused.fusion_report.fused == {"conv": "conv -> norm -> relu"}
    assert "wider dtype" in fused.fusion_report.unfused["last"]


def test_blocks_that_share_a_graph_are_reported_by_their_own_names():
    def broken(m, x):
        for block in m.blocks:
            x = block(x)
            torch._dynamo.graph_break()
        return residual(m, x) if x.sum() < 1e9 else x

    model = prepared(
        Block(broken, blocks=nn.ModuleList(Block(lambda m, x: residual(m, x)) for _ in range(3)))
    )
    fused = fuse(model)
    assert_equivalent(fused, model)
    assert fused.fusion_report.fused == dict.fromkeys(
        ["conv", *(f"blocks.{k}.conv" for k in range(3))], WHOLE
    )


def test_a_graph_break_is_reported():
    fused = fuse(prepared(Block(lambda m, x: residual(m, x * 2 if x.sum() > 0 else x))))
    fused(images())
    assert fused.fusion_report.fused == {"conv": WHOLE}
    assert any("test_fuse.py" in place for place in fused.fusion_report.untraced)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        fuse(residual)
    with pytest.raises(ValueError, match="lazy parameters"):
        fuse(nn.LazyConv2d(4, 1))


@needs_jit
def test_a_scripted_model_is_refused():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(conv())
    with pytest.raises(TypeError, match="TorchScript"):
        fuse(scripted)


def test_bad_input_raises_torchs_error_and_spoils_nothing():
    fused = fuse(prepared(unit(nn.ReLU())))
    with pytest.raises(RuntimeError, match="to have 4 channels, but got 3"):
        fused(images()[:, :3])
    assert convolutions_on_torch(fused) == 0


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.roll(1, 2),
        lambda x: F.channel_shuffle(x, 2),
        lambda x: F.group_norm(x, 2),
        lambda x: F.pad(x, [1] * 4, "replicate"),
        F.logsigmoid,
    ],
)
@pytest.mark.parametrize("is_bare", [False, True])
def test_a_format_that_dynamo_predicts_wrongly(op, is_bare):
    after = (lambda m, y: y) if is_bare else (lambda m, y: F.silu(m.norm(y)))
    model = prepared(Block(lambda m, x: after(m, m.conv(op(x)))))
    x = images().contiguous(memory_format=torch.channels_last)
    assert fuse(model)(x).stride() == model(x).stride()


@pytest.mark.parametrize("how", ["fused", "compiled", "checkpointed"])
def test_the_gradient_of_a_norm_far_off_centre(how):
    model = Block(lambda m, x: m.norm(m.conv(x)), conv=nn.Conv2d(4, 4, 3)).eval()
    fused = fuse(model)
    if how == "checkpointed":
        fused = fuse(Block(lambda m, x: checkpoint(m.conv, x, use_reentrant=False), conv=model))
    run = torch.compile(fused, backend="aot_eager") if how == "compiled" else fused
    page, gradient = 1 + 1e-3 * torch.randn(2, 4, 96, 96), 1 + torch.randn(2, 4, 94, 94)
    run(page)
    assert fused.fusion_report.fused

    with torch.no_grad():
        variance, mean = torch.var_mean(model.conv(page), (0, 2, 3))
        model.norm.running_mean.data.copy_(mean)
        model.norm.running_var.data.copy_(variance)
    exact = copy.deepcopy(model).double()
    run(page).backward(gradient)
    exact(page.double()).backward(gradient.double())
    assert (
        model.norm.weight.grad - exact.norm.weight.grad
    ).norm() < 1e-3 * exact.norm.weight.grad.norm()
