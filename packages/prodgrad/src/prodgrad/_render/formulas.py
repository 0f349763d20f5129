"""Compositing (csrc/render.h) and its first derivatives, composed of differentiable ops.

They give forward mode and every higher derivative, and serve devices without kernels.
"""

from typing import Any

import torch
from torch import Tensor

from gradops_utils import Gradients, Needs, Tensors

from .._recurrence.ops import recurrence
from .._recurrence.steps import Setup, Steps
from .._scan import wide_dtype

Optional = Tensor | None


class Rays:
    """The tensors are shaped as the op's."""

    def __init__(
        self, values: Optional, alphas: Tensor, deltas: Optional, offsets: Optional
    ) -> None:
        self._dtype, self._wide, self._offsets = alphas.dtype, wide_dtype(alphas), offsets
        self._steps = Steps(alphas, offsets, 1, False)
        self._values, self._densities, self._deltas = map(self._samples, (values, alphas, deltas))
        self._alphas, self._kept = self._densities, 1 - self._densities
        if deltas is not None:
            # Finite factors pass no light either, and their derivatives of zero meet no infinity.
            is_opaque = (self._densities * self._deltas).isposinf()
            self._densities = self._densities.masked_fill(is_opaque, 1e4)
            self._deltas = self._deltas.masked_fill(is_opaque, 1e4)
            exponent = -self._densities * self._deltas
            self._alphas, self._kept = -exponent.expm1(), exponent.exp()
        self._transmittances = self._carried(self._steps.is_first.to(self._wide).expand_as(alphas))
        self._weights = self._alphas * self._transmittances

    def results(self) -> Tensors:
        return self._narrowed(
            self._sums(self._weights[..., None] * self._values),
            self._sums(self._weights),
            self._weights,
        )

    def tangents(self, tangents: Tensors) -> Tensors:
        of_values, of_alphas, of_deltas = map(self._samples, tangents)
        moved = torch.zeros_like(self._alphas) if of_alphas is None else of_alphas
        if self._deltas is not None:
            moved = moved * self._kept * self._deltas
            if of_deltas is not None:
                moved = moved + of_deltas * self._kept * self._densities
        of_transmittances = self._carried(self._steps.before(-moved * self._transmittances))
        of_weights = moved * self._transmittances + self._alphas * of_transmittances
        terms = of_weights[..., None] * self._values
        if of_values is not None:
            terms = terms + self._weights[..., None] * of_values
        return self._narrowed(self._sums(terms), self._sums(of_weights), of_weights)

    def gradients(self, grads: Tensors, needs: Needs) -> Gradients:
        """Those of the values, the alphas and the deltas."""
        of_colours, of_opacity = (
            None if t is None else self._steps.spread(t.to(self._wide)) for t in grads[:2]
        )
        of_values = self._weights[..., None] * of_colours if needs[0] else None
        if not (needs[1] or needs[2]):
            return self._narrowed(of_values, None, None)
        upstream = torch.zeros_like(self._alphas) if grads[2] is None else self._samples(grads[2])
        if of_colours is not None:
            upstream = upstream + (of_colours * self._values).sum(-1)
        forcing = self._steps.after(-self._alphas * upstream)
        if of_opacity is not None:
            forcing = forcing + of_opacity.where(self._steps.is_last, 0)
        adjoints = recurrence(
            forcing, self._steps.after(self._kept), None, self._offsets, Setup(1.0, 1, True)
        )
        of_alphas, of_deltas = self._transmittances * (upstream + adjoints), None
        if self._deltas is not None:
            of_products = of_alphas * self._kept
            of_alphas, of_deltas = of_products * self._deltas, of_products * self._densities
        return self._narrowed(
            of_values, of_alphas if needs[1] else None, of_deltas if needs[2] else None
        )

    def _samples(self, tensor: Optional) -> Any:
        """Widens a tensor, and zeroes its samples that are in no ray."""
        if tensor is None:
            return None
        is_covered = self._steps.is_covered
        return tensor.to(self._wide).where(
            is_covered[:, None] if tensor.dim() == 3 else is_covered, 0
        )

    def _carried(self, forcing: Tensor) -> Tensor:
        """The recurrence of the transmittance."""
        return recurrence(
            forcing, self._steps.before(self._kept), None, self._offsets, Setup(1.0, 1, False)
        )

    def _sums(self, of_samples: Tensor) -> Tensor:
        if self._offsets is None:
            return of_samples.sum(1, keepdim=True)
        return self._steps.first(
            recurrence(of_samples, None, None, self._offsets, Setup(1.0, 1, True))
        )

    def _narrowed(self, *tensors: Optional) -> Tensors:
        return tuple(
            None if each is None else each.to(self._dtype).contiguous() for each in tensors
        )
