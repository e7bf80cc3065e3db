"""From an image file to pixels, and from a place in those pixels back to the file's."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"})
THUMBNAIL_SIDE = 224

Interpolation = Literal["bilinear", "bicubic"]
Box = tuple[float, float, float, float]


def open_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, with white behind any transparency."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values at 255
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode == "F" and np.asarray(image).max() <= 1:  # and takes floats to reach 255
        image = image.point(lambda value: value * 255)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def thumbnail(path: Path) -> Image.Image:
    """The whole picture, at the size that pages show it."""
    image = open_image(path)
    shrink = THUMBNAIL_SIDE / max(image.size)
    width, height = (max(1, round(side * shrink)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)


def jpeg_bytes(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "jpeg", quality=85)
    return buffer.getvalue()


@dataclass(frozen=True)
class Preprocessing:
    """How an image reaches a model: resized to `resize` squared, cut to its central `size`, normalised."""

    resize: int
    size: int
    mean: Sequence[float]
    std: Sequence[float]
    interpolation: Interpolation = "bilinear"

    @property
    def margin(self) -> int:
        return round((self.resize - self.size) / 2)

    def centre(self, pixels: Tensor) -> Tensor:
        inside = slice(self.margin, self.margin + self.size)
        return pixels[..., inside, inside]

    def normalise(self, pixels: Tensor) -> Tensor:
        mean, std = (torch.tensor([self.mean, self.std]) * 255).to(pixels.device, non_blocking=True)[..., None, None]
        return ((pixels - mean) / std).contiguous(memory_format=torch.channels_last)

    def in_whole_image(self, box: Sequence[float]) -> Box:
        """Carry a box in fractions of the model's input to fractions of the uncropped image."""
        left, top, right, bottom = ((self.margin + edge * self.size) / self.resize for edge in box)
        return left, top, right, bottom


def decode(path: Path, preprocessing: Preprocessing) -> np.ndarray:
    """An image resized to a square, as uint8 (resize, resize, 3)."""
    method = Image.Resampling[preprocessing.interpolation.upper()]
    return np.array(open_image(path).resize((preprocessing.resize,) * 2, method))


def in_pixels(box: Box, width: int, height: int) -> tuple[int, int, int, int]:
    """The whole pixels that a box in fractions touches."""
    left, top, right, bottom = (round(edge * side, 3) for edge, side in zip(box, (width, height) * 2, strict=True))
    return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
