"""The images in a folder, and the classes that its sub-folders give them."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tcpl_plugin.data.decoding import IMAGE_SUFFIXES, UNREAD_SUFFIXES
from tcpl_plugin.data.tables import class_name, means_unlabelled
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.outputs import PAGE_PICTURES, recorded

logger = logging.getLogger(__name__)

SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_NO_CLASSES = SPLITS | {"dev", "eval", "holdout", "images", "imgs", "masks", "mask", "labels", "annotations"}
# Our pages' pictures, and the thumbnails and bins of macOS, Windows, Linux, Synology and QNAP.
_NO_DATA = {PAGE_PICTURES, "__MACOSX", "$RECYCLE.BIN", "@eaDir", "#recycle", "#snapshot", "@Recycle", "@__thumb"}
_NO_DATA |= {"lost+found", "System Volume Information"}


def list_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """The images at any depth, and the other files."""
    files = sorted(_files(folder))
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    others = [path for path in files if path.suffix.lower() not in IMAGE_SUFFIXES]
    unread = [str(path) for path in others if path.suffix.lower() in UNREAD_SUFFIXES]
    if unread:
        logger.warning("Images in these formats are left out. Convert them to JPEG or PNG:%s", bulleted(unread))
    return images, others


def _trails(folder: Path, images: list[Path]) -> tuple[list[list[str]], int]:
    """The folders that lead to each image, and how many of them all images share."""
    parents = [path.parent.relative_to(folder) for path in images]
    shared = len(Path(os.path.commonpath(parents)).parts) if parents else 0
    return [list(map(class_name, parent.parts)) for parent in parents], shared


def folder_classes(folder: Path, images: list[Path], level: int = 1) -> list[str | None]:
    """Each image's folder at `level`, where 1 is the first level that tells images apart."""
    trails, shared = _trails(folder, images)
    trails = [[] if any(map(means_unlabelled, trail)) else trail for trail in trails]
    # One level serves both domains, and a target's folders may be less deep.
    depth = min(shared + level, max(map(len, trails), default=0))
    return [trail[depth - 1] if 0 < depth <= len(trail) else None for trail in trails]


def check_not_splits(folder: Path, names: list[str | None]) -> None:
    found = sorted(set(filter(None, names)))
    if len(found) > 1 and {name.lower() for name in found} <= SPLITS:
        raise TcplError(f"The folders in {folder} ({', '.join(found)}) are splits, not classes. Give one of them.")


def check_level(folder: Path, images: list[Path]) -> None:
    """Folders with the same sub-folders may be years that hold classes, or classes that hold views."""
    trails, shared = _trails(folder, images)
    pairs = {
        (t[shared], t[-1]) for t in trails if t[shared:] and t[-1] != t[shared] and t[-1].lower() not in _NO_CLASSES
    }
    common = sorted(name for name, count in Counter(name for _, name in pairs).items() if count > 1)
    if len(common) > 1:
        raise TcplError(
            f"The folders in {folder} ({', '.join(sorted({top for top, _ in pairs})[:10])}) may not be classes: the "
            f"same sub-folders lie under each ({', '.join(common[:10])}). If those are the classes, add --class-level "
            f"{max(map(len, trails)) - shared}; if the upper ones are, --class-level 1. If the upper ones are splits, "
            "give one of them."
        )


def _files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, unless they lead back up. What is hidden, and what we wrote, is passed over."""
    real = folder.resolve()
    if real in above:
        return
    if not os.access(folder, os.R_OK):
        yield folder
        return
    # The demo's digits are the only images that we write as data. A run's evidence is read only if it is asked for.
    is_asked_for = not above and folder.name == "evidence"
    ours = {name for name, entry in recorded(folder).items() if entry.command != "demo" and not is_asked_for}
    for path in folder.iterdir():
        is_evidence = path.name == "evidence" and (folder / "model.safetensors").exists()
        if not (path.name.startswith(".") or path.name in _NO_DATA or path.name in ours or is_evidence):
            yield from _files(path, above | {real}) if path.is_dir() else [path]
