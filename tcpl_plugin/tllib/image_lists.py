"""tllib's benchmarks, read from their folders where its image lists are missing. Nothing is written."""

import functools
from pathlib import Path
from typing import Any, NoReturn

from torchvision.datasets.folder import IMG_EXTENSIONS

from tcpl_plugin.utils.errors import TcplError, bulleted

WITHOUT_SPLITS = ("Office31", "OfficeHome", "VisDA2017")
"""The datasets whose lists hold every image of a domain, and so follow from its folders."""


def mend_datasets() -> None:
    from tllib.vision import datasets

    vars(datasets._util)["exit"] = _refuse_missing_data  # after a failed download it would exit with 0
    for name in WITHOUT_SPLITS:
        _read_from_folders(getattr(datasets, name))


def _refuse_missing_data(status: int) -> NoReturn:
    raise TcplError(
        "tllib could not find or download the part of the dataset that is named above. Many of its links are dead: "
        "get the images from the dataset's makers, and unpack them under the root as DOMAIN/CLASS/. "
        f"{', '.join(WITHOUT_SPLITS)} need no more. For another, give `-d Folders`, with folders or lists after -s "
        "and -t."
    )


def _read_from_folders(kind: Any) -> None:
    start, parse = kind.__init__, kind.parse_data_file

    @functools.wraps(start)
    def start_without_download(self: Any, root: str, task: str, *others: Any, **named: Any) -> None:
        if task not in self.image_list:
            raise TcplError(f"The domains of {kind.__name__} are {', '.join(self.image_list)}, not '{task}'.")
        if _domain_folder(Path(root, self.image_list[task])):
            self.download_list = []
        start(self, root, task, *others, **named)

    def parse_or_list(self: Any, file_name: str) -> list[tuple[str, int]]:
        listing = Path(file_name)
        if listing.exists():
            return parse(self, file_name)
        # Beside tllib's own lists, ours could number the classes in another order.
        if any(Path(self.root, other).exists() for other in self.image_list.values()):
            raise TcplError(f"{listing} is missing. Add it, or move {listing.parent} away to read the folders alone.")
        if (folder := _domain_folder(listing)) is None:
            raise TcplError(f"{self.root} has neither {listing.name} in image_list nor a folder {listing.stem}.")
        return _samples(folder, kind.CLASSES)

    kind.__init__, kind.parse_data_file = start_without_download, parse_or_list


def _domain_folder(listing: Path) -> Path | None:
    """The folder of a domain's class folders. Office-31's makers add `images`, and Office-Home's write `Real World`."""
    root, name = listing.parents[1], listing.stem
    return next(filter(Path.is_dir, [root / name / "images", root / name, root / name.replace("_", " ")]), None)


def _samples(folder: Path, classes: list[str]) -> list[tuple[str, int]]:
    files = [
        path.relative_to(folder) for path in sorted(folder.glob("*/**/*")) if path.suffix.lower() in IMG_EXTENSIONS
    ]
    files = [file for file in files if not any(part.startswith(".") for part in file.parts)]
    if not files:
        raise TcplError(f"{folder} holds no images in class folders, such as {folder / classes[0]}.")
    if others := sorted({file.parts[0] for file in files} - set(classes)):
        raise TcplError(
            f"Some folders in {folder} are not classes of this dataset. Rename them, or give `-d Folders`:"
            f"{bulleted(others)}"
        )
    return [(str(folder / file), classes.index(file.parts[0])) for file in files]
