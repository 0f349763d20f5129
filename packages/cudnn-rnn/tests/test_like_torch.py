"""Results and gradients against torch's own modules."""

import math

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import cudnn_rnn
from cudnn_rnn import _cuda
from support.accuracy import assert_normwise
from support.twins import KINDS, each_engine, each_kind, one_by_one, random_state, step, twins

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@each_engine
@each_kind
@pytest.mark.parametrize("form", ["dense", "batch first", "unbatched", "sorted", "unsorted"])
@pytest.mark.parametrize("is_plain", [False, True])
def test_every_form_of_input(engine, kind, form, is_plain, device):
    options = {"num_layers": 2, "bidirectional": True} if not is_plain else {"bias": False}
    ours, theirs = twins(kind, engine, device, batch_first=form != "dense", **options)
    x = torch.randn(3, 3, 4, dtype=torch.float64, device=device)
    if form.endswith("sorted"):
        lengths = [3, 2, 2] if form == "sorted" else [1, 3, 2]
        x = pack_padded_sequence(x, lengths, enforce_sorted=form == "sorted")
    x, batch = (x[0], ()) if form == "unbatched" else (x, (3,))
    state = None if is_plain else random_state(ours, *batch)
    torch.testing.assert_close(step(ours, ours, x, state), step(theirs, theirs, x, state))
    with torch.no_grad():
        torch.testing.assert_close(ours(x, state), theirs(x, state))


@each_engine
@pytest.mark.fuzz(24)
def test_random_layers(engine, rng, set_threads, monkeypatch, device):
    """Lengths in any order and with zeros, NaN in the padding, resets, and any thread count."""
    kind, has_resets = rng.choice(list(KINDS)), engine == "native" and rng.random() < 1 / 3
    sizes = {"inputs": rng.choice([1, 7, 33]), "hidden": rng.choice([4, 16, 17, 50])}
    options = {"num_layers": rng.randint(1, 2), "bias": rng.random() < 0.7}
    options["bidirectional"] = not has_resets and rng.random() < 0.5
    if kind == "projected":
        options["proj_size"] = rng.randrange(1, sizes["hidden"])
    ours, theirs = twins(kind, engine, device, **sizes, **options)
    steps, batch = rng.randint(1, 6), rng.randint(1, 5)
    lengths = torch.tensor([rng.randint(0, steps) for _ in range(batch)])
    resets = torch.rand(steps, batch, device=device) < 0.3 if has_resets else None
    x = torch.randn(steps, batch, sizes["inputs"], dtype=torch.float64, device=device)
    x[torch.arange(steps).unsqueeze(1) >= lengths] = math.nan
    state = random_state(ours, batch)

    expected = step(theirs, lambda x, s: one_by_one(theirs, x, s, lengths, resets), x, state)
    set_threads(rng.randint(1, 5))
    monkeypatch.setattr(_cuda, "_MOST_RESIDENT_BYTES", rng.choice([0, math.inf]))
    actual = step(ours, lambda x, s: ours(x, s, lengths=lengths, resets=resets), x, state)
    torch.testing.assert_close(actual, expected)
    ours.float()
    state = tuple(part.float() for part in state) if isinstance(state, tuple) else state.float()
    assert_normwise(
        step(ours, lambda x, s: ours(x, s, lengths=lengths, resets=resets), x.float(), state),
        expected,
    )


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("kind", "steps", "batch", "inputs", "hidden", "options"),
    [
        ("lstm", 3, 2, 3, 300, {}),  # Members split the units.
        ("lstm", 3, 2, 3, 131, {"bidirectional": True}),  # Too wide for a block's registers.
        ("relu", 2, 2, 3, 512, {}),
        ("projected", 3, 2, 3, 420, {"proj_size": 100, "bidirectional": True}),
        ("gru", 2, 1, 800, 270, {}),  # Sums of several passes.
        ("gru", 3, 210, 2, 20, {}),  # Several blocks of rows.
        ("tanh", 900, 2, 2, 17, {"bidirectional": True}),  # Several chunks of steps.
    ],
)
@pytest.mark.parametrize("threads", [1, 4])
def test_random_splits_of_the_work(
    kind, steps, batch, inputs, hidden, options, threads, set_threads, device
):
    ours, theirs = twins(kind, "native", device, inputs, hidden, **options)
    x = torch.randn(steps, batch, inputs, dtype=torch.float64, device=device)
    x = pack_padded_sequence(
        x, torch.randint(steps // 2, steps + 1, (batch,)), enforce_sorted=False
    )
    expected = step(theirs, theirs, x)
    set_threads(threads)
    torch.testing.assert_close(step(ours, ours, x), expected)
    assert_normwise(step(ours.float(), ours, x.float()), expected)


@pytest.mark.once
@each_kind
def test_inference_goes_a_window_of_steps_at_a_time(kind):
    ours, _ = twins(kind, hidden=64, bidirectional=True)
    x, lengths = torch.randn(700, 24, 4).double(), torch.randint(701, (24,))
    with torch.no_grad():
        windowed = ours(x, lengths=lengths)
    torch.testing.assert_close(windowed, ours(x, lengths=lengths), rtol=0, atol=0)


@pytest.mark.once
def test_accuracy_of_the_cpus_long_sums():
    """On CUDA they are ATen's."""
    ours, theirs = twins("tanh", "native", inputs=1, hidden=1, num_layers=2)
    x = torch.randn(1, 66_000, 1)
    theirs.load_state_dict(ours.float().state_dict())
    assert_normwise(step(ours, ours, x), step(theirs, theirs, x.double()))


@pytest.mark.once
def test_more_steps_than_cudnn_takes(device):
    ours, theirs = twins("gru", device=device, inputs=1, hidden=2)
    x = torch.randn(66_000, 1, 1, dtype=torch.float64, device=device, requires_grad=True)
    output = ours(x)[0]
    (grad,) = torch.autograd.grad(output[-1].sum(), x)
    tail = theirs(x[-300:], output[-301:-300].detach())[0]
    torch.testing.assert_close(output[-300:], tail)
    torch.testing.assert_close(grad[-300:], torch.autograd.grad(tail[-1].sum(), x)[0][-300:])


def test_resets_are_batch_first_or_unbatched_like_the_input(device):
    ours, theirs = twins("lstm", device=device, num_layers=2, batch_first=True)
    x, resets = torch.randn(6, 3, 4).to(ours.weight_ih_l0), torch.rand(6, 3) < 0.4
    state = random_state(ours, 3)
    expected = one_by_one(theirs, x, state, resets=resets)[0]
    torch.testing.assert_close(
        ours(x.transpose(0, 1), state, resets=resets.T)[0], expected.transpose(0, 1)
    )
    alone = ours(x[:, 0], (state[0][:, 0], state[1][:, 0]), resets=resets[:, 0], lengths=6)[0]
    torch.testing.assert_close(alone, expected[:, 0])


@each_engine
@each_kind
def test_nan_stays_in_its_sequence_and_out_of_padding(engine, kind, device):
    ours, _ = twins(kind, engine, device, num_layers=2)
    x = torch.randn(5, 3, 4, dtype=torch.float64, device=device)
    x[2, 0, 1] = math.nan
    output = ours(x.requires_grad_(), lengths=[5, 3, 0])[0]
    assert output[2:, 0].isnan().all()
    assert output[:2].isfinite().all()
    assert output[:, 1:].isfinite().all()
    grad = torch.where(output == 0, math.nan, 1.0) if kind != "relu" else torch.ones_like(output)
    (grad_input,) = torch.autograd.grad(output, x, grad.double())
    assert grad_input[:, 1:].isfinite().all()


@each_kind
def test_a_reset_stops_nan_in_both_directions(kind, device):
    ours, _ = twins(kind, "native", device)
    x, resets = torch.randn(4, 1, 4).to(ours.weight_ih_l0), torch.arange(4).view(4, 1) == 2
    assert (
        ours(x.index_fill(0, x.new_zeros(1).long(), math.nan), resets=resets)[0][2:]
        .isfinite()
        .all()
    )
    output = ours(x.requires_grad_(), resets=resets)[0]
    grad = torch.ones_like(output).index_fill(0, x.new_full((1,), 3).long(), math.nan)
    assert torch.autograd.grad(output, x, grad)[0][:2].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_accuracy_of_tanh_and_sigmoid(dtype, device):
    sizes = torch.logspace(-30, 3, 2000, dtype=torch.float64)
    x = torch.cat(
        [sizes, -sizes, torch.linspace(-20, 20, 4001), torch.tensor([math.inf, -math.inf])]
    )
    x, eps = x.to(device, dtype).view(1, -1, 1), torch.finfo(dtype).eps
    tanh, gate = (
        kind(1, 1, bias=False, engine="native").to(x) for kind in (cudnn_rnn.RNN, cudnn_rnn.GRU)
    )
    with torch.no_grad():
        tanh.weight_ih_l0.fill_(1)
        torch.testing.assert_close(tanh(x)[0].double(), x.double().tanh(), rtol=4 * eps, atol=0)
        # With n = 0 and h = 1, a GRU gives z.
        gate.weight_ih_l0.copy_(torch.tensor([[0], [1], [0]]))
        gate.weight_hh_l0.zero_()
        x = x.clamp(-80, 80)
        torch.testing.assert_close(
            gate(x, torch.ones_like(x))[0].double(), x.double().sigmoid(), rtol=4 * eps, atol=0
        )


@pytest.mark.once
def test_denormals_are_flushed_only_inside_the_kernels():
    ours, _ = twins("gru")
    x = torch.randn(600, 1, 4, requires_grad=True)
    (grad,) = torch.autograd.grad(ours.float()(x)[1].sum(), x)
    assert grad[-1].all()
    assert not ((grad != 0) & (grad.abs() < torch.finfo().tiny)).any()
    assert (torch.full((100_000,), 1e-39) * 2).all()


@each_engine
@pytest.mark.parametrize("kind", ["projected", "gru"])
def test_dropout_follows_the_seed(engine, kind, device):
    ours, theirs = twins(kind, engine, device, num_layers=3, dropout=0.4, batch_first=True)
    x = torch.randn(3, 6, 4, dtype=torch.float64, device=device)

    def seeded(module, seed):
        torch.manual_seed(seed)
        return step(module, module, x)

    # On a GPU, torch's masks are cuDNN's.
    torch.testing.assert_close(seeded(ours, 1), seeded(theirs if device == "cpu" else ours, 1))
    assert not torch.allclose(seeded(ours, 1)[0], seeded(ours, 2)[0])
    with torch.backends.cudnn.flags(enabled=False):
        expected = seeded(theirs.eval(), 1)
    torch.testing.assert_close(seeded(ours.eval(), 2), expected)


@pytest.mark.once
def test_complex_numbers_go_through_torch():
    ours, theirs = (module.to(torch.complex128) for module in twins("gru", num_layers=2))
    x = torch.randn(3, 2, 4, dtype=torch.complex128)
    torch.testing.assert_close(ours(x), theirs(x))
