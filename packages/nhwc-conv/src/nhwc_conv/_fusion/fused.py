"""The `forward` of a module in which something was fused."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from gradops_utils._torch_internals import map_tensors

from .._layer import as_nchw, as_nhwc
from .audit import Untraceable
from .conditions import Conditions
from .layout import layout_conditions
from .program import Program
from .report import FusionWarning

MODES = False, True
_TRACED = "_fused_programs", "_fused_layouts"


@dataclass
class Recipe:
    """What a pickle keeps of a module's programs. They are traced again when it is loaded."""

    engine: str
    inline: dict[bool, set[str]] = field(default_factory=dict)
    """By training mode: the submodules to trace into."""

    converts_layout: bool = False


class Fused:
    """Falls back on the module's own `forward` wherever a program's conditions do not hold."""

    _fused_recipe: Recipe | None = None
    _fused_programs: dict[bool, Program] | None = None
    _fused_layouts: dict[bool, Conditions] | None = None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        layout = (self._fused_layouts or {}).get(self.training)
        if (
            layout is None
            or kwargs
            or not any(map(_is_planar, args))
            or not layout.hold(self, args)
        ):
            return self._fused_forward(args, kwargs)
        args = tuple(as_nchw(as_nhwc(arg).contiguous()) if _is_planar(arg) else arg for arg in args)
        return map_tensors(_planar, self._fused_forward(args, kwargs))

    def _fused_forward(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        program = (self._fused_programs or {}).get(self.training)
        if program is not None and not kwargs and program.conditions.hold(self, args):
            return program(self, args)
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {name: value for name, value in state.items() if name not in _TRACED}

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        try:
            compile_programs(self)
        except Untraceable as error:
            message = f"A {type(self).__name__} can no longer be traced, and runs slower: {error}"
            warnings.warn(message, FusionWarning, stacklevel=2)


def compile_programs(module: nn.Module) -> None:
    recipe: Any = module._fused_recipe
    modes = {} if recipe is None else recipe.inline
    programs = {
        mode: Program(module, inline, mode, recipe.engine) for mode, inline in modes.items()
    }
    vars(module)["_fused_programs"] = programs
    if recipe is not None and recipe.converts_layout:
        vars(module)["_fused_layouts"] = {mode: layout_conditions(module, mode) for mode in MODES}


def _is_planar(arg: Any) -> bool:
    return isinstance(arg, Tensor) and arg.dim() == 4 and arg.stride(1) != 1


def _planar(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.dim() == 4 else tensor
