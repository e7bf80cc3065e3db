"""The two labelers that stay close to the baseline's answers."""

from torch import Tensor

from tcpl_plugin.labelers.arrays import Array, checked
from tcpl_plugin.labelers.probe import fit_probe
from tcpl_plugin.labelers.space import Space


def source_only(source_features: Array, source_labels: Array, target_features: Array, *, seed: int = 0) -> Tensor:
    """Label the target with a small classifier that is trained on the source alone. It does not adapt.

    Args:
        source_features: (S, D) pooled features.
        source_labels: (S,) classes, as numbers or names.
        target_features: (T, D), from the same backbone.
        seed: Of the classifier's weights and batches.

    Returns:
        Probabilities (T, C), with the classes in sorted order.

    Example:
        labels = source_only(source_features, source_labels, target_features).argmax(1)
    """
    source, labels, target, classes = checked(source_features, source_labels, target_features)
    return fit_probe(source, labels, len(classes), seed)(target).softmax(1)


def label_propagation(source_features: Array, source_labels: Array, target_features: Array, *, seed: int = 0) -> Tensor:
    """Average the source-only probabilities over the target's nearest-neighbour graph.

    It assumes nothing about the target's class shares, and seldom changes much. The arguments and the result are
    those of `source_only`.

    Reference:
        Zhou, Bousquet, Lal, Weston and Schölkopf, "Learning with local and global consistency", NIPS 2003.

    Example:
        labels = label_propagation(source_features, source_labels, target_features).argmax(1)
    """
    source, labels, target, classes = checked(source_features, source_labels, target_features)
    space, logits = Space.of(source, labels, target), fit_probe(source, labels, len(classes), seed)(target)
    return propagated(space, space.merged(logits))[space.groups]


def propagated(space: Space, logits: Tensor) -> Tensor:
    """Probabilities (G, C) from logits (G, C). Their scale does not matter, since models differ widely in it."""
    logits = logits - logits.mean(1, keepdim=True)
    return space.graph.smoothed((logits / logits.square().mean().sqrt().clamp(min=1e-12)).softmax(1))
