"""The pictures and labels behind a dataset that someone else's loop trains on."""

import copy
import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from tcpl_plugin.data.datasets import class_names, file_of, innermost
from tcpl_plugin.data.images import Preprocessing, as_rgb, open_image
from tcpl_plugin.data.items import Item, image_and_label, is_image
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.scaling import NO_SCALE, Scale
from tcpl_plugin.tllib.folders import Folders
from tcpl_plugin.utils.errors import TcplError

ITEMS_TRIED = 8


class LoopDataset:
    """Reads a copy of `dataset` in which every `transform` is switched off, so the loop's own is left as it is."""

    def __init__(self, dataset: Any, role: str) -> None:
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
            raise TcplError(f"The {role} must be a Dataset that has a length and images (of a DataLoader, .dataset).")
        self.role, self.transforms = role, list[Any]()
        self._bare, self.first_part = _untransformed(dataset, self.transforms), innermost(dataset, 0)[0]
        self.scale: Scale = self.first_part.scale if isinstance(self.first_part, Folders) else NO_SCALE
        self._tried = {int(index): self._read(int(index)) for index in np.linspace(0, len(self) - 1, ITEMS_TRIED)}
        self.examples = [image for image, _ in self._tried.values()]
        if not all(map(is_image, self.examples)):
            raise TcplError(
                f"Without its transform, the {role} gives a {type(self.examples[0]).__name__}. An item must be a PIL "
                "image, an array or a tensor, or a tuple that begins with one and its label."
            )
        self.is_prepared = is_float(self.examples[0]) and not self.transforms
        """Whether its items are a model's inputs already."""

    def __len__(self) -> int:
        return len(self._bare)

    @cached_property
    def files(self) -> list[Path] | None:
        """None unless its items are the files that it lists, as they are."""
        files = [file_of(self._bare, index) for index in range(len(self))]
        same = all(files) and all(
            isinstance(image, Image.Image) and as_rgb(image).tobytes() == open_image(file, self.scale).tobytes()
            for image, file in zip(self.examples, (Path(str(files[index])) for index in self._tried), strict=True)
        )
        return list(filter(None, files)) if same else None

    def image(self, index: int) -> Any:
        return self._read(index)[0]

    def as_picture(self, image: Any, preprocessing: Preprocessing) -> Any:
        """One of its images, with the normalisation undone if it is a model's input already."""
        if not self.is_prepared:
            return image
        mean, std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]
        return torch.as_tensor(image) * std + mean

    def pictures(self, picture: Callable[[int], Any]) -> list[Path]:
        """Paths that open as `picture(index)`, and are named after the items' files where there are any."""
        lazily, origin = Pictures(picture), Path(f"<{self.role}>")
        return [Item.of(lazily, index, file_of(self._bare, index) or origin / str(index)) for index in range(len(self))]

    @cached_property
    def digests(self) -> list[str]:
        in_memory = (np.asarray(self.image(index)).tobytes() for index in range(len(self)))
        contents = in_memory if self.files is None else map(Path.read_bytes, self.files)
        return [hashlib.sha256(content).hexdigest() for content in contents]

    @cached_property
    def labels(self) -> list[int]:
        """As the loop sees them, after any `target_transform`. A list of samples spares decoding every image."""
        if self.files is not None:
            listed = [_listed_label(*innermost(self._bare, index)) for index in range(len(self))]
            if all(_number(listed[index]) == _number(label) for index, (_, label) in self._tried.items()):
                return list(map(_number, listed))
        return [_number(self._read(index)[1]) for index in range(len(self))]

    def class_names(self, count: int) -> list[str]:
        """Its `classes`, or else the images' folders, or else numbers."""
        listed = class_names(self.first_part) or []
        pairs = sorted({(label, file.parent.name) for file, label in zip(self.files or (), self.labels, strict=False)})
        # Some of tllib's lists of class names are not in the order of its labels.
        doubtful = len(listed) < count or any(kind.__module__[:6] == "tllib." for kind in type(self.first_part).__mro__)
        if doubtful and len(pairs) == len(dict(pairs)) == len({name for _, name in pairs}) == count:
            return [name for _, name in pairs]
        return listed[:count] if len(listed) >= count else list(map(str, range(count)))

    def scoring_labels(self, source: "LoopDataset", count: int) -> list[int]:
        """In the source's numbering, with `count` for a class that the source lacks."""
        if isinstance(self.first_part, Folders):
            return [part.true_labels[row] for part, row in (innermost(self._bare, n) for n in range(len(self)))]
        own, theirs = class_names(self.first_part), class_names(source.first_part)
        if own is None or theirs is None:
            return [max(UNSET, min(label, count)) for label in self.labels]
        shared = {number: min(theirs.index(name), count) for number, name in enumerate(own) if name in theirs}
        return [shared.get(label, count) if shared and label >= 0 else UNSET for label in self.labels]

    def _read(self, index: int) -> tuple[Any, Any]:
        with _seeded(index):
            return image_and_label(self._bare[index])


class Pictures:
    """Images that are made when they are asked for."""

    def __init__(self, picture: Callable[[int], Any]) -> None:
        self.picture = picture

    def __getitem__(self, index: int) -> Any:
        return self.picture(index)


def is_float(image: Any) -> bool:
    return image.is_floating_point() if isinstance(image, Tensor) else getattr(image, "dtype", int) in ("f4", "f8")


def _untouched(*images: Any, **named: Any) -> Any:
    """Stands in for a transform of torchvision's kind, or of albumentations'."""
    return images[0] if len(images) == 1 else images or named


def _untransformed(dataset: Any, found: list[Any]) -> Any:
    bare = copy.copy(dataset)
    for name, value in getattr(dataset, "__dict__", {}).items():
        if name in ("transform", "transforms") and callable(value):
            found.append(value)
            vars(bare)[name] = _untouched
        elif isinstance(value, Dataset):
            vars(bare)[name] = _untransformed(value, found)
        elif isinstance(value, list) and value and isinstance(value[0], Dataset):
            vars(bare)[name] = [_untransformed(part, found) for part in value]
    return bare


@contextmanager
def _seeded(index: int) -> Iterator[None]:
    """A dataset that augments by other means then gives one view of each image, to which evidence can be tied."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(index)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _listed_label(dataset: Any, index: int) -> Any:
    label, renumber = image_and_label(dataset.samples[index])[1], getattr(dataset, "target_transform", None)
    return label if renumber is None or label is None else renumber(label)


def _number(label: Any) -> int:
    is_integer = isinstance(label, int | np.integer) or (isinstance(label, Tensor) and label.numel() == 1)
    return int(label) if is_integer else UNSET
