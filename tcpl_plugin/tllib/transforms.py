"""Reading a loop's validation transform as a `Preprocessing`, which is all that a run can store of it."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.tllib.datasets import LoopDataset, model_input
from tcpl_plugin.utils.errors import TcplError

GREY_LEVELS_APART = 1
"""The mean difference that two libraries' resizing may make, of 255."""


def steps_of(transform: Any) -> list[Any]:
    """The steps of nested `Compose`s, in order."""
    parts = getattr(transform, "transforms", None)
    return [step for part in parts for step in steps_of(part)] if isinstance(parts, list | tuple) else [transform]


def mirrors(dataset: LoopDataset) -> bool:
    return any("HorizontalFlip" in type(step).__name__ for own in dataset.own_transforms for step in steps_of(own))


def as_picture(inputs: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Inputs (..., C, H, W) with their normalisation undone, from 0 to 1."""
    mean, std = inputs.new_tensor([preprocessing.mean, preprocessing.std])[..., None, None]
    return (inputs * std + mean).clamp(0, 1)


def preprocessing_of(transform: Any, datasets: list[LoopDataset]) -> Preprocessing | None:
    """What the transform's resize, crop and normalisation say, if that gives the same inputs on these datasets."""
    if isinstance(transform, Preprocessing):
        return transform
    inputs = datasets[0].example_inputs()
    if not all(torch.equal(inputs, datasets[0].example_inputs()) for _ in range(2)):
        raise TcplError("The validation transform gives another result each time. Leave its random steps out.")
    stated = _stated(transform, inputs.shape[-1])
    with suppress(TypeError, ValueError, AttributeError, RuntimeError):  # one of the two cannot take these images
        if all(_agree(stated, transform, part, image) for part in datasets for image in part.examples.values()):
            return stated
    return None


def _stated(transform: Any, size: int) -> Preprocessing:
    found: dict[str, Any] = {"resize": size, "mean": (0, 0, 0), "std": (1, 1, 1)}
    for step in steps_of(transform):
        if sides := getattr(step, "size" if type(step).__name__.startswith("Resize") else "resize_size", None):
            sides = torch.tensor(sides).flatten().tolist()
            found |= {"resize": sides[0], "crop_mode": "center" if len(sides) == 1 else "squash"}
            method = getattr(step, "interpolation", "bicubic")  # tllib's ResizeImage leaves it to Pillow
            found["interpolation"] = getattr(method, "value", method)
        if hasattr(step, "mean") and hasattr(step, "std"):
            for key in ("mean", "std"):
                values = torch.as_tensor(getattr(step, key), dtype=torch.double).flatten().round(decimals=7)
                found[key] = tuple(values.tolist() * (3 if len(values) == 1 else 1))
    return Preprocessing(size=size, **found)


def _agree(stated: Preprocessing, transform: Any, dataset: LoopDataset, image: Any) -> bool:
    picture = to_pil_image(as_picture(model_input(None, image), stated)) if dataset.gives_inputs else image
    ours, theirs = stated(picture), model_input(transform, image if transform is None else picture)
    return (
        ours.shape == theirs.shape and float((ours - theirs).abs().mean()) * 255 * max(stated.std) <= GREY_LEVELS_APART
    )
