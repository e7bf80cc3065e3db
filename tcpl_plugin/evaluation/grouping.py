"""Sorting images that have no class into groups of similar ones."""

import torch
from torch import Tensor
from torch.nn import functional as F

MOST_GROUPS = 12
LEAST_MEAN_SIZE = 4
SILHOUETTE_SAMPLE = 1000


def groups_of(features: Tensor) -> list[list[int]]:
    """The largest group first, and in each the most typical row first. The silhouette chooses how many there are."""
    # Slow to import, and few reports have such images.
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    points = F.normalize(features - features.mean(0), dim=1)
    counts = range(2, min(MOST_GROUPS, len(points.unique(dim=0)) // LEAST_MEAN_SIZE) + 1)
    splits = [torch.from_numpy(KMeans(count, n_init=2, random_state=0).fit_predict(points.numpy())) for count in counts]
    members = max(
        splits,
        key=lambda split: silhouette_score(points, split, sample_size=SILHOUETTE_SAMPLE, random_state=0),
        default=torch.zeros(len(points)),
    )
    groups = [(members == group).nonzero()[:, 0] for group in members.unique()]
    ordered = [rows[(points[rows] - points[rows].mean(0)).norm(dim=1).argsort()].tolist() for rows in groups]
    return sorted(ordered, key=len, reverse=True)
