"""Seeded random convolutions, on each engine, against the reference."""

import pytest
import torch

import convgrad
from convgrad import reference
from support.accuracy import assert_sum_accurate
from support.layouts import channels_last, contiguous, cropped, cropped_channels_last, stepped
from support.spec import DTYPES

# (groups, inputs, outputs): every way of filling a vector, with and without a remainder.
CHANNELS = [
    (16, 1, 1),
    (19, 1, 1),
    (48, 1, 1),
    (32, 2, 1),
    (35, 1, 2),
    (3, 1, 1),
    (1, 1, 1),
    (17, 4, 4),
    (16, 3, 5),
    (1, 3, 16),
    (1, 5, 83),
    (1, 32, 3),
    (2, 16, 32),
    (3, 7, 2),
]


def draw(rng, device):
    dims, transposed = rng.randint(1, 3), rng.random() < 0.3
    groups, inputs, outputs = rng.choice(CHANNELS)
    mode = (
        "zeros" if transposed else rng.choice(["zeros"] * 3 + ["reflect", "replicate", "circular"])
    )
    same = not transposed and rng.random() < 0.15
    is_pointwise, axes = rng.random() < 0.15, []
    while len(axes) < dims:
        n, k = rng.randint(1, [150, 21, 6][dims - 1]), rng.randint(1, [40, 5, 3][dims - 1])
        s, d = 1 if same else rng.choice([1, 1, 1, 2, 2, 3, 7]), rng.choice([1, 1, 1, 2, 3, 9])
        if is_pointwise:  # Libraries have kernels of their own for strides that divide the map.
            n, k = -(-n // s) * s, 1
        p = -(-(k - 1) * d // 2) if same else rng.choice([0, k // 2 * d, rng.randint(0, 2 * k + 3)])
        extra = rng.randrange(max(s, d))
        out = (
            (n - 1) * s - 2 * p + (k - 1) * d + extra if transposed else n + 2 * p - (k - 1) * d - 1
        )
        if 0 <= out <= 2 * [150, 21, 6][dims - 1] and not (mode == "reflect" and p >= n):
            axes.append((n, k, s, d, p, extra))
    size, kernel, stride, dilation, padding, extras = zip(*axes, strict=True)

    geometry = {"stride": stride, "padding": "same" if same else padding, "dilation": dilation}
    geometry |= {"groups": groups} | ({} if transposed else {"padding_mode": mode})
    weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    shapes = (rng.randint(1, 3), groups * inputs, *size), (*weight, *kernel), (groups * outputs,)
    dtype = rng.choice([torch.float32, *DTYPES])
    layouts = [contiguous, channels_last, rng.choice([cropped, stepped, cropped_channels_last])]
    usual = rng.choice(layouts[:2])

    def tensor(shape):
        return rng.choice([usual] * 6 + layouts)(torch.randn(shape).to(device, dtype))

    return tensor, list(map(tensor, shapes)), geometry, extras if transposed else None


@pytest.mark.parametrize("engine", ["native", pytest.param("torch", marks=pytest.mark.once)])
@pytest.mark.fuzz(120)
def test_random_convolutions(rng, engine, device):
    tensor, (x, w, b), geometry, output_padding = draw(rng, device)
    transposed, dims = output_padding is not None, x.dim() - 2
    name = f"conv_transpose{dims}d" if transposed else f"conv{dims}d"
    forward = geometry | ({"output_padding": output_padding} if transposed else {})
    backward = geometry | {"transposed": transposed}
    what = f"{name} of {x.shape}, {x.stride()} and {w.shape} in {x.dtype} with {forward}"

    def check(actual, exact, *tensors):
        assert_sum_accurate(actual, exact, tensors, what, is_staged=engine == "torch" and x.is_cuda)

    y = getattr(convgrad, name)(x, w, b, **forward, engine=engine)
    definition = reference.conv_transpose if transposed else reference.conv
    check(y, lambda *tensors: definition(*tensors, **forward), x, w, b)

    dy = tensor(y.shape)
    dx, dw, db = convgrad.conv_backward(dy, x, w, **backward, engine=engine)
    check(dx, lambda w, dy: reference.grad_input(x.shape, w, dy, **backward), w, dy)
    check(dw, lambda x, dy: reference.grad_weight(x, w.shape, dy, **backward), x, dy)
    check(db, reference.grad_bias, dy)

    grads = convgrad.per_sample_grad_weight(x, w.shape, dy, **backward, engine=engine)
    check(grads, lambda x, dy: reference.per_sample_grad_weight(x, w.shape, dy, **backward), x, dy)
    norms = convgrad.per_sample_grad_norm(x, w.shape, dy, **backward, engine=engine)
    check(norms, lambda x, dy: reference.per_sample_grad_norm(x, w.shape, dy, **backward), x, dy)
