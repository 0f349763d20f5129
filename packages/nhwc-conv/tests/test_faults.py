"""The faults of earlier NHWC convolutions, which these must not have."""

from itertools import product

import pytest
import torch

import nhwc_conv
from nhwc_conv import _native, reference
from support.recorder import Recorder

NAMES = "x", "weight", "bias", "scale", "residual"


@pytest.fixture(params=["as routed", "padded", "unpadded", "torch"])
def options(request, monkeypatch, device):
    """Padding is CUDA's, so for it the CPU is routed like a GPU that allows TF32."""
    if "padded" in request.param:
        monkeypatch.setitem(_native.extension._backends, "cpu", "cuda")
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    engine = "torch" if request.param == "torch" else "native"
    return {"engine": engine, "pad_channels": request.param != "unpadded"}


def integers(shapes, device, dtype=torch.float32):
    """So small that every sum below is exact, in TF32 and 16 bits too."""
    return [torch.randint(-1, 2, shape).to(device, dtype) for shape in shapes]


def assert_exact(function, definition, tensors, trained):
    """Both take the tensors by name. Only those in `trained` may get gradients."""
    ours, exact = (
        {
            name: t.to(dtype, copy=True).requires_grad_(name in trained)
            for name, t in tensors.items()
        }
        for dtype in (tensors["x"].dtype, torch.float64)
    )
    y, expected = function(**ours), definition(**exact)
    assert y.is_contiguous()
    assert torch.equal(y, expected)
    assert y.requires_grad == bool(trained)
    if trained:
        (grad,) = integers([y.shape], y.device)
        y.backward(grad.to(y.dtype))
        expected.backward(grad.double())
    for name, tensor in ours.items():
        assert (
            torch.equal(tensor.grad, exact[name].grad) if name in trained else tensor.grad is None
        )


def subsets(names):
    choices = product([False, True], repeat=len(names))
    return [{name for name, on in zip(names, choice, strict=True) if on} for choice in choices]


@pytest.mark.parametrize("absent", [(), ("bias",), ("scale", "residual"), NAMES[2:]], ids=str)
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("kernel", [1, 3])
def test_every_subset_of_inputs_gets_exactly_its_gradients(
    kernel, activation, absent, options, device
):
    shapes = (2, 3, 4, 5), (3, kernel, kernel, 5), (3,), (3,), (2, 3, 4, 3)
    pairs = zip(NAMES, integers(shapes, device), strict=True)
    tensors = {name: 3 * t if name == "scale" else t for name, t in pairs if name not in absent}
    layer = {"padding": kernel // 2, "activation": activation}
    for trained in subsets(tensors):
        assert_exact(
            lambda **t: nhwc_conv.conv2d(**t, **layer, **options),
            lambda **t: reference.conv2d(**t, **layer),
            tensors,
            trained,
        )


@pytest.mark.parametrize("has_bias", [False, True])
def test_every_subset_of_a_transposed_layers_inputs(has_bias, options, device):
    shapes = [(2, 3, 4, 6), (6, 2, 3, 5), (10,)][: 2 + has_bias]
    tensors = dict(zip(NAMES, integers(shapes, device), strict=False))
    layer = {"stride": 2, "padding": (0, 1), "output_padding": 1, "groups": 2}
    for trained in subsets(tensors):
        assert_exact(
            lambda **t: nhwc_conv.conv_transpose2d(**t, **layer, **options),
            lambda **t: reference.conv_transpose2d(**t, **layer),
            tensors,
            trained,
        )


@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("trained", [NAMES, ("x", "weight", "bias")], ids=["all", "frozen-scale"])
def test_padding_mixes_no_groups(trained, dtype, groups, options, device):
    shapes = (2, 3, 4, 6), (6, 2, 2, 6 // groups), (6,), (6,), (2, 2, 3, 6)
    assert_exact(
        lambda **t: nhwc_conv.conv2d(**t, groups=groups, activation="relu", **options),
        lambda **t: reference.conv2d(**t, groups=groups, activation="relu"),
        dict(zip(NAMES, integers(shapes, device, dtype), strict=True)),
        trained,
    )


@pytest.mark.once
@pytest.mark.parametrize(
    ("dtype", "tf32", "groups", "switch", "weight"),
    [
        (torch.bfloat16, False, 1, True, (8, 16, 1, 1)),
        (torch.float16, False, 1, True, (6, 12, 1, 1)),
        (torch.bfloat16, False, 3, True, (24, 8, 1, 1)),
        (torch.float32, True, 2, True, (8, 8, 1, 1)),
        (torch.float32, False, 1, True, (6, 12, 1, 1)),
        (torch.float64, True, 1, True, (6, 12, 1, 1)),
        (torch.bfloat16, False, 1, False, (6, 12, 1, 1)),
    ],
)
def test_what_cudnn_is_given(dtype, tf32, groups, switch, weight, monkeypatch, device):
    monkeypatch.setitem(_native.extension._backends, "cpu", "cuda")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    x, w = integers([(1, 2, 2, 12), (6, 1, 1, 12 // groups)], device, dtype)
    with Recorder("aten", kernels=True) as recorder:
        nhwc_conv.conv2d(x, w, groups=groups, engine="native", pad_channels=switch)
    ((input, padded, *_),) = (
        a for op, a, _ in recorder.calls if op is torch.ops.aten.convolution.default
    )
    assert padded.shape == weight
    assert input.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda **o: nhwc_conv.Conv2d(8, 81, 3, 2, 1, activation="relu", **o), (0, 7, 5, 81)),
        (lambda **o: nhwc_conv.Conv2d(8, 3, 1, **o), (0, 14, 10, 3)),
        (lambda **o: nhwc_conv.Conv2d(8, 3, 3, 1, 1, padding_mode="reflect", **o), (0, 14, 10, 3)),
        (lambda **o: nhwc_conv.ConvTranspose2d(8, 6, 2, 2, **o), (0, 28, 20, 6)),
    ],
)
def test_an_empty_batch_gives_nhwc_and_zero_gradients(make, shape, options, device):
    layer, x = make(**options).to(device), torch.empty(0, 14, 10, 8, device=device).requires_grad_()
    y = layer(x)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == (shape, x.shape)
    assert all(torch.equal(p.grad, torch.zeros_like(p)) for p in layer.parameters())


@pytest.mark.once
def test_an_empty_batch_goes_through_the_other_layers():
    x = torch.empty(0, 14, 10, 8)
    assert nhwc_conv.max_pool2d(x, 2).shape == (0, 7, 5, 8)
    assert nhwc_conv.interpolate(x, scale_factor=2).shape == (0, 28, 20, 8)
    assert nhwc_conv.FrozenBatchNorm2d(8)(x).shape == x.shape
    assert nhwc_conv.to_nchw(x).shape == (0, 8, 14, 10)


NHWC, NCHW = torch.zeros(2, 9, 7, 16), torch.zeros(2, 16, 9, 7)


@pytest.mark.once
@pytest.mark.parametrize(
    "mistake",
    [
        lambda: nhwc_conv.Conv2d(16, 8, 3)(NCHW),
        lambda: nhwc_conv.Conv2d(16, 8, 3, groups=4)(NCHW),
        lambda: nhwc_conv.Conv2d(16, 8, 3, padding=1, padding_mode="reflect")(NCHW),
        lambda: nhwc_conv.Conv2d(16, 16, 1)(NHWC, residual=NCHW),
        lambda: nhwc_conv.ConvTranspose2d(16, 8, 2)(NCHW),
        lambda: nhwc_conv.ConvTranspose2d(16, 8, 2)(NCHW, output_size=(10, 8)),
        lambda: nhwc_conv.FrozenBatchNorm2d(16)(NCHW),
        lambda: nhwc_conv.conv2d(NCHW, torch.zeros(8, 16, 3, 3)),
    ],
)
def test_an_nchw_tensor_is_named_as_such(mistake):
    with pytest.raises(ValueError, match=r"\(2, 16, 9, 7\), which looks like NCHW.*to_nhwc"):
        mistake()


@pytest.mark.once
def test_a_weight_in_torchs_order_is_named_as_such():
    with pytest.raises(ValueError, match=r"looks like torch's \(K, C, R, S\)"):
        nhwc_conv.conv2d(NHWC, torch.zeros(8, 16, 3, 3))


def test_a_scale_of_zero_has_its_gradient(options, device):
    """As in a residual block that starts as the identity."""
    x, weight, residual = integers([(2, 4, 4, 5), (3, 3, 3, 5), (2, 2, 2, 3)], device)
    tensors = {"x": x, "weight": weight, "scale": x.new_zeros(3), "residual": residual}
    assert_exact(
        lambda **t: nhwc_conv.conv2d(**t, activation="relu", **options),
        lambda **t: reference.conv2d(**t, activation="relu"),
        tensors,
        set(tensors),
    )


@pytest.mark.parametrize("kernel", [1, 3])
def test_relu_treats_non_finite_values_as_torch_does(kernel, options, device):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, -1, 0, 1], device=device)
    residual = values.view(1, 1, 6, 1).expand(1, 6, 6, 17).clone().requires_grad_()
    x, weight = (
        torch.zeros(1, 6, 6, 2, device=device),
        torch.ones(17, kernel, kernel, 2, device=device),
    )
    y = nhwc_conv.conv2d(x, weight, padding="same", residual=residual, activation="relu", **options)
    grad = values.view(1, 6, 1, 1).expand(y.shape)
    actual, expected = ((t, *torch.autograd.grad(t, residual, grad)) for t in (y, residual.relu()))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_a_pixel_that_both_ends_reflect_gets_both_gradients(options, device):
    layer = nhwc_conv.Conv2d(1, 1, 1, padding=2, bias=False, padding_mode="reflect", **options)
    torch.nn.init.ones_(layer.weight)
    x = torch.ones(1, 5, 5, 1, device=device, requires_grad=True)
    layer.to(device)(x).sum().backward()
    copies = torch.tensor([1.0, 2, 3, 2, 1])
    assert torch.equal(x.grad.view(5, 5).cpu(), copies.outer(copies))


def test_a_strided_1x1_layer_of_few_channels(options, device):
    """oneDNN's weight gradient is wrong here, and corrupts the heap."""
    x, weight = integers([(2, 21, 15, 2), (300, 1, 1, 2)], device)
    assert_exact(
        lambda **tensors: nhwc_conv.conv2d(**tensors, stride=(3, 1), **options),
        lambda **tensors: reference.conv2d(**tensors, stride=(3, 1)),
        {"x": x, "weight": weight},
        ["x", "weight"],
    )


@pytest.mark.revalued
def test_a_differentiable_gradient_of_many_small_planes_is_summed_in_a_cascade():
    x = torch.randn(30000, 2, 2, 4)
    bias = torch.zeros(4, requires_grad=True)
    grad = torch.full((30000, 4, 2, 2), 0.37).permute(0, 2, 3, 1)
    y = nhwc_conv.group_norm(x, 1, None, bias)
    (actual,) = torch.autograd.grad(y, bias, grad, create_graph=True)
    torch.testing.assert_close(actual.double(), grad.double().sum((0, 1, 2)), rtol=1e-5, atol=0)


@pytest.mark.revalued
def test_the_torch_engines_bias_gradient_is_summed_in_a_cascade():
    x, weight = torch.randn(30000, 2, 2, 1), torch.randn(4, 1, 1, 1)
    bias = torch.zeros(4, requires_grad=True)
    grad = torch.full((30000, 4, 2, 2), 0.37).permute(0, 2, 3, 1)
    nhwc_conv.conv2d(x, weight, bias, engine="torch").backward(grad)
    torch.testing.assert_close(bias.grad.double(), grad.double().sum((0, 1, 2)), rtol=1e-5, atol=0)
