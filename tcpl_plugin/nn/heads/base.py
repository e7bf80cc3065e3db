"""What every head offers to training and prediction."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tcpl_plugin.utils.features import Encoded, Features
from tcpl_plugin.utils.options import Options
from tcpl_plugin.utils.sampling import UNSET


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
