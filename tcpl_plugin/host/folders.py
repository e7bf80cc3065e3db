"""Users' own images as a tllib dataset, and the files behind any tllib dataset."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from torch.utils.data import Dataset

from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.data.images import open_image
from tcpl_plugin.errors import TcplError

# Cross-entropy passes over this label, so the scripts' validation survives an unlabelled target.
IGNORED_LABEL = -100


class Folders(Dataset[tuple[Any, int]]):
    """`ROOT -d Folders -s NAME -t NAME`: each name is a folder or an image list under ROOT.

    tllib builds each domain alone, the source first. So the first domain read under a root sets the classes, and the
    later ones are matched to them by name.
    """

    _classes_under: ClassVar[dict[Path, Classes]] = {}

    def __init__(
        self, root: str, task: str, download: bool = False, transform: Callable[[Any], Any] | None = None
    ) -> None:
        domain, key = read_domain(Path(root, task)).in_content_order(), Path(root).resolve()
        if key not in self._classes_under:
            self._classes_under[key] = Classes.of_source(domain)
        classes = self._classes_under[key]
        self.classes, self.transform = classes.names, transform
        self.samples = [
            (path, label if 0 <= label < len(self.classes) else IGNORED_LABEL)
            for path, label in zip(domain.paths, classes.labels(domain).tolist(), strict=True)
        ]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.samples[index]
        return (open_image(path) if self.transform is None else self.transform(open_image(path))), label


def parts_of(dataset: Any) -> list[Any]:
    """The plain datasets in one that may join several domains."""
    if hasattr(dataset, "datasets"):
        return [part for domain in dataset.datasets for part in parts_of(domain)]
    if not hasattr(dataset, "samples"):
        raise TcplError(
            f"{type(dataset).__name__} has no `samples`, the list of (path, label) from which evidence is read. "
            "Use one of tllib's image lists, `Folders`, or torchvision's ImageFolder."
        )
    return [dataset]


def paths_of(dataset: Any) -> list[Path]:
    return [Path(path).absolute() for part in parts_of(dataset) for path, _ in part.samples]


def labels_of(dataset: Any) -> list[int]:
    return [label for part in parts_of(dataset) for _, label in part.samples]
