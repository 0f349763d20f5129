"""Under "auto", torch's own function takes a layer that is all on ATen, where that is safe."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import convgrad
from gradops_utils import load_routes, plans, tune
from gradops_utils.conv import cpu_routes
from gradops_utils.conv.geometry import make_geometry
from gradops_utils.conv.onednn import has_onednn_fault_at_any_order
from gradops_utils.routes import Route
from support.accuracy import results
from support.layouts import channels_last, contiguous, cropped
from support.recorder import Recorder

pytestmark = pytest.mark.once


@pytest.fixture
def on_aten(monkeypatch):
    """Routes even these small layers to ATen, as a GPU does."""
    monkeypatch.setattr(cpu_routes, "route", lambda *_: Route("aten", "a test"))
    plans.clear()
    yield
    plans.clear()


def is_torchs(output):
    return output.grad_fn.name() == "ConvolutionBackward0"


def operands(size=(9, 10), kernel=3, layout=contiguous, device="cpu"):
    shapes = (2, 6, *size), (6, 6, *[kernel] * len(size)), (6,)
    return [layout(torch.randn(shape, device=device)).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d", "conv_transpose2d"])
@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_it_is_torchs_layer(name, layout, device, on_aten):
    dims = int(name[-2])
    tensors = operands((9, 10, 8)[:dims], 3, layout if dims > 1 else contiguous, device)
    geometry = {"stride": 2, "padding": 1} | ({"output_padding": 1} if "transpose" in name else {})
    output = getattr(convgrad, name)(*tensors, **geometry)
    assert is_torchs(output)
    grad = torch.randn_like(output)
    actual, expected = (
        results(lambda *t, module=module: getattr(module, name)(*t, **geometry), tensors, grad)
        for module in (convgrad, F)
    )
    torch.testing.assert_close(actual, expected, check_stride=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("wanted", [0, 1])
def test_one_gradient_computes_no_other(wanted, on_aten):
    tensors = operands()
    output = convgrad.conv2d(*tensors)
    assert is_torchs(output)
    with Recorder("aten") as recorder:
        torch.autograd.grad(output, tensors[wanted], output)
    (mask,) = [args[-1] for op, args, _ in recorder.calls if "convolution_backward" in op.name()]
    assert mask == [k == wanted for k in range(3)]


def test_it_follows_autocast(on_aten):
    with torch.autocast("cpu"):
        assert convgrad.conv2d(*operands()).dtype == torch.bfloat16


def test_a_level_layer_is_handed_over_by_default():
    x = channels_last(torch.randn(2, 192, 14, 14)).requires_grad_()
    layer = convgrad.Conv2d(192, 96, 1).to(memory_format=torch.channels_last)
    assert is_torchs(layer(x)) == torch.backends.mkldnn.is_available()
    layer.register_forward_hook(lambda *_: None)  # As private training does.
    assert not is_torchs(layer(x))


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_tensor_keeps_our_node(frozen, on_aten):
    tensors = operands()
    tensors[frozen].requires_grad_(False)
    assert not is_torchs(convgrad.conv2d(*tensors))


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ({}, {"engine": "torch"}),
        ({}, {"padding": 1, "padding_mode": "reflect"}),
        ({"layout": cropped}, {}),
        ({"size": (100, 100)}, {}),
        ({"size": (4, 9)}, {"stride": 2}),
        ({"kernel": 1}, {"stride": 2}),
        ({"kernel": 2}, {"dilation": 2}),
    ],
    ids=["engine", "padding", "strides", "long-bias", "fault", "overrun", "second-order-fault"],
)
def test_what_torch_would_do_worse_keeps_our_node(given, options, on_aten):
    assert not is_torchs(convgrad.conv2d(*operands(**given), **options))


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2), (3, 2)])
def test_torchs_double_backward_convolves_what_the_guard_expects(stride, dilation):
    x, w, _ = operands((14, 15))
    y = F.conv2d(x, w, None, stride, 1, dilation)
    (dx,) = torch.autograd.grad(y, x, torch.randn_like(y), create_graph=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        torch.autograd.grad(dx.sum(), w)
    *_, call = (event for event in profile.events() if event.name == "aten::convolution")
    assert call.input_shapes[:2] == [[6, 2, 14, 15], [6, 2, *y.shape[2:]]]
    assert call.concrete_inputs[3:6] == [[dilation] * 2, [1, 1], [stride] * 2]
    geometry = make_geometry(w.shape, stride, 1, dilation, 1)
    assert not has_onednn_fault_at_any_order(x.shape, w.shape, geometry)


def test_a_checkpoint_may_be_replayed_on_our_op(on_aten):
    tensors = operands()
    loss = checkpoint(convgrad.conv2d, *tensors, use_reentrant=False).square().sum()
    with FlopCounterMode(display=False):
        actual = torch.autograd.grad(loss, tensors)
    expected = torch.autograd.grad(F.conv2d(*tensors).square().sum(), tensors)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_tuning_sees_the_layer_and_its_routes_decide(tmp_path, on_aten):
    path, tensors = tmp_path / "routes.json", operands()
    try:
        with tune(path):
            assert is_torchs(convgrad.conv2d(*tensors))
        file = json.loads(path.read_text())
        assert len(file["routes"]) == 3
        for engines in ["aten"] * 3, ["aten", "native", "aten"]:
            routes = [each | {"engine": e} for each, e in zip(file["routes"], engines, strict=True)]
            path.write_text(json.dumps(file | {"routes": routes}))
            load_routes(path)
            assert is_torchs(convgrad.conv2d(*tensors)) == ("native" not in engines)
    finally:
        load_routes(None)
