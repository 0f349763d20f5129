"""Fuses the convolutions of an ordinary torch model with the norms, adds and activations."""

from typing import TypeVar

import torch
from torch import nn

from gradops_utils.conv.engines import Engine, check_engine
from gradops_utils.conversion import check_model

from ._fusion.report import FusionReport, FusionWarning

__all__ = ["FusionReport", "FusionWarning", "fuse"]

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model, *, engine: Engine = "auto") -> Model:
    """The same model, with each conv -> norm -> add -> activation fused, in training too.

    It is an instance of `model`'s class, and the two share all their state: submodules, mode and
    hooks. Calling `model` still runs its own code. A norm in eval mode, or after `freeze_norms`, is
    folded into its convolution. Another's result is recomputed for the backward pass, and not kept.

    Dynamo captures it at the first call. After a call, `fusion_report` says what became of each
    convolution. If the first fused nothing, so does a `FusionWarning`.
    """
    from ._fusion.fused import make_fused  # It imports Dynamo, which takes a second.

    check_model(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            "model must run Python, but is TorchScript: fuse the module that it came from"
        )
    check_engine(engine)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("model has lazy parameters: call it once before fusing it")
    return make_fused(model, engine)
