"""What a backbone makes of images."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Features(NamedTuple):
    """A head's input: `maps` (B, D, H, W) and `pooled` (B, D). `Features.of(maps)` pools bare maps by their mean."""

    maps: Tensor
    """(B, D, H, W). The patches, in the image's order."""
    pooled: Tensor
    """(B, D). The backbone's own summary: its class token, its attention pool or the mean of the maps."""

    @classmethod
    def of(cls, encoded: "Encoded") -> "Features":
        """In fp32. Bare maps are pooled by their mean."""
        if isinstance(encoded, Tensor):
            return cls(maps := encoded.float(), maps.mean((2, 3)))
        return cls(encoded.maps.float(), encoded.pooled.float())


Encoded = Features | Tensor


def concatenated(batches: Sequence[Encoded]) -> Encoded:
    """Of images, or of the cached features that stand in for them."""
    if isinstance(batches[0], Features):
        return Features(*map(torch.cat, zip(*batches, strict=True)))
    return torch.cat(list(batches))  # type: ignore[arg-type]
