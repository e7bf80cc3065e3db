"""From the text of a CSV or JSON Lines file to a table."""

import csv
import io
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from tcpl_plugin.data.columns import Columns, Table, is_a_title
from tcpl_plugin.data.decoding import names_an_image
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.files import BYTE_ORDER_MARK, FORMULA_STARTS

SEPARATORS = ",;\t"
LINES_SAMPLED = 50
NOT_UTF8 = re.compile(r"[\udc80-\udcff]")
"""How Python holds a byte that it could not decode."""
_LIKE_A_PATH = re.compile(r"\S*\w[/\\.]\w\S*")


def read_text(file: Path) -> str:
    """UTF-8, in which the name of a file may keep bytes that are not."""
    text = file.read_text(encoding="utf-8", errors="surrogateescape")
    if text.startswith(BYTE_ORDER_MARK):  # which says that the rest is meant as UTF-8
        return text.removeprefix(BYTE_ORDER_MARK)
    if not all(_names_a_file(line, file.parent) for line in text.split("\n") if NOT_UTF8.search(line)):
        raise TcplError(f'{file} is not UTF-8 text. If it is a list, save it so (in Excel, "CSV UTF-8").')
    return text


def _names_a_file(line: str, folder: Path) -> bool:
    """Whether the line is a path that exists, alone or before a class."""
    paths = line, line.rpartition(" ")[0], line.partition(",")[0]
    return any(NOT_UTF8.search(path) and os.path.isfile(folder / path) for path in paths)


def read_json_lines(file: Path, text: str) -> Table:
    objects = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                objects[number] = {key: _cell(value) for key, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError) as error:
            raise TcplError(f'In {file}, line {number} is no JSON object such as {{"file_name": "1.jpg"}}.') from error
    titles = list(dict.fromkeys(key for row in objects.values() for key in row))
    return Table(file, titles, {line: [row.get(title, "") for title in titles] for line, row in objects.items()})


def _cell(value: object) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)


def read_csv(file: Path, text: str, choice: Columns, separators: str = SEPARATORS) -> Table:
    """Whatever stands above the header is a caption. Every line below it is a row."""
    records = read_records(file, text, names_an_image, separators)
    header, start = _header(records, choice)
    rows = {line: cells for line, cells in records.items() if line >= start}
    width = len(header) or max(map(len, rows.values()), default=0)
    if long := [f"line {line}" for line, cells in rows.items() if any(cells[width:])]:
        raise TcplError(
            f"In {file} these rows have more cells than the header. Give each column a title, and put quotes around "
            f"a cell that holds the separator:{bulleted(long)}"
        )
    return Table(file, header or [""] * width, {line: (cells + [""] * width)[:width] for line, cells in rows.items()})


def _header(records: dict[int, list[str]], choice: Columns) -> tuple[list[str], int]:
    """The line above the first image with the most known titles, or else the most cells; and where the rows start."""
    first_image = next((line for line, cells in records.items() if any(map(names_an_image, cells))), None)
    chosen = {title for title in (choice.path, choice.label) if title and not title.isdecimal()}
    above = {line: cells for line, cells in records.items() if line < (first_image or LINES_SAMPLED)}
    counts = [(sum(is_a_title(c) or c in chosen for c in cells), sum(map(bool, cells))) for cells in above.values()]
    titles, filled = max(counts, default=(0, 0))
    if not titles and (first_image is None or any(_LIKE_A_PATH.fullmatch(cells[0]) for cells in above.values())):
        return [], 1
    if not titles and filled < 2:
        return [], first_image or 1
    line = list(above)[counts.index((titles, filled))]
    return above[line], line + 1


def read_records(
    file: Path, text: str, is_key: Callable[[str], bool], separators: str = SEPARATORS
) -> dict[int, list[str]]:
    """The cells of each line that is not empty, without padding or the apostrophe that `csv_text` gives a formula.

    The separator is the one that most often cuts out a cell for which `is_key` holds.
    """

    def fit(separator: str) -> tuple[int, int]:
        lines = [line.split(separator) for line in text.split("\n", LINES_SAMPLED)[:LINES_SAMPLED] if separator in line]
        return sum(any(is_key(cell.strip('" \t')) for cell in cells) for cells in lines), len(lines)

    separator = max(separators, key=fit)
    padding = " \t".replace(separator, "")
    unpadded = re.sub(f'"[{padding}]+(?={separator}|$)', '"', text, flags=re.MULTILINE)  # strict csv takes none there
    reader = csv.reader(io.StringIO(unpadded), delimiter=separator, skipinitialspace=True, strict=True)
    records, line = {}, 1
    try:
        for cells in reader:
            swallowed = " ".join(cell.partition("\n")[2] for cell in cells).replace(separator, " ")
            if any(map(names_an_image, swallowed.split())):
                raise csv.Error("it takes in the next row")
            if "".join(cells).strip():
                records[line] = [
                    (c.removeprefix("'") if c[1:].startswith(FORMULA_STARTS) else c).strip() for c in cells
                ]
            line = reader.line_num + 1
    except csv.Error as error:
        raise TcplError(
            f'In {file}, a quote (") that opens on line {line} does not end its cell. Close or remove it. ({error})'
        ) from error
    return records
