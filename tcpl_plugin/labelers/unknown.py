"""Finding the target's images that are of no source class: they form groups that no source image points to."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.labelers.graph import nearest
from tcpl_plugin.labelers.space import Space

LEAST_REACH = 0.15


def unknown_class(space: Space, count: int) -> Tensor:
    """(G,). Marks the points that seem to be of none of the source's `count` classes."""
    source, target = space.source, space.target
    if not len(source) or len(target) < 3 * count:
        return torch.zeros(len(target), dtype=torch.bool)
    crowding = nearest(target, target[:8192], 11)[0][:, 1:].mean(1, keepdim=True)
    padded = F.pad(source, (0, 1), value=1), torch.cat([target, -crowding / 2], 1)
    chosen, mass = nearest(*padded, min(100, max(3, len(target) // count // 5)))[1], torch.zeros(len(target), count)
    for column in chosen.T:
        mass.index_add_(0, column, F.one_hot(space.labels, count).float())
    mass = F.normalize(mass, p=1, dim=0)
    spread = space.graph.smoothed(mass)
    return (spread / ((spread * mass).sum(0) + 1e-12)).amax(1) < LEAST_REACH
