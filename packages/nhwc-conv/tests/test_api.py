"""Arguments, errors and memory."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import nhwc_conv
from nhwc_conv import conv2d, conv_transpose2d, to_nchw, to_nhwc
from support.recorder import Recorder

pytestmark = pytest.mark.once

X, W = torch.zeros(2, 7, 9, 6), torch.zeros(4, 3, 3, 6)
WT = torch.zeros(6, 3, 3, 4)


@pytest.mark.parametrize("padding", ["same", "valid", (2, 0), [1]])
def test_it_is_torchs_convolution_in_another_order(padding, device):
    x, w, b = (torch.randn(s).to(device).double() for s in [(2, 6, 7, 9), (4, 3, 4, 3), (4,)])
    expected = F.conv2d(x, w, b, 1, padding, (1, 2), 2)
    torch.testing.assert_close(
        to_nchw(conv2d(to_nhwc(x), to_nhwc(w), b, 1, padding, (1, 2), 2)), expected
    )


def test_it_is_torchs_transposed_convolution_in_another_order(device):
    x, w, b = (torch.randn(s).to(device).double() for s in [(2, 6, 7, 9), (6, 2, 4, 3), (4,)])
    geometry = (2, 1), 1, (1, 2), 2, (1, 3)
    actual = conv_transpose2d(to_nhwc(x), to_nhwc(w), b, *geometry)
    torch.testing.assert_close(to_nchw(actual), F.conv_transpose2d(x, w, b, *geometry))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: conv2d(X, W, activation="tanh"),
            "activation must be None or one of .*'gelu'.*, but is 'tanh'",
        ),
        (lambda: conv2d(X, W, engine="cudnn"), "engine must be one of"),
        (lambda: conv2d(X, W[..., :5]), r"x must have shape \(N, H, W, 5\) .* \(2, 7, 9, 6\)$"),
        (lambda: conv2d(X, W[..., :2], groups=3), r"groups must divide .* \(4, 3, 3, 2\)"),
        (lambda: conv2d(X, W[:, :0]), "weight must have at least one tap"),
        (
            lambda: conv2d(X, W, torch.zeros(5)),
            r"bias must have shape \(4,\), but has shape \(5,\)",
        ),
        (lambda: conv2d(X, W, scale=torch.zeros(1)), r"scale must have shape \(4,\)"),
        (lambda: conv2d(X, W, residual=X), r"residual must have shape \(2, 5, 7, 4\)"),
        (lambda: conv2d(X, W, stride=0), "stride must be from 1"),
        (lambda: conv2d(X, W, padding=-1), "padding must be at least 0"),
        (lambda: conv2d(X, W, dilation=4), r"size \(7, 9\) .* too small"),
        (lambda: conv2d(X, W, stride=2, padding="same"), "stride must be 1"),
        (lambda: conv_transpose2d(X, W), r"x must have shape \(N, H, W, 4\)"),
        (lambda: conv_transpose2d(X, WT, output_padding=1), "output_padding must be less"),
        (lambda: conv_transpose2d(X, WT, padding=5), "leaves an output of size"),
        (lambda: conv_transpose2d(X, WT, torch.zeros(6)), r"bias must have shape \(4,\)"),
        (lambda: to_nhwc(X[0]), r"x must have shape \(N, C, H, W\)"),
        (lambda: nhwc_conv.max_pool2d(X[0], 2), r"x must have shape \(N, H, W, C\)"),
        (lambda: nhwc_conv.interpolate(X[0], 2), r"x must have shape \(N, H, W, C\)"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_no_input_channels_leave_the_epilogue():
    bias = torch.tensor([-1.0, 2.0], requires_grad=True)
    y = conv2d(torch.zeros(1, 2, 2, 0), torch.zeros(2, 1, 1, 0), bias, activation="relu")
    y.sum().backward()
    assert torch.equal(y, bias.relu().expand(1, 2, 2, 2))
    assert bias.grad.tolist() == [0, 4]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_float32_scale_and_bias_keep_their_precision(dtype, device):
    x, w = torch.ones(1, 1, 1, 1, device=device), torch.ones(1, 1, 1, 1, device=device)
    scale, bias = (torch.tensor([v], device=device, requires_grad=True) for v in (4097.0, -4096.0))
    with torch.autocast(device, dtype):
        lowered = conv2d(x, w, bias, scale=scale)
    for y in (lowered, conv2d(x.to(dtype), w.to(dtype), bias, scale=scale)):
        assert (y.dtype, y.item()) == (dtype, 1)
        assert [g.dtype for g in torch.autograd.grad(y, (scale, bias))] == [torch.float32] * 2


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_fused_block_keeps_only_x_the_weight_the_scale_and_y(engine, device):
    shapes = (2, 7, 9, 6), (4, 1, 1, 6), (4,), (4,), (2, 7, 9, 4)
    x, w, b, s, r = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = conv2d(x, w, b, scale=s, residual=r, activation="relu", engine=engine)
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in (x, w, s, y)]


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_results_can_be_changed_in_place(engine, device):
    x, w = (torch.ones(1, 1, 1, 2, device=device, requires_grad=True) for _ in range(2))
    (
        conv2d(x, w, engine=engine).mul_(2)
        + conv_transpose2d(x, w.transpose(0, 3), engine=engine).mul_(3)
    ).backward()
    assert x.grad.tolist() == [[[[5, 5]]]]


def test_the_torch_engine_runs_none_of_our_kernels(device):
    x, w = (t.to(device).clone().requires_grad_() for t in (X, W))
    with Recorder("nhwc_conv", kernels=True) as recorder:
        conv2d(x, w, activation="relu", engine="torch").sum().backward()
    assert recorder.calls == []


def test_flops_are_counted_like_torchs():
    def count(ordinary, transposed, *tensors):
        x, w = (tensor.clone().requires_grad_() for tensor in tensors)
        with FlopCounterMode(display=False) as counter:
            transposed(ordinary(x, w), w).sum().backward()
        return counter.get_total_flops()

    expected = count(F.conv2d, F.conv_transpose2d, to_nchw(X), to_nchw(W))
    assert count(conv2d, conv_transpose2d, X, W) == expected


def test_layouts_are_views_where_strides_allow():
    planar = torch.randn(2, 3, 4, 5)
    interleaved = planar.contiguous(memory_format=torch.channels_last)
    assert to_nhwc(interleaved).data_ptr() == interleaved.data_ptr()
    assert to_nhwc(planar).is_contiguous()
    assert torch.equal(to_nhwc(planar), planar.permute(0, 2, 3, 1))
    back = to_nchw(to_nhwc(interleaved))
    assert (back.data_ptr(), back.stride()) == (interleaved.data_ptr(), interleaved.stride())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("max_pool2d", {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("max_pool2d", {"kernel_size": (2, 3), "dilation": (2, 1), "ceil_mode": True}),
        ("interpolate", {"scale_factor": 2}),
        ("interpolate", {"size": (5, 13), "mode": "bilinear", "align_corners": True}),
        ("interpolate", {"scale_factor": (0.6, 1.5), "mode": "bicubic", "antialias": True}),
    ],
)
def test_resampling_follows_torch(name, options, device):
    x = torch.randn(2, 5, 8, 9, dtype=torch.float64, device=device, requires_grad=True)
    actual, expected = (
        getattr(nhwc_conv, name)(to_nhwc(x), **options),
        getattr(F, name)(x, **options),
    )
    assert actual.is_contiguous()
    torch.testing.assert_close(to_nchw(actual), expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected))
    )


def test_pooling_indices():
    x = torch.randn(2, 5, 8, 9)
    actual = nhwc_conv.max_pool2d(to_nhwc(x), 2, return_indices=True)
    assert all(map(torch.equal, map(to_nchw, actual), F.max_pool2d(x, 2, return_indices=True)))
