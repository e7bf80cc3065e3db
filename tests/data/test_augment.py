"""Our per-image operations against torchvision's, which take one amount for a whole batch."""

import math

import pytest
import torch
from torchvision.transforms.v2 import functional as vision

from tcpl_plugin.data.views import strong_view, weak_view
from tcpl_plugin.nn import fixmatch as ops
from tcpl_plugin.nn.augment import AugmentOptions
from tcpl_plugin.nn.fixmatch import RAND_AUGMENT

SIDE = 40


def affine(image, angle=0.0, translate=(0.0, 0.0), shear=(0.0, 0.0)):
    # torchvision fades its fill in twice along an edge, so the grey is put behind the picture instead.
    moved = vision.affine(
        image - float(ops.GREY), angle, list(translate), 1, list(shear), vision.InterpolationMode.BILINEAR
    )
    return (moved + ops.GREY).round()


REFERENCE = {
    ops.identity: lambda image, _: image,
    ops.autocontrast: lambda image, _: vision.autocontrast(image),
    ops.equalize: lambda image, _: vision.equalize(image),
    ops.brightness: vision.adjust_brightness,
    ops.saturation: vision.adjust_saturation,
    ops.contrast: vision.adjust_contrast,
    ops.sharpness: vision.adjust_sharpness,
    ops.posterize: lambda image, bits: vision.posterize(image, int(bits)),
    ops.solarize: lambda image, threshold: vision.solarize(image, min(threshold, 255)),
    ops.rotate: lambda image, degrees: affine(image, angle=-degrees),
    ops.shear_x: lambda image, slope: affine(image, shear=(math.degrees(math.atan(slope)), 0)),
    ops.shear_y: lambda image, slope: affine(image, shear=(0, math.degrees(math.atan(slope)))),
    ops.translate_x: lambda image, fraction: affine(image, translate=(fraction * SIDE, 0)),
    ops.translate_y: lambda image, fraction: affine(image, translate=(0, fraction * SIDE)),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def images(request):
    pixels = torch.randint(20, 230, (6, 3, SIDE, SIDE), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pixels[0, 0] = 77  # a flat channel, which has no contrast to stretch
    return pixels.to(request.param)


def largest_difference(first, second):
    return (first.float() - second.float()).abs().max().item()


@pytest.mark.parametrize(("operation", "low", "high"), RAND_AUGMENT, ids=lambda value: getattr(value, "__name__", ""))
def test_each_operation(images, operation, low, high):
    amounts = torch.linspace(low, high, len(images))
    expected = [REFERENCE[operation](image, amount.item()) for image, amount in zip(images, amounts, strict=True)]
    assert largest_difference(operation(images, amounts.to(images.device)), torch.stack(expected)) <= 1


def test_cutout(images):
    boxes = torch.tensor([[0.25, 0.5, 0.75, 1.2]] * len(images), device=images.device)
    assert torch.equal(ops.cutout(images, boxes), vision.erase(images, 20, 10, 20, 20, torch.tensor(ops.GREY)))


def test_a_resized_crop(images):
    # The left half across, and rows 10 to 30, mirrored.
    matrices = torch.tensor([[[-0.5, 0, -0.5], [0, 0.5, 0]]] * len(images), device=images.device)
    expected = vision.hflip(vision.resized_crop(images.float(), 10, 0, 20, 20, [30, 30], antialias=False))
    inner = (..., slice(1, -1), slice(1, -1))  # at the edge we blend with the pixels beyond the crop
    assert largest_difference(ops.warp(images, matrices, 30, "border")[inner], expected[inner]) <= 1


def test_the_centre_crop(images):
    view = weak_view(images, 32, AugmentOptions(crop="centre", flip=False), torch.Generator())
    assert torch.equal(view, vision.center_crop(images, [32, 32]))


def test_each_image_gets_its_own_view_and_a_seed_repeats_them(images):
    copies = images[1].expand(16, -1, -1, -1)
    first, again = (strong_view(copies, 32, AugmentOptions(), torch.Generator().manual_seed(4)) for _ in range(2))
    assert torch.equal(first, again)
    assert len(first.unique(dim=0)) == 16


def test_views_are_the_same_under_mixed_precision(images):
    expected = strong_view(images.repeat(8, 1, 1, 1), 32, AugmentOptions(), torch.Generator().manual_seed(4))
    with torch.autocast(images.device.type, torch.bfloat16):
        found = strong_view(images.repeat(8, 1, 1, 1), 32, AugmentOptions(), torch.Generator().manual_seed(4))
    assert torch.equal(found, expected)
