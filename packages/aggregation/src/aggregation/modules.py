"""The functions as layers. They hold geometry only, so a state_dict has nothing of theirs."""

from torch import Tensor, nn

from gradops_utils.arguments import IntOrPair

from ._window import PadMode, make_window
from .functional import aggregation, subtraction, subtraction2

__all__ = ["Aggregation", "Subtraction", "Subtraction2"]


class _Windowed(nn.Module):
    def __init__(
        self,
        kernel_size: IntOrPair = 3,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        pad_mode: PadMode = 1,
    ) -> None:
        super().__init__()
        make_window(kernel_size, stride, padding, dilation, pad_mode)  # Fails now, not at the call.
        self.kernel_size = kernel_size
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.pad_mode = pad_mode

    def _geometry(self) -> tuple[IntOrPair, IntOrPair, IntOrPair, IntOrPair, PadMode]:
        return self.kernel_size, self.stride, self.padding, self.dilation, self.pad_mode

    def extra_repr(self) -> str:
        layout = "kernel_size={}, stride={}, padding={}, dilation={}, pad_mode={!r}"
        return layout.format(*self._geometry())


class Aggregation(_Windowed):
    """`aggregation` with fixed geometry."""

    def forward(self, input: Tensor, weight: Tensor) -> Tensor:
        return aggregation(input, weight, *self._geometry())


class Subtraction(_Windowed):
    """`subtraction` with fixed geometry."""

    def forward(self, input: Tensor) -> Tensor:
        return subtraction(input, *self._geometry())


class Subtraction2(_Windowed):
    """`subtraction2` with fixed geometry."""

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return subtraction2(input1, input2, *self._geometry())
