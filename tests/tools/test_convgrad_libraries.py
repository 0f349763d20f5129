"""Outside libraries treat a model on convgrad as they do a stock one."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
import transformers
from lightning.fabric.utilities.throughput import measure_flops
from torch import nn
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchvision.models.feature_extraction import create_feature_extractor

import convgrad
from support.convolutions import WAYS, images, networks
from support.recorder import Recorder

each_way = pytest.mark.parametrize("way", WAYS)


@each_way
@pytest.mark.in_ci
def test_the_feature_extractor(way):
    nodes, x = ["relu"] if way == "functions" else ["stem", "depthwise", "up"], images()
    stock, ours = (create_feature_extractor(model, nodes)(x) for model in networks(way))
    torch.testing.assert_close(ours, stock)


@each_way
def test_lightnings_count_of_flops(way):
    stock, ours = (measure_flops(model, lambda m=model: m(images())) for model in networks(way))
    assert ours == stock > 0


@pytest.mark.parametrize(
    ("way", "strict"),
    [("converted", False), ("constructed", False), *((way, True) for way in WAYS)],
)
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.in_ci
def test_pt2e_quantization(way, strict, is_trained):
    """After a non-strict export this quantizer does not find `F.conv2d`."""
    x, prepare = (
        images(),
        quantize_pt2e.prepare_qat_pt2e if is_trained else quantize_pt2e.prepare_pt2e,
    )

    def quantized(model):
        model.depthwise.padding_mode = "zeros"  # The quantizer takes no other, in stock either.
        config = x86.get_default_x86_inductor_quantization_config(is_qat=is_trained)
        quantizer = x86.X86InductorQuantizer().set_global(config)
        prepared = prepare(torch.export.export(model, (x,), strict=strict).module(), quantizer)
        prepared(x)
        return quantize_pt2e.convert_pt2e(prepared)

    stock, ours = map(quantized, networks(way))
    assert ours.code.count("dequantize_per_channel.default") == 2
    assert torch.equal(ours(x), stock(x))


def test_aot_inductor(tmp_path):
    (stock, ours), shapes = networks("converted"), [{0: torch.export.Dim("batch")}]
    program = torch.export.export(ours, (images(),), dynamic_shapes=shapes)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    x = images(5)
    torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x), stock(x))


def encodec():
    config = transformers.EncodecConfig(num_filters=4, hidden_size=8, codebook_size=16)
    model = transformers.EncodecModel(config)
    return nn.Sequential(model.encoder, model.decoder)


def convnext():
    config = transformers.ConvNextConfig(hidden_sizes=[8, 8, 16, 16], depths=[1, 1, 1, 1])
    return transformers.ConvNextModel(config)


PICTURES, SOUNDS = (2, 3, 32, 32), (2, 1, 960)
MODELS = {
    "torchvision mobilenet": (torchvision.models.mobilenet_v3_small, PICTURES),
    "timm convnext": (lambda: timm.create_model("convnext_atto"), PICTURES),
    "timm same padding": (lambda: timm.create_model("tf_mobilenetv3_small_075"), PICTURES),
    "transformers convnext": (convnext, PICTURES),
    "transformers encodec": (encodec, SOUNDS),
}


def step(model, x):
    y = model(x)
    y = y if torch.is_tensor(y) else y[0]
    return y, torch.autograd.grad(y.square().sum(), [*model.parameters()], allow_unused=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_converts_exports_and_reverts(name):
    build, shape = MODELS[name]
    stock, x = build().double().eval(), torch.randn(shape).double()
    ours = convgrad.convert(copy.deepcopy(stock))
    assert [*map(type, ours.modules())] == [*map(type, stock.modules())]
    report = convgrad.conversion_report(ours)
    assert all(isinstance(ours.get_submodule(n), timm.layers.Conv2dSame) for n in report.skipped)
    with Recorder("convgrad") as recorder:
        ours(x)
    assert len(recorder.calls) == len(report.converted)
    torch.testing.assert_close(step(ours, x), step(stock, x))

    is_encodec = "encodec" in name  # Torch neither exports nor pickles the stock one.
    if not is_encodec:
        codes = [torch.export.export(model, (x,)).graph_module.code for model in (ours, stock)]
        assert codes[0] == codes[1]
    convgrad.revert(ours)
    assert [{*vars(m)} for m in ours.modules()] == [{*vars(m)} for m in stock.modules()]
    assert is_encodec or b"gradops_utils" not in pickle.dumps(ours)


def test_torchvisions_model_is_scripted():
    stock, x = torchvision.models.mobilenet_v3_small().eval(), torch.randn(PICTURES)
    assert torch.equal(torch.jit.script(convgrad.convert(copy.deepcopy(stock)))(x), stock(x))
