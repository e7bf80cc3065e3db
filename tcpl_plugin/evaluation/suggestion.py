"""Which target images are most worth a label: the centres of its groups."""

import torch
from torch import Tensor

from tcpl_plugin.labelers.graph import LARGEST_SEARCH, Embedding, Graph


def worth_labelling(pooled: Tensor, labelled: Tensor, count: int, seed: int) -> list[int]:
    """At most `count` images that are not marked as `labelled`, the most telling first."""
    from sklearn.cluster import KMeans

    points = Embedding.fit(pooled)(pooled)
    graph = Graph(points)
    points = (points + graph.smoothed(points)) / 2
    # A label also answers for its neighbours.
    weights = 1 / (1 + 10 * graph.from_target(labelled.float()[:, None])[:, 0])
    free = (~labelled).nonzero()[: max(LARGEST_SEARCH, 4 * count), 0]
    points, weights = points[free], weights[free]
    groups = KMeans(min(count, len(points.unique(dim=0))), n_init=3, random_state=seed)
    members = torch.from_numpy(groups.fit_predict(points.numpy(), sample_weight=weights.numpy())).long()
    distances = (points - torch.from_numpy(groups.cluster_centers_)[members]).norm(dim=1)
    by_weight = torch.zeros(groups.n_clusters).index_add(0, members, weights).argsort(descending=True, stable=True)
    centres = [int(distances.masked_fill(members != group, torch.inf).argmin()) for group in by_weight]
    return free[list(dict.fromkeys(centres + distances.argsort(descending=True).tolist()))[:count]].tolist()
