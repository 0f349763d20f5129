"""The engine that runs cuDNN's fused convolution. Without a GPU, stand-ins play ATen's two ops."""

import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import nhwc_conv
from gradops_utils import routes
from gradops_utils.conv import cuda_routes
from nhwc_conv import _kernels, _native, reference
from nhwc_conv._cudnn import Cudnn, DeclinedWarning
from support import layouts
from support.accuracy import results
from support.routes import listening, on_fake_gpu

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
GEOMETRY = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
SHAPES = {
    "x": (2, 9, 7, 16),
    "weight": (32, 3, 3, 8),
    "bias": (32,),
    "scale": (32,),
    "residual": (2, 5, 7, 32),
}
EPILOGUES = ["", "bias", "scale bias", "residual", "scale bias residual"]


@pytest.fixture(autouse=True)
def nondeterministic():
    """The suite runs in deterministic mode, where this engine is not offered."""
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    yield
    torch.use_deterministic_algorithms(before, warn_only=warn_only)


class PrefersCudnn(routes.Policy):
    def route(self, decision):
        return routes.Route("cudnn", "") if "cudnn" in decision.engines else decision.default


@contextmanager
def stand_ins(relu=torch.relu):
    """Routes CPU tensors as a GPU's. It yields the mock that both ops call."""

    def fused(x, weight, residual, alpha, bias, *steps):
        for tensor in x, weight, residual, bias:
            if tensor is not None:
                layout = torch.channels_last if tensor.dim() == 4 else torch.contiguous_format
                assert tensor.is_contiguous(memory_format=layout)
                assert (tensor.dtype, tensor.data_ptr() % 32) == (x.dtype, 0)
        z = F.conv2d(x.float(), weight.float(), None if bias is None else bias.float(), *steps)
        return relu(z if residual is None else z + alpha * residual).to(x.dtype)

    op = mock.Mock(side_effect=fused)
    with (
        mock.patch.object(torch, "cudnn_convolution_add_relu", op),
        mock.patch.object(
            torch, "cudnn_convolution_relu", lambda x, w, *rest: op(x, w, None, 0, *rest)
        ),
        mock.patch.object(_native.router, "_is_cuda", return_value=True),
        mock.patch.object(cuda_routes, "suits_fused_cudnn", return_value=True),
        mock.patch.object(routes, "policy", PrefersCudnn()),
    ):
        yield op


def operands(epilogue, dtype=F32, device="cpu", lay_out=layouts.contiguous):
    """Small integers, so that every engine's sums are exact, and its ReLU has the same zeros."""
    names = ["x", "weight", *epilogue.split()]
    return {name: lay_out(torch.randint(-1, 2, SHAPES[name]).to(device, dtype)) for name in names}


def assert_exact(tensors):
    def layer(function):
        options = GEOMETRY | {"activation": "relu"}
        return lambda *values: function(**dict(zip(tensors, values, strict=True)), **options)

    x = tensors["x"]
    grad = (torch.rand(SHAPES["residual"]) < 0.1).to(x)
    actual = results(layer(nhwc_conv.conv2d), tensors.values(), grad)
    wide = [tensor.double() for tensor in tensors.values()]
    expected = results(layer(reference.conv2d), wide, grad.double())
    assert actual[0].is_contiguous()
    torch.testing.assert_close(actual, [each.to(x.dtype) for each in expected], rtol=0, atol=1e-3)


def assert_keeps_non_finite_values(device, dtype=F32):
    for value in torch.nan, torch.inf:
        tensors = operands("bias residual", dtype, device)
        tensors["weight"].fill_(1)
        tensors["x"][1, 4, 3, 0] = value
        y = nhwc_conv.conv2d(**tensors, **GEOMETRY, activation="relu")
        assert not y[1, 2, 3, :16].isfinite().any()
        assert y[0].isfinite().all()


@pytest.mark.once
class TestWithoutGpu:
    @pytest.fixture
    def engines(self, monkeypatch):
        monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)

        def of(steps="scale bias relu", dtype=F32, padding=(1, 1, 1, 1), batch=2):
            (x,) = on_fake_gpu((batch, 8, 8, 16), dtype=dtype)
            setup = _kernels.Setup((1, 1), padding, (1, 1), 1, "auto", True)
            problem = _kernels.problem_of(x, x.shape, (16, 3, 3, 16), setup)
            problem = problem._replace(epilogue=tuple(steps.split()))
            with listening() as listener:
                for wanted in ["output"], ["grad_input"], ["grad_input", "grad_weight"]:
                    _kernels._engine(problem, setup, wanted)
            assert "cudnn" not in listener.engines.values()
            decisions = listener.decisions.items()
            return [result for result, decision in decisions if "cudnn" in decision.engines]

        return of

    @pytest.mark.parametrize(
        ("layer", "is_offered"),
        [
            ({}, True),
            ({"dtype": BF16}, True),
            ({"dtype": F16, "steps": "bias residual relu"}, True),
            ({"dtype": F16}, False),
            ({"dtype": torch.float64}, False),
            ({"steps": "scale bias residual"}, False),
            ({"padding": (1, 2, 1, 2)}, True),
            ({"padding": (1, 1, 2, 2)}, False),
            ({"batch": 2**21}, False),
        ],
    )
    def test_it_is_offered_only_where_it_is_right(self, layer, is_offered, engines):
        assert engines(**layer) == ["output"] * is_offered

    def test_it_needs_cudnn_and_is_not_deterministic(self, engines):
        for flags in {"enabled": False}, {"enabled": True, "deterministic": True}:
            with torch.backends.cudnn.flags(**flags):
                assert not engines()
        with mock.patch.object(torch.version, "hip", "7.0"):
            assert not engines()
        assert engines()
        torch.use_deterministic_algorithms(True)
        assert not engines()

    @pytest.mark.parametrize("lay_out", [layouts.contiguous, layouts.unaligned, layouts.stepped])
    @pytest.mark.parametrize("dtype", [F32, BF16])
    @pytest.mark.parametrize("epilogue", EPILOGUES)
    def test_results(self, epilogue, dtype, lay_out):
        tensors = operands(epilogue, dtype, lay_out=lay_out)
        with stand_ins() as op:
            assert_exact(tensors)
            op.reset_mock()
            assert_exact(tensors)
        assert op.call_count == 1  # It is probed only once.

    @pytest.mark.parametrize("epilogue", ["bias", "residual"])
    def test_the_real_ops_take_these_arguments(self, epilogue):
        """Only arguments that fit the schema get as far as the missing CPU kernel."""
        names = "cudnn_convolution_relu", "cudnn_convolution_add_relu"
        real = {name: getattr(torch, name) for name in names}
        with (
            stand_ins(),
            mock.patch.multiple(torch, **real),
            pytest.warns(DeclinedWarning, match="Could not run 'aten::cudnn_convolution_"),
        ):
            assert_exact(operands(epilogue))

    @pytest.mark.parametrize(
        ("fault", "relu"),
        [
            ("loses NaN", lambda z: torch.where(z > 0, z, 0)),
            ("loses infinities", lambda z: z.clamp(0, 65504)),
            ("reads unwritten memory", lambda z: z + torch.nan),
            ("failed .no engine", mock.Mock(side_effect=RuntimeError("no engine"))),
        ],
    )
    def test_a_faulty_kernel_is_not_trusted(self, fault, relu):
        with stand_ins(relu), pytest.warns(DeclinedWarning, match=fault):
            assert_keeps_non_finite_values("cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_on_a_gpu(dtype, gpu):
    """Whether or not this cuDNN passes the probe, the results must be right."""
    with (
        stand_ins() if gpu == "cpu" else mock.patch.object(routes, "policy", PrefersCudnn()),
        mock.patch.object(Cudnn, "conv2d", autospec=True, side_effect=Cudnn.conv2d) as engine,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("default", DeclinedWarning)
        for epilogue in EPILOGUES:
            assert_exact(operands(epilogue, dtype, gpu))
        assert_keeps_non_finite_values(gpu, dtype)
    assert engine.called
