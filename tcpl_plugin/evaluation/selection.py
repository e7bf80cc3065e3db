"""Which source images matter for a target domain, after the IDC paper. Time and memory are linear in the images."""

import torch
from torch import Tensor
from torch.nn import functional as F

STRATEGIES = ("top", "proportional", "mixed")
EVEN_SHARE = 0.9


def mean_similarity(source_features: Tensor, target_features: Tensor) -> Tensor:
    """Each source image's mean (cosine + 1) / 2 to all target images: one product with their mean unit feature."""
    centre = F.normalize(target_features, dim=1).mean(0)
    return (source_features @ centre / source_features.norm(dim=1).clamp(min=1e-12) + 1) / 2


def most_important(importance: Tensor, labels: Tensor, count: int, strategy: str) -> Tensor:
    """`count` rows, the most important first. Each class has a quota, and the best that are left fill the rest.

    The quotas are none for `top`, each class's share of the source for `proportional`, and for `mixed` 90% of
    `count` split evenly, with at least one each if that goes round.
    """
    sizes, order = labels.bincount(), importance.argsort(descending=True, stable=True)
    even = sizes.clamp(max=max(int(EVEN_SHARE * count / len(sizes)), int(count >= len(sizes))))
    shares, remainders = sizes * count // len(labels), sizes * count % len(labels)
    shares[remainders.argsort(descending=True, stable=True)[: count - int(shares.sum())]] += 1
    chosen = torch.zeros(len(order), dtype=torch.bool)
    for label, quota in enumerate({"top": 0 * sizes, "proportional": shares, "mixed": even}[strategy].tolist()):
        chosen[(labels[order] == label).nonzero()[:quota]] = True
    chosen[(~chosen).nonzero()[: count - int(chosen.sum())]] = True
    return order[chosen]
