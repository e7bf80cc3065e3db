"""From whatever a network gives to maps and a pooled vector."""

import math

from torch import Tensor, nn

from tcpl_plugin.utils.errors import TcplError, flag
from tcpl_plugin.utils.features import Features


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


def with_pooled(maps: Tensor, pooled: Tensor | None) -> Features:
    """Heads take both at one width, so a vector of another width gives way to the mean, as a missing one does."""
    fits = pooled is not None and pooled.shape == maps.shape[:2]
    return Features.of(Features(maps, pooled) if fits else maps)  # type: ignore[arg-type]
