"""Fused layers on the CPU kernels that stream the weights, and multiply bfloat16 in pairs."""

from itertools import compress

import pytest
import torch

import nhwc_conv
from nhwc_conv import reference
from support.accuracy import exact_results, results
from support.layouts import contiguous, cropped, stepped

pytestmark = pytest.mark.kernels

# x, outputs, kernel, geometry
LAYERS = {
    "small-map": ((2, 3, 4, 134), 70, 3, {"padding": 1}),
    "strided": ((1, 5, 4, 130), 66, 3, {"padding": 2, "stride": 2}),
    "narrow": ((2, 23, 19, 18), 21, 1, {}),
    "pointwise": ((1, 9, 9, 70), 130, 1, {}),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("has_scale", [False, True])
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.float32, cropped), (torch.bfloat16, contiguous), (torch.bfloat16, stepped)],
    ids=["float32", "bfloat16", "bfloat16-stepped"],
)
def test_sums_of_integers_are_exact(name, has_scale, dtype, layout):
    def integers(*shape):
        return layout(torch.randint(-1, 2, shape).to(dtype))

    shape, outputs, k, geometry = LAYERS[name]
    x, weight = integers(*shape), integers(outputs, k, k, shape[3])
    y = reference.conv2d(x.float(), weight.float(), **geometry).shape
    names = [*compress(["x", "weight", "bias", "residual", "scale"], [1, 1, 1, 1, has_scale])]
    scale = torch.randint(-3, 4, (outputs,)).float()
    tensors = (x, weight, integers(outputs).float(), integers(*y), scale)[: len(names)]

    def layer(function, **options):
        options |= geometry | {"activation": "relu"}
        return lambda *t: function(**dict(zip(names, t, strict=True)), **options)

    grad = integers(*y)
    actual = results(layer(nhwc_conv.conv2d, engine="native"), tensors, grad)
    exact = exact_results(layer(reference.conv2d), tensors, grad)
    for got, want in zip(actual, exact, strict=True):
        assert torch.equal(got, want.to(got.dtype))
