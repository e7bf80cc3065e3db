"""Whether a batch of images differs from the target that a run adapted to.

Each image is taken relative to the centre of the target's nearest group, so that another mix of the same classes is no
change. If the batch is like the target, these residuals have a mean of zero.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.evaluation.health import copy_groups

MOST_IMAGES, FEWEST_IMAGES = 2048, 10
LEVEL = 0.005
LEAST_SHIFT = 0.005
"""The squared mean residual that is too small to mention however large the batch, as a share of their variance."""
LLOYD_ROUNDS = 3


def fit_centres(pooled: Tensor, labels: Tensor) -> tuple[Tensor, int]:
    """The centres (G, D) of a k-means that starts from the classes, and how many different images it had."""
    rows = _spread(len(pooled))
    unit, groups = F.normalize(pooled[rows], dim=1), labels[rows]
    for _ in range(LLOYD_ROUNDS):
        centres = torch.stack([unit[groups == group].mean(0) for group in groups.unique()])
        distances, groups = torch.cdist(unit, centres).min(1)
    return centres, _count_different(unit, float(distances.square().mean()))


def has_shifted(pooled: Tensor, centres: Tensor, images: int) -> bool:
    """A two-sample test of the mean, with Satterthwaite's degrees of freedom. Too small a batch never differs."""
    from scipy.special import chdtri

    if len(pooled) < FEWEST_IMAGES:
        return False
    # Copies are kept, since a run of blank frames is a change, but they count once as evidence.
    unit = F.normalize(pooled[_spread(len(pooled))], dim=1)
    residuals = unit - centres[torch.cdist(unit, centres).argmin(1)]
    covariance = residuals.T.cov()
    variance = float(covariance.trace())
    freedom = max(1.0, variance**2 / max(float(covariance.square().sum()), torch.finfo().tiny))
    chance = chdtri(freedom, LEVEL) / freedom * (1 / _count_different(unit, variance) + 1 / images)
    return bool(residuals.mean(0).square().sum() > (LEAST_SHIFT + chance) * variance)


def _spread(count: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, MOST_IMAGES), dtype=torch.float64).round().long()


def _count_different(unit: Tensor, variance: float) -> int:
    return int(copy_groups(unit, variance).max()) + 1
