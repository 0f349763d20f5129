"""Fuses the convolutions of an ordinary torch model with the norms, adds and ReLUs behind them."""

import copy
import warnings
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from gradops_utils.conv.engines import Engine, check_engine

from ._fusion.classes import Pinned, mix_in
from ._fusion.fused import Fused, compile_programs
from ._fusion.planning import NOTHING_TO_FUSE, Plan
from ._fusion.report import FusionReport, FusionWarning

__all__ = ["FusionReport", "FusionWarning", "fuse"]

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model, *, engine: Engine = "auto") -> Model:
    """An equivalent model, in which each conv -> frozen norm -> add -> ReLU is one call.

    It has the classes, attributes and state_dict keys of `model`, and shares its Parameters and
    buffers. `model` is not changed. A batch norm in eval mode counts as frozen, and once fused it
    stays in eval mode, though its weight and bias still train.

    The result's `fusion_report` says what became of each convolution. So does a `FusionWarning`,
    if a module could not be traced, something cut a chain short, or nothing was fused.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")
    check_engine(engine)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("model has lazy parameters: call it once before fusing it")

    fused = copy.deepcopy(model, {id(shared): shared for shared in _to_share(model)})
    plan = Plan(fused, engine)
    for norm in plan.norms_to_pin:
        mix_in(Pinned, norm)
    for module, recipe in plan.recipes.items():
        mix_in(Fused, module)
        vars(module)["_fused_recipe"] = recipe
        compile_programs(module)

    report = vars(fused)["fusion_report"] = plan.report
    if report.untraced or not report.fused or set(report.unfused.values()) - {NOTHING_TO_FUSE}:
        warnings.warn(str(report), FusionWarning, stacklevel=2)
    return fused


def _to_share(model: nn.Module) -> list[Any]:
    """Its tensors, and its forward and backward hooks, which may belong to some recorder."""
    shared: list[Any] = [*model.parameters(), *model.buffers()]
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                shared.append(value)
            elif name.startswith(("_forward", "_backward")) and isinstance(value, dict):
                for hook in value.values():
                    parts = _parts_of(hook)
                    # One that is bound to a module must follow the copy.
                    is_bound = any(isinstance(part, nn.Module) for part in parts)
                    shared += (
                        [p for p in parts if not isinstance(p, nn.Module)] if is_bound else [hook]
                    )
    return shared


def _parts_of(hook: Any) -> list[Any]:
    if isinstance(hook, partial):
        return [*_parts_of(hook.func), *hook.args, *hook.keywords.values()]
    return [getattr(hook, "__self__", hook)]
