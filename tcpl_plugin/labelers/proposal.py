"""Labelling a whole target at once, from pooled features, by any labeler's name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.labelers.arrays import Array, as_probabilities, checked
from tcpl_plugin.labelers.clustering import clustered
from tcpl_plugin.labelers.committee import committee
from tcpl_plugin.labelers.probe import fit_probe, text_scale
from tcpl_plugin.labelers.propagation import label_propagation, propagated, source_only
from tcpl_plugin.labelers.space import Space
from tcpl_plugin.labelers.spl import selective_pseudo_labeling
from tcpl_plugin.labelers.unknown import unknown_class
from tcpl_plugin.utils.errors import TcplError, suggestion
from tcpl_plugin.utils.registry import Registry

AUTO = "auto"
Labeler = Callable[[Tensor, Tensor, Tensor], Any]
LABELERS = Registry[Labeler](
    **{
        "source-only": source_only,
        "propagation": label_propagation,
        "spl": selective_pseudo_labeling,
        "committee": committee,
    }
)


class Proposal(NamedTuple):
    labels: Tensor
    """(T,). A class, C for an unknown-class image, or UNSET where the labeler gave none."""
    probabilities: Tensor
    """(T, C). Soft labels, for ranking. They are not calibrated."""
    baseline: Tensor
    """(T,). The answers before adapting."""
    labeler: str
    """The labeler that gave the labels."""


def propose(
    source: Tensor,
    labels: Tensor,
    target: Tensor,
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
    logits = fit_probe(source, labels, num_classes, seed)(target) if baseline is None else baseline
    if labeler in (AUTO, "propagation") or unknown:
        space = Space.of(source, labels, target)
    if labeler == AUTO:
        names = None if text is None else space.merged(0.5 * text_scale(text(source), labels) * text(target))
        probabilities = clustered(space, space.merged(logits), even, names)[space.groups]
    elif labeler == "propagation":
        probabilities = propagated(space, space.merged(logits))[space.groups]
    elif labeler == "source-only":
        probabilities = logits.softmax(1)
    else:
        present, positions = labels.unique(return_inverse=True)
        found = as_probabilities(LABELERS[labeler](source, positions, target), len(target), len(present), labeler)
        probabilities = torch.zeros_like(logits).index_copy(1, present, found)
    answers = probabilities.argmax(1).masked_fill(~probabilities.any(1), UNSET)
    if unknown:
        answers[unknown_class(space, num_classes)[space.groups]] = num_classes
    if given is not None:
        answers = torch.where(given == UNSET, answers, given)
    return Proposal(answers, F.normalize(probabilities, p=1, dim=1), logits.argmax(1), labeler)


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
        labeler: "auto" is ours. Or "source-only", "propagation", "spl", "committee", or one that you registered.
        class_shares: "even" if you know that the target has about as many images of each class.
        seed: Of the source-only classifier.

    Returns:
        (T,) of the values in `source_labels`. Where a labeler gives no label there is -1, or None among names. Numbers
        come as a tensor if `target_features` is one, and otherwise the result is a NumPy array.

    Example:
        labels = tcpl_plugin.pseudo_label(source_features, source_labels, target_features)
    """
    if labeler not in (names := [AUTO, *LABELERS]):
        raise TcplError(f"No labeler is called '{labeler}'.{suggestion(labeler, names)} There are {', '.join(names)}.")
    if class_shares not in ("unknown", "even"):
        raise TcplError(f"class_shares is 'unknown' or 'even', not {class_shares!r}.")
    *arrays, classes = checked(source_features, source_labels, target_features)
    found = propose(*arrays, len(classes), labeler=labeler, even=class_shares == "even", seed=seed).labels.numpy()
    if classes.dtype.kind not in "biuf":
        return np.array([*classes.tolist(), None], object)[found] if (found == UNSET).any() else classes[found]
    numbers = np.append(classes.astype(np.int64), UNSET)[found]
    return torch.from_numpy(numbers).to(target_features.device) if isinstance(target_features, Tensor) else numbers
