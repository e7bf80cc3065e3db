"""The patches of a feature map, which are square windows of several sizes, and the maps and boxes of a match."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.utils.features import Features

Pooling = Literal["average", "max"]
BOX_SHARE, BOX_RESOLUTION = 0.05, 112

BOX_AREA = 0.2
FLAT = 1.5
"""A map is flat if its best box holds less than this many times what an even spread would put there."""


def grid_shape(maps: Tensor, most: int) -> tuple[int, int]:
    """The maps' height and width, each divided by the least whole number that brings it to `most` or under."""
    height, width = (math.ceil(side / math.ceil(side / most)) for side in maps.shape[2:])
    return height, width


def coarsened(maps: Tensor, most: int) -> Tensor:
    """Adaptive average pooling down to `grid_shape`, as two products: MPS refuses it where sizes do not divide."""
    shape = grid_shape(maps, most)
    if shape == maps.shape[2:]:
        return maps
    return _bins(maps.shape[2], shape[0], maps) @ maps @ _bins(maps.shape[3], shape[1], maps).T


def _bins(length: int, count: int, like: Tensor) -> Tensor:
    """(count, length): each cell's weight in each bin."""
    cells = torch.arange(length, device=like.device)
    bins = torch.arange(count, device=like.device)[:, None]
    inside = (cells >= bins * length // count) & (cells < ((bins + 1) * length + count - 1) // count)
    return (inside / inside.sum(1, keepdim=True)).to(like.dtype)


def usable_sizes(sizes: Sequence[int], height: int, width: int) -> list[int]:
    """A patch must stay a part of its image, so a window wider than half of the map is narrowed to that."""
    return sorted({min(size, max(1, min(height, width) // 2)) for size in sizes})


def pool_windows(maps: Tensor, sizes: Sequence[int], pooling: Pooling) -> Tensor:
    """Maps (B, D, H, W) to patches (B, N, D): size by size, and row by row within a size."""
    pool = F.avg_pool2d if pooling == "average" else F.max_pool2d
    pooled = [pool(maps, size, 1) for size in usable_sizes(sizes, *maps.shape[2:])]
    return torch.cat([level.flatten(2).transpose(1, 2) for level in pooled], 1)


def window_places(sizes: Sequence[int], height: int, width: int, device: torch.device) -> Tensor:
    """(N, 3): each patch's size, top row and left column, in the order of `pool_windows`."""
    parts = []
    for size in usable_sizes(sizes, height, width):
        cells = torch.arange((height - size + 1) * (width - size + 1), device=device)
        across = width - size + 1
        parts.append(torch.stack([torch.full_like(cells, size), cells // across, cells % across], 1))
    return torch.cat(parts)


def window_boxes(places: Tensor, height: int, width: int) -> Tensor:
    """Places (..., 3) as boxes (..., 4): left, top, right and bottom, in fractions of the map."""
    size, row, column = places.unbind(-1)
    return torch.stack([column / width, row / height, (column + size) / width, (row + size) / height], -1)


def window_overlaps(boxes: Tensor) -> Tensor:
    """(N, N): the intersection over the union of each two boxes (N, 4)."""
    sides = (boxes[:, None, 2:].minimum(boxes[:, 2:]) - boxes[:, None, :2].maximum(boxes[:, :2])).clamp(min=0)
    common = sides[..., 0] * sides[..., 1]
    return common / (common.diagonal()[:, None] + common.diagonal() - common)


def best_patches(similarities: Tensor) -> Tensor:
    """(B, C, M): each prototype's best patch, from `similarities` (B, N, C, M)."""
    if not similarities.is_cpu or torch.compiler.is_compiling():
        return similarities.detach().max(1).indices
    # On a CPU, `max` is not vectorised across a middle dimension, and pooling is.
    columns = similarities.detach().flatten(2)[:, :, None].permute(0, 3, 1, 2)
    return F.max_pool2d(columns, (columns.shape[2], 1), return_indices=True)[1].view_as(similarities[:, 0])


def distinct_winners(similarities: Tensor, clashes: Tensor, in_use: Tensor) -> Tensor:
    """(B, C, M): each prototype's best patch, of those that clash least with the patches of its class's earlier ones.

    `similarities` are (B, N, C, M), `clashes` (N, N), and `in_use` (C, M) or (B, C, M).
    """
    columns, winners = similarities.detach().permute(3, 0, 2, 1).contiguous(), []
    barred = torch.zeros_like(columns[0])
    for column, counts in zip(columns, in_use.unbind(-1), strict=True):
        winners.append((column - 1000 * barred).argmax(2))
        barred = barred + clashes[winners[-1]] * counts[..., None]
    return torch.stack(winners, 2)


def spread_over_cells(values: Tensor, chosen_sizes: Tensor, places: Tensor, height: int, width: int) -> Tensor:
    """Per-patch `values` (..., N) as maps (..., H, W): at each cell, the mean over the chosen size's patches on it."""
    size, row, column = places[:, :, None].unbind(1)
    rows = torch.arange(height, device=places.device)
    columns = torch.arange(width, device=places.device)
    covers = ((rows >= row) & (rows < row + size))[:, :, None] & ((columns >= column) & (columns < column + size))[
        :, None
    ]
    cover = covers.flatten(1).float()
    counted = (places[:, 0] == chosen_sizes[..., None]).float()
    return ((values * counted) @ cover / (counted @ cover)).unflatten(-1, (height, width))


def percentile_boxes(maps: Tensor) -> Tensor:
    """TCPL's boxes (..., 4): the smallest around the top 5% of each of `maps` (..., H, W), once it is upsampled."""
    side = BOX_RESOLUTION
    pixels = F.interpolate(maps.reshape(-1, 1, *maps.shape[-2:]), side, mode="bilinear")[:, 0]
    least = pixels.flatten(1).topk(round(BOX_SHARE * side**2)).values[:, -1]
    inside = torch.stack([pixels.amax(1), pixels.amax(2)], 1) >= least[:, None, None]  # columns, then rows
    positions = torch.arange(side, device=maps.device)
    first = torch.where(inside, positions, side).amin(2)
    last = torch.where(inside, positions, 0).amax(2)
    return (torch.cat([first, last + 1], 1) / side).reshape(*maps.shape[:-2], 4)


def pools_by_mean(features: Features) -> bool:
    """Whether a map gives each cell's exact share. Under a class token or attention pooling it does not."""
    return bool((features.maps.mean((2, 3)) - features.pooled).norm() <= 0.01 * features.pooled.norm())


def adding_up_to(maps: Tensor, totals: Tensor) -> Tensor:
    """Shift each map (..., H, W) evenly, so that its sum is its total (...)."""
    return maps + (totals - maps.sum((-2, -1)))[..., None, None] / (maps.shape[-2] * maps.shape[-1])


def hottest_boxes(maps: Tensor) -> Tensor:
    """(B, K, 4). The window of about a fifth of each map (B, K, H, W) with the highest sum, or all of a flat map."""
    height, width = maps.shape[2:]
    tall, wide = (max(1, round(side * BOX_AREA**0.5)) for side in (height, width))
    best, place = F.avg_pool2d(maps, (tall, wide), stride=1).flatten(2).max(2)
    top, left = place // (width - wide + 1), place % (width - wide + 1)
    boxes = torch.stack([left / width, top / height, (left + wide) / width, (top + tall) / height], 2)
    mean = maps.mean((2, 3))
    flat = best - mean <= (FLAT - 1) * mean.abs()
    return torch.where(flat[..., None], boxes.new_tensor([0, 0, 1, 1]), boxes)
