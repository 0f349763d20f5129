"""The modules, and `convert`."""

import abc
import copy
import io
import pickle
from functools import partial, update_wrapper
from pathlib import Path
from types import UnionType

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.utils import parametrize
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.nn.utils.parametrizations import weight_norm

import convgrad
from convgrad.modules import COUNTERPARTS
from support.frames import own_frames
from support.recorder import Recorder

pytestmark = pytest.mark.once

each_kind = pytest.mark.parametrize("stock", COUNTERPARTS, ids=lambda kind: kind.__name__)


class Labelled(nn.Conv2d):
    def __init__(self, label):
        super().__init__(2, 2, 3)
        self.label = label


class Doubled(nn.Conv2d):
    def forward(self, input):
        return 2 * super().forward(input)


class Standardised(nn.Conv2d):
    def _conv_forward(self, input, weight, bias):
        return super()._conv_forward(input, weight / weight.std(), bias)


class Helped(nn.Conv2d):
    def forward(self, input):
        return self.convolve(input).tanh()

    def convolve(self, input):
        return self._conv_forward(input, self.weight.square(), None) + self.bias.sum()


class Cropped(nn.ConvTranspose2d):
    def forward(self, x):
        return super().forward(x)[..., 1:]


class Unrelated(nn.Conv2d):
    def forward(self, input):
        return input * self.weight.sum()


def step(module, x, **options):
    x = x.detach().requires_grad_()
    y = module(x, **options)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])


def runs_on_convgrad(module, x):
    with Recorder("convgrad") as recorder:
        module(x)
    return bool(recorder.calls)


def needs_gradops(module):
    packages = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            packages.add(module.partition(".")[0])
            return super().find_class(module, name)

    Unpickler(io.BytesIO(pickle.dumps(module))).load()
    return bool(packages & {"convgrad", "gradops_utils"})


def copies(module):
    return copy.deepcopy(module), pickle.loads(pickle.dumps(module))


@each_kind
def test_a_module_is_torchs_with_an_engine(stock, device):
    options = {"stride": 2, "padding": 1, "dilation": 2, "groups": 2, "dtype": torch.float64}
    options |= (
        {"output_padding": 1} if "Transpose" in stock.__name__ else {"padding_mode": "reflect"}
    )
    theirs = stock(4, 6, 3, **options).to(device)
    torch.manual_seed(0)
    ours = COUNTERPARTS[stock](4, 6, 3, **options, engine="native").to(device)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert (type(ours), repr(ours)) == (stock, repr(theirs))

    blank = nn.utils.skip_init(COUNTERPARTS[stock], 4, 6, 3, **options, device=device)
    blank.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 4, *[5] * len(ours.kernel_size)).to(device).double()
    for module in (ours, blank, *copies(ours)):
        torch.testing.assert_close(step(module, x), step(theirs, x))
        assert runs_on_convgrad(module, x)
        assert isinstance(module, COUNTERPARTS[stock])
    assert [module.engine for module in copies(ours)] == ["native"] * 2


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_warm_layer_takes_few_frames(kind):
    layer, x = convgrad.convert(kind(4, 4, 3)), torch.randn(2, 4, 8, 8)
    forward, _ = own_frames(lambda: layer(x))
    assert len(forward) <= 17, forward


def test_a_transposed_module_takes_an_output_size():
    theirs, x = nn.ConvTranspose2d(2, 3, 3, stride=3).double(), torch.randn(2, 2, 4, 4).double()
    ours = convgrad.convert(copy.deepcopy(theirs))
    torch.testing.assert_close(
        *(step(module, x, output_size=(13, 14)) for module in (ours, theirs))
    )


def test_a_stored_model_still_opens():
    """It holds a converted subclass of torch's, with all parameters 1."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return Labelled if name == "Labelled" else super().find_class(module, name)

    with (Path(__file__).parent / "subclass-1.pickle").open("rb") as file:
        model = Unpickler(file).load()
    assert (type(model), model.engine, model.label) == (Labelled, "native", "old")
    assert model(torch.ones(1, 2, 3, 3)).flatten().tolist() == [19, 19]
    assert runs_on_convgrad(model, torch.ones(1, 2, 3, 3))


def test_convert_keeps_everything():
    shared = nn.Conv2d(4, 4, 3, padding=1)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding="same", padding_mode="circular"),
        nn.Sequential(shared, nn.Tanh(), shared),
        weight_norm(nn.ConvTranspose2d(4, 2, 2, stride=2)),
    ).double()
    calls = []
    shared.register_forward_hook(lambda *_: calls.append("forward"))
    shared.register_full_backward_hook(lambda *_: calls.append("backward"))
    x = torch.randn(2, 2, 5, 5).double()
    expected, hooked = step(model, x), calls[:]
    modules, parameters, keys = [*model.modules()], [*model.parameters()], [*model.state_dict()]

    assert convgrad.convert(model) is model
    calls.clear()
    torch.testing.assert_close(step(model, x), expected)
    assert calls == hooked
    assert [*model.modules()] == modules
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert [*model.state_dict()] == keys
    assert type(model[0]) is type(shared) is nn.Conv2d
    assert runs_on_convgrad(model[2], torch.zeros(1, 4, 2, 2).double())


def test_a_parametrization_outlives_convert_and_can_be_removed():
    layer, x = weight_norm(nn.Conv1d(2, 2, 3)), torch.randn(1, 2, 5)
    twin = copy.deepcopy(layer)
    convgrad.convert(layer)
    assert not runs_on_convgrad(twin, x)
    assert runs_on_convgrad(copy.deepcopy(layer), x)
    expected = twin(x)  # The two share a class, from which torch removes the weight's property.
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is nn.Conv1d
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("kind", [Doubled, Standardised, Helped, Cropped])
def test_a_subclass_that_ends_in_torchs_method_is_converted(kind):
    theirs, x = kind(2, 2, 3).double(), torch.randn(2, 2, 6, 6).double()
    ours = convgrad.convert(copy.deepcopy(theirs), engine="native")
    for layer in (ours, *copies(ours)):
        assert type(layer) is kind
        assert runs_on_convgrad(layer, x)
        torch.testing.assert_close(step(layer, x), step(theirs, x))
    torch.compiler.reset()
    compiled = torch.compile(nn.Sequential(ours), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(compiled, x), step(theirs, x))


def test_a_subclass_of_ours_stays_on_our_kernels():
    class Shifted(convgrad.ConvTranspose1d, abc.ABC):
        def forward(self, x):
            return super().forward(x) + 1

    layer = Shifted(2, 2, 3)
    with pytest.warns(convgrad.ConversionWarning, match=r"not reverted: the model \(Shifted\)$"):
        convgrad.revert(layer)
    for each in layer, copy.deepcopy(layer):
        assert type(each) is Shifted
        assert runs_on_convgrad(each, torch.randn(1, 2, 4))
    assert not isinstance(convgrad.ConvTranspose1d(2, 2, 3), Shifted)


def test_our_classes_instances_are_the_converted_layers():
    layer = nn.Conv2d(2, 2, 3)
    assert not isinstance(layer, convgrad.Conv2d)
    assert isinstance(weight_norm(convgrad.convert(layer)), convgrad.Conv2d)
    assert not isinstance(layer, convgrad.Conv1d)
    assert not isinstance(convgrad.revert(layer), convgrad.Conv2d)


@pytest.mark.parametrize(
    "kinds", [convgrad.Conv2d, (nn.Linear, convgrad.Conv2d), nn.Linear | convgrad.Conv2d], ids=str
)
def test_isinstance_compiles(kinds):
    if isinstance(kinds, UnionType) and torch.__version__ < "2.13":
        pytest.skip("Dynamo cannot read a union of any classes from a variable")

    class Asks(nn.Sequential):
        def forward(self, x):
            return x + isinstance(self[0], kinds)

    torch.compiler.reset()
    model, x = Asks(convgrad.Conv2d(2, 2, 3)), torch.zeros(())
    assert torch.export.export(model, (x,), strict=True).module()(x) == 1
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert compiled(x) == 1
    convgrad.revert(model)
    assert compiled(x) == 0


def test_the_report_says_why_a_layer_was_left_alone():
    model = nn.ModuleDict({name: nn.Conv2d(2, 2, 3) for name in ("plain", "engine", "stub")})
    model.update({"own": Unrelated(2, 2, 3), "up": nn.ConvTranspose2d(2, 2, 3)})
    model.engine.engine = "diesel"
    model.stub.forward = model.up.forward = lambda input: input
    assert "not been called" in convgrad.conversion_report(model).skipped["plain"]
    report = convgrad.conversion_report(convgrad.convert(model, engine="native"))
    assert report.converted == ["plain"]
    assert report.skipped == {
        "engine": "it has an attribute `engine` of its own",
        "stub": "its forward was replaced on the instance",
        "own": "its own forward does not call torch's",
        "up": "its forward was replaced on the instance; convert it before that",
    }
    assert model.engine.engine == "diesel"
    assert not hasattr(model.own, "engine")


@pytest.mark.parametrize(
    ("model", "message"),
    [(nn.Linear(2, 2), "no convolutions"), (Unrelated(2, 2, 3), "own forward")],
)
def test_converting_nothing_warns(model, message):
    with pytest.warns(convgrad.ConversionWarning, match=message) as caught:
        convgrad.convert(model)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d, convgrad.ConvTranspose2d, Cropped])
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda layer: layer._replicate_for_data_parallel()]
)
def test_a_copy_has_its_own_weight_stride_and_engine(kind, duplicate):
    layer, x = convgrad.convert(kind(2, 2, 3)).double(), torch.randn(1, 2, 7, 7).double()
    twin, expected = duplicate(duplicate(layer)), kind(2, 2, 3, stride=2).double()
    twin._parameters, twin.stride, layer.engine = expected._parameters, (2, 2), "broken"
    assert runs_on_convgrad(twin, x)
    torch.testing.assert_close(twin(x), expected(x))


def wrapped_forward(layer, *args):
    return layer._old_forward(*args) + 1


def wrap(layer):
    """As accelerate does."""
    layer._old_forward = layer.forward
    layer.forward = update_wrapper(partial(wrapped_forward, layer), layer.forward)
    return layer


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d, convgrad.ConvTranspose2d])
def test_a_wrapper_of_forward_outlives_convert_copies_and_revert(kind):
    layer, x = kind(2, 2, 3).double(), torch.randn(1, 2, 5, 5).double()
    expected = layer(x) + 1
    convgrad.convert(wrap(convgrad.convert(layer)), engine="native")
    for each in (layer, *copies(layer)):
        assert (runs_on_convgrad(each, x), each.engine) == (True, "native")
        torch.testing.assert_close(each(x), expected)
    convgrad.revert(layer)
    assert not runs_on_convgrad(layer, x)
    assert not needs_gradops(layer)
    torch.testing.assert_close(layer(x), expected)


def test_an_ordinary_layer_is_converted_under_a_wrapper():
    assert runs_on_convgrad(convgrad.convert(wrap(nn.Conv1d(2, 2, 3))), torch.randn(1, 2, 5))


def test_revert_gives_a_stock_model_with_the_same_parameters():
    def build(ours):
        return nn.Sequential(
            *(nn.Conv2d(2, 2, 3), nn.ConvTranspose2d(2, 2, 3), Cropped(2, 2, 3)),
            *(
                ours.Conv2d(2, 2, 1),
                parametrize.register_parametrization(
                    ours.ConvTranspose2d(2, 2, 1), "weight", nn.Tanh()
                ),
            ),
        ).double()

    stock, model, x = build(nn), convgrad.convert(build(convgrad)), torch.randn(1, 2, 5, 5).double()
    expected, parameters = step(model, x), [*model.parameters()]
    assert needs_gradops(model[0])
    assert convgrad.revert(model) is model
    assert not runs_on_convgrad(model, x)
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    torch.testing.assert_close(step(model, x), expected)
    for each in (model, stock):
        parametrize.remove_parametrizations(each[4], "weight")
    assert [(type(m), {*vars(m)}) for m in model] == [(type(m), {*vars(m)}) for m in stock]
    assert not needs_gradops(model)
    assert runs_on_convgrad(convgrad.convert(model), x)


def test_stored_layers_run_on_our_kernels_and_revert():
    case = torch.load(Path(__file__).parent / "stored-1.pt", weights_only=False)["layers"]
    model, (x,) = case["module"], case["inputs"]
    with Recorder("convgrad") as recorder:
        model(x)
    assert len(recorder.calls) == 3
    assert [*map(type, (model[0], *model[1]))] == [nn.Conv2d, nn.ConvTranspose2d, nn.Conv2d]
    assert not needs_gradops(convgrad.revert(model))
    torch.testing.assert_close(model(x), case["results"][0])


def test_a_plain_subclass_is_converted_and_stays_itself():
    layer, x = convgrad.convert(Labelled("stem"), engine="native"), torch.randn(1, 2, 4, 4)
    for module in (layer, *copies(layer)):
        assert isinstance(module, Labelled)
        assert (module.label, module.engine) == ("stem", "native")
        assert runs_on_convgrad(module, x)
        assert torch.equal(module(x), layer(x))


def test_a_lazy_module_stays_converted():
    layer, x = convgrad.convert(nn.LazyConv2d(4, 3), engine="torch"), torch.randn(1, 2, 4, 4)
    convgrad.convert(nn.Sequential(layer))
    assert runs_on_convgrad(layer, x)
    assert (type(layer), layer.engine) == (nn.Conv2d, "torch")
    assert nn.LazyConv2d.cls_to_become is nn.Conv2d


def test_converting_again_changes_only_an_engine_that_is_named():
    layer = convgrad.Conv1d(2, 2, 3, engine="torch")
    assert convgrad.convert(layer).engine == "torch"
    assert convgrad.convert(layer, engine="native").engine == "native"


def test_a_converted_model_compiles_whole():
    model = convgrad.convert(nn.Sequential(Labelled("a"), weight_norm(nn.ConvTranspose2d(2, 2, 3))))
    x = torch.randn(2, 2, 6, 6)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(compiled, x), step(model, x))


def test_converted_blocks_share_one_compiled_graph():
    def block():
        layers = nn.Conv2d(2, 2, 3), nn.ConvTranspose2d(2, 2, 3), Cropped(2, 2, 1)
        return convgrad.convert(nn.Sequential(*layers))

    def run(model):
        compiled = torch.compile(lambda x: model(x), fullgraph=True, backend=counter)
        torch.testing.assert_close(compiled(x), model(x))
        return counter.frame_count

    torch.compiler.reset()
    counter, x, borrower = CompileCounter(), torch.randn(2, 2, 6, 6), block()
    assert [run(block()) for _ in range(3)] == [1, 1, 1]
    borrower[1].forward = block()[1].forward
    assert run(borrower) == 2
    assert run(convgrad.revert(block())) == 3


def test_padding_that_was_edited_to_wrap_one_axis():
    theirs = nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular").double()
    theirs._reversed_padding_repeated_twice = (2, 1, 0, 0)
    ours, x = convgrad.convert(copy.deepcopy(theirs)), torch.randn(2, 2, 6, 6).double()
    torch.testing.assert_close(step(ours, x), step(theirs, x))
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), theirs(x))


def test_expanded_weights_still_give_per_sample_gradients():
    layer, x = convgrad.Conv2d(2, 3, 3), torch.randn(4, 2, 5, 5)
    call_for_per_sample_grads(layer)(x).sum().backward()
    expected = convgrad.per_sample_grad_weight(x, layer.weight.shape, torch.ones(4, 3, 3, 3))
    torch.testing.assert_close(layer.weight.grad_sample, expected)
