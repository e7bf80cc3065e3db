"""Both domains in one embedding, and the target's nearest-neighbour graph in it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

WIDTH = 128
"""Principal components that are kept. The rest are mostly noise, and cost time."""
NEIGHBOURS = 6
"""Links from each image. The link to its r-th nearest weighs 1 / r."""
SMOOTHING = 12.0
"""The weight of an image's links together, against 1 for the image itself."""
COPY_RADIUS = 0.25
"""Images nearer to each other than this share of the usual distance count as one."""

# These bound time and memory.
LARGEST_SEARCH = 16384
ROWS_AT_A_TIME = 1024
PRODUCTS_AT_A_TIME = 2**22
SOLVER_STEPS = 20


class Embedding(NamedTuple):
    """Unit length, the leading principal components, and unit length again."""

    mean: Tensor
    axes: Tensor

    @classmethod
    def fit(cls, *domains: Tensor, width: int | None = None) -> "Embedding":
        parts = [part for features in domains for part in features.split(ROWS_AT_A_TIME)]
        mean = sum((F.normalize(part, dim=1).sum(0) for part in parts), torch.zeros(())) / sum(map(len, parts))
        scatter = torch.zeros(len(mean), len(mean), dtype=torch.float64)
        for part in parts:
            centred = F.normalize(part, dim=1) - mean
            scatter += centred.T @ centred
        return cls(mean, torch.linalg.eigh(scatter).eigenvectors[:, -(width or WIDTH) :].float().contiguous())

    def __call__(self, features: Tensor) -> Tensor:
        return F.normalize((F.normalize(features, dim=1) - self.mean) @ self.axes, dim=1)


def nearest(queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest inner products of each query with the keys, and which keys give them."""
    # Filled in place: small results left between the large products would keep the heap from being reused.
    rows, count = max(1, PRODUCTS_AT_A_TIME // len(keys)), min(count, len(keys))
    values = queries.new_empty(len(queries), count)
    indices = queries.new_empty(len(queries), count, dtype=torch.long)
    for part, *found in zip(queries.split(rows), values.split(rows), indices.split(rows), strict=True):
        torch.topk(part @ keys.T, count, out=tuple(found))
    return values, indices


def near_copies(points: Tensor) -> Tensor:
    """(N,). Numbers the groups of near-copies among unit vectors from 0, and gives each point its group's number."""
    least = 1 - COPY_RADIUS**2 * points.var(0, correction=0).sum() - 1e-5
    first = torch.arange(len(points))
    for region in _regions(points):
        members, rows = points[region], max(1, PRODUCTS_AT_A_TIME // len(region))
        for start in range(0, len(region), rows):
            is_near = (members[start : start + rows] @ members[: start + rows].T >= least).numpy()
            is_near[:, start:] |= torch.eye(len(is_near), dtype=torch.bool).numpy()
            first[region[start : start + rows]] = region[is_near.argmax(1)]
    # One step only: following every chain would join a whole video, or a dense class, into one image.
    return first[first].unique(return_inverse=True)[1]


def _regions(points: Tensor, rows: Tensor | None = None) -> Iterator[Tensor]:
    """Halve a large set along its widest axis, so that searching takes time in step with the number of points."""
    rows = torch.arange(len(points)) if rows is None else rows
    if len(rows) <= LARGEST_SEARCH:
        yield rows
        return
    for half in rows[points[rows, points[rows].var(0).argmax()].argsort(stable=True)].chunk(2):
        yield from _regions(points, half)


class Graph:
    """Links each target point to its nearest points of either domain.

    Where the domains overlap, source images take up the links, and the target's own graph has little say.

    Args:
        target: (T, W) unit vectors.
        source: (S, W) unit vectors, or none.
    """

    def __init__(self, target: Tensor, source: Tensor | None = None) -> None:
        source, size = target[:0] if source is None else source, len(target)
        count = min(NEIGHBOURS, size + len(source) - 1)
        found = torch.empty(size, count, dtype=torch.long)
        points = torch.cat([target, source])
        for region in _regions(points):
            asking = region[region < size]
            found[asking] = region[nearest(points[asking], points[region], count + 1)[1][:, 1:]]
        rows, in_target = torch.arange(size)[:, None].expand_as(found), found < size
        weights = F.normalize(1 / torch.arange(1.0, count + 1), p=1, dim=0).expand_as(found)
        self._to_source = _Sums(size, rows[~in_target], found[~in_target] - size, weights[~in_target])
        rows, columns, weights = rows[in_target], found[in_target], weights[in_target]
        # A link that only one end asks for counts half: outliers and hubs make most of those.
        self._to_target = _Sums(size, torch.cat([rows, columns]), torch.cat([columns, rows]), weights.repeat(2) / 2)
        self._degrees = self._to_target(torch.ones(size, 1))
        self._totals = (self._degrees + self._to_source(torch.ones(len(source), 1))).clamp(min=1e-6)

    def from_target(self, values: Tensor) -> Tensor:
        """The target's part of the mean over each point's links, of `values` (T, N)."""
        return self._to_target(values).div_(self._totals)

    def from_source(self, values: Tensor) -> Tensor:
        """The source's part of that mean, of `values` (S, N)."""
        return self._to_source(values).div_(self._totals)

    def smoothed(self, values: Tensor) -> Tensor:
        """The x that solves (I + SMOOTHING · L) x = `values` (T, N), where L is the target's graph Laplacian."""
        spread = values
        for _ in range(SOLVER_STEPS):
            spread = self._to_target(spread).mul_(SMOOTHING).add_(values).div_(1 + SMOOTHING * self._degrees)
        return spread


class _Sums:
    """A sparse matrix of `size` rows. Calling it multiplies."""

    def __init__(self, size: int, rows: Tensor, columns: Tensor, weights: Tensor) -> None:
        order, counts = rows.argsort(stable=True), rows.bincount(minlength=size)
        self.columns = columns[order]
        self.weights = weights[order]
        self.starts = counts.cumsum(0) - counts

    def __call__(self, values: Tensor) -> Tensor:
        return F.embedding_bag(
            self.columns, values.contiguous(), self.starts, mode="sum", per_sample_weights=self.weights
        )


def group_means(values: Tensor, groups: Tensor, count: int | None = None) -> Tensor:
    """(G, N): the mean of the rows of `values` in each group, and 0 for a group with none."""
    sizes = groups.bincount(minlength=count or 0)
    return values.new_zeros(len(sizes), values.shape[1]).index_add_(0, groups, values).div_(sizes.clamp(min=1)[:, None])


@dataclass
class Space:
    source: Tensor
    """(S, W) unit vectors. There may be none."""
    labels: Tensor
    """(S,)."""
    target: Tensor
    """(G, W) unit vectors, one for each group of near-copies."""
    groups: Tensor
    """(T,). Each target image's row of `target`."""

    @classmethod
    def of(cls, source: Tensor, labels: Tensor, target: Tensor) -> "Space":
        """From pooled features (S, D) and (T, D)."""
        embed = Embedding.fit(source, target)
        points = embed(target)
        groups = near_copies(points)
        if groups.max() + 1 < len(target):  # the copies have had too much say in the axes
            target = group_means(target, groups)
            embed = Embedding.fit(source, target)
            points = embed(target)
        return cls(embed(source), labels, points, groups)

    def merged(self, values: Tensor) -> Tensor:
        """From a row for each target image to a row for each group."""
        return group_means(values, self.groups)

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.target, self.source)

    @cached_property
    def smoothed(self) -> Tensor:
        """(G, W). Each point, moved half way to the mean of its neighbourhood."""
        return F.normalize(self.target + self.graph.smoothed(self.target), dim=1)
