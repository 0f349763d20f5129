"""Seeded random calls: any geometry, dtype and layout is as accurate as the contract says."""

import random
import runpy
from pathlib import Path

import pytest

from support.accuracy import assert_accurate
from support.layouts import LAYOUTS, contiguous
from support.spec import DTYPES, Call, Sample

SAMPLES = runpy.run_path(str(Path(__file__).with_name("samples.py")))


def random_axis(rng, pad_mode):
    """(size, kernel, stride, padding, dilation), up to the limits of what is valid."""
    while True:
        size = rng.choice([rng.randint(1, 9), rng.randint(1, 20), rng.randint(30, 70)])
        kernel, stride, dilation = rng.randint(1, 8), *rng.choices([1, 1, 1, 2, 3, 4, 6], k=2)
        most = {"reflect": size - 1, "circular": size}.get(pad_mode, 12)
        padding = min(rng.choice([0, kernel // 2, rng.randint(0, 12), 12]), most)
        if (kernel - 1) * dilation < size + 2 * padding:
            return size, kernel, stride, padding, dilation


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("op", SAMPLES["OPS"], ids=str)
def test_random_calls(op, seed, device):
    rng = random.Random(f"{op}{seed}")
    for _ in range(12):
        pad_mode = rng.choice(["zeros", "reflect", "replicate", "circular"])
        size, *geometry = zip(random_axis(rng, pad_mode), random_axis(rng, pad_mode), strict=True)
        options = SAMPLES["geometry"](*geometry, pad_mode)
        groups = rng.randint(1, 3)
        shape = rng.randint(1, 2), groups * rng.choice([1, 2, 3, 5, 8, 11]), *size
        other = SAMPLES["weight_shape"](shape, groups, options)
        shapes = tuple(other if name == "weight" else shape for name in op.tensor_names)

        call, dtype = Call(op, Sample(shapes, options)), rng.choice(DTYPES)
        tensors = *call.inputs(device, dtype), call.grad_output(device, dtype)
        layouts = [rng.choice([contiguous, rng.choice(LAYOUTS)]) for _ in tensors]
        *inputs, grad_output = (layout(t) for layout, t in zip(layouts, tensors, strict=True))
        print(call.sample, dtype, [layout.__name__ for layout in layouts])  # Shown on failure.
        assert_accurate(call, inputs, grad_output)
