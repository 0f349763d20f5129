"""A private step skips what it has computed already, and gives what it would have given."""

import copy
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convgrad
from support.privacy import (
    CLASSES,
    Net,
    assert_clips_each_sample,
    each_mode,
    make_private,
    parameter,
    sample_gradients,
    weights,
)

pytestmark = [*(pytest.mark.once, pytest.mark.example), pytest.mark.filterwarnings("ignore")]
SIZE = 5


def stages(m, x):
    """`stem` and `norm` have small per-sample gradients, and the others small activations."""
    x = m.norm(m.stem(x)).tanh()
    x = m.shared(m.shared(x).tanh()).tanh()
    x = m.deep(F.avg_pool2d(x, 4)).tanh() + m.table((x[:, 0, :2, :2] > 0).long()).movedim(-1, 1)
    return m.head(m.mix(x.flatten(2).mT).tanh().mean(1))


def network(*, converted=True):
    model = Net(
        stages,
        stem=nn.Conv2d(2, 4, 3, padding=1, bias=False),
        norm=nn.GroupNorm(2, 4),
        shared=nn.Conv2d(4, 4, 3, padding=1),
        deep=nn.Conv2d(4, 16, 3, padding=1),
        table=nn.Embedding(9, 16, padding_idx=0),
        mix=nn.Linear(16, 16),
        head=nn.Linear(16, CLASSES),
    ).double()
    return convgrad.convert(model) if converted else model


def batch():
    return torch.randn(SIZE, 2, 8, 8, dtype=torch.float64), torch.randint(CLASSES, (SIZE,))


def grads(model):
    return [p.grad for p in model.parameters()]


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts the runs of the native gradients, by their kind and the layer's output channels."""
    counts = Counter()

    def count(name, kinds_of):
        kernel = getattr(convgrad._native, name)

        def counted(*args):
            counts.update((kind, args[0].shape[1]) for kind in kinds_of(args))
            return kernel(*args)

        monkeypatch.setattr(convgrad._native, name, counted)

    count("_grad_input", lambda _: ["input"])
    count("_gradients", lambda _: ["input", "batch"])
    count("_grad_weight", lambda args: ["batch" if args[3] == 1 else "samples"])
    return counts


@pytest.mark.usefixtures("registered")
class TestOrdinaryMode:
    def test_only_a_layer_of_few_pixels_computes_the_batchs_gradient(self, kernel_calls):
        (x, labels), (private, _, criterion) = batch(), make_private(network(), "hooks", 1, SIZE)
        criterion(private(x), labels).backward()
        assert kernel_calls["samples", 4] == 3
        assert (kernel_calls["batch", 4], kernel_calls["batch", 16]) == (0, 1)

    @pytest.mark.parametrize("reduction", ["mean", "sum"])
    @pytest.mark.parametrize("converted", [False, True])
    @pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
    def test_grad_accumulates_as_without_opacus(self, reduction, converted, layout):
        model = network(converted=converted).to(memory_format=layout)
        model.deep.bias.requires_grad_(False)
        twin, seen = copy.deepcopy(model), []
        for each in twin, model:
            each.shared.weight.register_hook(lambda grad: seen.append(grad) or 2 * grad)
        private, _, criterion = make_private(model, "hooks", 1, SIZE, reduction)
        for x, labels in batch(), batch():
            for each in twin, private:
                criterion(each(x), labels).backward()
            assert_close(grads(model), grads(twin))
            assert_close(seen.pop(), seen.pop(), check_stride=converted)

    @pytest.mark.parametrize("create_graph", [False, True])
    def test_autograd_grad(self, create_graph):
        def slopes(model, layer):
            wanted = [layer.weight, layer.bias]
            first = torch.autograd.grad(model(x).square().mean(), wanted, create_graph=create_graph)
            if create_graph:
                private.disable_hooks()
                return first, torch.autograd.grad(first[0].square().sum(), wanted)
            return first

        model, (x, _) = network(), batch()
        twin = copy.deepcopy(model)
        private = make_private(model, "hooks", 1, SIZE)[0]
        assert_close(slopes(private, model.shared), slopes(twin, twin.shared))

    def test_a_later_hook_on_the_node_counts(self):
        def run(model):
            y = model(x)
            y.grad_fn.register_prehook(lambda grads: (3 * grads[0],))
            y.square().mean().backward()

        layer, (x, _) = convgrad.Conv2d(2, 2, 3, padding=1).double(), batch()
        twin = copy.deepcopy(layer)
        run(make_private(layer, "hooks", 1, SIZE)[0])
        run(twin)
        assert_close(grads(layer), grads(twin))

    def test_under_autocast_grad_is_rounded_only_once(self):
        model, (x, labels) = network().float(), batch()
        twin = copy.deepcopy(model)
        for each in twin, make_private(model, "hooks", 1, SIZE)[0]:
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(each(x.float()), labels)
            loss.backward()
        assert_close(grads(model), grads(twin), rtol=0, atol=0)


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


def passes(model, x, labels, **options):
    """How many backward passes a ghost step sends through the model."""
    (private, _, criterion), seen = make_private(model, "ghost", 1, SIZE, **options), []
    logits = private(x)
    logits.register_hook(seen.append)
    criterion(logits, labels).backward()
    return len(seen)


@pytest.mark.usefixtures("registered")
class TestGhostMode:
    @pytest.mark.parametrize("reduction", ["mean", "sum"])
    @pytest.mark.parametrize("converted", [False, True])
    def test_one_pass_clips_each_sample(self, reduction, converted, device):
        model, (x, labels) = network(converted=converted).to(device), batch()
        assert passes(copy.deepcopy(model), x.to(device), labels.to(device)) == 1
        assert_clips_each_sample(model, "ghost", x.to(device), reduction=reduction)

    def test_no_gradient_is_computed_twice_or_larger_than_its_activations(self, kernel_calls):
        passes(network(), *batch())
        expected = {("input", 4): 2, ("input", 16): 1, ("samples", 4): 3, ("batch", 16): 1}
        assert kernel_calls == expected

    def test_a_checkpointed_model_keeps_no_book_but_skips_its_first_gradients(self, kernel_calls):
        model = Net(lambda m, x: checkpoint(m.net, x, use_reentrant=False), net=network())
        x, labels = batch()
        assert passes(copy.deepcopy(model), x, labels) == 2
        assert (kernel_calls["input", 16], kernel_calls["batch", 16]) == (2, 1)
        assert_clips_each_sample(model, "ghost", x)

    def test_time_first(self):
        def run(m, x):
            return m.head(m.conv(m.mix(x).tanh().permute(1, 2, 0)).mean(2).unsqueeze(0))[0]

        model = Net(run, mix=nn.Linear(16, 16), conv=nn.Conv1d(16, 16, 2), head=nn.Linear(16, 3))
        x = torch.randn(SIZE, 3, 16, dtype=torch.float64)
        options = {"run": lambda m, samples: m(x[samples].transpose(0, 1)), "batch_first": False}
        assert_clips_each_sample(model, "ghost", x, **options)

    def test_activations_are_freed_before_the_book_is_closed(self, monkeypatch):
        from gradops_utils.privacy.book import Book

        def watch(layer, args, y):
            alive.append(weakref.ref(y.untyped_storage()))

        def close(book, factors, close=Book.close):
            alive[:] = [each() for each in alive]
            return close(book, factors)

        model, alive = network(), []
        model.stem.register_forward_hook(watch)
        monkeypatch.setattr(Book, "close", close)
        passes(model, *batch())
        assert alive == [None]

    @pytest.mark.parametrize("width", [2, 32])
    def test_a_hook_cannot_change_what_was_measured(self, width):
        """Both terms of the sum get one gradient, and the earlier's hook then overwrites it."""

        def run(m, x):
            y = m.conv(x).flatten(1)
            if len(x) > 1:
                y.register_hook(lambda grad: grad.mul_(2))
            else:
                y.register_hook(lambda grad: 2 * grad)
            return m.head(y + m.side(x.flatten(1)) + m.block(x.new_zeros(y.shape)))

        layers = {"conv": nn.Conv1d(1, width, 1), "side": nn.Linear(1, width)}
        block = Net(lambda m, x: x + m.shift, shift=parameter(1, width))
        model = Net(run, **layers, block=block, head=nn.Linear(width, CLASSES))
        assert_clips_each_sample(model, "ghost", torch.randn(SIZE, 1, 1, dtype=torch.float64))

    def test_a_hook_on_a_parameter_sees_both_passes(self):
        model, (x, labels), seen = network(), batch(), []
        (first,) = torch.autograd.grad(F.cross_entropy(model(x), labels), model.deep.weight)
        model.deep.weight.register_hook(seen.append)
        assert passes(model, x, labels) == 2
        assert_close(seen, [first, model.deep.weight.grad])

    def test_what_else_takes_two_passes(self):
        from opacus import GradSampleModule

        x, labels = batch()
        assert passes(network(), x.clone().requires_grad_(), labels) == 2
        assert passes(Net(lambda m, x: Identity.apply(m.net(x)), net=network()), x, labels) == 2

        def replayed(m, x):
            return m.net(x) + sum(block(x.new_ones(len(x), 1)) for block in m.blocks)

        blocks = [Net(lambda m, x: x * m.large.mean(), large=parameter(2000)) for _ in range(2)]
        for count in 1, 2:
            model = Net(replayed, net=network(), blocks=nn.ModuleList(blocks[:count])).double()
            assert passes(copy.deepcopy(model), x, labels) == count

        stock = GradSampleModule.GRAD_SAMPLERS[nn.GroupNorm]
        GradSampleModule.GRAD_SAMPLERS[nn.GroupNorm] = lambda *args: stock(*args)
        assert passes(network(), x, labels) == 2

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
    def test_autocast(self, dtype):
        model, (x, labels) = network().float(), batch()
        twin, x = copy.deepcopy(model), x.float()
        with torch.autocast("cpu", dtype):
            rows = sample_gradients(twin, lambda m, samples: m(x[samples]).float(), labels)
        bound = rows.norm(dim=1).median().item()
        private, optimiser, criterion = make_private(model, "ghost", bound, SIZE, "sum")
        with torch.autocast("cpu", dtype):
            loss, before = criterion(private(x).float(), labels), weights(model)
        loss.backward()
        optimiser.step()
        clipped = rows * (bound / rows.norm(dim=1, keepdim=True)).clamp(max=1)
        error = before - weights(model) - clipped.sum(0)
        assert error.norm() < torch.finfo(dtype).eps * clipped.norm(dim=1).sum()


@each_mode
@pytest.mark.parametrize("finds_unused", [False, True])
@pytest.mark.usefixtures("registered", "mesh")
def test_ddp(mode, finds_unused):
    model, (x, labels) = network(), batch()
    wrapped = DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=finds_unused)
    sides = [make_private(each, mode, 0.1, SIZE) for each in (model, wrapped)]
    for _ in range(3):
        for private, optimiser, criterion in sides:
            optimiser.zero_grad()
            criterion(private(x), labels).backward()
        assert_close(grads(wrapped), grads(model))
        for _, optimiser, _ in sides:
            optimiser.step()


@pytest.mark.parametrize("mode", ["hooks", "ghost", "adaptive"])
def test_steps_are_those_of_stock_opacus(mode, request):
    from opacus import PrivacyEngine
    from opacus.utils.adaptive_clipping.adaptive_clipping_utils import PrivacyEngineAdaptiveClipping

    def train(model):
        torch.manual_seed(0)
        engine = PrivacyEngineAdaptiveClipping() if mode == "adaptive" else PrivacyEngine()
        criterion = nn.CrossEntropyLoss()
        private, optimiser, *rest = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
            criterion=criterion,
            data_loader=torch.utils.data.DataLoader(x, batch_size=len(x)),
            noise_multiplier=0.1,
            max_grad_norm=1,
            poisson_sampling=False,
            grad_sample_mode="hooks" if mode == "hooks" else "ghost",
        )
        if mode == "adaptive":
            criterion.reduction = "none"
        for is_virtual in True, False, False:
            optimiser.signal_skip_step(is_virtual)
            (criterion if mode == "hooks" else rest[0])(private(x), labels).backward()
            optimiser.step()
            optimiser.zero_grad()
        return weights(model)

    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(4, 16, 3), nn.Flatten(), nn.Linear(64, CLASSES)),
    ).double()
    (x, labels), ours = batch(), convgrad.convert(copy.deepcopy(model))
    expected = train(model)
    request.getfixturevalue("registered")
    assert_close(train(ours), expected)
    assert [hasattr(each[0].weight, "_forward_counter") for each in (model, ours)] == [True, False]
