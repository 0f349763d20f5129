"""The norms' layers keep torch's state, and work wherever torch's do or say why not."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.utils.checkpoint import checkpoint

import nhwc_conv
from nhwc_conv import BatchNorm2d, FrozenBatchNorm2d, GroupNorm, SyncBatchNorm, freeze_norms

pytestmark = pytest.mark.once

each_momentum = pytest.mark.parametrize("momentum", [0.3, None])


class Stock(nn.Module):
    """What one of our layers stands for, made of torch's."""

    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.norm(x.movedim(3, 1).contiguous()).movedim(1, 3).relu()


def twins(device="cpu", dtype=torch.float64, **options):
    norm = nn.BatchNorm2d(4, device=device, dtype=dtype, **options)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    ours = BatchNorm2d(4, device=device, dtype=dtype, activation="relu", **options)
    ours.load_state_dict(norm.state_dict())
    return ours, Stock(norm)


def images(batch=3, side=2, device="cpu"):
    return torch.randn(batch, side, side + 3, 4, dtype=torch.float64, device=device) * 2 + 1


def assert_steps_agree(ours, stock, batches, runners=None):
    """`runners` are called in place of the two."""
    for x in batches:
        outcomes = []
        for layer, run in zip((ours, stock.norm), runners or (ours, stock), strict=True):
            layer.zero_grad()
            leaf = x.clone().requires_grad_()
            y = run(leaf)
            y.sin().sum().backward()
            grads = [each.grad for each in (leaf, *layer.parameters())]
            outcomes.append((y, grads, layer.state_dict()))
        torch.testing.assert_close(*outcomes, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": None},
        {"momentum": 0},
        {"momentum": 1, "eps": 0.1},
        {"affine": False},
        {"track_running_stats": False},
        {"track_running_stats": False, "momentum": None},
    ],
    ids=str,
)
def test_training_and_evaluation_follow_torch(options, device):
    ours, stock = twins(device, **options)
    for mode in True, False, True:
        batches = [images(size, device=device) for size in (3, 0, 1)]
        assert_steps_agree(ours.train(mode), stock.train(mode), batches)


@each_momentum
def test_tracking_can_be_toggled(momentum):
    ours, stock = twins(momentum=momentum)
    for mode, tracks in (True, True), (True, False), (False, False), (True, True):
        ours.track_running_stats = stock.norm.track_running_stats = tracks
        assert_steps_agree(ours.train(mode), stock.train(mode), [images()])


@each_momentum
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_statistics_are_rounded_once(momentum, dtype, device):
    ours, stock = twins(device, dtype, momentum=momentum)
    for _ in range(3):
        stock.double().norm.load_state_dict(ours.state_dict())
        x = images(device=device).to(dtype)
        ours(x), stock(x.double())
        torch.testing.assert_close(
            ours.state_dict(), stock.to(dtype).norm.state_dict(), rtol=0, atol=0
        )


@each_momentum
def test_an_update_spoils_no_earlier_call(momentum):
    def in_both_modes(layer):
        return lambda x: layer.eval()(x) + layer.train()(x) + layer(2 * x)

    ours, stock = twins(momentum=momentum)
    x, running = images().requires_grad_(), (ours.running_mean, ours.running_var)
    saver = nn.functional.batch_norm(x.movedim(3, 1), *running, training=True, momentum=0.0)
    frozen = copy.deepcopy(stock).eval()
    (actual,) = torch.autograd.grad((in_both_modes(ours)(x).sin().sum(), saver.sum()), x)
    (expected,) = torch.autograd.grad((frozen(x) + stock(x) + stock(2 * x)).sin().sum(), x)
    torch.testing.assert_close(actual, expected)


@each_momentum
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_updates_as_often_as_in_torch(momentum, reentrant):
    layers = twins(momentum=momentum)
    runners = [partial(checkpoint, layer, use_reentrant=reentrant) for layer in layers]
    assert_steps_agree(*layers, [images(), images()], runners)
    assert layers[0].num_batches_tracked == 4


@pytest.fixture
def compiler():
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield partial(torch.compile, fullgraph=True)


@pytest.mark.parametrize(("momentum", "backend"), [(0.3, "inductor"), (None, "aot_eager")])
def test_compiled_with_dynamic_shapes(momentum, backend, compiler):
    ours, stock = twins(momentum=momentum)
    runners = compiler(ours, backend=backend, dynamic=True), stock
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_steps_agree(ours, stock, [images(3, 2), images(6, 5), images(2, 7)], runners)


def test_compiled_in_each_mode_and_around_a_checkpoint(compiler):
    ours, stock = twins()
    runners = (
        compiler(lambda x: checkpoint(ours, x, use_reentrant=False), backend="aot_eager"),
        stock,
    )
    for mode in True, False:
        assert_steps_agree(ours.train(mode), stock.train(mode), [images(), images()], runners)


@each_momentum
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_updates_its_statistics(momentum, strict):
    ours, stock = twins(momentum=momentum)
    sizes = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(ours, (images(),), dynamic_shapes=[sizes], strict=strict)
    assert ours.num_batches_tracked == 0
    assert_steps_agree(program.module(), stock, [images(), images(6, 5)])


@each_momentum
def test_an_fx_graph_counts_and_follows_the_mode(momentum):
    ours, stock = twins(momentum=momentum)
    traced = torch.fx.symbolic_trace(nn.Sequential(ours))
    for mode in True, False:
        assert_steps_agree(ours, stock, [images()], (traced.train(mode), stock.train(mode)))
    with pytest.raises(torch.fx.proxy.TraceError, match="as a submodule"):
        torch.fx.symbolic_trace(ours.train())


@each_momentum
def test_buffers_that_are_passed_to_a_transform_are_updated(momentum):
    (ours, stock), x = twins(momentum=momentum), images().requires_grad_()

    def loss(x, buffers):
        return torch.func.functional_call(ours, buffers, x).sin().sum()

    actual = torch.func.grad(loss)(x, dict(ours.named_buffers())), ours.state_dict()
    expected = *torch.autograd.grad(stock(x).sin().sum(), x), stock.norm.state_dict()
    torch.testing.assert_close(actual, expected)


def test_update_bn():
    ours, stock = twins()
    batches = [images(), images(5)]
    ours(images())
    update_bn(batches, ours)
    update_bn(batches, stock)
    torch.testing.assert_close(ours.state_dict(), stock.norm.state_dict())
    assert ours.momentum == 0.1


def test_freezing_and_thawing():
    ours, stock = twins()
    assert_steps_agree(ours, stock, [images()])
    model = freeze_norms(nn.Sequential(ours)).train()
    update_bn([images()], model)
    nn.SyncBatchNorm.convert_sync_batchnorm(model)
    SyncBatchNorm.convert_sync_batchnorm(model)
    for run in model, torch.fx.symbolic_trace(model):
        assert_steps_agree(ours, stock.eval(), [images()], (run, stock))
    assert_steps_agree(pickle.loads(pickle.dumps(ours)), stock, [images()])
    assert type(nhwc_conv.revert(model)[0]) is BatchNorm2d
    assert_steps_agree(ours.train(), stock.train(), [images()])


def test_conversion_to_a_frozen_norm():
    ours, x = twins(eps=0.1)[0], images()
    ours(images())
    with pytest.raises(TypeError, match="would be lost"):
        FrozenBatchNorm2d.from_torch(ours)
    ours.activation = None
    torch.testing.assert_close(FrozenBatchNorm2d.from_torch(ours)(x), ours.eval()(x))


def test_conversion_to_sync_batchnorm():
    ours, stock = twins()
    model = nn.Sequential(nn.Sequential(ours), nn.BatchNorm1d(3))
    with pytest.raises(TypeError, match=r"nhwc_conv\.SyncBatchNorm\.convert_sync_batchnorm"):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert (type(model[0][0]), type(model[1])) == (SyncBatchNorm, nn.SyncBatchNorm)
    assert_steps_agree(model[0][0], stock, [images()])


KINDS = [
    (BatchNorm2d, nn.BatchNorm2d, (4,)),
    (SyncBatchNorm, nn.SyncBatchNorm, (4,)),
    (GroupNorm, nn.GroupNorm, (2, 4)),
]
each_kind = pytest.mark.parametrize(("kind", "torchs", "sizes"), KINDS)


@each_kind
def test_state_goes_to_torch_and_back(kind, torchs, sizes):
    source, x = torchs(*sizes, eps=0.1).double(), images()
    nn.init.normal_(source.weight)
    source(images().movedim(3, 1))
    loaded, back = kind(*sizes, eps=0.1, activation="relu").double(), torchs(*sizes).double()
    loaded.load_state_dict(source.state_dict())
    back.load_state_dict(loaded.state_dict())
    torch.testing.assert_close(back.state_dict(), source.state_dict(), rtol=0, atol=0)

    converted, expected = kind.from_torch(source.eval(), activation="relu"), Stock(source)(x)
    assert converted.weight is not source.weight
    assert repr(converted) == repr(loaded)
    for layer in (
        loaded.eval(),
        converted,
        copy.deepcopy(loaded),
        pickle.loads(pickle.dumps(loaded)),
    ):
        torch.testing.assert_close(layer(x), expected)
    stock = converted.to_torch()
    assert (type(stock[0]), vars(stock[0]).keys()) == (torchs, vars(source).keys())
    torch.testing.assert_close(stock(x.movedim(3, 1)).movedim(1, 3), expected)
    with pytest.raises(TypeError, match="layer"):
        kind.from_torch(converted)


@each_kind
def test_on_the_meta_device(kind, torchs, sizes):
    layer = kind(*sizes, device="meta", activation="silu")
    layer(torch.empty(2, 3, 5, 4, device="meta")).sum().backward()
    assert layer.weight.grad.shape == (4,)
    for blank in layer.to_empty(device="cpu"), nn.utils.skip_init(kind, *sizes):
        blank.reset_parameters()
        torch.testing.assert_close(blank.state_dict(), torchs(*sizes).state_dict())


@each_kind
def test_a_layer_without_state_checks_its_input(kind, torchs, sizes):
    with pytest.raises(ValueError, match="looks like NCHW"):
        kind(*sizes, affine=False)(torch.zeros(2, 4, 6, 6))


@pytest.mark.example
@pytest.mark.filterwarnings("ignore")
class TestOpacus:
    class Block(nn.Module):
        def __init__(self, norm, adds=False):
            super().__init__()
            self.first, self.norm, self.adds = nn.Linear(4, 4), norm, adds

        def forward(self, x):
            y = self.first(x)
            return self.norm(y, y.cos()) if self.adds else self.norm(y)

    @pytest.mark.parametrize(("activation", "adds"), [("silu", False), (None, True)])
    def test_group_norm_gets_per_sample_gradients(self, activation, adds):
        from opacus import GradSampleModule

        model, x = self.Block(GroupNorm(2, 4, activation=activation), adds).double(), images()
        parameters = list(model.parameters())
        each = [torch.autograd.grad(model(one[None]).sin().sum(), parameters) for one in x]
        GradSampleModule(model, loss_reduction="sum")(x).sin().sum().backward()
        expected = [torch.stack(grads) for grads in zip(*each, strict=True)]
        torch.testing.assert_close([p.grad_sample for p in parameters], expected)

    def test_a_replay_may_not_drop_the_residual(self):
        from opacus import GradSampleModule

        model = self.Block(GroupNorm(2, 4, activation="relu"), adds=True).double()
        with pytest.raises(RuntimeError, match="without its residual"):
            GradSampleModule(model)(images())

    @pytest.mark.parametrize("mode", ["hooks", "functorch", "ew", "ghost"])
    @pytest.mark.parametrize("affine", [False, True])
    @pytest.mark.parametrize("tracks", [False, True])
    def test_a_batch_norm_is_refused(self, mode, affine, tracks):
        from opacus import PrivacyEngine

        model = self.Block(BatchNorm2d(4, affine=affine, track_running_stats=tracks))
        with pytest.raises(NotImplementedError, match="mixes samples"):
            PrivacyEngine().make_private(
                module=model,
                optimizer=torch.optim.SGD(model.parameters(), 0.1),
                data_loader=torch.utils.data.DataLoader(images(), 2),
                noise_multiplier=1,
                max_grad_norm=1,
                grad_sample_mode=mode,
            )

    def test_a_frozen_batch_norm_is_taken(self):
        from opacus import GradSampleModule

        model = freeze_norms(self.Block(BatchNorm2d(4).requires_grad_(False))).double()
        GradSampleModule(model)(images()).sum().backward()
        assert model.first.bias.grad_sample.shape == (3, 4)
