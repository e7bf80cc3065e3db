"""Finding a domain's images and their class names: in a folder, in a list, or one image alone."""

import logging
import mimetypes
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tcpl_plugin.data.images import IMAGE_SUFFIXES
from tcpl_plugin.data.inspection import MISSING, inspect_files
from tcpl_plugin.data.lists import Row, locate, read_rows
from tcpl_plugin.errors import TcplError, bulleted
from tcpl_plugin.outputs import PAGE_PICTURES

logger = logging.getLogger(__name__)

# A list's folders are taken for its class names when at least this share of its rows agrees with them.
FOLDER_AGREEMENT = 0.8

Data = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class Domain:
    origin: Path
    paths: list[Path]
    names: list[str | None]
    """Each image's class name, or None."""
    numbers: dict[str, int] = field(default_factory=dict)
    """The number that an image list gives each class."""
    digests: list[str] = field(default_factory=list)
    """Each file's SHA-256."""

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, indices: Sequence[int]) -> "Domain":
        digests = [self.digests[index] for index in indices] if self.digests else []
        paths, names = [self.paths[index] for index in indices], [self.names[index] for index in indices]
        return replace(self, paths=paths, names=names, digests=digests)

    def in_content_order(self) -> "Domain":
        """Sorted by the files' bytes, so that neither row order nor folder names (target labels) can steer training."""
        order = sorted(range(len(self)), key=lambda index: (self.digests[index], self.names[index] or ""))
        return self.subset(order)


def read_domain(data: Data, root: Path | None = None, skip_bad: bool = False) -> Domain:
    """One domain, or several joined. `root` is where a list's files now lie, if not where the list says."""
    parts = [_read_one(origin, root, skip_bad) for origin in ([data] if isinstance(data, str | Path) else data)]
    if not parts:
        raise TcplError("No images were given.")
    # Lists that number their classes differently have no numbering in common.
    numbers = {name: number for part in parts for name, number in part.numbers.items()}
    agreed = all(part.numbers and part.numbers.items() <= numbers.items() for part in parts)
    return Domain(
        parts[0].origin,
        [path for part in parts for path in part.paths],
        [name for part in parts for name in part.names],
        numbers if agreed else {},
        [digest for part in parts for digest in part.digests],
    )


def _read_one(origin: str | Path, root: Path | None, skip_bad: bool) -> Domain:
    origin, conflicts = Path(os.path.abspath(Path(origin).expanduser())), dict[Path, str]()
    if not origin.exists():
        raise TcplError(f"{origin} does not exist. Give a folder of images, an image list or an image.")
    if origin.is_dir():
        domain = _read_folder(origin)
    elif origin.suffix.lower() in IMAGE_SUFFIXES:
        domain = Domain(origin, [origin], [None])
    else:
        domain, conflicts = _read_list(origin, root)
    if not domain.paths:
        suffixes = ", ".join(sorted(IMAGE_SUFFIXES))
        raise TcplError(f"{origin} holds no images. Give a folder or list of {suffixes} files.")
    digests, faults = inspect_files(domain.paths)
    return _without(replace(domain, digests=digests), conflicts | faults, skip_bad)


def _without(domain: Domain, faults: dict[Path, str], skip_bad: bool) -> Domain:
    if not faults:
        return domain
    sound = [index for index, path in enumerate(domain.paths) if path not in faults]
    listed = bulleted([f"{path} {fault}" for path, fault in faults.items()])
    if skip_bad and sound:
        logger.warning("%d of the images in %s are skipped:%s", len(faults), domain.origin, listed)
        return domain.subset(sound)
    moved = MISSING in faults.values() and not domain.origin.is_dir()
    raise TcplError(
        f"{len(faults)} of the {len(domain)} images in {domain.origin} cannot be used. "
        + ("If they have moved, give their folder with --data-root. " if moved else "")
        + ("Mend them, or add --skip-bad to go on without them." if sound else "None is left to go on with.")
        + listed
    )


def _class_name(text: str) -> str:
    """macOS spells accents in file names differently from typed text, and old archives not in UTF-8 at all."""
    return unicodedata.normalize("NFC", text).encode(errors="backslashreplace").decode()


def _files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, unless they lead back up. Hidden files and folders are passed over."""
    if (real := folder.resolve()) not in above:
        for path in folder.glob("[!.]*"):
            if not path.is_dir():
                yield path
            elif path.name != PAGE_PICTURES:
                yield from _files(path, above | {real})


def _image_files(folder: Path) -> list[Path]:
    files = sorted(_files(folder))
    others = [str(path) for path in files if path.suffix.lower() not in IMAGE_SUFFIXES]
    if unread := [name for name in others if (mimetypes.guess_type(name)[0] or "").startswith("image/")]:
        logger.warning("Images in these formats are left out. Convert them to JPEG or PNG:%s", bulleted(unread))
    return [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]


def _read_folder(folder: Path) -> Domain:
    files = [path.relative_to(folder) for path in _image_files(folder)]
    # The class is the first level of folders that tells images apart, which steps over an `images/` level.
    folders = [path.parent.parts for path in files]
    shared = len(Path(os.path.commonpath([path.parent for path in files])).parts) if files else 0
    names = [_class_name(parts[shared]) if len(parts) > shared else None for parts in folders]
    if shared and not any(names):
        names = [_class_name(folders[0][-1])] * len(files)
    return Domain(folder, [folder / path for path in files], names)


def _read_list(file: Path, root: Path | None) -> tuple[Domain, dict[Path, str]]:
    """The list's images, each once, and those of them that it gives two labels."""
    rows, first_rows = read_rows(file), dict[Path, Row]()
    conflicts = {
        path: f"has two labels: {first.label} on line {first.line} and {row.label} on line {row.line}"
        for row, path in zip(rows, locate(file, rows, root), strict=True)
        if (first := first_rows.setdefault(path, row)).label != row.label
    }
    rows, paths = list(first_rows.values()), list(first_rows)
    labels = {row.label for row in rows if row.label is not None}
    if not all(label.isdecimal() for label in labels):
        return Domain(file, paths, [row.label and _class_name(row.label) for row in rows]), conflicts
    name_of = _folder_names(file, rows) or {label: label for label in labels}
    names = [row.label and name_of[row.label] for row in rows]
    return Domain(file, paths, names, {name: int(label) for label, name in name_of.items()}), conflicts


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
