"""TCPL's self-predictive consistency (equation 5): keep an answer only if strong views of the image bear it out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.labelers.arrays import Array, checked
from tcpl_plugin.labelers.probe import fit_probe
from tcpl_plugin.labelers.space import group_means
from tcpl_plugin.utils.options import Options, Repeats
from tcpl_plugin.utils.sampling import UNSET

CRITERIA = ("confidence", "prediction", "prototype")


class CommitteeOptions(Options):
    views: int = Field(default=3, ge=1)
    """Strong views that vote on each image (q)."""
    threshold: float = Field(default=0.97, ge=0, lt=1)
    """Confidence that most views must exceed (V)."""
    confidence: bool = True
    """Require that most views are confident."""
    prediction: bool = True
    """Require that most views give the clean image's answer."""
    prototype: bool = True
    """Require that most views' nearest prototype or slot is of that class."""
    refreshes: Repeats | None = None
    """Times that the labels are rebuilt, or 'epoch'. By default 11; for other labelers 3, and none if frozen."""
    balanced: bool = False
    """Draw each pseudo-labelled class equally often."""
    weight: float = Field(default=1, ge=0)
    """Weight of the cross-entropy on pseudo-labels, of either labeler."""


class Opinion(NamedTuple):
    """What the model makes of one view of B images. `nearest_class` is None for a head without evidence."""

    logits: Tensor
    nearest_class: Tensor | None


class Verdict(NamedTuple):
    labels: Tensor
    """(B,). The answer on the clean image."""
    passed: Tensor
    """(B, 3). Each of CRITERIA, switched on or not; one that does not apply to the head passes."""
    accepted: Tensor
    """(B,). Whether every criterion that is switched on passed."""


def vote(clean_logits: Tensor, committee: list[Opinion], options: CommitteeOptions) -> Verdict:
    labels = clean_logits.argmax(1)
    ballots = []
    for logits, nearest_class in committee:
        confidence, answer = logits.float().softmax(1).max(1)
        nearest = labels if nearest_class is None else nearest_class
        ballots.append(torch.stack([confidence > options.threshold, answer == labels, nearest == labels], 1))
    passed = 2 * torch.stack(ballots).sum(0) > len(committee)
    required = [index for index, criterion in enumerate(CRITERIA) if getattr(options, criterion)]
    return Verdict(labels, passed, passed[:, required].all(1))


def committee(
    source_features: Array,
    source_labels: Array,
    target_features: Array,
    *,
    strong_features: Sequence[Array] = (),
    options: CommitteeOptions | None = None,
    seed: int = 0,
) -> Tensor:
    """One vote of TCPL's committee, on the source-only classifier, with the source's class means as prototypes.

    In training, the committee votes again and again, on the model that is being trained and its own prototypes.

    Args:
        source_features: (S, D) pooled features.
        source_labels: (S,) classes, as numbers or names.
        target_features: (T, D), from the same backbone.
        strong_features: One (T, D) for each strong view of the target. With none, the clean image votes alone.
        options: The criteria and the threshold.
        seed: Of the source-only classifier.

    Returns:
        Labels (T,), as positions in the sorted classes, and -1 where the answer is not borne out.

    Reference:
        Gao, Ma and Xu, "Learning transferable conceptual prototypes for interpretable unsupervised domain
        adaptation", arXiv 2310.08071, equation 5.

    Example:
        labels = committee(source_features, source_labels, target_features, strong_features=[first, second, third])
    """
    source, labels, target, classes = checked(source_features, source_labels, target_features)
    probe, means = fit_probe(source, labels, len(classes), seed), F.normalize(group_means(source, labels), dim=1)
    views = [checked(source, labels, view).target for view in strong_features] or [target]
    opinions = [Opinion(probe(view), (view @ means.T).argmax(1)) for view in views]
    verdict = vote(probe(target), opinions, options or CommitteeOptions())
    return verdict.labels.masked_fill(~verdict.accepted, UNSET)
