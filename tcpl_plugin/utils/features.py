"""What a backbone makes of images, and moving a step's tensors between devices and processes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn

from tcpl_plugin.utils.errors import TcplError, flag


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
            maps = encoded.float()
            return cls(maps, maps.mean((2, 3)))
        return cls(encoded.maps.float(), encoded.pooled.float())


Encoded = Features | Tensor


def concatenated(batches: Sequence[Encoded]) -> Encoded:
    """Of images, or of the cached features that stand in for them."""
    if isinstance(batches[0], Features):
        return Features(*map(torch.cat, zip(*batches, strict=True)))
    return torch.cat(list(batches))  # type: ignore[arg-type]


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


def rows_of(encoded: Encoded, start: int, stop: int) -> Encoded:
    if isinstance(encoded, Features):
        return Features(encoded.maps[start:stop], encoded.pooled[start:stop])
    return encoded[start:stop]


def as_grey(images: Tensor) -> Tensor:
    """RGB images (B, 3, H, W) as one channel, by Pillow's weights. Those that have one stay as they are."""
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which does not wait for a CUDA device.

    Other copies must wait. One to the host can be read before it has landed, and one to MPS can read its source after
    that has been freed (pytorch/pytorch#189690).
    """
    if device.type != "cuda":
        return tensor.to(device)
    if tensor.is_cpu and not tensor.is_pinned():  # a copy from pageable memory may wait, whatever it is told
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


def in_process_group() -> bool:
    """Ours, or one that a user's own loop has started."""
    return distributed.is_available() and distributed.is_initialized()


def gathered_in_step(rows: Tensor) -> Tensor:
    """The rows of every rank, without a gradient. It is for a training step, which every rank takes."""
    if not in_process_group():
        return rows
    rows = rows.detach().contiguous()
    everyone = [torch.empty_like(rows) for _ in range(distributed.get_world_size())]
    distributed.all_gather(everyone, rows)
    return torch.cat(everyone)
