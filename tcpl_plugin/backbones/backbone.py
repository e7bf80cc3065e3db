"""A network as a function from images to features."""

import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tcpl_plugin.backbones.own import OwnNetwork
from tcpl_plugin.backbones.preprocessing import from_config
from tcpl_plugin.backbones.probing import WrappedNetwork, in_eval_mode, noise_image
from tcpl_plugin.utils.features import Features, as_maps


class OwnClassifier(NamedTuple):
    """Holds a user's model beside a backbone, and keeps it out of the backbone's parameters and state."""

    model: nn.Module
    """From images (B, 3, S, S) to logits (B, C)."""


class Backbone(nn.Module):
    """A network without its classifier, from images (B, 3, S, S) to feature maps and a pooled vector.

    Args:
        network: A timm model, or a `WrappedNetwork`.
        pooled_output: Whether `encode` pools as the network does, or else by the mean of the maps.
        image_size: S. By default, the network's own.

    Attributes:
        out_features: The width D of the maps and of the pooled vector.
        preprocessing: What its weights expect of an image.
        blueprint: What a run stores, beside the name, to build the same architecture again.
        own_classifier: The whole model that it came from, if that has an output for each of the source's classes.
    """

    def __init__(self, network: Any, pooled_output: bool = True, image_size: int | None = None) -> None:
        super().__init__()
        self.network, self.pooled_output = network, pooled_output
        self.out_features: int = network.num_features
        self.preprocessing = from_config(network.pretrained_cfg, image_size)
        self.blueprint: dict[str, Any] | None = None
        self.adapted_layers: list[str] = []
        self.own_classifier: OwnClassifier | None = None

    @property
    def is_own(self) -> bool:
        """Whether it came as a user's code."""
        return "own" in (self.blueprint or {})

    def placed(self, device: torch.device) -> "Backbone":
        """On that device, and channels-last unless a user's code may not expect that."""
        if isinstance(self.network, OwnNetwork):
            return self.to(device)
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def sample(self, size: int) -> Tensor:
        """The mean of the maps and the pooled vector (2, D) of one fixed image. Unlike the weights, they show code."""
        with in_eval_mode(self):
            maps, pooled = self.own_features(noise_image(size).to(next(self.parameters()).device))
        return torch.cat([maps.mean((2, 3)), pooled]).cpu()

    def forward(self, images: Tensor) -> Tensor:
        """Maps (B, D, H, W), which is what tllib expects of a backbone."""
        return as_maps(getattr(self.network, "forward_features", self.network)(images), self.network)

    def encode(self, images: Tensor) -> Features:
        return self.own_features(images) if self.pooled_output else Features.of(self(images))

    def own_features(self, images: Tensor) -> Features:
        """With the network's own pooled output, which for a convolutional one is the mean."""
        if isinstance(self.network, WrappedNetwork):
            maps, pooled = self.network.outputs(images)
        else:
            output = self.network.forward_features(images)
            maps = as_maps(output, self.network)
            pooled = self.network.forward_head(output, pre_logits=True) if output.ndim == 3 else None
        # Heads take both at one width, so a vector of another width gives way to the mean.
        return Features.of(maps if pooled is None or pooled.shape != maps.shape[:2] else Features(maps, pooled))


def alike(sample: Tensor, other: Tensor) -> bool:
    """Whether two samples differ by no more than two devices would."""
    return sample.shape == other.shape and bool((sample - other).norm() <= 0.02 * other.norm())


def fingerprint(module: nn.Module) -> str:
    """A digest of a module's structure and of every weight."""
    digest = hashlib.sha256(repr(module).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
