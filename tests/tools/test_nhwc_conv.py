"""Fused models and NHWC layers in other tools, against stock."""

import copy
import io
import subprocess
import sys

import onnx
import onnxruntime
import pytest
import timm
import torch
import torchvision
from lightning import LightningModule
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch import nn
from torch.ao import quantization
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchvision.models.feature_extraction import create_feature_extractor

import convgrad
import nhwc_conv
from nhwc_conv import freeze_norms, fuse, revert

pytestmark = pytest.mark.filterwarnings("ignore")

WAYS = {
    "fuse": fuse,
    "frozen": lambda model: fuse(freeze_norms(model)),
    "converted": lambda model: fuse(convgrad.convert(model)),
}


@pytest.fixture(params=WAYS)
def ours(request):
    return lambda model: WAYS[request.param](copy.deepcopy(model))


def resnet():
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 10)
    model(images())  # This moves the statistics.
    return model.eval()


def images(batch=2, side=32):
    return torch.randn(batch, 3, side, side)


def in_onnx(model, x, dims, dynamo):
    """The graph's operators, and a function that runs it."""
    if dynamo:
        shapes = (dict.fromkeys(dims, torch.export.Dim.DYNAMIC),)
        data = torch.onnx.export(model, (x,), dynamic_shapes=shapes).model_proto.SerializeToString()
    else:
        file, axes = io.BytesIO(), {"x": {dim: f"x{dim}" for dim in dims}}
        torch.onnx.export(model, (x,), file, input_names=["x"], dynamic_axes=axes, dynamo=False)
        data = file.getvalue()
    nodes, session = onnx.load_from_string(data).graph.node, onnxruntime.InferenceSession(data)
    assert {node.domain for node in nodes} == {""}
    name = session.get_inputs()[0].name
    return (
        [node.op_type for node in nodes],
        lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0]),
    )


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(ours, dynamo):
    stock, x = resnet(), images(3, 48)
    operators, run = in_onnx(ours(stock), images(), [0, 2, 3], dynamo)
    assert operators.count("Conv") == 12
    torch.testing.assert_close(run(x), stock(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_torchs_convolutions(ours, strict):
    stock, x = resnet(), images()
    program = torch.export.export(ours(stock), (x,), strict=strict)
    targets = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert targets.count("aten.conv2d.default") == 12
    assert all(target.startswith("aten.") for target in targets)
    torch.testing.assert_close(program.module()(x), stock(x))


def test_pt2e_quantization(ours):
    def quantized(model):
        quantizer = x86.X86InductorQuantizer()
        quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
        prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
        prepared(x)
        return convert_pt2e(prepared)(x)

    # This quantizer cannot take an add in place, which a ResNet has.
    stock, x = timm.create_model("test_efficientnet").eval(), images()
    torch.testing.assert_close(quantized(ours(stock)), quantized(stock))
    assert not torch.allclose(quantized(stock), stock(x), atol=1e-4)


@pytest.mark.parametrize("way", ["fuse", "converted"])
@pytest.mark.in_ci
def test_quantization_aware_training(way):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1), nn.ReLU()
    stock = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    x, results = images(), []
    for model in WAYS[way](copy.deepcopy(stock)), stock:
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        prepared = quantization.prepare_qat(quantization.fuse_modules_qat(model, [["1", "2", "3"]]))
        y = prepared(x)
        y.sum().backward()
        results.append([y, prepared[1].weight.grad, quantization.convert(prepared.eval())(x)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_dynamic_quantization(ours):
    stock, x = resnet(), images()
    quantized = [quantization.quantize_dynamic(model) for model in (ours(stock), stock)]
    assert type(quantized[0].fc) is type(quantized[1].fc) is not nn.Linear
    # A difference in rounding may move a feature by one of its 128 levels.
    torch.testing.assert_close(quantized[0](x), quantized[1](x), rtol=0, atol=5e-3)


@pytest.mark.in_ci
def test_tracers_and_torchscript(ours):
    stock, x = resnet(), images()
    model = ours(stock)
    for traced in (
        torch.jit.script(model),
        torch.jit.trace(model, x),
        torch.fx.symbolic_trace(model),
    ):
        torch.testing.assert_close(traced(x), stock(x))
    features = [create_feature_extractor(each, ["layer2"]).eval()(x) for each in (model, stock)]
    torch.testing.assert_close(*features)


def test_lightnings_summary(ours):
    class Task(LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model, self.example_input_array = model, images()

        def forward(self, x):
            return self.model(x)

    stock = resnet()
    flops = [ModelSummary(Task(model)).total_flops for model in (ours(stock), stock)]
    assert flops[0] == flops[1] > 0


def test_a_reverted_model_opens_without_gradops(ours, tmp_path):
    stock, x = timm.create_model("regnety_002").eval(), images()
    model = nn.Sequential(ours(stock))
    parameters = list(model.parameters())
    assert revert(model) is model
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert [type(m) for m in model[0].modules()] == [type(m) for m in stock.modules()]
    torch.save((model, x, stock(x)), tmp_path / "model.pt")
    code = """
import sys, torch
sys.modules.update(dict.fromkeys(["gradops_utils", "nhwc_conv", "convgrad"]))
model, x, y = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(model(x), y)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True)


class Literal(nn.Module):
    """Every public function and layer of (N, H, W, C) tensors."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nhwc_conv.Conv2d(3, 8, 3, padding=1, activation="relu"),
            nhwc_conv.Conv2d_NHWC(
                8, 8, 3, padding=1, groups=2, padding_mode="reflect", activation="silu"
            ),
            nhwc_conv.Conv2d(8, 8, 2, padding="same", padding_mode="circular"),
            nhwc_conv.FrozenBatchNorm2d(8),
            nhwc_conv.BatchNorm2d(8, activation="relu6"),
            nhwc_conv.GroupNorm(2, 8, activation="leaky_relu", negative_slope=0.2),
            nhwc_conv.SyncBatchNorm(8, activation="hardswish"),
            nhwc_conv.MaxPool2d(2),
            nhwc_conv.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1),
        )
        shapes = (4, 3, 3, 4), (4,), (4,)
        self.weight, self.bias, self.scale = (nn.Parameter(torch.randn(each)) for each in shapes)
        self.mean, self.variance = nn.Buffer(torch.randn(4)), nn.Buffer(torch.rand(4) + 0.5)

    def forward(self, x):
        y = nhwc_conv.interpolate(self.layers(nhwc_conv.to_nhwc(x)), scale_factor=2)
        state = self.mean, self.variance, self.scale, self.bias
        y = nhwc_conv.batch_norm(y, *state, residual=y, activation="gelu")
        y = nhwc_conv.group_norm(y, 2, residual=y, activation="gelu_tanh")
        options = {"scale": self.scale, "residual": y, "activation": "relu"}
        return nhwc_conv.to_nchw(nhwc_conv.conv2d(y, self.weight, self.bias, 1, "same", **options))


@pytest.mark.parametrize("dynamo", [True, False])
def test_literal_layers_in_onnx(dynamo):
    model, x = Literal().eval(), images(3, 20)
    operators, run = in_onnx(model, images(), [0, 2, 3], dynamo)
    assert (operators.count("Conv"), operators.count("ConvTranspose")) == (4, 1)
    exact = model.double()(x.double())
    torch.testing.assert_close(run(x).double(), exact, rtol=0, atol=1e-5 * exact.abs().max().item())


@pytest.mark.parametrize("training", [False, True])
def test_literal_layers_in_tracers(training):
    model, x = Literal().double().train(training), images(3, 20).double()
    for traced in torch.jit.trace(model, images().double()), torch.fx.symbolic_trace(model):
        torch.testing.assert_close(traced(x), model(x))
