"""The base of the networks that are not timm's."""

from typing import Any

from torch import Tensor, nn


class WrappedNetwork(nn.Module):
    """A network that is not timm's, with the two attributes of timm's that `Backbone` reads."""

    pretrained_cfg: dict[str, Any]
    num_features: int

    def outputs(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Maps (B, D, H, W), and pooled vectors if it has its own."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return self.outputs(images)[0]
