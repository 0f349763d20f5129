"""Raises torch's own error when a compiled kernel could not allocate a tensor.

The stable ABI reduces that error to a status code, so `allocation_failed` of gradops/torch/check.h
can only say what it asked for. Asking again from Python has the allocator say why.
"""

import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch

_REQUEST = re.compile(r"A tensor of shape \(([\d, ]*)\) and (\d+)-byte elements on (\S+) could not")


def with_allocation_errors(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        try:
            return kernel(*args)
        except RuntimeError as error:
            if not (request := _REQUEST.search(str(error))):
                raise
        _ask_again(request)

    return run


def _ask_again(request: re.Match[str]) -> NoReturn:
    sizes, itemsize, device = request.groups()
    shape = [int(size) for size in sizes.split(",") if size]
    torch.empty(*shape, int(itemsize), dtype=torch.uint8, device=device)
    # It fits now that the kernel's other tensors have been freed, so memory was what it lacked.
    raise (RuntimeError if device == "cpu" else torch.OutOfMemoryError)(request.string)
