"""Zeros and vast values give what direct sums give."""

import math
from functools import partial

import pytest
import torch

import convgrad
from support.rasters import NO_DATA, assert_causal, assert_finite_around_no_data

conv2d = partial(convgrad.conv2d, padding=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_masked_taps_pass_nothing_on(dtype):
    assert_causal(conv2d, dtype)


@pytest.mark.parametrize("place", [(0, 0, 0, 0), (18, 16, 2, 2), (37, 3, 1, 0)])
def test_one_zero_tap_is_found_wherever_it_is(place):
    x, weight = torch.randn(2, 17, 16, 16), torch.randn(19 * 2, 17, 3, 3)
    output, channel, row, column = place
    weight[place] = 0
    louder = x.clone()
    louder[:, channel, 7 + row, 7 + column] = 1e6
    first, second = (conv2d(each, weight, engine="native")[:, output, 8, 8] for each in (x, louder))
    assert torch.equal(first, second)


@pytest.mark.parametrize("channels", [19, 32])
def test_a_raster_with_a_no_data_value(channels):
    assert_finite_around_no_data(conv2d, channels)


def test_its_per_sample_norms():
    x, dy = torch.randn(2, 16, 16, 16), torch.full((2, 16, 16, 16), 1e-30)
    x[1, :, 4:9, 5:11] = NO_DATA
    shape, options = (16, 16, 3, 3), {"padding": 1}
    norms = convgrad.per_sample_grad_norm(x, shape, dy, **options, engine="native")
    exact = convgrad.reference.per_sample_grad_norm(x.double(), shape, dy.double(), **options)
    torch.testing.assert_close(norms, exact.float(), rtol=1e-5, atol=0)


def test_a_nan_reaches_only_the_taps_that_read_it():
    x, dy = torch.randn(2, 16, 16, 16), torch.randn(2, 16, 14, 14)
    x[0, 3, 0, 0] = math.nan
    is_nan = convgrad.grad_weight(x, (16, 16, 3, 3), dy, engine="native").isnan()
    assert is_nan[:, 3, 0, 0].all()
    assert is_nan.sum() == 16
