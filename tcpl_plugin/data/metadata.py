"""The table that may lie beside a folder's images and give their classes, as in Hugging Face's image folders."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tcpl_plugin.data.columns import CLASS_TITLES, NO_CHOICE, PATH_TITLES, Columns, title_key
from tcpl_plugin.data.labels import Row
from tcpl_plugin.data.lists import read_list
from tcpl_plugin.data.locating import locate
from tcpl_plugin.utils.errors import TcplError

METADATA_FILES = ("metadata.csv", "metadata.jsonl")


def has_class_column(table: Path, choice: Columns) -> bool:
    """Whether one of its first lines has titles for paths and for classes. A table of captions has not."""
    with table.open(encoding="utf-8-sig", errors="replace") as stream:
        lines = [set(map(title_key, re.split("[,;:\t]", line))) - {""} for line in stream.readlines(1000)]
    paths, classes = {*PATH_TITLES, title_key(choice.path or "")}, {*CLASS_TITLES, title_key(choice.label or "")}
    return any(titles & paths and titles & classes for titles in lines)


def metadata_rows(tables: list[Path], images: list[Path], choice: Columns) -> tuple[dict[Path, list[Row]], str]:
    """Each image's rows, found by its path or else by a name that no other has; and why they lack labels, if known."""
    found, why_unlabelled = {path: list[Row]() for path in images}, ""
    counts = Counter(path.stem for path in images)
    by_stem = {path.stem: found[path] for path in images if counts[path.stem] == 1}
    for table in tables:
        rows, why = read_list(table, choice)
        why_unlabelled = why_unlabelled or why
        for row, path in zip(rows, locate(table, [row.path for row in rows], None), strict=True):
            found.get(path, by_stem.get(row.path.stem, []) if len(row.path.parts) == 1 else []).append(row)
    return found, why_unlabelled


def check_no_other_classes(tables: list[Path], images: list[Path], names: list[str | None]) -> None:
    """A column whose title we do not know may hold the classes, if it groups the images otherwise than `names`."""
    labels = []
    with suppress(TcplError):  # it is some other table
        labels = [own[0].cell if own else "" for own in metadata_rows(tables, images, NO_CHOICE)[0].values()]
    if 1 < len(set(labels)) <= len(labels) / 2 and len(set(zip(labels, names, strict=True))) > len(set(names)):
        raise TcplError(
            f"{tables[0]} groups the images otherwise than their folders do. If it has the classes, name their column "
            "with --label-column. If the folders are the classes, add --class-level 1."
        )
