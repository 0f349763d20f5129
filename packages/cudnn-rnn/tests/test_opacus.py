"""Under Opacus, each sample's gradient is what a batch of that sample alone would give."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, TensorDataset

import cudnn_rnn

opacus = pytest.importorskip("opacus")
pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::UserWarning")]

TOKENS, LENGTHS = torch.arange(20).view(4, 5) % 7, torch.tensor([2, 5, 1, 4])


class Classifier(nn.Module):
    def __init__(self, cell, form, batch_first):
        super().__init__()
        cudnn_rnn.opacus.register()
        self.form, self.embedding, self.head = form, nn.Embedding(7, 3), nn.Linear(8, 2)
        self.rnn = getattr(cudnn_rnn, cell)(3, 4, 2, batch_first=batch_first, bidirectional=True)
        self.double()

    def forward(self, tokens, lengths):
        x, first = self.embedding(tokens), self.rnn.batch_first
        x = x if first else x.transpose(0, 1)
        if self.form == "packed":
            output = pad_packed_sequence(
                self.rnn(pack_padded_sequence(x, lengths, first, False))[0], first
            )[0]
        elif self.form == "twice":
            output = self.rnn(x, self.rnn(x)[1])[0]
        else:
            output, state = self.rnn(x, lengths=lengths)
        if self.form == "state":
            return self.head(
                (state[1] if self.rnn.mode == "LSTM" else state)[-2:].transpose(0, 1).flatten(1)
            )
        return self.head(output.sum(int(first)))


def sample_gradients(model):
    losses = [model(TOKENS[k : k + 1], LENGTHS[k : k + 1]).square().sum() for k in range(4)]
    grads = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
    return list(map(torch.stack, zip(*grads, strict=True)))


@pytest.mark.parametrize("form", ["lengths", "packed", "state", "twice"])
@pytest.mark.parametrize(
    ("cell", "batch_first"), [("LSTM", False), ("LSTM", True), ("GRU", False), ("RNN", True)]
)
def test_per_sample_gradients(form, cell, batch_first):
    model = Classifier(cell, form, batch_first)
    expected, reduction = sample_gradients(model), "mean" if batch_first else "sum"
    private = opacus.GradSampleModule(model, loss_reduction=reduction)
    getattr(private(TOKENS, LENGTHS).square().sum(1), reduction)().backward()
    torch.testing.assert_close([p.grad_sample for p in model.parameters()], expected)
    torch.testing.assert_close(
        [p.grad for p in model.parameters()], [getattr(g, reduction)(0) for g in expected]
    )
    assert private.to_standard_module().rnn._sampler is None


@pytest.mark.parametrize("mode", ["hooks", "ghost"])
def test_a_private_step_clips_each_sample(mode):
    model, labels = Classifier("LSTM", "packed", True), torch.tensor([0, 1, 1, 0])
    before, criterion = copy.deepcopy(model), nn.CrossEntropyLoss()
    losses = [
        criterion(before(TOKENS[k : k + 1], LENGTHS[k : k + 1]), labels[k : k + 1])
        for k in range(4)
    ]
    rows = torch.stack(
        [
            nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(before.parameters())))
            for loss in losses
        ]
    )
    clipped = rows * (0.1 / (rows.norm(dim=1, keepdim=True) + 1e-6)).clamp(max=1)

    private, optimiser, *rest = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 1),
        data_loader=DataLoader(TensorDataset(TOKENS), batch_size=4),
        criterion=criterion,
        noise_multiplier=0,
        max_grad_norm=0.1,
        grad_sample_mode=mode,
    )
    (rest[0] if mode == "ghost" else criterion)(private(TOKENS, LENGTHS), labels).backward()
    optimiser.step()
    old, new = (nn.utils.parameters_to_vector(each.parameters()) for each in (before, model))
    torch.testing.assert_close(old - new, clipped.mean(0))


def test_an_empty_batch_and_accumulation():
    model = Classifier("GRU", "lengths", True)
    private = opacus.GradSampleModule(model)
    private(TOKENS[:0], LENGTHS[:0]).sum().backward()
    assert model.rnn.weight_hh_l0.grad_sample.shape == (0, 12, 4)
    private(TOKENS, LENGTHS).sum().backward()
    assert [len(each) for each in model.rnn.weight_hh_l0.grad_sample] == [0, 4]


def test_inside_a_layer_that_opacus_takes_through_vmap():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.scale = (
                cudnn_rnn.GRU(3, 4, batch_first=True),
                nn.Parameter(torch.ones(4)),
            )

        def forward(self, x):
            return self.rnn(x)[0] * self.scale

    cudnn_rnn.opacus.register()
    model, x = Scaled(), torch.randn(2, 5, 3)
    expected = [torch.autograd.grad(model(own).sum(), model.rnn.weight_hh_l0)[0] for own in x]
    opacus.GradSampleModule(model, loss_reduction="sum")(x).sum().backward()
    torch.testing.assert_close(model.rnn.weight_hh_l0.grad_sample, torch.stack(expected))


def test_a_parameter_that_the_recurrence_does_not_use_is_refused():
    model = Classifier("RNN", "lengths", True)
    model.rnn.extra = nn.Linear(2, 2)
    with pytest.raises(NotImplementedError, match=r"extra\.weight is not a weight"):
        opacus.GradSampleModule(model)(TOKENS, LENGTHS)
