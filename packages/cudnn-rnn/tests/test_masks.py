"""`resets` may be numbers. Only zeros and ones pass, whatever runs the layer."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import cudnn_rnn
from support.recurrent import schedule
from support.torchscript import where_available
from support.twins import random_state, step, twins

pytestmark = pytest.mark.filterwarnings("ignore")

X, FLAGS = torch.randn(5, 3, 4).double(), schedule(5, 3, "resets")["resets"]
DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8


def spoilt(value, dtype=torch.float32):
    mask = FLAGS.to(dtype)
    mask[3, 1] = value
    return mask


@pytest.mark.parametrize("dtype", DTYPES)
def test_numbers_act_as_flags(dtype, device):
    layer, _ = twins("lstm", device=device, num_layers=2)
    x, state = X.to(device), random_state(layer, 3)
    expected = step(layer, lambda x, s: layer(x, s, resets=FLAGS), x, state)
    for mask in (FLAGS.to(dtype), FLAGS.T.contiguous().to(device, dtype).T):
        actual = step(layer, lambda x, s, mask=mask: layer(x, s, resets=mask), x, state)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.once
@torch.no_grad()
def test_a_rollout_is_the_loop_that_multiplies_the_state():
    ours, theirs = twins("gru", batch_first=True)
    actual = expected = random_state(ours, 3)
    for x, starts in zip(X.unsqueeze(2), FLAGS.double().unsqueeze(2), strict=True):
        actual, expected = ours(x, actual, resets=starts)[1], theirs(x, expected * (1 - starts))[1]
        torch.testing.assert_close(actual, expected)


@pytest.mark.once
@pytest.mark.parametrize(
    "mask",
    [
        *(spoilt(value) for value in (0.5, -1, 2, math.nan, math.inf, 1e-30)),
        *(spoilt(1 - 1e-12, torch.float64), spoilt(256, torch.int64), spoilt(255, torch.uint8)),
    ],
)
def test_the_error_names_any_other_number(mask):
    layer, _ = twins("gru")
    layer(X, resets=FLAGS.to(mask.dtype))  # The plan is cached, and the values must not be.
    with pytest.raises(ValueError, match=f"only zeros and ones, but holds {mask[3, 1].item()}$"):
        layer(X, resets=mask)


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, resets):
        return self.layer(x, resets=resets)[0]


class Permutes(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return super().permute_hidden(hx, permutation)


class Passes(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Tagged(torch.Tensor):
    pass


def within(context):
    def run(model, x, resets):
        with context():
            return model(x, resets)

    return lambda model: lambda x, resets: run(model, x, resets)


def rerouted(model):
    layer = Permutes(4, 5).double()
    layer.load_state_dict(model.layer.state_dict())
    return Model(cudnn_rnn.convert(layer))


def private(model):
    opacus = pytest.importorskip("opacus")
    cudnn_rnn.opacus.register()
    return opacus.GradSampleModule(copy.deepcopy(model), batch_first=False)


def vmapped(model):
    def run(x, resets):
        return torch.vmap(lambda mask: model(x, mask))(torch.stack([FLAGS.float(), resets]))[1]

    return run


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


def exported(model, strict=False):
    return torch.export.export(model, (X, FLAGS.float()), strict=strict)


WAYS = {
    "no_grad": within(torch.no_grad),
    "inference_mode": within(torch.inference_mode),
    "a default device": within(lambda: torch.device("cpu")),
    "a function mode": within(Passes),
    "a tensor subclass": lambda m: (
        lambda x, r: m(x, r.as_subclass(Tagged)).as_subclass(torch.Tensor)
    ),
    "staged": lambda m: lambda x, r: cudnn_rnn.forward(m.layer, x, resets=r)[0],
    "a rerouted subclass": rerouted,
    "opacus": private,
    "jvp": lambda m: lambda x, r: torch.func.jvp(lambda x: m(x, r), (x,), (x,))[0],
    "vmap": vmapped,
    "fx": torch.fx.symbolic_trace,
    "compile": compiled,
    "compiled vmap": lambda m: compiled(vmapped(m)),
    "export": lambda m: exported(m).module(),
    "strict export": lambda m: exported(m, strict=True).module(),
    "decomposed": lambda m: exported(m).run_decompositions(cudnn_rnn.decompositions()).module(),
    "jit.trace": lambda m: torch.jit.trace(m, (X, FLAGS.float())),
}


@pytest.mark.once
@pytest.mark.parametrize("way", where_available(WAYS))
def test_a_fraction_is_never_taken_for_one(way):
    model = Model(twins("gru")[0])
    run = WAYS[way](model)
    torch.testing.assert_close(run(X, (~FLAGS).float()), model(X, ~FLAGS))
    for value in (0.5, math.nan):
        message = "out of bounds" if way == "jit.trace" else "resets must hold only zeros and ones"
        with pytest.raises(RuntimeError, match=message):
            run(X, spoilt(value))


@pytest.mark.once
def test_a_mask_on_the_meta_device():
    layer = twins("gru", device="meta")[0]
    assert layer(X.to("meta"), resets=FLAGS.float().to("meta"))[0].shape == (5, 3, 5)
