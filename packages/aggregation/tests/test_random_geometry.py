"""Seeded random calls: any geometry, dtype and layout is as accurate as the contract says."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.accuracy import assert_accurate
from support.layouts import LAYOUTS, contiguous
from support.spec import DTYPES, Call, Sample

samples = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("samples.py"))))

PADDINGS = ["zeros", "reflect", "replicate", "circular"]


def random_side(rng):
    return rng.choice([rng.randint(1, 9), rng.randint(1, 20), rng.randint(30, 70)])


def random_axis(rng, pad_mode, is_short):
    """(size, kernel, stride, padding, dilation), up to the limits of what is valid."""
    while True:
        size = rng.randint(1, 9) if is_short else random_side(rng)
        kernel = rng.randint(1, 4 if is_short else 8)
        stride, dilation = rng.choices([1, 1, 1, 2, 3, 4, 6], k=2)
        most = {"reflect": size - 1, "circular": size}.get(pad_mode, 3 if is_short else 12)
        padding = min(rng.choice([0, kernel // 2, rng.randint(0, 12), 12]), most)
        if pad_mode == "shift":
            if kernel * dilation <= size:
                return size, kernel, 1, 0, dilation
        elif (kernel - 1) * dilation < size + 2 * padding:
            return size, kernel, stride, padding, dilation


def random_planes(rng):
    groups = rng.randint(1, 3)
    return (rng.randint(1, 2), groups * rng.choice([1, 2, 3, 5, 8, 11])), groups


def random_case(rng, dims, pad_modes):
    pad_mode, (planes, groups) = rng.choice(pad_modes), random_planes(rng)
    axes = [random_axis(rng, pad_mode, is_short=dims == 3) for _ in range(dims)]
    size, *geometry = zip(*axes, strict=True)
    return (*planes, *size), groups, samples.geometry(*geometry, pad_mode)


def random_aggregation(rng, **more):
    shape, groups, options = random_case(rng, rng.choice([1, 2, 2, 2, 3]), [*PADDINGS, "shift"])
    options["share"] = rng.choice(["modulo", "block"])
    return samples.aggregation_sample(shape, groups, options, **more)


def random_sequence(rng, **more):
    """Long enough for the CPU to cut it into segments."""
    pad_mode = rng.choice([*PADDINGS, "shift"])
    _, kernel, stride, padding, dilation = random_axis(rng, pad_mode, is_short=False)
    options = samples.geometry(kernel, stride, padding, dilation, pad_mode)
    shape = 1, rng.choice([2, 8]), rng.randint(1000, 1700) * stride + rng.randrange(stride)
    return samples.aggregation_sample(shape, 2, options, **more)


def random_subtraction(rng, count):
    shape, _, options = random_case(rng, 2, PADDINGS)
    return Sample((shape,) * count, options)


def random_carafe(rng):
    planes, groups = random_planes(rng)
    shape = *planes, rng.randint(1, 7), random_side(rng)
    return samples.carafe_sample(shape, rng.choice([1, 3, 5]), groups, rng.randint(1, 4))


def random_convex_upsample(rng):
    shape = rng.randint(1, 2), rng.choice([1, 2, 3, 9]), rng.randint(1, 7), random_side(rng)
    return samples.convex_sample(shape, rng.choice([1, 2, 3, 4, 5, 8]))


DRAWS = [
    (samples.AGGREGATION, random_aggregation, 12),
    (samples.SOFTMAX_AGGREGATION, lambda rng: random_aggregation(rng, softmax=True), 8),
    (samples.AGGREGATION, random_sequence, 4),
    (samples.SOFTMAX_AGGREGATION, lambda rng: random_sequence(rng, softmax=True), 2),
    (samples.CARAFE, random_carafe, 3),
    (samples.CONVEX_UPSAMPLE, random_convex_upsample, 3),
    (samples.SUBTRACTION, lambda rng: random_subtraction(rng, 1), 12),
    (samples.SUBTRACTION2, lambda rng: random_subtraction(rng, 2), 12),
]


@pytest.mark.fuzz(560)
def test_random_calls(rng, device):
    ((op, draw, _),) = rng.choices(DRAWS, [weight for *_, weight in DRAWS])
    call, dtype = Call(op, draw(rng)), rng.choice(DTYPES)
    tensors = *call.inputs(device, dtype), call.grad_output(device, dtype)
    layouts = [rng.choice([contiguous, rng.choice(LAYOUTS)]) for _ in tensors]
    *inputs, grad_output = (layout(t) for layout, t in zip(layouts, tensors, strict=True))
    print(op, call.sample, dtype, [layout.__name__ for layout in layouts])  # Shown on failure.
    assert_accurate(call, inputs, grad_output)
