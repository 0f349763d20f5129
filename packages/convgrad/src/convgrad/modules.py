"""Torch's convolution modules, converted from the start: same arguments, state and initialisation.

Each gives a layer of torch's exact type, which quantizers go by. It also takes a keyword `engine`,
and keeps that as an attribute that may be changed.
"""

from typing import Any

from torch import nn
from torch.types import Device

from gradops_utils.conv.engines import Engine, check_engine
from gradops_utils.conversion import DropIn, become_stock

from . import _layers

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class Convolution:
    """A mixin, so that each class's constructor ends in that of its torch namesake."""

    engine = "auto"

    # `device` is spelled out because torch.nn.utils.skip_init looks for it.
    def __init__(
        self: Any, *args: Any, device: Device = None, engine: Engine = "auto", **kwargs: Any
    ) -> None:
        check_engine(engine)
        super().__init__(*args, **kwargs, **({} if device is None else {"device": device}))
        self.engine = engine
        become_stock(self)
        _layers.install(self)

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        # Format 1 had the method and the default engine on the class.
        vars(self).setdefault("engine", self.engine)
        become_stock(self)
        if _layers.method_name(self) not in vars(self):
            _layers.install(self)


class Conv1d(Convolution, nn.Conv1d, metaclass=DropIn, stock=nn.Conv1d):
    """`torch.nn.Conv1d` on `convgrad.conv1d`."""


class Conv2d(Convolution, nn.Conv2d, metaclass=DropIn, stock=nn.Conv2d):
    """`torch.nn.Conv2d` on `convgrad.conv2d`."""


class Conv3d(Convolution, nn.Conv3d, metaclass=DropIn, stock=nn.Conv3d):
    """`torch.nn.Conv3d` on `convgrad.conv3d`."""


class ConvTranspose1d(Convolution, nn.ConvTranspose1d, metaclass=DropIn, stock=nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` on `convgrad.conv_transpose1d`."""


class ConvTranspose2d(Convolution, nn.ConvTranspose2d, metaclass=DropIn, stock=nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on `convgrad.conv_transpose2d`."""


class ConvTranspose3d(Convolution, nn.ConvTranspose3d, metaclass=DropIn, stock=nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` on `convgrad.conv_transpose3d`."""


COUNTERPARTS: dict[type, type] = {
    nn.Conv1d: Conv1d,
    nn.Conv2d: Conv2d,
    nn.Conv3d: Conv3d,
    nn.ConvTranspose1d: ConvTranspose1d,
    nn.ConvTranspose2d: ConvTranspose2d,
    nn.ConvTranspose3d: ConvTranspose3d,
}
