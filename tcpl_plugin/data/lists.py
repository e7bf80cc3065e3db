"""Reading and writing the rows of tllib's image lists (`path number` on each line) and of tables."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tcpl_plugin.data.columns import NO_CHOICE, Columns, NoLabelsError, Table, is_a_title, names_an_image
from tcpl_plugin.data.decoding import IMAGE_SUFFIXES
from tcpl_plugin.data.labels import Row, rows_of
from tcpl_plugin.data.tables import SEPARATORS, read_csv, read_json_lines
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.files import csv_text

_AS_A_TABLE = "Save it as a CSV file with the columns path and label, or as JSON Lines (.jsonl)."
_AS_OBJECTS = (
    "Save its images as files in a folder for each class, or load it in Python and pass it to tcpl_plugin.train."
)
OTHER_FORMATS = {
    suffix: advice
    for suffixes, advice in {
        (".json",): f"a JSON file. {_AS_A_TABLE}",
        (".xlsx", ".xls", ".ods", ".numbers"): "a spreadsheet. Save it as CSV, with the columns path and label.",
        (".parquet",): f"a Parquet file. {_AS_OBJECTS} If it only lists files, save it as CSV.",
        (".npz", ".npy"): f"a file of NumPy arrays. {_AS_OBJECTS}",
        (
            ".h5",
            ".hdf5",
            ".mat",
            ".arrow",
            ".feather",
            ".pt",
            ".pkl",
            ".tfrecord",
        ): f"a file of packed data. {_AS_OBJECTS}",
        (".zip", ".tar", ".gz", ".tgz", ".7z"): "an archive. Unpack it, and give the folder.",
    }.items()
    for suffix in suffixes
}
_PATH_THEN_NUMBER = re.compile(r"(.+?)[\s,;]+(-?\d+)(?:\.0+)?")
_PATH_THEN_NAME = re.compile(rf'(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))})"?)[\s,;]+([^\s,;].*)', re.IGNORECASE)
# After the path: a tab, a number and then more, or two numbers at the end, such as a box's.
_SEVERAL_CELLS = re.compile(r".*\t.*|-?\d+[\s,;].*|.*([\s,;]+-?[\d.]+){2}")


class Listing(NamedTuple):
    rows: list[Row]
    """A row that gives several classes comes once with each."""
    why_unlabelled: str = ""
    """A message, if the table's classes could not be read."""


def read_list(file: Path, choice: Columns = NO_CHOICE) -> Listing:
    table, choice = _table(file, choice)
    if not table.rows:
        return Listing([])
    path, why_unlabelled = table.path_column(choice), ""
    try:
        labels = table.labels(choice, path)
    except NoLabelsError as error:
        labels, why_unlabelled = [[] for _ in table.rows], str(error)
    paths = [PurePosixPath(cell.replace("\\", "/")) for cell in table.cells(path)]
    drawn = next(map(table.cells, table.titled(["drawn"])), [""] * len(paths))
    rows = rows_of(file, zip(table.lines, paths, labels, drawn, strict=True))
    if broken := [f"line {row.line}" for row in rows if not row.path.name or "\n" in f"{row.path}{row.label}"]:
        raise TcplError(f"In {file} each row needs an image's path, and its class on the same line:{bulleted(broken)}")
    return Listing(rows, why_unlabelled)


def _table(file: Path, choice: Columns) -> tuple[Table, Columns]:
    """The file as a table, and the choice of columns that applies to it: none, for a plain list."""
    if (suffix := file.suffix.lower()) in OTHER_FORMATS:
        raise TcplError(f"{file} is not read, since it is {OTHER_FORMATS[suffix]}")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TcplError(
            f"{file} is neither an image that we read nor a UTF-8 list. Save the list as UTF-8 text or CSV "
            '(in Excel, "CSV UTF-8").'
        ) from error
    if suffix == ".jsonl":
        return read_json_lines(file, text), choice
    if suffix in (".csv", ".tsv"):
        return read_csv(file, text, choice), choice
    lines = {n: line for n, line in enumerate(map(str.strip, text.split("\n")), 1) if line}
    rows = {n: _path_and_label(line) for n, line in lines.items()}
    rows = {
        n: row
        for n, row in rows.items()
        if not lines[n].startswith("#") or (names_an_image(row[0]) and row[1].isdecimal())
    }
    first = next((lines[n] for n in rows), "")
    if _has_columns(first, choice) or any(_SEVERAL_CELLS.fullmatch(label) for _, label in rows.values()):
        kept = "\n".join(line if n in rows else "" for n, line in enumerate(text.split("\n"), 1))
        return read_csv(file, kept, choice, SEPARATORS if re.search(f"[{SEPARATORS}]", first) else " "), choice
    return Table(file, ["path", "label"], list(rows.values()), list(rows)), NO_CHOICE


def _has_columns(line: str, choice: Columns) -> bool:
    """Whether a text file's first line is a header, or has the columns that the user chose by number."""
    words = re.split(r'[\s,;"]+', line.strip('"'))
    if not any(map(names_an_image, words)):
        return any(is_a_title(word) or word == choice.path for word in words)
    path, label = (int(n) if n and n.isdecimal() else 1 for n in (choice.path, choice.label))
    return (path > 1 or label > 2) and max(path, label) <= len(words) and names_an_image(words[path - 1])


def _path_and_label(line: str) -> list[str]:
    """A line of a plain list, whose path and class may both hold spaces."""
    numbered, named = _PATH_THEN_NUMBER.fullmatch(line), _PATH_THEN_NAME.fullmatch(line)
    if names_an_image(line.strip('"')):
        return [line.strip('"'), ""]
    if numbered and (names_an_image(numbered[1].strip('"')) or not named):
        return [numbered[1].strip('"'), str(int(numbered[2]))]
    return [named[1].strip('"'), named[2].strip('"')] if named else [line.strip('"'), ""]


def list_text(paths: Iterable[Path], numbers: Iterable[int]) -> str:
    return "".join(f"{path} {number}\n" for path, number in zip(paths, numbers, strict=True))


def table_text(paths: Iterable[Path], names: Iterable[str | None]) -> str:
    return csv_text(["path", "label"], zip(map(str, paths), names, strict=True))
