"""Images that are Python objects: PIL images, arrays and tensors, each an item of something that can be indexed."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from tcpl_plugin.data.scaling import OVERSHOOT
from tcpl_plugin.utils.errors import TcplError

CHANNEL_COUNTS = (1, 3, 4)
Pixels = Image.Image | np.ndarray
"""A Pillow image of 8 bits a channel, or values shaped (H, W) or (H, W, C)."""

# Datasets are written for processes: few can be read by two threads, and two Subsets may share one open file.
_reading = threading.RLock()


class NotAnImageError(TcplError):
    """A fault in how the data is made, which skipping one image would not cure."""


class Item(type(Path())):  # type: ignore[misc]  # Path itself takes subclasses only from Python 3.12
    """The image `dataset[index]`, read when it is needed. As a path it is only a name, such as <source>/12."""

    dataset: Any = None
    index = 0

    @classmethod
    def of(cls, dataset: Any, index: int, name: str | Path) -> "Item":
        item = cls(name)
        item.dataset, item.index = dataset, index
        return item

    def __eq__(self, other: object) -> bool:
        # Two datasets may make different images of one file.
        return super().__eq__(other) is True and getattr(other, "dataset", self.dataset) is self.dataset

    def __hash__(self) -> int:
        return super().__hash__()

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, (str(self),)  # a copy must not take a whole dataset along

    def read(self) -> tuple[Pixels, Any]:
        """The upright image, and whatever follows it in the item, or None."""
        with _reading:
            image, label = image_and_label(self.dataset[self.index])
            return _pixels(image, self), label


def image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or (isinstance(value, np.ndarray | Tensor) and value.ndim in (2, 3))


def _pixels(image: Any, name: Path) -> Pixels:
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)  # a copy, so closing it leaves the user's open
        return np.asarray(upright) if upright.mode[0] in "IF" else upright
    if not isinstance(image, np.ndarray | Tensor):
        raise NotAnImageError(
            f"{name} is of type {type(image).__name__}. Give a PIL image, an array or a tensor, or an (image, label) "
            "pair of one."
        )
    values = _channels_last(image, name)
    if values.dtype.kind in "iu":
        return values
    low, high = float(values.min()), float(values.max())
    if not -OVERSHOOT <= low <= high <= 1 + OVERSHOOT:
        raise NotAnImageError(
            f"{name} has values from {low:.3g} to {high:.3g}, and an image of floats must lie between 0 and 1. If it "
            "is normalised already, leave Normalize out of its transform: tcpl resizes and normalises images itself. "
            "If it runs to 255, convert it to uint8."
        )
    return (values.clip(0, 1) * 255).round().astype(np.uint8)


def _channels_last(image: np.ndarray | Tensor, name: Path) -> np.ndarray:
    shape = tuple(image.shape)
    first, last = (len(shape) == 3 and shape[axis] in CHANNEL_COUNTS for axis in (0, -1))
    if not (len(shape) == 2 or first or last) or 0 in shape:
        raise NotAnImageError(
            f"{name} has the shape {shape}. An image is (H, W), (H, W, C) or (C, H, W), with 1, 3 or 4 channels. "
            "A batch has one more axis in front of the three."
        )
    if isinstance(image, Tensor):
        image, last = (image.float() if image.is_floating_point() else image).numpy(force=True), not first
    return np.moveaxis(image, 0, -1) if first and not last else image
