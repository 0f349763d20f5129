"""Torch's own tools, and patches, treat a model on convgrad as they do a stock one."""

import io
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.ao import quantization
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import convgrad
from support.convolutions import GRADIENTS, WAYS, images, networks
from support.layouts import channels_last, contiguous
from support.recorder import Recorder
from support.torchscript import where_available

pytestmark = [
    pytest.mark.once,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch.ao"),
    pytest.mark.filterwarnings("error::torch.jit.TracerWarning"),
]

each_way = pytest.mark.parametrize("way", WAYS)
each_kind_of_layer = pytest.mark.parametrize("way", ["converted", "constructed"])


def count_of_ours(model, x):
    with Recorder("convgrad") as recorder:
        model(x)
    return len(recorder.calls)


def negating(owner, name):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: -original(*args, **kwargs))


PATCHES = [
    (F, "conv2d"),
    (F, "conv_transpose2d"),
    (F, "pad"),
    (nn.Conv2d, "_conv_forward"),
    (nn.ConvTranspose2d, "forward"),
    (nn.Conv2d, "forward"),
]


@each_kind_of_layer
@pytest.mark.parametrize(("owner", "name"), PATCHES)
def test_a_patch_is_honoured_while_it_lasts(way, owner, name):
    x, after = images(), networks(way)
    with negating(owner, name):
        before = networks(way)
        for stock, ours in (before, after):
            torch.testing.assert_close(ours(x), stock(x))
    for stock, ours in (before, after):
        torch.testing.assert_close(ours(x), stock(x))
        assert count_of_ours(ours, x) == 3


@pytest.mark.parametrize(("owner", "name"), PATCHES[:-1])
def test_a_compiled_model_follows_a_patch(owner, name):
    """Dynamo has no guard on an ordinary layer's `forward`, in a stock model either."""
    (stock, ours), x, graphs = networks("converted"), images(), []
    torch.compiler.reset()
    compiled = torch.compile(
        ours, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    with negating(owner, name):
        torch.testing.assert_close(compiled(x), stock(x))
    torch.testing.assert_close(compiled(x), stock(x))
    assert graphs[-1].count("torch.ops.convgrad.") == 3
    with negating(owner, name):
        torch.testing.assert_close(compiled(x), stock(x))


def test_a_drop_in_can_itself_be_the_patch():
    (stock, ours), x = networks("converted"), images()
    expected = stock(x)
    with mock.patch.object(F, "conv2d", convgrad.conv2d):
        torch.testing.assert_close(ours(x), expected)
        assert count_of_ours(ours, x) == 3
        assert F.conv2d(x.cfloat(), stock.stem.weight.cfloat()).is_complex()


class Halving(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result / 2 if function in (F.conv2d, F.conv_transpose2d) else result


@each_way
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_function_mode_rewrites_the_convolutions(way, is_compiled):
    (stock, ours), x = networks(way), images()
    torch.compiler.reset()
    if is_compiled:
        stock, ours = (torch.compile(m, fullgraph=True, backend="aot_eager") for m in (stock, ours))
    plain = ours(x)
    with Halving():
        actual, expected = ours(x), stock(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(ours(x), plain)
    assert not torch.allclose(actual, plain)


def test_a_default_device_keeps_our_kernels():
    with torch.device("cpu"):
        assert count_of_ours(networks("converted")[1], images()) == 3


def reloaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


TRACERS = {
    "fx": lambda model, _: fx.symbolic_trace(model),
    "trace": lambda model, inputs: reloaded(torch.jit.trace(model, inputs)),
    "script": lambda model, _: reloaded(torch.jit.script(model)),
}


@each_way
@pytest.mark.parametrize("tracer", where_available(TRACERS))
def test_a_traced_model_takes_other_sizes(way, tracer):
    (stock, ours), x = networks(way), images(3, 16, 10)
    torch.testing.assert_close(TRACERS[tracer](ours, (images(),))(x), stock(x))
    assert count_of_ours(ours, x) == 3


class Cropped(nn.ConvTranspose1d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input)[..., 1:]


@pytest.mark.parametrize("tracer", where_available([*TRACERS, "export", "strict export"]))
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d, convgrad.ConvTranspose1d, Cropped])
def test_a_lone_layer_is_traced(kind, tracer):
    if (kind, tracer) == (Cropped, "script"):
        pytest.skip("TorchScript has no super()")
    layer, x = convgrad.convert(kind(2, 2, 3)), torch.randn(2, 2, 9)
    if tracer == "fx" and layer.transposed:  # Torch's own forward cannot be fx's root.
        layer = nn.Sequential(layer)
    if tracer in TRACERS:
        traced = TRACERS[tracer](layer, (x,))
    else:
        traced = torch.export.export(layer, (x,), strict="strict" in tracer).module()
        assert count_of_ours(traced, x) == 0
    torch.testing.assert_close(traced(x), layer(x))


@pytest.mark.parametrize("tracer", where_available(["fx", "trace"]))
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_same_padding_in_a_traced_function(tracer, mode):
    def function(x, weight):
        return convgrad.conv2d(x, weight, padding="same", dilation=(1, 2), padding_mode=mode)

    inputs = images(), torch.randn(2, 3, 4, 3)
    torch.testing.assert_close(TRACERS[tracer](function, inputs)(*inputs), function(*inputs))


@pytest.mark.parametrize("tracer", where_available(["fx", "trace"]))
@pytest.mark.parametrize("name", GRADIENTS)
def test_traced_gradients_take_other_sizes(name, tracer):
    module = GRADIENTS[name]().double()
    with mock.patch.object(torch, "randn", lambda *s: torch.rand(*s, dtype=torch.float64) - 0.5):
        example, inputs = module.inputs(2, 7), module.inputs(3, 9)
    torch.testing.assert_close(TRACERS[tracer](module, example)(*inputs), module(*inputs))


def ops_of(program):
    return [node.target for node in program.graph.nodes if node.op == "call_function"]


@each_way
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_is_the_stock_models(way, strict):
    shapes = [{0: torch.export.Dim("batch"), 2: torch.export.Dim.AUTO}]
    theirs, ours = (
        torch.export.export(model, (images(),), dynamic_shapes=shapes, strict=strict)
        for model in networks(way)
    )
    assert ops_of(ours) == ops_of(theirs)
    x = images(5, 20)
    assert torch.equal(ours.module()(x), theirs.module()(x))


@each_way
def test_the_count_of_flops(way):
    counts = []
    for model in networks(way):
        with FlopCounterMode(display=False) as counter:
            model(images()).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def quantized(model, x, how):
    model.depthwise.padding_mode = "zeros"
    if how == "dynamic":
        from torch.ao.nn.quantized import dynamic

        mapping = {nn.Conv2d: dynamic.Conv2d}
        return quantization.quantize_dynamic(
            model, {nn.Conv2d: quantization.default_dynamic_qconfig}, mapping=mapping
        )
    model = quantization.QuantWrapper(quantization.fuse_modules(model, ["stem", "relu"]))
    if how == "static":
        model.qconfig = quantization.default_qconfig
        model = quantization.prepare(model)
    else:
        model.qconfig = quantization.default_qat_qconfig
        model = quantization.prepare_qat(model.train())
    model(x)
    return model if how == "training" else quantization.convert(model.eval())


@pytest.mark.parametrize("how", ["dynamic", "static", "training", "trained"])
@each_kind_of_layer
def test_eager_quantization(way, how):
    x = images()
    stock, ours = (quantized(model, x, how) for model in networks(way))
    assert [*map(type, ours.modules())] == [*map(type, stock.modules())]
    assert not any(type(module) is nn.Conv2d for module in ours.modules())
    torch.testing.assert_close(ours(x), stock(x))


def test_dtensors(mesh):
    from torch.distributed.tensor import DTensor, distribute_module, distribute_tensor

    x, results = images(), []
    for convert in (lambda layer: layer, convgrad.convert):
        torch.manual_seed(0)
        layer = distribute_module(convert(nn.Conv2d(3, 4, 3, padding=1)), mesh)
        y = layer(distribute_tensor(x, mesh))
        assert isinstance(y, DTensor)
        y.square().sum().backward()
        results.append([y.full_tensor(), layer.weight.grad.full_tensor()])
    torch.testing.assert_close(*results)


def test_onednn_tensors():
    x, weight = images(), torch.randn(4, 3, 3, 3)
    torch.testing.assert_close(
        convgrad.conv2d(x.to_mkldnn(), weight).to_dense(), F.conv2d(x, weight)
    )


@pytest.mark.parametrize("engine", ["auto", "native", "torch"])
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d", "conv3d"])
def test_the_output_has_torchs_strides(name, engine):
    dims = int(name[-2])
    format = torch.channels_last if dims == 2 else torch.channels_last_3d
    layouts = [contiguous, channels_last, lambda tensor: tensor.to(memory_format=format)]
    for (channels, groups), k, of_input, of_weight in itertools.product(
        [(4, 1), (4, 4), (1, 1)], [1, 3], layouts, layouts
    ):
        first, second = (channels, 4 // groups) if "transpose" in name else (4, channels // groups)
        x = of_input(torch.randn(2, channels, *[6] * dims))
        weight = of_weight(torch.randn(first, second, *[k] * dims))
        expected = getattr(F, name)(x, weight, groups=groups)
        actual = getattr(convgrad, name)(x, weight, groups=groups, engine=engine)
        torch.testing.assert_close(actual, expected, check_stride=True, rtol=1e-4, atol=1e-4)


X, W = torch.zeros(2, 4, 5, 6), torch.zeros(4, 4, 3, 3)
BAD_CALLS = [
    *({"input": x} for x in (X[0, 0], X[None], X[:, :3], X[..., :0], X.double(), X.long(), [1.0])),
    *({"weight": w} for w in (W[0], W[None], W[..., :0], W.half(), W.to_sparse(), None)),
    *({"bias": b} for b in (torch.zeros(3), torch.zeros(1, 4), torch.zeros(4).double(), 1.0)),
    *({"stride": s} for s in (0, -1, (1, 1, 1), 1.5, None, "1", 2**63)),
    *({"padding": p} for p in (-1, (1, 1, 1), "full", 0.5, None, 2**40)),
    *({"dilation": d} for d in (0, -1, (1, 1, 1), 1.0)),
    *({"groups": g} for g in (0, -1, 2, 3, 1.0, (1,))),
    *({"output_padding": p} for p in (-1, 1, (0, 0, 0), 0.0)),
    {"padding": "same", "stride": 2},
    {"input": X.bool(), "weight": W.bool()},
    {"input": X.to_sparse()},
]


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_an_error_is_also_of_torchs_type(name):
    wrong = []
    for changes in BAD_CALLS:
        errors = []
        for home in (F, convgrad):
            try:
                getattr(home, name)(**{"input": X, "weight": W} | changes)
            except Exception as error:
                errors.append(error)
            else:
                errors.append(None)
        if errors[0] is not None and not isinstance(errors[1], type(errors[0])):
            wrong.append(([*changes], *errors))
    assert not wrong
