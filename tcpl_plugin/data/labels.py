"""From the cells of a list's class column to class names."""

import ast
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Container
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tcpl_plugin.data.columns import title_key
from tcpl_plugin.utils.errors import bulleted

logger = logging.getLogger(__name__)

# How spreadsheets, R, pandas and databases write a gap, or a formula that failed.
GAPS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "#DIV/0!", "#NAME?", "#REF!", "#VALUE!"}
# A list's folders are taken for its class names when at least this share of its rows agrees with them.
FOLDER_AGREEMENT = 0.8


class Row(NamedTuple):
    line: int = 0
    path: PurePosixPath = PurePosixPath()
    cell: str = ""
    """The label as it is written."""
    classes: tuple[str, ...] = ()
    """Those that it names: none for a gap, and several by mistake."""
    drawn: str = ""


def class_name(text: str) -> str:
    """macOS spells accents in file names differently from typed text, and old archives not in UTF-8 at all."""
    return unicodedata.normalize("NFC", text).encode(errors="backslashreplace").decode()


def means_unlabelled(name: str) -> bool:
    return bool(re.fullmatch(r"(un|no|not|notyet)label(s|l?ed)?", title_key(name)))


def joins_classes(name: str, classes: Container[str]) -> bool:
    """Whether it is several of these classes with separators between them. "tench, Tinca tinca" is one class."""
    parts = re.split(r"\s*[,;|]\s*", name)
    return len(parts) > 1 and all(part in classes for part in parts)


def classes_in(file: Path, cells: set[str], folders: set[str]) -> dict[str, tuple[str, ...]]:
    """The classes that each cell names. One that is a folder's name is one class, whatever it looks like."""

    def read(cell: str) -> list[str]:
        if cell in folders:
            return [cell]
        if cell.startswith(("[", "{")):  # a list as JSON or pandas writes it, or Label Studio's {"choices": [...]}
            with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError):
                value = ast.literal_eval(cell)
                return list(map(str, value["choices"] if isinstance(value, dict) else value))
        if "|" in cell or joins_classes(cell, cells):
            return re.split(r"\s*[,;|]\s*", cell)
        cell = re.sub(r"^(-?\d+)\.0$", r"\1", cell)  # as pandas writes the numbers of a column with gaps
        return [] if cell in {"-1", *GAPS} else [cell]

    if gaps := ", ".join(sorted(cells & GAPS - folders)):
        logger.warning("In %s, %s is taken for no label, unless the source has such a class.", file, gaps)
    return {cell: tuple(class_name(n) for n in read(cell) if n and not means_unlabelled(n)) for cell in cells}


def names_of_numbers(file: Path, rows: list[Row]) -> dict[str, str]:
    """If all labels are numbers, a name for each: its images' folder if the folders are the classes, or the number."""
    labelled = [(row, row.classes[0], class_name(row.path.parent.name)) for row in rows if row.classes]
    if not all(label.isdecimal() for _, label, _ in labelled):
        return {}
    pairs = Counter((label, folder) for _, label, folder in labelled)
    name_of = dict(pair for pair, _ in reversed(pairs.most_common()))
    strays = [
        f"line {row.line}: {row.path} has number {label}, which elsewhere means '{name_of[label]}'"
        for row, label, folder in labelled
        if folder != name_of[label]
    ]
    is_one_to_one = sorted(name_of.values()) == sorted({folder for _, folder in pairs} - {""})
    if not is_one_to_one or len(strays) > (1 - FOLDER_AGREEMENT) * len(labelled):
        longest = {int(label): label for label in sorted(name_of, key=len)}  # 01 and 1 are one class
        return {label: longest[int(label)] for label in name_of}
    if strays:
        logger.warning("In %s some numbers contradict their folders; the numbers are used:%s", file, bulleted(strays))
    return name_of
