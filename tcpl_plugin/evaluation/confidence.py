"""Fitting a finished classifier's `Confidence` to its target."""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.evaluation.shift import fit_reference
from tcpl_plugin.labelers.graph import Embedding
from tcpl_plugin.labelers.proposal import Proposal
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.confidence import MOST_KEYS, Confidence, distance_to
from tcpl_plugin.training.encoding import cached_encode
from tcpl_plugin.training.passes import evaluating
from tcpl_plugin.utils.sampling import UNSET, generator_for

SHARPNESS = 5.0
"""Low, so that a target image does not mostly vouch for itself, and new images get confidences like the target's."""
GREYS = (64, 128, 192)
NOISE_GRAINS, NOISE_DEVIATIONS = (1, 2, 4, 8), (20, 40, 74)
"""In pixels and in grey levels. Uniform noise has the last, and less once it is resized."""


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
    pictures, generator = [*colours[..., None, None].expand(-1, -1, size, size)], generator_for(0, "noise")
    for grain, deviation, channels in product(NOISE_GRAINS, NOISE_DEVIATIONS, (3, 1)):
        noise = torch.randn(1, channels, *[max(2, size // grain)] * 2, generator=generator)
        pictures.append((128 + deviation * F.interpolate(noise, size, mode="bicubic")[0]).expand(3, -1, -1))
    return torch.stack(pictures).clamp(0, 255)
