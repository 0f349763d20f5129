"""The differentiable functions, as the contract suite takes them."""

import math
from functools import partial

import torch
from torch import nn

import prodgrad
from prodgrad import reference
from support import rays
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


def fading(steps, shape):
    """With either sign. As gates, they remember a quarter of the steps, or a few hundred."""
    return (torch.randint(2, shape) * 2 - 1) * torch.rand(shape) ** (4 / min(max(steps, 4), 1000))


# shape, the gates' shape, dim, reverse.
SCANS = {
    "tiny": ((2, 1, 3, 2), (2, 1, 3, 1), 2, False),
    "typical": ((3, 11, 5, 19), (3, 11, 5, 19), 1, False),
    "resized": ((2, 6, 7, 23), (2, 6, 7, 23), 1, False),
    "threaded": ((1, 40001), (1, 40001), 1, True),
    "huge": ((2100, 4, 256, 1000), (2100, 4, 256, 1000), 3, False),
    "case-inner": ((19, 300), (19, 300), -1, True),
    "case-channel-gates": ((2, 70, 37), (2, 1, 37), 1, False),
    "case-step-gates": ((3, 50, 21), (3, 50, 1), 1, True),
    "empty-lines": ((0, 5), (0, 5), 1, False),
    "empty-steps": ((4, 0, 3), (4, 1, 3), 1, False),
    "long-lines": ((66000, 2), (66000, 2), 1, False),
}

FEW_SEGMENTS = {
    name: each
    for name, each in SEGMENTS.items()
    if not name.startswith(("case-features", "case-three", "long-features"))
}


def scans():
    samples = {}
    for name, (shape, gates, dim, reverse) in SCANS.items():
        initial = torch.empty(shape, device="meta").sum(dim).shape
        options = {"dim": dim, "reverse": reverse}
        samples[name] = Sample((shape, gates, tuple(initial)), options, partial(fading, shape[dim]))
    return samples


def segment_scans():
    samples = {}
    for name, (shape, offsets) in FEW_SEGMENTS.items():
        offsets = torch.tensor(offsets)
        shapes = shape, shape, (len(offsets) - 1, *shape[1:])
        options = {"offsets": offsets, "reverse": name.startswith(("tiny", "case"))}
        draw = partial(fading, max(offsets.diff().tolist(), default=0))
        samples[name] = Sample(shapes, options, draw)
    return samples


# The values' shape, offsets.
RAYS = {
    "tiny": ((2, 3, 2), None),
    "typical": ((5, 3, 19, 3), None),
    "resized": ((4, 2, 23, 7), None),
    "threaded": ((61, 70, 3), None),
    "huge": ((2100, 4, 256, 1000), None),
    "case-features": ((2, 300, 19), None),
    "empty-rays": ((0, 4, 3), None),
    "empty-samples": ((4, 0, 3), None),
    "empty-channels": ((4, 5, 0), None),
    "long-rays": ((66000, 2, 1), None),
}

RAGGED_RAYS = {
    "tiny": ((6, 2), [1, 3, 3, 5]),
    "typical": ((57, 3), [2, 2, 9, 10, 47, 47, 50]),
    "resized": ((61, 7), [2, 2, 9, 10, 47, 47, 50]),
    "threaded": ((5000, 3), [3, 80, 700, 701, *range(800, 5000, 31)]),
    "empty-samples": ((0, 3), [0, 0, 0]),
    "empty-rays": ((5, 2), [3]),
}


def translucent(samples, shape):
    """As alphas, they let some light reach a ray's end."""
    return torch.rand(shape) * min(8 / max(samples, 1), 1)


def ray_samples(cases, count):
    """`count` tensors follow the values. The roundings are those of the manual's bound."""
    samples = {}
    for name, (shape, offsets) in cases.items():
        options = {} if offsets is None else {"offsets": torch.tensor(offsets)}
        longest = max(options["offsets"].diff().tolist(), default=0) if options else shape[-2]
        shapes, draw = (shape, *[shape[:-1]] * count), partial(translucent, longest)
        samples[name] = Sample(shapes, options, draw, 2 * count * longest + shape[-1] + 4)
    return samples


def op(name, samples, tensor_names=("input",), saves=({0},), **traits):
    defaults = {
        "function": getattr(prodgrad, name),
        "reference": getattr(reference, name),
        "unsigned": getattr(reference, name),
        "takes_any_rank": True,
        "autocast_lowers": False,
        "has_own_non_finite_rule": True,
    }
    return Op(tensor_names=tensor_names, saves=saves, samples=samples, **defaults | traits)


def scan_op(name, samples, **traits):
    names, saves = ("inputs", "gates", "initial"), ({1}, {0, 1, 2}, {1})
    traits |= {"takes_any_dtype": True, "promotes": True, "reshaped": {2}}
    return op(name, samples, names, saves, **traits)


def ray_op(name, *arguments, **traits):
    traits |= {"function": getattr(rays, name), "package_name": "prodgrad", "promotes": True}
    return op(name, *arguments, keeps_format=False, reshaped={0, 1, 2}, **traits)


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
    scan_op("linear_scan", scans(), has_own_non_finite_rule=False),
    scan_op("segment_linear_scan", segment_scans()),
    # Both functions run one op, so one stands for dense rays and the other for ragged ones.
    ray_op(
        "composite",
        ray_samples(RAYS, 1),
        ("values", "alphas"),
        ({1}, {0, 1}),
        reference=rays.exact,
        unsigned=rays.unsigned,
        has_own_non_finite_rule=False,
    ),
    ray_op(
        "composite_densities",
        ray_samples(RAGGED_RAYS, 2),
        ("values", "densities", "deltas"),
        ({1, 2}, {0, 1, 2}, {0, 1, 2}),
        reference=rays.exact_densities,
        unsigned=rays.unsigned_densities,
    ),
]


class Products(nn.Module):
    def forward(self, x):
        factors = 1 + x.tanh() / 4
        ragged = prodgrad.segment_cumprod(factors.T, torch.tensor([0, 2, 7])).T
        return ragged * prodgrad.leave_one_out(prodgrad.cumprod(factors, 1), 1)


class Scans(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.randn(7))

    def forward(self, x):
        states = prodgrad.linear_scan(self.decay.sigmoid(), x, 1)
        return prodgrad.composite(states, x[..., 0].sigmoid())[0]


MODELS = [
    Model("products", lambda: nn.Sequential(nn.Linear(5, 7), Products()), (5,)),
    Model("scans", lambda: nn.Sequential(nn.Linear(5, 7), Scans()), (4, 5)),
]
