"""On the CPU, "auto" leaves a few calls to torch's op, and short ones pack no weights."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import cudnn_rnn
from cudnn_rnn import _cpu_routes
from gradops_utils import plans
from support.accuracy import assert_normwise
from support.recurrent import runs_ours
from support.twins import each_kind, map_state, random_state, step, tensors, twins

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture
def set_bfloat16(monkeypatch):
    """Says whether oneDNN multiplies bfloat16, whatever this processor is."""

    def set_to(is_taken):
        monkeypatch.setattr(_cpu_routes, "_takes_bfloat16", lambda: is_taken)
        plans.clear()

    yield set_to
    plans.clear()


@pytest.mark.once
@pytest.mark.parametrize(
    ("kind", "steps", "batch", "mode"),
    [
        ("lstm", 16, 8, torch.no_grad),
        ("lstm", 16, 8, nullcontext),
        ("gru", 1, 90, torch.no_grad),
        ("tanh", 1, 32, nullcontext),
    ],
)
def test_torch_takes_large_products_in_bfloat16(kind, steps, batch, mode, set_bfloat16):
    ours, theirs = (each.bfloat16() for each in twins(kind, inputs=256, hidden=256))
    x = torch.randn(steps, batch, 256).bfloat16()
    set_bfloat16(True)
    with mode():
        assert not runs_ours(ours, x)
        assert all(map(torch.equal, tensors(ours(x)), tensors(theirs(x))))
        assert runs_ours(ours, x[:, :1])
        assert runs_ours(ours, x, lengths=[steps] * batch)
        assert runs_ours(cudnn_rnn.convert(theirs, engine="native"), x)
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            assert runs_ours(ours, x)
        with torch.autocast("cpu", torch.bfloat16):
            assert not runs_ours(copy.deepcopy(ours).float(), x.float())
        set_bfloat16(False)
        assert runs_ours(ours, x)


@pytest.mark.once
def test_torch_takes_a_cells_large_products_in_bfloat16(set_bfloat16):
    cell, x = cudnn_rnn.convert(nn.GRUCell(256, 256)).bfloat16(), torch.randn(90, 256).bfloat16()
    with torch.no_grad():
        set_bfloat16(True)
        assert not runs_ours(cell, x)
        assert runs_ours(cell, x[:8])
        set_bfloat16(False)
        assert runs_ours(cell, x)


@pytest.mark.once
@pytest.mark.parametrize("kind", ["lstm", "gru", "relu"])
def test_torch_trains_a_small_stack_through_one_step(kind):
    ours, _ = twins(kind, num_layers=2)
    x = torch.randn(3, 2, 4).double()
    assert not runs_ours(ours, x[:1])
    assert runs_ours(ours, x)
    with torch.no_grad():
        assert runs_ours(ours, x[:1])
    with pytest.raises(ValueError, match="input must have shape"):
        ours(x[:1, :, :3])


@pytest.mark.once
@pytest.mark.parametrize(("hidden", "layers", "batch"), [(64, 3, 128), (384, 1, 1)])
@pytest.mark.parametrize("kind", ["gru", "tanh"])
def test_torch_trains_more_single_steps_if_they_have_no_gates(kind, hidden, layers, batch):
    ours, _ = twins(kind, inputs=8, hidden=hidden, num_layers=layers)
    assert runs_ours(ours, torch.randn(1, batch, 8).double()) == (kind == "gru")


@pytest.mark.once
@pytest.mark.parametrize("kind", ["lstm", "gru", "relu"])
@pytest.mark.parametrize("form", ["batched", "unbatched", "packed"])
@pytest.mark.parametrize("is_plain", [True, False])
def test_a_routed_call_is_torchs(kind, form, is_plain, monkeypatch, set_bfloat16):
    monkeypatch.setattr(_cpu_routes, "prefers_torch", lambda *_: True)
    set_bfloat16(False)
    options = {"num_layers": 3, "bidirectional": True, "batch_first": True, "dropout": 0.4}
    ours, theirs = twins(kind, bias=is_plain, **({} if is_plain else options))
    x, state = torch.randn(3, 3, 4).double(), random_state(ours, 3)
    if form == "packed":
        x = pack_padded_sequence(x, [1, 3, 2], enforce_sorted=False)
    elif form == "unbatched":
        x, state = x[0], map_state(lambda part: part[:, 0], state)
    assert not runs_ours(ours, x, state)
    results = []
    for module in (ours, theirs):
        torch.manual_seed(0)
        results.append(step(module, module, x, state))
    torch.testing.assert_close(*results)


@each_kind
@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("steps", "batch"), [(1, 1), (3, 7), (17, 2)])
@pytest.mark.parametrize("threads", [3])
def test_training_on_weights_in_place(kind, dtype, steps, batch, threads, set_threads):
    """Without a state, its gradient is skipped too."""
    options = {"proj_size": 129} if kind == "projected" else {}
    ours, theirs = twins(kind, "native", inputs=70, hidden=147, bidirectional=True, **options)
    theirs.load_state_dict(ours.to(dtype).state_dict())
    x, state = torch.randn(steps, batch, 70).to(dtype), random_state(ours, batch)
    set_threads(threads)
    for given, wide in ((state, map_state(torch.Tensor.double, state)), (None, None)):
        assert_normwise(step(ours, ours, x, given), step(theirs, theirs, x.double(), wide))
