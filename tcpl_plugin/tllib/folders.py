"""Users' own images as a tllib dataset."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch.utils.data import Dataset

from tcpl_plugin.config.settings import Config, build_config
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import open_image
from tcpl_plugin.training.task import read_role

logger = logging.getLogger(__name__)

# Cross-entropy passes over this label, so the scripts' validation survives an unlabelled target.
IGNORED_LABEL = -100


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
    if count := sum(not 0 <= label < len(classes.names) for label in labels):
        logger.warning(
            "%d of the %d images in %s have no label of the source's. A target needs none to train, but the script's "
            "validation counts them as wrong and may print `Loss nan`, so its accuracies and its `best` checkpoint "
            "mislead. Use `latest`; our latest_acc1 counts only the labelled images.",
            *(count, len(labels), domain.origin),
        )
    return domain, labels
