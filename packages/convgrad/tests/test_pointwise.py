"""1x1 layers, which the CPU engine takes a tile of pixels at a time."""

import pytest
import torch

import convgrad
from convgrad import reference
from support.accuracy import assert_sum_accurate
from support.layouts import (
    channels_last,
    contiguous,
    cropped_channels_last,
    expanded,
    stepped_channels_last,
)

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]

# input, outputs
LAYERS = {
    "head": ((2, 128, 23, 41), 3),  # Every output channel is a dot product.
    "panels-and-dots": ((2, 200, 9, 37), 34),
    "stem": ((2, 3, 37, 43), 32),  # The weight gradient's vectors run along the outputs.
    "one-input": ((2, 1, 19, 40), 21),
    "one-output": ((2, 48, 19, 40), 1),
    "partial-vectors": ((3, 21, 14, 39), 45),
    "cache-conflicts": ((1, 128, 9, 40), 256),
    "one-pixel": ((70, 24, 1, 1), 10),
    "short-rows": ((2, 16, 9, 5), 24),  # Cropped, these go to the general kernels.
    "lines": ((3, 40, 333), 17),
    "volumes": ((2, 16, 3, 5, 38), 16),
}


def operands(name, dtype, device):
    input, outputs = LAYERS[name]
    weight = outputs, input[1], *[1] * (len(input) - 2)
    output = input[0], outputs, *input[2:]
    return [torch.randn(shape).to(device, dtype) for shape in (input, weight, (outputs,), output)]


def assert_layer_accurate(x, w, b, dy):
    y = getattr(convgrad, f"conv{x.dim() - 2}d")(x, w, b, engine="native")
    dx, dw, _ = convgrad.conv_backward(dy, x, w, engine="native")
    assert_sum_accurate(y, reference.conv, (x, w, b), "output")
    assert_sum_accurate(dx, lambda w, dy: reference.grad_input(x.shape, w, dy), (w, dy), "dx")
    assert_sum_accurate(dw, lambda x, dy: reference.grad_weight(x, w.shape, dy), (x, dy), "dw")


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accuracy(name, dtype, device):
    x, w, b, dy = operands(name, dtype, device)
    assert_layer_accurate(channels_last(x), w, b, channels_last(dy))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "layout", [contiguous, cropped_channels_last, stepped_channels_last, expanded]
)
def test_accuracy_with_one_tensor_in_another_layout(name, layout, device):
    x, w, b, dy = operands(name, torch.float32, device)
    assert_layer_accurate(layout(x), w, b, channels_last(dy))
    assert_layer_accurate(channels_last(x), layout(w), layout(b), layout(dy))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_accuracy_of_planes(name, dtype, device):
    """They are a part of the channels, as a split gives, and what lies beside them is NaN."""
    x, w, b, dy = operands(name, dtype, device)
    x, dy = (torch.cat([t, t * torch.nan], 1)[:, : t.shape[1]] for t in (x, dy))
    assert_layer_accurate(x, w, b, dy)
    b = torch.randn_like(x[0].flatten(1)[:, 0])
    transposed = getattr(convgrad, f"conv_transpose{x.dim() - 2}d")
    assert_sum_accurate(
        transposed(dy, w, b, engine="native"), reference.conv_transpose, (dy, w, b), "transposed"
    )


@pytest.mark.parametrize("name", ["head", "stem", "partial-vectors"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_transposed_layer_adds_its_bias(name, dtype, device):
    x, w, _, dy = operands(name, dtype, device)
    dy, b = channels_last(dy), torch.randn(x.shape[1]).to(device, dtype)

    def exact(dy, w, b):
        return reference.grad_input(x.shape, w, dy) + b[:, None, None]

    assert_sum_accurate(
        convgrad.conv_transpose2d(dy, w, b, engine="native"), exact, (dy, w, b), "y"
    )


@pytest.mark.parametrize("name", ["head", "stem"])
def test_equal_terms_stay_accurate(name, device):
    x, w, b, dy = (t.fill_(0.1) for t in operands(name, torch.float32, device))
    assert_layer_accurate(channels_last(x), w, b, channels_last(dy))
