"""The sliding window's geometry. csrc/window.h is its twin."""

from collections.abc import Sequence
from typing import NamedTuple

from gradops_utils.arguments import IntOrPair, Pair, pair

PadMode = int | str

MAX_SIDE = 2**30


class Window(NamedTuple):
    kernel_size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    pad_mode: str

    def taps(self) -> int:
        return self.kernel_size[0] * self.kernel_size[1]

    def centre(self) -> int:
        height, width = self.kernel_size
        return (height - 1) // 2 * width + (width - 1) // 2

    def output_size(self, size: Sequence[int]) -> Pair:
        """(Ho, Wo) for a map of (H, W)."""
        return self._output_length(size, 0), self._output_length(size, 1)

    def check_fits(self, size: Sequence[int]) -> None:
        for dim in (0, 1):
            padding, mode = self.padding[dim], self.pad_mode
            least = {"zeros": 0, "reflect": padding + 1, "replicate": 1, "circular": padding}[mode]
            if size[dim] < least:
                raise ValueError(
                    f"{mode} padding {self.padding} needs a {('height', 'width')[dim]} of at least "
                    f"{least}, but the input's map is {tuple(size)}"
                )
            if self._output_length(size, dim) < 1:
                raise ValueError(
                    f"kernel_size {self.kernel_size} with dilation {self.dilation} must fit the "
                    f"padded map, but the map is {tuple(size)} and padding is {self.padding}"
                )

    def _output_length(self, size: Sequence[int], dim: int) -> int:
        span = (self.kernel_size[dim] - 1) * self.dilation[dim] + 1
        return (size[dim] + 2 * self.padding[dim] - span) // self.stride[dim] + 1


def make_window(
    kernel_size: IntOrPair,
    stride: IntOrPair,
    padding: IntOrPair,
    dilation: IntOrPair,
    pad_mode: PadMode,
) -> Window:
    return Window(
        pair(kernel_size, "kernel_size", 1, MAX_SIDE),
        pair(stride, "stride", 1, MAX_SIDE),
        pair(padding, "padding", 0, MAX_SIDE),
        pair(dilation, "dilation", 1, MAX_SIDE),
        _pad_mode_name(pad_mode),
    )


def _pad_mode_name(pad_mode: PadMode) -> str:
    if isinstance(pad_mode, str):
        if pad_mode in ("zeros", "reflect", "replicate", "circular"):
            return pad_mode
    elif pad_mode == 0:
        return "zeros"
    elif pad_mode == 1:
        return "reflect"
    raise ValueError(
        "pad_mode must be 0 or 'zeros', 1 or 'reflect', 'replicate' or 'circular', "
        f"but is {pad_mode!r}"
    )
