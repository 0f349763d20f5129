"""Wrong shapes and geometry raise at once, from the functions and from `torch.ops` alike."""

import re

import pytest
import torch

from aggregation import Aggregation, aggregation, subtraction, subtraction2

OPS = torch.ops.aggregation
WINDOW = (3, 3), (1, 1), (1, 1), (1, 1), "reflect"


def raises(error, text):
    return pytest.raises(error, match=re.escape(text))


@pytest.fixture
def x(device):
    return torch.zeros(2, 4, 5, 6, device=device)


@pytest.mark.parametrize("shape", [(2, 2, 8, 30), (2, 2, 9, 12), (2, 2, 30, 9), (1, 2, 9, 30)])
def test_a_weight_with_the_wrong_n_k_or_l(x, shape):
    with raises(ValueError, "weight must have shape (N, Cw, K, L) = (2, 2, 9, 30)") as caught:
        aggregation(x, x.new_zeros(shape), padding=1)
    assert str(shape) in str(caught.value)


@pytest.mark.parametrize("groups", [0, 3, 8])
def test_cw_must_divide_c(x, groups):
    with raises(ValueError, f"weight's Cw must divide the input's 4 channels, but is {groups}"):
        aggregation(x, x.new_zeros(2, groups, 9, 30), padding=1)


@pytest.mark.parametrize(
    ("features", "weights"),
    [
        (torch.float32, torch.float16),
        (torch.float64, torch.float32),
        (torch.float16, torch.bfloat16),
    ],
)
def test_dtypes_that_do_not_go_together(x, features, weights):
    with raises(TypeError, f"weight must be {features} like input"):
        aggregation(x.to(features), x.new_zeros(2, 2, 9, 30, dtype=weights), padding=1)


@pytest.mark.parametrize("shape", [(1, 4, 5, 6), (2, 1, 5, 6), (2, 4, 6, 5)])
def test_a_mismatched_input2(x, shape):
    with raises(
        ValueError, f"input2 must have shape (2, 4, 5, 6) like input1, but has shape {shape}"
    ):
        subtraction2(x, x.new_zeros(shape))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"padding": 5}, ValueError, "reflect padding (5, 5) needs a height of at least 6"),
        ({"padding": (0, 6)}, ValueError, "reflect padding (0, 6) needs a width of at least 7"),
        ({"padding": 6, "pad_mode": "circular"}, ValueError, "needs a height of at least 6"),
        ({"kernel_size": 6}, ValueError, "kernel_size (6, 6) with dilation (1, 1) must fit"),
        ({"dilation": (1, 3)}, ValueError, "kernel_size (3, 3) with dilation (1, 3) must fit"),
        ({"kernel_size": 0}, ValueError, "kernel_size must be from 1 to"),
        ({"stride": (1, 0)}, ValueError, "stride must be from 1 to"),
        ({"stride": 2**40}, ValueError, "stride must be from 1 to"),
        ({"padding": -1}, ValueError, "padding must be from 0 to"),
        ({"dilation": 0}, ValueError, "dilation must be from 1 to"),
        ({"kernel_size": (3, 3, 3)}, ValueError, "kernel_size must be an int or an (h, w) pair"),
        ({"kernel_size": 3.0}, TypeError, "kernel_size must be an int or an (h, w) pair"),
        ({"padding": "same"}, TypeError, "padding must be an int or an (h, w) pair"),
        ({"pad_mode": 2}, ValueError, "pad_mode must be 0 or 'zeros'"),
        ({"pad_mode": "constant"}, ValueError, "but is 'constant'"),
        ({"pad_mode": None}, ValueError, "but is None"),
    ],
)
def test_bad_geometry(x, options, error, text):
    for call in (
        lambda: aggregation(x, x, **options),
        lambda: subtraction(x, **options),
        lambda: subtraction2(x, x, **options),
    ):
        with raises(error, text):
            call()


def test_a_module_checks_its_geometry_when_it_is_built():
    with raises(ValueError, "pad_mode must be"):
        Aggregation(3, 1, 1, 1, "mirror")


@pytest.mark.kernels
def test_registered_ops_check_sizes(x):
    w, taps, f32 = x.new_zeros(2, 2, 9, 30), x.new_zeros(2, 4, 9, 30), torch.float32
    tail, far = (*WINDOW, False), ((1, 1), (2**30, 1), (2**29, 0), (1, 1), "zeros", False)
    for op, args, text in [
        (OPS.aggregation, (x, w[..., 1:], *tail), "weight must have shape (2, 2, 9, 30)"),
        (OPS.aggregation, (x, taps[:, :3], *tail), "must divide the input's 4, but are 3"),
        (OPS.aggregation, (x, w.half(), *tail), "weight must be Float"),
        (OPS.aggregation, (x, None, *tail), "weight must be a tensor"),
        (OPS.aggregation, (x[:, :, :1], w, *tail), "reflect padding (1, 1) is too large"),
        (OPS.aggregation_grad_input, (x, w, (6, 5), *tail), "grad_output must have shape"),
        (OPS.aggregation_grad_input, (x, w[:1], (5, 6), *tail), "weight must have shape"),
        (OPS.aggregation_grad_weight, (x[:1], x, 2, f32, *WINDOW), "grad_output must have shape"),
        (OPS.aggregation_grad_weight, (x.half(), x, 2, f32, *WINDOW), "grad_output must be Float"),
        (OPS.aggregation_grad_weight, (x, x, 0, f32, *WINDOW), "must divide"),
        (OPS.subtraction, (x, (9, 9), *tail[1:]), "does not fit a map of (5, 6)"),
        (OPS.subtraction, (x, *far), "a padded side must be at most 1073741824"),
        (OPS.subtraction2, (x, x[:, :2], *tail), "input2 must have shape (2, 4, 5, 6)"),
        (OPS.subtraction2, (x, x.double(), *tail), "input2 must be Float"),
        (OPS.subtraction_grad_input, (taps, (5, 7), *tail), "grad_output must have shape"),
        (OPS.subtraction2_grad_inputs, (taps, (4, 6), True, True, *tail), "must have shape"),
    ]:
        with raises(RuntimeError, text):
            op(*args)


@pytest.mark.once
@pytest.mark.parametrize("kernel_size", [1, 2**20], ids=["too-much-memory", "size-overflows"])
def test_an_output_that_cannot_be_allocated(x, kernel_size):
    with pytest.raises(RuntimeError, match=r"(allocate|CUDA out of) memory\. A Float tensor"):
        subtraction(x, kernel_size, padding=2**24, pad_mode="zeros")
