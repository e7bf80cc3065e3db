"""Which source images matter for a target domain, after the IDC paper. Time and memory are linear in the images."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

EVEN_SHARE = 0.9


def mean_similarity(source_features: Tensor, target_features: Tensor) -> Tensor:
    """Each source image's mean (cosine + 1) / 2 to all target images: one product with their mean unit feature."""
    centre = F.normalize(target_features, dim=1).mean(0)
    return (source_features @ centre / source_features.norm(dim=1).clamp(min=1e-12) + 1) / 2


def _best_of_each_class(importance: Tensor, labels: Tensor, quotas: Tensor) -> Tensor:
    chosen = torch.zeros_like(labels, dtype=torch.bool)
    for label, quota in enumerate(quotas.tolist()):
        members = (labels == label).nonzero()[:, 0]
        chosen[members[importance[members].argsort(descending=True, stable=True)[:quota]]] = True
    return chosen


def _fill_with_best(importance: Tensor, chosen: Tensor, count: int) -> Tensor:
    return importance.masked_fill(chosen, torch.inf).argsort(descending=True, stable=True)[:count]


def top(importance: Tensor, labels: Tensor, count: int) -> Tensor:
    """The most important, whatever their class."""
    return importance.argsort(descending=True, stable=True)[:count]


def proportional(importance: Tensor, labels: Tensor, count: int) -> Tensor:
    """Each class keeps its share of the source; the largest remainders round up."""
    scaled = labels.bincount() * count
    quotas, remainders = scaled // len(labels), scaled % len(labels)
    quotas[remainders.argsort(descending=True, stable=True)[: count - int(quotas.sum())]] += 1
    return _best_of_each_class(importance, labels, quotas).nonzero()[:, 0]


def mixed(importance: Tensor, labels: Tensor, count: int) -> Tensor:
    """90% of the quota evenly by class (at least one each, if it goes round), and the rest to the best left over."""
    sizes = labels.bincount()
    each = max(int(EVEN_SHARE * count / len(sizes)), int(count >= len(sizes)))
    return _fill_with_best(importance, _best_of_each_class(importance, labels, sizes.clamp(max=each)), count)


STRATEGIES: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    "top": top,
    "proportional": proportional,
    "mixed": mixed,
}
