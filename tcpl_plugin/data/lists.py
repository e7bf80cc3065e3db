"""Reading and writing tllib's image lists (`path number` on each line) and CSV files of path and class name."""

import csv
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tcpl_plugin.data.images import IMAGE_SUFFIXES
from tcpl_plugin.errors import TcplError, bulleted
from tcpl_plugin.files import FORMULA_STARTS, csv_text

NO_LABEL = ("", "-1")
CLASS_TITLES = ("label", "class", "class_name", "category")
_PATH_THEN_NUMBER = re.compile(r"(.+?)[\s,;]+(-?\d+)(?:\.0+)?")


class Row(NamedTuple):
    line: int
    path: PurePosixPath
    label: str | None


def read_rows(file: Path) -> list[Row]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TcplError(f"{file} is neither an image nor a UTF-8 image list. Save the list as UTF-8.") from error
    fields = _csv_fields(text) if file.suffix.lower() == ".csv" else _list_fields(text)
    rows = [
        Row(line, PurePosixPath(path.replace("\\", "/")), None if label in NO_LABEL else label)
        for line, path, label in fields
    ]
    strays = [f"line {row.line}: {row.path}" for row in rows if not _names_an_image(str(row.path))]
    if strays:
        raise TcplError(
            f"Each line of {file} must be an image's path, then its class. These are not:{bulleted(strays)}"
        )
    return rows


def _names_an_image(path: str) -> bool:
    return PurePosixPath(path).suffix.lower() in IMAGE_SUFFIXES


def _list_fields(text: str) -> Iterable[tuple[int, str, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if (line := line.strip()) and (not line.startswith("#") or _PATH_THEN_NUMBER.fullmatch(line)):
            labelled = _PATH_THEN_NUMBER.fullmatch(line)
            path, label = (labelled[1], str(int(labelled[2]))) if labelled else (line, "")
            yield number, path.strip('"'), label


def _csv_fields(text: str) -> Iterable[tuple[int, str, str]]:
    delimiter = max(",;\t", key=text.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    records = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
    # Whatever stands above the first image is a title or a header.
    start = next((index for index, (_, cells) in enumerate(records) if any(map(_names_an_image, cells))), 0)
    path, label = _csv_columns(records[start - 1][1], records[start][1]) if start else (0, 1)
    padding = [""] * max(path, label)
    return [(line, (cells + padding)[path], _csv_label((cells + padding)[label])) for line, cells in records[start:]]


def _csv_columns(header: list[str], first_row: list[str]) -> tuple[int, int]:
    """Where the path and the class are: first and second, unless the header names the class's column."""
    for label, title in enumerate(header):
        if title.lower() in CLASS_TITLES:
            return [*map(_names_an_image, first_row)].index(True), label
    return 0, 1


def _csv_label(cell: str) -> str:
    """Without the `.0` that pandas gives numbers in a column with gaps, or the apostrophe that `write_csv` adds."""
    if whole := re.fullmatch(r"(-?\d+)\.0", cell):
        return whole[1]
    return cell.removeprefix("'") if cell[1:].startswith(FORMULA_STARTS) else cell


def locate(file: Path, rows: list[Row], root: Path | None) -> list[Path]:
    """Find the rows' files: from the list's folder or the folder above it, or under `root` if most are not there."""
    folder, sample = Path(os.path.abspath(file)).parent, rows[:: max(1, len(rows) // 100)]
    found = {base: sum((base / row.path).is_file() for row in sample) for base in (folder, folder.parent)}
    base = max(found, key=found.__getitem__)
    # One root serves both domains, whose files often have the same names: a list that is right must not follow it.
    if root is not None and 2 * found[base] <= len(sample):
        return [_under(root, row.path) for row in rows]
    return [base / row.path for row in rows]


def _under(root: Path, path: PurePosixPath) -> Path:
    """The longest tail of `path` that is a file under `root`."""
    parts = [part for part in path.parts if part.strip("/")]
    tails = (root.joinpath(*parts[start:]) for start in range(len(parts)))
    return next((tail for tail in tails if tail.is_file()), root.joinpath(*parts))


def list_text(paths: Iterable[Path], numbers: Iterable[int]) -> str:
    return "".join(f"{path} {number}\n" for path, number in zip(paths, numbers, strict=True))


def table_text(paths: Iterable[Path], names: Iterable[str | None]) -> str:
    return csv_text(["path", "label"], zip(map(str, paths), names, strict=True))
