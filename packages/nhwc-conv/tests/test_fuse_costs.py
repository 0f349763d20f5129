"""Which layers of a fused model are left to torch's ops, and that each way computes the same."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradops_utils import load_routes, tune
from gradops_utils.conv import cpu_routes
from gradops_utils.routes import Route
from nhwc_conv import fuse
from support.blocks import Block, ops_of, prepared, residual, step

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::nhwc_conv.FusionWarning")]

LAST, FIRST = torch.channels_last, torch.contiguous_format


def compared(stock, shape, layout=LAST, dtype=torch.float64, engine="auto", tolerance=1e-12):
    """Checks a step of the fused model against one in float64, and returns the step's ops."""
    stock.to(dtype, memory_format=layout)
    fused, x = fuse(copy.deepcopy(stock), engine=engine), torch.randn(shape, dtype=dtype)
    x = x.contiguous(memory_format=layout)
    (y, grads), (exact, exact_grads) = step(fused, x), step(stock.double(), x.double())
    assert (y.dtype, y.stride()) == (dtype, exact.stride())
    if layout is FIRST:
        assert [each.stride() for each in grads] == [each.stride() for each in exact_grads]
    ours, theirs = [y, *grads, *fused.buffers()], [exact, *exact_grads, *stock.buffers()]
    for actual, expected in zip(ours, theirs, strict=True):
        assert torch.dist(actual.double(), expected) <= tolerance * expected.double().norm()
    return ops_of(step, fused, x)


def block(norm, inputs=4, side=3, **options):
    layer = nn.Conv2d(inputs, inputs, side, bias=False, **{"padding": side // 2} | options)
    return prepared(Block(residual, conv=layer, norm=norm))


@pytest.mark.parametrize(
    ("norm", "shape", "layout", "is_ours"),
    [
        (nn.BatchNorm2d(4), (2, 4, 6, 6), LAST, False),
        (nn.BatchNorm2d(4), (2, 4, 6, 6), FIRST, True),
        (nn.BatchNorm2d(4), (2, 4, 4, 4), FIRST, False),
        (nn.GroupNorm(2, 4), (2, 4, 4, 4), LAST, False),
        (nn.GroupNorm(2, 4), (2, 4, 4, 4), FIRST, True),
    ],
)
def test_torch_takes_a_small_norm_only_if_it_is_as_accurate_as_before(norm, shape, layout, is_ours):
    ops = compared(block(norm).train(), shape, layout)
    assert ops["nhwc_conv::_native_prepare_norm"] == is_ours


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(4), nn.GroupNorm(2, 4)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 3e-2)])
def test_the_native_engine_leaves_nothing_to_torch(norm, dtype, tolerance):
    model = nn.Sequential(block(norm).train(), nn.Conv2d(4, 4, 1), nn.GELU())
    ops = compared(model, (2, 4, 4, 4), dtype=dtype, engine="native", tolerance=tolerance)
    assert (ops["FusedConv2d"], ops["FusedNorm"], ops["aten::convolution"]) == (2, 2, 0)


@pytest.mark.parametrize(("layout", "inplace"), [(FIRST, False), (FIRST, True), (LAST, True)])
def test_torch_takes_a_layer_of_one_pixel_and_keeps_its_weights_format(layout, inplace):
    # One pixel is dense in both formats, so torch's out-of-place ops give it contiguous strides.
    squeeze = nn.Conv2d(12, 4, 1), nn.SiLU(inplace)
    model = nn.Sequential(*squeeze, nn.Conv2d(4, 12, 1), nn.ReLU(inplace))
    assert compared(model, (1, 12, 1, 1), layout)["FusedConv2d"] == 0


@pytest.mark.parametrize(
    ("side", "stride", "dilation", "is_ours"),
    [(6, 1, 1, False), (8, 2, 1, False), (4, 2, 1, True), (2, 1, 3, True)],
)
def test_torch_takes_a_brief_convolution_unless_a_derivative_could_meet_a_fault_of_onednn(
    side, stride, dilation, is_ours
):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, stride, dilation, dilation), nn.ReLU())
    assert compared(model, (1, 4, side, side))["FusedConv2d"] == is_ours


@pytest.mark.parametrize(
    ("norm", "shape", "dtype", "is_ours"),
    [
        (nn.BatchNorm2d(58), (1, 58, 28, 28), torch.float32, True),
        (nn.BatchNorm2d(58), (1, 58, 14, 14), torch.float32, False),
        (nn.BatchNorm2d(64), (1, 64, 28, 28), torch.float32, False),
        (nn.GroupNorm(2, 64), (1, 64, 28, 28), torch.float32, False),
        (nn.GroupNorm(2, 64), (1, 64, 28, 28), torch.bfloat16, True),
    ],
)
def test_a_small_norm_stays_ours_where_torchs_is_slow(norm, shape, dtype, is_ours):
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    model = prepared(nn.Sequential(norm, nn.SiLU())).train()
    ops = compared(model, shape, dtype=dtype, tolerance=tolerance)
    assert ops["nhwc_conv::_native_prepare_norm"] == is_ours


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize(("padding", "is_ours"), [(2, False), (0, True)])
def test_torch_takes_long_sums_that_often_fall_on_padding(padding, is_ours):
    layers = nn.Conv2d(64, 64, 5, padding=padding, bias=False), nn.BatchNorm2d(64)
    model = prepared(nn.Sequential(*layers))
    ops = compared(model, (2, 64, 20, 20), dtype=torch.float32, tolerance=1e-5)
    assert ops["FusedConv2d"] == is_ours


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("trains", ["weight", "bias"])
def test_onednn_takes_a_large_contiguous_weight_as_it_is(stride, trains, monkeypatch):
    monkeypatch.setattr(cpu_routes, "fused_route", lambda *_: Route("staged", "of the test"))
    model = prepared(nn.Sequential(nn.Conv2d(96, 96, 3, stride, 1), nn.BatchNorm2d(96)))
    model[1].requires_grad_(False)
    model[0].weight.requires_grad_(trains == "weight")
    ops = compared(model, (2, 96, 7, 7), FIRST, torch.float32, tolerance=1e-5)
    assert (ops["FusedConv2d"], ops["nhwc_conv::_native_contiguous"]) == (1, 0)


def test_a_result_stays_channels_last_for_an_activation_that_was_in_place():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.LeakyReLU(inplace=True))
    ops = compared(prepared(model), (1, 3, 50, 50), FIRST, engine="native")
    assert ops["ToContiguous"] == 1


@pytest.mark.parametrize("function", [residual, lambda m, x: m.norm(m.conv(x)).relu()])
@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_a_frozen_norm_that_trains_stays_apart_from_a_large_weight(function, layout):
    model = block(nn.BatchNorm2d(256), 256)
    model.function = function
    assert compared(model, (2, 256, 6, 6), layout)["nhwc_conv::_native_fold_norm"] == 0
    model.norm.requires_grad_(False)
    assert compared(model, (2, 256, 6, 6), layout)["nhwc_conv::_native_fold_norm"] == 1


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_a_layer_that_onednn_convolves(layout, monkeypatch):
    # Which layers those are differs between processors.
    monkeypatch.setattr(cpu_routes, "fused_route", lambda *_: Route("staged", "of the test"))
    model = Block(
        lambda m, x: m.norm(m.conv(x)) + x, **dict(block(nn.BatchNorm2d(128), 128)._modules)
    )
    ops = compared(prepared(model), (40, 128, 3, 3), layout, torch.float32, tolerance=1e-5)
    assert ops["aten::native_batch_norm"] == (layout is LAST)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
def test_a_norm_and_its_convolution_are_tuned_and_their_step_stays_as_it_is(tmp_path):
    path, x = tmp_path / "routes.json", torch.randn(2, 32, 4, 4).to(memory_format=LAST)
    model = nn.Sequential(nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1))
    plain, tuned = (fuse(copy.deepcopy(model)) for _ in range(2))
    expected = step(plain, x), plain.state_dict()
    with tune(path):
        torch.testing.assert_close((step(tuned, x), tuned.state_dict()), expected, rtol=0, atol=0)
    assert len(json.loads(path.read_text())["routes"]) == 2


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
def test_a_layer_that_is_left_to_torch_is_tuned_and_moves_only_for_a_faster_engine(tmp_path):
    path, x = tmp_path / "routes.json", torch.randn(1, 64, 8, 8).to(memory_format=LAST)
    fused = fuse(nn.Sequential(nn.Conv2d(64, 64, 1), nn.ReLU()).to(memory_format=LAST))
    expected = step(fused, x)
    fused.zero_grad()
    with tune(path):
        torch.testing.assert_close(step(fused, x), expected, rtol=0, atol=0)
    file = json.loads(path.read_text())

    def is_ours(**engines):
        for route in file["routes"]:
            route["engine"] = engines[route["result"]]
        path.write_text(json.dumps(file))
        load_routes(path)
        try:
            return ops_of(step, fused, x)["FusedConv2d"]
        finally:
            load_routes(None)

    assert not is_ours(output="native", gradients="native")
    assert is_ours(output="staged", gradients="native")


@pytest.mark.parametrize("training", [False, True])
def test_a_contiguous_weight_gets_a_gradient_with_its_own_strides(training):
    layers = nn.Conv2d(4, 96, 1), nn.BatchNorm2d(96), nn.ReLU(), nn.Conv2d(96, 96, 3), nn.ReLU()
    model = nn.Sequential(*layers, nn.Conv2d(96, 96, 3, groups=96), nn.SiLU())
    model[0].bias = None
    compared(prepared(model).train(training), (1, 4, 9, 9), FIRST)


def test_the_way_follows_the_sizes_and_strides_of_one_graph():
    stock = nn.Sequential(block(nn.BatchNorm2d(16), 16), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1))
    stock = stock.to(torch.float64, memory_format=LAST).train()
    fused, alone = fuse(copy.deepcopy(stock)), []
    for side, gap in (5, 1), (6, 2), (130, 2), (6, 2), (6, 3):
        wide = torch.randn(2, side, gap * side, 16, dtype=torch.float64)
        x = wide[:, :, :side].permute(0, 3, 1, 2)
        torch.testing.assert_close(fused(x), stock(x))
        alone.append(ops_of(fused, x)["aten::native_batch_norm"])
    assert alone == [1, 1, 0, 1, 1]


@pytest.mark.parametrize("kind", ["batch", "group"])
def test_torchs_builtins_take_one_value(kind):
    def function(m, x):
        if kind == "group":
            return torch.group_norm(m.conv(x), 4, m.norm.weight, m.norm.bias).relu()
        state = m.norm.weight, m.norm.bias, None, None
        return torch.batch_norm(m.conv(x), *state, True, 0.1, 1e-5, False).relu()

    model, x = prepared(Block(function)), torch.randn(1, 4, 1, 1, dtype=torch.float64)
    torch.testing.assert_close(step(fuse(model), x), step(model, x))


def test_a_frozen_norm_whose_weight_has_more_dimensions():
    def function(m, x):
        weight = m.norm.weight.view(1, 4, 1, 1)
        return F.batch_norm(m.conv(x), m.norm.running_mean, m.norm.running_var, weight).relu()

    model, x = prepared(Block(function)), torch.randn(2, 4, 6, 6, dtype=torch.float64)
    with torch.no_grad():
        torch.testing.assert_close(fuse(model)(x), model(x))


@pytest.mark.parametrize("layout", [FIRST, LAST])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("training", [False, True])
def test_a_wide_float64_layer_that_avx2_leaves_to_torch(training, stride, layout, monkeypatch):
    monkeypatch.setattr(cpu_routes, "cpu_isa", lambda: "avx2")
    layer = nn.Conv2d(200, 520, stride, stride, bias=False)
    model = prepared(nn.Sequential(layer, nn.BatchNorm2d(520), nn.ReLU())).train(training)
    side = 19 * stride
    ops = compared(model, (1, 200, side, side), layout, tolerance=1e-11)
    assert ops["aten::convolution_backward"] == torch.backends.mkldnn.is_available()
