"""What a fused model's plain eager calls run in place of the layers' ops."""

import pytest
import torch
import torch.nn.functional as F

from nhwc_conv import _direct
from nhwc_conv._folding import is_off_centre
from nhwc_conv._transposes import to_contiguous

pytestmark = pytest.mark.kernels

STEPS, EPS = (2, 1, 1, 2), 0.1


def operands(rng, device, dtype):
    """In the order of `_direct.plan`. Any that is optional may be missing, and any may train."""
    shapes = (2, 7, 6, 4), (6, 2, 3, 3), (2, 4, 3, 6), (6,), (6,), (6,)
    tensors = [
        torch.randn(shape).to(device, dtype).requires_grad_(rng.random() < 0.6)
        if place < 2 or rng.random() < 0.7
        else None
        for place, shape in enumerate(shapes)
    ]
    rng.choice([each for each in tensors if each is not None]).requires_grad_()
    return [*tensors, *(torch.rand(12).to(device, dtype)[::2] + 0.5 for _ in range(2))]


def on_torch(tensors, relu):
    x, weight, residual, bias, gain, offset, mean, variance = (
        None if each is None else each.double() for each in tensors
    )
    y = F.conv2d(x.permute(0, 3, 1, 2), weight, bias, *STEPS).permute(0, 2, 3, 1)
    y = (y - mean) / (variance + EPS).sqrt() * (1 if gain is None else gain)
    y = y + (0 if offset is None else offset) + (0 if residual is None else residual)
    return y.relu() if relu else y


def direct(tensors, relu, engine):
    return _direct.run(_direct.plan(tensors, STEPS, EPS, relu, engine), tensors)


@pytest.mark.fuzz(40)
def test_random_folded_layers_and_two_orders_of_their_gradients(rng, device):
    tensors, relu = operands(rng, device, torch.float64), rng.random() < 0.5
    leaves = [each for each in tensors if each is not None and each.requires_grad]
    some, engine = rng.sample(leaves, rng.randint(1, len(leaves))), rng.choice(["auto", "torch"])

    def results(y):
        loss = y.sin().sum()
        first = torch.autograd.grad(loss, some, retain_graph=True)
        again = torch.autograd.grad(loss, leaves, create_graph=True)
        return y, first, torch.autograd.grad(sum(g.square().sum() for g in again), leaves)

    torch.testing.assert_close(
        results(direct(tensors, relu, engine)), results(on_torch(tensors, relu))
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_norm_is_folded_in_float32(dtype, device):
    """With a filter that copies, the result is only rounded once."""
    x, weight = torch.randn(2, 5, 5, 40), torch.eye(40).view(40, 40, 1, 1)
    vectors = *torch.randn(4, 40), torch.rand(40)
    x, weight, bias, gain, offset, mean, variance = (
        each.to(device, dtype) for each in (x, weight, *vectors)
    )
    tensors = x, weight, None, bias, gain, offset, mean, variance
    y = _direct.run(_direct.plan(tensors, (1, 0, 1, 1), EPS, False, "auto"), tensors)
    exact = (x.double() + bias - mean) / (variance.double() + EPS).sqrt() * gain + offset
    torch.testing.assert_close(y.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_one_mean_beyond_32_deviations_is_off_centre(dtype, device):
    mean, variance = torch.full((2, 37), 3.0, dtype=dtype, device=device)
    answers = []
    for value in 63, -65:
        mean[-1] = value
        answers.append(is_off_centre(1.0, mean, variance))
    assert answers == [False, True]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "shape", [(2, 3, 111, 101), (3, 70, 19, 17), (1, 1, 300, 301), (40, 2001, 1, 1), (1, 2, 3, 4)]
)
def test_transposing_both_ways(shape, dtype, device):
    x, grad = torch.randn(2, *shape).to(device, dtype)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    y = to_contiguous(x)
    assert torch.equal(y, x)
    assert y.stride() == grad.stride()
    assert torch.equal(*torch.autograd.grad(y.mul_(2), x, grad), 2 * grad)
