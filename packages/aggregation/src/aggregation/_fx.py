"""`torch.fx` traces without shapes, so a call is recorded whole, and planned when it runs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function


def record(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    proxies = [each for each in args if isinstance(each, Proxy)]
    node: Tensor = handle_torch_function(function, proxies, *args, **kwargs)
    return node
