"""A backbone, a head and a confidence: all that a finished run needs, and the card that describes it."""

from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.scaling import Scale
from tcpl_plugin.nn.head import Head, HeadOutput
from tcpl_plugin.utils import FORMAT
from tcpl_plugin.utils.devices import Precision
from tcpl_plugin.utils.features import Encoded, Features

MOST_KEYS = 4096
NEIGHBOURS = 8
BLANK_BELOW, CONTENT_ABOVE = 0.3, 0.6
"""Distances to the nearest blank or noise image, as shares of a typical image's: confidence is 0, and is whole."""


def distance_to(blanks: Tensor, pooled: Tensor) -> Tensor:
    """(B,). The squared distance from each unit feature to the nearest of `blanks`."""
    return (F.normalize(pooled, dim=1)[:, None] - blanks).square().sum(2).amin(1)


class Confidence(nn.Module):
    """What a run keeps of its target. Each group of tensors may be absent.

    Args:
        mean: (D,). With `axes` (D, W), embeds a unit feature.
        keys: (K, W). Embedded target images, and the source's class means.
        probabilities: (K, C + 1). The keys' soft labels. The last column is for an unknown class.
        sharpness: (). Turns cosines with the keys into the logits of their weights.
        blanks: (A, D). Unit features of blank and noise images.
        typical_distance: (). From a real image to the nearest of the `blanks`.
        centres: With `images`, `variance` and `freedom`, an `evaluation.confidence.Reference`.
    """

    NAMES = (
        *("mean", "axes", "keys", "probabilities", "sharpness"),
        *("blanks", "typical_distance"),
        *("centres", "images", "variance", "freedom"),
    )

    mean: Tensor
    axes: Tensor
    keys: Tensor | None
    probabilities: Tensor
    sharpness: Tensor
    blanks: Tensor | None
    typical_distance: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name in self.NAMES:
            self.register_buffer(name, tensors.get(name))

    def neighbours_labels(self, pooled: Tensor) -> Tensor | None:
        """(B, C + 1). The weighted mean of the nearest keys' soft labels."""
        if self.keys is None:
            return None
        embedded = F.normalize((F.normalize(pooled, dim=1) - self.mean) @ self.axes, dim=1)
        similarity, nearest = (embedded @ self.keys.T).topk(min(NEIGHBOURS, len(self.keys)))
        return ((self.sharpness * similarity).softmax(1)[..., None] * self.probabilities[nearest]).sum(1)

    def content(self, pooled: Tensor) -> Tensor:
        """(B,). From 0, for an image that the backbone sees as blank or noise, to 1."""
        if self.blanks is None:
            return torch.ones_like(pooled[:, 0])
        relative = distance_to(self.blanks, pooled) / self.typical_distance
        return ((relative - BLANK_BELOW) / (CONTENT_ABOVE - BLANK_BELOW)).clamp(0, 1)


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
        scores = self.head.scores(output)
        probabilities = self.head.probabilities(output)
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


class ModelCard(BaseModel):
    format: int = FORMAT
    classes: Classes
    preprocessing: Preprocessing
    backbone: str
    head: str
    head_options: dict[str, Any]
    blueprint: dict[str, Any] | None = None
    """The architecture of a Hugging Face backbone, or a note that the backbone is a user's own."""
    sample: list[list[float]] | None = None
    """What a user's own backbone made of a fixed image, to tell whether the code that opens the run is the same."""
    pooled_output: bool = False
    """Whether the head was trained on the backbone's own pooled output."""
    calibration: list[list[float]] | None = None
    """The linear classifier's isotonic calibration, if source images were held out for it."""
    unknown: bool = False
    """Whether it predicts that an image is of none of its classes."""
    labelled_target: list[int] = []
    """The images among the evidence's "source" that are labelled images of the target."""
    precision: Precision = "fp32"
    """What the backbone computed in during training. A frozen one that had fp32 has it on every processor."""
    scales: dict[str, Scale]
    """Those of the "source" and the "target"."""
