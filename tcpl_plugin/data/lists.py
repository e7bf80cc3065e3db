"""Reading and writing the rows of tllib's image lists (`path number` on each line) and of tables."""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tcpl_plugin.data.columns import NO_CHOICE, Columns, Table, is_a_title, names_an_image
from tcpl_plugin.data.decoding import IMAGE_SUFFIXES
from tcpl_plugin.data.tables import read_csv, read_json_lines
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.files import FORMULA_STARTS, csv_text

logger = logging.getLogger(__name__)

NO_LABEL = ("", "-1")
# How spreadsheets, R, pandas and databases write a gap.
GAPS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
_PATH_THEN_NUMBER = re.compile(r"(.+?)[\s,;]+(-?\d+)(?:\.0+)?")
_PATH_THEN_NAME = re.compile(
    rf'(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))})"?)[\s,;]+(?!-?\d+[\s,;])([^\s,;][^\t]*)', re.IGNORECASE
)

Fields = tuple[int, str, str]
"""A line's number, its path and its label."""


class Row(NamedTuple):
    line: int
    path: PurePosixPath
    label: str | None


def read_rows(file: Path, columns: Columns = NO_CHOICE) -> list[Row]:
    """A row that is given several classes comes once with each."""
    rows = [
        Row(line, PurePosixPath(path.replace("\\", "/")), None if label in NO_LABEL else label)
        for line, path, label in _fields(file, columns)
    ]
    if broken := [f"line {row.line}" for row in rows if not row.path.name or "\n" in f"{row.path}{row.label}"]:
        raise TcplError(f"In {file} each row needs an image's path, and its class on the same line:{bulleted(broken)}")
    # A folder of that name shows that it is a class after all.
    gaps = {row.label for row in rows if row.label in GAPS} - {row.path.parent.name for row in rows}
    if gaps:
        lines = bulleted([f"line {row.line}: {row.label}" for row in rows if row.label in gaps])
        logger.warning("In %s these labels are taken for gaps. If one is a class, rename it:%s", file, lines)
    return [row._replace(label=None) if row.label in gaps else row for row in rows]


def _fields(file: Path, columns: Columns) -> Iterator[Fields]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TcplError(
            f"{file} is neither an image that we read nor a UTF-8 list. Save the list as UTF-8 text or CSV."
        ) from error
    first_line = text.lstrip().partition("\n")[0]
    words = re.split(r'[\s,;"]+', first_line)
    if file.suffix.lower() == ".jsonl":
        return _table_fields(*read_json_lines(file, text), columns)
    if file.suffix.lower() in (".csv", ".tsv"):
        return _table_fields(*read_csv(file, text, columns), columns)
    if not first_line.startswith("#") and any(map(is_a_title, words)) and not any(map(names_an_image, words)):
        return _table_fields(
            *read_csv(file, text, columns, ",;\t" if re.search("[,;\t]", first_line) else " "), columns
        )
    return _list_fields(text)


def _list_fields(text: str) -> Iterator[Fields]:
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        numbered, named = _PATH_THEN_NUMBER.fullmatch(line), _PATH_THEN_NAME.fullmatch(line)
        if numbered and names_an_image(numbered[1].strip('"')):
            yield number, numbered[1].strip('"'), str(int(numbered[2]))
        elif not line or line.startswith("#"):
            continue
        elif named and not names_an_image(line.strip('"')):
            yield number, named[1].strip('"'), named[2].strip('"')
        elif numbered and not names_an_image(line.strip('"')):
            yield number, numbered[1].strip('"'), str(int(numbered[2]))
        else:
            yield number, line.strip('"'), ""


def _table_fields(lines: list[int], table: Table, columns: Columns) -> Iterator[Fields]:
    if lines:
        path = table.path_column(columns)
        for line, row, labels in zip(lines, table.rows, table.labels(columns, path), strict=True):
            yield from ((line, row[path], _as_typed(label)) for label in labels or [""])


def _as_typed(cell: str) -> str:
    """Without the `.0` that pandas gives numbers in a column with gaps, or the apostrophe that `csv_text` adds."""
    if whole := re.fullmatch(r"(-?\d+)\.0", cell):
        return whole[1]
    return cell.removeprefix("'") if cell[1:].startswith(FORMULA_STARTS) else cell


def list_text(paths: Iterable[Path], numbers: Iterable[int]) -> str:
    return "".join(f"{path} {number}\n" for path, number in zip(paths, numbers, strict=True))


def table_text(paths: Iterable[Path], names: Iterable[str | None]) -> str:
    return csv_text(["path", "label"], zip(map(str, paths), names, strict=True))
