"""Torch's checkpoints, initialisers and pruning on our layers, and what format 1 stored."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import nhwc_conv
from nhwc_conv import to_nchw, to_nhwc
from support.recorder import Recorder

pytestmark = pytest.mark.once

PLAIN = [("Conv2d", (4, 6, 3)), ("Conv2d", (1, 3, 1)), ("ConvTranspose2d", (4, 6, (2, 3)))]
AMBIGUOUS = [("Conv2d", (3, 64, 3)), ("ConvTranspose2d", (4, 2, 2))]
STORED = Path(__file__).with_name("layers-1.pt")


def assert_same_function(ours, theirs):
    x = torch.randn(2, theirs.in_channels, 5, 6)
    torch.testing.assert_close(to_nchw(ours(to_nhwc(x))), theirs(x))


def as_safetensors_keeps_it(state):
    return {key: tensor.contiguous().clone() for key, tensor in state.items()}


def load_as_told(model, state, origin):
    """Runs the line that the refusal gives for that origin, as often as it comes."""
    state = as_safetensors_keeps_it(state)
    while True:
        try:
            return model.load_state_dict(state)
        except RuntimeError as error:
            before = len(state)
            (line,) = re.findall(rf"From {origin}.*: (state_dict.*)", str(error))
            exec(line, {"state_dict": state, "torch": torch})
            assert len(state) > before


@pytest.mark.parametrize(("name", "args"), PLAIN)
def test_checkpoints_pass_both_ways(name, args):
    ours, theirs = getattr(nhwc_conv, name)(*args), getattr(nn, name)(*args)
    ours.load_state_dict(theirs.state_dict())
    assert_same_function(ours, theirs)
    ours.reset_parameters()
    theirs.load_state_dict(ours.state_dict())
    assert_same_function(ours, theirs)


@pytest.mark.parametrize(("name", "args"), AMBIGUOUS)
def test_a_shape_that_fits_both_orders_needs_a_mark(name, args):
    ours, theirs = getattr(nhwc_conv, name)(*args), getattr(nn, name)(*args)
    before = ours.weight.clone()
    with pytest.raises(RuntimeError, match="Say which"):
        ours.load_state_dict(theirs.state_dict(), strict=False)
    assert torch.equal(ours.weight, before)
    load_as_told(ours, theirs.state_dict(), "torch")
    assert_same_function(ours, theirs)

    for kind in name, f"{name}_NHWC":
        other = getattr(nhwc_conv, kind)(*args)
        other.load_state_dict(as_safetensors_keeps_it(ours.state_dict()))
        assert_same_function(other, theirs)
    ours.reset_parameters()
    assert theirs.load_state_dict(ours.state_dict(), strict=False).unexpected_keys == [
        "weight_is_nhwc"
    ]
    assert_same_function(ours, theirs)


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_initialisers_read_the_fans_as_in_torch(name):
    ours, theirs = getattr(nhwc_conv, name)(128, 64, 3), getattr(nn, name)(128, 64, 3)
    for initialise in nn.init.xavier_uniform_, lambda w: nn.init.kaiming_normal_(w, mode="fan_out"):
        deviations = [initialise(layer.weight).std().item() for layer in (ours, theirs)]
        assert deviations[0] == pytest.approx(deviations[1], rel=0.02)
    for layer in ours, theirs:
        nn.init.dirac_(layer.weight)
        nn.init.zeros_(layer.bias)
    assert_same_function(ours, theirs)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.4),
        lambda layer: prune.ln_structured(layer, "weight", 0.5, n=2, dim=1),
        lambda layer: parametrizations.weight_norm(layer, dim=1),
        lambda layer: nn.init.orthogonal_(layer.to(memory_format=torch.contiguous_format).weight),
    ],
)
def test_pruning_and_parametrizations_act_as_in_torch(change):
    theirs = nn.Conv2d(4, 6, 3)
    ours = nhwc_conv.Conv2d.from_torch(theirs)
    for layer in ours, theirs:
        torch.manual_seed(1)
        change(layer)
    assert_same_function(ours, theirs)


def test_a_call_copies_neither_the_weight_nor_its_gradient():
    layer = nhwc_conv.Conv2d(4, 6, 3)
    with Recorder("nhwc_conv") as recorder:
        y = layer(torch.randn(2, 5, 5, 4))
    weight = recorder.calls[0][1][1]
    assert (weight.data_ptr(), weight.is_contiguous()) == (layer.weight.data_ptr(), True)
    assert torch.autograd.grad(y.sum(), layer.weight)[0].stride() == layer.weight.stride()


def plain(suffix=""):
    conv, transposed = (getattr(nhwc_conv, name + suffix) for name in ("Conv2d", "ConvTranspose2d"))
    layers = conv(3, 4, 3, padding=1, activation="relu"), conv(4, 6, (3, 2), groups=2)
    return nn.Sequential(*layers, transposed(6, 2, 2, 2), conv(2, 3, 1))


def wrapped():
    model = nn.Sequential(*(nhwc_conv.Conv2d(*args) for args in [(3, 4, 3), (4, 5, 2), (5, 2, 2)]))
    prune.identity(model[0], "weight")
    parametrizations.spectral_norm(model[1])
    parametrizations.weight_norm(model[2])
    return model.eval()


@pytest.mark.parametrize("make", [plain, wrapped])
def test_a_state_dict_of_format_1_opens(make):
    stored, model = torch.load(STORED, weights_only=False), make()
    state, expected = stored[make.__name__]
    load_as_told(model, state, "nhwc-conv")
    torch.testing.assert_close(model(stored["x"]), expected)


def test_the_literal_classes_take_it_as_it_is():
    stored, model = torch.load(STORED, weights_only=False), plain("_NHWC")
    state, expected = stored["plain"]
    model.load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(model(stored["x"]), expected)


def test_a_pickle_of_format_1_keeps_its_weights_and_marks_them():
    stored, model = torch.load(STORED, weights_only=False), plain()
    old, x, expected = stored["pickle"], stored["x"], stored["plain"][1]
    assert old[1].weight.shape == (6, 3, 2, 2)
    model.load_state_dict(old.state_dict())
    torch.testing.assert_close([old(x), model(x)], [expected, expected])


def test_a_marked_layer_exports_and_starts_on_the_meta_device():
    model, x = plain(), torch.randn(2, 7, 6, 3)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    with torch.device("meta"):
        blank = plain()
    blank.load_state_dict(model.state_dict(), assign=True)
    torch.testing.assert_close(blank(x), model(x))


@pytest.mark.example
@pytest.mark.filterwarnings("ignore")
def test_opacus_may_not_replay_a_layer_without_its_residual():
    from opacus import GradSampleModule

    private, x = (
        GradSampleModule(nhwc_conv.Conv2d(2, 2, 1, activation="relu")),
        torch.ones(2, 1, 1, 2),
    )
    with pytest.raises(RuntimeError, match="without its residual"):
        private(x, residual=x)
