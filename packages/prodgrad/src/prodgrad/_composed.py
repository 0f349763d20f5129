"""`prod` and `cumprod` on torch's own, for the dtypes and subclasses that our ops do not serve."""

import torch
from torch import Tensor

from ._scan import Scan


def prod(input: Tensor, scan: Scan, dtype: torch.dtype | None) -> Tensor:
    if len(scan.dims) >= input.dim() and not scan.keepdim:
        return torch.prod(input, dtype=dtype)
    for dim in reversed(scan.dims):
        input = torch.prod(input, dim, scan.keepdim, dtype=dtype)
    return input


def cumprod(input: Tensor, scan: Scan, dtype: torch.dtype | None) -> Tensor:
    (dim,) = scan.dims
    input = input.flip(dim) if scan.reverse else input
    if scan.readout == "exclusive" and input.shape[dim] > 0:
        earlier = input.narrow(dim, 0, input.shape[dim] - 1)
        input = torch.cat([torch.ones_like(input.narrow(dim, 0, 1)), earlier], dim)
    output = torch.cumprod(input, dim, dtype=dtype)
    return output.flip(dim) if scan.reverse else output
