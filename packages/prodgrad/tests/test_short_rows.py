"""Matrices of short rows, which the CPU transposes in registers."""

from functools import partial

import pytest
import torch

import prodgrad
from prodgrad import reference
from support.accuracy import results

pytestmark = pytest.mark.kernels


@pytest.mark.fuzz(40)
def test_they_match_float64(rng, device):
    x = torch.randn(rng.choice([256, 300, 2500, 5000]), rng.randint(3, 31)).sign()
    x *= 0.5 + torch.rand_like(x)
    row = x[rng.randrange(len(x))]
    row[0] = rng.choice([1, 0, torch.inf])
    if rng.random() < 0.3:  # Beyond float64's range and back.
        half = (len(row) - 1) // 2
        row[1 : 1 + half], row[1 + half : 1 + 2 * half] = 2.0**120, 2.0**-120
    cumprod = partial(prodgrad.cumprod, exclusive=rng.random() < 0.5)
    function = partial(rng.choice([prodgrad.prod, prodgrad.leave_one_out, cumprod]), dim=1)
    grad = rng.choice([torch.rand_like, lambda y: torch.ones(()).expand_as(y)])(function(x))

    def both(x):
        y = function(x.requires_grad_())
        return [t.detach().cpu().float() for t in (y, *torch.autograd.grad(y, x, grad.to(y)))]

    sizes = both(x.abs().double())
    for ours, exact, size in zip(
        both(x.to(device, copy=True)), both(x.double()), sizes, strict=True
    ):
        is_same = (ours == exact) | (ours.isnan() & exact.isnan()) | ~size.isfinite()
        assert (is_same | ((ours - exact).abs() <= 33 * 2**-23 * size)).all()
        assert torch.equal(ours.isfinite() & size.isfinite(), exact.isfinite() & size.isfinite())


def draw_call(rng, dims):
    options = {"dim": rng.choice(dims)}
    flags = {"exclusive": rng.random() < 0.3, "reverse": rng.random() < 0.3}
    name, options = rng.choice(
        [("prod", options), ("leave_one_out", options), *[("cumprod", options | flags)] * 2]
    )
    return [partial(getattr(module, name), **options) for module in (prodgrad, reference)]


def maybe_transposed(rng, x):
    return x.mT.contiguous().mT if x.dim() == 3 and rng.random() < 0.5 else x


@pytest.mark.fuzz(60)
def test_rows_of_several_lines_in_either_order(rng, set_threads, device):
    """The values make every result exact. Some rows are too long, and so go in wide blocks."""
    row = rng.choices([1, 2, 2, 3, 4, 5, 8, 10, 17, 32, 70, 130], k=2)
    shape = rng.choice([40_000, 100_000]) // (row[0] * row[1]) + rng.randint(1, 40), *row
    ours, theirs = draw_call(rng, [0, 1, 1, 2, 2])
    x = torch.randint(2, shape, dtype=torch.float64) * 2 - 1
    for value in (0.5, 2, 3, 0):
        x.view(-1)[rng.randrange(x.numel())] *= value
    grad = torch.randint_like(theirs(x), -2, 3)
    dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16, torch.float16])
    expected = [result.to(device, dtype) for result in results(theirs, [x], grad)]
    x, grad = (maybe_transposed(rng, each.to(device, dtype)) for each in (x, grad))
    set_threads(rng.choice([1, 2, 3]))
    assert all(map(torch.equal, results(ours, [x], grad), expected))


@pytest.mark.fuzz(30)
def test_a_row_that_leaves_the_range_changes_no_bit_of_another(rng, device):
    row = rng.choice([(1, 3), (1, 20), (1, 64), (1, 300), (2, 64), (3, 40), (4, 7), (10, 10)])
    x = torch.rand(40_000 // (row[0] * row[1]) + rng.randint(0, 70), *row, dtype=torch.float64)
    x, (ours, _) = maybe_transposed(rng, x.to(device) + 0.5), draw_call(rng, [2])
    grad = torch.rand_like(ours(x))
    calm = results(ours, [x], grad)
    x[0] = rng.choice([2.0**-600, 2.0**600])
    for before, after in zip(calm, results(ours, [x], grad), strict=True):
        assert torch.equal(before[1:], after[1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(3000, 5, 1), (300, 16, 1), (300, 100, 2), (300, 100, 1)])
@pytest.mark.parametrize("name", ["prod", "cumprod"])
def test_results_fade_through_the_subnormals(name, shape, dtype, device):
    x = torch.exp2(torch.randint(1 - 400 // shape[1], 1, shape)).to(dtype)
    actual = getattr(prodgrad, name)(x.to(device), 1).cpu()
    assert torch.equal(actual, getattr(torch, name)(x.double(), 1).to(dtype))
