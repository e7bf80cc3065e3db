"""A network as a function from images to features."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from tcpl_plugin.backbones.layout import as_maps, with_pooled
from tcpl_plugin.features import Features


class Backbone(nn.Module):
    """A network without its classifier. `mean` and `std` are the input statistics its weights expect.

    `network` has timm's interface. One that is not timm's may give both its outputs from `own_features`.
    """

    def __init__(self, network: Any, pooled_output: bool = True) -> None:
        super().__init__()
        self.network, self.pooled_output = network, pooled_output
        self.out_features: int = network.num_features
        self.mean: tuple[float, ...] = tuple(network.pretrained_cfg["mean"])
        self.std: tuple[float, ...] = tuple(network.pretrained_cfg["std"])
        self.blueprint: dict[str, Any] | None = getattr(network, "blueprint", None)

    def forward(self, images: Tensor) -> Tensor:
        """Maps (B, D, H, W), which is what tllib expects of a backbone."""
        return as_maps(self.network.forward_features(images), self.network)

    def encode(self, images: Tensor) -> Features:
        return self.own_features(images) if self.pooled_output else Features.of(self(images))

    def own_features(self, images: Tensor) -> Features:
        """With the network's own pooled output, which for a convolutional one is the mean."""
        if hasattr(self.network, "own_features"):
            return self.network.own_features(images)
        output = self.network.forward_features(images)
        pooled = self.network.forward_head(output, pre_logits=True) if output.ndim == 3 else None
        return with_pooled(as_maps(output, self.network), pooled)


def fingerprint(module: nn.Module) -> str:
    """A digest of a module's structure and of every weight."""
    digest = hashlib.sha256(repr(module).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
