"""TCPL's self-predictive consistency (equation 5): keep an answer only if strong views of the image bear it out."""

from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from tcpl_plugin.utils.options import Options, Repeats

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
    """Times that the labels are rebuilt, or 'epoch'. By default 11; for the consensus 3, and none while frozen."""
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
