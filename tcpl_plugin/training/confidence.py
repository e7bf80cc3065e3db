"""How sure an answer is, whether an image is of no known class, and whether a batch is like the run's target.

Confidence ranks answers. No label has checked it, so it is not the probability of being right.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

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
        centres: With `images`, `variance` and `freedom`, an `evaluation.shift.Reference`.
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
