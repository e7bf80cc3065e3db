"""TCPL's two losses on the prototype head (Gao, Ma and Xu, arXiv 2310.08071)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.utils.sampling import UNSET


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
