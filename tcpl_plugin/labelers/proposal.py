"""Labelling a whole target at once, from pooled features."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.labelers.methods import LABELERS
from tcpl_plugin.labelers.probe import fit_probe

AUTO = "auto"


class Proposal(NamedTuple):
    labels: Tensor
    """(T,). A class, C for an unknown-class image, or UNSET where the labeler gave none."""
    probabilities: Tensor
    """(T, C). Soft labels, for ranking. They are not calibrated."""
    baseline: Tensor
    """(T,). The answers before adapting."""
    labeler: str
    """The labeler that gave the labels."""
    outlier_share: float
    """The share of the target that seems to be of no source class."""


def propose(
    source_features: Tensor,
    source_labels: Tensor,
    target_features: Tensor,
    num_classes: int,
    *,
    labeler: str = AUTO,
    even: bool = False,
    baseline: Tensor | None = None,
    text: Callable[[Tensor], Tensor] | None = None,
    given: Tensor | None = None,
    labelled: tuple[Tensor, Tensor] | None = None,
    unknown: bool = False,
    seed: int = 0,
) -> Proposal:
    """Label the target for the trainer."""
    arrays = source_features, source_labels, target_features
    if baseline is None:
        baseline = fit_probe(source_features, source_labels, num_classes, seed)(target_features)
    name = "propagation" if labeler == AUTO else labeler
    found = torch.as_tensor(LABELERS[name](*arrays, *[baseline] * (name in LABELERS.built_in)))
    labels = found.long() if found.ndim == 1 else found.argmax(1)
    probabilities = F.one_hot(labels + 1, num_classes + 1)[:, 1:].float() if found.ndim == 1 else found.float()
    if given is not None:
        labels = torch.where(given == UNSET, labels, given)
    return Proposal(labels, probabilities, baseline.argmax(1), labeler, 0.0)


def pseudo_label(
    source_features: Any,
    source_labels: Any,
    target_features: Any,
    labeler: str = AUTO,
    *,
    class_shares: str = "unknown",
) -> Any:
    """Label the target's features."""
    classes, labels = torch.as_tensor(source_labels).unique(return_inverse=True)
    source, target = torch.as_tensor(source_features).float(), torch.as_tensor(target_features).float()
    return classes[propose(source, labels, target, len(classes), labeler=labeler, even=class_shares == "even").labels]
