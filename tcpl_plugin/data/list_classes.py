"""From the labels in a list's rows to class names."""

import logging
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from tcpl_plugin.data.folders import class_name
from tcpl_plugin.data.lists import Row
from tcpl_plugin.utils.errors import bulleted

logger = logging.getLogger(__name__)

# A list's folders are taken for its class names when at least this share of its rows agrees with them.
FOLDER_AGREEMENT = 0.8


class ListClasses(NamedTuple):
    names: list[str | None]
    numbers: dict[str, int]
    aliases: dict[str, list[str]]


def classes_of(file: Path, rows: list[Row]) -> ListClasses:
    """Numbers are named after their images' folders, if each has one."""
    labelled = [(row, row.label, class_name(row.path.parent.name)) for row in rows if row.label is not None]
    if not all(label.isdecimal() for _, label, _ in labelled):
        names = [row.label and class_name(row.label) for row in rows]
        _warn_of_case(file, set(filter(None, names)))
        return ListClasses(names, {}, {})
    folders_of: dict[str, Counter[str]] = defaultdict(Counter)
    for _, label, folder in labelled:
        folders_of[label][folder] += 1
    name_of = {label: folders.most_common(1)[0][0] for label, folders in folders_of.items()}
    strays = [
        f"line {row.line}: {row.path} has number {label}, which elsewhere means '{name_of[label]}'"
        for row, label, folder in labelled
        if folder != name_of[label]
    ]
    aliases = {}
    if len(set(name_of.values()) - {""}) < len(name_of) or len(strays) > (1 - FOLDER_AGREEMENT) * len(labelled):
        name_of = {label: label for label in name_of}
    elif strays:
        logger.warning("In %s some numbers contradict their folders; the numbers are used:%s", file, bulleted(strays))
        taken = set(name_of.values())
        aliases = {name_of[label]: others for label, f in folders_of.items() if (others := sorted(f.keys() - taken))}
    numbers = {name: int(label) for label, name in name_of.items()}
    return ListClasses([row.label and name_of[row.label] for row in rows], numbers, aliases)


def _warn_of_case(file: Path, names: set[str]) -> None:
    spellings = defaultdict(list)
    for name in sorted(names):
        spellings[unicodedata.normalize("NFKC", name).casefold()].append(f"'{name}'")
    if twins := [" and ".join(group) for group in spellings.values() if len(group) > 1]:
        logger.warning(
            "In %s these labels differ only in case or width, and count as different classes. "
            "If they are one, spell them alike:%s",
            *(file, bulleted(twins)),
        )
