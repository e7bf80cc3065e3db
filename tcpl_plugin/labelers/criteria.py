"""TCPL's self-predictive consistency (equation 5): a label is kept only if strong views of the image agree with it."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from tcpl_plugin.utils.options import Options, Repeats

CRITERIA = ("confidence", "prediction", "prototype")


class CommitteeOptions(Options):
    proposer: str = "clustering"
    """What gives the labels that the committee checks: a registered labeler, or as published `model`."""
    surest_share: float = Field(default=0.5, gt=0, le=1)
    """The share of each class's labels, the surest, that may be accepted."""
    augmentation: Literal["distort", "fixmatch"] = "distort"
    """A strong view is one warp and one change of colour, or as published FixMatch's."""
    source_share: float = Field(default=0.5, ge=0, le=1)
    """The share of each source batch that is given strong views too, so that they are also seen with true labels."""
    views: int = Field(default=1, ge=1)
    """Strong views that vote on each image (q)."""
    threshold: float = Field(default=0, ge=0, lt=1)
    """Confidence that most views must exceed (V)."""
    confidence: bool = True
    """Require that most views are confident."""
    prediction: bool = True
    """Require that most views give the label. The model's own answer also counts, if it is not the proposer."""
    prototype: bool = False
    """Require that most views' nearest prototype or slot is of that class."""
    refreshes: Repeats | None = None
    """Times that the proposer is asked, or 'epoch'. By default every 50 steps, and less often late in a long run."""
    balanced: bool = False
    """Give every class the same weight in the losses, whatever its share of the labels."""
    weight: float | None = Field(default=None, ge=0)
    """Weight of the cross-entropy on pseudo-labels. By default 0.3 beside the consistency loss, and otherwise 1."""
    consistency_weight: float = Field(default=1, ge=0)
    """Weight of the loss that makes an image and its strong view agree, class by class."""
    contrastive_weight: float = Field(default=0.5, ge=0)
    """Weight of the loss that draws an image's features nearer to its strong view's than to any other image's."""


class Predictions(NamedTuple):
    """What the model makes of one view of B images."""

    logits: Tensor
    nearest_class: Callable[[], Tensor | None] = lambda: None
    """Gives the class (B,) of the most similar prototype or slot, if the head has any."""
    features: Tensor | None = None


def criteria_met(labels: Tensor, logits: Tensor, committee: Sequence[Predictions], options: CommitteeOptions) -> Tensor:
    """(B, 3). Whether most views meet each of CRITERIA. One that is off, or that the head cannot answer, is met.

    Args:
        labels: (B,). The proposer's.
        logits: (B, C). The model's, on the images themselves.
        committee: Its predictions on each strong view.
    """
    ballots = []
    for view in committee:
        confidence, answer = view.logits.float().softmax(1).max(1)
        nearest = view.nearest_class() if options.prototype else None
        nearest = labels if nearest is None else nearest
        ballots.append(torch.stack([confidence > options.threshold, answer == labels, nearest == labels], 1))
    confident, agreed, near = (2 * torch.stack(ballots).sum(0) > len(committee)).unbind(1)
    if options.proposer != "model":  # a second opinion already, and strong views are where there is most to learn
        agreed = agreed | (logits.argmax(1) == labels)
    return torch.stack([confident | (not options.confidence), agreed | (not options.prediction), near], 1)
