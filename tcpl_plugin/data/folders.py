"""The images in a folder, and the classes that its sub-folders give them."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

from tcpl_plugin.data.decoding import IMAGE_SUFFIXES, in_another_format
from tcpl_plugin.utils import signatures
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.outputs import PAGE_PICTURES, recorded

logger = logging.getLogger(__name__)

SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_NO_CLASSES = SPLITS | {"dev", "eval", "holdout", "images", "imgs", "masks", "mask", "labels", "annotations"}
# Our pages' pictures, and the thumbnails and bins of macOS, Windows, Synology and QNAP.
_NO_DATA = {PAGE_PICTURES, "__MACOSX", "$RECYCLE.BIN", "@eaDir", "#recycle", "#snapshot", "@Recycle", "@__thumb"}


def class_name(text: str) -> str:
    """macOS spells accents in file names differently from typed text, and old archives not in UTF-8 at all."""
    return unicodedata.normalize("NFC", text).encode(errors="backslashreplace").decode()


def read_folder(folder: Path) -> tuple[list[Path], list[str | None]]:
    """The images, and each one's class: the first level of folders that tells images apart."""
    files = [path.relative_to(folder) for path in _image_files(folder)]
    folders = [path.parent.parts for path in files]
    shared = len(Path(os.path.commonpath([path.parent for path in files])).parts) if files else 0
    names = [class_name(parts[shared]) if len(parts) > shared else None for parts in folders]
    if shared and not any(names):
        names = [class_name(folders[0][-1])] * len(files)
    return [folder / path for path in files], names


def check_not_splits(folder: Path, paths: list[Path], names: list[str | None]) -> None:
    """The same sub-folders under each class may be its views or batches, unless the classes are named as splits are."""
    inner = defaultdict(set)
    for path, name in zip(paths, names, strict=True):
        if name is not None and (parent := class_name(path.parent.name)) != name and parent.lower() not in _NO_CLASSES:
            inner[name].add(parent)
    found = sorted(set(filter(None, names)))
    about = f"The folders in {folder} ({', '.join(found[:10])})"
    if len(found) > 1 and {name.lower() for name in found} <= SPLITS:
        raise TcplError(f"{about} are splits, not classes. Give one of them.")
    suspects = [name for name in inner if _NO_CLASSES & set(re.findall(r"[a-z]+", name.lower()))]
    if any(len(inner[first] & inner[second]) > 1 for first, second in combinations(suspects, 2)):
        raise TcplError(f"{about} are splits, not classes: the same sub-folders lie under each. Give one of them.")
    if len(inner) > 1 and len(common := set.intersection(*inner.values())) > 1:
        logger.warning(
            "%s are taken for classes, but the same sub-folders lie under each (%s). "
            "If those are the classes, give one of the folders.",
            *(about, ", ".join(sorted(common)[:10])),
        )


def _image_files(folder: Path) -> list[Path]:
    files = sorted(_files(folder))
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    others = [path for path in files if path.suffix.lower() not in IMAGE_SUFFIXES]
    if unread := [str(path) for path in others if in_another_format(path)]:
        logger.warning("Images in these formats are left out. Convert them to JPEG or PNG:%s", bulleted(unread))
    if broken := [f"{path} -> {path.readlink()}" for path in others if path.is_symlink() and not path.exists()]:
        logger.warning("These links lead nowhere, so what they held is left out. Mend them:%s", bulleted(broken))
    return images


def _files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, unless they lead back up. What is hidden, and what we wrote, is passed over."""
    if (real := folder.resolve()) in above:
        return
    try:
        entries, ours = list(folder.iterdir()), _our_files(folder)
    except PermissionError:
        logger.warning("%s is left out: you may not read it.", folder)
        return
    is_asked_for = not above and folder.name == "evidence"
    for path in entries:
        if path.name.startswith(".") or path.name in _NO_DATA:
            continue
        if path.is_dir():
            yield from _files(path, above | {real})
        elif is_asked_for or path.name not in ours:
            yield path


def _our_files(folder: Path) -> set[str]:
    """The demo's digits are the only images that we write as data."""
    earlier = {file.name for file in signatures.evidence(folder) | signatures.comparison(folder)}
    return earlier | {name for name, entry in recorded(folder).items() if entry.command != "demo"}
