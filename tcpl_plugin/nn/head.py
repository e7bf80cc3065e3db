"""What every head offers, and the second interface of those whose scores are sums of likenesses to training images."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import Encoded, Features
from tcpl_plugin.utils.options import Options
from tcpl_plugin.utils.sampling import UNSET

DOMAINS = ("source", "target")
SOURCE, TARGET = range(len(DOMAINS))


class HeadOutput(NamedTuple):
    """`logits` (B, C), `features` (B, features_dim), and the head's own `detail`. `.rows(start, stop)` slices them."""

    logits: Tensor
    """(B, C). Cross-entropy, alignment and the pseudo-labeler use these."""
    features: Tensor
    """(B, features_dim). Alignment works on these."""
    detail: Tensor | None = None
    """(B, ...). Whatever else the head's own methods need."""

    def rows(self, start: int, stop: int) -> "HeadOutput":
        detail = None if self.detail is None else self.detail[start:stop]
        return HeadOutput(self.logits[start:stop], self.features[start:stop], detail)


class Step(NamedTuple):
    """The head's outputs in one training step, with what is known of the images. A part that no term needs is None."""

    source: Any = None
    labels: Any = None
    images: Any = None
    """The source images' indices. None where the loop does not say."""
    target: Any = None
    pseudo_labelled: Any = None
    """The target images that have pseudo-labels."""
    pseudo_labels: Any = None
    """Theirs, or UNSET."""
    target_images: Any = None
    """The target images' indices, for a method that keeps a bank. None where the loop does not say."""


def in_fp32(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run a method outside autocast: in bf16, cosines near 1 are only 0.004 apart."""

    @functools.wraps(method)
    def wrapper(self: Any, first: Encoded, *arguments: Any) -> Any:
        first = first.float() if isinstance(first, Tensor) else Features.of(first)
        with torch.autocast((first if isinstance(first, Tensor) else first.pooled).device.type, enabled=False):
            return method(self, first, *arguments)

    return wrapper


def known_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over the batch, in which an UNSET label counts as 0: few labels weigh little."""
    return nn.functional.cross_entropy(logits, labels, ignore_index=UNSET, reduction="sum") / len(labels)


class Head(nn.Module):
    """Features to class scores. Write `forward`, which takes `Features` or bare maps (B, D, H, W).

    Args:
        in_features: D, the backbone's width.
        num_classes: How many classes there are.
        options: An `options_type`, whose fields become flags and recipe keys. Its `width` is that of the features.

    Example:
        class Plain(tcpl_plugin.Head):
            def __init__(self, in_features, num_classes, options=None):
                super().__init__(in_features, num_classes, options)
                self.layer = torch.nn.Linear(in_features, num_classes)

            def forward(self, encoded):
                pooled = tcpl_plugin.nn.Features.of(encoded).pooled
                return tcpl_plugin.nn.HeadOutput(self.layer(pooled), pooled)
    """

    options_type: ClassVar[type[Options]] = Options
    needs_patches: ClassVar[bool] = False
    """Whether it reads the maps. Otherwise it may be given the pooled vector alone, also as a map of one cell."""

    def __init__(self, in_features: int, num_classes: int, options: Any = None) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.options: Any = options or self.options_type()
        self.features_dim: int = getattr(self.options, "width", in_features)

    @classmethod
    def sized_for(cls, options: Any, class_sizes: Tensor) -> Any:
        """`options`, with no more room than a source with these counts (C,) can fill."""
        return options

    def forward(self, encoded: Encoded) -> HeadOutput:
        raise NotImplementedError

    def features(self, encoded: Encoded) -> Tensor:
        return self(encoded).features

    def embedding(self, encoded: Encoded) -> Tensor:
        """(B, E). The features that predictions are made from, for t-SNE and the A-distance."""
        return self.features(encoded)

    def scores(self, output: HeadOutput) -> Tensor:
        """(B, C). The prediction is the class with the highest."""
        return output.logits

    def confidence(self, scores: Tensor) -> Tensor:
        """(B,) in [0, 1]. Rejection drops the lowest first."""
        return scores.softmax(1).amax(1)

    def probabilities(self, output: HeadOutput) -> Tensor:
        """(B, C), summing to 1 over the classes, before any calibration."""
        return self.scores(output).softmax(1)

    def linear_logits(self, output: HeadOutput) -> Tensor | None:
        """The logits of the head's linear classifier, if it has one."""
        return None

    def nearest_class(self, output: HeadOutput) -> Tensor | None:
        """(B,). The class of the most similar unit, for the committee's third criterion."""
        return None

    def losses(self, step: Step) -> dict[str, Tensor]:
        """The head's own terms, weighted. In a plain loop, the outputs in `step` have no `detail`."""
        return {}

    def observe(self, step: Step) -> dict[str, Tensor]:
        """Learn from a step without the optimizer, and return figures for the log."""
        return {}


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
        features = Features.of(encoded)
        none = torch.zeros(len(labels), dtype=torch.bool)

        def encode(rows: Tensor) -> Iterator[tuple[Tensor, Features]]:
            yield rows, Features(features.maps[rows], features.pooled[rows])

        return cls(labels.cpu(), torch.full(none.shape, SOURCE), torch.arange(len(labels)), encode, none, none)

    @property
    def doubted(self) -> Tensor:
        """Marks the suspects, but for those of a class that has no other labelled image."""
        return self.suspect & torch.isin(self.labels, self.labels[(self.domains == SOURCE) & ~self.suspect])


class EvidenceHead(Head):
    """Each class has U *units*, examples, prototypes or slots, each from a training image."""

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
