"""aggregation's relatives against their usual formulations, with no help from the reference."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import aggregation
from support.accuracy import results


@pytest.fixture(params=[aggregation, aggregation.reference], ids=["ops", "reference"])
def ops(request):
    return request.param


@pytest.fixture
def randn(device):
    return lambda *shape: torch.randn(shape, dtype=torch.float64).to(device)


def assert_same_function(function, definition, *inputs):
    grad = torch.randn_like(definition(*inputs))
    torch.testing.assert_close(results(function, inputs, grad), results(definition, inputs, grad))


def test_blocks_of_channels_share_a_weight(ops, device):
    weight = torch.tensor([10.0, 20.0], device=device).view(1, 2, 1, 1)
    output = ops.aggregation(torch.ones(1, 4, 1, 1, device=device), weight, 1, share="block")
    assert output.flatten().tolist() == [10, 10, 20, 20]


@pytest.mark.parametrize(("share", "scores"), [("modulo", [101, 1010]), ("block", [11, 1100])])
def test_correlation_sums_a_groups_channels(ops, share, scores, device):
    key = torch.tensor([1.0, 10.0, 100.0, 1000.0], device=device).view(1, 4, 1, 1)
    output = ops.correlation(torch.ones_like(key), key, 1, groups=2, share=share)
    assert output.flatten().tolist() == scores


@pytest.mark.parametrize(
    ("length", "kernel_size", "dilation", "windows"),
    [
        (5, 3, 1, ["012", "012", "123", "234", "234"]),
        (4, 2, 1, ["01", "01", "12", "23"]),
        (7, 3, 2, ["024", "135", "024", "135", "246", "135", "246"]),
    ],
)
def test_border_windows_shift_inward(ops, length, kernel_size, dilation, windows, device):
    key = torch.arange(float(length), device=device).view(1, 1, -1)
    taps = ops.correlation(torch.ones_like(key), key, kernel_size, 1, 0, dilation, "shift")
    assert ["".join(str(int(index)) for index in window) for window in taps[0, 0].T] == windows


def neighbours(length, kernel_size, dilation):
    """(length, length): whether j is among the nearest to i in their sub-grid. Ties go left."""
    is_near = torch.zeros(length, length, dtype=torch.bool)
    for i in range(length):
        grid = sorted(range(i % dilation, length, dilation), key=lambda j, i=i: abs(j - i))
        is_near[i, grid[:kernel_size]] = True
    return is_near


@pytest.mark.parametrize(
    "axes",
    [
        [(23, 5, 3)],
        [(9, 7, 1), (11, 3, 2)],
        [(6, 4, 1), (20, 2, 3)],
        [(4, 3, 1), (5, 2, 2), (6, 5, 1)],
    ],
    ids=["1d", "2d", "even", "3d"],
)
def test_neighborhood_attention_is_masked_attention(ops, axes, randn, device):
    (size, kernel_size, dilation), heads = zip(*axes, strict=True), 2
    mask = torch.ones(1, 1, dtype=torch.bool)
    for axis in axes:
        mask = torch.kron(mask, neighbours(*axis))

    def local(query, key, value):
        window = {"kernel_size": kernel_size, "dilation": dilation, "pad_mode": "shift"}
        scores = ops.correlation(query / math.sqrt(3), key, **window, groups=heads, share="block")
        return ops.aggregation(value, scores, **window, share="block", softmax=True)

    def masked(*tensors):
        tokens = [tensor.flatten(2).unflatten(1, (heads, -1)).mT for tensor in tensors]
        output = F.scaled_dot_product_attention(*tokens, mask.to(device))
        return output.mT.reshape(tensors[0].shape)

    assert_same_function(local, masked, *randn(3, 2, 3 * heads, *size))


def test_causal_attention(ops, randn, device):
    k, d, positions = 4, 2, torch.arange(15, device=device)

    def local(query, key, value):
        key, value = (F.pad(tensor, ((k - 1) * d, 0)) for tensor in (key, value))
        is_padding = positions < d * torch.arange(k - 1, -1, -1, device=device).unsqueeze(1)
        scores = ops.correlation(query, key, k, dilation=d).masked_fill(is_padding, -math.inf)
        return ops.aggregation(value, scores, k, dilation=d, softmax=True)

    def masked(*tensors):
        lag = positions.unsqueeze(1) - positions
        mask = (lag >= 0) & (lag < k * d) & (lag % d == 0)
        return F.scaled_dot_product_attention(*(t.mT for t in tensors), mask, scale=1).mT

    assert_same_function(local, masked, *randn(3, 2, 3, 15))


def test_a_cost_volume(ops, randn):
    def by_displacement(first, second):
        padded = F.pad(second, [4] * 4)
        shifts = itertools.product(range(9), repeat=2)
        costs = [(first * padded[..., i : i + 6, j : j + 11]).sum(1) for i, j in shifts]
        return torch.stack(costs, 1).flatten(2).unsqueeze(1)

    assert_same_function(
        lambda *frames: ops.correlation(*frames, 9, padding=4, pad_mode="zeros"),
        by_displacement,
        *randn(2, 2, 5, 6, 11),
    )


@pytest.mark.parametrize(("size", "convolve"), [((19,), F.conv1d), ((5, 6, 7), F.conv3d)])
def test_one_kernel_for_all_pixels_is_a_convolution(ops, size, convolve, randn):
    def with_copies(x, kernels):
        pixels = math.prod((side - 1) // 2 + 1 for side in size)
        weight = kernels.view(1, 4, -1, 1).expand(2, -1, -1, pixels)
        return ops.aggregation(x, weight, 3, 2, 2, 2, "zeros")

    assert_same_function(
        with_copies,
        lambda x, kernels: convolve(x, kernels, None, 2, 2, 2, groups=4),
        randn(2, 4, *size),
        randn(4, 1, *[3] * len(size)),
    )


@pytest.mark.parametrize(
    ("k", "geometry", "side"), [(3, (2, 1, 1), 4), (7, (1, 3, 1), 7), (2, (1, 0, 3), 4)]
)
def test_involution(ops, k, geometry, side, randn):
    def unfolded(x, weight):
        stride, padding, dilation = geometry
        taps = F.unfold(x, k, dilation, padding, stride).view(2, 2, 3, k, k, side, side)
        return torch.einsum("ngcijhw,ngijhw->ngchw", taps, weight).flatten(1, 2)

    inputs = randn(2, 6, 7, 7), randn(2, 2, k, k, side, side)
    assert_same_function(lambda *t: ops.involution(*t, *geometry), unfolded, *inputs)


@pytest.mark.parametrize(("k", "groups", "s"), [(5, 1, 2), (3, 2, 3), (1, 3, 4)])
def test_carafe(ops, k, groups, s, randn):
    def unfolded(features, masks):
        windows = F.unfold(features, k, padding=k // 2).view(2, -1, 4, 5)
        taps = windows.repeat_interleave(s, 2).repeat_interleave(s, 3)
        weights = masks.unflatten(1, (groups, 1, k * k))
        return (taps.unflatten(1, (groups, -1, k * k)) * weights).sum(3).flatten(1, 2)

    inputs = randn(2, 6, 4, 5), randn(2, groups * k * k, 4 * s, 5 * s)
    assert_same_function(lambda *t: ops.carafe(*t, k, groups, s), unfolded, *inputs)


@pytest.mark.parametrize("s", [1, 3, 8])
def test_convex_upsample(ops, s, randn):
    def unfolded(x, mask):
        taps = F.unfold(x, 3, padding=1).view(2, 3, 9, 4, 5)
        weights = mask.view(2, 9, s, s, 4, 5).softmax(1)
        return torch.einsum("ncthw,ntijhw->nchiwj", taps, weights).reshape(2, 3, 4 * s, 5 * s)

    inputs = randn(2, 3, 4, 5), randn(2, 9 * s * s, 4, 5)
    assert_same_function(lambda *t: ops.convex_upsample(*t, s), unfolded, *inputs)


def test_convex_upsample_does_not_rescale(ops, randn):
    output = ops.convex_upsample(torch.ones_like(randn(1, 2, 3, 3)), randn(1, 9 * 64, 3, 3), 8)
    torch.testing.assert_close(output[..., 8:16, 8:16], output.new_ones(1, 2, 8, 8))
