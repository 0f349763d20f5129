"""Tracers, modes and tensor subclasses take the functions, and the results stay exact."""

import io
import pickle
import warnings

import pytest
import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import prodgrad
from prodgrad import cumprod, prod
from support.torchscript import where_available

pytestmark = pytest.mark.once

DROP_INS = pytest.mark.parametrize("name", ["prod", "cumprod"])


class Products(nn.Module):
    def forward(self, x, offsets):
        return (
            prod(x),
            prod(x, x.dim() - 1, keepdim=True),
            prodgrad.prod(x, (0, 1), dtype=torch.float64),
            cumprod(x, 0),
            cumprod(x, dim=-1, exclusive=True, reverse=True),
            cumprod(x.detach(), 0, out=torch.empty_like(x)),
            prodgrad.leave_one_out(x, 0),
            prodgrad.prod_backward(x[0], x, 0),
            prodgrad.segment_prod(x, offsets),
            prodgrad.segment_cumprod(x, offsets, reverse=True),
        )


class ScansAndRays(nn.Module):
    def forward(self, x, offsets):
        gates, rays = x.flip(0), offsets.size(0) - 1
        colours, opacity, weights = prodgrad.composite(x, gates[:, 0], offsets)
        dense = prodgrad.composite_densities(x, gates[:, 0].abs(), x[0, 0].abs())
        return (
            prodgrad.linear_scan(gates, x, 0),
            prodgrad.linear_scan(0.99, x, dim=-1, initial=x[:, 0], reverse=True),
            prodgrad.linear_scan(x[0] * 0.5j, x, x.dim() - 2).abs(),
            prodgrad.segment_linear_scan(gates[:, :1], x, offsets, initial=x[:rays], reverse=True),
            prodgrad.segment_linear_scan(1, x, offsets),
            colours,
            opacity,
            weights,
            dense[0],
            dense[2],
            prodgrad.offsets_from_indices(offsets, x.size(0) + 1),
            prodgrad.offsets_from_indices(offsets, count=9),
        )


def hard():
    """Factors whose gradients torch gets wrong."""
    return torch.tensor([1e30, 1e30, 0, 1e-30, 1e-30], requires_grad=True)


def with_gradient(output, x):
    return output, output.requires_grad and torch.autograd.grad(output.sum(), x, retain_graph=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", where_available(["fx", "trace", "script"]))
@pytest.mark.parametrize("kind", [Products, ScansAndRays])
def test_a_traced_model_serves_other_sizes_and_dtypes(kind, tracer):
    model = kind()
    if tracer == "fx":
        traced = pickle.loads(pickle.dumps(fx.symbolic_trace(model)))
    elif tracer == "trace":
        traced = reloaded(torch.jit.trace(model, (torch.rand(3, 4), torch.tensor([0, 3]))))
    else:
        traced = reloaded(torch.jit.script(model))
    offsets = torch.tensor([0, 1, 5])
    # TorchScript optimises a graph after its first runs.
    for x in [hard()[:, None], torch.randn(6, 2, dtype=torch.float64, requires_grad=True)] * 2:
        for actual, expected in zip(traced(x, offsets), model(x, offsets), strict=True):
            assert_same(with_gradient(actual, x), with_gradient(expected, x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@DROP_INS
@pytest.mark.parametrize("tracer", where_available(["fx", "trace"]))
def test_tracers_take_every_spelling(name, tracer):
    def call(x):
        return getattr(prodgrad, name)(x, axis=x.size(0) - 2, dtype=float)

    x = torch.rand(3, 4)
    traced = fx.symbolic_trace(call) if tracer == "fx" else torch.jit.trace(call, x)
    assert_same((traced(x),), (call(x),))


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is torch.prod or func is torch.cumprod else result


@DROP_INS
@pytest.mark.parametrize("compiled", [False, True])
def test_modes_rewrite_torchs_function_and_the_product_stays_exact(name, compiled):
    function, x = getattr(prodgrad, name), hard()
    expected = with_gradient(function(x, 0) * 4, x)
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    with torch.device("cpu"), Doubling(), Doubling():
        output = function(x, 0)
    assert_same(with_gradient(output, x), expected)


def test_modes_survive_an_error_and_see_out():
    x = torch.tensor([2.0, 3])
    with Doubling():
        with pytest.raises(IndexError, match="dim must be from"):
            prod(x, 1)
        assert prod(x, 0, out=torch.empty(())) == 12
    assert prod(x) == 6
    assert torch.prod(hard()).isnan()


def test_a_mode_sees_the_ops_of_scans_and_rays():
    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(str(func))
            return func(*args, **(kwargs or {}))

    seen, model = set(), ScansAndRays()
    x, offsets = torch.rand(5, 2, requires_grad=True), torch.tensor([0, 1, 5])
    with Noting():
        outputs = model(x, offsets)
    assert {"prodgrad.recurrence.default", "prodgrad.render.default"} <= seen
    tagged = model(x.as_subclass(Tagged), offsets.as_subclass(Tagged))
    for actual, of_subclass, expected in zip(outputs, tagged, model(x, offsets), strict=True):
        assert_same(with_gradient(actual, x), with_gradient(expected, x))
        assert type(of_subclass) is Tagged
        assert_same(of_subclass.as_subclass(torch.Tensor), expected)


class Tagged(torch.Tensor):
    pass


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return -result if func is torch.prod or func is torch.cumprod else result


@DROP_INS
@pytest.mark.parametrize(("kind", "sign"), [(Tagged, 1), (Negating, -1)])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_subclass_keeps_its_type_and_its_rules(name, kind, sign, compiled):
    function, x = getattr(prodgrad, name), hard()
    expected = with_gradient(function(x, 0) * sign, x)
    if compiled:
        torch.compiler.reset()
        # Torch 2.13's AOTAutograd refuses such a subclass for every op that is not its own.
        function = torch.compile(function, fullgraph=True, backend="eager")
    output = function(x.as_subclass(kind), 0)
    assert type(output) is kind
    assert_same(with_gradient(output.as_subclass(torch.Tensor), x), expected)


class KnowsOnlyAten(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func.namespace != "aten":
            return NotImplemented
        return cls(func(*tree_map_only(cls, lambda t: t.inner, args), **(kwargs or {})))


def test_a_subclass_without_our_ops_gets_torchs():
    x = torch.randn(2, 3, 4)
    torch.testing.assert_close(prod(KnowsOnlyAten(x), (0, 2)).inner, prod(x, (0, 2)))
    form = {"exclusive": True, "reverse": True}
    torch.testing.assert_close(cumprod(KnowsOnlyAten(x), 1, **form).inner, cumprod(x, 1, **form))


def test_masked_and_jagged_tensors():
    x = torch.tensor([[2.0, 3], [5, 7]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Both are prototypes, and say so.
        masked = torch.masked.masked_tensor(x, x != 3)
        assert prod(masked, 1).get_data().tolist() == [2, 35]
        jagged = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    assert prod(jagged, 2).values().tolist() == [6, 35, 6]


def test_an_object_that_is_no_tensor_may_override():
    class Duck:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func, args[1:], kwargs

    assert prod(Duck(), 1, keepdim=True) == (torch.prod, (1,), {"keepdim": True})
