"""From an image file to a picture and a model's input, and from a place in those pixels back to the file's."""

import io
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from tcpl_plugin.data.decoding import Item, stored_pixels
from tcpl_plugin.data.scaling import NO_SCALE, Scale, to_picture
from tcpl_plugin.utils.features import send

THUMBNAIL_SIDE = 224
# A longer strip loses its ends before it is resized, or one thin image could fill the memory.
LONGEST_ASPECT = 64

Interpolation = Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"]
Box = tuple[float, float, float, float]


def open_image(
    path: Path, scale: Scale = NO_SCALE, shrink: Callable[[Image.Image], Image.Image] | None = None
) -> Image.Image:
    """The picture as a viewer shows it. With `shrink`, threads never hold many large pictures at their full size."""
    with stored_pixels(path, plain=scale.plain) as pixels:
        image = as_rgb(to_picture(pixels, scale.of(path)) if isinstance(pixels, np.ndarray) else pixels)
        return image if shrink is None else shrink(image)


def image_size(path: Path, scale: Scale = NO_SCALE) -> tuple[int, int]:
    """That of `open_image`. Of a JPEG or a WebP, only the header is read."""
    if not isinstance(path, Item) and not scale.plain:
        with suppress(OSError), Image.open(path, formats=["JPEG", "WEBP"]) as image:
            is_on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (image.height, image.width) if is_on_its_side else image.size
    return open_image(path, scale).size


def as_rgb(image: Image.Image) -> Image.Image:
    """An 8-bit image of any mode, with white behind any transparency."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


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
    """How an image becomes a model's input: it is resized, cut to its central square, and normalised.

    Args:
        resize: The side, in pixels, that the image is resized to. `crop_mode` says which side.
        size: The side of the central square, which is the model's input.
        mean: Subtracted from each channel, on a scale of 0 to 1.
        std: What each channel is then divided by.
        interpolation: The filter that resizes.
        scale: How values deeper than 8 bits map to 0..255. It belongs to a domain, and the rest to the model.
        crop_mode: As in timm. `squash` resizes both sides. `center` resizes the shorter side and keeps the aspect
            ratio. `border` does so with the longer side, and pads with the mean colour.
        resizer: The library that resizes. The two can differ by a grey level.
        crop_rounding: Where the square starts when its margin is half a pixel: at the `even` pixel as in
            torchvision, or rounded `down` as in transformers.
    """

    resize: int
    size: int
    mean: Sequence[float]
    std: Sequence[float]
    interpolation: Interpolation = "bilinear"
    scale: Scale = NO_SCALE
    crop_mode: Literal["squash", "center", "border"] = "squash"
    resizer: Literal["pillow", "torchvision"] = "pillow"
    crop_rounding: Literal["even", "down"] = "even"

    def scaled(self, scale: Scale) -> "Preprocessing":
        return replace(self, scale=scale)

    def __call__(self, image: Any) -> Tensor:
        """The model's input (3, size, size), from a PIL image, an array, a tensor or a file's path."""
        image = Path(image) if isinstance(image, str) else image
        path = image if isinstance(image, Path) else Item.of([image], 0, "The image")
        pixels = torch.from_numpy(decode(path, self)).permute(2, 0, 1)
        return self.normalise(self.centre(pixels[None]))[0].contiguous()

    @property
    def side(self) -> int:
        """The side of the square that is kept of a decoded image, and that training crops are taken from."""
        return max(self.resize, self.size)

    def square(self, image: Image.Image) -> Image.Image:
        """An RGB image resized and cut to `side` by `side`. The model's input is its `centre`."""
        longest = LONGEST_ASPECT * min(image.size)
        if self.crop_mode == "center" and max(image.size) > longest:
            left, top = (max(0, length - longest) // 2 for length in image.size)
            image = image.crop((left, top, image.width - left, image.height - top))
        resized = self._resize(image, self._resized_size(*image.size))
        if resized.size == (self.side, self.side):
            return resized
        fill = tuple(round(255 * value) for value in self.mean) if self.crop_mode == "border" else 0
        square = Image.new("RGB", (self.side, self.side), fill)
        left, top = (self._crop_start(self.side) - self._crop_start(length) for length in resized.size)
        square.paste(resized, (left, top))
        return square

    def centre(self, pixels: Tensor) -> Tensor:
        """From squares (..., side, side) to the model's crop (..., size, size)."""
        start = self._crop_start(self.side)
        return pixels[..., start : start + self.size, start : start + self.size]

    def normalise(self, pixels: Tensor) -> Tensor:
        """From values of 0 to 255 (B, 3, H, W) to the model's."""
        mean, std = send(torch.tensor([self.mean, self.std]) * 255, pixels.device)[..., None, None]
        return ((pixels - mean) / std).contiguous(memory_format=torch.channels_last)

    def seen(self, image_size: tuple[int, int]) -> Box:
        """The model's input, in fractions of an image of that (width, height). Padding lies outside 0 to 1."""
        width, height = self._resized_size(*image_size)
        left, top = self._crop_start(width), self._crop_start(height)
        return left / width, top / height, (left + self.size) / width, (top + self.size) / height

    def in_whole_image(self, box: Sequence[float], image_size: tuple[int, int]) -> Box:
        """Carry a box in fractions of the model's input to fractions of an image of that (width, height)."""
        left, top, right, bottom = (
            min(max((self._crop_start(length) + edge * self.size) / length, 0.0), 1.0)
            for edge, length in zip(box, self._resized_size(*image_size) * 2, strict=True)
        )
        return left, top, right, bottom

    def _resized_size(self, width: int, height: int) -> tuple[int, int]:
        if self.crop_mode == "center":
            return self.resize * width // min(width, height), self.resize * height // min(width, height)
        if self.crop_mode == "border":
            ratio = max(width, height) / self.resize
            return max(1, round(width / ratio)), max(1, round(height / ratio))
        return self.resize, self.resize

    def _crop_start(self, length: int) -> int:
        """Negative where the resized image is shorter than the crop, and so is padded."""
        if length < self.size:
            return -((self.size - length) // 2)
        return round((length - self.size) / 2) if self.crop_rounding == "even" else (length - self.size) // 2

    def _resize(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        if self.resizer == "pillow":
            return image.resize(size, Image.Resampling[self.interpolation.upper()])
        from torchvision.transforms.v2 import InterpolationMode, functional

        mode = InterpolationMode("nearest-exact" if self.interpolation == "nearest" else self.interpolation)
        pixels = functional.resize(functional.pil_to_tensor(image).contiguous(), [size[1], size[0]], mode)
        return functional.to_pil_image(pixels)


def decode(path: Path, preprocessing: Preprocessing) -> np.ndarray:
    """An image's `Preprocessing.square`, as uint8 (side, side, 3)."""
    return np.array(open_image(path, preprocessing.scale, preprocessing.square))


def in_pixels(box: Box, width: int, height: int) -> tuple[int, int, int, int]:
    """The whole pixels that a box in fractions touches."""
    left, top, right, bottom = (round(edge * side, 3) for edge, side in zip(box, (width, height) * 2, strict=True))
    return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
