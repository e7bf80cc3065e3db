"""Bringing our losses into the backward pass of a loop that may not know of them."""

from typing import Any

import torch
from torch import Tensor

from tcpl_plugin.utils.errors import TcplError


class ExtraLoss:
    """tllib's loops have no slot for another loss, so ours rides on the outputs unless the loop takes it."""

    def __init__(self) -> None:
        self._offered: dict[object, Tensor] = {}
        self._ever_taken = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ExtraLoss, ()  # a graph cannot be copied

    def carrier(self, losses: dict[str, Tensor], begins_step: bool) -> Tensor | int:
        """A zero to add to the outputs. A backward pass through it minimises the losses at weight 1."""
        if begins_step and not self._ever_taken:  # the last step may have had no backward pass
            self._offered.clear()
        if not losses or not (loss := torch.stack(list(losses.values())).sum()).requires_grad:
            return 0
        kind, key = loss.device.type, object()
        in_fp16 = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16

        def weight(gradient: Tensor) -> Tensor:
            rides = self._offered.pop(key, None) is not None
            if rides and in_fp16:
                raise TcplError(
                    "A GradScaler would undo our unscaled losses. Add classifier.extra_loss() to your loss."
                )
            return torch.full_like(gradient, rides)

        self._offered[key], zero = loss, loss - loss.detach()
        zero.register_hook(weight)
        return zero

    def take(self, device: torch.device) -> Tensor:
        offered, self._offered, self._ever_taken = self._offered, {}, True
        return sum(offered.values(), torch.zeros((), device=device))
