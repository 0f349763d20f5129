"""The six functions, as the contract suite takes them."""

import math
from functools import partial

import torch
from torch import nn

import prodgrad
from prodgrad import reference
from support.spec import Model, Op, Sample


def near_one(factors, shape):
    """With either sign, and near enough for their product to fit float16."""
    signs = torch.randint(2, shape) * 2 - 1
    return signs * (torch.randn(shape) * 0.5 / math.sqrt(max(factors, 1))).exp()


def sample(shapes, factors, **options):
    return Sample(shapes, options, partial(near_one, factors), max(factors, 1))


# shape, dim.
LINES = {
    "tiny": ((2, 2, 3, 2), 2),
    "typical": ((3, 11, 5, 37), 3),
    "resized": ((2, 6, 7, 50), 3),
    "threaded": ((1, 50001), 1),
    "huge": ((2100, 4, 256, 1000), 3),
    "case-inner": ((70, 300), -1),
    "case-short": ((1001, 3), 1),
    "case-outer": ((150, 141), 0),
    "case-middle": ((9, 19, 5, 13), 1),
    "case-thin": ((3000, 3), 0),
    "case-colours": ((300, 20, 3), 1),
    "case-one-step": ((5, 1, 4), 1),
    "case-scalar": ((), 0),
    "empty-lines": ((0, 5), 1),
    "empty-steps": ((4, 0, 3), 1),
    "long-lines": ((66000, 2), 1),
    "long-steps": ((66000, 3), 0),
}

TOTALS = {
    **LINES,
    "case-all": ((5, 6, 7), None),
    "case-apart": ((7, 5, 45, 3), (0, 2)),
    "case-short-runs": ((50, 3, 3), (0, 2)),
    "case-batch-norm": ((6, 9, 5, 11), (0, -1, -2)),
}

# shape, offsets.
SEGMENTS = {
    "tiny": ((6, 2, 1, 2), [1, 3, 3, 6]),
    "typical": ((57, 3, 2, 5), [0, 0, 9, 10, 47, 47, 50]),
    "resized": ((61, 4, 5, 3), [0, 0, 9, 10, 47, 47, 50]),
    "threaded": ((70001,), [3, 80, 50000, 50001, *range(50100, 70000, 131)]),
    "case-tiny-segments": ((700,), [k * 7 // 4 for k in range(401)]),
    "case-features": ((300, 150), [0, 1, 100, 103, 300]),
    "case-three-features": ((5000, 3), [0, 10, 4000, 4100, 5000]),
    "empty-rows": ((0, 3), [0, 0, 0]),
    "empty-features": ((5, 0), [0, 2, 5]),
    "empty-segments": ((5, 2), [3]),
    "long-segments": ((66000,), range(66001)),
    "long-features": ((3, 66000), [0, 2, 3]),
}


def length(shape, dim):
    dims = range(len(shape)) if dim is None else dim if isinstance(dim, tuple) else [dim]
    return math.prod(shape[d] for d in dims if shape)


def dense(cases, options=lambda _: {}, shapes=lambda shape, **_: (shape,)):
    samples = {}
    for index, (name, (shape, dim)) in enumerate(cases.items()):
        chosen = {"dim": dim, **options(index if name.startswith("case") else 0)}
        samples[name] = sample(shapes(shape, **chosen), length(shape, dim), **chosen)
    return samples


def ragged(options=lambda _: {}):
    samples = {}
    for index, (name, (shape, offsets)) in enumerate(SEGMENTS.items()):
        offsets, chosen = torch.tensor(offsets), options(index if name.startswith("case") else 0)
        longest = max(offsets.diff().tolist(), default=0)
        samples[name] = sample((shape,), longest, offsets=offsets, **chosen)
    return samples


def keepdim(index):
    return {"keepdim": index % 2 == 0}


def direction(index):
    return {"exclusive": index % 2 == 1, "reverse": index % 4 >= 2}


def with_total(shape, dim, keepdim):
    return shape, reference.prod(torch.empty(shape, device="meta"), dim, keepdim).shape


def op(name, samples, tensor_names=("input",), saves=({0},), **traits):
    return Op(
        function=getattr(prodgrad, name),
        reference=getattr(reference, name),
        unsigned=getattr(reference, name),
        tensor_names=tensor_names,
        saves=saves,
        samples=samples,
        takes_any_rank=True,
        autocast_lowers=False,
        has_own_non_finite_rule=True,
        **traits,
    )


OPS = [
    op(
        "prod",
        dense(TOTALS, keepdim),
        takes_any_dtype=True,
        keeps_format=False,
        yields_to_torch=True,
    ),
    op(
        "cumprod",
        dense(LINES, direction),
        takes_any_dtype=True,
        keeps_format=False,
        yields_to_torch=True,
    ),
    op("leave_one_out", dense(TOTALS)),
    op(
        "prod_backward", dense(TOTALS, keepdim, with_total), ("input", "grad_output"), ({0, 1}, {0})
    ),
    op("segment_prod", ragged()),
    op("segment_cumprod", ragged(direction)),
]


class Products(nn.Module):
    def forward(self, x):
        factors = 1 + x.tanh() / 4
        ragged = prodgrad.segment_cumprod(factors.T, torch.tensor([0, 2, 7])).T
        return ragged * prodgrad.leave_one_out(prodgrad.cumprod(factors, 1), 1)


MODELS = [Model("products", lambda: nn.Sequential(nn.Linear(5, 7), Products()), (5,))]
