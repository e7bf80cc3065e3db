"""From the text of a CSV or JSON Lines file to a table. A line that is not made a row is named in a message."""

import csv
import io
import json
import logging
import re
from pathlib import Path
from typing import NamedTuple

from tcpl_plugin.data.columns import Columns, Table, is_a_title, names_an_image
from tcpl_plugin.utils.errors import TcplError, bulleted

logger = logging.getLogger(__name__)

LINES_SAMPLED = 50


class Record(NamedTuple):
    line: int
    cells: list[str]

    def __str__(self) -> str:
        return f"line {self.line}: {', '.join(self.cells)[:200]}"


def read_json_lines(file: Path, text: str) -> tuple[list[int], Table]:
    """Each row's line, and the table."""
    objects = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                objects[number] = {key: _cell(value) for key, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError) as error:
            raise TcplError(
                f'In {file}, line {number} is not a JSON object such as {{"file_name": "1.jpg"}}.'
            ) from error
    titles = list(dict.fromkeys(key for row in objects.values() for key in row)) or [""]
    return list(objects), Table(file, titles, [[row.get(title, "") for title in titles] for row in objects.values()])


def _cell(value: object) -> str:
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)


def read_csv(file: Path, text: str, choice: Columns, delimiters: str = ",;\t") -> tuple[list[int], Table]:
    """Each row's line, and the table."""
    records = read_records(file, text, max(delimiters, key=lambda delimiter: _fit(text, delimiter)))
    header, rows = _header_and_rows(file, records, choice)
    if header and (long := [str(row) for row in rows if any(row.cells[len(header) :])]):
        logger.warning("In %s these rows have more cells than the header; is a quote missing?%s", file, bulleted(long))
    width = max([len(header), 1, *(len(row.cells) for row in rows)])
    titles, *cells = (row + [""] * (width - len(row)) for row in [header, *(row.cells for row in rows)])
    return [row.line for row in rows], Table(file, titles, cells)


def _fit(text: str, delimiter: str) -> tuple[int, int]:
    """How many lines a delimiter splits so that an image's name stands alone, and how many it splits at all."""
    lines = [line.split(delimiter) for line in text.split("\n", LINES_SAMPLED)[:LINES_SAMPLED] if delimiter in line]
    return sum(any(names_an_image(cell.strip('" \t')) for cell in cells) for cells in lines), len(lines)


def read_records(file: Path, text: str, delimiter: str) -> list[Record]:
    padding = " \t".replace(delimiter, "")
    unpadded = re.sub(f'"[{padding}]+(?={delimiter}|$)', '"', text, flags=re.MULTILINE)  # strict csv takes none there
    reader = csv.reader(io.StringIO(unpadded), delimiter=delimiter, skipinitialspace=True, strict=True)
    records, joined, line = [], [], 1
    try:
        for cells in reader:
            if reader.line_num > line:
                joined.append(f"lines {line} to {reader.line_num}")
            if "".join(cells).strip():
                records.append(Record(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise TcplError(
            f'In {file}, a quote (") that opens on line {line} does not end its cell. Close or remove it. ({error})'
        ) from error
    if joined:
        logger.warning("In %s quotes make one row of several lines; is one unclosed?%s", file, bulleted(joined))
    return records


def _header_and_rows(file: Path, records: list[Record], choice: Columns) -> tuple[list[str], list[Record]]:
    """The header stands above the first image. Where ids stand for the images, it is the first row of full width."""
    start = next((index for index, record in enumerate(records) if any(map(names_an_image, record.cells))), None)
    if not (above := records[: LINES_SAMPLED if start is None else start]):
        return [], records

    def likelihood(index: int) -> tuple[bool, int]:
        filled = [cell for cell in above[index].cells if cell]
        titled = any(
            is_a_title(cell) or (cell in (choice.path, choice.label) and not cell.isdecimal()) for cell in filled
        )
        return titled, len(filled) if titled or start is not None else min(len(filled), 2)

    at = max(range(len(above)), key=likelihood)
    header = above[at]
    if not likelihood(at)[0]:
        # A row of ids shares its class with some other row, and a header shares nothing.
        if start is None and any(set(header.cells[1:]) & set(row.cells[1:]) - {""} for row in records[at + 1 :]):
            return [], records
        logger.warning("In %s the header is taken to be %s", file, header)
    # Between the header and the first image, a path is a row. Anything else is a remark, such as a row of units.
    below = above[at + 1 :] if start is not None else []
    remarks = above[:at] + [row for row in below if not any(re.search(r"\w[/\\]\w", cell) for cell in row.cells)]
    if remarks:
        logger.warning("In %s these lines name no image, and are passed over:%s", file, bulleted([*map(str, remarks)]))
    passed_over = {record.line for record in remarks}
    return header.cells, [record for record in records[at + 1 :] if record.line not in passed_over]
