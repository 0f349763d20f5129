"""The CPU kernels that pack the weights a piece at a time, and multiply bfloat16 in pairs."""

import math

import pytest
import torch

import convgrad
from convgrad import reference
from convgrad._native import extension, router
from gradops_utils.conv.geometry import make_geometry
from gradops_utils.conv.problem import Problem
from support.accuracy import assert_sum_accurate
from support.layouts import channels_last, contiguous, cropped, cropped_channels_last, stepped

pytestmark = pytest.mark.kernels

# input, outputs, kernel, geometry. No count of channels is a whole number of slices or panels.
LAYERS = {
    "small-map": ((2, 134, 3, 4), 70, (3, 3), {"padding": 1}),
    "dilated": ((1, 98, 9, 8), 90, (3, 3), {"padding": (7, 5), "dilation": (7, 5)}),
    "strided": ((1, 130, 5, 4), 66, (3, 3), {"padding": 2, "stride": (2, 3)}),
    "several-boxes": ((60, 72, 3, 3), 104, (3, 3), {"padding": 1}),
    "groups": ((1, 196, 3, 3), 172, (3, 3), {"padding": 1, "groups": 2}),
    "volume": ((1, 46, 3, 4, 3), 58, (3, 3, 3), {"padding": 1}),
    "pointwise": ((1, 1030, 3, 3), 1026, (1, 1), {"stride": 2}),
}


@pytest.fixture(autouse=True)
def _on_the_cpu():
    if extension.backend(torch.device("cpu")) != "cpu":
        pytest.skip("only the CPU's engine has these kernels")


def algorithms(x, w, geometry):
    steps = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1} | geometry
    problem = Problem.of(x.shape, w.shape, make_geometry(w.shape, **steps), x, x.stride(1) == 1)
    return {router.algorithm(result, problem) for result in ("output", "grad_input")}


def assert_accurate(x, w, geometry, layout=contiguous):
    b = torch.randn(len(w)).to(x.dtype)
    y = getattr(convgrad, f"conv{x.dim() - 2}d")(x, w, b, **geometry, engine="native")
    assert_sum_accurate(y, lambda *t: reference.conv(*t, **geometry), (x, w, b), "output")
    dy = layout(torch.randn_like(y))
    dx = convgrad.grad_input(x.shape, w, dy, **geometry, engine="native")
    assert_sum_accurate(dx, lambda *t: reference.grad_input(x.shape, *t, **geometry), (w, dy), "dx")


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("dtype", "layout", "threads"),
    [
        (torch.float32, channels_last, 2),
        (torch.float64, cropped, 1),
        (torch.bfloat16, channels_last, 5),
        (torch.bfloat16, contiguous, 2),
    ],
    ids=["float32", "float64", "bfloat16-last", "bfloat16"],
)
def test_accuracy(name, dtype, layout, threads, set_threads):
    input, outputs, kernel, geometry = LAYERS[name]
    weight = outputs, input[1] // geometry.get("groups", 1), *kernel
    x, w = (layout(torch.randn(shape).to(dtype)) for shape in (input, weight))
    set_threads(threads)
    assert algorithms(x, w, geometry) <= {"streamed", "pairs"}
    assert_accurate(x, w, geometry, layout)


@pytest.mark.fuzz(40)
def test_random_layers(rng):
    axes = []
    while len(axes) < 2:
        n, k, s, d = rng.randint(1, 7), rng.randint(1, 4), rng.randint(1, 4), rng.choice([1, 1, 3])
        p = rng.randint(0, k * d)
        if n + 2 * p > (k - 1) * d:
            axes.append((n, k, s, p, d))
    size, kernel, *steps = zip(*axes, strict=True)
    least = math.isqrt(2**16 // math.prod(kernel))
    inputs, outputs = (rng.randint(least, least + 40) // 2 * 2 + 2 for _ in "io")
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.bfloat16, torch.float16])
    layouts = [contiguous, channels_last, channels_last, stepped, cropped_channels_last]
    shapes = (rng.randint(1, 3), inputs, *size), (outputs, inputs, *kernel)
    x, w = (rng.choice(layouts)(torch.randn(shape).to(dtype)) for shape in shapes)
    geometry = dict(zip(("stride", "padding", "dilation"), steps, strict=True))
    assert_accurate(x, w, geometry, rng.choice(layouts))


@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("channel", [0, 1, 68, 69])
@pytest.mark.parametrize(
    ("value", "factor"), [(-129, 30), (30, -129), (-64, -64), (-56, -56), (-72, -56), (60, 60)]
)
def test_bfloat16_products_at_the_ends_of_the_range(value, factor, channel, layout):
    """The processor's dot products would flush a subnormal factor or sum to zero."""
    x, w = torch.zeros(1, 70, 5, 7, dtype=torch.bfloat16), torch.zeros(66, 70, 1, 1).bfloat16()
    x[0, channel, 4, 6], w[65, channel] = -(2.0**value), 2.0**factor
    y = convgrad.conv2d(layout(x), layout(w), engine="native")
    assert y[0, 65, 4, 6].item() == -(2.0 ** (value + factor))
    assert y.count_nonzero() == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_nan_reaches_only_the_outputs_that_read_it(dtype):
    x, w = torch.randn(2, 128, 4, 4).to(dtype), torch.randn(64, 128, 3, 3).to(dtype)
    x[1, 5, 0, 0] = math.nan
    is_nan = convgrad.conv2d(channels_last(x), w, padding=1, engine="native").isnan()
    assert is_nan[1, :, :2, :2].all()
    assert is_nan.sum() == 4 * 64
