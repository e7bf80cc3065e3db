"""Bringing our losses into the backward pass of a loop that may not know of them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tcpl_plugin.utils.errors import TcplError


@dataclass
class _Ride:
    in_fp16: bool
    taken: bool = False


class _CarryLoss(torch.autograd.Function):
    """The logits unchanged; a backward pass through them also minimises `loss` at weight 1, unless it was taken."""

    @staticmethod
    def forward(context: Any, logits: Tensor, loss: Tensor, ride: _Ride) -> Tensor:
        context.ride = ride
        return logits.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:  # type: ignore[override]
        if context.ride.taken:
            return gradient, None, None
        if context.ride.in_fp16:
            raise TcplError("A GradScaler would undo our unscaled losses. Add classifier.extra_loss() to your loss.")
        return gradient, gradient.new_ones(()), None


class ExtraLoss:
    """tllib's loops have no slot for another loss, so ours rides on the logits until a loop takes it."""

    def __init__(self) -> None:
        self._offered: list[tuple[Tensor, _Ride]] = []
        self._ever_taken = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ExtraLoss, ()  # a graph cannot be copied

    def begin_step(self) -> None:
        if not self._ever_taken:
            self._offered.clear()

    def carried_by(self, logits: Tensor, losses: dict[str, Tensor]) -> Tensor:
        if not losses:
            return logits
        kind, loss = logits.device.type, torch.stack(list(losses.values())).sum()
        ride = _Ride(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16)
        self._offered.append((loss, ride))
        carrier = _CarryLoss.apply(logits, loss, ride)
        if carrier.requires_grad:
            carrier.register_hook(lambda _, offered=self._offered: offered.clear())
        return carrier

    def take(self, device: torch.device) -> Tensor:
        total, self._ever_taken = torch.zeros((), device=device), True
        while self._offered:
            loss, ride = self._offered.pop()
            total, ride.taken = total + loss, True
        return total
