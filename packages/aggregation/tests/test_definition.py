"""The ops against their definitions, written out with no help from the reference."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from aggregation import aggregation, reference, subtraction, subtraction2
from support.accuracy import results


def test_channels_take_weights_modulo_cw(device):
    weight = torch.tensor([10.0, 20.0], device=device).view(1, 2, 1, 1)
    output = aggregation(torch.ones(1, 4, 1, 1, device=device), weight, kernel_size=1)
    assert output.flatten().tolist() == [10, 20, 10, 20]


@pytest.mark.parametrize(
    ("pad_mode", "padded"),
    [
        (0, [0, 0, 1, 2, 3, 0, 0]),
        ("zeros", [0, 0, 1, 2, 3, 0, 0]),
        (1, [3, 2, 1, 2, 3, 2, 1]),
        ("reflect", [3, 2, 1, 2, 3, 2, 1]),
        ("replicate", [1, 1, 1, 2, 3, 3, 3]),
        ("circular", [2, 3, 1, 2, 3, 1, 2]),
    ],
)
def test_pad_modes(pad_mode, padded, device):
    row, ones = (
        torch.tensor([[[[1.0, 2.0, 3.0]]]], device=device),
        torch.ones(1, 1, 1, 7).to(device),
    )
    assert aggregation(row, ones, 1, 1, (0, 2), 1, pad_mode).flatten().tolist() == padded
    assert aggregation(row.mT, ones, 1, 1, (2, 0), 1, pad_mode).flatten().tolist() == padded


def test_subtractions_gradient_at_the_default_geometry(device):
    """No padding: the one window's centre is the middle pixel, not pixel (0, 0)."""
    x = torch.arange(9.0, device=device).view(1, 1, 3, 3).requires_grad_()
    output = subtraction(x)
    output.sum().backward()
    assert output.flatten().tolist() == [4, 3, 2, 1, 0, -1, -2, -3, -4]
    assert x.grad.flatten().tolist() == [-1, -1, -1, -1, 8, -1, -1, -1, -1]


def test_an_even_kernels_centre_is_up_and_left(device):
    x = torch.tensor([[[[1.0, 2.0], [4.0, 8.0]]]], device=device, requires_grad=True)
    output = subtraction(x, kernel_size=2)
    output.sum().backward()
    assert output.flatten().tolist() == [0, -1, -3, -7]
    assert x.grad.flatten().tolist() == [3, -1, -1, -1]


def taps_by_loops(x, kernel, stride, padding, dilation, pad_mode):
    """(N, C, K, L), and the centre tap's index."""
    mode = "constant" if pad_mode == "zeros" else pad_mode
    padded = F.pad(x, (padding[1], padding[1], padding[0], padding[0]), mode)
    sizes = zip(padded.shape[2:], kernel, stride, dilation, strict=True)
    rows, columns = (range(0, size - (k - 1) * d, s) for size, k, s, d in sizes)
    taps = [
        torch.stack(
            [padded[..., h + i * dilation[0], w + j * dilation[1]] for h in rows for w in columns],
            2,
        )
        for i, j in itertools.product(*map(range, kernel))
    ]
    return torch.stack(taps, 2), (kernel[0] - 1) // 2 * kernel[1] + (kernel[1] - 1) // 2


@pytest.mark.parametrize("pad_mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    "geometry",
    [
        ((3, 3), (1, 1), (0, 0), (1, 1)),
        ((3, 3), (1, 1), (2, 3), (1, 1)),
        ((2, 4), (1, 1), (1, 2), (1, 1)),
        ((4, 3), (2, 3), (3, 1), (2, 1)),
    ],
    ids=["unpadded", "overpadded", "even", "strided"],
)
def test_values_and_gradients(geometry, pad_mode, device):
    options = (*geometry, pad_mode)
    x1, x2 = torch.randn(2, 2, 4, 5, 6, dtype=torch.float64)
    shape = taps_by_loops(x1, *options)[0].shape
    weight = torch.randn(2, 2, *shape[2:]).to(x1)

    def subtract(a, b):
        taps, centre = taps_by_loops(a, *options)
        return taps[:, :, centre, None] - taps_by_loops(b, *options)[0]

    def aggregate(x, w):
        return (taps_by_loops(x, *options)[0] * w[:, [0, 1, 0, 1]]).sum(2)

    for name, op, definition, inputs in [
        ("aggregation", aggregation, aggregate, (x1, weight)),
        ("subtraction", subtraction, lambda x: subtract(x, x), (x1,)),
        ("subtraction2", subtraction2, subtract, (x1, x2)),
    ]:
        grad = torch.randn_like(definition(*inputs))
        output, *gradients = results(definition, inputs, grad)
        expected = [output.flatten(), *gradients]
        for function in op, getattr(reference, name):
            *moved, moved_grad = (tensor.to(device) for tensor in (*inputs, grad.flatten()))
            actual = results(lambda *t, f=function: f(*t, *options).flatten(), moved, moved_grad)
            torch.testing.assert_close(actual, expected, check_device=False)
