"""The target's nearest-neighbour graph, in an embedding that both domains share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

WIDTH = 128
NEIGHBOURS = 5
# A larger target is dealt into parts of at most this size, so that the search takes time in step with the images.
LARGEST_SEARCH = 8192
ROWS_AT_A_TIME = 1024
PRODUCTS_AT_A_TIME = 2**22


class Embedding(NamedTuple):
    """Unit length, the leading principal components, and unit length again."""

    mean: Tensor
    axes: Tensor

    @classmethod
    def fit(cls, *domains: Tensor, width: int = WIDTH) -> "Embedding":
        parts = [part for features in domains for part in features.split(ROWS_AT_A_TIME)]
        mean = torch.stack([F.normalize(part, dim=1).sum(0) for part in parts]).sum(0) / sum(map(len, parts))
        scatter = torch.zeros(len(mean), len(mean), dtype=torch.float64)
        for part in parts:
            centred = F.normalize(part, dim=1) - mean
            scatter += centred.T @ centred
        return cls(mean, torch.linalg.eigh(scatter).eigenvectors[:, -width:].float().contiguous())

    def __call__(self, features: Tensor) -> Tensor:
        return F.normalize((F.normalize(features, dim=1) - self.mean) @ self.axes, dim=1)


def nearest(queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest inner products of each query with the keys, and which keys give them."""
    # Filled in place: small results left between the large products would keep the heap from being reused.
    rows, count = max(1, PRODUCTS_AT_A_TIME // len(keys)), min(count, len(keys))
    values, indices = queries.new_empty(len(queries), count), queries.new_empty(len(queries), count, dtype=torch.long)
    for part, *found in zip(queries.split(rows), values.split(rows), indices.split(rows), strict=True):
        torch.topk(part @ keys.T, count, out=tuple(found))
    return values, indices


class Graph:
    """Links each point to its nearest others, in both directions. Calling it averages over each point's links."""

    def __init__(self, points: Tensor) -> None:
        points, parts, pairs = F.normalize(points - points.mean(0), dim=1), math.ceil(len(points) / LARGEST_SEARCH), []
        for start in range(parts):
            members = torch.arange(start, len(points), parts)
            found = members[nearest(points[members], points[members], NEIGHBOURS + 1)[1]]
            pairs.append(torch.stack([members[:, None].expand_as(found), found]).flatten(1))
        links = torch.cat(pairs, 1)
        links = links[:, (links[0] != links[1]) | (len(points) == 1)]
        rows, columns = torch.cat([links, links.flip(0)], 1)
        degrees = rows.bincount(minlength=len(points))
        self._neighbours, self._starts = columns[rows.argsort(stable=True)], degrees.cumsum(0) - degrees

    def __call__(self, values: Tensor) -> Tensor:
        return F.embedding_bag(self._neighbours, values.contiguous(), self._starts, mode="mean")

    def diffused(self, values: Tensor, share: float = 0.9, rounds: int = 20) -> Tensor:
        """Label propagation: `share` of each value comes from the neighbours, and the rest from where it began."""
        spread = values
        for _ in range(rounds):
            spread = (1 - share) * values + share * self(spread)
        return spread

    def agreement(self, predictions: Tensor) -> float:
        """How far neighbours share a prediction, beyond chance: at most 1, and lower where a cluster is split."""
        members = F.one_hot(predictions.unique(return_inverse=True)[1]).float()
        shares, alike = members.mean(0), (self(members) * members).sum(0) / members.sum(0)
        return float((shares * (alike - shares) / (1 - shares + 1e-6)).sum())
