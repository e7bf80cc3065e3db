"""The images and labels behind a dataset of someone else's loop, and users' own images as a tllib dataset."""

import copy
import hashlib
import logging
import random
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.datasets.folder import default_loader, pil_loader
from torchvision.datasets.vision import StandardTransform

from tcpl_plugin.config.settings import Config, build_config
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.datasets import class_names, file_of, innermost
from tcpl_plugin.data.decoding import image_and_label, is_image
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import as_rgb, open_image
from tcpl_plugin.data.scaling import NO_SCALE, PLAIN
from tcpl_plugin.training.task import read_role
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.sampling import UNSET

logger = logging.getLogger(__name__)

# Cross-entropy passes over this label, so the scripts' validation survives an unlabelled target.
IGNORED_LABEL = -100

ITEMS_TRIED = 8


class Folders(Dataset[tuple[Any, int]]):
    """`ROOT -d Folders -s NAME -t NAME`: each name is a folder or an image list under ROOT.

    tllib builds each domain alone, the source first. So unless `prepare` was told of them all, the first domain read
    under a root sets the classes, and the later ones are matched to them by name.
    """

    _classes_under: ClassVar[dict[Path, Classes]] = {}
    _domains: ClassVar[dict[Path, tuple[Domain, list[int]]]] = {}

    @classmethod
    def prepare(cls, root: str, role: str, tasks: Sequence[str], config: Config) -> None:
        """Read the sources or the targets as `tcpl train` does, with one set of classes and one scale for them all."""
        origins, key = [Path(root, task) for task in tasks], Path(root).resolve()
        joined = read_role(config, role, origins)
        if role == "source":
            cls._classes_under[key] = Classes.of_source(joined)
        for origin, part in zip(origins, joined.parts(), strict=True):
            cls._domains[origin] = _labelled(part, cls._classes_under[key])

    def __init__(
        self, root: str, task: str, download: bool = False, transform: Callable[[Any], Any] | None = None
    ) -> None:
        origin, key = Path(root, task), Path(root).resolve()
        if origin not in self._domains:
            self.prepare(root, "target" if key in self._classes_under else "source", [task], build_config({}))
        domain, labels = self._domains[origin]
        self.classes, self.transform, self.scale = self._classes_under[key].names, transform, domain.scale
        self.true_labels, known = labels, range(len(self.classes))
        self.samples = [(p, n if n in known else IGNORED_LABEL) for p, n in zip(domain.paths, labels, strict=True)]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.samples[index]
        image = open_image(path, self.scale)
        return (image if self.transform is None else self.transform(image)), label


def _labelled(domain: Domain, classes: Classes) -> tuple[Domain, list[int]]:
    domain = domain.in_content_order()
    labels = classes.labels(domain).tolist()
    count = sum(not 0 <= label < len(classes.names) for label in labels)
    if count:
        logger.warning(
            "%d of the %d images in %s have no label of the source's. A target needs none to train, but the script's "
            "validation counts them as wrong and may print `Loss nan`, so its accuracies and its `best` checkpoint "
            "mislead. Use `latest`; our latest_acc1 counts only the labelled images.",
            *(count, len(labels), domain.origin),
        )
    return domain, labels


def fingerprints(dataset: Any, with_labels: bool) -> Tensor:
    """A number for each of a dataset's files, from its name, size and label. It stays the same if the folder moves."""
    numbers = []
    for index in range(len(dataset)):
        file = file_of(dataset, index)
        if file:
            part, row = innermost(dataset, index)
            label = image_and_label(part.samples[row])[1] if with_labels else None
            size = file.stat().st_size if file.exists() else None
            numbers.append(zlib.crc32(ascii((file.name, size, label)).encode()))
    return torch.tensor(numbers, dtype=torch.long)


class LoopDataset:
    """Reads a copy of `dataset` whose own transforms are switched off, and applies `val_transform` in their place."""

    def __init__(self, dataset: Any, role: str, val_transform: Any) -> None:
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
            raise TcplError(f"The {role} must be a Dataset that has a length and images (of a DataLoader, .dataset).")
        self.dataset, self.role, self.val_transform = dataset, role, val_transform
        self.own_transforms: list[Any] = []
        self.bare = _untransformed(dataset, self.own_transforms)
        self.first_part = innermost(dataset, 0)[0]
        self.scale = self.first_part.scale if isinstance(self.first_part, Folders) else NO_SCALE
        if getattr(self.first_part, "loader", None) in (default_loader, pil_loader):
            self.scale = PLAIN
        self.examples = {n: self.read(n)[0] for n in np.linspace(0, len(self) - 1, ITEMS_TRIED, dtype=int).tolist()}
        first = self.examples[0]
        if not is_image(first):
            raise TcplError(
                f"Without its transform, the {role} gives a {type(first).__name__}. An item must be a PIL image, an "
                "array or a tensor, or a tuple that begins with one and its label."
            )
        self.gives_inputs = is_float(first) and not self.own_transforms

    def __len__(self) -> int:
        return len(self.bare)

    @torch.random.fork_rng(devices=[])
    def read(self, index: int) -> tuple[Any, Any]:
        """Seeded, so that a dataset that augments by other means gives one view of each image for evidence to cite."""
        states = random.getstate(), np.random.get_state()
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(index)
        item = self.bare[index]
        random.setstate(states[0])
        np.random.set_state(states[1])
        return image_and_label(item)

    def input(self, index: int) -> Tensor:
        return model_input(None if self.gives_inputs else self.val_transform, self.read(index)[0])

    def example_inputs(self, transform: Any) -> Tensor:
        transform = None if self.gives_inputs else transform
        return torch.stack([model_input(transform, self.read(index)[0]) for index in self.examples])

    @cached_property
    def files(self) -> list[Path]:
        """Empty unless its items are the files that it lists, as they are."""
        files = [file for index in range(len(self)) if (file := file_of(self.bare, index))]
        same = len(files) == len(self) and all(self._is_file(image, files[n]) for n, image in self.examples.items())
        return files if same else []

    def _is_file(self, image: Any, file: Path) -> bool:
        if not isinstance(image, Image.Image):
            return False
        stored = open_image(file, self.scale)
        if image.mode == "L" and self.channels == 1:
            return image.tobytes() == stored.convert("L").tobytes()
        return (image if self.scale.plain else as_rgb(image)).tobytes() == stored.tobytes()

    @cached_property
    def channels(self) -> int:
        """Of the model's inputs."""
        return len(self.input(0))

    @cached_property
    def folder_names(self) -> dict[int, str]:
        """Each label's folder, where the two go together one to one. It is what names the classes of an image list."""
        pairs = {(label, file.parent.name) for file, label in zip(self.files, self.labels, strict=False)}
        names = dict(pairs)
        return names if len(pairs) == len(names) == len(set(names.values())) else {}

    def check_numbered_as(self, source: "LoopDataset") -> None:
        """Two image lists must give a folder's name one number, or the script would score with the wrong classes."""
        if not hasattr(self.first_part, "data_list_file"):
            return
        number_of = {name: number for number, name in source.folder_names.items()}
        faults = [
            f"{name} is {number_of[name]} in the source and {number} in the {self.role}"
            for number, name in sorted(self.folder_names.items())
            if number_of.get(name, number) != number
        ]
        if faults:
            raise TcplError(
                "The image lists number the same folders differently. Make them agree, or give `-d Folders`, which "
                f"matches classes by name:{bulleted(faults)}"
            )

    @cached_property
    def digests(self) -> list[str]:
        in_memory = (np.asarray(self.read(index)[0]).tobytes() for index in range(len(self)))
        return [hashlib.sha256(c).hexdigest() for c in (map(Path.read_bytes, self.files) if self.files else in_memory)]

    @cached_property
    def labels(self) -> list[int]:
        """As the loop sees them. A list of samples that no `target_transform` changes spares decoding every image."""
        places = [innermost(self.bare, index) for index in range(len(self.files))]
        if places and not any(getattr(part, "target_transform", None) for part, _ in places):
            listed = [_number(image_and_label(part.samples[row])[1]) for part, row in places]
            if all(listed[index] == _number(self.read(index)[1]) for index in self.examples):
                return listed
        return [_number(self.read(index)[1]) for index in range(len(self))]

    def class_names(self, count: int) -> list[str]:
        """Its `classes`, or else the images' folders, or else numbers."""
        listed = (class_names(self.first_part) or [])[:count]
        by_folder = self.folder_names
        is_a_list = hasattr(self.first_part, "data_list_file")
        # A user's own image lists need not number the classes as tllib does, and some of tllib's do not either.
        if len(by_folder) > 1 and (is_a_list or len(listed) < count):
            if all(listed[label : label + 1] == [name] for label, name in by_folder.items()) and len(listed) == count:
                return listed
            return [by_folder.get(label, f"(class {label})") for label in range(count)]
        return listed if len(listed) == count else list(map(str, range(count)))

    def scoring_labels(self, source: "LoopDataset", count: int) -> list[int]:
        """In the source's numbering, with `count` for a class that the source lacks."""
        if isinstance(self.first_part, Folders):
            return [part.true_labels[row] for part, row in (innermost(self.bare, n) for n in range(len(self)))]
        own, theirs = class_names(self.first_part), class_names(source.first_part)
        if own is None or theirs is None or own == theirs:
            return [max(UNSET, min(label, count)) for label in self.labels]
        shared = {number: min(theirs.index(name), count) for number, name in enumerate(own) if name in theirs}
        return [shared.get(label, count) if shared and label >= 0 else UNSET for label in self.labels]


def is_float(image: Any) -> bool:
    return image.is_floating_point() if isinstance(image, Tensor) else getattr(image, "dtype", int) in ("f4", "f8")


def model_input(transform: Any, image: Any) -> Tensor:
    result = image if transform is None else transform(image)
    if not (is_float(result) and result.ndim == 3):
        raise TcplError(f"The validation transform must give floats (C, H, W), not {result!r:.60}.")
    return torch.as_tensor(result).float()


def _untouched(*images: Any, **named: Any) -> Any:
    """Stands in for a transform of torchvision's kind, or of albumentations'."""
    return images[0] if len(images) == 1 else images or named


def _untransformed(dataset: Any, found: list[Any]) -> Any:
    bare = copy.copy(dataset)
    for name, value in getattr(dataset, "__dict__", {}).items():
        if name in ("transform", "transforms") and callable(value):
            if not isinstance(value, StandardTransform):  # in which torchvision keeps `transform` a second time
                found.append(value)
            vars(bare)[name] = _untouched
        elif isinstance(value, Dataset):
            vars(bare)[name] = _untransformed(value, found)
        elif isinstance(value, list) and value and isinstance(value[0], Dataset):
            vars(bare)[name] = [_untransformed(part, found) for part in value]
    return bare


def _number(label: Any) -> int:
    is_integer = isinstance(label, int | np.integer) or getattr(label, "shape", None) in ((), (1,))
    return int(np.asarray(label).item()) if is_integer else UNSET
