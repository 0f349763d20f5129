"""What "auto" runs. A GPU's routes are asked of fake tensors, so they need no GPU."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import nhwc_conv
from gradops_utils._torch_internals import onednn_takes_bfloat16
from gradops_utils.conv import cpu_routes
from gradops_utils.conv.cuda_routes import tensor_core_multiple
from nhwc_conv import _kernels, _native
from support.routes import listening, on_fake_gpu

pytestmark = pytest.mark.once

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def setup_of(groups=1, engine="auto"):
    return _kernels.Setup((1, 1), (0, 0, 0, 0), (1, 1), groups, engine, True)


@pytest.mark.parametrize(
    ("weight", "groups", "dtype", "suits_onednn"),
    [
        ((64, 3, 3, 64), 1, F32, False),
        ((64, 3, 3, 64), 1, F16, False),
        ((64, 3, 3, 64), 1, BF16, True),
        ((12, 1, 1, 64), 1, BF16, False),
        ((64, 3, 3, 1), 64, BF16, False),
    ],
)
def test_cpu_routes(weight, groups, dtype, suits_onednn, monkeypatch):
    x = torch.empty(8, 56, 56, 64, dtype=dtype)
    problem = _kernels.problem_of(x, x.shape, weight, setup_of(groups))._replace(epilogue=("relu",))

    def chosen(device, engine="auto"):
        there = problem._replace(device=torch.device(device))
        return _native.router.choose_fused(["output"], there, engine)

    on_cpu = "staged" if suits_onednn and onednn_takes_bfloat16() else "native"
    assert [chosen("cpu"), chosen("mps")] == [on_cpu, "aten"]
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert chosen("cpu") == "native"
    assert (tensor_core_multiple(problem) == 1) == (groups > 1 or dtype != BF16)
    with pytest.raises(ValueError, match="needs a CPU or CUDA tensor"):
        chosen("mps", "native")


@pytest.mark.parametrize(
    ("side", "epilogue", "engine"),
    [(128, ("bias",), "staged"), (128, ("bias", "relu"), "native"), (64, ("bias",), "native")],
)
def test_a_bfloat16_head_of_many_pixels_runs_on_onednn(side, epilogue, engine, monkeypatch):
    monkeypatch.setattr(cpu_routes, "onednn_takes_bfloat16", lambda: True)
    x = torch.empty(1, side, side, 64, dtype=BF16)
    problem = _kernels.problem_of(x, x.shape, (16, 1, 1, 64), setup_of())
    route = _native.router.fused_default(["output"], problem._replace(epilogue=epilogue))
    assert route.engine == engine


@pytest.mark.parametrize(
    ("epilogue", "outputs", "dtype", "engine"),
    [
        ("", 64, F32, "aten"),
        ("bias", 81, F16, "aten"),
        ("relu", 64, F32, "aten"),
        ("scale bias", 64, F32, "aten"),
        ("residual relu", 64, F32, "aten"),
        ("bias relu", 64, BF16, "staged"),
        ("bias relu", 36, F32, "staged"),
        ("bias relu", 36, BF16, "aten"),
        ("scale bias residual relu", 64, F16, "staged"),
    ],
)
def test_cuda_routes(epilogue, outputs, dtype, engine):
    x, weight, y = on_fake_gpu((8, 9, 9, 64), (outputs, 1, 1, 64), (8, 9, 9, outputs), dtype=dtype)
    (column,) = on_fake_gpu((outputs,))
    given = {"bias": column, "scale": column, "residual": y, "relu": y}
    bias, scale, residual, relu = (t if name in epilogue else None for name, t in given.items())
    shapes, wanted = (x.shape, weight.shape), _kernels.ONLY_WEIGHT
    with listening() as listener:
        _kernels.conv2d(x, weight, bias, scale, residual, relu is not None, setup_of())
        _kernels.conv2d_backward(y, x, weight, scale, relu, *shapes, wanted, setup_of())
    assert listener.engines == {"output": engine, "gradients": "aten"}
    assert ("padded" in listener.decisions["output"].engines) == (outputs % 8 * (dtype == BF16) > 0)


@pytest.mark.parametrize(
    ("engine", "dtype", "channels"),
    [("auto", BF16, 81), ("torch", BF16, 81), ("native", BF16, 88), ("native", F16, 81)],
)
def test_cuda_channels_are_padded_only_on_request_and_never_in_float16(engine, dtype, channels):
    (x,) = on_fake_gpu((8, 9, 9, 64), dtype=dtype)
    problem = _kernels.problem_of(x, x.shape, (81, 1, 1, 64), setup_of())
    assert _kernels._engine(problem, setup_of(1, engine), ["output"])._padded_outputs == channels


def test_the_torch_engine_makes_no_more_passes_than_stock(device):
    shapes = (2, 9, 9, 8), (16, 1, 1, 8), (16,), (2, 9, 9, 16)
    x, w, b, residual = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    scale, grad = torch.randn(16, device=device), torch.randn(2, 9, 9, 16, device=device)

    def ours():
        fused = {"scale": scale, "residual": residual, "activation": "relu"}
        return nhwc_conv.conv2d(x, w, b, **fused, engine="torch")

    def stock():
        sums = nhwc_conv.to_nhwc(F.conv2d(nhwc_conv.to_nchw(x), nhwc_conv.to_nchw(w)))
        return (torch.addcmul(b, sums, scale) + residual).relu()

    def passes(layer):
        names = "addcmul", "add", "mul", "clamp_min", "threshold_backward", "sum", "copy", "where"
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            torch.autograd.grad(layer(), (x, w, b, residual), grad)
        large = [event for event in profile.events() if list(grad.shape) in event.input_shapes]
        return Counter(n for event in large if (n := event.name[6:].rstrip("_")) in names)

    assert passes(ours).total() == 6
    assert passes(ours) <= passes(stock)


def test_a_transposed_layers_bias_shares_no_route_with_a_1x1_layer():
    def calls(layer):
        with listening() as listener:
            layer(torch.randn(2, 4, 4, 8)).sum().backward()
        return listener.decisions["gradients"].call

    assert calls(nhwc_conv.ConvTranspose2d(8, 8, 1)) == f"{calls(nhwc_conv.Conv2d(8, 8, 1))}, bias"
