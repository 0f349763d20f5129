"""Long lines whose products underflow, which the CPU bounds in place of multiplying."""

import math
from functools import partial

import pytest
import torch

import prodgrad

pytestmark = pytest.mark.kernels

FUNCTIONS = [
    partial(prodgrad.prod, dim=1),
    prodgrad.prod,
    partial(prodgrad.cumprod, dim=1),
    partial(prodgrad.cumprod, dim=1, exclusive=True),
]


@pytest.mark.fuzz(40)
def test_they_match_float64_to_the_sign_of_a_zero(rng, device):
    x = rng.choice([torch.rand, torch.randn])(rng.choice([1, 3, 20]), rng.randint(2049, 5000))
    line = x[rng.randrange(len(x))]
    step, event = (
        rng.randrange(len(line) - 100),
        rng.choice(["none", "return", 0, math.inf, math.nan]),
    )
    if event == "return":  # The product comes back to about the least float32, or above it.
        missing = rng.choice([-152, -148, -130, 0]) - line[:step].double().abs().log2().sum().item()
        line[step:] = 1
        line[step : step + 100] = 2 ** (missing / 100)
    elif event != "none":
        line[step] = event
    for function in FUNCTIONS:
        actual, expected = function(x.to(device)).cpu(), function(x.double()).float()
        torch.testing.assert_close(
            actual, expected, rtol=5000 * 2**-24, atol=2**-149, equal_nan=True
        )
        assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())
        assert torch.equal(actual == 0, expected == 0)


@pytest.mark.fuzz(40)
def test_totals_of_any_dtype_along_either_dimension(rng, set_threads, device):
    dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16, torch.float16])
    lines, steps = rng.choice([(1, 9000), (3, 9000), (21, 4200), (70, 801), (1030, 601)])
    lines = lines if lines < 1000 or rng.random() < 0.3 else 16
    exponents, signs = torch.randint(-5, 0, (lines, steps)), torch.randn(lines, steps).sign()
    line, event = rng.randrange(lines), rng.choice(["none", "return", "return", math.inf])
    if event == "return":  # The product is about the least number of the dtype, or above it.
        least = round(math.log2(torch.finfo(dtype).tiny) + math.log2(torch.finfo(dtype).eps))
        missing = least + rng.choice([-3, 0, 1, 20]) - int(exponents[line, :200].sum())
        exponents[line, 200:] = missing // (steps - 200)
        exponents[line, 200 : 200 + missing % (steps - 200)] += 1
    x = (signs * torch.exp2(exponents)).to(dtype)
    expected = torch.tensor(
        [math.ldexp(1, n) for n in exponents.sum(1).tolist()], dtype=torch.float64
    )
    if event == math.inf:
        x[line, -1] *= event
        expected[line] = event
    expected = (expected * signs.prod(1)).to(dtype)
    set_threads(rng.choice([1, 2, 5]))
    for layout in (x, x.T.contiguous().T):
        actual = prodgrad.prod(layout.to(device), 1).cpu()
        assert torch.equal(actual, expected)
        assert torch.equal(actual.signbit(), expected.signbit())


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("lines", [1, 3])
def test_so_do_their_gradients(function, lines, device):
    x = torch.randn(lines, 40000)
    grad = torch.randn_like(function(x))
    leaves = x.to(device).requires_grad_(), x.double().requires_grad_()
    actual, expected = (torch.autograd.grad(function(t), t, grad.to(t))[0] for t in leaves)
    (size,) = torch.autograd.grad(function(leaves[1].abs()), leaves[1], grad.abs().double())
    assert ((actual.cpu() - expected).abs() <= 1000 * 2**-24 * size.abs() + 2**-149).all()
