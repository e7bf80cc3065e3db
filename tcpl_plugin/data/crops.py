"""Views of decoded images, made in batches on their device. The random numbers are drawn on the CPU."""

import torch
from torch import Generator, Tensor

from tcpl_plugin.nn.augment import AugmentOptions
from tcpl_plugin.nn.operations import rand_augment, warp
from tcpl_plugin.utils.transfer import send

CROP_TRIES = 10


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
    return warp(pixels, send(matrices, pixels.device), size, padding="border")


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
    return rand_augment(weak_view(pixels, size, options, generator), options, generator)
