"""Logits that mask taps, or that would overflow an exponential."""

import math
import runpy
from pathlib import Path

import pytest
import torch

from aggregation import aggregation, reference
from support.accuracy import assert_accurate, results
from support.spec import DTYPES

OP = runpy.run_path(str(Path(__file__).with_name("samples.py")))["SOFTMAX_AGGREGATION"]
CALL = OP.call("typical")


def one_window(values, logits, device, dtype=torch.float32):
    """The output, and the gradients of the values and the logits."""
    x, logits = (torch.tensor(each, dtype=dtype, device=device) for each in (values, logits))
    found = results(
        lambda *t: aggregation(*t, len(values), softmax=True),
        (x.view(1, 1, -1), logits.view(1, 1, -1, 1)),
        x.new_ones(1, 1, 1),
    )
    return [result.flatten().tolist() for result in found]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_minus_infinity_masks_a_tap(dtype, device):
    found = one_window([2, 1000, 6], [3, -math.inf, 3], device, dtype)
    assert found == [[4], [0.5, 0, 0.5], [-1, 0, 1]]


def test_a_pixel_with_every_tap_masked_gives_zero(device):
    assert one_window([2, 4, 6], [-math.inf] * 3, device) == [[0], [0] * 3, [0] * 3]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_extremes_of_a_dtype_are_ordinary_logits(dtype, device):
    low, high = torch.finfo(dtype).min, torch.finfo(dtype).max
    assert one_window([2, 6], [low, low], device, dtype) == [[4], [0.5, 0.5], [-1, 1]]
    assert one_window([2, 6], [high, high], device, dtype) == [[4], [0.5, 0.5], [-1, 1]]
    assert one_window([2, 6], [low, high], device, dtype) == [[6], [0, 1], [0, 0]]


@pytest.mark.parametrize("function", [aggregation, reference.aggregation], ids=["op", "reference"])
def test_the_probabilities_of_a_long_window_add_up_to_one(function, device):
    taps, pixels = 2**14, 32
    ones = torch.ones(1, 1, taps + pixels - 1, device=device)
    sums = function(ones, torch.randn(1, 1, taps, pixels, device=device), taps, softmax=True)
    assert (sums - 1).abs().max() <= 8 * torch.finfo().eps


@pytest.mark.parametrize("logits", [[math.nan, -math.inf], [0, math.nan], [math.inf, 0]])
def test_a_mask_does_not_hide_a_bad_logit(logits, device):
    assert all(math.isnan(value) for each in one_window([2, 6], logits, device) for value in each)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (6, 0), (1, 3000), (1, -3000)])
def test_accuracy_with_masks(scale, offset, dtype, device):
    x, logits = CALL.inputs(device)
    masked = (logits * scale + offset).masked_fill(torch.rand_like(logits) < 0.7, -math.inf)
    assert masked.isinf().all(2).any()
    assert_accurate(CALL, [x.to(dtype), masked.to(dtype)], CALL.grad_output(device, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_float32_logits_beside_half_features(dtype, device):
    x, logits = CALL.inputs(device)
    assert_accurate(CALL, [x.to(dtype), logits], CALL.grad_output(device, dtype))


@pytest.mark.parametrize("name", ["case-1d-long", "case-3d-shift", "case-strided"])
def test_the_inputs_gradient_is_the_same_alone(name, device):
    call = OP.call(name)
    (x, logits), grad = call.inputs(device), call.grad_output(device)
    expected = results(call, (x, logits), grad)[1]
    assert torch.equal(results(lambda x: call(x, logits), [x], grad)[1], expected)


@pytest.mark.once
def test_second_derivatives_with_masks(device):
    x, logits = (
        torch.randn(1, 2, 5).double().to(device),
        torch.randn(1, 1, 3, 3).double().to(device),
    )
    logits[..., 0] = logits[..., 1, 1] = -math.inf

    def hessian(function):
        def loss(*tensors):
            return function(*tensors, softmax=True).sin().sum()

        return torch.func.hessian(loss, (0, 1))(x, logits)

    torch.testing.assert_close(hessian(aggregation), hessian(reference.aggregation))
