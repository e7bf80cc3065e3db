"""FixMatch's strong views. An operation takes a uint8 batch (B, 3, H, W), and an amount for each image (B,).

torchvision applies one amount to a whole batch, which would give every image of a step the same view.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from tcpl_plugin.nn.augment import GREY, AugmentOptions, cutout, cutout_boxes
from tcpl_plugin.utils.features import send


def _each(amount: Tensor) -> Tensor:
    return amount[:, None, None, None]


def _grey(images: Tensor) -> Tensor:
    from torchvision.transforms.v2.functional import rgb_to_grayscale

    return rgb_to_grayscale(images)


def _blend(images: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(other.float(), images.float(), _each(factor)).clamp_(0, 255).to(torch.uint8)


def identity(images: Tensor, _: Tensor) -> Tensor:
    return images


def autocontrast(images: Tensor, _: Tensor) -> Tensor:
    low = images.amin((2, 3), keepdim=True)
    high = images.amax((2, 3), keepdim=True)
    stretched = (images - low) * (255 / (high - low).clamp(min=1))
    return torch.where(high > low, stretched.clamp_(0, 255).to(torch.uint8), images)


def equalize(images: Tensor, _: Tensor) -> Tensor:
    from torchvision.transforms.v2.functional import equalize

    return equalize(images)


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return _blend(images, images.new_zeros(()), factor)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return _blend(images, _grey(images), factor)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return _blend(images, _grey(images).float().mean((1, 2, 3), keepdim=True), factor)


def sharpness(images: Tensor, factor: Tensor) -> Tensor:
    inner = images[..., 1:-1, 1:-1]
    blurred = images.clone()
    blurred[..., 1:-1, 1:-1] = ((9 * F.avg_pool2d(images.float(), 3, 1) + 4.0 * inner) / 13).round_()
    return _blend(images, blurred, factor)


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    dropped = _each(8 - bits.to(torch.uint8))
    return images >> dropped << dropped


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    return torch.where(images >= _each(threshold), 255 - images, images)


def warp(images: Tensor, matrices: Tensor, side: int, padding: str = "zeros") -> Tensor:
    """Resample through affine maps (B, 2, 3) from output to input, both on [-1, 1]. Zero padding shows grey."""
    with torch.autocast(images.device.type, enabled=False):  # a bf16 grid is off by half a pixel
        grid = F.affine_grid(matrices, [*images.shape[:2], side, side], align_corners=False)
    sampled = F.grid_sample(images.float() - GREY, grid, padding_mode=padding, align_corners=False)
    return sampled.add_(GREY).round_().to(torch.uint8)


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    cos = degrees.deg2rad().cos()
    sin = degrees.deg2rad().sin()
    zero = torch.zeros_like(degrees)
    return warp(images, torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3), images.shape[-1])


def _with_entry(row: int, column: int, factor: int, images: Tensor, amount: Tensor) -> Tensor:
    matrices = torch.eye(2, 3, device=images.device).repeat(len(images), 1, 1)
    matrices[:, row, column] = factor * amount
    return warp(images, matrices, images.shape[-1])


# By a slope, and by a fraction of the side.
shear_x = partial(_with_entry, 0, 1, 1)
shear_y = partial(_with_entry, 1, 0, 1)
translate_x = partial(_with_entry, 0, 2, -2)
translate_y = partial(_with_entry, 1, 2, -2)


# Each operation with the range that its amount is drawn from.
RAND_AUGMENT: list[tuple[Callable[[Tensor, Tensor], Tensor], float, float]] = [
    (identity, 0, 0),
    (autocontrast, 0, 0),
    (equalize, 0, 0),
    (brightness, 0.05, 0.95),
    (saturation, 0.05, 0.95),
    (contrast, 0.05, 0.95),
    (sharpness, 0.05, 0.95),
    (posterize, 4, 8.99),
    (solarize, 0, 256),
    (rotate, -30, 30),
    (shear_x, -0.3, 0.3),
    (shear_y, -0.3, 0.3),
    (translate_x, -0.3, 0.3),
    (translate_y, -0.3, 0.3),
]


def rand_augment(views: Tensor, options: AugmentOptions, generator: Generator) -> Tensor:
    for _ in range(options.operations):
        choices = torch.randint(len(RAND_AUGMENT), (len(views),), generator=generator)
        strengths = send(torch.rand(len(views), generator=generator), views.device)
        for choice in choices.unique().tolist():
            operation, low, high = RAND_AUGMENT[choice]
            rows = send((choices == choice).nonzero()[:, 0], views.device)
            views[rows] = operation(views[rows], low + (high - low) * strengths[rows])
    return cutout(views, cutout_boxes(views, options, generator))


def fixmatch_view(inputs: Tensor, options: AugmentOptions, generator: Generator) -> Tensor:
    """RandAugment and Cutout on a model's inputs (B, C, H, W). Each channel's extremes stand for black and white."""
    low = inputs.amin((0, 2, 3), keepdim=True)
    high = inputs.amax((0, 2, 3), keepdim=True)
    level = (high - low).clamp(min=1e-6) / 255
    square = F.interpolate((inputs - low) / level, max(inputs.shape[2:]), mode="bilinear")
    views = rand_augment(square.round().to(torch.uint8), options, generator)
    return F.interpolate(views.float(), inputs.shape[2:], mode="bilinear") * level + low
