"""From the text of a CSV or JSON Lines file to a table."""

import csv
import io
import json
import re
from pathlib import Path
from typing import NamedTuple

from tcpl_plugin.data.columns import Columns, Table, is_a_title, names_an_image
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.files import FORMULA_STARTS

SEPARATORS = ",;\t"
LINES_SAMPLED = 50
_LIKE_A_PATH = re.compile(r"\S*\w[/\\.]\w\S*")


class Record(NamedTuple):
    line: int
    cells: list[str]


def read_json_lines(file: Path, text: str) -> Table:
    objects = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                objects[number] = {key: _cell(value) for key, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError) as error:
            raise TcplError(
                f'In {file}, line {number} is not a JSON object such as {{"file_name": "1.jpg"}}.'
            ) from error
    titles = list(dict.fromkeys(key for row in objects.values() for key in row))
    return Table(file, titles, [[row.get(title, "") for title in titles] for row in objects.values()], list(objects))


def _cell(value: object) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)


def read_csv(file: Path, text: str, choice: Columns, separators: str = SEPARATORS) -> Table:
    """Whatever stands above the header is a caption. Every line below it is a row."""
    records = read_records(file, text, max(separators, key=lambda separator: _fit(text, separator)))
    header, rows = _header_and_rows(records, choice)
    if header and (long := [f"line {row.line}" for row in rows if any(row.cells[len(header) :])]):
        raise TcplError(
            f"In {file} these rows have more cells than the header. Give each column a title, and put quotes around "
            f"a cell that holds the separator:{bulleted(long)}"
        )
    width = len(header) or max((len(row.cells) for row in rows), default=0)
    cells = [(row.cells + [""] * width)[:width] for row in rows]
    return Table(file, header or [""] * width, cells, [row.line for row in rows])


def _fit(text: str, separator: str) -> tuple[int, int]:
    """How many lines a separator splits so that an image's name stands alone, and how many it splits at all."""
    lines = [line.split(separator) for line in text.split("\n", LINES_SAMPLED)[:LINES_SAMPLED] if separator in line]
    return sum(any(names_an_image(cell.strip('" \t')) for cell in cells) for cells in lines), len(lines)


def _header_and_rows(records: list[Record], choice: Columns) -> tuple[list[str], list[Record]]:
    """The header stands above the first image, and has the most known titles or else the most cells."""
    first_image = next((at for at, record in enumerate(records) if any(map(names_an_image, record.cells))), None)
    chosen = {title for title in (choice.path, choice.label) if title and not title.isdecimal()}
    above = [record.cells for record in records[: LINES_SAMPLED if first_image is None else first_image]]
    counts = [(sum(is_a_title(cell) or cell in chosen for cell in cells), sum(map(bool, cells))) for cells in above]
    titles, filled = max(counts, default=(0, 0))
    if not titles and (first_image is None or any(_LIKE_A_PATH.fullmatch(cells[0]) for cells in above)):
        return [], records
    if not titles and filled < 2:
        return [], records[first_image:]
    at = counts.index((titles, filled))
    return above[at], records[at + 1 :]


def read_records(file: Path, text: str, separator: str) -> list[Record]:
    """The lines that are not empty, without padding or the apostrophe that `csv_text` puts before a formula."""
    padding = " \t".replace(separator, "")
    unpadded = re.sub(f'"[{padding}]+(?={separator}|$)', '"', text, flags=re.MULTILINE)  # strict csv takes none there
    reader = csv.reader(io.StringIO(unpadded), delimiter=separator, skipinitialspace=True, strict=True)
    records, line = [], 1
    try:
        for cells in reader:
            swallowed = " ".join(cell.partition("\n")[2] for cell in cells).replace(separator, " ")
            if any(map(names_an_image, swallowed.split())):
                raise csv.Error("it takes in the next row")
            if "".join(cells).strip():
                cells = [cell.removeprefix("'") if cell[1:].startswith(FORMULA_STARTS) else cell for cell in cells]
                records.append(Record(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise TcplError(
            f'In {file}, a quote (") that opens on line {line} does not end its cell. Close or remove it. ({error})'
        ) from error
    return records
