"""Carrying the consensus on the target over to new images, as a confidence."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.labelers.graph import Embedding

MOST_KEYS = 4096
NEIGHBOURS, SHARPNESS = 8, 20
MOST_CONFIDENCE = 0.999


class Calibration(nn.Module):
    """Each class's chance of being true, and last that of none, as at the nearest of the images that were voted on."""

    mean: Tensor
    axes: Tensor
    keys: Tensor
    chances: Tensor

    def __init__(self, mean: Tensor, axes: Tensor, keys: Tensor, chances: Tensor) -> None:
        super().__init__()
        for name, value in {"mean": mean, "axes": axes, "keys": keys, "chances": chances}.items():
            self.register_buffer(name, value)

    @classmethod
    def fit(cls, target: Tensor, chances: Tensor, source: tuple[Tensor, Tensor] | None) -> "Calibration":
        """The class means of the `source`'s features and labels are keys too, for images unlike any of the target's."""
        points, chances = target[:MOST_KEYS], chances[:MOST_KEYS]
        if source is not None:
            classes = source[1].unique()
            points = torch.cat([points, torch.stack([source[0][source[1] == label].mean(0) for label in classes])])
            chances = torch.cat([chances, F.one_hot(classes, chances.shape[1])])
        embed = Embedding.fit(points)
        return cls(*embed, embed(points), chances.clone())

    def forward(self, pooled: Tensor) -> Tensor:
        similarity, nearest = (Embedding(self.mean, self.axes)(pooled) @ self.keys.T).topk(
            min(NEIGHBOURS, len(self.keys))
        )
        return ((SHARPNESS * similarity).softmax(1)[..., None] * self.chances[nearest]).sum(1)


def tempered(scores: Tensor, confidence: Tensor) -> Tensor:
    """Each row's softmax at the temperature, found by bisection, that gives its best class that `confidence`."""
    gaps, log_factor = scores - scores.amax(1, keepdim=True), torch.zeros_like(confidence)
    for halvings in range(20):
        too_sure = (gaps * log_factor.exp()[:, None]).softmax(1).amax(1) > confidence.clamp(max=MOST_CONFIDENCE)
        log_factor = log_factor + torch.where(too_sure, -1.0, 1.0) * 4 / 2**halvings
    return (gaps * log_factor.exp()[:, None]).softmax(1)
