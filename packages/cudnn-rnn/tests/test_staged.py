"""The tape gives what autograd does, in two stages, and says when it cannot."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from cudnn_rnn import GRU, backward_data, backward_weight, forward
from support.twins import each_engine, each_kind, map_state, random_state, tensors, twins

LENGTHS = [2, 4, 1]


def inputs_for(module, form):
    x = torch.randn(3, 4, 4).to(module.weight_ih_l0)
    x = pack_padded_sequence(x, LENGTHS, True, False) if form == "packed" else x
    return x, random_state(module, 3), {"lengths": [2, 4, 0]} if form == "lengths" else {}


def sample_losses(output, state):
    """Of a module that is batch first."""
    output = output if torch.is_tensor(output) else pad_packed_sequence(output, True)[0]
    return output.sin().sum((1, 2)) + sum(part.cos().sum((0, 2)) for part in tensors(state))


def gradients_of_results(output, state):
    grad = next(tensors(output)).cos()
    return grad if torch.is_tensor(output) else type(output)(grad, *output[1:]), map_state(
        lambda t: -t.sin(), state
    )


def assert_like_autograd(module, x, state, options):
    leaves, parameters = (
        [each.requires_grad_() for each in tensors(x, state)],
        dict(module.named_parameters()),
    )
    trained = {name: p for name, p in parameters.items() if p.requires_grad}
    torch.manual_seed(1)
    expected = module(x, state, **options)
    torch.manual_seed(1)
    *results, tape = forward(module, x, state, **options)
    assert not any(each.requires_grad for each in tensors(results))
    torch.testing.assert_close(tuple(results), expected)

    losses, given = sample_losses(*expected), gradients_of_results(*results)
    grads = list(tensors(backward_data(tape, *given)))
    torch.testing.assert_close(
        grads, list(torch.autograd.grad(losses.sum(), leaves, retain_graph=True))
    )
    for each in tensors(given):
        each.fill_(torch.nan)  # A pipeline reuses its buffers.
    samples = [
        torch.autograd.grad(loss, list(trained.values()), retain_graph=True) for loss in losses
    ]
    per_sample = dict(zip(trained, map(torch.stack, zip(*samples, strict=True)), strict=True))
    totals = {name: grad.sum(0) for name, grad in per_sample.items()}
    torch.testing.assert_close(backward_weight(tape), totals)
    torch.testing.assert_close(backward_weight(tape, per_sample=True), per_sample)
    torch.testing.assert_close(backward_weight(tape), totals)


@each_engine
@each_kind
@pytest.mark.parametrize(("form", "dropout"), [("dense", 0), ("packed", 0.3), ("lengths", 0)])
def test_the_stages_are_autograds(engine, kind, form, dropout, device):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": dropout}
    module, _ = twins(kind, engine, device, **options)
    assert_like_autograd(module, *inputs_for(module, form))


@each_kind
def test_the_stages_with_resets(kind, device):
    module, _ = twins(kind, device=device, num_layers=2, batch_first=True)
    x, state, _ = inputs_for(module, "dense")
    assert_like_autograd(module, x, state, {"resets": torch.rand(3, 4) < 0.4, "lengths": LENGTHS})


@pytest.mark.once
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda m: nn.utils.parametrizations.weight_norm(m, "weight_hh_l0"),
        lambda m: nn.utils.weight_norm(m, "weight_hh_l0").weight_hh_l0_g.data.mul_(2),
        lambda m: setattr(m, "weight_hh_l1", m.weight_hh_l0),
        lambda m: m.weight_ih_l0.requires_grad_(False),
    ],
    ids=["parametrized", "hooked", "tied", "frozen"],
)
def test_gradients_are_those_of_the_named_parameters(change):
    module, _ = twins("gru", num_layers=2, batch_first=True)
    change(module)
    assert_like_autograd(module, *inputs_for(module, "dense"))


@each_engine
def test_several_tapes_with_a_loss_on_the_state_alone(engine, device):
    module, _ = twins("lstm", engine, device)
    batches = [torch.randn(steps, 2, 4).to(module.weight_ih_l0) for steps in (3, 5)]
    runs = [forward(module, x) for x in batches]
    for _, (_, c), tape in reversed(runs):
        backward_data(tape, None, (None, torch.ones_like(c) * 2))
        backward_data(tape, None, (None, torch.ones_like(c)))
    for x, (*_, tape) in zip(batches, runs, strict=True):
        expected = torch.autograd.grad(module(x)[1][1].sum(), list(module.parameters()))
        torch.testing.assert_close(tuple(backward_weight(tape).values()), expected)


def test_unbatched_and_empty_input(device):
    module, _ = twins("gru", device=device)
    for shape, batch in [((3, 4), 1), ((3, 0, 4), 0), ((0, 2, 4), 2)]:
        output, state, tape = forward(module, torch.randn(shape).to(module.weight_ih_l0))
        assert [each.shape for each in backward_data(tape, output)] == [shape, state.shape]
        grad = backward_weight(tape, per_sample=True)["weight_hh_l0"]
        assert grad.shape == (batch, 15, 5)
        assert bool(grad.any()) == (shape == (3, 4))


def test_under_autocast_each_gradient_has_its_tensors_dtype(device):
    module, x = twins("lstm", device=device)[0].float(), torch.randn(3, 2, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        output, _, tape = forward(module, x)
    grads = [*tensors(backward_data(tape, output.float())), *backward_weight(tape).values()]
    assert (output.dtype, {grad.dtype for grad in grads}) == (torch.bfloat16, {torch.float32})


@pytest.mark.once
def test_misuse():
    (module, theirs), x = twins("lstm"), torch.randn(3, 2, 4).double()
    output, _, tape = forward(module, x)
    with pytest.raises(RuntimeError, match="needs backward_data"):
        backward_weight(tape)
    with pytest.raises(ValueError, match=r"grad_output must have shape \(3, 2, 5\)"):
        backward_data(tape, output[1:])
    with pytest.raises(ValueError, match=r"grad_c must have shape \(1, 2, 5\)"):
        backward_data(tape, output, (None, output))
    with pytest.raises(TypeError, match="must be the Tape"):
        backward_data(output, tape)
    with pytest.raises(TypeError, match=r"cudnn_rnn\.convert"):
        forward(theirs, x)
    with pytest.raises(ValueError, match=r"input must have shape \(T, B, 4\)"):
        forward(module, output)
    with pytest.raises(ValueError, match=r"h_0 must have shape \(1, 2, 5\)"):
        forward(module, x, (output, output))
    with torch.no_grad():
        tape = forward(module, x)[2]
    with pytest.raises(RuntimeError, match="made with gradients off"):
        backward_data(tape, output)

    output, _, tape = forward(module, pack_padded_sequence(x, [2, 3], enforce_sorted=False))
    with pytest.raises(ValueError, match="packed like the output"):
        backward_data(tape, pack_padded_sequence(torch.ones(3, 2, 5), [3, 2]))


@pytest.mark.once
def test_what_a_tape_could_not_follow_is_refused():
    module, x = twins("gru")[0], torch.randn(3, 2, 4).double()
    with (
        module.register_forward_hook(lambda m, args, result: (2 * result[0], result[1])),
        pytest.raises(TypeError, match="replaces its output"),
    ):
        forward(module, x)
    output, _, tape = forward(module.requires_grad_(False), x)
    module.requires_grad_()
    with pytest.raises(RuntimeError, match="has changed"):
        backward_data(tape, output)
    del module.weight_hh_l0
    module.weight_hh_l0 = torch.ones(5, 15).double().requires_grad_().T
    with pytest.raises(ValueError, match="not among the module's Parameters"):
        forward(module, x)


CHANGES = {
    "weight_ih_l0": lambda m, x, y: torch.optim.SGD(m.parameters(), 0.1).step(),
    "weight_hh_l0": lambda m, x, y: setattr(m, "weight_hh_l0", nn.Parameter(m.weight_hh_l0 + 1)),
    "bias_ih_l0": lambda m, x, y: setattr(m.bias_ih_l0, "data", m.bias_ih_l0 + 1),
    "bias_hh_l0": lambda m, x, y: torch.optim.Adam([m.bias_hh_l0], fused=True).step(),
    "the input": lambda m, x, y: x.add_(1),
    "the output": lambda m, x, y: y.add_(1),
}


@pytest.mark.once
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_since_the_forward_pass_is_an_error(name):
    module, x = twins("tanh")[0], torch.randn(3, 2, 4).double()
    module(x)[0].sum().backward()
    output, _, tape = forward(module, x)
    backward_data(tape, output)
    CHANGES[name](module, x, output)
    for stage in (backward_weight, lambda tape: backward_data(tape, output)):
        with pytest.raises(RuntimeError, match=f"^{name} has changed"):
            stage(tape)


@pytest.mark.once
def test_a_gradient_that_wraps_several_tensors():
    from torch.testing._internal.two_tensor import TwoTensor

    gru, x, given = GRU(3, 4), torch.randn(5, 2, 3), [torch.randn(5, 2, 4) for _ in range(2)]

    def gradients(grad_output):
        tape = forward(gru, x)[2]
        return [
            *backward_data(tape, grad_output),
            *backward_weight(tape).values(),
        ]

    both = gradients(TwoTensor(*given))
    torch.testing.assert_close([grad.a for grad in both], gradients(given[0]))
    torch.testing.assert_close([grad.b for grad in both], gradients(given[1]))
