"""From an image file to a picture and a model's input, and from a place in those pixels back to the file's."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tcpl_plugin.data.decoding import stored_pixels
from tcpl_plugin.data.items import Item
from tcpl_plugin.data.scaling import NO_SCALE, Scale, strips, to_picture

THUMBNAIL_SIDE = 224

Interpolation = Literal["bilinear", "bicubic"]
Box = tuple[float, float, float, float]


def open_image(
    path: Path, scale: Scale = NO_SCALE, shrink: Callable[[Image.Image], Image.Image] | None = None
) -> Image.Image:
    """The picture as a viewer shows it. With `shrink`, threads never hold many large pictures at their full size."""
    with stored_pixels(path) as pixels:
        image = as_rgb(to_picture(pixels, scale) if isinstance(pixels, np.ndarray) else pixels)
        if shrink is None:
            return image
        small = shrink(image)
        image.close()
        return small


def as_rgb(image: Image.Image) -> Image.Image:
    """An 8-bit image of any mode, with white behind any transparency."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    rgb = Image.new("RGB", image.size)
    for rows in strips(*image.size):
        strip = image.crop((0, rows.start, image.width, rows.stop))
        if image.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        rgb.paste(strip.convert("RGB"), (0, rows.start))
    return rgb


def thumbnail(path: Path, scale: Scale = NO_SCALE, most: int = THUMBNAIL_SIDE) -> Image.Image:
    """The whole picture, at the size that pages show it, or up to `most` pixels a side if it has them."""

    def shrink(image: Image.Image) -> Image.Image:
        factor = min(max(THUMBNAIL_SIDE, *image.size), most) / max(image.size)
        width, height = (max(1, round(side * factor)) for side in image.size)
        return image.resize((width, height), Image.Resampling.BILINEAR)

    return open_image(path, scale, shrink)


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
    scale: Scale = NO_SCALE
    """The one part that belongs to a domain, not to the model."""

    def scaled(self, scale: Scale) -> "Preprocessing":
        return replace(self, scale=scale)

    def __call__(self, image: Any) -> Tensor:
        """The model's input (3, size, size), from a PIL image, an array, a tensor or a file's path."""
        path = Path(image) if isinstance(image, str | Path) else Item.of([image], 0, "The image")
        pixels = torch.from_numpy(decode(path, self)).permute(2, 0, 1)
        return self.normalise(self.centre(pixels[None]))[0].contiguous()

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
    size = preprocessing.resize, preprocessing.resize
    return np.array(open_image(path, preprocessing.scale, lambda image: image.resize(size, method)))


def in_pixels(box: Box, width: int, height: int) -> tuple[int, int, int, int]:
    """The whole pixels that a box in fractions touches."""
    left, top, right, bottom = (round(edge * side, 3) for edge, side in zip(box, (width, height) * 2, strict=True))
    return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
