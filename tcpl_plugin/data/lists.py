"""tllib's image lists (`path number` on each line) and tables of images: their rows, and the files that these name."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from tcpl_plugin.data.decoding import IMAGE_SUFFIXES, names_an_image
from tcpl_plugin.data.folders import list_folder
from tcpl_plugin.data.tables import (
    CLASS_TITLES,
    NO_CHOICE,
    NOT_UTF8,
    PATH_TITLES,
    SEPARATORS,
    Columns,
    NoLabelsError,
    Row,
    Table,
    classes_in,
    is_a_title,
    read_csv,
    read_json_lines,
    read_text,
    title_key,
)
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

# Label Studio exports the address that it serves a file at. It renames an upload, and keeps none of its folders.
_LOCAL_FILE = re.compile(r".*/data/local-files/?\?d=(.+)")
_UPLOAD = re.compile(r".*/upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)")

METADATA_FILES = ("metadata.csv", "metadata.jsonl")


def read_list(file: Path, choice: Columns = NO_CHOICE) -> tuple[list[Row], str]:
    """The rows, and a message if the table's classes could not be read."""
    table, choice = _table(file, choice)
    if not table.rows:
        return [], ""
    column = table.path_column(choice)
    blank = [""] * len(table.rows)
    why_unlabelled = ""
    try:
        cells = table.labels(choice, column)
    except NoLabelsError as error:
        cells, why_unlabelled = blank, str(error)
    paths = [_path(file, cell) for cell in table.cells(column)]
    meaning = classes_in(file, set(cells), {name for path in paths for name in path.parent.parts})
    drawn = next(map(table.cells, table.titled("drawn")), blank)
    rows = list(map(Row, table.rows, paths, cells, map(meaning.__getitem__, cells), drawn))
    broken = [f"line {row.line}" for row in rows if not row.path.name or _UNTYPED.search(f"{row.path}{row.cell}")]
    if broken:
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
    suffix = file.suffix.lower()
    if suffix in OTHER_FORMATS:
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
    numbered = _PATH_THEN_NUMBER.fullmatch(line)
    named = _PATH_THEN_NAME.fullmatch(line)
    if names_an_image(line.strip('"')):
        return [line.strip('"'), ""]
    if numbered and (names_an_image(numbered[1].strip('"')) or not named):
        return [numbered[1].strip('"'), str(int(numbered[2]))]
    return [named[1].strip('"'), named[2].strip('"')] if named else [line.strip('"'), ""]


def list_text(paths: Iterable[Path], numbers: Iterable[int]) -> str:
    return "".join(f"{path} {number}\n" for path, number in zip(paths, numbers, strict=True))


def table_text(paths: Iterable[Path], names: Iterable[str | None]) -> str:
    return csv_text(["path", "label"], zip(map(str, paths), names, strict=True))


def locate(file: Path, paths: list[PurePosixPath], root: Path | None) -> list[Path]:
    """From the list's folder or the folder above it, or under `root` if most are not there."""
    paths = [PurePosixPath(unquote(local[1])) if (local := _LOCAL_FILE.fullmatch(str(p))) else p for p in paths]
    folder = Path(os.path.abspath(file)).parent
    sample = paths[:: max(1, len(paths) // 100)]
    finder = _Finder()
    found = {base: sum(bool(finder.find(base / path)) for path in sample) for base in (folder, folder.parent)}
    base = max(found, key=found.__getitem__)
    # One root serves both domains, whose files often have the same names: a list that is right must not follow it.
    if root is not None and 2 * found[base] <= len(sample):
        return [finder.under(root, path) for path in paths]
    return [finder.find(base / path) or base / path for path in paths]


class _Finder:
    """A name may lack its extension, or spell its accents otherwise than the file system does."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._uploads: dict[str, list[Path]] = defaultdict(list)

    def find(self, path: Path) -> Path | None:
        if os.path.isfile(path):
            return path
        files = [file for file in self._called(path) if file.is_file()]
        if len(files) > 1:
            raise TcplError(f"{path} may be {' or '.join(sorted(file.name for file in files))}. Give its extension.")
        return files[0] if files else None

    def under(self, root: Path, path: PurePosixPath) -> Path:
        """The longest tail of `path` that is a file under `root`."""
        parts = [part for part in path.parts if part.strip("/")]
        tails = (self.find(root.joinpath(*parts[start:])) for start in range(len(parts)))
        return next(filter(None, tails), None) or self._uploaded(root, path) or root.joinpath(*parts)

    def _uploaded(self, root: Path, path: PurePosixPath) -> Path | None:
        upload = _UPLOAD.fullmatch(unquote(str(path)))
        if not upload or not root.is_dir():
            return None
        if not self._uploads:
            for file in list_folder(root)[0]:
                self._uploads[re.sub(r"[^-\w.]", "", file.name.replace(" ", "_"))].append(file)
        files = self._uploads[upload[1]]
        if len(files) > 1:
            raise TcplError(
                f"{path} may be {files[0]} or {files[1]}. Give --data-root a folder that has only one of them, or "
                "Label Studio's own folder of uploads."
            )
        return files[0] if files else None

    def _called(self, path: Path) -> list[Path]:
        if path.parent not in self._listings:
            is_there = path.parent == path or os.path.isdir(path.parent)
            listing = defaultdict(list)
            for folder in [path.parent] if is_there else self._called(path.parent):
                with suppress(OSError):
                    for entry in folder.iterdir():
                        for name in {entry.name, entry.stem if entry.suffix.lower() in IMAGE_SUFFIXES else entry.name}:
                            listing[_spelling(name)].append(entry)
            self._listings[path.parent] = listing
        return self._listings[path.parent].get(_spelling(path.name), [])


def _spelling(name: str) -> str:
    """A browser or a spreadsheet saves a byte that is not UTF-8 as the replacement character."""
    return NOT_UTF8.sub("\ufffd", unicodedata.normalize("NFC", name))


def has_class_column(table: Path, choice: Columns) -> bool:
    """Whether one of its first lines has titles for paths and for classes. A table of captions has not."""
    with table.open(encoding="utf-8-sig", errors="replace") as stream:
        lines = [set(map(title_key, re.split("[,;:\t]", line))) - {""} for line in stream.readlines(1000)]
    paths = {*PATH_TITLES, title_key(choice.path or "")}
    classes = {*CLASS_TITLES, title_key(choice.label or "")}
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
