"""The second, optional interface of a head: scores that are sums of likenesses to training images."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tcpl_plugin.nn.heads.base import Head
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import Encoded, Features
from tcpl_plugin.utils.sampling import UNSET

DOMAINS = ("source", "target")
SOURCE, TARGET = range(len(DOMAINS))


class Evidence(NamedTuple):
    """The K terms, similarity × weight, of one class's score for each of B images."""

    units: Tensor
    """(B, K). Which of the class's examples, prototypes or slots; UNSET marks a term that does not exist."""
    similarity: Tensor
    weight: Tensor
    boxes: Tensor | None = None
    """(B, K, 4). Where each unit matched: left, top, right, bottom, as fractions of the input."""
    maps: Tensor | None = None
    """(B, K, H, W). Each unit's similarity across the image."""

    @property
    def contributions(self) -> Tensor:
        return (self.similarity * self.weight).masked_fill(self.units == UNSET, 0)


class Origins(NamedTuple):
    """The training image behind each of the U units of each class. UNSET marks a unit that is not in use."""

    images: Tensor
    """(C, U). Index within its domain."""
    domains: Tensor
    """(C, U). SOURCE or TARGET."""
    boxes: Tensor | None = None
    """(C, U, 4), as in `Evidence`."""

    def key(self, label: int, unit: int) -> tuple[int, int]:
        """The domain and image of one unit."""
        return int(self.domains[label, unit]), int(self.images[label, unit])

    def in_use(self) -> list[tuple[int, int]]:
        """The domain and image of each unit in use, class by class."""
        used = self.images != UNSET
        return list(zip(self.domains[used].tolist(), self.images[used].tolist(), strict=True))


@dataclass(frozen=True)
class Examples:
    """Clean training images with a label or a pseudo-label, one a row. The tensors are on the host."""

    labels: Tensor
    domains: Tensor
    images: Tensor
    encode: Callable[[Tensor], Iterator[tuple[Tensor, Features]]]
    """Given rows, yields them in batches of (rows, features)."""
    suspect: Tensor
    """Marks the labels that are probably wrong."""
    of_target: Tensor
    """Marks the images of the target's domain that a person labelled. They count as SOURCE."""

    @classmethod
    def of(cls, encoded: Encoded, labels: Tensor) -> "Examples":
        """Labelled images, from their `Features` or maps (N, D, H, W) and their labels (N,)."""
        features, none = Features.of(encoded), torch.zeros(len(labels), dtype=torch.bool)

        def encode(rows: Tensor) -> Iterator[tuple[Tensor, Features]]:
            yield rows, Features(features.maps[rows], features.pooled[rows])

        return cls(labels.cpu(), torch.full(none.shape, SOURCE), torch.arange(len(labels)), encode, none, none)

    @property
    def doubted(self) -> Tensor:
        """Marks the suspects, but for those of a class that has no other labelled image."""
        return self.suspect & torch.isin(self.labels, self.labels[(self.domains == SOURCE) & ~self.suspect])


class EvidenceHead(Head):
    """Each class has U *units*, examples, prototypes or slots, each tied to a training image."""

    @property
    def candidates_per_class(self) -> int | None:
        """How many images of a class `project` needs to be offered, or None for all. It bounds the cost."""
        return None

    def projection_points(self, epochs: float) -> list[float]:
        """Fractions of a run of `epochs` source epochs at which to `project`, besides its end."""
        return []

    def project(self, examples: Examples) -> None:
        """Make every unit exactly what the present weights see in a clean training image."""
        raise NotImplementedError

    def evidence(self, encoded: Encoded, classes: Tensor) -> Evidence:
        raise NotImplementedError

    def origins(self) -> Origins:
        raise NotImplementedError

    def remove(self, units: Tensor) -> None:
        """Take the units marked in a (C, U) mask out of every score."""
        raise NotImplementedError


def with_evidence(head: Head) -> EvidenceHead:
    if not isinstance(head, EvidenceHead):
        raise TcplError("This run's head keeps no evidence. Train with --head examples, prototype or memory.")
    return head


def evidence_images(head: Head) -> list[tuple[int, int]]:
    return head.origins().in_use() if isinstance(head, EvidenceHead) else []
