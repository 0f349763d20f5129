"""A convolution that normalises its input as it packs it gives what the two layers do."""

import pytest
import torch

import nhwc_conv
from nhwc_conv import reference
from nhwc_conv._activations import NAMES
from nhwc_conv._native import extension
from nhwc_conv._norm import prologue

pytestmark = pytest.mark.kernels


@pytest.mark.fuzz(150)
def test_random_layers(rng):
    if extension.backend(torch.device("cpu")) != "cpu":
        pytest.skip("only the CPU's kernels have a prologue")
    groups, k = rng.choice([1, 1, 1, 2, 17, 32]), rng.choice([1, 1, 2, 3, 3, 5])
    inputs, outputs = (
        rng.choice([1, 1, 1, 2, 3] if groups > 2 else [1, 3, 16, 24, 35, 128]) for _ in "io"
    )
    stride, padding, dilation = (
        rng.choice([1, 1, 2, 3]),
        rng.randint(0, k - 1),
        rng.choice([1, 1, 2]),
    )
    x = 3 + torch.randn(rng.randint(1, 3), rng.randint(9, 24), rng.randint(9, 40), groups * inputs)
    weight, bias = torch.randn(groups * outputs, k, k, inputs), torch.randn(groups * outputs)
    gain, shift = torch.randn(2, x.shape[3])
    activation = rng.choice(NAMES)

    ops, epilogue = torch.ops.nhwc_conv, (1e-5, activation, 0.01)
    norm = x, gain, shift, *ops._native_moments(x, x.shape[3], False)
    steps = [stride] * 2, [padding] * 4, [dilation] * 2, groups
    y = prologue.forward(*norm, weight, bias, *epilogue, *steps)
    grad = torch.randn_like(y)
    needs = [rng.random() < 0.8 for _ in range(3)]
    grads = prologue.backward(grad, *norm, weight, *epilogue, *steps, *needs)

    between = nhwc_conv.batch_norm(x, None, None, gain, shift, True, activation=activation)
    leaves = [each.double().requires_grad_() for each in (between, weight, bias)]
    exact = reference.conv2d(*leaves, stride, padding, dilation, groups)
    expected = exact, *torch.autograd.grad(exact, leaves, grad.double())
    for ours, theirs, is_needed in zip([y, *grads], expected, [True, *needs], strict=True):
        size = max(theirs.abs().max().item(), grad.numel() ** 0.5 if theirs.numel() < 99 else 0)
        assert not is_needed or (ours - theirs).abs().max() <= 4e-6 * size
