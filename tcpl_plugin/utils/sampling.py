"""Random choices that depend only on a seed and a step, so that a resumed run continues exactly."""

from functools import lru_cache

import numpy as np
import torch
from torch import Generator, Tensor

FEWEST_OF_A_CLASS = 32
UNSET = -1
"""In place of a label or an index that is not there."""


def derive_seed(seed: int, purpose: str, number: int = 0) -> int:
    return int(np.random.SeedSequence([seed, number, *purpose.encode()]).generate_state(1)[0])


def generator_for(seed: int, purpose: str, number: int = 0) -> Generator:
    return Generator().manual_seed(derive_seed(seed, purpose, number))


@lru_cache(maxsize=8)
def _shuffle(count: int, seed: int, domain: str, epoch: int) -> Tensor:
    return torch.randperm(count, generator=generator_for(seed, domain, epoch))


def batch_at(step: int, batch_size: int, count: int, seed: int, domain: str) -> Tensor:
    """A step's stretch of an endless chain of shuffles. A domain smaller than a batch is repeated."""
    start, stop = step * batch_size, (step + 1) * batch_size
    return torch.cat(
        [
            _shuffle(count, seed, domain, epoch)[max(start - epoch * count, 0) : stop - epoch * count]
            for epoch in range(start // count, (stop - 1) // count + 1)
        ]
    )


def rank_in_class(labels: Tensor) -> Tensor:
    """For each image, how many of its class come before it."""
    ordered, order = labels.sort(stable=True)
    positions = torch.arange(len(labels), device=labels.device)
    return order.scatter(0, order, positions - torch.searchsorted(ordered, ordered))


def sample_by_class(labels: Tensor, count: int) -> Tensor:
    """The first `count` images, which content order makes random, and more of any class that has too few among them."""
    return ((torch.arange(len(labels)) < count) | (rank_in_class(labels) < FEWEST_OF_A_CLASS)).nonzero()[:, 0]


def spread_by_class(labels: Tensor, most: int) -> Tensor:
    """At most `most` images of each class, at even strides through it, in order."""
    rank, size = rank_in_class(labels), labels.bincount()[labels]
    return (rank * most % size < most).nonzero()[:, 0]


def holdout_split(labels: Tensor, share: float) -> Tensor:
    """Marks `share` of each class, rounded, but never its last image. Content order makes the first ones random."""
    marks = torch.zeros_like(labels, dtype=torch.bool)
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        marks[members[: min(round(share * len(members)), len(members) - 1)]] = True
    return marks
