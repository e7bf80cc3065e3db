"""How far the two domains are one already. Where they are, the source says more than the target's own clusters."""

import torch
from torch import Tensor

from tcpl_plugin.labelers.graph import NEIGHBOURS, Embedding, nearest

QUERIES = 2048
MOST_UNDER_A_SHIFT = 0.4
"""Of the source neighbours that a target would have with no shift. Clearly shifted targets have fewer."""


def domain_overlap(source: Tensor, labels: Tensor, target: Tensor, predictions: Tensor) -> float:
    """From 0 to 1, by the source's share of the target's nearest neighbours, against its share of their classes."""
    embed = Embedding.fit(source, target)
    points, asked = embed(torch.cat([target, source])), predictions[:QUERIES]
    found = nearest(points[: len(asked)], points, NEIGHBOURS + 1)[1][:, 1:]
    in_source = labels.bincount(minlength=int(asked.max()) + 1)[asked]
    expected = in_source / (in_source + predictions.bincount()[asked] - 1).clamp(min=1)
    mixing = float((found >= len(target)).float().mean() / expected.mean().clamp(min=1e-6))
    return min(1, max(0, (mixing - MOST_UNDER_A_SHIFT) / (1 - MOST_UNDER_A_SHIFT)))
