"""A loop's validation transform, known by what it does to a few trial pictures."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tcpl_plugin.data.images import Box, Interpolation, Preprocessing, open_image
from tcpl_plugin.data.items import Item
from tcpl_plugin.tllib.datasets import Levels, LoopDataset, is_float
from tcpl_plugin.utils.errors import TcplError

REPEATS = 16
"""Enough to catch a transform that changes every second picture."""
SAME, NEAR = 0.01, 10
"""Mean differences between two inputs, in the 255 levels of a pixel."""
INTERPOLATIONS: tuple[Interpolation, ...] = ("bilinear", "bicubic")


def mirrors(transform: Any) -> bool:
    return type(transform).__name__ == "RandomHorizontalFlip" or any(map(mirrors, getattr(transform, "transforms", ())))


class InputTransform:
    """From an RGB picture to the model's input, by way of the kind of image that the source gives its transform."""

    def __init__(self, val_transform: Callable[[Any], Any] | None, source: LoopDataset) -> None:
        self._transform, self._example = val_transform or (lambda image: image), source.examples[0]
        is_grey = all(getattr(image, "mode", None) == "L" for image in source.examples)
        self._mode, self._is_prepared = "L" if is_grey else "RGB", source.is_prepared
        self._takes_pictures = isinstance(self._example, Image.Image)
        if source.is_prepared:
            with suppress(TypeError, AttributeError):
                self._takes_pictures = isinstance(self._transform(_noise(self._example.shape[:-3:-1])), Tensor)
        self.item_levels: Levels = (
            source.value_range() if is_float(self._example) and not self._takes_pictures else (0, 1)
        )
        self._size = open_image(Item.of([_shape_only(self._example)], 0, "The source's first image")).size
        first = self(noise := _noise(self._size))
        if not all(torch.equal(self(noise), first) for _ in range(REPEATS)):
            raise TcplError("The validation transform gives another result each time. Leave its random steps out.")
        self.shape = first.shape
        self.levels: Levels = tuple(  # type: ignore[assignment]
            self(Image.new("RGB", self._size, colour))[:, self.shape[1] // 2, self.shape[2] // 2, None, None]
            for colour in ("black", "white")
        )
        self.seen = cache(self._seen)

    def __call__(self, picture: Image.Image) -> Tensor:
        image = picture.convert(self._mode) if self._takes_pictures else self._like_the_example(picture)
        result: Any = image if self._is_prepared and not self._takes_pictures else self._transform(image)
        if not (is_float(result) and result.ndim == 3):
            raise TcplError(f"The validation transform must give floats (C, H, W), not {result!r:.60}.")
        return torch.as_tensor(result).float()

    def levels_in(self, dataset: LoopDataset) -> Levels:
        return self.levels if dataset.is_prepared else self.item_levels

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        """What a run can store that does nearly the same to a square picture, if anything does."""
        black, white = (level.flatten().double() for level in self.levels)
        if self.shape != (3, size := self.shape[1], size) or not (white > black).all():
            return None
        mean, std = (tuple((part / (white - black)).round(decimals=6).tolist()) for part in (-black, 1))
        side = max(self._size)
        left, _, right, _ = self.seen((side, side))
        estimate = round(size / max(0.25, right - left))
        resizes = range(max(size, estimate - 2), min(4 * size, estimate + 2) + 1)
        candidates = [Preprocessing(resize, size, mean, std, way) for resize, way in product(resizes, INTERPOLATIONS)]
        differences = {candidate: self._differences(candidate) for candidate in candidates}
        best = min(differences, key=differences.__getitem__)
        return best if differences[best][0] < NEAR else None

    @cached_property
    def is_stored_exactly(self) -> bool:
        return self.preprocessing is not None and max(self._differences(self.preprocessing)) < SAME

    def _differences(self, candidate: Preprocessing) -> list[float]:
        """On a square picture, and on an oblong one if the transform gives that the usual shape."""
        (black, white), side = self.levels, max(self._size)
        pairs = [(self(noise), candidate(noise)) for noise in map(_noise, [(side, side), (side * 3 // 2, side)])]
        errors = [(theirs - ours) / (white - black) for theirs, ours in pairs if theirs.shape == ours.shape]
        return [round(255 * float(error.abs().mean()), 2) for error in errors] or [255]

    def _seen(self, size: tuple[int, int]) -> Box:
        """The part of a picture of that size which the input shows, in fractions: where ramps of grey end up."""
        (black, white), ends = self.levels, []
        for axis, length in enumerate(size):
            ramp = np.expand_dims(255 * (np.arange(length) + 0.5) / length, axis).round().astype(np.uint8)
            picture = Image.fromarray(ramp).resize(size, Image.Resampling.NEAREST).convert("RGB")
            grey = ((self(picture) - black) / (white - black)).mean(0).movedim(axis, 0)
            line = grey[len(grey) // 2].numpy()
            if not np.isfinite(line).all():  # a transform that standardises each picture by itself
                return 0, 0, 1, 1
            inner = np.arange(len(line) // 4, len(line) - len(line) // 4)  # clear of any padding
            slope, start = np.polyfit((inner + 0.5) / len(line), line[inner], 1).tolist()
            ends.append((start, start + slope))
        (left, right), (top, bottom) = ends
        return left, top, right, bottom

    def _like_the_example(self, picture: Image.Image) -> Any:
        example, (black, white) = self._example, self.item_levels
        picture = picture.resize(self._size, Image.Resampling.BILINEAR) if self._is_prepared else picture
        channels_first = example.ndim == 3 and example.shape[0] in (1, 3) and example.shape[2] > 3
        is_grey = example.ndim == 2 or example.shape[0 if channels_first else 2] == 1
        values = np.atleast_3d(np.array(picture.convert("L" if is_grey else "RGB")))
        values = values.transpose(2, 0, 1) if channels_first else values if example.ndim == 3 else values[..., 0]
        values = (black + values / 255 * (white - black)).astype(np.float32) if is_float(example) else values
        return torch.from_numpy(values) if isinstance(example, Tensor) else values


def _shape_only(image: Any) -> Any:
    return image * 0 if is_float(image) else image


def _noise(size: Any) -> Image.Image:
    """Smooth enough that one way of resizing gives nearly what another does."""
    coarse = np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(tuple(size), Image.Resampling.BILINEAR)
