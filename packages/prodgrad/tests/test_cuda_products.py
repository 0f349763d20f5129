"""The paths of the CUDA product kernels, which hold for the CPU's too.

Factors are powers of two, so float64 gives every result exactly, and a misplaced one shows.
"""

import math

import pytest
import torch

import prodgrad
from prodgrad import reference
from support.accuracy import results
from support.layouts import unaligned

pytestmark = pytest.mark.kernels

CALLS = {
    "prod": ("prod", {}),
    "leave_one_out": ("leave_one_out", {}),
    "cumprod": ("cumprod", {}),
    "exclusive-reverse": ("cumprod", {"exclusive": True, "reverse": True}),
}


def check(call, x, dim, upstream=None, layout=lambda tensor: tensor, rtol=0):
    name, options = CALLS[call]

    def run(module, x, upstream):
        if name == "leave_one_out":
            return [module.leave_one_out(x, dim)]
        return results(lambda x: getattr(module, name)(x, dim, **options), [x], upstream)

    if upstream is None:
        upstream = torch.randint_like(x.sum(dim) if name == "prod" else x, -2, 3)
    expected = [result.to(x.dtype) for result in run(reference, x.double(), upstream.double())]
    actual = run(prodgrad, layout(x), layout(upstream))
    torch.testing.assert_close(list(actual), expected, rtol=rtol, atol=0, equal_nan=True)


def factors(shape, dim, dtype, device):
    """Their running products are from 1/4 to 4, and one is zero."""
    exponents = torch.randint(-2, 3, shape)
    exponents = exponents.diff(dim=dim, prepend=torch.zeros_like(exponents.narrow(dim, 0, 1)))
    x = exponents.exp2() * (torch.randint(2, shape) * 2 - 1)
    x.view(-1)[x.numel() // 3] = 0
    return x.to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("call", CALLS)
def test_short_lines(call, dtype, device):
    """Several blocks, of which the last ends within a vector."""
    for steps in 3, 8, 11, 12, 16, 17, 32, 33:
        for shape in (259, steps), (3, steps, 91):
            check(call, factors(shape, 1, dtype, device), 1)
    check(call, factors((259, 8), 1, dtype, device), 1, layout=unaligned)
    check(call, factors((259, 12), 1, dtype, device)[:, :8], 1)


def test_short_rows_of_two_dtypes(device):
    x = factors((259, 11), 1, torch.float16, device)
    upstream = torch.randint_like(x, -2, 3, dtype=torch.float32)
    actual = results(lambda x: prodgrad.cumprod(x, 1, dtype=torch.float32), [x], upstream)
    output, grad = results(lambda x: reference.cumprod(x, 1), [x.float()], upstream)
    assert torch.equal(actual[0], output)
    assert torch.equal(actual[1], grad.half())


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 100), torch.bfloat16),  # Rows that are aligned for half a vector.
        ((5, 1001), torch.bfloat16),  # Rows that are not aligned.
        ((2, 33001), torch.float32),
        ((2, 12000), torch.float32),  # Several tiles, with checkpoints.
        ((1, 40003), torch.float32),  # Several partitions.
        ((1, 3700, 17), torch.bfloat16),
        ((1, 4200, 17), torch.bfloat16),
    ],
    ids=str,
)
def test_long_lines(call, shape, dtype, device):
    check(call, factors(shape, 1, dtype, device), 1)


@pytest.mark.parametrize("shape", [(32768, 80), (1, 36, 131072)], ids=["rows", "columns"])
def test_so_many_lines_that_each_has_few_threads(shape, device):
    x = factors(shape, 1, torch.float32, device)
    check("leave_one_out", x, 1)
    check("cumprod", x, 1)


# Runs of steps, as (count, exponent), that straddle the limits of a thread's float32 arithmetic.
EXCURSIONS = [
    [(1, -140), (1, -20), (1, 60)],
    [(1, 100), (1, 100), (1, -100)],
    [(1, -80), (1, 80), (1, -80)],
    [(1, -100), (1, None), (1, -100)],
    [(16, 15), (2, -60)],
    [(16, -16), (1, 110)],
    [(16, -16), (1, 125)],
    [(16, -14), (1, 79)],
    [(16, 5), (16, -7), (16, 5)],
]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("scale", [-140, -100, 0, 70, 120])
def test_at_the_limits_of_float32(call, scale, device):
    x = torch.ones(len(EXCURSIONS), 64)
    for line, runs in zip(x, EXCURSIONS, strict=True):
        values = [0 if power is None else 2.0**power for count, power in runs for _ in range(count)]
        line[: len(values)] = torch.tensor(values)
    x = 1.25 ** (torch.arange(64) % 16 == 1) * torch.cat([x, x.flip(1), x.roll(16, 1)])
    x = x.to(device)
    shape = x.shape[:1] if call == "prod" else x.shape
    for density in 1, 0.1, 0.02:
        upstream = (torch.rand(shape) < density).to(x) * 2.0**scale
        check(call, x, 1, upstream, rtol=64 * torch.finfo().eps)


@pytest.mark.parametrize("weights", [(1, 1), (1, -1), (3, -2), (0, 1)])
def test_an_infinite_factor_meets_later_threads_term_by_term(weights, device):
    for place in 3, 40:
        x, upstream = torch.ones(2, 64, device=device).unbind()
        x[place], x[48] = math.inf, -1
        upstream.zero_()[50:52] = x.new_tensor(weights)
        _, grad = results(lambda x: prodgrad.cumprod(x, 0), [x], upstream)
        expected = x.new_tensor(sum(weight * -math.inf for weight in weights if weight))
        for step in 0, 20, 49:
            torch.testing.assert_close(grad[step], expected, equal_nan=True)
