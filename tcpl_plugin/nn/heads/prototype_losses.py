"""The prototype head's losses: TCPL's two (Gao, Ma and Xu, arXiv 2310.08071), and ours for diversity."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.utils.sampling import UNSET

OPPOSITION = 0.4
"""Orthogonal filters still fire together, as an object's channels do. So they go this far towards a simplex."""


def _runner_up_lead(best: Tensor, labels: Tensor) -> Tensor:
    """r̃ - r: over the labelled images, the mean best cosine to another class's prototypes less that to their own."""
    own_class = labels[:, None] == torch.arange(best.shape[1], device=best.device)
    lead = best.masked_fill(own_class, -2).amax(1) - (best * own_class).sum(1)
    known = labels != UNSET
    return (lead * known).sum() / known.sum().clamp(min=1)


def discrimination_loss(
    source: Tensor, labels: Tensor, target: Tensor | None, pseudo_labels: Tensor | None, target_weight: float
) -> Tensor:
    """L_cdpd = exp(r̃ˢ + η·r̃ᵗ - rˢ - η·rᵗ) (equation 2), from each image's best cosine in each class (B, C)."""
    lead = _runner_up_lead(source, labels)
    if target is not None and pseudo_labels is not None:
        lead = lead + target_weight * _runner_up_lead(target, pseudo_labels)
    return lead.exp()


def disentangling_loss(weights: Tensor) -> Tensor:
    """L_dd (equation 3): the smooth-L1 norm of the entries of `weights` (C, C, M) that cross classes."""
    crossing = weights * (1 - torch.eye(len(weights), device=weights.device))[:, :, None]
    return F.smooth_l1_loss(crossing, torch.zeros_like(crossing), reduction="sum")


def diversity_loss(filters: Tensor) -> Tensor:
    """The mean of max(0, cosine + 0.4 / (M - 1))² over the pairs of each class's `filters` (C, M, D), for M > 1."""
    count = filters.shape[1]
    filters = F.normalize(filters, dim=2)
    cosines = filters @ filters.transpose(1, 2)
    excess = (cosines + OPPOSITION / (count - 1)).relu().triu(1)
    return excess.square().sum((1, 2)).mean() / (count * (count - 1) / 2)
