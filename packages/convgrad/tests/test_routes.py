"""What "auto" runs. A GPU's routes are asked of fake tensors, so they need no GPU."""

import json
import logging
from pathlib import Path

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import convgrad
from convgrad import _fallback, _kernels, _ops
from convgrad._native import router
from gradops_utils import load_routes, tune
from gradops_utils.arguments import memory_format
from gradops_utils.conv import cpu_routes
from gradops_utils.conv.geometry import make_geometry
from gradops_utils.conv.problem import Problem
from support.routes import listening, on_fake_gpu
from support.scripts import run_code_blocks

pytestmark = pytest.mark.once

F32, F64, BF16, F16 = torch.float32, torch.float64, torch.bfloat16, torch.float16


@pytest.mark.parametrize(
    ("result", "weight", "groups", "dtype", "channels_last", "engine"),
    [
        ("output", (64, 1, 31, 31), 64, F32, False, "native"),
        ("grad_weight", (128, 1, 3, 3), 64, F32, False, "native"),
        ("grad_weight", (64, 4, 3, 3), 16, F32, False, "native"),
        ("grad_input", (64, 3, 7, 7), 1, F32, False, "native"),
        ("output", (512, 512, 3, 3), 1, F32, False, "native"),
        ("output", (512, 512, 1, 7), 1, F32, False, "aten"),
        ("grad_input", (64, 64, 3, 3), 1, F32, False, "native"),
        ("grad_input", (1024, 512, 1, 1), 1, F32, False, "aten"),
        ("grad_input", (1024, 512, 1, 1), 1, F64, False, "native"),
        ("grad_weight", (64, 64, 1, 1), 1, F16, False, "native"),
        ("per_sample", (64, 64, 1, 1), 1, F32, False, "native"),
        ("norm", (64, 1, 3, 3), 64, F32, False, "native"),
        ("output", (24, 96, 1, 1), 1, F32, False, "native"),
        ("output", (24, 96, 1, 1), 1, F32, True, "aten"),
        ("grad_weight", (24, 96, 1, 1), 1, F32, True, "aten"),
        ("grad_weight", (96, 96, 1, 1), 1, F32, True, "native"),
        ("output", (58, 1, 3, 3), 58, F32, True, "aten"),
        ("output", (64, 1, 3, 3), 64, F32, True, "aten"),
        ("output", (96, 1, 3, 3), 96, F32, True, "native"),
        ("grad_weight", (58, 1, 5, 5), 58, F32, True, "native"),
        ("output", (24, 96, 5, 5), 1, F32, True, "aten"),
        ("grad_input", (24, 96, 5, 5), 1, F32, True, "aten"),
        ("grad_weight", (12, 1, 11, 1), 12, F32, True, "aten"),
        ("grad_weight", (12, 1, 1, 11), 12, F32, True, "native"),
        ("output", (64, 3, 7, 7), 1, F32, False, "aten"),
    ],
)
def test_cpu_routes(result, weight, groups, dtype, channels_last, engine, monkeypatch):
    monkeypatch.setattr(cpu_routes, "cpu_isa", lambda: "avx512")
    input, geometry = (8, weight[1] * groups, 56, 56), make_geometry(weight, 1, 0, 1, groups)
    problem = Problem.of(input, weight, geometry, torch.empty(0, dtype=dtype), channels_last)
    assert router.choose(result, problem, "auto") == engine
    assert router.choose(result, problem._replace(device=torch.device("mps")), "auto") == "aten"


@pytest.mark.parametrize(
    ("result", "input", "weight", "stride", "dtype", "channels_last", "engine"),
    [
        ("output", (1, 2048, 7, 7), (512, 2048, 1, 1), 1, F32, False, "aten"),
        ("output", (1, 2048, 7, 7), (512, 2048, 1, 1), 1, F32, True, "native"),
        ("output", (1, 2048, 7, 7), (512, 2048, 1, 1), 1, F64, False, "native"),
        ("output", (1, 384, 6, 6), (64, 384, 1, 1), 1, F64, False, "aten"),
        ("output", (64, 384, 1, 1), (64, 384, 1, 1), 1, F64, False, "native"),
        ("output", (1, 3, 224, 224), (768, 3, 16, 16), 16, F64, False, "native"),
        ("grad_input", (1, 3, 224, 224), (768, 3, 16, 16), 16, F64, False, "aten"),
        ("output", (16, 512, 14, 14), (512, 1, 3, 3), 2, F32, False, "aten"),
        ("grad_input", (16, 512, 14, 14), (512, 1, 3, 3), 2, F32, False, "native"),
        ("grad_input", (2, 512, 28, 28), (512, 16, 3, 3), 2, F32, True, "aten"),
        ("grad_input", (1, 512, 28, 28), (1024, 512, 1, 1), 2, F32, True, "aten"),
        ("grad_input", (8, 512, 28, 28), (1024, 512, 1, 1), 2, F32, True, "native"),
    ],
)
def test_cpu_routes_by_size(
    result, input, weight, stride, dtype, channels_last, engine, monkeypatch
):
    monkeypatch.setattr(cpu_routes, "cpu_isa", lambda: "avx512")
    geometry = make_geometry(weight, stride, 0, 1, input[1] // weight[1])
    problem = Problem.of(input, weight, geometry, torch.empty(0, dtype=dtype), channels_last)
    assert router.choose(result, problem, "auto") == engine


@pytest.mark.parametrize(
    ("input", "weight", "stride", "dtype", "engine"),
    [
        ((1, 1280, 8, 8), (1280, 1280, 1, 1), 1, F32, "staged"),
        ((1, 1280, 7, 7), (1280, 1280, 1, 1), 1, F32, "native"),
        ((8, 64, 56, 56), (256, 64, 1, 1), 1, F32, "native"),
        ((16, 128, 56, 56), (32, 128, 3, 3), 2, F32, "staged"),
        ((1, 384, 14, 14), (1536, 384, 1, 1), 1, F64, "staged"),
        ((4, 3, 224, 224), (768, 3, 16, 16), 16, F32, "staged"),
        ((2, 3, 224, 224), (1024, 3, 16, 16), 16, F64, "staged"),
        ((64, 3, 224, 224), (768, 3, 16, 16), 16, F64, "native"),  # Torch would unfold too much.
    ],
)
def test_only_avx2_leaves_long_sums_to_torch(input, weight, stride, dtype, engine, monkeypatch):
    geometry, like = make_geometry(weight, stride, 0, 1, 1), torch.empty(0, dtype=dtype)
    problem = Problem.of(input, weight, geometry, like, True)._replace(epilogue=("relu",))
    for isa, expected in ("avx2", engine), ("avx512", "native"):
        monkeypatch.setattr(cpu_routes, "cpu_isa", lambda isa=isa: isa)
        assert router.choose_fused(["output"], problem, "auto") == expected


@pytest.mark.parametrize(
    ("dilation", "engine"), [(2, "aten"), (12, "native"), (27, "native"), (28, "native")]
)
def test_cpu_routes_of_taps_that_read_padding(dilation, engine):
    weight = 256, 2048, 3, 3
    geometry = make_geometry(weight, 1, dilation, dilation, 1)
    problem = Problem.of((1, 2048, 28, 28), weight, geometry, torch.empty(0), True)
    assert router.choose("output", problem, "auto") == engine
    fused = router.choose_fused(["output"], problem._replace(epilogue=("relu",)), "auto")
    assert fused == "native"


@pytest.mark.parametrize(("mode", "engine"), [("zeros", "gram"), ("replicate", "native")])
def test_gram_matrices_multiply_no_zero_padding(mode, engine):
    weight = 512, 512, 3, 3
    geometry = make_geometry(weight, 1, 6, 6, 1, mode)
    problem = Problem.of((32, 512, 7, 7), weight, geometry, torch.empty(0), False)
    assert router.choose("norm", problem, "auto") == engine


def on_gpu(input, kernel, dtype=F32, inputs=1, multiplier=1, last=False, **steps):
    """The routes of a layer with `inputs` channels in a group, as its ops ask for them."""
    dims, groups = len(input) - 2, input[1] // inputs
    shape = input[1] * multiplier, inputs, *[kernel] * dims
    (x,) = on_fake_gpu(input, dtype=dtype, memory_format=memory_format(last, dims + 2))
    steps = {"stride": 1, "padding": kernel // 2, "dilation": 1, "groups": groups} | steps
    geometry = make_geometry(shape, **steps)
    w, dy = on_fake_gpu(shape, Problem.of(input, shape, geometry, x, last).output, dtype=dtype)
    with listening() as listener:
        _kernels.convolution(x, w, None, geometry, "auto", last)
        _kernels.grad_input(dy, w, None, input[2:], geometry, "auto", last)
        for sets in (1, input[0]):
            _kernels.grad_weight(dy, x, shape[2:], sets, geometry, "auto", last)
        _kernels.grad_weight_norm(dy, x, shape[2:], geometry, "auto")
    return listener.routes


MAP, ROWS = (64, 96, 56, 56), (64, 512, 512)
CUDA_ROUTES = [
    (MAP, 3, {}, "native", "half the time"),
    (MAP, 3, {"dtype": BF16}, "native", "half the time"),
    (MAP, 7, {"dtype": F16}, "native", "half the time"),
    (MAP, 7, {"padding_mode": "reflect"}, "native", "half the time"),
    ((4, 128, 56, 56), 31, {}, "native", "half the time"),
    ((64, 384, 14, 14), 3, {}, "native", "half the time"),
    (MAP, 3, {"inputs": 96}, "aten", "made for depthwise"),
    (MAP, 3, {"inputs": 4}, "aten", "made for depthwise"),
    (MAP, 7, {"last": True}, "aten", "cuDNN"),
    (MAP, 3, {"dtype": F16}, "aten", "cuDNN"),
    (MAP, 3, {"dtype": F64}, "aten", "not halve"),
    (MAP, 3, {"stride": 2}, "aten", "not halve"),
    (MAP, 3, {"stride": 2, "padding_mode": "reflect"}, "aten", "not halve"),
    (MAP, 9, {"padding_mode": "reflect"}, "aten", "not halve"),
    (MAP, 3, {"dilation": 6, "padding": 6}, "aten", "not halve"),
    (MAP, 3, {"multiplier": 2}, "aten", "not halve"),
    (MAP, 4, {}, "aten", "not halve"),
    (MAP, 1, {}, "aten", "not halve"),
    ((4, 54, 16, 28, 28), 3, {}, "aten", "not halve"),
    ((512, 768, 4, 4), 3, {}, "aten", "maps of this shape"),
    ((1, 96, 56, 56), 3, {}, "aten", "little work"),
    ((2, 4096, 14, 14), 7, {}, "aten", "little work"),
    ((4096, 96, 56, 56), 3, {}, "aten", "64-bit"),
    ((1, 2048, 2048), 3, {"dtype": BF16}, "native", "half the time"),
    (ROWS, 15, {}, "native", "half the time"),
    (ROWS, 4, {"padding": 3}, "native", "half the time"),
    (ROWS, 3, {"dilation": 16, "padding": 16}, "native", "half the time"),
    ((64, 16, 4096), 9, {"dtype": F16}, "native", "half the time"),
    (ROWS, 9, {"dtype": F16}, "aten", "cuDNN"),
    (ROWS, 3, {"dtype": F64}, "aten", "not halve"),
    (ROWS, 2, {}, "aten", "not halve"),
    (ROWS, 33, {}, "aten", "not halve"),
    (ROWS, 3, {"stride": 2}, "aten", "not halve"),
    (ROWS, 3, {"padding": 3}, "aten", "not halve"),
    (ROWS, 3, {"padding_mode": "reflect"}, "aten", "not halve"),
    (ROWS, 3, {"multiplier": 2}, "aten", "not halve"),
    (ROWS, 5, {"dilation": 2}, "aten", "not halve"),
    (ROWS, 3, {"dilation": 32, "padding": 32}, "aten", "rows this short"),
    ((512, 512, 383), 3, {}, "aten", "rows this short"),
    ((1, 2047, 2048), 3, {}, "aten", "little work"),
    ((1024, 1024, 2048), 3, {}, "aten", "64-bit"),
]


@pytest.mark.parametrize(("input", "kernel", "options", "engine", "reason"), CUDA_ROUTES)
def test_cuda_routes(input, kernel, options, engine, reason):
    routes = on_gpu(input, kernel, **options)
    for result in ("output", "grad_input", "grad_weight"):
        assert routes[result].engine == engine
        assert reason in routes[result].reason


@pytest.mark.parametrize(
    ("input", "kernel"), [((64, 768, 7, 7), 3), ((64, 96, 57, 57), 3), (ROWS, 17), (ROWS, 31)]
)
def test_cuda_routes_where_only_the_gradients_gain_enough(input, kernel):
    routes = on_gpu(input, kernel)
    engines = [routes[result].engine for result in ("output", "grad_input", "grad_weight")]
    assert engines == ["aten", "native", "native"]


@pytest.mark.parametrize(("inputs", "engine"), [(1, "native"), (64, "patches")])
def test_cuda_routes_of_what_torch_lacks(inputs, engine):
    routes = on_gpu((2, 64, 8, 8), 3, inputs=inputs, last=True)
    assert routes["per_sample"].engine == routes["norm"].engine == engine


def test_cuda_biases_are_summed_by_torch():
    assert _kernels._grad_bias(torch.device("cuda"), "auto") is _fallback.grad_bias


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
@pytest.mark.parametrize(
    ("batch", "groups", "last", "is_lowered"),
    [
        (64, 1, False, True),
        (64, 96, False, False),
        (1, 96, False, True),
        ("any", 1, False, True),
        ("any", 96, True, True),
        ("any", 96, False, False),
    ],
)
def test_cuda_layers_on_aten_are_lowered_without_a_guard(batch, groups, last, is_lowered):
    shapes = ShapeEnv()
    if batch == "any":
        batch = shapes.create_symintnode(shapes.create_symbol(4, ConstantSource("n")), hint=4)
    with FakeTensorMode(shape_env=shapes):
        x = torch.empty(batch, 96, 28, 28, device="cuda", memory_format=memory_format(last))
        w = torch.empty(96, 96 // groups, 3, 3, device="cuda")
        result = _ops.Convolution.lower(
            x, w, None, make_geometry(w.shape, 1, 1, 1, groups), "auto", last
        )
    assert (result is not None) == is_lowered
    # ATen's own convolution asks whether 32 bits can index it.
    assert all("2147483647" in str(guard.expr) for guard in shapes.guards)


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "routes.json"
    load_routes(None)


def test_a_gradient_that_never_ran_gets_no_route(path):
    model = convgrad.convert(torch.nn.Sequential(*(torch.nn.Conv2d(4, 4, 1) for _ in range(2))))

    def tuned(layers):
        with tune(path):
            layers(torch.randn(2, 4, 5, 5)).sum().backward()
        return [route["result"] for route in json.loads(path.read_text())["routes"]]

    assert tuned(model[0]) == ["grad_weight", "output"]
    assert tuned(model) == ["grad_input", "grad_weight", "output"]


@pytest.mark.filterwarnings("ignore:.*boxed arguments")
def test_a_compiled_layer_follows_the_routes_and_its_graph_tells_them_apart(path, monkeypatch):
    """Torch's disk cache is keyed by the graph that Dynamo traced."""
    layer, x = convgrad.Conv2d(8, 8, 3), torch.randn(2, 8, 9, 9, requires_grad=True)
    with tune(path):
        layer(x).sum().backward()
    file, traced, lowered = json.loads(path.read_text()), [], []
    lower = aot_autograd(fw_compiler=lambda graph, _: lowered.append(graph.code) or graph)

    def backend(graph, inputs):
        traced.append(graph.code)
        return lower(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    compiled(x)
    for engine in ("aten", "native"):
        routes = [route | {"engine": engine} for route in file["routes"]]
        path.write_text(json.dumps(file | {"routes": routes}))
        load_routes(path)
        compiled(x)
    assert "full" not in torch.export.export(layer, (x,), strict=True).graph_module.code
    load_routes(None)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.compiler.reset()
    compiled(x)
    assert ["convgrad.convolution" in code for code in lowered] == [True, False, True, True]
    assert len(set(traced)) == 4


def test_the_manual_of_tuning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        run_code_blocks(Path(__file__).parents[3] / "docs/tuning.md")
        assert convgrad.build_info()["routes_hash"]
    finally:
        load_routes(None)
        logging.getLogger("gradops").setLevel(logging.NOTSET)
