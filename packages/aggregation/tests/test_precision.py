"""16-bit features: rounding, float32 weights beside them, and autocast."""

import pytest
import torch

from aggregation import aggregation, reference, subtraction2
from support.accuracy import assert_accurate, results
from support.spec import Call, Op, Sample

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15, device=device).short().view(dtype)


@pytest.mark.parametrize("width", [256, 4], ids=["wide", "narrow"])
def test_every_value_is_read_exactly(dtype, width, device):
    x = every_value(dtype, device).view(1, 1, -1, width)
    assert_same(subtraction2(x, torch.zeros_like(x), 1).view_as(x), x)


@pytest.mark.parametrize("width", [256, 4], ids=["wide", "narrow"])
def test_results_round_to_nearest_even(dtype, width, device):
    """At every halfway point between two values, and at the float32 on either side of it."""
    bits = every_value(dtype, device).view(torch.int16)
    low, high = bits.view(dtype).double(), (bits + 1).view(dtype).double()
    beyond_largest = low + (low - (bits - 1).view(dtype).double())
    ties = ((low + torch.where(high.isinf(), beyond_largest, high)) / 2).float()
    weight = torch.stack([ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2), low.float()])
    ones = torch.ones(4, 1, 2**16 // width, width, dtype=dtype, device=device)
    assert_same(aggregation(ones, weight.view(4, 1, 1, -1), 1).view_as(weight), weight.to(dtype))


def test_long_sums_do_not_stall(dtype, device):
    x = torch.ones(1, 4096, 1, 1, dtype=dtype, device=device)
    assert results(lambda *t: aggregation(*t, 1), (x, x[:, :1]), x)[2].item() == 4096


def test_half_features_with_float32_weights(dtype, device):
    op = Op(aggregation, *[reference.aggregation] * 2, ("input", "weight"), (), {})
    call = Call(op, Sample(((2, 20, 9, 11), (2, 2, 9, 99)), {"padding": 1}))
    x, weight = call.inputs(device)
    output, dx, dw = assert_accurate(call, [x.to(dtype), weight], call.grad_output(device, dtype))
    assert (output.dtype, dx.dtype, dw.dtype) == (dtype, dtype, torch.float32)


@pytest.mark.parametrize("features", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_autocast_takes_any_mixture(dtype, features, weights, device):
    x = torch.randn(1, 4, 5, 5).to(device, features)
    weight = torch.randn(1, 2, 9, 9).softmax(2).to(device, weights)
    with torch.autocast(device, dtype):
        output = aggregation(x, weight)
        assert subtraction2(x, x.to(weights)).dtype == dtype
    unrounded = weight if weights == torch.float32 else weight.to(dtype)
    assert_same(output, aggregation(x.to(dtype), unrounded))
