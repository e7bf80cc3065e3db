"""Which labelled images of a class the default head keeps."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.nn.heads.evidence import SOURCE, Examples

CANDIDATES_A_PLACE = 4
"""A large class is thinned to this many images for each one that is kept, before any is encoded."""
K_MEANS_ROUNDS = 5


def candidates(examples: Examples, quota: int) -> Tensor:
    """The rows worth encoding, in order."""
    labelled, chosen = (examples.domains == SOURCE) & ~examples.doubted, [torch.arange(0)]
    for label in examples.labels[labelled].unique():
        members = (labelled & (examples.labels == label)).nonzero()[:, 0]
        chosen += [members[examples.of_target[members]], members[_strided(len(members), CANDIDATES_A_PLACE * quota)]]
    return torch.cat(chosen).unique()


def well_spread(features: Tensor, preferred: Tensor, count: int) -> Tensor:
    """At most `count` rows, in order: the `preferred`, and then the row nearest to each centre of a k-means."""
    if len(features) <= count:
        return torch.arange(len(features))
    priority, others = 2 * preferred.long(), (~preferred).nonzero()[:, 0]
    if (places := count - int(preferred.sum())) > 0:
        points = F.normalize(features[others], dim=1)
        centres = points[_strided(len(points), places)]
        for _ in range(K_MEANS_ROUNDS):
            sums = torch.zeros_like(centres).index_add(0, (points @ centres.T).argmax(1), points)
            centres = F.normalize(sums, dim=1)
        priority[others[(centres @ points.T).argmax(1)]] = 1
    return priority.argsort(descending=True, stable=True)[:count].sort().values


def _strided(size: int, count: int) -> Tensor:
    count = min(size, count)
    return torch.arange(count) * size // count
