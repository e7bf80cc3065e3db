"""Bringing our losses into the backward pass of a loop that may not know of them."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tcpl_plugin.utils.errors import TcplError


@dataclass(eq=False)
class _Offer:
    loss: Tensor | None
    """None once the loop has taken it, or a backward pass has."""


class ExtraLoss:
    """tllib's loops have no slot for another loss, so ours is added to the outputs unless the loop takes it."""

    def __init__(self) -> None:
        self._offers: list[weakref.ref[_Offer]] = []  # each lives as long as the graph of its outputs
        self._latest: _Offer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ExtraLoss, ()  # a graph cannot be copied

    def carrier(self, loss: Tensor) -> Tensor:
        """A zero to add to the outputs. A backward pass through it minimises `loss` at weight 1."""
        kind = loss.device.type
        in_fp16 = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16
        offer = self._latest = _Offer(loss)
        self._offers = [*(earlier for earlier in self._offers if earlier()), weakref.ref(offer)]

        def weight(gradient: Tensor) -> Tensor:
            is_untaken, offer.loss = offer.loss is not None, None
            if is_untaken and in_fp16:
                raise TcplError(
                    "A GradScaler would undo our unscaled losses. Add classifier.extra_loss() to your loss."
                )
            return torch.full_like(gradient, is_untaken)

        zero = loss - loss.detach()
        zero.register_hook(weight)
        return zero

    def take(self) -> Tensor | int:
        """The sum of the losses that are on offer."""
        total: Tensor | int = 0
        for offer in (reference() for reference in self._offers):
            if offer is not None and offer.loss is not None:
                total, offer.loss = total + offer.loss, None
        return total
