"""How the convolution engine divides a layer of a few milliseconds among many threads."""

import pytest
import torch

import convgrad
from support.division import assert_divides_evenly, on_many_threads
from support.layouts import channels_last, contiguous

pytestmark = pytest.mark.kernels

# input, outputs, kernel, geometry
LAYERS = {
    "wide": ((1, 640, 16, 16), 640, 3, {"padding": 1}),
    "small-maps": ((8, 512, 7, 7), 512, 3, {"padding": 1}),
    "pointwise": ((4, 2048, 7, 7), 512, 1, {}),
    "cached-pointwise": ((4, 512, 14, 14), 256, 1, {}),
    "narrow-pointwise": ((1, 96, 112, 112), 384, 1, {}),
    "strided": ((1, 128, 112, 112), 128, 3, {"padding": 1, "stride": 2}),
    "one-image": ((1, 64, 112, 112), 64, 3, {"padding": 1}),
    "depthwise": ((1, 256, 56, 56), 256, 13, {"padding": 6, "groups": 256}),
    "few-groups": ((1, 3, 720, 1280), 3, 11, {"padding": 5, "groups": 3}),
}


@on_many_threads
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_each_result_is_divided_evenly(name, layout, threads, set_threads):
    """Packing the weights, and adding up and writing their gradient, may be brief."""
    shape, outputs, kernel, geometry = LAYERS[name]
    x = layout(torch.randn(shape))
    w = torch.randn(outputs, shape[1] // geometry.get("groups", 1), kernel, kernel)
    options = geometry | {"engine": "native"}
    dy = convgrad.conv2d(x, w, **options)
    set_threads(threads)
    assert_divides_evenly(lambda: convgrad.conv2d(x, w, **options), brief=1)
    assert_divides_evenly(lambda: convgrad.grad_input(shape, w, dy, **options), brief=1)
    assert_divides_evenly(lambda: convgrad.grad_weight(x, w.shape, dy, **options), brief=2)
