"""Holds a model under Opacus to a loop over its samples, and composes random ones."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

each_mode = pytest.mark.parametrize("mode", ["hooks", "ghost"])
REFUSAL = "Opacus could not clip each sample's gradient"
CLASSES, WIDTH = 3, 4


class Net(nn.Module):
    """Runs any function of itself and its arguments."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def parameter(*shape):
    return nn.Parameter(torch.rand(shape) + 0.5)


def make_private(model, mode, bound, size, reduction="mean", **options):
    from opacus import PrivacyEngine

    criterion = nn.CrossEntropyLoss(reduction=reduction)
    private, optimiser, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(torch.zeros(size)), batch_size=size),
        noise_multiplier=0,
        max_grad_norm=bound,
        loss_reduction=reduction,
        poisson_sampling=False,
        grad_sample_mode=mode,
        **options,
    )
    return private, optimiser, rest[0] if mode == "ghost" else criterion


def sample_gradients(model, run, labels):
    """A row for each sample. `run(model, samples)` gives the logits of a slice of the batch."""
    rows = []
    for k in range(len(labels)):
        model.zero_grad()
        F.cross_entropy(run(model, slice(k, k + 1)), labels[k : k + 1]).backward()
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
        rows.append(torch.cat([grad.flatten() for grad in grads]))
    return torch.stack(rows)


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def assert_clips_each_sample(model, mode, *batch, run=None, later=None, **options):
    """In two steps, between which `later(model)` runs. The tensors are batch-first."""
    run = run or (lambda model, samples: model(*(tensor[samples] for tensor in batch)))
    size, twin = len(batch[0]), copy.deepcopy(model.double())
    labels = torch.randint(CLASSES, (size,), device=batch[0].device)
    bound = sample_gradients(twin, run, labels).norm(dim=1).median().item()
    private, optimiser, criterion = make_private(model, mode, bound, size, **options)
    divisor = size if options.get("reduction", "mean") == "mean" else 1
    for _ in range(2):
        twin.load_state_dict(model.state_dict())
        rows, before = sample_gradients(twin, run, labels), weights(model)
        clipped = rows * (bound / (rows.norm(dim=1, keepdim=True) + 1e-6)).clamp(max=1)
        optimiser.zero_grad(set_to_none=True)
        criterion(run(private if callable(private) else model, slice(None)), labels).backward()
        optimiser.step()
        torch.testing.assert_close(before - weights(model), clipped.sum(0) / divisor)
        if later is not None:
            later(model)
            later(twin)


def assert_refused(cause, model, mode, *batch, **options):
    with pytest.raises(NotImplementedError, match=f"(?s){REFUSAL}.*{cause}"):
        assert_clips_each_sample(model, mode, *batch, **options)


# Stages of a random model. Each takes and gives (N, T, WIDTH), and is given each sample's length,
# in descending order. `m.layer` is a layer under test, and `m.use(layer, x, lengths)` calls one.


def _plain(m, x, lengths):
    return m.use(m.layer, x, lengths)


def _twice(m, x, lengths):
    return m.use(m.layer, _plain(m, x, lengths).tanh(), lengths)


def _tied(m, x, lengths):
    return m.use(m.twin, _plain(m, x, lengths).tanh(), lengths)


def _inside(m, x, lengths):
    return m.block(x)


def _inside_and_outside(m, x, lengths):
    return _plain(m, m.block(x), lengths)


def _extra_argument(m, x, lengths):
    return m.block(x, shift=m.linear(x))


def _shrinking(m, x, lengths):
    count = int((lengths > 2).sum())
    x = _plain(m, x, lengths)
    return torch.cat([_plain(m, x[:count], lengths[:count]), x[count:]]) if count else x


def _checkpointed(m, x, lengths):
    return checkpoint(lambda x: _plain(m, x.sin(), lengths).cos(), x, use_reentrant=False)


def _functional(m, x, lengths):
    return _plain(m, x, lengths) * next(m.layer.parameters()).sum().cos()


def _suffix(m, x, lengths):
    x, count = _plain(m, x, lengths), int((lengths > 2).sum())
    return torch.cat([x[:count], _plain(m, x[count:], lengths[count:])]) if count < len(x) else x


def _reversed(m, x, lengths):
    return _plain(m, x.flip(0), lengths.flip(0)).flip(0)


def _one_by_one(m, x, lengths):
    return torch.cat([_plain(m, *own) for own in zip(x.split(1), lengths.split(1), strict=True)])


def _prompted(m, x, lengths):
    return _plain(m, x + _plain(m, x.new_ones(1, *x.shape[1:]), lengths.new_tensor([1])), lengths)


def _scaled_block(m, x, shift=None):
    return m.use(m.layer, x if shift is None else x + shift, None) * m.scale


RIGHT = [
    *(_plain, _twice, _tied, _inside, _inside_and_outside),
    *(_extra_argument, _shrinking, _checkpointed),
]
DOUBTFUL = [_functional, _suffix, _reversed, _one_by_one, _prompted]


def _chain(m, x, lengths):
    x = m.first(x)
    for stage in m.stages:
        x = stage(x, lengths).tanh()
    return m.head(x.mean(1))


def assert_a_random_model_keeps_the_rule(rng, mode, make_layer, use):
    """It is clipped as a loop would clip it. Only if it has a doubtful stage may it be refused."""
    kinds = [
        rng.choice(RIGHT if rng.random() < 0.8 else DOUBTFUL) for _ in range(rng.randint(1, 3))
    ]
    stages = []
    for kind in kinds:
        is_shared = stages and rng.random() < 0.3
        layer = stages[0].layer if is_shared else make_layer()
        stage = Net(kind, layer=layer, use=use)
        if kind is _tied:
            stage.twin = copy.deepcopy(layer)
            name, shared = next(layer.named_parameters())
            setattr(stage.twin, name, shared)
        if kind in (_inside, _inside_and_outside, _extra_argument):
            stage.block = Net(_scaled_block, layer=layer, use=use, scale=parameter(WIDTH))
        if kind is _extra_argument:
            stage.linear = nn.Linear(WIDTH, WIDTH)
        stages.append(stage)
    ends = {"first": nn.Linear(2, WIDTH), "head": nn.Linear(WIDTH, CLASSES)}
    model = Net(_chain, stages=nn.ModuleList(stages), **ends)

    def freeze(model, seed):
        tensors = list(model.stages.parameters())
        tensors[seed % len(tensors)].requires_grad_(False)

    if rng.random() < 0.3:
        freeze(model, rng.getrandbits(8))
    size = rng.randint(1, 6)
    lengths = torch.tensor(sorted((rng.randint(1, 4) for _ in range(size)), reverse=True))
    options = {
        "reduction": rng.choice(["mean", "sum"]),
        "later": functools.partial(freeze, seed=rng.getrandbits(8)) if rng.random() < 0.5 else None,
    }
    try:
        assert_clips_each_sample(model, mode, torch.randn(size, 4, 2).double(), lengths, **options)
    except NotImplementedError as error:
        if not (REFUSAL in str(error) and set(kinds) & set(DOUBTFUL)):
            raise
