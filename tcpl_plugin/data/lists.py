"""Reading and writing the rows of tllib's image lists (`path number` on each line) and of tables."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from tcpl_plugin.data.columns import NO_CHOICE, Columns, NoLabelsError, Table, is_a_title
from tcpl_plugin.data.decoding import IMAGE_SUFFIXES, names_an_image
from tcpl_plugin.data.labels import Row, classes_in
from tcpl_plugin.data.tables import SEPARATORS, read_csv, read_json_lines, read_text
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.files import csv_text

_AS_OBJECTS = "Save its images as files in a folder for each class, or pass them to tcpl_plugin.train in Python."
OTHER_FORMATS = {
    ".json": "a JSON file. Save it as a CSV file with the columns path and label, or as JSON Lines (.jsonl).",
    ".parquet": f"a Parquet file. {_AS_OBJECTS} If it only lists files, save it as CSV.",
    **dict.fromkeys([".xlsx", ".xls", ".ods", ".numbers"], "a spreadsheet. Save it as CSV."),
    **dict.fromkeys([".npz", ".npy"], f"a file of NumPy arrays. {_AS_OBJECTS}"),
    **dict.fromkeys([".h5", ".hdf5", ".mat", ".arrow", ".pt", ".pkl", ".tfrecord"], f"packed data. {_AS_OBJECTS}"),
    **dict.fromkeys([".zip", ".tar", ".gz", ".tgz", ".7z"], "an archive. Unpack it, and give the folder."),
}
_PATH_THEN_NUMBER = re.compile(r"(.+?)[\s,;]+(-?\d+)(?:\.0+)?")
_PATH_THEN_NAME = re.compile(rf'(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))})"?)[\s,;]+([^\s,;].*)', re.IGNORECASE)
_UNTYPED = re.compile(r"[\x00-\x1f]")
# After the path: a tab, a number and then more, or two numbers at the end, such as a box's.
_SEVERAL_CELLS = re.compile(r".*\t.*|-?\d+[\s,;].*|.*([\s,;]+-?[\d.]+){2}")


def read_list(file: Path, choice: Columns = NO_CHOICE) -> tuple[list[Row], str]:
    """The rows, and a message if the table's classes could not be read."""
    table, choice = _table(file, choice)
    if not table.rows:
        return [], ""
    column, blank, why_unlabelled = table.path_column(choice), [""] * len(table.rows), ""
    try:
        cells = table.labels(choice, column)
    except NoLabelsError as error:
        cells, why_unlabelled = blank, str(error)
    paths = [_path(file, cell) for cell in table.cells(column)]
    meaning = classes_in(file, set(cells), {name for path in paths for name in path.parent.parts})
    drawn = next(map(table.cells, table.titled("drawn")), blank)
    rows = list(map(Row, table.rows, paths, cells, map(meaning.__getitem__, cells), drawn))
    if broken := [f"line {row.line}" for row in rows if not row.path.name or _UNTYPED.search(f"{row.path}{row.cell}")]:
        raise TcplError(
            f"In {file} each row needs an image's path, and no line break or tab in a cell:{bulleted(broken)}"
        )
    return rows, why_unlabelled


def _path(file: Path, cell: str) -> PurePosixPath:
    """A backslash is Windows' separator, unless a file does have it in its name."""
    is_in_the_name = "\\" in cell and os.sep == "/" and os.path.exists(file.parent / cell)
    return PurePosixPath(cell if is_in_the_name else cell.replace("\\", "/"))


def _table(file: Path, choice: Columns) -> tuple[Table, Columns]:
    """The file as a table, and the choice of columns that applies to it: none, for a plain list."""
    if (suffix := file.suffix.lower()) in OTHER_FORMATS:
        raise TcplError(f"{file} is not read, since it is {OTHER_FORMATS[suffix]}")
    text = read_text(file)
    if suffix == ".jsonl":
        return read_json_lines(file, text), choice
    if suffix in (".csv", ".tsv"):
        return read_csv(file, text, choice), choice
    lines = ["" if _is_comment(line.strip()) else line for line in text.split("\n")]
    rows = {number: _path_and_label(line.strip()) for number, line in enumerate(lines, 1) if line.strip()}
    first = next(filter(None, map(str.strip, lines)), "")
    if _has_columns(first, choice) or any(_SEVERAL_CELLS.fullmatch(label) for _, label in rows.values()):
        separators = SEPARATORS if re.search(f"[{SEPARATORS}]", first) else " "
        return read_csv(file, "\n".join(lines), choice, separators), choice
    return Table(file, ["path", "label"], rows), NO_CHOICE


def _is_comment(line: str) -> bool:
    """A path may begin with # too."""
    return line.startswith("#") and not ((row := _PATH_THEN_NUMBER.fullmatch(line)) and names_an_image(row[1]))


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
