"""The epilogue as a kernel of its own, which on the CPU takes several narrow pixels for one."""

import pytest
import torch

from nhwc_conv import _fallback, _native


@pytest.mark.parametrize("channels", [1, 8, 12, 21, 40, 64])
@pytest.mark.parametrize("width", [48, 50])
@pytest.mark.parametrize("gaps", ["", "sums", "residual", "vectors"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_each_channel_gets_its_own_scale_and_bias(channels, width, gaps, dtype):
    def draw(name, *shape, dtype=dtype):
        step = 2 if name == gaps else 1  # Small integers make every result exact.
        return torch.randint(-8, 8, (*shape, step * channels)).to(dtype)[..., ::step]

    sums, residual = draw("sums", 3, 5, width), draw("residual", 3, 5, width)
    bias, scale = draw("vectors", 2, dtype=torch.promote_types(dtype, torch.float32))
    for operands in (bias, scale, residual), (bias, None, None), (None, scale, None):
        arguments = sums, *operands, channels, 1, True
        assert torch.equal(_native.epilogue(*arguments), _fallback.epilogue(*arguments))
