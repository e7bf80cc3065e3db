"""tllib's benchmarks, read from their folders where its image lists are missing. Nothing is written."""

import functools
from pathlib import Path
from typing import Any, NoReturn

from tcpl_plugin.data.folders import folder_classes, list_folder
from tcpl_plugin.utils.errors import TcplError, bulleted


def mend_datasets() -> None:
    from tllib.vision import datasets

    vars(datasets._util)["exit"] = _refuse_missing_data  # after a failed download it would exit with 0
    for kind in (datasets.Office31, datasets.OfficeHome, datasets.VisDA2017):
        kind.__init__, kind.parse_data_file = _with_fewer_downloads(kind, 0), _list_or_folders(kind)
    # Its lists split each domain into training and test images, so they do not follow from its folders.
    datasets.DomainNet.__init__ = _with_fewer_downloads(datasets.DomainNet, 1)


def _refuse_missing_data(status: int) -> NoReturn:
    raise TcplError(
        "tllib could not find or download the part of the dataset that is named above. Many of its links are dead: "
        "get the images from the dataset's makers, and unpack them under the root as DOMAIN/CLASS/. Office31, "
        "OfficeHome and VisDA2017 need no more. For another, give `-d Folders`, with folders or lists after -s and -t."
    )


def _domain_folder(root: str, listing: str) -> Path | None:
    """Office-Home's makers write `Real World` where tllib has `Real_World`."""
    name = Path(listing).stem
    return next(filter(Path.is_dir, [Path(root, name), Path(root, name.replace("_", " "))]), None)


def _with_fewer_downloads(kind: Any, needed: int) -> Any:
    """tllib fetches its lists, and then every domain. If this domain is there, only the first `needed` are."""

    @functools.wraps(start := kind.__init__)
    def construct(self: Any, root: str, task: str, *others: Any, **named: Any) -> None:
        if task not in self.image_list:
            raise TcplError(f"The domains of {kind.__name__} are {', '.join(self.image_list)}, not '{task}'.")
        if _domain_folder(root, self.image_list[task]):
            self.download_list = self.download_list[:needed]
        start(self, root, task, *others, **named)

    return construct


def _list_or_folders(kind: Any) -> Any:
    parse = kind.parse_data_file

    def samples(self: Any, listing: str) -> list[tuple[str, int]]:
        if Path(listing).exists():
            return parse(self, listing)
        # Beside tllib's own lists, ours could number the classes in another order.
        if any(Path(self.root, other).exists() for other in self.image_list.values()):
            raise TcplError(f"{listing} is missing. Add it, or move its folder away to read the images' folders alone.")
        if not (folder := _domain_folder(self.root, listing)) or not (files := list_folder(folder)[0]):
            raise TcplError(f"{self.root} has neither {listing} nor a folder of images called {Path(listing).stem}.")
        names = folder_classes(folder, files)
        if others := sorted({name or "(in no folder)" for name in names} - set(kind.CLASSES)):
            fix = "Rename them, or give `-d Folders`"
            raise TcplError(f"Some folders in {folder} are not classes of this dataset. {fix}:{bulleted(others)}")
        return [(str(file), kind.CLASSES.index(name)) for file, name in zip(files, names, strict=True)]

    return samples
