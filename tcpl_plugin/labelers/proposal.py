"""Labelling a whole target at once, from pooled features, by any labeler's name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.labelers.arrays import Array, as_probabilities, checked
from tcpl_plugin.labelers.baselines import committee, selective_pseudo_labeling
from tcpl_plugin.labelers.clusters import clustered, clustering, label_propagation, propagated, source_only
from tcpl_plugin.labelers.graph import Space, nearest
from tcpl_plugin.labelers.probe import fit_probe, text_scale
from tcpl_plugin.labelers.unknown import unknown_class
from tcpl_plugin.labelers.user_labels import corrections, spread_labels
from tcpl_plugin.utils.errors import TcplError, suggestion
from tcpl_plugin.utils.options import Registry
from tcpl_plugin.utils.sampling import UNSET

AUTO = "auto"
Labeler = Callable[[Tensor, Tensor, Tensor], Any]
_OURS: dict[str, Labeler] = {
    "clustering": clustering,
    "source-only": source_only,
    "propagation": label_propagation,
    "clustering-even": partial(clustering, even=True),
    "spl": selective_pseudo_labeling,
    "committee": committee,
}
LABELERS = Registry[Labeler](**_OURS)
RIVALS = ("source-only", "propagation", "clustering-even", "spl")
"""What a user's labels may choose in place of the default. A tie goes to the default, then to the first of these."""
TEXT_WEIGHT = 0.5
"""Of the logits from the class names, which partly repeat what the source says."""


class Proposal(NamedTuple):
    labels: Tensor
    """(T,). A class, C for an unknown-class image, or UNSET where the labeler gave none."""
    probabilities: Tensor
    """(T, C). Soft labels, for ranking. They are not calibrated."""
    baseline: Tensor
    """(T,). The answers before adapting."""
    labeler: str
    """The labeler that gave the labels."""


class Hints(NamedTuple):
    """What a user of our trainer may add to the two domains."""

    text: Callable[[Tensor], Tensor] | None = None
    """From features to their cosines (N, C) with the class names."""
    unknown: bool = False
    """Whether to look for images of no known class."""
    given: Tensor | None = None
    """(T,). The user's labels of target images, C for an unknown class, and otherwise UNSET."""
    suggested: Sequence[int] = ()
    """The rows of `given` that are known to have been picked without regard to the model's mistakes."""
    corrected: Sequence[int] = ()
    """Those that are known to be corrections of them."""
    labelled: tuple[Tensor, Tensor] | None = None
    """The features and labels of the user's labelled images, which need not be in the target."""


@dataclass
class _Problem:
    """What every labeler is asked. Its classes are numbered from 0, and each is in the source if there is a source."""

    source: Tensor
    labels: Tensor
    target: Tensor
    logits: Tensor
    text_logits: Tensor | None

    @cached_property
    def space(self) -> Space:
        return Space.of(self.source, self.labels, self.target)

    def answered_by(self, labeler: str) -> Tensor:
        """Probabilities (T, C). Our own labelers start from the baseline's logits, which need not be a probe's."""
        if labeler == "source-only":
            return self.logits.softmax(1)
        if labeler not in ("propagation", "clustering", "clustering-even"):
            answer = LABELERS[labeler](self.source, self.labels, self.target)
            return as_probabilities(answer, len(self.target), self.logits.shape[1], labeler)
        space = self.space
        if labeler == "propagation":
            return propagated(space, space.merged(self.logits))[space.groups]
        text_logits = None if self.text_logits is None else space.merged(self.text_logits)
        return clustered(space, space.merged(self.logits), labeler == "clustering-even", text_logits)[space.groups]


def propose(
    source: Tensor,
    labels: Tensor,
    target: Tensor,
    num_classes: int,
    *,
    labeler: str = AUTO,
    even: bool = False,
    baseline: Tensor | None = None,
    seed: int = 0,
    hints: Hints | None = None,
) -> Proposal:
    """`pseudo_label`, with all else that a training may know.

    Args:
        source: (S, D) pooled features, on the CPU. With a `baseline`, there may be none.
        labels: (S,). A class below `num_classes` that is not among them is one that only the user's labels have.
        target: (T, D).
        labeler: A name in LABELERS. AUTO is our clustering, or whichever is right on most of the given labels.
        even: The target is known to have about as many images of each class.
        baseline: Logits (T, C) of the model to start from, in place of a source-only probe.
    """
    text, unknown, given, suggested, corrected, labelled = hints or Hints()
    size = len(target)
    classes = labels.unique() if len(labels) else torch.arange(num_classes)
    logits = fit_probe(source, labels, num_classes, seed)(target) if baseline is None else baseline
    before = logits.argmax(1)
    given = torch.full((size,), UNSET) if given is None else given
    if labelled is not None:
        target, logits, given = _with_labelled(target, logits, given, *labelled)
    if not torch.isin(before, torch.cat([classes, given])).all():  # what is left of a source lacks some classes
        source, labels, classes = source[:0], labels[:0], torch.arange(num_classes)
    text_logits = None
    if text is not None and len(labels):
        text_logits = (TEXT_WEIGHT * text_scale(text(source), labels) * text(target))[:, classes]
    logits = logits[:, classes]
    problem = _Problem(source, torch.searchsorted(classes, labels), target, logits, text_logits)
    chooses = labeler == AUTO
    if labeler in (AUTO, "clustering"):
        labeler = "clustering-even" if even else "clustering"
    found = problem.answered_by(labeler)
    is_known = torch.isin(given, classes) | (given == num_classes)
    fair = given.masked_fill(is_known & corrections(classes[found.argmax(1)], given, suggested, corrected), UNSET)
    if chooses and (fair != UNSET).any():
        rivals = (name for name in RIVALS if name != labeler and (len(source) or name != "spl"))
        # No candidate has seen the user's labels, so these are a fair test of them.
        labeler, found = max(
            chain([(labeler, found)], ((name, problem.answered_by(name)) for name in rivals)),
            key=lambda candidate: int((classes[candidate[1].argmax(1)] == fair).sum()),
        )
    probabilities = torch.zeros(len(target), num_classes + 1).index_copy_(1, classes, found)
    if unknown:
        space = problem.space
        is_unknown = unknown_class(space, space.merged(found).argmax(1))[space.groups]
        probabilities[is_unknown] = F.one_hot(torch.tensor(num_classes)).float()
    if (fair != UNSET).any():
        probabilities = spread_labels(problem.space.smoothed[problem.space.groups], probabilities, fair)
    probabilities[given != UNSET] = F.one_hot(given[given != UNSET], num_classes + 1).float()
    probabilities = probabilities[:size]
    if not unknown:  # then only the images that the user called unknown are kept out of training
        probabilities[given[:size] != num_classes, -1] = 0
    answers = probabilities.argmax(1).masked_fill(~probabilities.any(1), UNSET)
    return Proposal(answers, F.normalize(probabilities[:, :-1], p=1, dim=1), before, labeler)


def _with_labelled(
    target: Tensor, logits: Tensor, given: Tensor, features: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Append the labelled images that are not in the target. Each has the logits of the nearest one that is."""
    cosines, rows = (part[:, 0] for part in nearest(F.normalize(features, dim=1), F.normalize(target, dim=1), 1))
    new = (cosines < 0.999) | (given[rows] != labels)
    return torch.cat([target, features[new]]), torch.cat([logits, logits[rows[new]]]), torch.cat([given, labels[new]])


def pseudo_label(
    source_features: Array,
    source_labels: Array,
    target_features: Array,
    labeler: str = AUTO,
    *,
    class_shares: str = "unknown",
    seed: int = 0,
) -> Any:
    """Label a target from its features and those of a labelled source.

    Args:
        source_features: (S, D) pooled features, as an array or a tensor.
        source_labels: (S,) classes, as numbers or names.
        target_features: (T, D), from the same backbone.
        labeler: "auto" is our clustering. Or "source-only", "propagation", "spl", "committee", or one of yours.
        class_shares: "even" if you know that the target has about as many images of each class.
        seed: Of the source-only classifier.

    Returns:
        (T,) of the values in `source_labels`. Where a labeler gives no label there is -1, or None among names. Numbers
        come as a tensor if `target_features` is one, and otherwise the result is a NumPy array.

    Example:
        labels = tcpl_plugin.pseudo_label(source_features, source_labels, target_features)
    """
    names = [AUTO, *LABELERS]
    if labeler not in names:
        raise TcplError(f"No labeler is called '{labeler}'.{suggestion(labeler, names)} There are {', '.join(names)}.")
    if class_shares not in ("unknown", "even"):
        raise TcplError(f"class_shares is 'unknown' or 'even', not {class_shares!r}.")
    source, labels, target, classes = checked(source_features, source_labels, target_features)
    even = class_shares == "even"
    found = propose(source, labels, target, len(classes), labeler=labeler, even=even, seed=seed).labels.numpy()
    if classes.dtype.kind not in "biuf":
        return np.array([*classes.tolist(), None], object)[found] if (found == UNSET).any() else classes[found]
    numbers = np.append(classes.astype(np.int64), UNSET)[found]
    return torch.from_numpy(numbers).to(target_features.device) if isinstance(target_features, Tensor) else numbers
