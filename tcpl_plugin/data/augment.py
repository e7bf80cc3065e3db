"""Weak views (a crop and a flip) and FixMatch's strong ones, made in batches on the images' device.

Every random number is drawn on the CPU, so a seed gives the same views on any device and nothing waits for a GPU.
"""

import math
from collections.abc import Callable
from typing import Literal

import torch
from pydantic import Field
from torch import Generator, Tensor

from tcpl_plugin.data import operations as ops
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
WIDEST_ASPECT = 4 / 3


class AugmentOptions(Options):
    crop: Literal["resized", "random", "centre"] = "resized"
    """Training crop: of random area and shape, of fixed size at a random place, or the central one."""
    min_area: float = Field(default=0.5, gt=0, le=1)
    """Smallest share of the image that a resized crop keeps."""
    flip: bool = True
    """Mirror half of the views. Turn it off for text and digits."""
    operations: int = Field(default=2, ge=0)
    """Random operations in a strong view."""
    cutout: float = Field(default=0.5, ge=0, le=1)
    """Largest side of a strong view's grey square, as a share of the image's."""


def weak_view(pixels: Tensor, size: int, options: AugmentOptions, generator: Generator) -> Tensor:
    """A random crop and flip of each image: from uint8 (B, 3, H, W) to floats of 0 to 255 (B, 3, size, size)."""
    area, aspect, across, down, mirror = torch.rand(5, len(pixels), generator=generator)
    if options.crop == "resized":
        area = options.min_area + area * (1 - options.min_area)
        aspect = ((2 * aspect - 1) * math.log(WIDEST_ASPECT)).exp()
        width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
    else:
        width = height = torch.full_like(area, size / pixels.shape[-1])
    matrices = torch.zeros(len(pixels), 2, 3)
    matrices[:, 0, 0] = torch.where((mirror < 0.5) & options.flip, -width, width)
    matrices[:, 1, 1] = height
    if options.crop != "centre":
        matrices[:, 0, 2] = (2 * across - 1) * (1 - width)
        matrices[:, 1, 2] = (2 * down - 1) * (1 - height)
    return ops.warp(pixels, send(matrices, pixels.device), size, padding="border")


def strong_view(pixels: Tensor, size: int, options: AugmentOptions, generator: Generator) -> Tensor:
    """A weak view, then RandAugment and Cutout, as in FixMatch (Sohn et al., 2020)."""
    views = weak_view(pixels, size, options, generator)
    for _ in range(options.operations):
        choices = torch.randint(len(RAND_AUGMENT), (len(views),), generator=generator)
        strengths = send(torch.rand(len(views), generator=generator), views.device)
        for choice in choices.unique().tolist():
            operation, low, high = RAND_AUGMENT[choice]
            rows = send((choices == choice).nonzero()[:, 0], views.device)
            views[rows] = operation(views[rows], low + (high - low) * strengths[rows])
    centres = torch.rand(len(views), 2, generator=generator)
    reach = torch.rand(len(views), 1, generator=generator) * options.cutout / 2
    return ops.cutout(views, send(torch.cat([centres - reach, centres + reach], 1), views.device))
