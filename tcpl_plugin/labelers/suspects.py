"""Finding labelled images whose label is probably wrong."""

import torch
from torch import Tensor
from torch.nn import functional as F

RIDGE = 2.0
LEAST_SUPPORT = 0.5
"""A label is suspect if it scores less than this share of the best class. Higher finds more, and lists more in vain."""
ROWS_AT_ONCE = 4096


def suspect_labels(features: Tensor, labels: Tensor) -> Tensor:
    """Mark the images whose label has too little `label_support`. A class is never marked as a whole."""
    suspect = label_support(features, labels) < LEAST_SUPPORT
    return suspect & (labels[~suspect].bincount(minlength=int(labels.max()) + 1) > 0)[labels]


def label_support(features: Tensor, labels: Tensor) -> Tensor:
    """The score of each image's label as a share of the best score, by a classifier fitted to all the other images.

    The classifier is a ridge regression, whose leave-one-out answers have a closed form (Allen's PRESS, 1974), so the
    time is linear in the images. Each class weighs the same, or a small one would be suspect for being small.

    Args:
        features: (N, D), pooled.
        labels: (N,), counted from 0.

    Returns:
        (N,), from 0 to 1.
    """
    centre, sizes = features.mean(0), labels.bincount()
    weights = len(labels) / sizes.count_nonzero() / sizes

    def rows(part: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        points = F.pad(F.normalize(features[part] - centre, dim=1), (0, 1), value=1.0)
        return points, points * weights[labels[part], None], F.one_hot(labels[part], len(sizes)).float()

    parts = torch.arange(len(labels)).split(ROWS_AT_ONCE)
    gram = RIDGE * torch.eye(len(centre) + 1)
    sums = torch.zeros(len(centre) + 1, len(sizes))
    for points, weighted, wanted in map(rows, parts):
        gram += weighted.T @ points
        sums += weighted.T @ wanted
    inverse = torch.linalg.inv(gram.double()).float()
    coefficients, shares = inverse @ sums, []
    for points, weighted, wanted in map(rows, parts):
        leverage = (points @ inverse * weighted).sum(1, keepdim=True)
        scores = points @ coefficients - leverage * wanted  # the leave-one-out scores, times 1 - leverage
        shares.append((scores * wanted).sum(1) / scores.amax(1).clamp(min=1e-12))
    return torch.cat(shares).clamp(0, 1)
