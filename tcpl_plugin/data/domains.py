"""Finding a domain's images and their class names: in a folder, in a list, or one image alone."""

import glob
import hashlib
import logging
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tcpl_plugin.data.images import IMAGE_SUFFIXES
from tcpl_plugin.data.lists import Row, locate, read_rows
from tcpl_plugin.errors import TcplError, bulleted

logger = logging.getLogger(__name__)

# A list's folders are taken for its class names when at least this share of its rows agrees with them.
FOLDER_AGREEMENT = 0.8


@dataclass(frozen=True)
class Domain:
    origin: Path
    paths: list[Path]
    names: list[str | None]
    """Each image's class name, or None."""
    numbers: dict[str, int] = field(default_factory=dict)
    """The number that an image list gives each class."""
    digests: list[str] = field(default_factory=list)
    """Each file's SHA-256, once the domain is in content order."""

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, indices: Sequence[int]) -> "Domain":
        digests = [self.digests[index] for index in indices] if self.digests else []
        paths, names = [self.paths[index] for index in indices], [self.names[index] for index in indices]
        return replace(self, paths=paths, names=names, digests=digests)

    def in_content_order(self) -> "Domain":
        """Sorted by the files' bytes, so that neither row order nor folder names (target labels) can steer training."""
        digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in self.paths]
        order = sorted(range(len(self)), key=lambda index: (digests[index], self.names[index] or ""))
        return replace(self, digests=digests).subset(order)


def read_domain(origin: str | Path, root: Path | None = None) -> Domain:
    """`root` is where a list's files now lie, if not where the list says."""
    origin = Path(os.path.abspath(Path(origin).expanduser()))
    if not origin.exists():
        raise TcplError(f"{origin} does not exist. Give a folder of images, an image list or an image.")
    if origin.is_dir():
        domain = _read_folder(origin)
    elif origin.suffix.lower() in IMAGE_SUFFIXES:
        domain = Domain(origin, [origin], [None])
    else:
        domain = _read_list(origin, root)
    if not domain.paths:
        raise TcplError(
            f"{origin} holds no images. Give a folder or list of {', '.join(sorted(IMAGE_SUFFIXES))} files."
        )
    return domain


def _class_name(text: str) -> str:
    return unicodedata.normalize("NFC", text)  # macOS spells accents in file names differently from typed text


def _read_folder(folder: Path) -> Domain:
    # glob follows symbolic links and passes over hidden files and folders.
    found = map(Path, glob.iglob("**", root_dir=folder, recursive=True))
    files = sorted(path for path in found if path.suffix.lower() in IMAGE_SUFFIXES and not (folder / path).is_dir())
    if broken := [str(folder / path) for path in files if not (folder / path).exists()]:
        raise TcplError(f"These links lead nowhere. Mend or remove them:{bulleted(broken)}")
    # The class is the first level of folders that tells images apart, which steps over an `images/` level.
    folders = [path.parent.parts for path in files]
    shared = len(os.path.commonprefix(folders)) if files else 0  # type: ignore[arg-type]
    names = [_class_name(parts[shared]) if len(parts) > shared else None for parts in folders]
    if shared and not any(names):
        names = [_class_name(folders[0][-1])] * len(files)
    return Domain(folder, [folder / path for path in files], names)


def _read_list(file: Path, root: Path | None) -> Domain:
    rows = read_rows(file)
    paths = locate(file, rows, root)
    if missing := [f"line {row.line}: {path}" for row, path in zip(rows, paths, strict=True) if not path.is_file()]:
        raise TcplError(
            f"{file} names files that do not exist. If the images have moved, give their folder with --data-root."
            f"{bulleted(missing)}"
        )
    first_rows: dict[Path, Row] = {}
    conflicts = [
        f"{path}: {first.label} on line {first.line}, {row.label} on line {row.line}"
        for row, path in zip(rows, paths, strict=True)
        if (first := first_rows.setdefault(path, row)).label != row.label
    ]
    if conflicts:
        raise TcplError(f"{file} gives some images two labels. Keep one line for each:{bulleted(conflicts)}")
    rows, paths = list(first_rows.values()), list(first_rows)
    labels = {row.label for row in rows if row.label is not None}
    if not all(label.isdecimal() for label in labels):
        return Domain(file, paths, [row.label and _class_name(row.label) for row in rows])
    name_of = _folder_names(file, rows) or {label: label for label in labels}
    names = [row.label and name_of[row.label] for row in rows]
    return Domain(file, paths, names, {name: int(label) for label, name in name_of.items()})


def _folder_names(file: Path, rows: list[Row]) -> dict[str, str] | None:
    """Each number's class name, if the list's images lie in one folder a class."""
    labelled = [(row, row.label, _class_name(row.path.parent.name)) for row in rows if row.label is not None]
    folders_of: dict[str, Counter[str]] = defaultdict(Counter)
    for _, label, folder in labelled:
        folders_of[label][folder] += 1
    name_of = {label: folders.most_common(1)[0][0] for label, folders in folders_of.items()}
    strays = [
        f"line {row.line}: {row.path} has number {label}, which elsewhere means '{name_of[label]}'"
        for row, label, folder in labelled
        if folder != name_of[label]
    ]
    one_folder_each = len(set(name_of.values()) - {""}) == len(name_of)
    if not one_folder_each or len(strays) > (1 - FOLDER_AGREEMENT) * len(labelled):
        return None
    if strays:
        logger.warning("In %s some numbers contradict their folders; the numbers are used:%s", file, bulleted(strays))
    return name_of
