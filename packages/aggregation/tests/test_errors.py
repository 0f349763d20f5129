"""Wrong shapes and geometry raise at once, from the functions and from `torch.ops` alike."""

import re

import pytest
import torch

from aggregation import (
    CARAFE,
    Aggregation,
    Correlation,
    Subtraction,
    aggregation,
    carafe,
    convex_upsample,
    correlation,
    involution,
    subtraction,
    subtraction2,
)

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
        lambda: correlation(x, x, **options),
        lambda: subtraction(x, **options),
        lambda: subtraction2(x, x, **options),
    ):
        with raises(error, text):
            call()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"share": "heads"}, "share must be 'modulo' or 'block', but is 'heads'"),
        ({"pad_mode": "shift", "stride": 2}, "needs stride 1 and padding 0, but they are 2 and 0"),
        ({"pad_mode": "shift", "padding": (0, 1)}, "but they are 1 and (0, 1)"),
        ({"pad_mode": "shift", "dilation": 2}, "needs a height of at least 6"),
    ],
)
def test_bad_sharing_or_shifting(x, options, text):
    for function in aggregation, correlation:
        with raises(ValueError, text):
            function(x, x, **options)


@pytest.mark.parametrize(
    ("function", "shapes", "arguments", "text"),
    [
        (aggregation, [(4, 5), (1, 1, 3, 3)], (), "input must have shape (N, C, W), (N, C, H, W)"),
        (aggregation, [(1, 4, 5), (4, 3, 3)], (), "weight must have shape (N, Cw, K, L), but"),
        (aggregation, [(1, 4, 5), (1, 1, 9, 3)], (), "(N, Cw, K, L) = (1, 1, 3, 3)"),
        (aggregation, [(1, 4, 5), (1, 1, 3, 3)], ((3, 3),), "must be an int or a (w,) tuple"),
        (aggregation, [(1, 4, 1, 5, 5), (1, 1, 3, 3)], (3, 1, 1), "needs a depth of at least 2"),
        (correlation, [(1, 4, 5, 6), (1, 4, 5, 6)], (), "(N, C, *output map) = (1, 4, 3, 4)"),
        (correlation, [(1, 4, 3), (1,) * 6], (), "key must have shape (N, C, W), (N, C, H, W)"),
        (involution, [(1, 4, 7, 7), (1, 2, 3, 3, 3, 3)], (2, 1), "Wo) = (1, 2, 3, 3, 4, 4)"),
        (involution, [(1, 4, 3, 3), (1, 3, 3, 3, 1, 1)], (), "weight's G must divide"),
        (carafe, [(1, 4, 3, 5), (1, 9, 10, 6)], (3, 1, 2), "s * W) = (1, 9, 6, 10)"),
        (carafe, [(1, 4, 3, 5), (1, 27, 6, 10)], (3, 3, 2), "group_size must divide"),
        (carafe, [(1, 4, 3, 5), (1, 4, 6, 10)], (2, 1, 2), "kernel_size must be odd"),
        (convex_upsample, [(1, 2, 3, 5), (1, 36, 5, 3)], (2,), "H, W) = (1, 36, 3, 5)"),
        (convex_upsample, [(1, 2, 3, 5), (1, 0, 3, 5)], (0,), "scale_factor must be from 1"),
        (convex_upsample, [(1, 2, 0, 5), (1, 36, 0, 5)], (2,), "map, (0, 5), is empty"),
        (subtraction, [(1, 2, 5, 5)], (3, 1, 0, 1, "shift"), "pad_mode cannot be 'shift'"),
    ],
)
def test_a_relatives_shapes(x, function, shapes, arguments, text):
    with raises(ValueError, text):
        function(*map(x.new_zeros, shapes), *arguments)


def test_numbers_that_are_not_counts(x):
    with raises(ValueError, "groups must divide the input's 4 channels, but is 3"):
        correlation(x, x, padding=1, groups=3)
    with raises(TypeError, "scale_factor must be an int, but is 2.0"):
        convex_upsample(x, x, 2.0)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Aggregation(3, 1, 1, 1, "mirror"), "pad_mode must be"),
        (lambda: Aggregation((3, 3, 3), (1, 1)), "stride must be an int or a (d, h, w) triple"),
        (lambda: Correlation(share="heads"), "share must be"),
        (lambda: Correlation(groups=0), "groups must be from 1"),
        (lambda: Subtraction((3, 3, 3)), "kernel_size must be an int or an (h, w) pair"),
        (lambda: CARAFE(4, 1, 2), "kernel_size must be odd"),
    ],
)
def test_a_module_checks_its_geometry_when_it_is_built(make, text):
    with raises(ValueError, text):
        make()


@pytest.mark.kernels
def test_registered_ops_check_sizes(x):
    w, taps, f32 = x.new_zeros(2, 2, 9, 30), x.new_zeros(2, 4, 9, 30), torch.float32
    tail, far = (*WINDOW, False), ((1, 1), (2**30, 1), (2**29, 0), (1, 1), "zeros", False)
    form, doubled = (*WINDOW, "block", 1, False), (*WINDOW, "block", 2, False, False)
    shifted = (7, 1), (1, 1), (0, 0), (1, 1), "shift", "block", 1, False
    backward = OPS.softmax_aggregate_backward
    for op, args, text in [
        (OPS.aggregate, (x, w[..., 1:], *form, False), "weight must have shape (2, 2, 9, 30)"),
        (OPS.aggregate, (x, w, *doubled), "weight must have shape (2, 2, 9, 120)"),
        (OPS.aggregate, (x, taps[:, :3], *form, False), "must divide the input's 4, but are 3"),
        (OPS.aggregate, (x, w.half(), *form, False), "weight must be Float"),
        (OPS.aggregate, (x, None, *form, False), "weight must be a tensor"),
        (OPS.aggregate, (x[:, :, :1], w, *form, False), "reflect padding (1, 1) is too large"),
        (OPS.aggregate_transposed, (x, w, (6, 5), *form, False), "grad_output must have shape"),
        (OPS.aggregate_transposed, (x, w[:1], (5, 6), *form, False), "weight must have shape"),
        (OPS.correlate, (x[:1], x, 2, f32, *form), "grad_output must have shape"),
        (OPS.correlate, (x.half(), x, 2, f32, *form), "grad_output must be Float"),
        (OPS.correlate, (x, x, 0, f32, *form), "must divide"),
        (OPS.correlate, (x, x, 1, f32, *shifted), "does not fit a map of (5, 6)"),
        (backward, (x, w, x[:1], (5, 6), True, *form, False), "input must have shape"),
        (backward, (x, w, x[..., 1:], (5, 6), True, *form, False), "input must have shape"),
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
@pytest.mark.parametrize(
    ("kernel_size", "message"), [(1, "(?i)tried to allocate"), (2**20, "calculation overflowed")]
)
def test_an_output_that_cannot_be_allocated_has_torchs_reason(x, kernel_size, message):
    with pytest.raises(RuntimeError, match=message):
        subtraction(x, kernel_size, padding=2**24, pad_mode="zeros")
