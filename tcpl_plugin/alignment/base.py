"""What every alignment offers, and the parts that several share."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from tcpl_plugin.heads.base import HeadOutput
from tcpl_plugin.options import Options


class AlignmentOptions(Options):
    trade_off: float = Field(default=1, ge=0)
    """Weight of the alignment loss."""


class Alignment(nn.Module):
    """A loss that draws the two domains together. Built as `Alignment(features_dim, num_classes, options)`."""

    options_type: ClassVar[type[AlignmentOptions]]

    def __init__(self, features_dim: int, num_classes: int, options: Any) -> None:
        super().__init__()
        self.options = options

    def forward(self, source: HeadOutput, target: HeadOutput) -> Tensor:
        """The unweighted loss, which every parameter minimises."""
        raise NotImplementedError


def certainty_weights(probabilities: Tensor) -> Tensor:
    """(B,) weights ∝ 1 + exp(-entropy), with mean 1 and no gradient. The 1e-5 is tllib's."""
    probabilities = probabilities.detach()
    weights = 1 + torch.exp((probabilities * (probabilities + 1e-5).log()).sum(1))
    return weights / weights.mean()
