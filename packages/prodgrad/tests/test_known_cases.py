"""Cases with a known answer, most of which stock torch gets wrong."""

import math

import pytest
import torch
from torch.func import jacfwd, jacrev

from prodgrad import cumprod, leave_one_out, prod, prod_backward, segment_cumprod, segment_prod
from support.spec import DTYPES

INF, NAN = math.inf, math.nan


def one_segment(x):
    return segment_prod(x, torch.tensor([0, len(x)], device=x.device))


def running(x):
    return cumprod(x, 0)


def gradient(function, factors, upstream=None, dtype=torch.float32, device="cpu"):
    x = torch.tensor(factors, dtype=dtype, device=device, requires_grad=True)
    y = function(x)
    return torch.autograd.grad(
        y, x, torch.ones_like(y) if upstream is None else y.new_tensor(upstream)
    )[0]


def assert_is(actual, expected, ulps=0):
    rtol = ulps * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(
        actual, actual.new_tensor(expected), rtol=rtol, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    ("function", "factors", "upstream", "expected"),
    [
        (prod, [1e-30, 1e-30], None, [1e-30, 1e-30]),
        (prod, [1e30, 1e30], None, [1e30, 1e30]),
        (prod, [INF, 2], None, [2, INF]),
        (prod, [1e-45, 1.4], None, [1.4, 1e-45]),
        (one_segment, [1e30, 1e30, 0, 0], None, [0, 0, 0, 0]),
        (running, [0.5, 1e-45, 0.5], None, [1, 0.75, 0]),
        (running, [1e30, 1e30], [1, 0], [1, 0]),
        # Zero times infinity among the factors is NaN, in each term on its own.
        (prod, [INF, 0, 2], None, [0, INF, NAN]),
        (running, [INF, 2, 0], None, [3, NAN, INF]),
        (running, [INF, 2, -3], None, [-3, NAN, INF]),
        # A zero upstream gradient is no term.
        (prod, [INF, NAN, 0], 0, [0, 0, 0]),
        (running, [2, 3, INF, NAN], [1, 1, 0, 0], [4, 2, 0, 0]),
        (lambda x: leave_one_out(x, 0), [INF, 2, 3], [1, 0, 0], [0, 3, 2]),
    ],
)
def test_gradient(function, factors, upstream, expected, device):
    assert_is(gradient(function, factors, upstream, device=device), expected)


def test_float16_beyond_its_range(device):
    assert_is(gradient(prod, [300, 300], dtype=torch.float16, device=device), [300, 300])


def test_bfloat16_does_not_accumulate_in_itself(device):
    actual = gradient(prod, [1.0078125] * 256, dtype=torch.bfloat16, device=device)
    assert_is(actual, [1.0078125**255] * 256)


def test_at_a_zero_between_overflow_and_underflow(device):
    assert_is(gradient(prod, [1e30, 1e30, 0, 1e-30, 1e-30], device=device), [0, 0, 1, 0, 0], ulps=2)


@pytest.mark.parametrize("inner", [jacfwd, jacrev])
@pytest.mark.parametrize("outer", [jacfwd, jacrev])
def test_the_hessian_beside_a_tiny_factor(outer, inner, device):
    hessian = outer(inner(prod))(torch.tensor([1e-30, 2, 3], device=device))
    assert_is(hessian, [[0, 3, 2], [3, 0, 1e-30], [2, 1e-30, 0]])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_excursion_far_beyond_any_range(dtype, device):
    """The partial products reach 2**(40000 * the largest exponent), and come back."""
    big = 2.0 ** math.floor(math.log2(torch.finfo(dtype).max) - 2)
    x = torch.tensor([big, 1 / big], dtype=dtype, device=device).repeat_interleave(40000)
    assert prod(x) == 1
    assert torch.equal(leave_one_out(x, 0), 1 / x)
    assert_is(cumprod(x, 0)[[0, 1, 40000, -2, -1]], [big, INF, INF, big, 1])


@pytest.mark.parametrize("shape", [(1, 1), (1, 20), (20, 1)], ids=["alone", "across", "along"])
@pytest.mark.parametrize(("bits", "count"), [(100, 11), (10, 108), (1, 1080)])
def test_an_underflow_of_float64_that_is_undone(bits, count, shape, device):
    """Probabilities may underflow on the fast path. Factors that could grow back may not."""
    line = torch.tensor([1.5 * 2.0**-bits, 2.0**bits / 1.5]).repeat_interleave(count)
    x = line[:, None].repeat(shape[0], 1, shape[1]).to(device)
    expected = (line[0].item() * line[-1].item()) ** count
    tolerance = {"rtol": len(line) * torch.finfo().eps, "atol": 0}
    for actual in prod(x, 1), cumprod(x, 1)[:, -1], leave_one_out(x, 1) * x:
        torch.testing.assert_close(actual, torch.full_like(actual, expected), **tolerance)


@pytest.mark.kernels
@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(
    ("depth", "recovery"), [(330, 0.8), (500, 1.1), (500, 0.5), (3000, 0), (3000, 1)]
)
def test_a_long_line_that_sinks_slowly_and_recovers(depth, recovery, threads, set_threads, device):
    exponents = torch.zeros(2, 30000, dtype=torch.float64)
    exponents[0, torch.randperm(30000)[:depth]] = -1
    exponents[1, torch.randperm(30000)[: int(depth * recovery)]] = 1
    set_threads(threads)
    for line in exponents.flatten(), exponents.flatten().flip(0):
        x = line.exp2().to(device, torch.float32)
        assert_is(prod(x), line.sum().exp2().item())
        expected = (line.sum() - line + 60).exp2().to(x)
        assert torch.equal(prod_backward(x.new_tensor(2.0**60), x), expected)

        running = line.cumsum(0)
        assert torch.equal(cumprod(x, 0), running.exp2().to(x))
        for weighted in [100], [29000], [59000], [100, 59000]:
            upstream = torch.zeros_like(x).index_fill_(0, torch.tensor(weighted, device=device), 1)
            (grad,) = torch.func.vjp(lambda x: cumprod(x, 0), x)[1](upstream)
            steps = torch.arange(len(x))
            terms = [(running[t] - line).exp2().where(steps <= t, 0) for t in weighted]
            torch.testing.assert_close(grad, sum(terms).to(x), rtol=torch.finfo().eps, atol=0)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_long_decay(dim, device):
    x = torch.full((3000, 9), 0.5).movedim(0, dim).contiguous().to(device).requires_grad_()
    y = cumprod(x, dim)
    (grad,) = torch.autograd.grad(y, x, torch.full_like(y, 2.0**100))
    powers = torch.tensor([math.ldexp(1, -k) for k in range(3000)], dtype=torch.float64)
    assert_is(y.select(1 - dim, 4), (powers / 2).tolist())
    assert_is(grad.select(1 - dim, 4), (powers * 2.0**101).tolist(), ulps=1)


@pytest.mark.parametrize(
    ("dtype", "primals", "tangents", "expected"),
    [
        (torch.float32, (4096, [1, 4097]), (4097, [0, -4098]), 1),
        (torch.float16, (300, [1, 300]), (300, [0, -299]), 300),
        (torch.float16, (45, [1, 47]), (47, [0, -49.03125]), 2.59375),
        (torch.float64, (2.0**999, [1, 2.0**30]), (2.0**999, [0, 1 - 2.0**30]), 2.0**999),
    ],
)
def test_the_parts_of_a_tangent_cancel_before_rounding(
    dtype, primals, tangents, expected, accumulator, device
):
    def tensors(values):
        return tuple(torch.tensor(value, dtype=dtype, device=device) for value in values)

    _, tangent = torch.func.jvp(prod_backward, tensors(primals), tensors(tangents))
    magnitude = 2 * torch.finfo(accumulator(dtype)).eps * primals[0] * primals[1][1]
    assert abs(tangent[0].item() - expected) <= 2 * magnitude


def test_signed_zeros(device):
    x = torch.tensor([-1, 0, -1], dtype=torch.float32, device=device)
    assert cumprod(x, 0).signbit().tolist() == [True, True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("intruder", [0, INF, NAN, "tiny", "max"])
def test_no_line_affects_another(dtype, dim, intruder, device):
    clean = (0.1 * torch.randn(45, 45)).exp().to(device, dtype)
    spoiled, upstream = clean.clone(), torch.randn_like(clean)
    value = getattr(torch.finfo(dtype), intruder) if isinstance(intruder, str) else intruder
    spoiled.select(1 - dim, 0)[3:40] = value

    def others(function, x):
        y, pullback = torch.func.vjp(function, x)
        results = y, *pullback(upstream.narrow(dim, 0, y.shape[dim]))
        return [result.narrow(1 - dim, 1, 44) for result in results]

    for function in (
        lambda x: prod(x, dim, keepdim=True),
        lambda x: cumprod(x, dim),
        lambda x: leave_one_out(x, dim),
    ):
        assert all(map(torch.equal, others(function, spoiled), others(function, clean)))


def test_no_segment_affects_another(device):
    x = torch.tensor([2, 3, INF, 0, NAN, 5, 7], device=device)
    offsets = torch.tensor([0, 2, 5, 7], device=device)
    assert_is(segment_prod(x, offsets), [6, NAN, 35])
    actual = gradient(lambda x: segment_cumprod(x, offsets), x.tolist(), device=device)
    assert_is(actual, [4, 2, NAN, NAN, NAN, 8, 5])


@pytest.mark.kernels
def test_subnormals_survive_flush_to_zero_and_leave_it_on():
    x, one = torch.tensor([1e-45, 2.0**100]), torch.ones(())
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU does not flush subnormals")
    try:
        total, grad, flushed = prod(x), prod_backward(one, x), x * 2
    finally:
        torch.set_flush_denormal(False)
    assert total == 2.0**-49
    assert torch.equal(grad, x.flip(0))
    assert flushed[0] == 0
