"""What is asked of each library, and what it gives back."""

import logging
from dataclasses import dataclass
from typing import Any

from torch import nn

from tcpl_plugin.backbones.checkpoint import Checkpoint, Tensors
from tcpl_plugin.utils.progress import announce

logger = logging.getLogger(__name__)

IMAGENET_CLASSES = (1000, 1001)


@dataclass(frozen=True)
class Built:
    network: Any
    """With the attributes of a timm model that `Backbone` reads, and without a classifier."""
    blueprint: dict[str, Any] | None = None
    can_pool: bool = True
    """False if its pooling layers have random weights."""
    classifier: nn.Module | None = None
    """The user's whole model, from images to logits, if it has one output for each class."""


@dataclass(frozen=True)
class Request:
    """The arguments of `create_backbone`."""

    name: str
    image_size: int | None
    pretrained: bool
    checkpoint: Checkpoint | None
    blueprint: dict[str, Any] | None
    class_count: int | None

    @property
    def origin(self) -> str:
        return f"'{self.name}'" if self.checkpoint is None else str(self.checkpoint.path)

    def accepts_classifier(self, outputs: int) -> bool:
        """Whether a classifier with that many outputs can be the baseline. If not, the user is told."""
        if self.blueprint is not None:
            return False
        if outputs == self.class_count:
            return True
        if self.class_count is None or outputs in IMAGENET_CLASSES:
            announce(f"The {outputs}-class classifier of {self.origin} is not used.")
        else:
            logger.warning(
                "The classifier of %s has %d outputs and the source has %d classes, so it cannot be the baseline.",
                self.origin,
                outputs,
                self.class_count,
            )
        return False

    def pass_over(self, rest: Tensors) -> None:
        """Say that these layers of the checkpoint are not used, if there are any."""
        if not (layers := matrices(rest)):
            return
        if self.checkpoint is not None and self.checkpoint.run_card:
            announce(f"Only the backbone of {self.origin} is used. To go on from its classifier, give --from.")
        elif any(len(matrix) == self.class_count for matrix in layers.values()):
            logger.warning(
                "The classifier of %s cannot be the baseline, since '%s' has no place for its layers (%s). "
                "In Python, build the whole model and pass it as backbone=.",
                self.origin,
                self.name,
                ", ".join(layers),
            )
        elif len(layers) == 1:
            self.accepts_classifier(len(*layers.values()))
        else:
            announce(f"The {len(layers)} layers after the backbone in {self.origin} are not used.")


def matrices(tensors: Tensors) -> Tensors:
    """The weights of the linear and convolutional layers among them, by the layer's name."""
    weights = {key.removesuffix(".weight"): tensor for key, tensor in tensors.items() if key.endswith(".weight")}
    return {layer: weights[layer] for layer in sorted(weights) if weights[layer].ndim > 1}
