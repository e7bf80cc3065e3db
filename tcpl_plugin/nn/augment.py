"""Weak views (a crop and a flip) and strong ones, made in batches on the images' device.

Every random number is drawn on the CPU, so a seed gives the same views on any device and nothing waits for a GPU.
"""

import math
from collections.abc import Callable
from typing import Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Generator, Tensor
from torch.nn import functional as F

from tcpl_plugin.nn import operations as ops
from tcpl_plugin.utils.options import Options
from tcpl_plugin.utils.transfer import send

# Each operation with the range that its amount is drawn from.
RAND_AUGMENT: list[tuple[Callable[[Tensor, Tensor], Tensor], float, float]] = [
    (ops.identity, 0, 0),
    (ops.autocontrast, 0, 0),
    (ops.equalize, 0, 0),
    (ops.brightness, 0.05, 0.95),
    (ops.saturation, 0.05, 0.95),
    (ops.contrast, 0.05, 0.95),
    (ops.sharpness, 0.05, 0.95),
    (ops.posterize, 4, 8.99),
    (ops.solarize, 0, 256),
    (ops.rotate, -30, 30),
    (ops.shear_x, -0.3, 0.3),
    (ops.shear_y, -0.3, 0.3),
    (ops.translate_x, -0.3, 0.3),
    (ops.translate_y, -0.3, 0.3),
]
CROP_TRIES = 10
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


def weak_view(pixels: Tensor, size: int, options: AugmentOptions, generator: Generator) -> Tensor:
    """A random crop and flip of each image: from uint8 (B, C, S, S) to uint8 (B, C, size, size)."""
    across, down, mirror = torch.rand(3, len(pixels), generator=generator)
    mirrored, side = (mirror < 0.5) & options.flip, pixels.shape[-1]
    if options.crop == "centre" and (side - size) % 2 == 0:  # whole pixels, which need no resampling
        margin = (side - size) // 2
        views = pixels[..., margin : margin + size, margin : margin + size]
        if not options.flip:
            return views
        return torch.where(send(mirrored, views.device)[:, None, None, None], views.flip(3), views)
    if options.crop == "resized":
        width, height = _crop_sides(len(pixels), options, generator)
    else:
        width = height = torch.full_like(across, size / side)
    if options.crop == "random" and side > size:  # at whole pixels, or every view would be blurred
        across, down = (((side - size + 1) * place).floor() / (side - size) for place in (across, down))
    matrices = torch.zeros(len(pixels), 2, 3)
    matrices[:, 0, 0] = torch.where(mirrored, -width, width)
    matrices[:, 1, 1] = height
    if options.crop != "centre":
        matrices[:, 0, 2] = (2 * across - 1) * (1 - width)
        matrices[:, 1, 2] = (2 * down - 1) * (1 - height)
    return ops.warp(pixels, send(matrices, pixels.device), size, padding="border")


def _crop_sides(count: int, options: AugmentOptions, generator: Generator) -> tuple[Tensor, Tensor]:
    """Widths and heights as torchvision's RandomResizedCrop draws them: the first of ten tries that fits."""
    area, aspect = torch.rand(2, count, CROP_TRIES, generator=generator)
    area = options.min_area + area * (options.max_area - options.min_area)
    narrowest, widest = options.aspect
    aspect = narrowest * (widest / narrowest) ** aspect
    width, height = (area * aspect).sqrt(), (area / aspect).sqrt()
    fits = (width <= 1) & (height <= 1)
    first = fits.int().argmax(1, keepdim=True)
    width = torch.where(fits.any(1), width.gather(1, first)[:, 0], min(1, widest))
    height = torch.where(fits.any(1), height.gather(1, first)[:, 0], min(1, 1 / narrowest))
    return width, height


def strong_view(pixels: Tensor, size: int, options: AugmentOptions, generator: Generator) -> Tensor:
    """A weak view, then RandAugment and Cutout, as in FixMatch (Sohn et al., 2020)."""
    return _rand_augment(weak_view(pixels, size, options, generator), options, generator)


def fixmatch_view(inputs: Tensor, options: AugmentOptions, generator: Generator) -> Tensor:
    """RandAugment and Cutout on a model's inputs (B, C, H, W). Each channel's extremes stand for black and white."""
    low, high = inputs.amin((0, 2, 3), keepdim=True), inputs.amax((0, 2, 3), keepdim=True)
    level = (high - low).clamp(min=1e-6) / 255
    square = F.interpolate((inputs - low) / level, max(inputs.shape[2:]), mode="bilinear")
    views = _rand_augment(square.round().to(torch.uint8), options, generator)
    return F.interpolate(views.float(), inputs.shape[2:], mode="bilinear") * level + low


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
    return ops.cutout(views.clamp(low, high), _cutout_boxes(inputs, options, generator), fill=0)


def _rand_augment(views: Tensor, options: AugmentOptions, generator: Generator) -> Tensor:
    for _ in range(options.operations):
        choices = torch.randint(len(RAND_AUGMENT), (len(views),), generator=generator)
        strengths = send(torch.rand(len(views), generator=generator), views.device)
        for choice in choices.unique().tolist():
            operation, low, high = RAND_AUGMENT[choice]
            rows = send((choices == choice).nonzero()[:, 0], views.device)
            views[rows] = operation(views[rows], low + (high - low) * strengths[rows])
    return ops.cutout(views, _cutout_boxes(views, options, generator))


def _cutout_boxes(views: Tensor, options: AugmentOptions, generator: Generator) -> Tensor:
    centres = torch.rand(len(views), 2, generator=generator)
    reach = torch.rand(len(views), 1, generator=generator) * options.cutout / 2
    return send(torch.cat([centres - reach, centres + reach], 1), views.device)
