"""Both domains in one embedding, where near-copies of a target image count as one image."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.labelers.graph import Embedding, Graph, near_copies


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
        groups = near_copies(points := embed(target))
        if groups.max() + 1 < len(target):  # the copies have had too much say in the axes
            target = group_means(target, groups)
            points = (embed := Embedding.fit(source, target))(target)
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
