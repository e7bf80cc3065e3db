"""Finding a domain's images and their class names: in a folder, in a list, one image alone, or in memory."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tcpl_plugin.data.columns import NO_CHOICE, Columns, names_an_image
from tcpl_plugin.data.datasets import is_path, pieces, read_dataset
from tcpl_plugin.data.decoding import IMAGE_SUFFIXES, MISSING
from tcpl_plugin.data.folders import check_not_splits, read_folder
from tcpl_plugin.data.inspection import Inspection, inspect_files
from tcpl_plugin.data.list_classes import classes_of
from tcpl_plugin.data.lists import Row, read_rows
from tcpl_plugin.data.locating import locate
from tcpl_plugin.data.scaling import FIXED_SCALES, NO_SCALE, Levels, Range, Scale, fit_scale
from tcpl_plugin.utils.errors import TcplError, bulleted

logger = logging.getLogger(__name__)

Data = str | Path | Sequence[str | Path]
Images = Any
"""`Data`; or a PIL image, an array or a tensor, a batch, a Dataset, or a list of any of these."""


@dataclass(frozen=True)
class Domain:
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

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, indices: Sequence[int]) -> "Domain":
        digests = [self.digests[index] for index in indices] if self.digests else []
        paths, names = [self.paths[index] for index in indices], [self.names[index] for index in indices]
        return replace(self, paths=paths, names=names, digests=digests, sizes=())

    def parts(self) -> Iterator["Domain"]:
        """The domains that were joined, with the names and the scale that they now share."""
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
) -> Domain:
    """One domain, or several joined. `root` is where a list's files now lie, if not where the list says.

    Images in memory are called <`name`>/0, <`name`>/1 and so on.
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
    domain = _joined(parts)
    _warn_of_copies(domain)
    return _scaled(domain, levels, pixel_range, known_scales)


def _from_disk(origin: Path, root: Path | None, columns: Columns, is_source: bool) -> tuple[Domain, Inspection]:
    domain, conflicts, lines = _find(origin, root, columns)
    if is_source and origin.is_dir():
        check_not_splits(origin, domain.paths, domain.names)
    found = inspect_files(domain.paths)
    faults = {path: f"{fault} (line {lines[path]})" if lines else fault for path, fault in found.faults.items()}
    return domain, found._replace(faults=conflicts | faults)


def _from_memory(dataset: Any, origin: Path, start: int) -> tuple[Domain, Inspection]:
    paths, names, numbers, found = read_dataset(dataset, origin, start)
    if not paths:
        raise TcplError(f"{origin} is an empty {type(dataset).__name__}.")
    return Domain(origin, paths, names, numbers), found


def _find(origin: Path, root: Path | None, columns: Columns) -> tuple[Domain, dict[Path, str], dict[Path, int]]:
    """The images, each once; and for a list, those that it gives two labels, and each one's line."""
    if not origin.exists():
        raise TcplError(f"{origin} does not exist. Give a folder of images, an image list or an image.")
    first_rows, conflicts = dict[Path, Row](), dict[Path, str]()
    if origin.is_dir():
        domain = Domain(origin, *read_folder(origin))
    elif names_an_image(origin.name):
        domain = Domain(origin, [origin], [None])
    else:
        rows = read_rows(origin, columns)
        for row, path in zip(rows, locate(origin, [row.path for row in rows], root), strict=True):
            if (first := first_rows.setdefault(path, row)).label != row.label:
                earlier = conflicts.get(path, f"has two labels: {first.label} on line {first.line}")
                conflicts[path] = f"{earlier} and {row.label} on line {row.line}"
        names, numbers, aliases = classes_of(origin, list(first_rows.values()))
        domain = Domain(origin, list(first_rows), names, numbers, aliases=aliases)
    if not domain.paths:
        suffixes = ", ".join(sorted(IMAGE_SUFFIXES))
        raise TcplError(f"{origin} holds no images. Give a folder or list of {suffixes} files.")
    return domain, conflicts, {path: row.line for path, row in first_rows.items()}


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
        + ("If they lie elsewhere, give their folder with --data-root. " if moved else "")
        + ("If a table has their paths in another column, give --path-column. " if moved and not sound else "")
        + ("Mend them, or add --skip-bad to go on without them." if sound else "None is left to go on with.")
        + listed
    )


def _joined(parts: list[Domain]) -> Domain:
    parts = _named_alike(parts)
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
    )


def _named_alike(parts: list[Domain]) -> list[Domain]:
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
        logger.warning(
            "%s has numbers for classes and %s has names, which do not match them, so they count as different "
            "classes. Give both the same names, in class folders or a CSV file.",
            *(part.origin, named[0].origin),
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


def _scaled(domain: Domain, levels: dict[str, Levels], given: Range | None, known: Sequence[Scale]) -> Domain:
    deep = {path: levels[digest] for path, digest in zip(domain.paths, domain.digests, strict=True) if digest in levels}
    scale, advice = fit_scale(list(deep.values()), given, known), "To choose, give --pixel-range=LOW,HIGH"
    for kind in sorted({found.kind for found in deep.values()}):
        # Nothing is said of a range that is the run's own or, where it has none, the usual one of the number type.
        expected = [getattr(other, kind) for other in known if getattr(other, kind)]
        if (limits := getattr(scale, kind)) not in [given, *(expected or [getattr(s, kind) for s in FIXED_SCALES])]:
            logger.warning(
                "In %s, pixel values of %g to %g are taken for black to white%s. %s.",
                *(domain.origin, *limits, ", since they do not fit the run's range" * bool(expected), advice),
            )
    if lost := [f"{path} {fault}" for path, found in deep.items() if (fault := scale.fault(found))]:
        logger.warning("The scale of %s does not suit these images. %s:%s", domain.origin, advice, bulleted(lost))
    return replace(domain, scale=scale)
