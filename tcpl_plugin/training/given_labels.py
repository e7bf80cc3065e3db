"""The labels that a user gives to images of the target's domain."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.items import Item
from tcpl_plugin.data.scaling import NO_SCALE
from tcpl_plugin.utils.errors import TcplError, bulleted

logger = logging.getLogger(__name__)


def merged_labels(parts: Sequence[Domain], classes: Classes) -> Domain:
    """Each labelled image once, in content order. A later part corrects an earlier one."""
    rows: dict[str, tuple[Path, str]] = {}
    for part in parts:
        own = _labelled_rows(part, classes)
        if changed := [str(path) for key, (path, name) in own.items() if key in rows and rows[key][1] != name]:
            logger.warning("%s changes the earlier labels of these images:%s", part.origin, bulleted(changed))
        rows |= own
    paths, names = map(list, zip(*rows.values(), strict=True))
    scale = next((part.scale for part in parts if part.scale != NO_SCALE), NO_SCALE)
    return Domain(parts[-1].origin, paths, names, digests=list(rows), scale=scale).in_content_order()


def names_given(labelled: Domain, domain: Domain) -> list[str | None]:
    """For each image of `domain`. A file and a dataset's item have different digests, so their paths count too."""
    by_digest = dict(zip(labelled.digests, labelled.names, strict=True))
    by_path = {str(path): name for path, name in zip(labelled.paths, labelled.names, strict=True) if path.is_absolute()}
    names = [by_digest.get(d) or by_path.get(str(path)) for d, path in zip(domain.digests, domain.paths, strict=True)]
    if not any(names) and isinstance(labelled.paths[0], Item) != isinstance(domain.paths[0], Item):
        logger.warning(
            "None of the labelled images was recognised in %s, since only one of the two is in files. If they are "
            "among its images, give both in one form, or the accuracy will count images that were trained on.",
            domain.origin,
        )
    return names


def _labelled_rows(part: Domain, classes: Classes) -> dict[str, tuple[Path, str]]:
    rows: dict[str, tuple[Path, str]] = {}
    twice = []
    for digest, path, name in zip(part.digests, part.paths, _names(part, classes), strict=True):
        if name and rows.setdefault(digest, (path, name))[1] != name:
            twice.append(str(path))
    if not rows:
        raise TcplError(f"No image in {part.origin} has a label. Fill in its `label` column, or leave out --labels.")
    if twice:
        raise TcplError(f"--labels gives these images two classes. Keep one:{bulleted(twice)}")
    return rows


def _names(part: Domain, classes: Classes) -> list[str | None]:
    """A number is the class of that name or that number, whatever folder its image lies in."""
    by_number, is_dataset = {n: name for name, n in classes.numbers.items()}, isinstance(part.paths[0], Item)
    if is_dataset and any(name != str(number) for name, number in part.numbers.items()):
        return part.names  # it names its classes, and may count them otherwise
    if all(name.isdecimal() for name in classes.names):
        by_number = {number: str(number) for number in part.numbers.values()} | by_number
    elif is_dataset:  # bare labels count the classes as ImageFolder does
        by_number = by_number or dict(enumerate(classes.names))
    by_number |= {int(name): name for name in classes.names if name.isdecimal()}
    return [by_number.get(part.numbers[name], name) if name in part.numbers else name for name in part.names]
