"""A backbone, a head and a confidence: all that a finished run needs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from tcpl_plugin.nn.heads import Head
from tcpl_plugin.nn.heads.base import HeadOutput
from tcpl_plugin.training.confidence import Confidence
from tcpl_plugin.utils.features import Encoded, Features


class Decision(NamedTuple):
    scores: Tensor
    """(B, C)."""
    labels: Tensor
    """(B,). The class with the highest score, or C for an image of no known class."""
    confidence: Tensor
    """(B,), from 0 to 1. It ranks answers, and is no probability."""
    probabilities: Tensor
    """(B, C), or (B, C + 1) if the run knows of other classes. The head's softmax, which is not calibrated."""


class Classifier(nn.Module):
    """`backbone` gives `Features` or bare maps. For inputs that are cached features already, it is the identity."""

    confidence: Confidence | None

    def __init__(
        self, backbone: nn.Module, head: Head, confidence: Confidence | None = None, unknown: bool = False
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.confidence, self.unknown = backbone, head, confidence, unknown

    def on(self, backbone: nn.Module) -> "Classifier":
        """The same head and confidence, behind another backbone."""
        return Classifier(backbone, self.head, self.confidence, self.unknown)

    def encode(self, inputs: Encoded) -> Features:
        return Features.of(getattr(self.backbone, "encode", self.backbone)(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """Class scores (B, C)."""
        return self.head.scores(self.head(self.encode(inputs)))

    def decide(self, encoded: Features, output: HeadOutput) -> Decision:
        """The scores alone choose among the classes. Nearby target images say how sure that is, and if it is none."""
        scores, probabilities = self.head.scores(output), self.head.probabilities(output)
        labels, sure = scores.argmax(1), self.head.confidence(scores)
        nearby = None if self.confidence is None else self.confidence.neighbours_labels(encoded.pooled)
        if nearby is not None:
            sure, outside = nearby.gather(1, labels[:, None])[:, 0], nearby[:, -1]
            if self.unknown:
                # A class that the neighbours do not back is still as likely as any other.
                inside = torch.maximum(sure, (1 - outside) / scores.shape[1])
                known = probabilities / probabilities.amax(1, keepdim=True) * inside[:, None]
                probabilities = nn.functional.normalize(torch.cat([known, outside[:, None]], 1), p=1, dim=1)
                labels = torch.where(outside >= inside, scores.shape[1], labels)
                sure = torch.where(outside >= inside, outside, sure)
        if self.confidence is not None:
            sure = sure * self.confidence.content(encoded.pooled)
        return Decision(scores, labels, sure.clamp(max=1), probabilities)
