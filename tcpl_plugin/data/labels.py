"""From the cells of a list's class column to class names."""

import ast
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tcpl_plugin.data.columns import title_key
from tcpl_plugin.utils.errors import bulleted

logger = logging.getLogger(__name__)

# How spreadsheets, R, pandas and databases write a gap.
GAPS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
# A list's folders are taken for its class names when at least this share of its rows agrees with them.
FOLDER_AGREEMENT = 0.8
_NOT_LABELLED = re.compile(r"(un|no|not|notyet)label(s|l?ed)?")


class Row(NamedTuple):
    line: int
    path: PurePosixPath
    label: str | None
    drawn: str
    gap: str = ""
    """What was written in place of a label."""


class ListClasses(NamedTuple):
    names: list[str | None]
    numbers: dict[str, int]
    aliases: dict[str, list[str]]


def class_name(text: str) -> str:
    """macOS spells accents in file names differently from typed text, and old archives not in UTF-8 at all."""
    return unicodedata.normalize("NFC", text).encode(errors="backslashreplace").decode()


def means_unlabelled(name: str) -> bool:
    return bool(_NOT_LABELLED.fullmatch(title_key(name)))


def joins_classes(name: str, classes: Container[str]) -> bool:
    """Whether it is several of these classes with separators between them. "tench, Tinca tinca" is one class."""
    parts = re.split(r"\s*[,;|]\s*", name)
    return len(parts) > 1 and all(part in classes for part in parts)


def rows_of(file: Path, cells: Iterable[tuple[int, PurePosixPath, list[str], str]]) -> list[Row]:
    """A row for each class that a line gives, or one without a label. `cells` are a line, path, labels and drawn."""
    cells = list(cells)
    written = {label for _, _, labels, _ in cells for label in labels}
    # A folder of that name shows that a label is one class, whatever it looks like.
    folders = {name for _, path, _, _ in cells for name in path.parent.parts}
    meaning = {label: [label] if label in folders else _classes_in(label, written) for label in written}
    if gaps := [f"line {line}: {label}" for line, _, labels, _ in cells for label in labels if label in GAPS - folders]:
        logger.warning(
            "In %s these labels are taken for gaps, unless the source has such a class:%s", file, bulleted(gaps)
        )
    rows = []
    for line, path, labels, drawn in cells:
        names = [name for label in labels for name in meaning[label] if not means_unlabelled(name)]
        rows += [Row(line, path, name, drawn) for name in names] or [Row(line, path, None, drawn, "".join(labels))]
    return rows


def _classes_in(cell: str, written: set[str]) -> list[str]:
    if cell.startswith(("[", "{")):  # a list as JSON or pandas writes it, or Label Studio's {"choices": [...]}
        with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError):
            value = ast.literal_eval(cell)
            return [str(name) for name in (value["choices"] if isinstance(value, dict) else value)]
    if "|" in cell or joins_classes(cell, written):
        return [name for name in re.split(r"\s*[,;|]\s*", cell) if name]
    cell = re.sub(r"^(-?\d+)\.0$", r"\1", cell)  # as pandas writes the numbers of a column with gaps
    return [] if cell in {"", "-1", *GAPS} else [cell]


def classes_of(file: Path, rows: list[Row]) -> ListClasses:
    """Each row's class. Numbers are named after their images' folders, if each number has a folder of its own."""
    labelled = [(row, row.label, class_name(row.path.parent.name)) for row in rows if row.label is not None]
    if not all(label.isdecimal() for _, label, _ in labelled):
        return ListClasses([row.label and class_name(row.label) for row in rows], {}, {})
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
        longest = {int(label): label for label in sorted(name_of, key=len)}  # 01 and 1 are one class
        name_of = {label: longest[int(label)] for label in name_of}
    elif strays:
        logger.warning("In %s some numbers contradict their folders; the numbers are used:%s", file, bulleted(strays))
        taken = set(name_of.values())
        aliases = {name_of[label]: others for label, f in folders_of.items() if (others := sorted(f.keys() - taken))}
    numbers = {name: int(label) for label, name in name_of.items()}
    return ListClasses([row.label and name_of[row.label] for row in rows], numbers, aliases)
