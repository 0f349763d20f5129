"""The norms' four kernels, on shapes and strides that reach each split, strip and tail."""

import math

import pytest
import torch

from nhwc_conv import reference
from nhwc_conv._activations import NAMES, times_derivative
from nhwc_conv._norm import kernels
from support import layouts
from support.accuracy import C, assert_within_bound, results
from support.spec import DTYPES

pytestmark = pytest.mark.kernels

EPS, SLOPE = 1e-5, 0.2
OWN_ROUNDINGS = 8
KINKS = {"relu": [0], "relu6": [0, 6], "leaky_relu": [0], "hardswish": [-3, 3]}

# (groups, channels in each): whole and ragged packs, in one strip and several, and groups that
# straddle strips, or are wide enough for a reduction of their own.
GROUPS = [
    *[(1, 1), (3, 1), (8, 1), (24, 1), (67, 1), (136, 1), (264, 1)],
    *[(2, 3), (4, 2), (14, 10), (8, 17), (3, 16), (2, 36), (1, 131), (1, 1032)],
]


def sliced_channels(tensor):
    """As in a concatenation. The packs stay aligned, but the pixels are further apart."""
    whole = tensor.new_full((*tensor.shape[:3], tensor.shape[3] + 16), torch.nan)
    return whole[..., 8:-8].copy_(tensor)


def cropped_rows(tensor):
    """The packs stay aligned, but the rows cannot be joined."""
    return torch.cat([tensor, torch.full_like(tensor, torch.nan)], 2)[:, :, : tensor.shape[2]]


JOINED = [layouts.contiguous, layouts.contiguous, sliced_channels]
ANY = [*JOINED, cropped_rows, *layouts.LAYOUTS]


def grouped(x, groups, per_sample):
    """(sets, pixels, groups, channels in each), in float64."""
    return x.cpu().double().reshape(len(x) if per_sample else 1, -1, groups, x.shape[3] // groups)


def assert_accurate_moments(x, groups, per_sample):
    """The mean's error is relative to the spread, so a large mean hides nothing."""
    mean, variance = kernels.moments(x, groups, per_sample)
    values = grouped(x, groups, per_sample)
    middle = values.transpose(1, 2).flatten(2).median(2).values
    distances = values - middle[:, None, :, None]
    exact_variance, rest = torch.var_mean(distances, (1, 3), correction=0)
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    roundings = OWN_ROUNDINGS + C * math.sqrt(values[0, :, 0].numel())
    share = roundings * eps / torch.finfo(torch.float64).eps
    spread = distances.abs().mean((1, 3))
    # The means that are merged are float64, whose rounding counts only beside float64.
    rounded = middle.abs() * spread.sign() / share * OWN_ROUNDINGS
    assert_within_bound(mean, middle + rest, spread + rounded, share, "mean")
    magnitude = exact_variance + rounded * spread
    assert_within_bound(variance, exact_variance, magnitude, share, "variance")
    return mean, variance


def assert_accurate_passes(x, groups, per_sample, activation, grad, weight, bias, residual):
    mean, variance = assert_accurate_moments(x, groups, per_sample)
    operands, options = (x, weight, bias, residual, mean, variance), (EPS, activation, SLOPE)

    def average(values):
        values = grouped(values, groups, per_sample)
        return values.mean((1, 3), keepdim=True).expand_as(values).reshape(x.shape)

    def summed(values):
        return grouped(values, 1, per_sample).sum((1, 2))

    def wide(tensor, otherwise=0.0):
        return torch.tensor(otherwise).double() if tensor is None else tensor.cpu().double()

    # With the kernel's own statistics, which have been checked, these bounds stay tight.
    shape = grouped(x, groups, per_sample).shape
    centre, spread = (t.cpu()[:, None, :, None].expand(shape) for t in (mean, variance))
    inverse = (spread.reshape(x.shape) + EPS).rsqrt()
    normalised, scale = (wide(x) - centre.reshape(x.shape)) * inverse, wide(weight, 1.0)
    z = scale * normalised + wide(bias) + wide(residual)
    size = normalised.abs() + 1
    z_size = scale.abs() * size + wide(bias).abs() + wide(residual).abs()
    y = kernels.normalize(*operands, *options)
    assert_within_bound(y, reference.activate(z, activation, SLOPE), z_size, OWN_ROUNDINGS, "y")

    # Within rounding of a kink either derivative is right, so no gradient goes there.
    for kink in KINKS.get(activation, []):
        if (is_near := (z - kink).abs() < 1e-5 * z_size).any():
            grad = grad.masked_fill(is_near.to(x.device), 0)
    dz = times_derivative(wide(grad), z, activation, SLOPE)
    dz_size = wide(grad).abs() * (1 + z_size)
    sums, grad_residual = kernels.gradient_sums(grad, *operands, *options, residual is not None)
    roundings = OWN_ROUNDINGS + C * math.sqrt(shape[1])
    assert_within_bound(sums[0], summed(dz), summed(dz_size) * wideness(x), roundings, "sums")
    magnitude = summed(dz_size * size) * wideness(x)
    assert_within_bound(sums[1], summed(dz * normalised), magnitude, roundings, "products")
    if residual is not None:
        assert_within_bound(grad_residual, dz, dz_size, OWN_ROUNDINGS, "dz")

    direct, direct_size = scale * dz, scale.abs() * dz_size
    fixed = kernels.input_gradient(grad, *operands, None, *options)
    assert_within_bound(fixed, direct * inverse, direct_size * inverse, OWN_ROUNDINGS, "fixed dx")
    exact = direct - average(direct) - normalised * average(direct * normalised)
    magnitude = direct_size + average(direct_size) + size * average(direct_size * size)
    dx = kernels.input_gradient(grad, *operands, sums, *options)
    assert_within_bound(dx, exact * inverse, magnitude * inverse, roundings, "dx")
    return y, dx


def wideness(x):
    """Sums are float64, but only as accurate as x's accumulator."""
    return 1 if x.dtype == torch.float64 else 2**29


def random_operands(shape, dtype, device, lay_out=layouts.contiguous):
    """x, the upstream gradient, the weight, the bias and the residual."""
    wide = torch.promote_types(dtype, torch.float32)
    x = torch.randn(shape) * 2 + torch.randn(shape[0], 1, 1, shape[3])
    x, grad, residual = (lay_out(t.to(device, dtype)) for t in (x, *torch.randn(2, *shape)))
    weight, bias = torch.randn(shape[3], 2).to(device, wide).T
    return x, grad, weight, bias, residual


@pytest.mark.fuzz(80)
def test_random_norms(rng, device):
    (groups, channels), dtype = rng.choice(GROUPS), rng.choice([torch.float32, *DTYPES])
    samples, height = rng.choice([1, 2, 3, 11]), rng.randint(1, 5)
    longest = rng.choice([2**10, 2**14, 2**17]) // (samples * height * groups * channels)
    shape = samples, height, rng.randint(1, max(longest, 2)), groups * channels
    choices = rng.choice([JOINED, ANY])
    x, grad, *optional = random_operands(shape, dtype, device, lambda t: rng.choice(choices)(t))
    optional = [tensor if rng.random() < 0.7 else None for tensor in optional]
    per_sample, activation = rng.random() < 0.5, rng.choice(["none", *NAMES])
    assert_accurate_passes(x, groups, per_sample, activation, grad, *optional)


@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        pytest.param((600, 1, 3, 8), 2, torch.float16, id="many small sets"),
        pytest.param((2050, 1, 35, 6), 2, torch.float32, id="few rows of threads"),
        pytest.param((1, 1, 1101, 136), 1, torch.bfloat16, id="more parts than a block loads"),
    ],
)
def test_group_norms_match_the_reference(shape, groups, dtype, device):
    x, grad, weight, bias, residual = random_operands(shape, dtype, device)
    actual = assert_accurate_passes(x, groups, True, "silu", grad, weight, bias, residual)

    def definition(x, weight, bias, residual):
        return reference.group_norm(x, groups, weight, bias, residual=residual, activation="silu")

    inputs = [tensor.double() for tensor in (x, weight, bias, residual)]
    for got, want in zip(actual, results(definition, inputs, grad.double()), strict=False):
        assert torch.dist(got.double(), want) <= 4 * torch.finfo(dtype).eps * want.norm()


@pytest.mark.parametrize(("groups", "per_sample"), [(8, False), (2, True)])
class TestStatistics:
    SHAPE = 2, 37, 61, 8

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
    @pytest.mark.parametrize("shape", [SHAPE, (2, 1, 5, 8)], ids=["many pixels", "few"])
    def test_a_large_mean(self, groups, per_sample, shape, dtype, device):
        x, grad, *rest = random_operands(shape, dtype, device)
        assert_accurate_passes(x / 2 + 1000, groups, per_sample, "silu", grad, *rest)

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_a_flat_image(self, groups, per_sample, dtype, device):
        x = torch.full(self.SHAPE, 1000.1, dtype=dtype, device=device)
        mean, variance = kernels.moments(x, groups, per_sample)
        assert (mean == x.flatten()[0]).all()
        assert (variance == 0).all()

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_an_outlier_comes_first(self, groups, per_sample, dtype, device):
        x = torch.randn(self.SHAPE, dtype=dtype, device=device)
        x[:, 0, 0] = 1e6
        assert_accurate_moments(x, groups, per_sample)

    @pytest.mark.parametrize("size", [1e18, 1e19, 1e30])
    def test_a_huge_variance_is_right_or_nan(self, groups, per_sample, size, device):
        x = torch.randn(self.SHAPE, device=device) * size
        variance = kernels.moments(x, groups, per_sample)[1].cpu()
        exact = grouped(x, groups, per_sample).var((1, 3), correction=0)
        assert (variance.isnan() | variance.isclose(exact)).all()

    @pytest.mark.parametrize("value", [torch.inf, torch.nan])
    @pytest.mark.parametrize("pixel", [(0, 0), (36, 60)])
    def test_a_non_finite_value_spoils_only_its_group(
        self, groups, per_sample, value, pixel, device
    ):
        x = torch.randn(self.SHAPE, device=device)
        x[1, pixel[0], pixel[1], 5] = value
        is_spoilt = ~grouped(x, groups, per_sample).sum((1, 3)).isfinite()
        mean, variance = (each.cpu() for each in kernels.moments(x, groups, per_sample))
        assert torch.equal(~mean.isfinite(), is_spoilt)
        assert torch.equal(variance.isnan(), is_spoilt)


def test_with_fixed_statistics_an_infinite_x_spares_its_gradient(device):
    x, ones = torch.full((1, 2, 3, 8), torch.inf, device=device), torch.ones(1, 8).double()
    operands = x, None, None, None, ones.to(device), ones.to(device)
    dx = kernels.input_gradient(torch.ones_like(x), *operands, None, 0.0, "none", 0.0)
    assert (dx == 1).all()


@pytest.mark.parametrize(("groups", "per_sample"), [(6, False), (2, True), (18, False)])
def test_few_channels_share_vectors_with_the_next_pixels(groups, per_sample, device):
    x, *rest = random_operands((2, 8, 40, max(groups, 6)), torch.float32, device)
    assert_accurate_passes(x, groups, per_sample, "silu", *rest)
