"""From whatever a network gives to maps and a pooled vector."""

import math
from typing import Any

from torch import Tensor, nn

from tcpl_plugin.utils.errors import TcplError, flag


def as_maps(output: Tensor, network: nn.Module) -> Tensor:
    """Lay a network's vectors, tokens or channels-last maps out as (B, D, H, W)."""
    if output.ndim == 2:
        return output[:, :, None, None]
    if output.ndim == 3:
        patches = output[:, getattr(network, "num_prefix_tokens", 0) :]
        side = math.isqrt(patches.shape[1])
        if side * side != patches.shape[1]:
            raise TcplError(
                f"This backbone's tokens are not a square grid of patches. Choose another {flag('--backbone')}."
            )
        return patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    return output.permute(0, 3, 1, 2) if getattr(network, "output_fmt", "NCHW") == "NHWC" else output


class WrappedNetwork(nn.Module):
    """A network that is not timm's, with the two attributes of timm's that `Backbone` reads."""

    pretrained_cfg: dict[str, Any]
    num_features: int

    def outputs(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Maps (B, D, H, W), and pooled vectors if it has its own."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return self.outputs(images)[0]
