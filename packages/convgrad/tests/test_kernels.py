"""Shapes that reach each of the native kernels' arrangements, at sizes that need several tasks."""

import math

import pytest
import torch
import torch.nn.functional as F

import convgrad
from convgrad import _gram, _native, _patches, reference
from gradops_utils.conv.geometry import make_geometry
from gradops_utils.conv.problem import Problem
from support.accuracy import C, assert_sum_accurate, assert_within_bound
from support.layouts import channels_last, contiguous, cropped, cropped_channels_last

LAYOUTS = [contiguous, channels_last, cropped, cropped_channels_last]

# input, outputs, kernel, geometry
DEPTHWISE = {
    "3x3": ((2, 32, 61, 70), 32, (3, 3), {"padding": 1}),
    "5x5-unpadded": ((2, 48, 19, 37), 48, (5, 5), {}),
    "stride-2": ((2, 16, 45, 131), 16, (5, 3), {"stride": 2, "padding": (2, 1)}),
    "dilated": ((1, 16, 33, 47), 16, (3, 4), {"dilation": (6, 3), "padding": (6, 2)}),
    "tall": ((1, 3, 150, 35), 3, (17, 7), {"padding": (8, 3)}),
    "wide": ((1, 16, 3, 300), 16, (2, 61), {"padding": (0, 30)}),
    "overpadded": ((2, 16, 5, 15), 16, (3, 3), {"padding": (4, 19)}),
    "reflected": ((1, 16, 90, 71), 16, (5, 5), {"padding": 2, "padding_mode": "reflect"}),
    "volume": ((1, 16, 7, 13, 30), 16, (3, 3, 3), {"padding": (2, 1, 1), "dilation": (2, 1, 1)}),
    "uneven-chunks": ((2, 304, 9, 23), 304, (3, 3), {"padding": 1}),
    "blocks-stride-2": ((2, 48, 21, 67), 48, (5, 5), {"stride": 2, "padding": 2}),
    "blocks-7x7": ((1, 35, 12, 19), 35, (7, 7), {"padding": 3}),
    "blocks-volume": ((1, 32, 4, 6, 9), 32, (3, 3, 3), {"padding": 1, "dilation": (1, 2, 2)}),
}
POINTWISE = {
    "plain": ((3, 24, 31, 37), 40, (1, 1), {}),
    "crowded": ((1, 256, 9, 15), 128, (1, 1), {}),
    "strided": ((2, 21, 14, 15), 32, (1, 1), {"stride": 2}),
    "padded": ((2, 16, 6, 7), 16, (1, 1), {"padding": (0, 1)}),
    "groups": ((2, 96, 8, 9), 48, (1, 1), {"groups": 3}),
}
WINOGRAD = {
    "even": ((2, 32, 16, 20), 48, (3, 3), {"padding": 1}),
    "odd": ((1, 17, 17, 23), 83, (3, 3), {"padding": (0, 2)}),
    "few-pixels": ((4, 100, 8, 9), 40, (3, 3), {"padding": 1}),
    "groups": (
        (3, 32, 19, 15),
        32,
        (3, 3),
        {"padding": 1, "groups": 2, "padding_mode": "circular"},
    ),
}


def operands(input, outputs, kernel, geometry, layout, device, dtype):
    weight = outputs, input[1] // geometry["groups"], *kernel
    x, w, b = (torch.randn(shape).to(device, dtype) for shape in (input, weight, (outputs,)))
    dy = torch.randn_like(reference.conv(x, w, **geometry))
    return layout(x), w, b, layout(dy)


def kernels(x, w, b, dy, geometry):
    """For each: our result, the reference as a function, and that function's arguments."""
    forward = getattr(convgrad, f"conv{x.dim() - 2}d")
    dx, dw, _ = convgrad.conv_backward(dy, x, w, **geometry, engine="native")
    yield (
        forward(x, w, b, **geometry, engine="native"),
        lambda *t: reference.conv(*t, **geometry),
        (x, w, b),
    )
    yield dx, lambda w, dy: reference.grad_input(x.shape, w, dy, **geometry), (w, dy)
    yield dw, lambda x, dy: reference.grad_weight(x, w.shape, dy, **geometry), (x, dy)
    for name in ("per_sample_grad_weight", "per_sample_grad_norm"):
        actual = getattr(convgrad, name)(x, w.shape, dy, **geometry, engine="native")
        exact = getattr(reference, name)
        yield actual, lambda x, dy, exact=exact: exact(x, w.shape, dy, **geometry), (x, dy)


@pytest.mark.parametrize("name", DEPTHWISE | POINTWISE)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_accuracy_of_depthwise_and_pointwise_kernels(name, layout, device):
    input, outputs, kernel, geometry = (DEPTHWISE | POINTWISE)[name]
    geometry = {"groups": outputs if name in DEPTHWISE else 1} | geometry
    dtype = torch.float32 if layout in LAYOUTS[:2] else torch.float64
    tensors = operands(input, outputs, kernel, geometry, layout, device, dtype)
    for index, result in enumerate(kernels(*tensors, geometry)):
        assert_sum_accurate(*result, f"result {index}")


def test_accuracy_of_uneven_chunks_into_planes(device):
    """The features are read in place, while their results pass through scratch."""
    input, outputs, kernel, geometry = DEPTHWISE["uneven-chunks"]
    geometry = geometry | {"groups": outputs}
    x, w, b, dy = operands(input, outputs, kernel, geometry, channels_last, device, torch.float32)
    for tensors in (x.contiguous(), w, b, dy), (x, w, b, dy.contiguous()):
        for index, result in enumerate(kernels(*tensors, geometry)):
            assert_sum_accurate(*result, f"result {index}")


def spread_over_decades(tensor):
    return tensor.mul_(10 ** (3 * torch.randn_like(tensor)).clamp(-6, 6))


@pytest.mark.parametrize("name", WINOGRAD)
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_accuracy_of_winograd(name, layout, dtype, device):
    """The manual's bound, on values so uneven that it is needed."""
    input, outputs, kernel, geometry = WINOGRAD[name]
    geometry = {"groups": 1} | geometry
    tensors = operands(input, outputs, kernel, geometry, layout, device, dtype)
    x, w, b, dy = map(spread_over_decades, tensors)
    assert_within_winograds_bound(kernels(x, w, b, dy, geometry), w)


def assert_within_winograds_bound(results, w):
    for index, (actual, function, arguments) in enumerate(results):
        exact = [tensor.cpu().double() for tensor in arguments]
        sizes = [tensor.abs() for tensor in exact]
        for k in (k for k, tensor in enumerate(arguments) if tensor is w):
            sizes[k] = sizes[k].amax((2, 3), keepdim=True).expand(w.shape)
        magnitude = function(*sizes)
        if not any(tensor is w for tensor in arguments) and actual.dim() > 1:
            magnitude = magnitude.amax((-2, -1), keepdim=True)
        terms = function(*map(torch.ones_like, exact))
        assert_within_bound(
            actual, function(*exact), magnitude, C * terms.sqrt(), f"result {index}"
        )


# Their boxes are few, so that threads share a box's channels, and scratch is too small for all the
# inputs of a weight gradient. No count of channels is a whole number of vectors.
WIDE = {
    "winograd": ((2, 70, 11, 13), 150, (3, 3), {"padding": 1}),
    "direct": ((1, 90, 9, 9), 170, (3, 2), {"padding": 1}),
    "strided": ((2, 75, 9, 10), 101, (3, 3), {"padding": 1, "stride": 2}),
    "pointwise": ((1, 1100, 5, 7), 203, (1, 1), {}),
    "groups": ((1, 150, 8, 9), 170, (2, 3), {"groups": 2}),
}


@pytest.mark.kernels
@pytest.mark.parametrize("name", WIDE)
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("threads", [5, 64])
def test_accuracy_when_workers_share_channels(name, layout, threads, set_threads):
    input, outputs, kernel, geometry = WIDE[name]
    geometry = {"groups": 1} | geometry
    x, w, b, dy = operands(input, outputs, kernel, geometry, layout, "cpu", torch.float32)
    tensors = x, layout(w), b, dy
    set_threads(threads)
    results = list(kernels(*tensors, geometry))
    set_threads(1)
    if name == "winograd":
        assert_within_winograds_bound(results, tensors[1])
        return
    for index, result in enumerate(results):
        assert_sum_accurate(*result, f"result {index}")


DEAD_TAPS = {
    "one-pixel": ((3, 20, 1, 1), 18, (3, 3), {"padding": 1}),
    "dilated": ((2, 17, 5, 6), 16, (3, 5), {"padding": (6, 8), "dilation": (6, 4)}),
    "strided": ((2, 5, 2, 3), 7, (7, 7), {"padding": 3, "stride": 2}),
    "between-taps": ((2, 4, 4, 2), 4, (3, 3), {"padding": (2, 5), "dilation": (3, 4), "stride": 9}),
    "depthwise": ((2, 32, 3, 20), 32, (9, 3), {"padding": (4, 1), "groups": 32}),
}


@pytest.mark.parametrize("name", DEAD_TAPS)
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_accuracy_when_taps_only_read_padding(name, layout, dtype, device):
    input, outputs, kernel, geometry = DEAD_TAPS[name]
    geometry = {"groups": 1} | geometry
    x, w, b, dy = operands(input, outputs, kernel, geometry, layout, device, dtype)
    for index, result in enumerate(kernels(x, layout(w), b, dy, geometry)):
        assert_sum_accurate(*result, f"result {index}")


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("input", "outputs", "dilation"),
    [
        ((1, 16, 16, 16), 16, 1),
        ((1, 16, 15, 17), 16, 1),
        ((1, 15, 16, 16), 16, 1),
        ((1, 16, 16, 16), 15, 1),
        ((1, 16, 16, 16), 16, 2),
        ((8, 16, 6, 6), 16, 1),
        ((8, 16, 5, 9), 16, 1),
        ((8, 16, 9, 5), 16, 1),
    ],
)
def test_routing_knows_where_winograd_begins(input, outputs, dilation):
    """Only Winograd rounds when a filter's other taps are far too small to count."""
    x, w = torch.rand(input) + 1, torch.full((outputs, input[1], 3, 3), 1e-20)
    w[:, 0, 1, 1] = 1
    y = convgrad.conv2d(x, w, padding=dilation, dilation=dilation, engine="native")
    problem = Problem.of(input, w.shape, make_geometry(w.shape, 1, dilation, dilation, 1), x, False)
    is_on_cpu = _native.extension.backend(x.device) == "cpu"
    assert (y != x[:, :1]).any() == (
        is_on_cpu and _native.router.algorithm("output", problem) == "winograd"
    )


def test_winograd_keeps_integers_exact_and_non_finite_values_where_they_belong(device):
    x, w = (
        torch.randint(-9, 9, (2, 16, 17, 18)).float(),
        torch.randint(-9, 9, (16, 16, 3, 3)).float(),
    )
    x[1, 3, 8, 9], x[1, 0, 16, 0] = math.inf, math.nan
    actual = convgrad.conv2d(x.to(device), w.to(device), padding=1, engine="native").cpu()
    expected = F.conv2d(x.double(), w.double(), padding=1).float()
    assert torch.equal(actual.isfinite(), expected.isfinite())
    assert torch.equal(actual[expected.isfinite()], expected[expected.isfinite()])


@pytest.mark.revalued
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize(
    ("channels", "groups"),
    [
        (1, 1),
        (16, 16),
        *(pytest.param(*each, marks=pytest.mark.once) for each in [(16, 1), (32, 32)]),
    ],
)
def test_accuracy_of_a_million_equal_terms(channels, groups, layout, device):
    """They all round the same way, so the sum needs each of its levels."""
    value = torch.rand(()).item()
    x = layout(torch.full((40, channels, 162, 162), value, device=device))
    dy = torch.ones(1, device=device).expand(40, channels, 160, 160)
    actual = convgrad.grad_weight(
        x, (channels, channels // groups, 3, 3), layout(dy), groups=groups, engine="native"
    )
    exact = torch.full(actual.shape, dy[:, 0].numel() * x.max().item(), dtype=torch.float64)
    assert_within_bound(actual, exact, exact, C * math.sqrt(dy[:, 0].numel()), "grad_weight")


@pytest.mark.parametrize("engine", ["auto", "native", "torch"])
@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_norms_whose_squares_leave_float32(scale, engine, device):
    x, dy = torch.randn(3, 4, 6, 6, device=device), torch.randn(3, 4, 4, 4, device=device)
    actual = convgrad.per_sample_grad_norm(
        x * scale, (4, 1, 3, 3), dy * scale, groups=4, engine=engine
    )
    expected = reference.per_sample_grad_norm(x, (4, 1, 3, 3), dy, groups=4) * scale**2
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


@pytest.mark.once
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("input", "kernel", "options"),
    [
        ((3, 8, 9), (4,), {"stride": 2, "padding": 3, "dilation": 2, "padding_mode": "circular"}),
        ((3, 8, 5, 6), (3, 2), {"stride": (1, 2), "padding": 1, "groups": 2}),
        ((2, 4, 3, 4, 3), (2, 2, 3), {"padding": "same", "padding_mode": "reflect"}),
        ((2, 4, 3, 4, 3), (2, 1, 4), {"padding": "same", "dilation": (3, 1, 1)}),
    ],
)
def test_norms_from_gram_matrices(input, kernel, options, dtype):
    options = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1} | options
    x, w, _, dy = operands(input, 6, kernel, options, channels_last, "cpu", dtype)
    problem = Problem.of(input, w.shape, make_geometry(w.shape, **options), x, True)
    actual = _gram.grad_weight_norm(problem, dy, x)
    assert_sum_accurate(
        actual,
        lambda x, dy: reference.per_sample_grad_norm(x, w.shape, dy, **options),
        (x, dy),
        "norm",
    )


@pytest.mark.once
@pytest.mark.parametrize("layout", [contiguous, cropped_channels_last])
@pytest.mark.parametrize(
    ("input", "kernel", "options"),
    [
        ((6, 8, 9), (4,), {"stride": 2, "padding": 3, "dilation": 2, "padding_mode": "circular"}),
        ((6, 8, 5, 6), (3, 2), {"stride": (1, 2), "groups": 2}),
        ((6, 4, 3, 4, 3), (2, 2, 3), {"padding": "same", "padding_mode": "reflect"}),
    ],
)
def test_gradients_from_patches(input, kernel, options, layout, monkeypatch, device):
    monkeypatch.setattr(_patches, "samples_per_chunk", lambda *_: 2)
    options = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1} | options
    x, w, _, dy = operands(input, 6, kernel, options, layout, device, torch.float32)
    problem = Problem.of(input, w.shape, make_geometry(w.shape, **options), x, False)

    def exact(x, dy):
        return reference.per_sample_grad_weight(x, w.shape, dy, **options)

    for sets in 6, 3:
        assert_sum_accurate(
            _patches.grad_weight(problem, sets, False, dy, x),
            lambda *t, sets=sets: exact(*t).unflatten(0, (sets, -1)).sum(1).flatten(0, 1),
            (x, dy),
            f"{sets} sets",
        )
    for scale in 1e-15, 0, 1, 1e15:
        norms = _patches.grad_weight_norm(problem, dy * scale, x * scale)
        assert_sum_accurate(
            norms, lambda *t: exact(*t).flatten(1).norm(dim=1), (x * scale, dy * scale), "norms"
        )


@pytest.mark.once
def test_gram_matrices_serve_deep_layers_even_where_a_gradient_cancels():
    x = torch.randn(8, 256, 1, 1).expand(-1, -1, 6, 6) + 1e-4 * torch.randn(8, 256, 6, 6)
    dy = torch.randn(8, 256, 4, 4)
    dy -= dy.mean((2, 3), keepdim=True)
    weight = 256, 256, 3, 3
    problem = Problem.of(x.shape, weight, make_geometry(weight, 1, 0, 1, 1), x, False)
    assert _native.router.choose("norm", problem, "auto") == "gram"
    expected = reference.per_sample_grad_norm(x.double(), weight, dy.double())
    actual = convgrad.per_sample_grad_norm(x, weight, dy)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-6, atol=0)


@pytest.mark.revalued
def test_accuracy_of_equal_terms_in_very_wide_rows(device):
    x, dy = torch.full((1, 1, 2, 10**6), 1.01), torch.ones(1, 1, 2, 10**6)
    actual = convgrad.grad_weight(x.to(device), (1, 1, 3, 3), dy.to(device), 1, 1, engine="native")
    assert_sum_accurate(
        actual, lambda x, dy: reference.grad_weight(x, (1, 1, 3, 3), dy, padding=1), (x, dy), "dW"
    )


@pytest.mark.once
def test_accuracy_of_equal_terms_when_most_taps_fall_on_padding():
    x, w = torch.full((1, 1, 1280), 0.9), torch.ones(1, 1, 65536)
    actual = convgrad.conv1d(x, w, padding=32768, engine="native")
    exact = torch.full(actual.shape, 1280 * x.max().item(), dtype=torch.float64)
    assert_within_bound(actual, exact, exact, C * math.sqrt(1280), "output")


@pytest.mark.parametrize("threads", [1, 3, 8])
@pytest.mark.parametrize("batch", [2, 5, 9])
def test_accuracy_when_workers_share_a_samples_gradient(batch, threads, set_threads, device):
    geometry = {"padding": 1, "groups": 1}
    tensors = operands((batch, 5, 70, 33), 19, (2, 3), geometry, contiguous, device, torch.float32)
    set_threads(threads)
    results = list(kernels(*tensors, geometry))
    set_threads(1)
    for index, result in enumerate(results):
        assert_sum_accurate(*result, f"result {index}")


@pytest.mark.on_shim
def test_accuracy_when_a_block_finishes_several_norms(monkeypatch):
    """With this many channels, more than one warp holds parts of each."""
    monkeypatch.setenv("CUDA_HOST_MOST_BLOCKS", "1")
    x, dy, weight = torch.randn(2, 160, 66, 66), torch.randn(2, 160, 64, 64), (160, 1, 3, 3)
    assert_sum_accurate(
        convgrad.per_sample_grad_norm(x, weight, dy, groups=160, engine="native"),
        lambda x, dy: reference.per_sample_grad_norm(x, weight, dy, groups=160),
        (x, dy),
        "norms",
    )
