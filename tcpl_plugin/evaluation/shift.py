"""Whether a batch of images differs from the target that a run adapted to.

Each image is taken relative to the centre of the target's nearest group, so that another mix of the same classes is no
change. If the batch is like the target, these residuals have a mean of zero. The groups are only roughly the classes,
so a batch of few classes is allowed a mean of its own.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.evaluation.health import copy_groups
from tcpl_plugin.utils.sampling import generator_for

MOST_IMAGES, FEWEST_IMAGES = 2048, 10
LEVEL = 0.005
LEAST_SHIFT = 0.005
"""The squared mean residual that is too small to mention however large the batch, as a share of their variance."""
SHIFT_OF_ONE_CLASS = 0.3
"""The most, in the same measure, by which a class lies off the centre of the group that it falls in."""
WIDEST_CLASS = 3
"""A class may vary this many times as much as the target. Without a limit, changed images would excuse themselves."""
FEWEST_GROUPS = 16
"""A few classes are split, since the run's classes may cut across the true ones."""
IMAGES_A_GROUP = 8
LLOYD_ROUNDS, FOLDS = 3, 5


class Reference(NamedTuple):
    """What a batch is compared with."""

    centres: Tensor
    """(G, D). Of a k-means of the target's unit features that starts from the classes."""
    images: Tensor
    """(). How many different images they were fitted to."""
    variance: Tensor
    """(). Of the residual of an image that the centres were not fitted to, summed over the D dimensions."""
    freedom: Tensor
    """(). How many dimensions that variance is spread over, in effect (Satterthwaite)."""


def fit_reference(pooled: Tensor, labels: Tensor) -> Reference:
    """From the target's features (T, D) and classes (T,), in an order that has nothing to do with either."""
    unit, labels = F.normalize(pooled[:MOST_IMAGES], dim=1), _split(labels[:MOST_IMAGES])
    rows = _different(unit, float(_residuals(unit, _centres(unit, labels)).square().sum(1).mean()))
    unit, labels, folds = unit[rows], labels[rows], torch.arange(len(rows)) % FOLDS
    variance, freedom = torch.tensor(torch.inf), torch.tensor(1.0)
    if len(rows) >= FEWEST_IMAGES:
        held_out = (folds == fold for fold in range(FOLDS))
        residuals = torch.cat([_residuals(unit[out], _centres(unit[~out], labels[~out])) for out in held_out])
        moments = residuals.T @ residuals / len(residuals)
        variance, freedom = moments.trace(), (moments.trace() ** 2 / moments.square().sum()).nan_to_num(1)
    return Reference(_centres(unit, labels), torch.tensor(len(rows)), variance, freedom)


def has_shifted(pooled: Tensor, reference: Reference) -> bool:
    """A two-sample test of the mean residual. A batch or a target of very few images never differs."""
    from scipy.special import chdtri

    if len(pooled) < FEWEST_IMAGES:
        return False
    images, variance, freedom = map(float, reference[1:])
    spread = torch.linspace(0, len(pooled) - 1, min(len(pooled), MOST_IMAGES), dtype=torch.float64).round().long()
    unit = F.normalize(pooled[spread], dim=1)
    # Copies stay in the mean, since a run of blank frames is a change, but a burst is no more evidence than one frame.
    count = max(FEWEST_IMAGES, len(_different(unit, variance)))
    by_chance = chdtri(freedom, LEVEL) / freedom * (1 / count + 1 / images)
    by_classes = SHIFT_OF_ONE_CLASS * _concentration(unit, reference.centres)
    residuals = _residuals(unit, reference.centres)
    variance = min(max(variance, float(residuals.var(0).sum())), WIDEST_CLASS * variance)
    shift = float(residuals.mean(0).square().sum())
    return shift > (LEAST_SHIFT + by_chance + by_classes) * variance


def _concentration(unit: Tensor, centres: Tensor) -> float:
    """From 0, for a batch that is spread evenly over the groups, to nearly 1 for one in a single group."""
    shares = torch.cdist(unit, centres).argmin(1).bincount() / len(unit)
    return float(shares.square().sum()) - 1 / len(centres)


def _split(labels: Tensor) -> Tensor:
    """Groups for the k-means to start from: each class, cut at random into as many parts as the others."""
    groups = min(FEWEST_GROUPS, len(labels) // IMAGES_A_GROUP)
    parts = max(1, math.ceil(groups / len(labels.unique())))
    return labels * parts + torch.randint(parts, labels.shape, generator=generator_for(0, "groups"))


def _centres(unit: Tensor, groups: Tensor) -> Tensor:
    for _ in range(LLOYD_ROUNDS):
        centres = torch.stack([unit[groups == group].mean(0) for group in groups.unique()])
        groups = torch.cdist(unit, centres).argmin(1)
    return centres


def _residuals(unit: Tensor, centres: Tensor) -> Tensor:
    return unit - centres[torch.cdist(unit, centres).argmin(1)]


def _different(unit: Tensor, variance: float) -> Tensor:
    """The first row of each group of near-copies."""
    return torch.from_numpy(np.unique(copy_groups(unit, variance), return_index=True)[1])
