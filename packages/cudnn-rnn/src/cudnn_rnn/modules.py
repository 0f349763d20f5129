"""Subclasses of torch's recurrent layers, on our engines."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import nn
from torch.types import Device

from gradops_utils._torch_internals.tracers import script_within

from . import _forward
from ._routing import Engine, check_engine
from ._weight_list import forget_derived

__all__ = ["GRU", "LSTM", "RNN"]


class Recurrent(_forward.Constructed, nn.RNNBase):
    engine: Engine = "auto"

    _sampler: Any = None
    """Runs the module's calls while Opacus has hooks on the model, and is otherwise None."""

    forward = _forward.forward

    def __init__(self, *args: Any, engine: Engine, **factory: Any) -> None:
        check_engine(engine)
        super().__init__(*args, **factory)
        self.engine = engine
        self._become_a_leaf()

    def flatten_parameters(self) -> None:
        """Does nothing: no engine needs the weights in one buffer."""

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.engine == "auto" else f", engine={self.engine!r}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Format 1 stored no list of weights.
        listed = [state["_parameters"].get(name) for name in state["_flat_weights_names"]]
        super().__setstate__({"_flat_weights": listed, **state})  # type: ignore[no-untyped-call]
        self._become_a_leaf()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        forget_derived(self)
        return result

    def _become_a_leaf(self) -> None:
        """torch.fx keeps a module whole if it is from `torch.nn`, and asks the instance."""
        if type(self).forward is _forward.forward:
            vars(self)["__module__"] = nn.RNNBase.__module__


class LSTM(Recurrent, nn.LSTM):
    """`torch.nn.LSTM`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        engine: Engine = "auto",
    ) -> None:
        layers = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(*layers, proj_size, device=device, dtype=dtype, engine=engine)


class GRU(Recurrent, nn.GRU):
    """`torch.nn.GRU`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        engine: Engine = "auto",
    ) -> None:
        layers = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(*layers, device=device, dtype=dtype, engine=engine)


class RNN(Recurrent, nn.RNN):
    """`torch.nn.RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        engine: Engine = "auto",
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu', but is {nonlinearity!r}")
        sizes = input_size, hidden_size, num_layers
        options = nonlinearity, bias, batch_first, dropout, bidirectional
        super().__init__(*sizes, *options, device=device, dtype=dtype, engine=engine)


@contextmanager
def _as_stock(model: nn.Module) -> Iterator[None]:
    """TorchScript takes only torch's exact classes, and reads their lists of weights."""
    layers: list[Any] = [module for module in model.modules() if _forward.is_ours(module)]
    kinds = {layer: type(layer) for layer in layers if type(layer) in (LSTM, GRU, RNN)}
    for layer in layers:
        layer._update_flat_weights()
    try:
        for layer in kinds:
            layer.__class__ = _forward.STOCK[layer.mode]
        yield
    finally:
        for layer, kind in kinds.items():
            layer.__class__ = kind


script_within(_as_stock)
