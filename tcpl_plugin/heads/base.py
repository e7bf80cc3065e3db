"""What every head offers to training, prediction and explanation."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tcpl_plugin.errors import TcplError
from tcpl_plugin.options import Options

DOMAINS = ("source", "target")
SOURCE, TARGET = range(len(DOMAINS))
UNKNOWN = -1


class HeadOutput(NamedTuple):
    logits: Tensor
    """(B, C). Cross-entropy, alignment and the committee use these."""
    features: Tensor
    """(B, features_dim). Alignment works on these."""
    detail: Tensor | None = None
    """(B, ...). Whatever else the head's own methods need."""

    def rows(self, start: int, stop: int) -> "HeadOutput":
        detail = None if self.detail is None else self.detail[start:stop]
        return HeadOutput(self.logits[start:stop], self.features[start:stop], detail)


class Step(NamedTuple):
    """The head's outputs in one training step, with what is known about the images."""

    source: HeadOutput
    labels: Tensor
    images: Tensor
    """The source images' indices."""
    target: HeadOutput | None = None
    strong: HeadOutput | None = None
    """Strong views of pseudo-labelled target images."""
    pseudo_labels: Tensor | None = None
    """Theirs; UNKNOWN while the committee has accepted none."""


class Evidence(NamedTuple):
    """The K terms, similarity × weight, of one class's score for each of B images."""

    units: Tensor
    """(B, K). Which of the class's prototypes or slots; UNKNOWN marks a term that does not exist."""
    similarity: Tensor
    weight: Tensor
    boxes: Tensor | None = None
    """(B, K, 4). Where each unit matched: left, top, right, bottom, as fractions of the input."""
    maps: Tensor | None = None
    """(B, K, H, W). Each unit's similarity across the image."""


class Matches(NamedTuple):
    """B images against every unit of every class: (B, C, U), and boxes (B, C, U, 4) as in `Evidence`."""

    similarity: Tensor
    cosine: Tensor
    boxes: Tensor | None = None


class Origins(NamedTuple):
    """The training image behind each of the U units of each class. UNKNOWN marks a unit that is not in use."""

    images: Tensor
    """(C, U). Index within its domain."""
    domains: Tensor
    """(C, U). SOURCE or TARGET."""
    boxes: Tensor | None = None
    """(C, U, 4), as in `Evidence`."""

    def in_use(self) -> list[tuple[int, int]]:
        """The domain and image of each unit in use, class by class."""
        used = self.images != UNKNOWN
        return list(zip(self.domains[used].tolist(), self.images[used].tolist(), strict=True))


@dataclass(frozen=True)
class Examples:
    """Clean training images with a label or a pseudo-label, one a row. The tensors are on the host."""

    labels: Tensor
    domains: Tensor
    images: Tensor
    encode: Callable[[Tensor], Iterator[tuple[Tensor, Tensor]]]
    """Given rows, yields them in batches of (rows, feature maps)."""


def in_fp32(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run a method of one tensor outside autocast: in bf16, cosines near 1 are only 0.004 apart."""

    @functools.wraps(method)
    def wrapper(self: Any, tensor: Tensor, *arguments: Any) -> Any:
        with torch.autocast(tensor.device.type, enabled=False):
            return method(self, tensor.float(), *arguments)

    return wrapper


def known_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over the batch, in which an UNKNOWN label counts as 0: few labels weigh little."""
    return nn.functional.cross_entropy(logits, labels, ignore_index=UNKNOWN, reduction="sum") / len(labels)


class Head(nn.Module):
    """Feature maps (B, D, H, W) to class scores. Built as `Head(in_features, num_classes, options)`.

    A subclass writes `features` and `forward`. One that sets `unit_name` also writes `anchor`, `evidence`, `matches`,
    `origins`, `unit_weights` and `remove`.
    """

    options_type: ClassVar[type[Options]]
    unit_name: ClassVar[str | None] = None
    """What one piece of evidence is called, or None for a head that has no evidence."""
    needs_patches: ClassVar[bool] = False
    """Whether the maps must reach it unpooled. Otherwise it may be given their mean, as a map of one cell."""
    learns_values: ClassVar[bool] = False
    """Whether `source_values` can say how well each source image stands for its class."""

    def __init__(self, in_features: int, num_classes: int, options: Any) -> None:
        super().__init__()
        self.num_classes, self.options = num_classes, options
        self.features_dim: int = options.width

    def features(self, maps: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, maps: Tensor) -> HeadOutput:
        raise NotImplementedError

    def scores(self, output: HeadOutput) -> Tensor:
        """(B, C). The answer is the class with the highest."""
        return output.logits

    def confidence(self, scores: Tensor) -> Tensor:
        """(B,) in [0, 1]. Rejection drops the lowest first."""
        return scores.softmax(1).amax(1)

    def probabilities(self, output: HeadOutput) -> Tensor:
        """(B, C), summing to 1 over the classes, for the label-free validators."""
        return self.scores(output).softmax(1)

    def linear_logits(self, output: HeadOutput) -> Tensor | None:
        """The logits of the head's linear classifier, if it has one."""
        return None

    def nearest_class(self, output: HeadOutput) -> Tensor | None:
        """(B,). The class of the most similar unit, for the committee's third criterion."""
        return None

    def losses(self, step: Step) -> dict[str, Tensor]:
        """The head's own terms, weighted."""
        return {}

    def target_losses(self, target: HeadOutput) -> dict[str, Tensor]:
        """Those of its terms that need no label. Some of tllib's scripts show the target in a call of its own."""
        return {}

    def observe(self, step: Step) -> dict[str, Tensor]:
        """Learn from a step without the optimizer, and return figures for the log."""
        return {}

    def anchor_points(self, epochs: float) -> list[float]:
        """Fractions of a run of `epochs` source epochs at which to `anchor`, besides its end."""
        return []

    def anchor(self, examples: Examples) -> None:
        """Make every unit exactly what the present weights see in a clean training image."""

    def evidence(self, maps: Tensor, classes: Tensor) -> Evidence:
        raise NotImplementedError

    def weakest_evidence(self, maps: Tensor, classes: Tensor, count: int) -> Evidence | None:
        """The class's units that would contribute least, for a head whose evidence leaves some units out."""
        return None

    def scores_without(self, maps: Tensor, classes: Tensor, units: Tensor) -> Tensor:
        """(B,). Each class's score were the units marked in (B, U) gone, for a head whose evidence has no boxes."""
        raise NotImplementedError

    def matches(self, maps: Tensor) -> Matches:
        raise NotImplementedError

    def origins(self) -> Origins:
        nothing = torch.empty(self.num_classes, 0, dtype=torch.long)
        return Origins(nothing, nothing)

    def unit_weights(self) -> Tensor:
        """(C, U). What each unit's similarity is multiplied by in its own class's score, up to a common factor."""
        raise NotImplementedError

    def source_values(self, features: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def remove(self, units: Tensor) -> None:
        """Take the units marked in a (C, U) mask out of every score."""
        raise NotImplementedError

    def require_evidence(self) -> None:
        if self.unit_name is None:
            raise TcplError("This run's head keeps no evidence. Train with --head prototype or --head memory.")
