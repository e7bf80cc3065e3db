"""The labels that a user gives to images of the target's domain, round after round."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tcpl_plugin.data.classes import UNKNOWN, Classes
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import open_image
from tcpl_plugin.data.items import Item
from tcpl_plugin.data.scaling import NO_SCALE, Scale
from tcpl_plugin.utils.errors import TcplError, bulleted, damaged

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Label:
    name: str
    round: int
    """The training that was first given it, counted from 1."""
    path: Path
    """Where the image lay then."""
    copy: Path | None = None
    """A run's small copy of the image, for when it is no longer there."""
    drawn: str = ""
    """How the image was picked, if its file said so."""


Labels = Mapping[str, Label]
"""By the digest of the image's content."""


def merged_labels(earlier: Labels, parts: Sequence[Domain], classes: Classes, target: Domain) -> dict[str, Label]:
    """Each labelled image once, in content order. A later part corrects an earlier one."""
    labels, this_round = dict(earlier), 1 + max((label.round for label in earlier.values()), default=0)
    for part in parts:
        rows = _labelled_rows(part, classes, target)
        new = {key: row for key, row in rows.items() if key not in labels or labels[key].name != row[1]}
        if changed := [str(path) for key, (path, *_) in new.items() if key in labels]:
            logger.warning("%s changes the earlier labels of these images:%s", part.origin, bulleted(changed))
        labels |= {key: Label(name, this_round, path, drawn=drawn) for key, (path, name, drawn) in new.items()}
    return dict(sorted(labels.items()))


def labelled_images(labels: Labels, target: Domain, parts: Sequence[Domain]) -> Domain:
    """One image for each label, in their order: wherever its content is now, or else a run's copy."""
    at_hand = {key: path for part in [*parts, target] for key, path in zip(part.digests, part.paths, strict=True)}
    found = [(at_hand[key], key) if key in at_hand else _elsewhere(key, label) for key, label in labels.items()]
    return Domain(
        (parts or [target])[-1].origin,
        [path for path, _ in found],
        [label.name for label in labels.values()],
        digests=[digest for _, digest in found],
        scale=next((part.scale for part in [target, *parts] if part.scale != NO_SCALE), NO_SCALE),
    )


def without_unknown(labelled: Domain) -> Domain:
    return labelled.subset([row for row, name in enumerate(labelled.names) if name != UNKNOWN])


def digests_in(domain: Domain, part: Domain) -> list[str]:
    """The digests of `part`'s images as `domain` has them. A file and its pixels in memory have different ones."""
    if isinstance(part.paths[0], Item) == isinstance(domain.paths[0], Item):
        return part.digests
    known = {str(path): key for path, key in zip(domain.paths, domain.digests, strict=True) if path.is_absolute()}
    if all(str(path) in known for path in part.paths):
        return [known[str(path)] for path in part.paths]
    by_pixels = {_pixel_digest(path, domain.scale): key for path, key in zip(domain.paths, domain.digests, strict=True)}
    return [
        known.get(str(path)) or by_pixels.get(_pixel_digest(path, domain.scale), key)
        for path, key in zip(part.paths, part.digests, strict=True)
    ]


def _pixel_digest(path: Path, scale: Scale) -> bytes:
    return hashlib.sha256(open_image(path, scale).tobytes()).digest()


def _elsewhere(key: str, label: Label) -> tuple[Path, str]:
    if isinstance(label.path, Item) or (label.path.is_file() and _file_digest(label.path) == key):
        return label.path, key
    if label.copy is None or not label.copy.is_file():
        raise damaged(label.copy or label.path)
    return label.copy, _file_digest(label.copy)


def _file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _labelled_rows(part: Domain, classes: Classes, target: Domain) -> dict[str, tuple[Path, str, str]]:
    part = replace(part, names=classes.given_names(part))
    part = part.subset([row for row, name in enumerate(part.names) if name])
    rows: dict[str, tuple[Path, str, str]] = {}
    twice = []
    columns = digests_in(target, part), part.paths, map(str, part.names), part.drawn or [""] * len(part)
    for digest, path, name, drawn in zip(*columns, strict=True):
        if rows.setdefault(digest, (path, name, drawn))[1] != name:
            twice.append(str(path))
    if twice:
        raise TcplError(f"--labels gives these images two classes. Keep one:{bulleted(twice)}")
    return rows
