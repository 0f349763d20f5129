"""Zeros and vast values give what direct sums give."""

import math

import pytest
import torch

import nhwc_conv
from nhwc_conv import reference, to_nchw, to_nhwc
from support.accuracy import results
from support.rasters import NO_DATA, assert_causal, assert_finite_around_no_data


def conv2d(x, weight):
    return to_nchw(nhwc_conv.conv2d(to_nhwc(x), to_nhwc(weight), padding=1))


def test_masked_taps_pass_nothing_on():
    assert_causal(conv2d)


def test_a_raster_with_a_no_data_value():
    assert_finite_around_no_data(conv2d)


def assert_as_in_the_reference(tensors, grad_output, engine, **options):
    """Which convolves first, and scales then. No sum here cancels."""

    def layer(function, **more):
        return lambda x, weight, scale: function(x, weight, scale=scale, **options, **more)

    actual = results(layer(nhwc_conv.conv2d, engine=engine), tensors, grad_output)
    expected = results(layer(reference.conv2d), [t.double() for t in tensors], grad_output.double())
    for got, want in zip(actual, expected, strict=True):
        assert want.to(got.dtype).isfinite().all()
        info = torch.finfo(got.dtype)
        rtol = info.eps * (4 if got.dtype.itemsize == 2 else 64)
        torch.testing.assert_close(got, want.to(got.dtype), rtol=rtol, atol=info.tiny)


LAYERS = {"winograd": (32, 32, 3, 1), "pointwise": (32, 3, 1, 1), "depthwise": (16, 16, 3, 16)}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("engine", ["native", "torch"])
@pytest.mark.parametrize(
    ("dtype", "large"), [(torch.float32, 1e25), (torch.bfloat16, 1e25), (torch.float64, 1e200)]
)
@pytest.mark.parametrize("power", [1, -1], ids=["overflows", "underflows"])
def test_where_weight_times_scale_leaves_the_range(name, engine, dtype, large, power):
    inputs, outputs, kernel, groups = LAYERS[name]
    side, size = 16 - kernel + 1, large**power
    shapes = (2, 16, 16, inputs), (outputs, kernel, kernel, inputs // groups), (outputs,)
    x, weight, scale, dy = (
        ((torch.rand(shape, dtype=torch.float64) + 1) * factor).to(dtype)
        for shape, factor in zip(
            (*shapes, (2, side, side, outputs)), (1 / size, size, size, 1 / size), strict=True
        )
    )

    def layer(function, **more):
        return lambda x: function(
            x, weight.to(x.dtype), scale=scale.to(x.dtype), groups=groups, **more
        )

    actual = results(layer(nhwc_conv.conv2d, engine=engine), [x], dy)
    expected = results(layer(reference.conv2d), [x.double()], dy.double())
    rtol = torch.finfo(dtype).eps * (4 if dtype.itemsize == 2 else 64)
    torch.testing.assert_close(actual, [t.to(dtype) for t in expected], rtol=rtol, atol=0)


@pytest.mark.parametrize("engine", ["native", "torch"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e20), (torch.float16, 300)])
def test_the_same_with_a_scale_that_trains(engine, dtype, size):
    x, dy = (torch.full((1, 2, 2, 2), 0.05 / size) for _ in range(2))
    tensors = x * 100, torch.full((2, 1, 1, 2), float(size)), torch.full((2,), float(size))
    assert_as_in_the_reference([t.to(dtype) for t in tensors], dy.to(dtype), engine)


def test_terms_that_only_the_scale_would_take_out_of_range():
    x, weight = torch.full((1, 4, 4, 2), NO_DATA), torch.tensor([0.5, -0.5]).view(1, 1, 1, 2)
    y = nhwc_conv.conv2d(x, weight, torch.ones(1), scale=torch.tensor([8.0]), activation="relu")
    assert torch.equal(y, torch.ones(1, 4, 4, 1))


def test_a_non_finite_scale_reaches_an_output_that_sees_only_padding():
    x, weight = torch.ones(1, 8, 8, 16), torch.ones(16, 3, 3, 1)
    y = nhwc_conv.conv2d(x, weight, padding=4, groups=16, scale=torch.full((16,), math.nan))
    assert y.isnan().all()
