"""Random shapes, strides and segments. The values make every result exact, so a factor that is
dropped, repeated or misplaced shows."""

from functools import partial

import pytest
import torch

import prodgrad
from prodgrad import reference
from support.accuracy import results
from support.layouts import contiguous, cropped, stepped, unaligned

SIZES = [0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 32, 33, 65, 130, 300]
SIZES += [2049, 4100, 20000, 90000]


def draw_shape(rng):
    while True:
        shape = rng.choices(SIZES, k=rng.choice([1, 2, 2, 3, 3, 4, 5]))
        if torch.Size(size + 3 for size in shape).numel() < 150_000:
            return shape


def in_any_layout(rng, tensor):
    if tensor.dim() == 0:
        return tensor
    order = rng.sample(range(tensor.dim()), tensor.dim()) if rng.random() < 0.5 else None
    order = order or list(range(tensor.dim()))
    layout = rng.choice([contiguous, contiguous, cropped, stepped, unaligned])
    return layout(tensor.permute(order)).movedim(list(range(tensor.dim())), order)


def draw_call(rng, shape, device):
    dim = rng.randrange(-len(shape), len(shape))
    dims = tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    flags = {"exclusive": rng.random() < 0.5, "reverse": rng.random() < 0.5}
    cuts = sorted(rng.choices(range(shape[0] + 1), k=rng.choice([1, 2, 5, shape[0] + 1])))
    offsets = torch.tensor([0, *cuts, shape[0]] if rng.random() < 0.5 else cuts, device=device)
    offsets = offsets.to(rng.choice([torch.int32, torch.int64])).repeat_interleave(2)[::2]
    return rng.choice(
        [
            ("prod", {"dim": dims, "keepdim": flags["reverse"]}),
            ("cumprod", {"dim": dim, **flags}),
            ("leave_one_out", {"dim": dims}),
            ("segment_prod", {"offsets": offsets}),
            ("segment_cumprod", {"offsets": offsets, **flags}),
        ]
    )


@pytest.mark.fuzz(200)
def test_random_calls(rng, set_threads, device):
    shape, dtype = draw_shape(rng), rng.choice([torch.float32, torch.float64, torch.bfloat16])
    name, options = draw_call(rng, shape, device)
    ours, theirs = (partial(getattr(m, name), **options) for m in (prodgrad, reference))

    x = (torch.randint(2, shape) * 2.0 - 1).to(device)
    for value in [0.5, 2, 3, 0][: rng.choice([3, 4]) if x.numel() else 0]:
        x.view(-1)[rng.randrange(x.numel())] *= value
    grad = torch.randint_like(theirs(x), -2, 3)
    expected = [result.to(dtype) for result in results(theirs, [x], grad)]
    x, grad = (in_any_layout(rng, tensor.to(dtype)) for tensor in (x, grad))
    set_threads(rng.choice([1, 2, 3, 8]))
    actual = results(ours, [x], grad)
    set_threads(1)
    assert all(map(torch.equal, actual, expected)), (name, options, x.shape, x.stride(), dtype)


@pytest.mark.fuzz(40)
def test_random_tangents_of_gradients(rng, set_threads, device):
    shape = draw_shape(rng)
    name, options = draw_call(rng, shape, device)
    while name == "leave_one_out":
        name, options = draw_call(rng, shape, device)

    def gradient(module, x, grad):
        return torch.func.vjp(partial(getattr(module, name), **options), x)[1](grad)[0]

    x = (torch.randint(2, shape) * 2.0 - 1).to(device, torch.float64)
    primals = x, torch.randint_like(getattr(reference, name)(x, **options), -2, 3)
    tangents = tuple(in_any_layout(rng, torch.randint_like(t, -2, 3)) for t in primals)
    expected = torch.func.jvp(partial(gradient, reference), primals, tangents)
    set_threads(rng.choice([1, 2, 3, 8]))
    actual = torch.func.jvp(partial(gradient, prodgrad), primals, tangents)
    set_threads(1)
    assert all(map(torch.equal, actual, expected)), (name, options, shape)
