"""Matrices of short rows, which the CPU transposes in registers."""

from functools import partial

import pytest
import torch

import prodgrad

pytestmark = pytest.mark.kernels


@pytest.mark.fuzz(40)
def test_they_match_float64(rng, device):
    x = torch.randn(rng.choice([256, 257, 300, 5000]), rng.randint(3, 31)).sign()
    x *= 0.5 + torch.rand_like(x)
    row = x[rng.randrange(len(x))]
    row[0] = rng.choice([1, 0, torch.inf])
    if rng.random() < 0.3:  # Beyond float64's range and back.
        half = (len(row) - 1) // 2
        row[1 : 1 + half], row[1 + half : 1 + 2 * half] = 2.0**120, 2.0**-120
    cumprod = partial(prodgrad.cumprod, exclusive=rng.random() < 0.5)
    function = partial(rng.choice([prodgrad.prod, prodgrad.leave_one_out, cumprod]), dim=1)
    grad = rng.choice([torch.rand_like, lambda y: torch.ones(()).expand_as(y)])(function(x))

    def results(x):
        y = function(x.requires_grad_())
        return [t.detach().cpu().float() for t in (y, *torch.autograd.grad(y, x, grad.to(y)))]

    sizes = results(x.abs().double())
    for ours, exact, size in zip(
        results(x.to(device, copy=True)), results(x.double()), sizes, strict=True
    ):
        is_same = (ours == exact) | (ours.isnan() & exact.isnan()) | ~size.isfinite()
        assert (is_same | ((ours - exact).abs() <= 33 * 2**-23 * size)).all()
        assert torch.equal(ours.isfinite() & size.isfinite(), exact.isfinite() & size.isfinite())
