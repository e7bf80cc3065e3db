"""Two labelers to compare ours with: selective pseudo-labeling (SPL), and one vote of TCPL's committee."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.labelers.arrays import Array, checked
from tcpl_plugin.labelers.criteria import CommitteeOptions, Predictions, criteria_met
from tcpl_plugin.labelers.graph import Embedding, group_means
from tcpl_plugin.labelers.probe import fit_probe
from tcpl_plugin.utils.sampling import UNSET

KMEANS_STEPS = 5

PUBLISHED = {"proposer": "model", "threshold": 0.97, "prototype": True}


def selective_pseudo_labeling(
    source_features: Array, source_labels: Array, target_features: Array, *, rounds: int = 10, width: int = 128
) -> Tensor:
    """Learn a projection that draws each class together, and refit it as each class's surest target images join.

    An image's answer comes from the nearest source class mean or from a k-means of the target, whichever is surer. It
    expects every class to be in the target, and splits a dominant one.

    Args:
        source_features: (S, D) pooled features.
        source_labels: (S,) classes, as numbers or names.
        target_features: (T, D), from the same backbone.
        rounds: In round k, the surest k / `rounds` of each class's target images join the source.
        width: Principal components that are kept.

    Returns:
        Probabilities (T, C), with the classes in sorted order.

    Reference:
        Wang and Breckon, "Unsupervised domain adaptation via structured prediction based selective pseudo-labeling",
        AAAI 2020.

    Example:
        labels = selective_pseudo_labeling(source_features, source_labels, target_features).argmax(1)
    """
    source, labels, target, classes = checked(source_features, source_labels, target_features)
    embed = Embedding.fit(source, target, width=width)
    source, target, count = embed(source), embed(target), len(classes)
    probabilities = _predicted(source, labels, target, locality_preserving_projection(source, labels), count)
    for done in range(1, rounds + 1):
        sureness, answers = probabilities.max(1)
        joins = surest_of_each_class(sureness, answers, done / rounds)
        known = torch.cat([source, target[joins]]), torch.cat([labels, answers[joins]])
        probabilities = _predicted(source, labels, target, locality_preserving_projection(*known), count)
    return F.normalize(probabilities, p=1, dim=1)


def locality_preserving_projection(points: Tensor, labels: Tensor) -> Tensor:
    """(W, W): the p that solve X'DX p = λ (X'LX + I) p, for the graph that links all points of the same class."""
    points, sizes = points.double(), labels.bincount()
    sums = group_means(points, labels) * sizes[:, None]
    total = (points.T * sizes[labels]) @ points
    factor = torch.linalg.cholesky(total - sums.T @ sums + torch.eye(len(total)))
    inverse = torch.linalg.inv(factor)
    return (inverse.T @ torch.linalg.eigh(inverse @ total @ inverse.T).eigenvectors).float()


def surest_of_each_class(sureness: Tensor, answers: Tensor, share: float) -> Tensor:
    """(T,). Marks the surest `share` of the images that have each answer, rounded up."""
    order = sureness.argsort(descending=True, stable=True)
    ordered, by_class = answers[order].sort(stable=True)
    ranks = torch.arange(len(order)) - torch.searchsorted(ordered, ordered)
    return (ranks < share * answers.bincount()[ordered])[order[by_class].argsort()]


def _predicted(source: Tensor, labels: Tensor, target: Tensor, projection: Tensor, count: int) -> Tensor:
    both = torch.cat([source, target]) @ projection
    source, target = F.normalize(both - both.mean(0), dim=1).split([len(source), len(target)])
    centres = means = F.normalize(group_means(source, labels, count), dim=1)
    for _ in range(KMEANS_STEPS):
        found = group_means(target, (target @ centres.T).argmax(1), count)
        centres = torch.where(found.any(1, keepdim=True), F.normalize(found, dim=1), centres)
    return torch.maximum((-torch.cdist(target, means)).softmax(1), (-torch.cdist(target, centres)).softmax(1))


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

    In training, `ConsistencyPseudoLabeler` has the committee vote at every step, on the model that is being trained.

    Args:
        source_features: (S, D) pooled features.
        source_labels: (S,) classes, as numbers or names.
        target_features: (T, D), from the same backbone.
        strong_features: One (T, D) for each strong view of the target. With none, the clean image votes alone.
        options: The criteria and the threshold, where they differ from the published ones.
        seed: Of the source-only classifier.

    Returns:
        Labels (T,), as positions in the sorted classes, and -1 where the answer is not agreed on.

    Reference:
        Gao, Ma and Xu, "Learning transferable conceptual prototypes for interpretable unsupervised domain
        adaptation", arXiv 2310.08071, equation 5.

    Example:
        labels = committee(source_features, source_labels, target_features, strong_features=[first, second, third])
    """
    source, labels, target, classes = checked(source_features, source_labels, target_features)
    probe = fit_probe(source, labels, len(classes), seed)
    means = F.normalize(group_means(source, labels), dim=1)
    views = [checked(source, labels, view).target for view in strong_features] or [target]
    predictions = [Predictions(probe(view), partial((view @ means.T).argmax, 1)) for view in views]
    given = {} if options is None else options.model_dump(exclude_unset=True)
    logits = probe(target)
    met = criteria_met(logits.argmax(1), logits, predictions, CommitteeOptions.model_validate(PUBLISHED | given))
    return logits.argmax(1).masked_fill(~met.all(1), UNSET)
