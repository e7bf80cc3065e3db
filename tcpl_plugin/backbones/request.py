"""What is asked of each library, and what it gives back."""

from typing import Any, NamedTuple

from torch import nn

from tcpl_plugin.backbones.checkpoint import Checkpoint


class Request(NamedTuple):
    """The arguments of `create_backbone`."""

    name: str
    image_size: int | None
    pretrained: bool
    checkpoint: Checkpoint | None
    blueprint: dict[str, Any] | None
    class_count: int | None


class Built(NamedTuple):
    network: Any
    """Without a classifier: a timm model, or a `WrappedNetwork`."""
    blueprint: dict[str, Any] | None = None
    can_pool: bool = True
    """False if its pooling layers have random weights."""
    classifier: nn.Module | None = None
    """The user's whole model, from images to logits, if it has one output for each class."""
    last_layers: dict[str, int] | None = None
    """The number of outputs of each layer that came after the backbone."""
