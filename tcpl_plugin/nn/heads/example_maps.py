"""Maps of where a likeness lies, and a box for each."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.utils.features import Features

BOX_AREA = 0.2
FLAT = 1.5
"""A map is flat if its best box holds less than this many times what an even spread would put there."""


def pools_by_mean(features: Features) -> bool:
    """Whether a map gives each cell's exact share. Under a class token or attention pooling it does not."""
    return bool((features.maps.mean((2, 3)) - features.pooled).norm() <= 0.01 * features.pooled.norm())


def adding_up_to(maps: Tensor, totals: Tensor) -> Tensor:
    """Shift each map (..., H, W) evenly, so that its sum is its total (...)."""
    return maps + (totals - maps.sum((-2, -1)))[..., None, None] / (maps.shape[-2] * maps.shape[-1])


def hottest_boxes(maps: Tensor) -> Tensor:
    """(B, K, 4). The window of about a fifth of each map (B, K, H, W) with the highest sum, or all of a flat map."""
    height, width = maps.shape[2:]
    tall, wide = (max(1, round(side * BOX_AREA**0.5)) for side in (height, width))
    best, place = F.avg_pool2d(maps, (tall, wide), stride=1).flatten(2).max(2)
    top, left = place // (width - wide + 1), place % (width - wide + 1)
    boxes = torch.stack([left / width, top / height, (left + wide) / width, (top + tall) / height], 2)
    mean = maps.mean((2, 3))
    flat = best - mean <= (FLAT - 1) * mean.abs()
    return torch.where(flat[..., None], boxes.new_tensor([0, 0, 1, 1]), boxes)
