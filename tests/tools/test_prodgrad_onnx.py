"""prodgrad exports as standard operators, which onnxruntime runs at other sizes and values."""

from itertools import product

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from prodgrad import (
    composite,
    composite_densities,
    cumprod,
    leave_one_out,
    linear_scan,
    offsets_from_indices,
    prod,
    prod_backward,
    segment_cumprod,
    segment_linear_scan,
    segment_prod,
)

pytestmark = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])

FORMS = [{"exclusive": e, "reverse": r} for e, r in product([False, True], repeat=2)]


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return tuple(self.function(*tensors))


def export(function, examples, dynamo, folder):
    """The graph's operators, and a function that runs it. Every dimension is dynamic."""
    path, names = folder / "model.onnx", [f"input{k}" for k in range(len(examples))]
    if dynamo:
        shapes = tuple(dict.fromkeys(range(t.dim()), torch.export.Dim.DYNAMIC) for t in examples)
        sizes = {"dynamic_shapes": (shapes,)}
    else:
        axes = [{dim: f"size{k}{dim}" for dim in range(t.dim())} for k, t in enumerate(examples)]
        sizes = {"dynamic_axes": dict(zip(names, axes, strict=True))}
    torch.onnx.export(
        Calls(function).eval(), examples, path, input_names=names, dynamo=dynamo, **sizes
    )
    onnx.checker.check_model(path, full_check=True)
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*tensors):
        feed = {name: t.numpy() for name, t in zip(names, tensors, strict=True)}
        return [torch.as_tensor(output) for output in session.run(None, feed)]

    return {node.op_type for node in nodes}, run


def factors(*shape, dtype=torch.float32, special=(0.0, -0.0)):
    x = (torch.randn(shape, dtype=dtype) / 2).exp() * (torch.randint(2, shape) * 2 - 1)
    for value in special:
        x[torch.rand(shape) < 0.04] = value
    return x


def assert_agrees(run, function, *tensors):
    rtol = {torch.float64: 1e-13, torch.float16: 1e-3}.get(tensors[0].dtype, 2e-7)
    for k, pair in enumerate(zip(run(*tensors), function(*tensors), strict=True)):
        rtol_k = rtol if pair[1].is_floating_point() else 0
        torch.testing.assert_close(
            *pair, rtol=rtol_k, atol=0, equal_nan=True, msg=lambda text, k=k: f"output {k}: {text}"
        )


@pytest.mark.in_ci
def test_prod_is_a_reduce_prod(dynamo, tmp_path):
    def function(x):
        return prod(x), prod(x, 1), prod(x, -1, True), prod(x, (0, 2)), prod(x, keepdim=True)

    operators, run = export(function, (factors(2, 3, 4),), dynamo, tmp_path)
    assert "ReduceProd" in operators
    assert not operators & {"Log", "Exp"}
    for x in factors(5, 7, 3), factors(1, 1, 1), factors(3, 4, 2, special=()), factors(2, 0, 3):
        assert_agrees(run, function, x)
    assert_agrees(run, function, torch.tensor([[[1e30, 1e30, -1e-30], [1e30, 1e30, 0]]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_scans(dtype, dynamo, tmp_path):
    def function(x):
        return (
            *(cumprod(x, 1, **form) for form in FORMS),
            cumprod(x, -1),
            leave_one_out(x, 1),
            leave_one_out(x, (0, 2)),
            prod_backward(x[:, :, 0], x, 2),
            prod_backward(x[:1], x, 0, True),
        )

    _, run = export(function, (factors(2, 3, 4, dtype=dtype),), dynamo, tmp_path)
    for shape in (5, 9, 3), (1, 1, 1), (3, 70, 2), (2, 0, 3):
        for special in (), (0.0, -0.0), (0.0, torch.inf, -torch.inf, torch.nan):
            assert_agrees(run, function, factors(*shape, dtype=dtype, special=special))
    extremes = torch.tensor([1e30, -1e30, 1e-30, 1e-30, 0, 3], dtype=dtype)
    assert_agrees(run, function, extremes.view(1, 6, 1))


@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_segments(index, dynamo, tmp_path):
    def function(x, offsets):
        return segment_prod(x, offsets), *(segment_cumprod(x, offsets, **form) for form in FORMS)

    examples = factors(7, 2, dtype=torch.float64), torch.tensor([0, 2, 3, 7], dtype=index)
    _, run = export(function, examples, dynamo, tmp_path)
    for rows, offsets in [
        (30, [0, 0, 9, 10, 10, 10, 25, 30, 30]),
        (12, [3, 5, 9]),
        (5, [2]),
        (0, [0, 0]),
        (50000, range(0, 50001, 10)),
    ]:
        x = factors(rows, 3, dtype=torch.float64, special=(0.0, torch.inf, torch.nan)) * 100
        assert_agrees(run, function, x, torch.tensor(offsets, dtype=index))


def test_other_dtypes(dynamo, tmp_path):
    def function(x):
        return (
            prod(x, 1),
            cumprod(x, 1),
            cumprod(x != 0, 1, exclusive=True, reverse=True),
            cumprod(x[:, :3], 1, dtype=torch.float16),
            prod(x[:, :3], 1, dtype=torch.float32),
            cumprod(x[0, 0].float(), 0),
        )

    _, run = export(function, (torch.randint(9, (2, 5), dtype=torch.int32),), dynamo, tmp_path)
    x = torch.tensor([[3] * 33, [-1, 2] * 8 + [0] * 17, [-1] * 33], dtype=torch.int32)
    assert_agrees(run, function, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_linear_scans(dtype, dynamo, tmp_path):
    def function(a, b):
        return (
            linear_scan(a, b, 1),
            linear_scan(a[:1], b, -1, initial=a.sum(2).sign(), reverse=True),
            linear_scan(0.99, b, 0, initial=a.new_ones(())),
            linear_scan(a, b[:, :1], 2),
        )

    def draw(*shape):  # Positive terms do not cancel, so errors are relative to the results.
        return [factors(*shape, special=(0.0,)).abs().div(2).to(dtype) for _ in range(2)]

    operators, run = export(function, tuple(draw(2, 3, 4)), dynamo, tmp_path)
    assert "Scan" in operators
    for shape in (5, 9, 3), (1, 1, 1), (3, 70, 2), (2, 0, 3), (0, 2, 3):
        assert_agrees(run, function, *draw(*shape))


@pytest.mark.in_ci
def test_a_linear_scan_is_no_worse_than_the_loop(dynamo, tmp_path):
    def function(a, b):
        return [linear_scan(a, b, 0)]

    _, run = export(function, (torch.rand(3, requires_grad=True), torch.rand(3)), dynamo, tmp_path)
    for a, b, last in [
        ([2.0] * 100000, [0.0] * 100000, 0),
        ([2.0] * 5000, [1.0] + [-1.0] * 4999, 1),
        ([1, 2.0**100, 2.0**100, 2.0**-100, 2.0**-100], [3.0, 0, 0, 0, 0], 3),
        ([1, 1e30, 1e30, 0], [1e30, 0, 0, 7], 7),
        ([torch.inf, torch.nan], [0.0, 5], 5),
    ]:
        a, b = torch.tensor(a), torch.tensor(b)
        assert run(a, b)[0][-1] == last
        assert_agrees(run, function, a, b)


def test_a_complex_scan_is_refused(dynamo, tmp_path):
    with pytest.raises(RuntimeError, match="must be real to export"):
        export(lambda x: [linear_scan(0.5j, x, 0).abs()], (torch.rand(3),), dynamo, tmp_path)


RAGGED = [(30, [0, 0, 9, 10, 10, 10, 25, 30, 30]), (12, [3, 5, 9]), (5, [2]), (0, [0, 0])]


def test_segment_scans(dynamo, tmp_path):
    def function(a, b, offsets):
        initial = (offsets[1:, None] + 1).double()
        return (
            segment_linear_scan(a, b, offsets),
            segment_linear_scan(a, b, offsets, initial=initial),
            segment_linear_scan(0.99, b, offsets, initial=initial, reverse=True),
            segment_linear_scan(1, b[:, 0], offsets),
        )

    def draw(rows, channels):
        special = 0.0, torch.nan
        return [factors(rows, channels, dtype=torch.float64, special=special).abs() for _ in "ab"]

    examples = *draw(7, 2), torch.tensor([0, 2, 3, 7], dtype=torch.int32)
    _, run = export(function, examples, dynamo, tmp_path)
    for rows, offsets in RAGGED:
        assert_agrees(run, function, *draw(rows, 3), torch.tensor(offsets, dtype=torch.int32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_dense_compositing(dtype, dynamo, tmp_path):
    def function(values, alphas):
        return *composite(values, alphas), *composite_densities(values, alphas, 2 * alphas[:1])

    def draw(*shape):
        alphas = torch.rand(shape[:-1], dtype=dtype)
        return torch.rand(shape, dtype=dtype), alphas.masked_fill(alphas > 0.9, 1)

    _, run = export(function, draw(2, 5, 3), dynamo, tmp_path)
    for shape in (4, 9, 2), (1, 1, 1), (2, 0, 3), (0, 4, 3):
        assert_agrees(run, function, *draw(*shape))
    values, faint = draw(1, 50, 3)[0], torch.full((1, 50), 1e-9, dtype=dtype)
    assert run(values, faint)[1].item() == pytest.approx(5e-8)
    for alphas in faint, faint * 1000:
        assert_agrees(run, function, values, alphas)


def test_ragged_compositing(dynamo, tmp_path):
    def function(values, alphas, offsets):
        return (
            *composite(values, alphas, offsets),
            *composite_densities(values, alphas, values[:, 0], offsets),
            offsets_from_indices(offsets, values.shape[0] + 1),
            offsets_from_indices(offsets[:0], 2),
        )

    examples = torch.rand(7, 2), torch.rand(7), torch.tensor([0, 2, 3, 7])
    _, run = export(function, examples, dynamo, tmp_path)
    for rows, offsets in RAGGED:
        values, alphas = torch.rand(rows, 3), torch.rand(rows)
        values[:1], alphas[1:2], alphas[4:5] = torch.nan, torch.nan, 1
        assert_agrees(run, function, values, alphas, torch.tensor(offsets))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
