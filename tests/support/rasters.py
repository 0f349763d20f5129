"""Inputs on which Winograd's convolution would be wrong, for both packages that have it."""

import torch
import torch.nn.functional as F

from .accuracy import results

NO_DATA = -3.4e38


def assert_causal(conv2d, dtype=torch.float32):
    """Of a PixelCNN stack. `conv2d(x, weight)` takes torch's order of dimensions, and pads by 1."""
    mask = (torch.arange(9) < 4).view(3, 3)
    weights = [(torch.randn(32, 32, 3, 3) / 10 * mask).to(dtype) for _ in range(3)]

    def logits(x):
        for weight in weights:
            x = conv2d(x, weight).tanh()
        return x[:, :, 8, 8]

    x = torch.randn(2, 32, 16, 16).to(dtype).requires_grad_()
    is_future = (torch.arange(256) >= 8 * 16 + 8).view(16, 16)
    (grad,) = torch.autograd.grad(logits(x).sum(), x)
    assert grad[..., ~is_future].any()
    assert not grad[..., is_future].any()
    assert torch.equal(logits(torch.where(is_future, 100 * x, x)), logits(x))


def assert_finite_around_no_data(conv2d, channels=32):
    """The output and both gradients, with a loss that leaves out all that touches the gap."""
    x, weight = torch.randn(2, channels, 16, 16), torch.randn(channels, channels, 3, 3) / 100
    x[1, :, 4:9, 5:11] = NO_DATA
    is_valid = F.max_pool2d((x == NO_DATA).float(), 3, 1, 1) == 0
    grad_output = torch.randn(x.shape) * is_valid
    exact = results(
        lambda x, w: F.conv2d(x, w, padding=1), [x.double(), weight.double()], grad_output.double()
    )
    actual = results(conv2d, [x, weight], grad_output)
    scale = torch.where(is_valid, 1, -NO_DATA)
    torch.testing.assert_close(actual[0] / scale, (exact[0] / scale).float())
    torch.testing.assert_close(
        actual[1:], [grad.float() for grad in exact[1:]], rtol=1e-4, atol=1e-4
    )
