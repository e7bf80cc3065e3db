"""A loop's validation transform: the `Preprocessing` that its steps spell out, or else the function itself."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Generator, Tensor
from torch.nn import functional as F

from tcpl_plugin.data.augment import AugmentOptions, strong_view, weak_view
from tcpl_plugin.data.images import Preprocessing, open_image
from tcpl_plugin.data.items import Item
from tcpl_plugin.tllib.datasets import LoopDataset, is_float
from tcpl_plugin.utils.errors import TcplError

Transform = Callable[[Any], Any]
GREY_LEVELS_APART = 1
"""The mean difference that two libraries' resizing may make, of 255."""


def steps_of(transform: Any) -> Iterator[Any]:
    """The steps of nested `Compose`s, in order."""
    if not isinstance(parts := getattr(transform, "transforms", None), list | tuple):
        yield transform
    else:
        for part in parts:
            yield from steps_of(part)


def mirrors(dataset: LoopDataset) -> bool:
    return any("HorizontalFlip" in type(step).__name__ for found in dataset.transforms for step in steps_of(found))


def model_input(transform: Transform | None, image: Any) -> Tensor:
    result = image if transform is None else transform(image)
    if not (is_float(result) and result.ndim == 3):
        raise TcplError(f"The validation transform must give floats (C, H, W), not {result!r:.60}.")
    return torch.as_tensor(result).float()


def preprocessing_of(transform: Transform | None, datasets: list[LoopDataset]) -> Preprocessing | None:
    """What the transform's resize, crop and normalisation say, if that gives the same inputs on these datasets."""
    if isinstance(transform, Preprocessing):
        return transform
    applied = None if datasets[0].is_prepared else transform
    first, *others = ([model_input(applied, image) for image in datasets[0].examples] for _ in range(3))
    if not all(torch.equal(one, other) for again in others for one, other in zip(first, again, strict=True)):
        raise TcplError("The validation transform gives another result each time. Leave its random steps out.")
    stated = _stated(transform, first[0].shape[-1])
    with suppress(TypeError, ValueError, AttributeError, RuntimeError):  # one of the two cannot take these images
        if all(_agree(stated, transform, dataset) for dataset in datasets):
            return stated
    return None


def _stated(transform: Transform | None, size: int) -> Preprocessing:
    found: dict[str, Any] = {"resize": size, "mean": (0, 0, 0), "std": (1, 1, 1)}
    for step in steps_of(transform):
        # tllib's ResizeImage has no `interpolation`, and leaves it to Pillow.
        if sides := step.size if type(step).__name__.startswith("Resize") else getattr(step, "resize_size", None):
            sides = torch.tensor(sides).flatten().tolist()
            method = getattr(step, "interpolation", "bicubic")
            found |= {"resize": sides[0], "crop_mode": "center" if len(sides) == 1 else "squash"}
            found["interpolation"] = getattr(method, "value", method)
        if hasattr(step, "mean") and hasattr(step, "std"):
            for key in ("mean", "std"):
                values = torch.as_tensor(getattr(step, key), dtype=torch.double).flatten().round(decimals=7)
                found[key] = tuple(values.tolist() * (3 if len(values) == 1 else 1))
    return Preprocessing(size=size, **found)


def _agree(stated: Preprocessing, transform: Transform | None, dataset: LoopDataset) -> bool:
    for image in dataset.examples:
        picture = open_image(Item.of([dataset.as_picture(image, stated)], 0, "An image"))
        theirs = model_input(transform, picture if dataset.is_prepared and transform is not None else image)
        ours = stated(picture)
        if ours.shape != theirs.shape or (ours - theirs).abs().mean() * 255 * max(stated.std) > GREY_LEVELS_APART:
            return False
    return True


def as_item_of(dataset: LoopDataset, picture: Image.Image) -> Any:
    """An RGB picture as the kind of image that the dataset gives its transform."""
    example = dataset.examples[0]
    if isinstance(example, Image.Image) or dataset.is_prepared:
        return picture
    pixels = np.array(picture.convert("L") if example.ndim == 2 else picture)
    pixels = (pixels / 255).astype(np.float32) if is_float(example) else pixels
    return torch.from_numpy(pixels).movedim(-1, 0 if pixels.ndim == 3 else -1) if torch.is_tensor(example) else pixels


class Levels(NamedTuple):
    """The least and the greatest value of each channel (C, 1, 1) in some inputs. They stand for black and white."""

    low: Tensor
    span: Tensor

    @classmethod
    def of(cls, inputs: Tensor) -> Self:
        low, high = inputs.amin((0, 2, 3))[:, None, None], inputs.amax((0, 2, 3))[:, None, None]
        return cls(low, (high - low).clamp(min=1e-6))

    def picture(self, inputs: Tensor) -> Tensor:
        return ((inputs - self.low.to(inputs)) / self.span.to(inputs)).clamp(0, 1)

    def inputs(self, picture: Tensor) -> Tensor:
        return picture * self.span.to(picture) + self.low.to(picture)


@dataclass(frozen=True)
class TransformedViews:
    """Views through a transform that is known only as a function. They are augmented after it, not before."""

    read: Callable[[int], Tensor]
    count: int
    levels: Levels
    augment: AugmentOptions
    device: torch.device

    def __len__(self) -> int:
        return self.count

    def prefetch(self, indices: Tensor) -> None:
        """Images are read when they are asked for."""

    def pooled(self) -> Self:
        return self

    def clean(self, indices: Tensor) -> Tensor:
        return torch.stack([self.read(index) for index in indices.tolist()]).to(self.device)

    def weak(self, indices: Tensor, generator: Generator) -> Tensor:
        return self._augmented(weak_view, indices, generator)

    def strong(self, indices: Tensor, generator: Generator, member: int | None = None) -> Tensor:
        return self._augmented(strong_view, indices, generator)

    def _augmented(self, view: Callable[..., Tensor], indices: Tensor, generator: Generator) -> Tensor:
        pixels = self.levels.picture(self.clean(indices))
        _, channels, height, width = pixels.shape
        rgb = (255 * pixels).round().byte().expand(-1, 3, -1, -1).contiguous()
        views = view(rgb, max(height, width), self.augment, generator).float()
        views = views.mean(1, keepdim=True) if channels == 1 else views
        return self.levels.inputs(F.interpolate(views, (height, width), mode="bilinear") / 255)
