"""A backbone, a head and a calibration: all that a finished run needs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from tcpl_plugin.heads import Head
from tcpl_plugin.heads.base import HeadOutput
from tcpl_plugin.training.calibration import Calibration, tempered
from tcpl_plugin.utils.features import Encoded, Features


class Decision(NamedTuple):
    scores: Tensor
    """(B, C)."""
    labels: Tensor
    """(B,). The class with the highest score, or C for an image of no known class."""
    confidence: Tensor
    probabilities: Tensor
    """(B, C), or (B, C + 1) if the run knows of other classes."""


class Classifier(nn.Module):
    """`backbone` gives `Features` or bare maps. For inputs that are cached features already, it is the identity."""

    calibration: Calibration | None

    def __init__(
        self, backbone: nn.Module, head: Head, calibration: Calibration | None = None, unknown: bool = False
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.calibration, self.unknown = backbone, head, calibration, unknown

    def on(self, backbone: nn.Module) -> "Classifier":
        """The same head and calibration, behind another backbone."""
        return Classifier(backbone, self.head, self.calibration, self.unknown)

    def encode(self, inputs: Encoded) -> Features:
        return Features.of(getattr(self.backbone, "encode", self.backbone)(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """Class scores (B, C)."""
        return self.head.scores(self.head(self.encode(inputs)))

    def decide(self, encoded: Features, output: HeadOutput) -> Decision:
        """The scores alone choose among the classes. The calibration says how sure that is, and if it is none."""
        scores = self.head.scores(output)
        labels = scores.argmax(1)
        if self.calibration is None:
            return Decision(scores, labels, self.head.confidence(scores), self.head.probabilities(output))
        chances = self.calibration(encoded.pooled)
        chance, outside = chances.gather(1, labels[:, None])[:, 0], chances[:, -1]
        probabilities = tempered(scores, chance / (1 - outside).clamp(min=1e-6))
        if self.unknown:
            probabilities = torch.cat([probabilities * (1 - outside[:, None]), outside[:, None]], 1)
            labels = torch.where(outside >= probabilities.amax(1), scores.shape[1], labels)
        return Decision(scores, labels, probabilities.amax(1), probabilities)
