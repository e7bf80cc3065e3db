"""Fitting a finished classifier's `Confidence` to its target, and telling whether a later batch differs from that."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.evaluation.health import copy_groups
from tcpl_plugin.labelers.graph import Embedding
from tcpl_plugin.labelers.proposal import Proposal
from tcpl_plugin.training.classifier import MOST_KEYS, Classifier, Confidence, distance_to
from tcpl_plugin.training.encoding import cached_encode
from tcpl_plugin.training.passes import evaluating
from tcpl_plugin.utils.sampling import UNSET, generator_for

MOST_IMAGES, FEWEST_IMAGES = 2048, 10
LEVEL = 0.005
LEAST_SHIFT = 0.005
"""The squared mean residual that is too small to mention however large the batch, as a share of their variance."""
SHIFT_OF_ONE_CLASS = 0.3
"""The most, in the same measure, by which a class lies off the centre of the group that it falls in."""
WIDEST_CLASS = 3
"""A class may vary this many times as much as the target. Without a limit, changed images would excuse themselves."""
FEWEST_GROUPS = 16
"""A few classes are split, since the run's classes may cut across the true ones."""
IMAGES_A_GROUP = 8
LLOYD_ROUNDS, FOLDS = 3, 5

SHARPNESS = 5.0
"""Low, so that a target image does not mostly vouch for itself, and new images get confidences like the target's."""
GREYS = (64, 128, 192)
NOISE_GRAINS, NOISE_DEVIATIONS = (1, 2, 4, 8), (20, 40, 74)
"""In pixels and in grey levels. Uniform noise has the last, and less once it is resized."""


class Reference(NamedTuple):
    """What a batch is compared with."""

    centres: Tensor
    """(G, D). Of a k-means of the target's unit features that starts from the classes."""
    images: Tensor
    """(). How many different images they were fitted to."""
    variance: Tensor
    """(). Of the residual of an image that the centres were not fitted to, summed over the D dimensions."""
    freedom: Tensor
    """(). How many dimensions that variance is spread over, in effect (Satterthwaite)."""


def fit_reference(pooled: Tensor, labels: Tensor) -> Reference:
    """From the target's features (T, D) and classes (T,), in an order that has nothing to do with either."""
    unit = F.normalize(pooled[:MOST_IMAGES], dim=1)
    labels = _split(labels[:MOST_IMAGES])
    rows = _different(unit, float(_residuals(unit, _centres(unit, labels)).square().sum(1).mean()))
    unit = unit[rows]
    labels = labels[rows]
    folds = torch.arange(len(rows)) % FOLDS
    variance, freedom = torch.tensor(torch.inf), torch.tensor(1.0)
    if len(rows) >= FEWEST_IMAGES:
        held_out = (folds == fold for fold in range(FOLDS))
        residuals = torch.cat([_residuals(unit[out], _centres(unit[~out], labels[~out])) for out in held_out])
        moments = residuals.T @ residuals / len(residuals)
        variance = moments.trace()
        freedom = (moments.trace() ** 2 / moments.square().sum()).nan_to_num(1)
    return Reference(_centres(unit, labels), torch.tensor(len(rows)), variance, freedom)


def has_shifted(pooled: Tensor, reference: Reference) -> bool:
    """A two-sample test of the mean residual. A batch or a target of very few images never differs."""
    from scipy.special import chdtri

    if len(pooled) < FEWEST_IMAGES:
        return False
    images, variance, freedom = map(float, reference[1:])
    spread = torch.linspace(0, len(pooled) - 1, min(len(pooled), MOST_IMAGES), dtype=torch.float64).round().long()
    unit = F.normalize(pooled[spread], dim=1)
    # Copies stay in the mean, since a run of blank frames is a change, but a burst is no more evidence than one frame.
    count = max(FEWEST_IMAGES, len(_different(unit, variance)))
    by_chance = chdtri(freedom, LEVEL) / freedom * (1 / count + 1 / images)
    by_classes = SHIFT_OF_ONE_CLASS * _concentration(unit, reference.centres)
    residuals = _residuals(unit, reference.centres)
    variance = min(max(variance, float(residuals.var(0).sum())), WIDEST_CLASS * variance)
    shift = float(residuals.mean(0).square().sum())
    return shift > (LEAST_SHIFT + by_chance + by_classes) * variance


def _concentration(unit: Tensor, centres: Tensor) -> float:
    """From 0, for a batch that is spread evenly over the groups, to nearly 1 for one in a single group."""
    shares = torch.cdist(unit, centres).argmin(1).bincount() / len(unit)
    return float(shares.square().sum()) - 1 / len(centres)


def _split(labels: Tensor) -> Tensor:
    """Groups for the k-means to start from: each class, cut at random into as many parts as the others."""
    groups = min(FEWEST_GROUPS, len(labels) // IMAGES_A_GROUP)
    parts = max(1, math.ceil(groups / len(labels.unique())))
    return labels * parts + torch.randint(parts, labels.shape, generator=generator_for(0, "groups"))


def _centres(unit: Tensor, groups: Tensor) -> Tensor:
    for _ in range(LLOYD_ROUNDS):
        centres = torch.stack([unit[groups == group].mean(0) for group in groups.unique()])
        groups = torch.cdist(unit, centres).argmin(1)
    return centres


def _residuals(unit: Tensor, centres: Tensor) -> Tensor:
    return unit - centres[torch.cdist(unit, centres).argmin(1)]


def _different(unit: Tensor, variance: float) -> Tensor:
    """The first row of each group of near-copies."""
    return torch.from_numpy(np.unique(copy_groups(unit, variance), return_index=True)[1])


def with_confidence(
    classifier: Classifier,
    preprocessing: Preprocessing,
    source: tuple[Tensor, Tensor] | None,
    target: Tensor,
    proposal: Proposal,
    *,
    unknown: bool = False,
    by_neighbours: bool = True,
    frozen: bool = False,
) -> Classifier:
    """The same backbone and head, with a confidence that is fitted to the target.

    Args:
        classifier: With its real backbone, which encodes a few blank and noise images.
        source: Pooled features (S, D) and labels (S,), on the CPU.
        target: Pooled features (T, D), on the CPU.
        unknown: Whether to answer that an image is of no known class, where the `proposal` says so of its neighbours.
        by_neighbours: Otherwise the head's own confidence is used, and only lowered for blank and noise images.
        frozen: Whether later runs have the same backbone, so that its features of those images are worth caching.
    """
    encode = cached_encode(classifier.backbone, preprocessing.size) if frozen else classifier.encode
    device = next(classifier.head.parameters()).device
    with evaluating(classifier):
        inputs = preprocessing.normalise(empty_pictures(preprocessing.size).to(device))
        blanks = encode(inputs).pooled.cpu()
    confidence = fit_confidence(source, target, proposal, blanks, by_neighbours or unknown)
    return Classifier(classifier.backbone, classifier.head, confidence.to(device), unknown)


def fit_confidence(
    source: tuple[Tensor, Tensor] | None, target: Tensor, proposal: Proposal, blanks: Tensor, by_neighbours: bool = True
) -> Confidence:
    """As `with_confidence`, on arrays. `blanks` (A, D) are the pooled features of `empty_pictures`."""
    count, blanks = proposal.probabilities.shape[1], F.normalize(blanks, dim=1)
    target, labels, soft = (part[:MOST_KEYS] for part in (target, proposal.labels, proposal.probabilities))
    labels = torch.where(labels == UNSET, soft.argmax(1), labels)
    classes = [] if source is None else source[1].unique().tolist()
    of_class = [] if source is None else [source[0][source[1] == label] for label in classes]
    # If one of the classes is "nothing there", blank images are typical, and lose no confidence.
    typical = min(
        torch.cat([distance_to(blanks, rows) for rows in part.split(256)]).median() for part in of_class or [target]
    )
    tensors = {"blanks": blanks, "typical_distance": typical + 1e-9, **fit_reference(target, labels)._asdict()}
    if by_neighbours:
        # Half is the label itself, since some labelers' probabilities are nearly flat.
        soft = (F.one_hot(labels, count + 1) + F.pad(F.normalize(soft, p=1, dim=1), (0, 1))) / 2
        soft[labels == count] = F.one_hot(torch.tensor(count)).float()
        points = torch.cat([target, *(rows.mean(0, keepdim=True) for rows in of_class)])
        embedding = Embedding.fit(points)
        tensors |= embedding._asdict() | {"keys": embedding(points), "sharpness": torch.tensor(SHARPNESS)}
        tensors["probabilities"] = torch.cat([soft, torch.eye(count + 1)[classes]])
    return Confidence(**tensors)


def empty_pictures(size: int) -> Tensor:
    """(A, 3, size, size), from 0 to 255: plain colours, and noise in colour and in grey."""
    colours = torch.tensor([*product((0.0, 255.0), repeat=3), *([grey] * 3 for grey in GREYS)])
    pictures = [*colours[..., None, None].expand(-1, -1, size, size)]
    generator = generator_for(0, "noise")
    for grain, deviation, channels in product(NOISE_GRAINS, NOISE_DEVIATIONS, (3, 1)):
        noise = torch.randn(1, channels, *[max(2, size // grain)] * 2, generator=generator)
        pictures.append((128 + deviation * F.interpolate(noise, size, mode="bicubic")[0]).expand(3, -1, -1))
    return torch.stack(pictures).clamp(0, 255)
