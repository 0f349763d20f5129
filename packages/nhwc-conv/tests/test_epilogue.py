"""The epilogue as a kernel of its own, which on the CPU takes several narrow pixels for one."""

import itertools

import pytest
import torch

from nhwc_conv import _fallback, _native

pytestmark = [
    pytest.mark.parametrize("channels", [1, 8, 12, 21, 40, 64]),
    pytest.mark.parametrize("width", [48, 50]),
    pytest.mark.parametrize("gaps", ["", "first", "second", "vectors"]),
    pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str),
]


@pytest.fixture
def operands(channels, width, gaps, dtype):
    """Two features and two per-channel vectors, of small integers, so every result is exact."""

    def draw(name, *shape, dtype=dtype):
        step = 2 if name == gaps else 1
        return torch.randint(-8, 8, (*shape, step * channels)).to(dtype)[..., ::step]

    vectors = draw("vectors", 2, dtype=torch.promote_types(dtype, torch.float32))
    return draw("first", 3, 5, width), draw("second", 3, 5, width), *vectors


def test_each_channel_gets_its_own_scale_and_bias(operands, channels):
    sums, residual, bias, scale = operands
    for steps in (bias, scale, residual), (bias, None, None), (None, scale, None):
        arguments = sums, *steps, channels, 1, True
        assert torch.equal(_native.epilogue(*arguments), _fallback.epilogue(*arguments))


def test_each_channel_gets_its_own_gradients(operands, channels):
    grad, y, _, scale = operands
    wanted = (True, True, True), (False, True, False), (True, False, False)
    steps = (y, scale), (None, None)
    for step, padding, needs in itertools.product(steps, (0, 3), wanted):
        arguments = grad, *step, channels + padding, 1, *needs
        found = _native.epilogue_backward(*arguments)
        torch.testing.assert_close(found, _fallback.epilogue_backward(*arguments), rtol=0, atol=0)
