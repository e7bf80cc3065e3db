"""Finding a domain's images and their class names: in a folder, in a list, one image alone, or in memory."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from tcpl_plugin.data.columns import NO_CHOICE, Columns, names_an_image
from tcpl_plugin.data.datasets import is_path, pieces, read_dataset
from tcpl_plugin.data.decoding import IMAGE_SUFFIXES, MISSING
from tcpl_plugin.data.folders import check_level, check_not_splits, folder_classes, list_folder
from tcpl_plugin.data.inspection import Inspection, inspect_files
from tcpl_plugin.data.labels import Row, classes_of
from tcpl_plugin.data.lists import OTHER_FORMATS, read_list
from tcpl_plugin.data.locating import locate
from tcpl_plugin.data.metadata import METADATA_FILES, check_no_other_classes, has_class_column, metadata_rows
from tcpl_plugin.data.pixel_ranges import domain_scale
from tcpl_plugin.data.scaling import NO_SCALE, Levels, Range, Scale
from tcpl_plugin.utils.errors import TcplError, bulleted

logger = logging.getLogger(__name__)

Data = str | Path | Sequence[str | Path]
Images = Any
"""`Data`; or a PIL image, an array or a tensor, a batch, a Dataset, or a list of any of these."""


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
    aliases: dict[str, list[str]] = field(default_factory=dict)
    """For a class that a list's number gives, the other folders that the number covers."""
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
        digests = [self.digests[index] for index in indices] if self.digests else []
        paths, names = [self.paths[index] for index in indices], [self.names[index] for index in indices]
        drawn = [self.drawn[index] for index in indices] if self.drawn else []
        return replace(self, paths=paths, names=names, digests=digests, drawn=drawn, sizes=())

    def check_labelled(self) -> None:
        """Raise a `TcplError` that names the cause, unless some image has a label."""
        if self.why_unlabelled:
            raise TcplError(self.why_unlabelled)
        if any(self.names):
            return
        if self.origin.suffix.lower() == ".csv":
            raise TcplError(
                f"No image in {self.origin} has a label: none is filled in under `label`. If you labelled on its page, "
                "Save put the labels in another file, in your browser's downloads folder. Give that file."
            )
        raise TcplError(f"No image in {self.origin} has a label. Use a folder for each class, or a list.")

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
    parts, levels, count = [], dict[str, Levels](), 0
    for piece in pieces(data):
        if is_path(piece):
            part, found = _from_disk(Path(os.path.abspath(Path(piece).expanduser())), root, columns, is_source)
        else:
            part, found = _from_memory(piece, Path(f"<{name}>"), count)
        parts.append(_without(replace(part, digests=found.digests), found.faults, skip_bad))
        levels, count = levels | found.levels, count + len(part)
    if not parts:
        raise TcplError("No images were given.")
    domain = _joined(parts, is_source)
    _warn_of_copies(domain)
    # Each folder or list may come from another camera. Single files go with the first, and objects with each other.
    groups: dict[Path, dict[Path, Levels]] = defaultdict(dict)
    for part in parts:
        deep = {path: levels[key] for path, key in zip(part.paths, part.digests, strict=True) if key in levels}
        groups[part.origin if len(part) > 1 else domain.origin] |= deep
    return replace(domain, scale=domain_scale(groups, pixel_range, known_scales, may_measure))


def _from_disk(origin: Path, root: Path | None, columns: Columns, is_source: bool) -> tuple[Domain, Inspection]:
    if not origin.exists():
        raise TcplError(f"{origin} does not exist. Give a folder of images, an image list or an image.")
    rows: dict[Path, list[Row]] = defaultdict(list)
    if origin.is_dir():
        domain, rows = _from_folder(origin, columns, is_source)
    elif names_an_image(origin.name):
        domain = Domain(origin, [origin], [None])
    else:
        listing = read_list(origin, columns)
        for row, path in zip(listing.rows, locate(origin, [row.path for row in listing.rows], root), strict=True):
            rows[path].append(row)
        domain = _from_rows(origin, rows, listing.why_unlabelled)
    if not domain.paths:
        raise TcplError(
            f"{origin} holds no images. Give a folder or list of {', '.join(sorted(IMAGE_SUFFIXES))} files."
        )
    found = inspect_files(domain.paths)
    faults = {
        path: fault + (f" (line {rows[path][0].line})" if path in rows else "") for path, fault in found.faults.items()
    }
    for path, own in rows.items():
        if len(lines := {row.label: row.line for row in own if row.label}) > 1:
            given = " and ".join(f"{label} on line {line}" for label, line in lines.items())
            faults.setdefault(path, f"has two labels: {given}. Give one class an image")
    return domain, found._replace(faults=faults)


def _from_folder(folder: Path, columns: Columns, is_source: bool) -> tuple[Domain, dict[Path, list[Row]]]:
    """The folder's images, with the rows that its metadata tables have for them."""
    images, others = list_folder(folder)
    if not images and (packed := [file for file in others if file.suffix.lower() in OTHER_FORMATS]):
        file = max(packed, key=os.path.getsize)
        raise TcplError(f"{folder} holds no images. {file.name} is {OTHER_FORMATS[file.suffix.lower()]}")
    names = folder_classes(folder, images, columns.class_level or 1)
    if is_source:
        check_not_splits(folder, names)
    tables = [file for file in others if file.name.lower() in METADATA_FILES and file.is_file()]
    if labelling := [table for table in tables if has_class_column(table, columns)]:
        rows, why_unlabelled = metadata_rows(labelling, images, columns)
        if why_unlabelled or any(row.label for own in rows.values() for row in own):
            return _from_rows(folder, rows, why_unlabelled), {path: own for path, own in rows.items() if own}
    if is_source and columns.class_level is None:
        check_level(folder, images)
        if tables:
            check_no_other_classes(tables, images, names)
    return Domain(folder, images, names), {}


def _from_rows(origin: Path, rows: dict[Path, list[Row]], why_unlabelled: str) -> Domain:
    """An image that is listed twice keeps the row that has a label."""
    chosen = [
        max(own, key=lambda row: bool(row.label), default=Row(0, PurePosixPath(), None, "")) for own in rows.values()
    ]
    names, numbers, aliases = classes_of(origin, chosen)
    drawn = [row.drawn for row in chosen] if any(row.drawn for row in chosen) else []
    gaps = {path: row.gap for path, row in zip(rows, chosen, strict=True) if row.gap}
    return Domain(
        origin, list(rows), names, numbers, aliases=aliases, drawn=drawn, gaps=gaps, why_unlabelled=why_unlabelled
    )


def _from_memory(dataset: Any, origin: Path, start: int) -> tuple[Domain, Inspection]:
    paths, names, numbers, found = read_dataset(dataset, origin, start)
    if not paths:
        raise TcplError(f"{origin} is an empty {type(dataset).__name__}.")
    return Domain(origin, paths, names, numbers), found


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


def _joined(parts: list[Domain], is_source: bool) -> Domain:
    parts = _named_alike(parts, is_source)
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
        {name: others for part in parts for name, others in part.aliases.items()},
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
    if twice := [" and ".join(map(str, paths.values())) for paths in copies.values() if len(paths) > 1]:
        logger.warning("These files are one image in different classes. Keep one of each:%s", bulleted(twice))
