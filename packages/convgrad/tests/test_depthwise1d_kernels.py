"""The kernels of causal and other 1-D depthwise layers, on either side of each of their boundaries.

Values are small multiples of a power of two. Every sum is then exact, whatever its order, so a lost
or repeated term shows in any dtype. Only SiLU rounds.
"""

import itertools
import math
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64

import convgrad
from convgrad import causal_conv1d_fn, causal_conv1d_update, reference
from support.accuracy import C, assert_sum_accurate, assert_within_bound
from support.layouts import (
    channels_last,
    contiguous,
    cropped,
    cropped_channels_last,
    expanded,
    stepped,
    transposed,
    unaligned,
)

pytestmark = pytest.mark.kernels

DTYPES = [float32, bfloat16, float16, float64]
NAMES = "output", "grad_x", "grad_weight", "grad_bias", "grad_states"
SILU_ROUNDINGS = 8


def projected(tensor):
    """A slice of a wider projection's channels, as Mamba takes."""
    gap = torch.full_like(tensor, math.nan)
    return channels_last(torch.cat([gap, tensor], 1))[:, tensor.shape[1] :]


def narrowed(tensor):
    """Every row starts aligned, wherever it ends."""
    length = tensor.shape[-1]
    return F.pad(tensor, (0, 8 + -length % 8), value=math.nan)[..., :length]


LAYOUTS = [contiguous] * 4 + [channels_last] * 2
LAYOUTS += [projected, narrowed, cropped, cropped_channels_last, stepped, unaligned]


def whole_numbers(shape, dtype, device, unit=1):
    return (torch.randint(-3, 4, shape) * unit).to(device, dtype)


def by_taps(x, weight, bias, states, ids, dilation):
    """The output before its activation. It takes a tap at a time, and the reference a step."""
    (batch, _, length), span = x.shape, (weight.shape[1] - 1) * dilation
    ids = torch.zeros(batch, length) if ids is None else ids.cpu()
    sequence = F.pad((ids[:, 1:] != ids[:, :-1]).cumsum(1), (span + 1, 0))[:, None]
    steps, is_real = torch.cat([states, x], 2), ids[:, None] >= 0
    z = bias[:, None]
    for tap in range(weight.shape[1]):
        part = slice(tap * dilation, tap * dilation + length)
        counts = is_real & (sequence[..., part] == sequence[..., span:])
        z = z + weight[:, tap, None] * steps[..., part].where(counts, 0)
    return z.where(is_real, 0)


@dataclass
class Layer:
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    states: torch.Tensor | None
    grad: torch.Tensor
    ids: torch.Tensor | None = None
    dilation: int = 1
    activation: str | None = None

    @staticmethod
    def of(shape, width, dtype, device, dilation=1, **rest):
        batch, channels, _ = shape
        x, grad = (whole_numbers(shape, dtype, device) for _ in range(2))
        weight = whole_numbers((channels, width), dtype, device, 0.25)
        bias = whole_numbers((channels,), dtype, device, 0.25)
        states = whole_numbers((batch, channels, (width - 1) * dilation), dtype, device)
        return Layer(x, weight, bias, states, grad, dilation=dilation, **rest)

    def __str__(self):
        tensors = {name: t for name, t in vars(self).items() if torch.is_tensor(t)}
        shapes = [f"{name} {t.dtype} {t.shape} by {t.stride()}" for name, t in tensors.items()]
        return f"{', '.join(shapes)}, dilation {self.dilation}, {self.activation}"

    def results(self, needs=(True,) * 4):
        """The output and four gradients. One is None if it is not wanted, or has no tensor."""
        leaves = [
            t if t is None else t.detach().requires_grad_(needed)
            for t, needed in zip((self.x, self.weight, self.bias, self.states), needs, strict=True)
        ]
        options = {"activation": self.activation, "dilation": self.dilation}
        y = causal_conv1d_fn(*leaves[:3], self.ids, leaves[3], **options)
        if y.requires_grad:
            y.backward(self.grad)
        return [y.detach(), *(t if t is None else t.grad for t in leaves)]

    def exact(self, prepare=torch.clone, activation=None):
        batch, channels, _ = self.x.shape
        span = (self.weight.shape[1] - 1) * self.dilation
        bias = torch.zeros(channels) if self.bias is None else self.bias
        states = torch.zeros(batch, channels, span) if self.states is None else self.states
        *leaves, grad = (
            prepare(t.cpu().double().contiguous())
            for t in (self.x, self.weight, bias, states, self.grad)
        )
        z = by_taps(*(t.requires_grad_() for t in leaves), self.ids, self.dilation)
        # The derivative of torch's SiLU cancels for a large z, by more than float64's bound.
        y = z / (1 + torch.exp(-z)) if activation else z
        return [y.detach(), *torch.autograd.grad(y, leaves, grad)]

    def check(self):
        results, exact = self.results(), self.exact(activation=self.activation)
        if self.activation:
            magnitudes, terms = self.exact(torch.abs), self.exact(torch.ones_like)
        for k, (got, want) in enumerate(zip(results, exact, strict=True)):
            if got is not None and self.activation:
                roundings = C * terms[k].sqrt() + SILU_ROUNDINGS
                assert_within_bound(got, want, magnitudes[k], roundings, f"{NAMES[k]} of {self}")
            elif got is not None:
                assert torch.equal(got.cpu(), want.to(got.dtype)), f"{NAMES[k]} of {self}"
        return results


def draw_ids(rng, batch, length, device):
    """Ids recur, so only a look at every step between two can tell that they belong together."""
    ids = (torch.rand(batch, length) < rng.choice([0.01, 0.04, 0.3])).cumsum(1) + rng.randrange(3)
    ids = ids % 2 if rng.random() < 0.5 else ids % 3 - 1
    ids = rng.choice([ids.int(), ids.int(), ids, ids << 32]).to(device)
    shifted = F.pad(ids, (1, 2), value=7)[:, 1:-2]
    return rng.choice([ids, ids, ids, shifted, transposed(ids), ids[:1].expand_as(ids)])


def draw(rng, device):
    batch, channels = rng.randint(1, 3), rng.choice([1, 2, 3, 5, 17, 33])
    length = rng.choice([rng.randint(1, 20), rng.randint(20, 150), 16 * rng.randint(1, 10)])
    width = rng.choice([1, 2, 3, 4, 4, 4, 5, 7, 8, 9, 16, 17, rng.randint(10, 70)])
    dilation = rng.choice([1, 1, 1, 1, 2, 3, rng.randint(4, 40)])
    dtype = rng.choice([float32, bfloat16, *DTYPES])
    layer = Layer.of((batch, channels, length), width, dtype, device, dilation)
    of_filter = rng.choice([dtype, torch.promote_types(dtype, float32)])
    weight, bias = (
        rng.choice([contiguous, transposed, stepped])(t.to(of_filter))
        for t in (layer.weight, layer.bias)
    )
    return replace(
        layer,
        x=rng.choice(LAYOUTS)(layer.x),
        weight=weight,
        bias=rng.choice([bias, bias, None]),
        states=rng.choice([rng.choice(LAYOUTS)(layer.states), None]),
        grad=rng.choice([*LAYOUTS, expanded])(layer.grad),
        ids=rng.choice([draw_ids(rng, batch, length, device), None]),
        activation=rng.choice(["silu", None]),
    )


@pytest.mark.once
@pytest.mark.fuzz(6)
def test_the_taps_here_agree_with_the_reference(rng):
    layer = Layer.of((2, 3, 30), rng.randint(1, 5), float64, "cpu", rng.randint(1, 3))
    x, weight, bias, states = layer.x, layer.weight, layer.bias, layer.states
    ids = draw_ids(rng, 2, 30, "cpu")
    want, _ = reference.causal_conv1d(x, weight, bias, ids, states, None, layer.dilation)
    assert torch.equal(by_taps(x, weight, bias, states, ids, layer.dilation), want)


@pytest.mark.fuzz(150)
def test_random_causal_layers(rng, device, monkeypatch):
    if rng.random() < 0.3:
        monkeypatch.setenv("CUDA_HOST_MOST_BLOCKS", "2")
    draw(rng, device).check()


@pytest.mark.parametrize("dtype", [float32, bfloat16])
@pytest.mark.parametrize("width", [4, 8, 17])
@pytest.mark.parametrize("ids_type", [torch.int32, torch.int64])
def test_a_change_of_sequence_at_every_step(dtype, width, ids_type, device):
    """Each sample has its one change at another step, from padding, to it, or between sequences."""
    length = 64
    layer = Layer.of((length, 1, length), width, dtype, device, activation="silu")
    is_after = torch.ones(length, length, dtype=ids_type, device=device).triu()
    for ids in is_after, is_after - 1, -is_after, transposed(is_after):
        replace(layer, ids=ids).check()


@pytest.mark.parametrize("dtype", [float32, bfloat16])
@pytest.mark.parametrize("width", [4, 8, 9])
def test_rows_of_every_alignment_and_short_length(dtype, width, device):
    for length in range(1, 36):
        replace(Layer.of((2, 8, length), width, dtype, device), states=None).check()


LARGE = [
    pytest.param((1, 2, 2100), 4, id="a block of threads on each of several splits"),
    pytest.param((3, 1, 9001), 7, id="many splits"),
    pytest.param((2, 35, 300), 3, id="splits that end within a sample"),
    pytest.param((2, 3, 1100), 19, id="splits of each chunk of taps"),
    pytest.param((1, 1030, 35), 4, id="more channels than a tile"),
    pytest.param((300, 2, 5), 2, id="many short samples"),
]


@pytest.mark.parametrize(("shape", "width"), LARGE)
@pytest.mark.parametrize("layouts", [*itertools.product([contiguous, channels_last], repeat=2)])
@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_work_that_is_divided(shape, width, layouts, dtype, device):
    layer = Layer.of(shape, width, dtype, device)
    ids = (torch.arange(shape[2], device=device) // 257).expand(shape[0], -1)
    x, grad = layouts[0](layer.x), layouts[1](layer.grad)
    layer = replace(layer, x=x, grad=grad, weight=layer.weight.float(), bias=layer.bias.float())
    layer.check()
    replace(layer, ids=ids, activation="silu").check()


def test_a_wide_filter_with_silu_takes_slices_of_the_channels(gpu):
    """Every channel is the same, and the second slice is not full."""
    one = Layer.of((2, 1, 2**17), 9, float32, gpu, activation="silu")
    x, states, grad = (t.expand(-1, 17, -1) for t in (one.x, one.states, one.grad))
    scale = 2.0 ** torch.arange(17, device=gpu)
    weight, bias = one.weight.expand(17, -1), one.bias.expand(17)
    results = Layer(x, weight, bias, states, grad * scale[:, None], activation="silu").results()
    for got, want in zip(results[1:], one.results()[1:], strict=True):
        got, want = (t if t.dim() < 3 else t.transpose(0, 1) for t in (got, want))
        got = got.reshape(17, -1) / scale[:, None]
        assert torch.equal(got, got[:1].expand_as(got))
        torch.testing.assert_close(got[0], want.flatten(), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_layer_beyond_32_bit_steps(dtype, activation, gpu):
    """The first tap reads only the states, which are all one value."""
    layer = Layer.of((2, 3, 40), 2, dtype, gpu, activation=activation)
    states = layer.states.expand(-1, -1, 2**30)
    far = replace(layer, states=states, dilation=2**30).results((True, True, True, False))
    near = replace(layer, states=states[..., :40], dilation=40).check()
    for got, want in zip(far[:4], near, strict=False):
        torch.testing.assert_close(got, want)


@pytest.mark.fuzz(20)
def test_a_gradient_has_the_same_bits_whichever_others_are_wanted(rng, device):
    layer = draw(rng, device)
    if rng.random() < 0.5:  # Some taps read only the states, and without those are dropped.
        shape, dilation = (40, 2, rng.randint(1, 20)), rng.randint(1, 5)
        layer = Layer.of(shape, rng.choice([4, 7, 12]), bfloat16, device, dilation)
        layer = replace(layer, weight=layer.weight.float(), bias=layer.bias.float())
    noise = torch.randn(layer.grad.shape, device=device).mul(8).exp2().clamp(max=100)
    layer.grad = rng.choice(LAYOUTS)(layer.grad * noise.to(layer.grad.dtype))
    together = layer.results()
    for needs in torch.eye(4, dtype=torch.bool).tolist():
        for name, got, want in zip(NAMES, layer.results(needs), together, strict=True):
            assert got is None or torch.equal(got, want), f"{name} of {layer}"


@pytest.mark.parametrize("shape", [(2, 33, 96), (8, 70, 40)])
def test_taps_that_read_only_the_states_change_no_bits(shape, device):
    layer = Layer.of(shape, 46, float32, device, dilation=32)
    layer.x, layer.grad = channels_last(layer.x), torch.randn_like(layer.grad)
    alone, together = (layer.results((True, needed, True, False)) for needed in (False, True))
    assert torch.equal(alone[1], together[1])
    assert torch.equal(alone[3], together[3])


def test_dropping_idle_taps_keeps_the_bits_of_a_long_sum(gpu):
    """Alone, the bias's gradient reads no states. Each thread has several samples to add."""
    layer = Layer.of((200, 4096, 1), 5, bfloat16, gpu)
    layer.grad *= torch.randn_like(layer.grad).mul(8).exp2()
    layer.weight, layer.bias = layer.weight.float(), layer.bias.float()
    alone, together = (layer.results((False, needed, True, False)) for needed in (False, True))
    assert torch.equal(alone[3], together[3])


@pytest.mark.fuzz(40)
def test_a_nan_reaches_only_what_depends_on_it(rng, device):
    layer = draw(rng, device)
    for name in "x", "grad", "states":
        if (tensor := getattr(layer, name)) is None or not tensor.numel():
            continue
        marked = tensor.clone()
        spot = tuple(rng.choice([0, size - 1, rng.randrange(size)]) for size in tensor.shape)
        marked[spot] = math.nan
        spoiled = replace(layer, **{name: marked})
        exact = spoiled.exact(activation=layer.activation)
        for k, (got, want) in enumerate(zip(spoiled.results(), exact, strict=True)):
            # The reference multiplies a NaN gradient by the zero that stands for a skipped tap.
            is_comparable = k != 2 or (name == "x" and not layer.activation)
            if got is not None and is_comparable:
                assert torch.equal(got.isnan().cpu(), want.isnan()), f"{NAMES[k]}, {name}: {layer}"


@pytest.mark.parametrize("width", [3, 7, 11])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_nans_in_padding_reach_nothing(width, activation, device):
    ids = (torch.arange(150, device=device) // 50 % 2 - 1).expand(2, -1)
    layer = Layer.of((2, 3, 150), width, float32, device, ids=ids, activation=activation)
    x, grad = (t.where(ids[:, None] >= 0, math.nan) for t in (layer.x, layer.grad))
    spoiled = replace(layer, x=x, grad=grad, states=layer.states * math.nan)
    for got, want in zip(spoiled.results(), layer.check(), strict=True):
        assert torch.equal(got, want)


def test_a_wide_filter_of_equal_terms_is_summed_in_runs(device):
    x, weight = torch.full((1, 1, 4097), 0.1, device=device), torch.ones(1, 4096, device=device)
    states, step = x[..., :-2], x[..., -2:]
    outputs = causal_conv1d_fn(step, weight, initial_states=states)
    for y in outputs[..., 0], causal_conv1d_update(step[..., 0], states.clone(), weight):
        assert_sum_accurate(y, lambda terms: terms.sum(2), [x[..., 1:]], "output")


@pytest.mark.fuzz(40)
def test_random_updates(rng, device, monkeypatch):
    monkeypatch.setenv("CUDA_HOST_MOST_BLOCKS", "2")
    shape = rng.randint(1, 3), rng.choice([1, 5, 150]), rng.choice([1, 1, 1, 2, 3, 9, 40])
    width, dtype = rng.choice([1, 2, 3, 4, 4, 5, 9, 70]), rng.choice(DTYPES)
    layer = Layer.of(shape, width, dtype, device, activation=rng.choice([None, "silu"]))
    older = whole_numbers((*shape[:2], rng.choice([0, 1, 1, 6])), dtype, device)
    before = torch.cat([older, layer.states], 2)
    of_filter = rng.choice([dtype, torch.promote_types(dtype, float32)])
    layer.weight, layer.bias = layer.weight.to(of_filter), layer.bias.to(of_filter)

    x, state = rng.choice(LAYOUTS)(layer.x), rng.choice(LAYOUTS)(before.clone())
    y = causal_conv1d_update(x, state, layer.weight, layer.bias, layer.activation)
    assert torch.equal(y, layer.check()[0]), layer
    assert torch.equal(state, torch.cat([before, x], 2)[..., shape[2] :]), layer


@pytest.mark.fuzz(60)
def test_random_depthwise_layers(rng, device):
    """Any padding up to the span and just past it, as an ordinary and as a transposed layer."""
    width, dilation = rng.choice([1, 2, 3, 4, 5, 8, 9, 31]), rng.choice([1, 1, 1, 2, 5])
    span = (width - 1) * dilation
    padding = rng.choice([0, span // 2, span // 2, span, span + 1, rng.randint(0, span)])
    channels, dtype = rng.choice([1, 3, 18]), rng.choice([float32, bfloat16, *DTYPES])
    shape = rng.choice([1, 2, 9]), channels, span + rng.choice([1, 16, rng.randint(1, 200)])
    geometry = {"padding": padding, "dilation": dilation, "groups": channels}
    x, dy = (
        rng.choice(LAYOUTS)(whole_numbers((*shape[:2], length), dtype, device))
        for length in (shape[2], shape[2] + 2 * padding - span)
    )
    w, b = (whole_numbers(size, dtype, device) for size in [(channels, 1, width), (channels,)])
    wide_x, wide_w = (t.cpu().double().requires_grad_() for t in (x, w))
    y = F.conv1d(wide_x, wide_w, b.cpu().double(), **geometry)
    dx, dw = torch.autograd.grad(y, (wide_x, wide_w), dy.cpu().double())

    options = geometry | {"engine": "native"}
    pairs = [
        (convgrad.conv1d(x, w, b, **options), y),
        (convgrad.conv_transpose1d(dy, w, b, **options), dx + b.cpu()[:, None]),
        (convgrad.grad_input(shape, w, dy, **options), dx),
        (convgrad.grad_weight(x, w.shape, dy, **options), dw),
        *zip(convgrad.conv_backward(dy, x, w, **options), (dx, dw), strict=False),
    ]
    for index, (got, want) in enumerate(pairs):
        assert torch.equal(got.cpu(), want.to(dtype)), (index, shape, width, geometry, dtype)


@pytest.mark.parametrize("batch", [1, 3])
def test_per_sample_gradients_keep_their_own_kernels(batch, device):
    x, dy = (whole_numbers((batch, 2, 300), float32, device) for _ in range(2))
    arguments, geometry = (x, (2, 1, 3), dy), {"padding": 1, "groups": 2}
    want = reference.per_sample_grad_weight(*arguments, **geometry)
    got = convgrad.per_sample_grad_weight(*arguments, **geometry, engine="native")
    norms = convgrad.per_sample_grad_norm(*arguments, **geometry, engine="native")
    assert torch.equal(got, want)
    torch.testing.assert_close(norms, want.flatten(1).norm(dim=1))


@pytest.mark.parametrize("width", [3, 7, 11])
def test_a_last_infinity_spares_the_taps_that_never_read_it(width, device):
    x, dy = torch.ones(1, 2, 37, device=device), torch.ones(1, 2, 38 - width, device=device)
    x[..., -1] = math.inf
    dw = convgrad.grad_weight(x, (2, 1, width), dy, groups=2, engine="native")
    assert dw[..., :-1].eq(38 - width).all()
    assert dw[..., -1].isposinf().all()
