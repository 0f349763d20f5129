"""Bad shapes and geometry are named at once."""

import pytest
import torch

import convgrad

pytestmark = pytest.mark.once

X, W, DY = torch.zeros(2, 4, 5, 6), torch.zeros(4, 2, 3, 3), torch.zeros(2, 4, 3, 4)
GEOMETRY_ERRORS = [
    ({"stride": 0}, ValueError, "stride must be from 1"),
    ({"stride": (1, 1, 1)}, ValueError, "stride must be an int or a sequence of 2"),
    ({"stride": 1.5}, TypeError, "stride must be an int"),
    ({"padding": -1}, ValueError, "padding must be at least 0"),
    ({"padding": 2**31}, ValueError, "padding must be from 0|grad_output must have shape"),
    ({"padding": "full"}, ValueError, "padding must be 'same', 'valid' or integers"),
    ({"padding": "same", "stride": 2}, ValueError, "stride must be 1 with padding='same'"),
    ({"dilation": 0}, ValueError, "dilation must be from 1"),
    ({"dilation": 3}, ValueError, r"input of size \(5, 6\) .* too small for a kernel"),
    ({"groups": 0}, ValueError, "groups must be at least 1"),
    ({"groups": 3}, ValueError, "groups must divide the weight's first dimension"),
    ({"groups": 1}, ValueError, "input must have 2 channels"),
    ({"padding_mode": "wrap"}, ValueError, "padding_mode must be one of"),
    ({"padding_mode": "reflect", "padding": 5}, ValueError, "padding .* too large to reflect"),
    ({"engine": "fast"}, ValueError, "engine must be one of"),
]
FUNCTIONS = {
    "conv2d": lambda **options: convgrad.conv2d(X, W, **options),
    "conv_backward": lambda **options: convgrad.conv_backward(DY, X, W, **options),
    "grad_input": lambda **options: convgrad.grad_input(X.shape, W, DY, **options),
    "grad_weight": lambda **options: convgrad.grad_weight(X, W.shape, DY, **options),
    "per_sample": lambda **options: convgrad.per_sample_grad_weight(X, W.shape, DY, **options),
    "norm": lambda **options: convgrad.per_sample_grad_norm(X, W.shape, DY, **options),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bad_geometry(name):
    FUNCTIONS[name](groups=2)
    for options, error, message in GEOMETRY_ERRORS:
        with pytest.raises(error, match=f"^{message}"):
            FUNCTIONS[name](**{"groups": 2, **options})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: convgrad.conv2d(X[0, 0], W), ValueError, r"input must have shape \(N, C, H, W\)"),
        (lambda: convgrad.conv2d(X, W[0]), ValueError, "weight must have 4 dimensions"),
        (lambda: convgrad.conv2d(X, W[..., :0], groups=2), ValueError, "weight must have at least"),
        (
            lambda: convgrad.conv2d(X, W, X[0, 0, 0], groups=2),
            ValueError,
            r"bias must have shape \(4,\)",
        ),
        (
            lambda: convgrad.conv2d(X.long(), W.long(), engine="native"),
            TypeError,
            "input must be float",
        ),
        (
            lambda: convgrad.conv_transpose2d(X, W, padding="same"),
            ValueError,
            "padding must not be",
        ),
        (
            lambda: convgrad.conv_transpose2d(X, W, padding=4),
            ValueError,
            r"padding \(4, 4\) leaves",
        ),
        (lambda: convgrad.conv_transpose2d(X, W[:2]), ValueError, "input must have 2 channels"),
        (
            lambda: convgrad.conv_transpose2d(X, W, stride=2, dilation=3, output_padding=3),
            ValueError,
            r"output_padding must .* at most \(2, 2\)",
        ),
        (
            lambda: convgrad.grad_input(
                DY.shape, W, X, groups=2, transposed=True, padding_mode="reflect"
            ),
            ValueError,
            "padding_mode must be 'zeros' if transposed",
        ),
        (
            lambda: convgrad.grad_input(X.shape, W, DY, groups=2, transposed=True),
            ValueError,
            r"grad_output must have shape \(2, 4, 7, 8\)",
        ),
        (
            lambda: convgrad.grad_weight(X, W.shape, DY[:1], groups=2),
            ValueError,
            r"grad_output must have shape \(2, 4, 3, 4\)",
        ),
        (lambda: convgrad.grad_input((5, 6), W, DY), ValueError, "input must have 4 dimensions"),
        (lambda: convgrad.grad_input(5, W, DY), TypeError, "input_size must be a sequence of ints"),
        (lambda: convgrad.grad_weight(X, (4, -2, 3, 3), DY), ValueError, "weight_size must not be"),
        (lambda: convgrad.grad_bias(DY[0, 0]), ValueError, "grad_output must have shape"),
        (
            lambda: convgrad.conv_backward(DY, X, W, needs=(True,)),
            ValueError,
            "needs must be three",
        ),
        (lambda: convgrad.Conv2d(4, 4, 3, engine="fast"), ValueError, "engine must be one of"),
        (lambda: convgrad.convert([]), TypeError, "model must be a torch.nn.Module"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call()


@pytest.mark.parametrize("engine", ["auto", "native"])
def test_a_weight_whose_size_overflows(engine):
    one, dy = torch.ones(1, 1, 1, 1), torch.ones(1, 1, 2, 2)
    with pytest.raises(RuntimeError, match="too large"):
        convgrad.per_sample_grad_norm(one, (1, 1, 2**29, 2**29), dy, padding=2**28, engine=engine)


def test_the_internal_ops_refuse_to_differentiate():
    sums = torch.ops.convgrad._native_grad_bias(DY.clone().requires_grad_(), 1)
    with pytest.raises(RuntimeError, match="internal"):
        sums.sum().backward()


@pytest.mark.kernels
@pytest.mark.parametrize("padding", [[3, 0], [0, 3]])
def test_the_internal_ops_refuse_to_reflect_twice(padding, device):
    x = torch.ones(1, 1, 3, device=device)
    with pytest.raises(RuntimeError, match="too large to reflect"):
        torch.ops.convgrad._native_output(x, x, None, [1], padding, [1], 1, "reflect", False)


@pytest.mark.parametrize("batch", [0, 1])
def test_a_kernel_without_taps_is_refused_at_any_batch(batch):
    arguments = torch.zeros(batch, 4, 4, 4), (6, 2, 3, 0), torch.zeros(batch, 6, 4, 4)
    with pytest.raises(ValueError, match="at least one tap"):
        convgrad.per_sample_grad_weight(*arguments, padding=1, groups=2)
    with pytest.raises((IndexError, RuntimeError)):  # These are torch's own.
        convgrad.reference.per_sample_grad_weight(*arguments, padding=1, groups=2)
