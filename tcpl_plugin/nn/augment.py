"""The pseudo-labeler's strong views, made in batches on the images' device.

Every random number is drawn on the CPU, so a seed gives the same views on any device and nothing waits for a GPU.
"""

import math
from typing import Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Generator, Tensor
from torch.nn import functional as F

from tcpl_plugin.utils.features import send
from tcpl_plugin.utils.options import Options

GREY = 128
# The ranges of `distorted_view`. The zoom goes both ways, since a target may be seen from nearer or from farther.
ZOOM, RADIANS, SHEAR, SHIFT = (0.5, 1.8), 0.35, 0.25, 0.2
SATURATION, CONTRAST, BRIGHTNESS = (0, 1.6), (0.5, 1.5), 0.15


class AugmentOptions(Options):
    crop: Literal["resized", "random", "centre"] = "resized"
    """Training crop: of random area and shape, of fixed size at a random place, or the central one."""
    min_area: float = Field(default=0.5, gt=0, le=1)
    """Smallest share of the image that a resized crop keeps."""
    max_area: float = Field(default=1, gt=0)
    """Largest share."""
    aspect: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    """The range of a resized crop's width over its height."""
    flip: bool = True
    """Mirror half of the views. Turn it off for text and digits."""
    operations: int = Field(default=2, ge=0)
    """Random operations in one of FixMatch's strong views."""
    cutout: float = Field(default=0.5, ge=0, le=1)
    """Largest side of a strong view's grey square, as a share of the image's."""


def distorted_view(inputs: Tensor, options: AugmentOptions, generator: Generator) -> Tensor:
    """A random warp, change of colour and Cutout of a model's inputs (B, C, H, W), however they are normalised."""

    def between(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(len(inputs), generator=generator)

    def for_each_image(amounts: Tensor) -> Tensor:
        return send(amounts, inputs.device)[:, None, None, None]

    zoom, angle = between(*map(math.log, ZOOM)).exp(), between(-RADIANS, RADIANS)
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    rows = [cos, between(-SHEAR, SHEAR) - sin, between(-SHIFT, SHIFT), sin, cos, between(-SHIFT, SHIFT)]
    matrices = send(torch.stack(rows, 1).view(-1, 2, 3), inputs.device)
    grid = F.affine_grid(matrices, list(inputs.shape), align_corners=False)
    views = F.grid_sample(inputs, grid, padding_mode="reflection", align_corners=False)

    low, high = inputs.amin(), inputs.amax()
    views = torch.lerp(views.mean(1, keepdim=True), views, for_each_image(between(*SATURATION)))
    views = torch.lerp(views.mean((1, 2, 3), keepdim=True), views, for_each_image(between(*CONTRAST)))
    views = views + for_each_image(between(-BRIGHTNESS, BRIGHTNESS)) * (high - low)
    return cutout(views.clamp(low, high), cutout_boxes(inputs, options, generator), fill=0)


def cutout_boxes(views: Tensor, options: AugmentOptions, generator: Generator) -> Tensor:
    centres = torch.rand(len(views), 2, generator=generator)
    reach = torch.rand(len(views), 1, generator=generator) * options.cutout / 2
    return send(torch.cat([centres - reach, centres + reach], 1), views.device)


def cutout(images: Tensor, boxes: Tensor, fill: float = GREY) -> Tensor:
    """Paint boxes (B, 4) grey. They are fractions: left, top, right, bottom."""
    down, across = ((torch.arange(side, device=boxes.device) + 0.5) / side for side in images.shape[2:])
    left, top, right, bottom = boxes[..., None].unbind(1)
    rows = (down >= top) & (down < bottom)
    columns = (across >= left) & (across < right)
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None], fill)
