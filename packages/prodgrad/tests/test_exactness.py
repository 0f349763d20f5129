"""The exactness rule, against rational arithmetic.

A few hostile factors are scattered along lines of ones, with weights of zero between them. That
changes no result at those factors, so short exact sums can judge long lines on every code path.
"""

import math
import random
from fractions import Fraction
from functools import cache
from itertools import permutations

import pytest
import torch

import prodgrad
from support.spec import DTYPES

FACTORS, LINES = 7, 24

# For each kind of product, the factors of each output.
STEPS = range(FACTORS)
OUTPUTS = {
    "prod": [set(STEPS)],
    "cumprod": [set(STEPS[: i + 1]) for i in STEPS],
    "exclusive": [set(STEPS[:i]) for i in STEPS],
    "reverse": [set(STEPS[i:]) for i in STEPS],
    "exclusive-reverse": [set(STEPS[i + 1 :]) for i in STEPS],
    "leave_one_out": [set(STEPS) - {i} for i in STEPS],
}


def exact_sum(terms):
    """Of (weights, factors): the sum, and the sum of magnitudes. Floats if it is not finite."""
    products = [[*weights, *factors] for weights, factors in terms if all(weights)]
    special = [numbers for numbers in products if not all(map(math.isfinite, numbers))]
    if special:
        signs = ([math.copysign(1, v) if 0 < abs(v) < math.inf else v for v in p] for p in special)
        return sum(map(math.prod, signs)), math.inf
    ratios = [zip((1, 1), *(v.as_integer_ratio() for v in p), strict=True) for p in products]
    exact = [Fraction(*map(math.prod, ratio)) for ratio in ratios]
    return sum(exact), sum(map(abs, exact))


def derivative(x, factors, directions=()):
    """The terms of a product, differentiated along each of `directions`."""
    for moved in permutations(factors, len(directions)):
        weights = [direction[i] for direction, i in zip(directions, moved, strict=True)]
        yield weights, [x[i] for i in factors.difference(moved)]


def exact_results(outputs, x, g, v):
    def gradient(i, directions):
        return exact_sum(
            ([weight, *weights], factors)
            for weight, output in zip(g, outputs, strict=True)
            if i in output
            for weights, factors in derivative(x, output - {i}, directions)
        )

    return {
        "output": [exact_sum(derivative(x, output)) for output in outputs],
        "tangent": [exact_sum(derivative(x, output, [v])) for output in outputs],
        "gradient": [gradient(i, []) for i in STEPS],
        "Hessian-vector product": [gradient(i, [v]) for i in STEPS],
    }


def draw_line(rng, dtype, specials):
    """Factors from all over the dtype's range, most of which have a partner that undoes them."""
    info = torch.finfo(dtype)
    low, high = math.log2(info.tiny) + math.log2(info.eps), math.log2(info.max) - 1
    spread = rng.choice([0.01, 0.3, 1, 1, 1])
    exponents = [spread * rng.choice([low, high, rng.uniform(low, high)]) for _ in STEPS]
    for k in STEPS[1::2]:
        exponents[k] = min(-exponents[k - 1], high) if rng.random() < 0.8 else exponents[k]
    rng.shuffle(exponents)
    line = [math.ldexp(rng.choice([-1, 1]) * rng.uniform(1, 1.99), int(e)) for e in exponents]
    for _ in range(rng.choice([0, 0, 1, 1, 2]) if specials else 0):
        line[rng.randrange(FACTORS)] = rng.choice(specials)
    return line


def draw_weights(rng, dtype, specials):
    line = rng.choice([draw_line(rng, dtype, specials), [rng.gauss(0, 1) for _ in STEPS]])
    density = rng.choice([0.3, 0.8, 1])
    return [weight if rng.random() < density else 0.0 for weight in line]


@cache
def problem(kind, dtype):
    rng, lines = random.Random(f"{kind} {dtype}"), []
    for line in range(LINES):
        specials = [0.0] if line % 3 else [0.0, math.inf, math.inf, -math.inf, math.nan]
        weights = (draw_weights(rng, dtype, specials if line % 6 == 0 else []) for _ in "gv")
        lines.append([draw_line(rng, dtype, specials), *weights])
    x, g, v = torch.tensor(lines, dtype=torch.float64).to(dtype).unbind(1)
    g = g[:, : len(OUTPUTS[kind])]
    rows = zip(x.tolist(), g.tolist(), v.tolist(), strict=True)
    return x, g, v, [exact_results(OUTPUTS[kind], *row) for row in rows]


def options(kind):
    return {"exclusive": "exclusive" in kind, "reverse": "reverse" in kind}


def dense(kind, x, dim):
    if kind == "prod":
        return prodgrad.prod(x, dim, keepdim=True)
    if kind == "leave_one_out":
        return prodgrad.leave_one_out(x, dim)
    return prodgrad.cumprod(x, dim, **options(kind))


def as_segments(kind, x, features):
    rows = x.unflatten(0, (-1, features)).mT.contiguous().flatten(0, 1)
    offsets = torch.arange(0, len(rows) + 1, x.shape[1], device=x.device)
    if kind == "prod":
        output = prodgrad.segment_prod(rows, offsets)
    else:
        output = prodgrad.segment_cumprod(rows, offsets, **options(kind))
    return output.unflatten(0, (len(offsets) - 1, -1)).mT.flatten(0, 1)


# Each takes the products of the rows of a matrix, which it is given at that length.
ARRANGEMENTS = {
    "short": (FACTORS, lambda kind, x: dense(kind, x, 1)),
    "inner": (150, lambda kind, x: dense(kind, x, 1)),
    "outer": (200, lambda kind, x: dense(kind, x.T.contiguous(), 0).T),
    "segments": (21, lambda kind, x: as_segments(kind, x, 1)),
    "segments-with-features": (9, lambda kind, x: as_segments(kind, x, 6)),
}


def assert_exact(got, exact, magnitude, dtype, accumulator, what):
    if magnitude == math.inf:
        assert got == exact or (math.isnan(got) and math.isnan(exact)), f"{what}: not {exact}"
        return
    info, size = torch.finfo(dtype), abs(exact)
    _, exponent = math.frexp(min(max(size, info.tiny), info.max))
    ulp = Fraction(info.eps) * Fraction(2) ** (exponent - 1)
    bound = ulp + FACTORS * Fraction(torch.finfo(accumulator).eps) * magnitude
    if math.isinf(got):
        assert (exact if got > 0 else -exact) + bound > info.max, f"{what}: not infinite"
    else:
        assert abs(Fraction(got) - exact) <= bound, f"{what}: out of bounds"


def check(kind, dtype, length, function, lines, device, accumulator):
    x, g, v, expected = (part[lines] for part in problem(kind, dtype))
    places = torch.stack([torch.randperm(length)[:FACTORS].sort().values for _ in x])

    def scattered(values, fill):
        if values.shape[1] < FACTORS:
            return values.to(device)
        return values.new_full((len(x), length), fill).scatter_(1, places, values).to(device)

    x, g, v = scattered(x, 1).requires_grad_(), scattered(g, 0), scattered(v, 0)
    output, tangent = torch.func.jvp(lambda x: function(kind, x), (x,), (v,))
    (gradient,) = torch.autograd.grad(output, x, g, create_graph=True)
    (product,) = torch.autograd.grad(gradient, x, v)

    for name, result in zip(expected[0], (output, tangent, gradient, product), strict=True):
        assert result.dtype == dtype
        picked = result.cpu().gather(1, places) if result.shape[1] > 1 else result
        for line, (row, exact) in enumerate(zip(picked.tolist(), expected, strict=True)):
            for step, (got, sums) in enumerate(zip(row, exact[name], strict=True)):
                what = f"{name} at line {line}, step {step} is {got}"
                assert_exact(got, *sums, dtype, accumulator(dtype), what)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", OUTPUTS)
def test_many_lines(kind, dtype, device, accumulator):
    for name, arrangement in ARRANGEMENTS.items():
        if kind != "leave_one_out" or not name.startswith("segments"):
            check(kind, dtype, *arrangement, slice(None), device, accumulator)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", OUTPUTS)
def test_each_line_alone(kind, dtype, device, accumulator):
    """With no hostile neighbour, a line stays on the fast path for as long as it seems right."""
    for line in range(LINES):
        check(kind, dtype, *ARRANGEMENTS["inner"], slice(line, line + 1), device, accumulator)


@pytest.mark.parametrize("kind", ["prod", "cumprod", "exclusive-reverse"])
def test_lines_that_threads_share(kind, device, accumulator):
    for line in range(4):
        arrangement = 45000, ARRANGEMENTS["segments" if line % 2 else "inner"][1]
        check(kind, torch.float64, *arrangement, slice(line, line + 1), device, accumulator)
    arrangement = 9000, ARRANGEMENTS["outer"][1]
    check(kind, torch.float32, *arrangement, slice(6, 12), device, accumulator)
