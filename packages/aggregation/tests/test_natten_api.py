"""NATTEN's conventions, arguments and layers, and neighborhood attention in torch's tools."""

import inspect
import math
import pickle

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.autograd import gradcheck, gradgradcheck
from torch.func import vmap
from torch.utils.flop_counter import FlopCounterMode

from aggregation import natten
from aggregation.natten import functional, reference
from support.accuracy import results
from support.recorder import Recorder
from support.torchscript import where_available

pytestmark = pytest.mark.once

LAYERS = (
    natten.NeighborhoodAttention1D,
    natten.NeighborhoodAttention2D,
    natten.NeighborhoodAttention3D,
)


@pytest.mark.parametrize("module", [natten, reference])
@pytest.mark.parametrize(
    ("geometry", "windows"),
    [
        ({"kernel_size": 3}, "012 012 123 234 345 456 456"),
        ({"kernel_size": 4}, "0123 0123 0123 1234 2345 3456 3456"),
        ({"kernel_size": 3, "dilation": 2}, "024 135 024 135 246 135 246"),
        ({"kernel_size": 3, "is_causal": True}, "0-- 01- 012 123 234 345 456"),
        ({"kernel_size": 2, "dilation": 3, "is_causal": True}, "0- 1- 2- 03 14 25 36"),
        ({"kernel_size": 3, "stride": 2}, "012 012 234 234 456 456 456"),
        ({"kernel_size": 3, "stride": 3}, "012 012 012 345 345 345 456"),
        ({"kernel_size": 4, "stride": 2}, "0123 0123 1234 1234 3456 3456 3456"),
        ({"kernel_size": 3, "stride": 2, "is_causal": True}, "0-- 01- 12- 123 34- 345 456"),
    ],
    ids=str,
)
def test_which_keys_a_query_sees(module, geometry, windows):
    key = torch.arange(7.0).view(1, 1, 7, 1)
    rows = module.na1d_qk(torch.ones_like(key), key, **geometry)[0, 0].tolist()
    assert [
        "".join("-" if k == -math.inf else str(int(k)) for k in row) for row in rows
    ] == windows.split()


@pytest.mark.parametrize("module", [natten, reference])
def test_the_order_of_taps_biases_and_heads(module):
    key = torch.arange(12.0).view(1, 1, 3, 4, 1)
    scores = module.na2d_qk(torch.ones_like(key), key, (2, 3), 1, torch.full((1, 1, 1, 1), 99.0))
    assert scores[0, 0, 2, 3].tolist() == [5, 6, 7, 9, 10, 11, 99]

    zeros = torch.zeros(1, 1, 7, 1)
    scores = module.na1d_qk(zeros, zeros, 3, 2, rpb=torch.arange(5.0)[None])
    assert scores[0, 0, ::2].tolist() == [[2, 3, 4], [1, 2, 3], [1, 2, 3], [0, 1, 2]]

    value = torch.tensor([5.0, 6.0]).view(1, 1, 2, 1)
    assert module.na1d(torch.ones(1, 1, 4, 1), value, value, 1).flatten().tolist() == [5, 5, 6, 6]


def test_signatures_are_nattens():
    def positional(function):
        found = inspect.signature(function).parameters.values()
        return " ".join(each.name for each in found if each.kind != each.KEYWORD_ONLY)

    expected = {
        "": "query key value kernel_size stride dilation is_causal rpb scale",
        "_qk": "query key kernel_size dilation additional_keys is_causal rpb",
        "_av": "attn value kernel_size dilation additional_values is_causal",
    }
    for rank, layer in enumerate(LAYERS, 1):
        assert {end: positional(getattr(natten, f"na{rank}d{end}")) for end in expected} == expected
        assert positional(layer) == (
            "embed_dim num_heads kernel_size stride dilation is_causal qkv_bias qk_scale proj_drop"
        )


@pytest.mark.parametrize("rank", [1, 2])
def test_the_oldest_spelling_is_the_fused_function(rank):
    query, key, value = torch.randn(3, 2, *[7] * rank, 2, 4)
    rpb = torch.randn(2, *[5] * rank)
    q, k, v = (each.movedim(-2, 1) for each in (query / 2, key, value))
    attn = getattr(natten, f"natten{rank}dqkrpb")(q, k, rpb, 3, 2).softmax(-1)
    torch.testing.assert_close(
        getattr(natten, f"natten{rank}dav")(attn, v, 3, 2).movedim(1, -2),
        getattr(natten, f"na{rank}d")(query, key, value, np.int64(3), 1, [2] * rank, None, rpb),
    )


def test_views_of_one_projection_are_all_that_is_read_and_kept():
    qkv, saved = torch.randn(2, 6, 7, 3, 2, 8, requires_grad=True), []
    views, grad = qkv.unbind(3), torch.randn(2, 6, 7, 2, 8)
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        torch.profiler.profile() as profile,
    ):
        torch.autograd.grad(natten.na2d(*views, 5), views, grad)
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in views]
    names = {event.name for event in profile.events()}
    assert "aten::empty" in names
    assert not names & {"aten::copy_", "aten::clone"}


X, HEADS_FIRST = torch.zeros(1, 6, 7, 4, 3), torch.zeros(1, 4, 6, 7, 3)
VALID = {
    "na2d": {"query": X, "key": X, "value": X},
    "na2d_qk": {"query": HEADS_FIRST, "key": HEADS_FIRST},
    "na2d_av": {"attn": torch.zeros(1, 4, 6, 7, 9), "value": HEADS_FIRST},
}


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("na2d", {"kernel_size": 7}, ValueError, r"must be at most the map's size.*\(6, 7\)"),
        ("na2d", {"dilation": (1, 3)}, ValueError, "times dilation"),
        ("na2d", {"kernel_size": 0}, ValueError, "kernel_size must be from 1"),
        ("na2d", {"kernel_size": (3, 3, 3)}, ValueError, "kernel_size must be an int or 2"),
        ("na2d", {"stride": 4}, ValueError, "stride must be at most kernel_size"),
        ("na2d", {"dilation": True}, TypeError, "dilation must be an int"),
        ("na2d", {"is_causal": 1}, TypeError, "is_causal must be a bool"),
        ("na2d", {"is_causal": (True,)}, ValueError, "is_causal must be a bool or 2"),
        ("na2d", {"scale": torch.ones(())}, TypeError, "scale must be a number"),
        ("na2d", {"key": X[:, :5]}, ValueError, r"key must have shape .* = \(1, 6, 7, 4, 3\)"),
        ("na2d", {"value": X[..., :2, :]}, ValueError, "value must have shape"),
        ("na2d", dict.fromkeys(("key", "value"), X[..., :3, :]), ValueError, "heads must divide"),
        ("na2d", dict.fromkeys(("query", "key"), X[..., :0]), ValueError, "dim must be at least 1"),
        ("na2d", {"rpb": torch.zeros(4, 3, 3)}, ValueError, r"rpb must .* = \(4, 5, 5\)"),
        ("na2d_qk", {"rpb": torch.zeros(4, 5, 5).half()}, TypeError, "rpb must be torch.float32"),
        ("na2d_qk", {"additional_keys": X[0]}, ValueError, "additional_keys must have shape"),
        ("na2d_av", {"kernel_size": 2}, ValueError, r"attn must .* = \(1, 4, 6, 7, 4\)"),
        ("na2d_av", {"additional_values": HEADS_FIRST[:, :, 0]}, ValueError, r"7, 16\), but"),
        ("na2d_av", {"value": HEADS_FIRST[:, :3]}, ValueError, "value's heads must divide"),
    ],
)
def test_errors(name, change, error, message):
    with pytest.raises(error, match=message):
        getattr(natten, name)(**VALID[name] | {"kernel_size": 3} | change)


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


GEOMETRY = [3], [2], [1], [True]
OPS = torch.ops.aggregation
DIRECT = {
    "scores": (
        lambda *t: OPS.neighborhood_scores(*t, *GEOMETRY, 7.0, torch.float64),
        [(2, 2, 4, 2), (2, 1, 4, 2), (2, 5)],
    ),
    "query": (lambda *t: OPS.neighborhood_query(*t, *GEOMETRY), [(2, 2, 4, 3), (2, 1, 4, 2)]),
    "key": (lambda *t: OPS.neighborhood_key(*t, 1, *GEOMETRY), [(2, 2, 4, 3), (2, 2, 4, 2)]),
    "bias": (lambda t: OPS.neighborhood_bias(t, *GEOMETRY, torch.float64), [(2, 2, 4, 3)]),
    "attention": (
        lambda *t: OPS.neighborhood_attention(*t, None, *GEOMETRY, 0.5),
        [(2, 4, 2, 2), (2, 4, 1, 2), (2, 4, 1, 1)],
    ),
}


@pytest.mark.parametrize("name", DIRECT)
def test_registered_ops_differentiate_and_vmap(name):
    op, shapes = DIRECT[name]
    assert gradcheck(op, doubles(*shapes), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(op, doubles(*shapes), check_fwd_over_rev=True, fast_mode=True)
    members = doubles(*((3, *shape) for shape in shapes))
    expected = torch.stack([op(*each) for each in zip(*members, strict=True)])
    torch.testing.assert_close(vmap(op)(*members), expected)


def test_composed_derivatives_of_a_query_with_no_keys_are_zero():
    inputs = doubles((1, 4, 2, 2), (1, 4, 2, 2), (1, 4, 2, 2), (2, 3))
    mask = torch.tensor([[0.0], [-math.inf]])

    def attend(query, key, value, rpb):
        return natten.na1d(query, key, value, 2, rpb=rpb + mask)

    assert gradcheck(attend, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(attend, inputs, fast_mode=True)


def test_a_float32_bias_stays_so_in_every_mode():
    query, rpb = torch.randn(2, 6, 2, 4).bfloat16(), torch.randn(2, 5, requires_grad=True)
    with Recorder("aggregation") as recorder, torch.autocast("cpu", torch.bfloat16):
        output = natten.na1d(query.float(), query, query, 3, rpb=rpb)
    assert recorder.calls[0][1][3].dtype == torch.float32
    grad = torch.randn_like(output)
    (composed,) = torch.autograd.grad(output, rpb, grad, create_graph=True)
    torch.testing.assert_close(composed, torch.autograd.grad(output, rpb, grad)[0])
    _, tangent = torch.func.jvp(
        lambda b: natten.na1d(query, query, query, 3, rpb=b), (rpb,), (rpb,)
    )
    assert tangent.dtype == torch.bfloat16


def test_autocast_rounds_a_sum_with_additional_values_once():
    attn, value = torch.ones(1, 1, 1, 2), torch.full((1, 1, 1, 1), -256.0)
    with torch.autocast("cpu", torch.bfloat16):
        output = natten.na1d_av(attn, value, 1, additional_values=0.5 - value)
        assert natten.na1d_qk(value, value, 1, additional_keys=value).dtype == torch.bfloat16
    assert (output.item(), output.dtype) == (0.5, torch.bfloat16)


def test_flops_are_counted_alike_fused_and_unfused():
    inputs = [torch.randn(2, 9, 3, dim) for dim in (4, 4, 6)]

    def unfused(*tensors):
        query, key, value = (each.movedim(2, 1) for each in tensors)
        return natten.na1d_av(natten.na1d_qk(query, key, 5), value, 5).movedim(1, 2)

    for attend in unfused, lambda *tensors: natten.na1d(*tensors, 5):
        with FlopCounterMode(display=False) as counter:
            results(attend, inputs, inputs[2])
        assert counter.get_total_flops() == 3 * 2 * (2 * 9 * 3) * 5 * (4 + 6)


def biased(layer, **options):
    module = layer(8, 2, 3, rel_pos_bias=True, **options)
    nn.init.normal_(module.rpb)
    return module


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_is_masked_attention_between_its_projections(layer):
    geometry = {"stride": 2, "dilation": (2, 1, 1)[: layer.rank], "is_causal": True}
    module = biased(layer, qk_scale=0.3, attn_drop=1e-30, **geometry)
    x = torch.randn(2, *(7, 4, 3)[: layer.rank], 8)
    query, key, value = (t.unflatten(-1, (2, 4)) for t in module.qkv(x).chunk(3, -1))
    output = reference.na2d(query, key, value, 3, rpb=module.rpb, scale=0.3, **geometry)
    for is_training, op in (True, "neighborhood_scores"), (False, "neighborhood_attention"):
        with Recorder("aggregation") as recorder:
            torch.testing.assert_close(
                module.train(is_training)(x), module.proj(output.flatten(-2))
            )
        assert recorder.calls[0][0].name() == f"aggregation::{op}"


def test_dropout_drops_weights_and_outputs():
    x = torch.randn(2, 5, 8)
    module = natten.NeighborhoodAttention1D(8, 2, 3, attn_drop=1.0)
    assert torch.equal(module(x), module.proj.bias.expand_as(x))
    assert not natten.NeighborhoodAttention1D(8, 2, 3, proj_drop=1.0)(x).any()


def test_a_layers_state():
    def shapes(module):
        return {name: tuple(each.shape) for name, each in module.state_dict().items()}

    plain = {"qkv.weight": (48, 16), "proj.weight": (16, 16), "proj.bias": (16,)}
    layer = natten.NeighborhoodAttention2D
    assert shapes(layer(embed_dim=16, num_heads=8, kernel_size=3, qkv_bias=False)) == plain
    module = layer(dim=16, num_heads=8, kernel_size=(7, 9), dilation=None, rel_pos_bias=True)
    assert shapes(module) == plain | {"qkv.bias": (48,), "rpb": (8, 13, 17)}
    assert module.rpb.std().item() == pytest.approx(0.02, rel=0.1)
    x = torch.randn(1, 7, 9, 16)
    assert torch.equal(pickle.loads(pickle.dumps(module))(x), module(x))
    with torch.device("meta"):
        assert biased(layer)(torch.empty(2, 4, 5, 8)).shape == (2, 4, 5, 8)


def test_a_layers_errors():
    layer = natten.NeighborhoodAttention2D
    with pytest.raises(ValueError, match="num_heads must divide embed_dim 8, but is 3"):
        layer(8, 3, 3)
    with pytest.raises(TypeError, match="needs embed_dim, num_heads and kernel_size"):
        layer(8, kernel_size=3)
    with pytest.raises(TypeError, match="both were given"):
        layer(8, 2, 3, dim=8)
    with pytest.raises(TypeError, match="dilation must be an int"):
        layer(8, 2, 3, 2, True)
    with pytest.raises(ValueError, match=r"x must have shape \(B, X, Y, embed_dim\)"):
        layer(8, 2, 3)(torch.zeros(1, 9, 8))


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = biased(natten.NeighborhoodAttention2D, stride=(1, 2), dilation=(2, 1))
        self.rpb = nn.Parameter(torch.randn(2, 3, 3))

    def forward(self, x):
        x = self.layer(x)
        query = torch.stack([x, x.cos()], 1)
        key, geometry = query[:, :1].sin(), {"kernel_size": 2, "is_causal": (True, False)}
        attn = natten.na2d_qk(query, key, additional_keys=key[:, :, 0], rpb=self.rpb, **geometry)
        return natten.na2d_av(attn.softmax(-1), key, additional_values=key[:, :, 1], **geometry)


SIZES = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)


def through_fx(model, x):
    traced = pickle.loads(pickle.dumps(fx.symbolic_trace(model)))
    targets = {node.target for node in traced.graph.nodes}
    assert {functional.na2d, functional.na2d_qk, functional.na2d_av} <= targets
    return traced


TOOLS = {
    "compile": lambda m, x: torch.compile(m, fullgraph=True, dynamic=True, backend="eager"),
    "export": lambda m, x: torch.export.export(m, (x,), dynamic_shapes=(SIZES,)).module(),
    "trace": lambda m, x: torch.jit.trace(m, x),
    "fx": through_fx,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tool", where_available(TOOLS))
def test_tools_keep_the_sizes_free(tool):
    model, example = Everything().eval(), torch.randn(2, 7, 5, 8)
    converted = TOOLS[tool](model, example)
    for x in example, torch.randn(3, 10, 6, 8):
        torch.testing.assert_close(converted(x), model(x))
