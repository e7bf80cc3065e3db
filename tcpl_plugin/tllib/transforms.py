"""Reading a loop's transforms as a `Preprocessing`, which is all that a run can store, and as `AugmentOptions`."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.transforms.functional import to_pil_image

from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.nn.augment import AugmentOptions
from tcpl_plugin.tllib.datasets import LoopDataset, model_input
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import as_grey

GREY_LEVELS_APART = 1
"""The mean difference that two libraries' resizing may make, of 255."""


def steps_of(transform: Any) -> list[Any]:
    """The steps of nested `Compose`s, in order."""
    parts = getattr(transform, "transforms", None)
    return [step for part in parts for step in steps_of(part)] if isinstance(parts, list | tuple) else [transform]


def mirrors(dataset: LoopDataset) -> bool:
    return any("HorizontalFlip" in type(step).__name__ for own in dataset.own_transforms for step in steps_of(own))


def without_random_steps(transform: Any) -> Any:
    """A training transform as a validation transform: a random crop becomes the central one, and the rest goes."""
    steps: list[Any] = []
    for step in steps_of(transform):
        name = type(step).__name__
        if name.startswith("Random") and "Crop" in name:
            is_resized = any(type(earlier).__name__.startswith("Resize") for earlier in steps)
            steps += [transforms.Resize(step.size[0])] if "Resized" in name and not is_resized else []
            steps.append(transforms.CenterCrop(step.size))
        elif not re.search("Random|Augment|AugMix|Jitter|Gaussian|Elastic", name):
            steps.append(step)
    return transforms.Compose(steps)


def augmentation_of(transform: Any) -> AugmentOptions | None:
    """What one of tllib's transforms does besides resizing and normalising, or None if it has any other step."""
    steps = steps_of(transform)
    names = " ".join(type(step).__name__ for step in steps)
    crops, flip = "CenterCrop|RandomCrop|RandomResizedCrop", "RandomHorizontalFlip"
    if not re.fullmatch(rf"ResizeImage( ({crops}))?( {flip})? ToTensor Normalize", names):
        return None
    crop, options = steps[1], {"crop": "centre", "flip": flip in names}
    if isinstance(crop, transforms.RandomResizedCrop):
        if crop.interpolation != transforms.InterpolationMode.BILINEAR:
            return None
        options |= {"crop": "resized", "min_area": crop.scale[0], "max_area": crop.scale[1], "aspect": crop.ratio}
    elif isinstance(crop, transforms.RandomCrop):
        if crop.padding:
            return None
        options["crop"] = "random"
    if options["flip"] and steps[-3].p != 0.5:
        return None
    try:
        return AugmentOptions.model_validate(options)
    except ValueError:  # such as a smallest area of 0
        return None


def as_picture(inputs: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Inputs (..., C, H, W) with their normalisation undone, from 0 to 1."""
    mean, std = inputs.new_tensor([preprocessing.mean, preprocessing.std])[..., None, None]
    return (inputs * std + mean).clamp(0, 1)


def preprocessing_of(transform: Any, datasets: list[LoopDataset]) -> Preprocessing | None:
    """What the transform's resize, crop and normalisation say, if that gives the same inputs on these datasets."""
    if isinstance(transform, Preprocessing):
        return transform
    inputs = datasets[0].example_inputs(transform)
    if not all(torch.equal(inputs, datasets[0].example_inputs(transform)) for _ in range(2)):
        raise TcplError("The validation transform gives another result each time. Leave its random steps out.")
    stated = _stated(transform, inputs.shape[-1])
    with suppress(TypeError, ValueError, AttributeError, RuntimeError):  # one of the two cannot take these images
        if all(_agree(stated, transform, part, image) for part in datasets for image in part.examples.values()):
            return stated
    return None


def _stated(transform: Any, size: int) -> Preprocessing:
    found: dict[str, Any] = {"resize": size, "mean": (0, 0, 0), "std": (1, 1, 1)}
    for step in steps_of(transform):
        sides = getattr(step, "size" if type(step).__name__.startswith("Resize") else "resize_size", None)
        if sides:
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
    if dataset.scale.plain and isinstance(picture, Image.Image):
        picture = Image.fromarray(np.asarray(picture))  # without its EXIF, by which the loop turns no image
    ours = stated(picture)
    theirs = model_input(transform, image if transform is None else picture)
    ours = as_grey(ours[None])[0] if len(theirs) == 1 and len(set(stated.mean)) == 1 else ours
    return (
        ours.shape == theirs.shape and float((ours - theirs).abs().mean()) * 255 * max(stated.std) <= GREY_LEVELS_APART
    )
