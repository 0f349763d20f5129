"""The norms' and the activations' values, where they are hard to get right, and their errors."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from nhwc_conv import batch_norm, conv2d, group_norm, reference
from nhwc_conv._native import extension
from support.accuracy import assert_accurate, results
from support.frames import own_frames
from support.layouts import LAYOUTS
from support.norms import norm_op
from support.recorder import Recorder
from support.spec import DTYPES, Sample

TORCHS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": partial(F.leaky_relu, negative_slope=0.25),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "hardswish": F.hardswish,
}
SMOOTH = "silu", "gelu", "gelu_tanh"


def after_norm(z, **options):
    mean = z.new_zeros(z.shape[3])
    return batch_norm(z, mean, mean + 1, eps=0, negative_slope=0.25, **options)


def after_convolution(z, **options):
    weight = z.new_ones(z.shape[3], 1, 1, 1)
    return conv2d(z, weight, groups=z.shape[3], engine="native", negative_slope=0.25, **options)


each_activation = pytest.mark.parametrize("activation", TORCHS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def kinks_and_extremes(dtype):
    info, kinks = torch.finfo(dtype), torch.tensor([3, 6], dtype=torch.float64)
    beside = torch.cat([kinks, kinks * (1 - info.eps), kinks * (1 + info.eps)])
    large = torch.tensor([0, info.tiny, 17, 88, 104, 710, 750, 6e4, 1e13, 1e20, 3e38]).double()
    values = torch.cat([beside, large[large <= info.max], torch.linspace(0, 12, 97)])
    return torch.cat([values, -values]).to(dtype).view(1, 1, 1, -1)


@each_activation
@each_dtype
@pytest.mark.parametrize("ours", [after_norm, after_convolution])
def test_an_activation_and_its_derivative_are_torchs(ours, activation, dtype, device):
    z = kinks_and_extremes(dtype)
    ones, eps = torch.ones_like(z), torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    actual = results(partial(ours, activation=activation), [z.to(device)], ones.to(device))
    exact = results(TORCHS[activation], [z.double()], ones.double())
    # Torch's derivatives subtract a gate from 1, which costs them this much in float64.
    cancelled = 16 if dtype == torch.float64 else 1
    for got, want, size in zip(actual, exact, (z.double().abs(), cancelled), strict=True):
        info = torch.finfo(dtype)
        bound = info.eps * (want.abs() + info.tiny) + 4 * eps * size
        assert ((got.cpu().double() - want).abs() <= bound).all()


@pytest.mark.once
@each_activation
def test_other_modes_of_differentiation_have_the_same_kinks(activation):
    z = kinks_and_extremes(torch.float64)
    ones, ours = torch.ones_like(z), partial(after_norm, activation=activation)
    expected = results(TORCHS[activation], [z], ones)[1]
    torch.testing.assert_close(torch.func.jvp(ours, (z,), (ones,))[1], expected)
    torch.testing.assert_close(torch.func.vjp(ours, z)[1](ones)[0], expected)

    def second(f):
        return torch.func.grad(lambda z: torch.func.grad(lambda z: f(z).sum())(z).sum())

    z = z.clamp(-1e3, 1e3)
    torch.testing.assert_close(second(ours)(z), second(TORCHS[activation])(z))


@each_activation
@each_dtype
def test_an_activation_of_a_non_finite_value(activation, dtype, device):
    z = torch.tensor([math.nan, math.inf, -math.inf], dtype=torch.float64).view(1, 1, 1, 3)
    got = after_norm(z.to(device, dtype), activation=activation).cpu().double()
    want = TORCHS[activation](z)
    assert got[..., 0].isnan()
    assert torch.equal(got.isfinite(), want.isfinite())
    assert torch.equal(got[got.isfinite()], want[want.isfinite()])


@pytest.mark.once
def test_the_torch_engine_activates_in_torch():
    x, weight = torch.randn(2, 3, 3, 4), torch.randn(5, 1, 1, 4)
    with Recorder("nhwc_conv", kernels=True) as recorder:
        y = conv2d(x, weight, activation="gelu", engine="torch")
    assert not recorder.calls
    assert torch.equal(y, F.gelu(conv2d(x, weight, engine="torch")))


def norm_call(statistics, shape, activation="silu", groups=2):
    running = {"running_mean": None, "running_var": None, "training": True}
    if statistics == "given":
        running = {"running_mean": torch.randn(shape[3]), "running_var": torch.rand(shape[3])}
    options = {"num_groups": groups} if statistics == "sample" else running
    shapes = (shape, shape[3:], shape[3:], shape)[: 4 if activation else 3]
    sample = Sample(shapes, options | {"activation": activation})
    return norm_op(statistics, activation, {"": sample}).call("")


own_statistics = pytest.mark.parametrize("statistics", ["batch", "sample"])


@own_statistics
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 2, 6), (2, 40, 50, 6)], ids=str)
def test_a_mean_of_1000_with_a_deviation_of_1(statistics, shape, dtype, device):
    call = norm_call(statistics, shape)
    x, *rest = call.inputs(device, dtype)
    assert_accurate(call, [x + 1000, *rest], call.grad_output(device, dtype))


def test_running_statistics_at_a_mean_of_1000(device):
    x, running = torch.randn(4, 50, 50, 3) + 1000, torch.zeros(2, 3, device=device)
    batch_norm(x.to(device), *running, training=True, momentum=1.0)
    variance, mean = torch.var_mean(x.double(), (0, 1, 2))
    torch.testing.assert_close(running.cpu(), torch.stack([mean, variance]).float())


@own_statistics
def test_an_outlier_in_the_first_pixel(statistics, device):
    """A kernel may sum the distances from it."""
    call = norm_call(statistics, (1, 60, 50, 2))
    inputs = call.inputs(device)
    inputs[0][0, 0, 0] = 1e4
    assert_accurate(call, inputs, call.grad_output(device))


@own_statistics
@each_dtype
@pytest.mark.parametrize("value", [0.7, -1000.1])
def test_a_flat_image_gives_the_bias(statistics, value, dtype, device):
    call = norm_call(statistics, (2, 45, 37, 6), None)
    x, weight, bias = call.inputs(device, dtype)
    y, _, grad_weight, _ = assert_accurate(
        call, [x.fill_(value), weight, bias], call.grad_output(device, dtype)
    )
    assert torch.equal(y, bias.expand_as(y))
    assert not grad_weight.any()


@pytest.mark.parametrize("statistics", ["batch", "sample", "given"])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_a_weight_of_zero_gets_its_gradient(statistics, activation, device):
    call = norm_call(statistics, (3, 4, 5, 6), activation)
    inputs = call.inputs(device)
    inputs[1].zero_()
    _, grad_x, grad_weight, *_ = assert_accurate(call, inputs, call.grad_output(device))
    assert not grad_x.any()
    assert grad_weight.any()


@pytest.mark.fuzz(40)
def test_random_norms(rng, device):
    groups = rng.choice([1, 2, 3, 32])
    channels = groups * rng.choice([1, 2, 3, 5, 8, 17])
    shape = rng.choice([1, 2, 9]), rng.randint(1, 5), rng.randint(2, 12), channels
    statistics, dtype = rng.choice(["batch", "sample", "given"]), rng.choice(DTYPES)
    call = norm_call(statistics, shape, rng.choice([None, *SMOOTH]), groups)
    tensors = *call.inputs(device, dtype), call.grad_output(device, dtype)
    *inputs, grad_output = (rng.choice(LAYOUTS[:-2])(tensor) for tensor in tensors)
    assert_accurate(call, inputs, grad_output)


@pytest.mark.parametrize("absent", ["weight", "bias", "residual", "weight bias residual"])
@pytest.mark.parametrize("statistics", ["batch", "sample", "given"])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_optional_tensors(statistics, absent, activation, device):
    call = norm_call(statistics, (2, 3, 2, 4), "relu")
    inputs, grad_output = (
        call.inputs(device, torch.float64),
        call.grad_output(device, torch.float64),
    )
    changes = dict.fromkeys(absent.split()) | {"activation": activation}

    def step(function):
        return results(lambda *t: function(**call.arguments(t) | changes), inputs, grad_output)

    torch.testing.assert_close(step(call.op.function), step(call.op.reference))


@pytest.mark.once
@pytest.mark.parametrize("statistics", ["batch", "sample", "given"])
def test_the_reference_is_torchs_norm(statistics):
    x, weight, bias, *running = (torch.rand(s).double() for s in [(2, 3, 4, 6), *[6] * 4])
    options = [3] if statistics == "sample" else running
    name = "group_norm" if statistics == "sample" else "batch_norm"
    rest = weight, bias, *([0.1] if statistics == "sample" else [statistics == "batch", 0.3, 0.1])
    copies = [each.clone() if torch.is_tensor(each) else each for each in options]
    expected = getattr(F, name)(x.movedim(3, 1), *copies, *rest).movedim(1, 3)
    actual = getattr(reference, name)(x, *options, *rest)
    torch.testing.assert_close((actual, options), (expected, copies))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_input_keeps_its_dtype_beside_float32_state(dtype, device):
    call = norm_call("batch", (2, 3, 4, 5))
    x, weight, bias, residual = call.inputs(device, dtype)
    inputs, grad_output = [x, weight.float(), bias.float(), residual], torch.randn_like(x)
    expected = assert_accurate(call, inputs, grad_output)
    with torch.autocast(device, dtype):
        assert torch.equal(call(*inputs[:3], residual.float()), expected[0])


@pytest.mark.once
@pytest.mark.parametrize("statistics", ["batch", "sample", "given"])
def test_a_warm_call_takes_few_frames(statistics):
    call = norm_call(statistics, (2, 3, 4, 6))
    arguments = call.arguments([tensor.requires_grad_() for tensor in call.inputs()])
    forward, backward = own_frames(lambda: call.op.function(**arguments))
    assert 0 < len(forward) <= 15, forward
    assert 0 < len(backward) <= 15, backward


@pytest.mark.once
@pytest.mark.parametrize("shape", [(1, 1, 1, 4), (2, 1, 1, 4), (1, 1, 2, 4), (0, 1, 1, 4)], ids=str)
def test_one_value_is_refused_where_torch_refuses_it(shape):
    def outcome(function, *args):
        try:
            function(*args)
        except ValueError as error:
            return str(error).split(",")[0]

    x = torch.randn(shape)
    for training in False, True:
        state = torch.zeros(4), torch.ones(4), None, None, training
        assert outcome(batch_norm, x, *state) == outcome(F.batch_norm, x.movedim(3, 1), *state)
    for groups in 1, 4:
        assert outcome(group_norm, x, groups) == outcome(F.group_norm, x.movedim(3, 1), groups)


X, C = torch.zeros(2, 3, 5, 4), torch.ones(4)


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: batch_norm(X, None, None), "running_mean must be a tensor, unless"),
        (lambda: batch_norm(X, C, None, training=True), "running_var must be a tensor, unless"),
        (lambda: batch_norm(X, C, C.long()), "running_var must be float32, "),
        (lambda: batch_norm(X, C, C[:1]), r"\(N, H, W, 1\) for a running_var"),
        (lambda: batch_norm(X.movedim(3, 1), C, C), "looks like NCHW"),
        (lambda: batch_norm(X, C, C, residual=X[:1]), r"residual must have shape \(2, 3, 5, 4\)"),
        (lambda: batch_norm(X, C, C, training=True, momentum=None), "momentum must be a number"),
        (lambda: batch_norm(X, C, C, training=True, momentum=C), "momentum must be a number"),
        (lambda: batch_norm(X, C, C, eps=-1e-5), "eps must not be negative"),
        (lambda: batch_norm(X, C.clone().requires_grad_(), C), "by its running statistics"),
        (lambda: group_norm(X, 3), "num_groups must divide x's 4 channels"),
        (lambda: group_norm(X, 0), "num_groups must be at least 1"),
        (lambda: group_norm(X, 2, eps="0"), "eps must be a number"),
        (lambda: group_norm(X, 2, activation="swish"), "activation must be None or one of"),
        (
            lambda: group_norm(X, 2, activation="leaky_relu", negative_slope=None),
            "negative_slope must",
        ),
    ],
)
def test_errors(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


@pytest.mark.parametrize("size", [1e22, 1e30])
def test_a_deviation_whose_square_overflows_is_right_or_nan(size):
    x, grad = torch.randn(3, 5, 5, 4) * size, torch.randn(3, 5, 5, 4)
    results = []
    for function, values in (batch_norm, x), (reference.batch_norm, x.double()):
        y = function(values.requires_grad_(), None, None, training=True)
        results.append([y, torch.autograd.grad(y, values, grad.to(y.dtype))[0] * size])
    if extension.backend(x.device) == "cuda":
        assert all(each.isnan().all() for each in results[0])
    else:
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5, check_dtype=False)
