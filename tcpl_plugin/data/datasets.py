"""What a user's Datasets, batches and lists hold: their items, and the names of the items' classes."""

import bisect
import hashlib
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Subset

from tcpl_plugin.data.decoding import Item, NotAnImageError, Pixels, image_and_label, is_image
from tcpl_plugin.data.images import as_rgb
from tcpl_plugin.data.inspection import Inspection
from tcpl_plugin.data.scaling import levels_of
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.progress import progress_bar

# Enough to catch a transform that changes every second image.
READ_TWICE = 16


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def in_memory(data: Any) -> bool:
    """Whether any of it is a Python object, which no configuration can name."""
    return data is not None and not all(map(is_path, data if isinstance(data, list | tuple) else [data]))


def pieces(data: Any) -> Iterator[Any]:
    """The paths and the datasets in `data`, in order. A batch is a dataset, and so are single images in a row."""
    several = isinstance(data, list) or (isinstance(data, tuple) and not _is_item(data))
    for are_items, entries in groupby(data if several else [data], _is_item):
        for piece in [list(entries)] if are_items else entries:
            can_be_indexed = hasattr(piece, "__getitem__") and hasattr(piece, "__len__")
            if not is_path(piece) and (not can_be_indexed or isinstance(piece, Mapping | bytes)):
                raise TcplError(
                    f"Images cannot be read from a {type(piece).__name__}. Give a path, a PIL image, an array, a "
                    "tensor, a Dataset that has a length (of a DataLoader, its .dataset), or a list of these."
                )
            yield piece


def _is_item(entry: Any) -> bool:
    image, label = image_and_label(entry)
    return is_image(image) and (label is None or isinstance(label, str) or _number(label) is not None)


def innermost(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset that an item comes from, through any Subsets and concatenations, and the item's index there."""
    if isinstance(dataset, Subset):
        return innermost(dataset.dataset, int(dataset.indices[index]))
    if hasattr(dataset, "datasets") and hasattr(dataset, "cumulative_sizes"):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return innermost(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    return dataset, index


def file_of(dataset: Any, index: int) -> Path | None:
    """Where an item lies, if its dataset lists (path, label) `samples`, as torchvision's and tllib's do."""
    dataset, index = innermost(dataset, index)
    samples = getattr(dataset, "samples", None)
    if isinstance(samples, Sequence) and len(samples) == len(dataset):
        file = image_and_label(samples[index])[0]
        return Path(file).absolute() if is_path(file) else None
    return None


def class_names(dataset: Any) -> list[str] | None:
    """Its `classes`, unless they no longer say what its labels mean, because a `target_transform` renumbers those."""
    classes = getattr(dataset, "classes", None)
    renumber = getattr(dataset, "target_transform", None) or int
    with suppress(TypeError, LookupError):
        names = [str(classes[number]) for number in range(len(classes))]  # type: ignore[arg-type, index]
        if len(set(names)) == len(names) > 0 and all(_number(renumber(n)) == n for n in range(len(names))):
            return names
    return None


def read_dataset(
    dataset: Any, origin: Path, start: int
) -> tuple[list[Path], list[str | None], dict[str, int], Inspection]:
    """The items, their classes, the classes' numbers and the faults. Each item is read once, and none is kept.

    One that has no file is named by its place, counted from `start`.
    """
    if not len(dataset):
        raise TcplError(f"{origin} is an empty {type(dataset).__name__}.")
    items = [Item.of(dataset, n, file_of(dataset, n) or origin / str(start + n)) for n in range(len(dataset))]
    found = Inspection([], {}, {})
    names = list[str | None]()
    numbered = set[tuple[str, int]]()
    classes: dict[int, list[str] | None] = {}
    with progress_bar("checking images", len(items)) as advance:
        for item in items:
            owner = innermost(dataset, item.index)[0]
            if id(owner) not in classes:
                classes[id(owner)] = class_names(owner)
            name, number = _class(item, _inspect(item, found), classes[id(owner)])
            names.append(name)
            numbered |= set() if name is None or number is None else {(name, number)}
            advance(1)
    one_to_one = len(numbered) == len({number for _, number in numbered}) == len(set(names) - {None})
    return list(items), names, dict(numbered) if one_to_one else {}, found


def _inspect(item: Item, found: Inspection) -> Any:
    """Add the item to what has been found, and return its label."""
    try:
        pixels, label = item.read()
    except NotAnImageError:
        raise
    except Exception as error:  # whatever the user's dataset raises
        found.digests.append("")
        found.faults[item] = f"cannot be read ({error!r})"
        return None
    digest = _digest(pixels)
    found.digests.append(digest)
    if isinstance(pixels, np.ndarray) and (levels := levels_of(pixels)):
        found.levels[digest] = levels
    if item.index < READ_TWICE and not isinstance(item.dataset, list) and _digest(item.read()[0]) != digest:
        raise TcplError(
            f"{item} is another image each time that it is read. Leave the random transforms out of its dataset: "
            "tcpl augments images itself, and evidence and resuming need them to stay the same."
        )
    return label


def _digest(pixels: Pixels) -> str:
    values = np.ascontiguousarray(as_rgb(pixels) if isinstance(pixels, Image.Image) else pixels)
    return hashlib.sha256(f"{values.shape}{values.dtype}".encode() + values.data).hexdigest()


def _number(label: Any) -> int | None:
    if isinstance(label, np.ndarray) and label.shape == (1,):  # as in MedMNIST
        label = label[0]
    with suppress(TypeError):
        return operator.index(label)
    return None


def _class(item: Item, label: Any, classes: list[str] | None) -> tuple[str | None, int | None]:
    if label is None or isinstance(label, str):
        return label or None, None
    number = _number(label)
    if number is None:
        raise TcplError(f"The label of {item} is {label!r:.80}. A label is an integer or a class's name, or -1.")
    if classes is not None and number >= len(classes):
        raise TcplError(f"The label of {item} is {number}, but its dataset's `classes` has {len(classes)} names.")
    return None if number < 0 else str(number) if classes is None else classes[number], number
