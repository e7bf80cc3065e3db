"""The default labeler, in its three stages: source-only answers, label propagation, and clustering."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.labelers.arrays import Array, checked
from tcpl_plugin.labelers.graph import Space
from tcpl_plugin.labelers.probe import fit_probe

MAJORITY = 0.5
"""Once one class has this share of the target, clustering would split it, and propagation's answers stand."""
MARGIN = 1.5
"""How many times likelier propagation must find another class than the baseline's, to change an answer."""
ROUNDS = 10
"""Of clustering. Each is sharper than the last, so that early mistakes can be undone."""
SHARPNESS = 20.0
"""Logits for each unit of cosine to a cluster's centre, in the last round."""
TARGET_LINKS = 2.5
"""Logits for a class that all of an image's neighbours are given, if they are target images."""
SOURCE_LINKS = 10.0
"""The same if they are source images, whose labels are known."""
SHRINKAGE = 0.15
"""Added to the scatter within classes before it is inverted, as a share of its mean variance."""
BALANCE = 0.6
"""How firmly the clusters' sizes are drawn to the expected class shares, from 0 (not at all) to 1 (exactly)."""

SINKHORN_STEPS = 5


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
    space = Space.of(source, labels, target)
    logits = fit_probe(source, labels, len(classes), seed)(target)
    return propagated(space, space.merged(logits))[space.groups]


def propagated(space: Space, logits: Tensor) -> Tensor:
    """Probabilities (G, C) from logits (G, C). Their scale does not matter, since models differ widely in it."""
    logits = logits - logits.mean(1, keepdim=True)
    return space.graph.smoothed((logits / logits.square().mean().sqrt().clamp(min=1e-12)).softmax(1))


def clustering(
    source_features: Array, source_labels: Array, target_features: Array, *, even: bool = False, seed: int = 0
) -> Tensor:
    """Our default labeler. It propagates the source-only answers, and clusters the target unless one class dominates.

    Args:
        source_features: (S, D) pooled features.
        source_labels: (S,) classes, as numbers or names.
        target_features: (T, D), from the same backbone.
        even: You know that the target has about as many images of each class.
        seed: Of the source-only classifier.

    Returns:
        Probabilities (T, C), with the classes in sorted order.

    Example:
        labels = clustering(source_features, source_labels, target_features).argmax(1)
    """
    source, labels, target, classes = checked(source_features, source_labels, target_features)
    space = Space.of(source, labels, target)
    logits = fit_probe(source, labels, len(classes), seed)(target)
    return clustered(space, space.merged(logits), even)[space.groups]


def clustered(space: Space, logits: Tensor, even: bool = False, evidence: Tensor | None = None) -> Tensor:
    """Probabilities (G, C) from the baseline's logits (G, C).

    Args:
        even: The target is known to have about as many images of each class.
        evidence: Logits (G, C) that owe nothing to the source, such as those of the class names.
    """
    count, classes = logits.shape[1], torch.eye(logits.shape[1])
    logits = logits if evidence is None else logits + evidence
    start = propagated(space, logits - logits.mean(0) if even else logits)
    sizes = torch.ones(count) if even else start.argmax(1).bincount(minlength=count).float()
    largest, limit = float(sizes.max() / sizes.sum()), 1 if even else MAJORITY
    # The shares above are counted before this: they tell whether the target is dominated, even where the baseline errs.
    kept = start if even else F.normalize(start * (MARGIN**classes)[logits.argmax(1)], p=1, dim=1)
    if largest >= limit:
        return kept
    # The nearer a class comes to a majority, the more an image is held to its first answer.
    held = kept.clamp(min=1e-9).log_().mul_(largest / (limit - largest)).add_(0 if evidence is None else evidence)
    # A shift makes even classes look a little uneven, so nearly even counts are evened out, and very uneven ones kept.
    evenness, graph = 1.0 if even else _evenness(sizes), space.graph
    expected = F.normalize((sizes + 1) ** (1 - evenness), p=1, dim=0)
    # With no source, the baseline's answers say where the classes lie.
    anchors, members = (space.source, classes[space.labels]) if len(space.source) else (space.target, start)
    means, scatter = _means_and_scatter(anchors, members)
    from_source, shares = graph.from_source(members).mul_(SOURCE_LINKS), start
    del logits, start, kept, members  # each is as large as the target × the classes
    for done in range(1, ROUNDS + 1):
        scores = _cosines(space, shares, means, scatter, 1 / evenness).mul_(SHARPNESS).add_(held)
        scores.mul_(math.sqrt(done / ROUNDS)).add_(graph.from_target(shares).mul_(TARGET_LINKS)).add_(from_source)
        shares = scores.softmax(1)
        del scores
        shares = rebalanced(shares, expected)
    return shares


def _evenness(sizes: Tensor) -> float:
    """The effective number of classes among the counts `sizes` (C,), by Simpson's index, as a share of C."""
    same_class = (sizes * (sizes - 1)).sum() / (sizes.sum() * (sizes.sum() - 1))
    return 1 / max(1, len(sizes) * float(same_class))


def rebalanced(probabilities: Tensor, expected: Tensor) -> Tensor:
    """Rescale the columns towards the `expected` shares (C,), by unbalanced optimal transport (Chizat et al., 2018)."""
    scales = expected
    for _ in range(SINKHORN_STEPS):
        sizes = (1 / (probabilities @ scales)) @ probabilities
        scales = F.normalize((expected / (sizes + 1e-9)) ** BALANCE, p=1, dim=0)
    rescaled = probabilities * scales
    return F.normalize(rescaled, p=1, dim=1, out=rescaled)


def _means_and_scatter(points: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (C, W) of each class, and the covariance (W, W) within classes, by memberships (N, C)."""
    sums = members.T @ points
    means = sums / (members.sum(0)[:, None] + 1e-6)
    return means, (points.T @ points - means.T @ sums) / len(points)


def _cosines(space: Space, shares: Tensor, means: Tensor, scatter: Tensor, pull: float) -> Tensor:
    """(G, C): to each cluster's centre, once the shift is taken out and the scatter within classes is whitened.

    A class's source mean counts as `pull` images of its cluster, so that an absent class does not take another's.
    """
    points = space.target
    centres, target_scatter = _means_and_scatter(points, shares)
    weights, gaps = shares.mean(0), centres - means
    # The scatter of both domains about their common class means, so what parts the domains counts as noise.
    noise = (scatter + target_scatter) / 2 + (gaps.T * weights) @ gaps / 4
    noise.diagonal().add_(SHRINKAGE * noise.diagonal().mean() + 1e-5)
    whiten = torch.linalg.solve_triangular(torch.linalg.cholesky(noise), torch.eye(len(noise)), upper=False).T
    # The shift is measured against the classes that the target holds, not against all of them.
    origin, shift = means.mean(0), weights @ gaps

    def whitened(rows: Tensor) -> Tensor:
        return F.normalize((rows - origin) @ whiten, dim=1)

    centres = F.normalize(shares.T @ whitened(points - shift) + pull * whitened(means), dim=1)
    return whitened(space.smoothed - shift) @ centres.T
