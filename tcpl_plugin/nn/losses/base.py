"""What every loss term offers, and the parts that several share."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from tcpl_plugin.nn.heads.base import Step
from tcpl_plugin.utils.options import Options


class LossOptions(Options):
    trade_off: float = Field(default=1, ge=0)
    """Weight of the loss."""


class Loss(nn.Module):
    """A term of a step's loss. Write `forward(source, target)` for two `HeadOutput`s, or `loss` to see a whole `Step`.

    Args:
        features_dim: The width of the head's features.
        num_classes: How many classes there are.
        options: An `options_type`, whose fields become flags and recipe keys.

    Example:
        class Entropy(tcpl_plugin.Loss):
            def forward(self, source, target):
                return torch.special.entr(target.logits.softmax(1)).sum(1).mean()
    """

    options_type: ClassVar[type[Options]] = LossOptions
    needs: ClassVar[tuple[str, ...]] = ("source", "target")
    """The parts of a `Step` that are drawn for it: "source", "target" or "pseudo_labelled"."""

    def __init__(self, features_dim: int, num_classes: int, options: Any = None) -> None:
        super().__init__()
        self.options: Any = options or self.options_type()
        self.weight: float = getattr(self.options, "trade_off", 1)

    def prepare(self, target_size: int) -> None:
        """Called once before training. Register here any buffer that has a row for each of `Step.target_images`."""

    def loss(self, step: Step) -> Tensor:
        """Unweighted, and a scalar. Every parameter minimises it."""
        return self(step.source, step.target)


def certainty_weights(probabilities: Tensor) -> Tensor:
    """(B,) weights ∝ 1 + exp(-entropy), with mean 1 and no gradient. The 1e-5 is tllib's."""
    probabilities = probabilities.detach()
    weights = 1 + torch.exp((probabilities * (probabilities + 1e-5).log()).sum(1))
    return weights / weights.mean()
