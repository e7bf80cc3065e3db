"""Finding a domain's images and their class names: in a folder, in a list, one image alone, or in memory."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tcpl_plugin.data.datasets import is_path, pieces, read_dataset
from tcpl_plugin.data.decoding import IMAGE_SUFFIXES, MISSING, names_an_image
from tcpl_plugin.data.folders import check_level, check_not_splits, folder_classes, list_folder
from tcpl_plugin.data.inspection import Inspection, inspect_files
from tcpl_plugin.data.lists import (
    METADATA_FILES,
    OTHER_FORMATS,
    check_no_other_classes,
    has_class_column,
    locate,
    metadata_rows,
    read_list,
)
from tcpl_plugin.data.scaling import NO_SCALE, PLAIN, Levels, Range, Scale, domain_scale
from tcpl_plugin.data.tables import NO_CHOICE, Columns, Row, names_of_numbers
from tcpl_plugin.utils.errors import TcplError, bulleted

CORRECTED = "corrected"
"""In `Domain.drawn`, marks an image that a person picked after seeing the model's answer."""

logger = logging.getLogger(__name__)

Data = str | Path | Sequence[str | Path]
Images = Any
"""`Data`; or a PIL image, an array or a tensor, a batch, a Dataset, or a list of any of these."""
_EMPTY_SHEET = (
    ": none is filled in under `label`. If you labelled on its page, Save put the labels in another file, in your "
    "browser's downloads folder. Give that file."
)


@dataclass(frozen=True)
class Domain:
    """A set of images, each once, with whatever classes they were given."""

    origin: Path
    paths: list[Path]
    """Files, or the `Item`s of a dataset."""
    names: list[str | None]
    """Each image's class name, or None."""
    numbers: dict[str, int] = field(default_factory=dict)
    """The number that an image list gives each class."""
    digests: list[str] = field(default_factory=list)
    """The SHA-256 of each file, or of an item's pixels."""
    scale: Scale = NO_SCALE
    """For the images that are deeper than 8 bits."""
    sizes: tuple[tuple[Path, int], ...] = ()
    """Each origin of a domain as it was read, with its count of images."""
    drawn: list[str] = field(default_factory=list)
    """Each image's cell in a table's `drawn` column, which says how it was chosen. Empty if no table has one."""
    gaps: dict[Path, str] = field(default_factory=dict)
    """What stood in a list where it was taken for no label, such as -1 or NA. A run may have a class of that name."""
    why_unlabelled: str = ""
    """A message, if a table's classes could not be read."""

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, indices: Sequence[int]) -> "Domain":
        columns = {name: getattr(self, name) for name in ("paths", "names", "digests", "drawn")}
        kept: dict[str, Any] = {name: cells and [cells[n] for n in indices] for name, cells in columns.items()}
        return replace(self, sizes=(), **kept)

    def check_labelled(self) -> None:
        """Raise a `TcplError` that names the cause, unless some image has a label."""
        if self.why_unlabelled or not any(self.names):
            advice = (
                _EMPTY_SHEET if self.origin.suffix.lower() == ".csv" else ". Use a folder for each class, or a list."
            )
            raise TcplError(self.why_unlabelled or f"No image in {self.origin} has a label{advice}")

    def parts(self) -> Iterator["Domain"]:
        """The domains that were joined, with the class names that they now share."""
        start = 0
        for origin, size in self.sizes:
            yield replace(self.subset(range(start, start + size)), origin=origin)
            start += size

    def in_content_order(self) -> "Domain":
        """Sorted by the files' bytes, so that neither row order nor folder names (target labels) can steer training."""
        order = sorted(range(len(self)), key=lambda index: (self.digests[index], self.names[index] or ""))
        return self.subset(order)


def read_domain(
    data: Images,
    root: Path | None = None,
    skip_bad: bool = False,
    columns: Columns = NO_CHOICE,
    pixel_range: Range | None = None,
    known_scales: Sequence[Scale] = (),
    *,
    is_source: bool = False,
    name: str = "images",
    may_measure: bool = False,
) -> Domain:
    """Read and check one domain, or several that are joined.

    Args:
        data: folders, lists, image files, or images in memory.
        root: where a list's files now lie, if not where the list says.
        skip_bad: leave out the images that cannot be used, in place of an error.
        columns: the user's choice of a table's columns, and of a folder's level.
        pixel_range: the values that are black and white in deep images.
        known_scales: a run's scales, of which one must suit the deep images if no range is given.
        is_source: whether the classes will be trained on, so that a doubt about them is an error.
        name: images in memory are called <`name`>/0, <`name`>/1 and so on.
        may_measure: deep images that no known scale suits get their own, in place of an error.
    """
    parts, levels = list[Domain](), dict[str, Levels]()
    is_plain = pixel_range is None and PLAIN in known_scales[:1]  # a run of a script reads images as the script did
    for piece in pieces(data):
        if is_path(piece):
            part, found = _from_disk(
                Path(os.path.abspath(Path(piece).expanduser())), root, columns, is_source, is_plain
            )
        else:
            paths, names, numbers, found = read_dataset(piece, Path(f"<{name}>"), sum(map(len, parts)))
            part = Domain(Path(f"<{name}>"), paths, names, numbers)
        parts.append(_without(replace(part, digests=found.digests), found.faults, skip_bad))
        levels |= found.levels
    if not parts:
        raise TcplError("No images were given.")
    domain = _joined(_named_alike(parts, is_source))
    _warn_of_copies(domain)
    # Each folder or list may come from another camera. Single files go with the first, and objects with each other.
    groups: dict[Path, dict[Path, Levels]] = defaultdict(dict)
    for part in parts:
        deep = {path: levels[key] for path, key in zip(part.paths, part.digests, strict=True) if key in levels}
        groups[part.origin if len(part) > 1 else domain.origin] |= deep
    if is_plain:
        return replace(domain, scale=PLAIN)
    return replace(domain, scale=domain_scale(groups, pixel_range, known_scales, may_measure))


def _from_disk(
    origin: Path, root: Path | None, columns: Columns, is_source: bool, plain: bool
) -> tuple[Domain, Inspection]:
    if not origin.exists():
        raise TcplError(f"{origin} does not exist. Give a folder of images, an image list or an image.")
    rows, faults = defaultdict[Path, list[Row]](list), dict[Path, str]()
    if origin.is_dir():
        images, others = list_folder(origin)
        domain = _from_folder(origin, images, others, rows, columns, is_source)
        lost = [path for path in others if not path.suffix and not os.access(path, os.R_OK)]  # perhaps a whole class
        faults = dict.fromkeys(lost, "is a link that leads nowhere, or may not be read")
    elif names_an_image(origin.name):
        domain = Domain(origin, [origin], [None])
    else:
        listed, why_unlabelled = read_list(origin, columns)
        for row, path in zip(listed, locate(origin, [row.path for row in listed], root), strict=True):
            rows[path].append(row)
        domain = _from_rows(origin, rows, why_unlabelled)
    if not domain.paths:
        raise TcplError(f"{origin} holds no images. Give a folder or list of {' '.join(sorted(IMAGE_SUFFIXES))} files.")
    found = inspect_files(domain.paths, plain)
    faults |= {path: f"{why} (line {rows[path][0].line})" if rows[path] else why for path, why in found.faults.items()}
    for path, own in rows.items():
        lines = {label: row.line for row in own for label in row.classes}
        if len(lines) > 1:
            where = " and ".join(map(str, sorted(set(lines.values()))))
            faults.setdefault(path, f"has the labels {' and '.join(lines)}, on line {where}. Give one class an image")
    return domain, found._replace(faults=faults)


def _from_folder(
    folder: Path, images: list[Path], others: list[Path], rows: dict[Path, list[Row]], columns: Columns, is_source: bool
) -> Domain:
    """`rows` gets those that the folder's metadata tables have for its images."""
    if not images and (packed := [file for file in others if file.suffix.lower() in OTHER_FORMATS]):
        file = max(packed, key=os.path.getsize)
        raise TcplError(f"{folder} holds no images. {file.name} is {OTHER_FORMATS[file.suffix.lower()]}")
    names = folder_classes(folder, images, columns.class_level or 1)
    if is_source:
        check_not_splits(folder, names)
    tables = [file for file in others if file.name.lower() in METADATA_FILES and file.is_file()]
    found, why_unlabelled = metadata_rows([file for file in tables if has_class_column(file, columns)], images, columns)
    if why_unlabelled or any(row.classes for own in found.values() for row in own):
        rows.update(found)
        return _from_rows(folder, found, why_unlabelled)
    if is_source and columns.class_level is None:
        check_level(folder, images)
        check_no_other_classes(tables, images, names)
    return Domain(folder, images, names)


def _from_rows(origin: Path, rows: dict[Path, list[Row]], why_unlabelled: str) -> Domain:
    """An image that is listed twice keeps the row that has a label."""
    chosen = [max(own, key=lambda row: bool(row.classes), default=Row()) for own in rows.values()]
    name_of = names_of_numbers(origin, chosen)
    return Domain(
        origin,
        list(rows),
        [name_of.get(row.classes[0], row.classes[0]) if row.classes else None for row in chosen],
        {name: int(label) for label, name in name_of.items()},
        drawn=[row.drawn for row in chosen],
        gaps={path: row.cell for path, row in zip(rows, chosen, strict=True) if row.cell and not row.classes},
        why_unlabelled=why_unlabelled,
    )


def _without(domain: Domain, faults: dict[Path, str], skip_bad: bool) -> Domain:
    if not faults:
        return domain
    sound = [index for index, path in enumerate(domain.paths) if path not in faults]
    listed = bulleted([f"{path} {fault}" for path, fault in faults.items()])
    if skip_bad and sound:
        logger.warning("%d of the images in %s are skipped:%s", len(faults), domain.origin, listed)
        return domain.subset(sound)
    moved = not domain.origin.is_dir() and any(fault.startswith(MISSING) for fault in faults.values())
    raise TcplError(
        f"{len(faults)} of the {len(domain)} images in {domain.origin} cannot be used. "
        + "If they lie elsewhere, give their folder with --data-root. " * moved
        + "If the list has other columns, give --path-column and --label-column. " * moved
        + ("Mend them, or add --skip-bad to go on without them." if sound else "None is left to go on with.")
        + listed
    )


def _joined(parts: list[Domain]) -> Domain:
    drawn = [text for part in parts for text in part.drawn or [""] * len(part)]
    # Lists that number their classes differently have no numbering in common.
    numbers = {name: number for part in parts for name, number in part.numbers.items()}
    agreed = all(part.numbers and part.numbers.items() <= numbers.items() for part in parts)
    return Domain(
        parts[0].origin,
        [path for part in parts for path in part.paths],
        [name for part in parts for name in part.names],
        numbers if agreed else {},
        [digest for part in parts for digest in part.digests],
        sizes=tuple((part.origin, len(part)) for part in parts),
        drawn=drawn if any(drawn) else [],
        gaps={path: gap for part in parts for path, gap in part.gaps.items()},
        why_unlabelled=next((part.why_unlabelled for part in parts if part.why_unlabelled), ""),
    )


def _named_alike(parts: list[Domain], is_source: bool) -> list[Domain]:
    """A list that has only numbers takes the names that the other lists give those numbers."""
    named = [part for part in parts if not all(name.isdecimal() for name in filter(None, part.names))]
    pairs = {(number, name) for part in named for name, number in part.numbers.items()}

    def renamed(part: Domain) -> Domain:
        if not named or not any(part.names) or any(part is other for other in named):
            return part
        name_of = dict(pairs)
        if len(name_of) == len(pairs) and part.numbers and set(part.numbers.values()) <= name_of.keys():
            names = [name and name_of[part.numbers[name]] for name in part.names]
            return replace(part, names=names, numbers={name_of[number]: number for number in part.numbers.values()})
        if is_source:
            raise TcplError(
                f"{part.origin} has numbers for classes and {named[0].origin} has names, which do not match them. "
                "Give both the same names, in class folders or a CSV file."
            )
        return part

    return list(map(renamed, parts))


def _warn_of_copies(domain: Domain) -> None:
    copies: dict[str, dict[str, Path]] = defaultdict(dict)
    for path, name, digest in zip(domain.paths, domain.names, domain.digests, strict=True):
        if name is not None:
            copies[digest][name] = path
    twice = [" and ".join(map(str, paths.values())) for paths in copies.values() if len(paths) > 1]
    if twice:
        logger.warning("These files are one image in different classes. Keep one of each:%s", bulleted(twice))
