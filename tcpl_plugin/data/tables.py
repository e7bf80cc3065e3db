"""From the text of a CSV or JSON Lines file to a table, its columns of paths and of classes, and the classes' names."""

import ast
import csv
import io
import json
import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tcpl_plugin.data.decoding import names_an_image
from tcpl_plugin.utils.errors import TcplError, bulleted, suggestion
from tcpl_plugin.utils.files import BYTE_ORDER_MARK, FORMULA_STARTS

logger = logging.getLogger(__name__)

# Titles are compared without case, spaces or punctuation. Where several would serve, the first is taken.
_FILE_TITLES = ("path", "filepath", "imagepath", "imgpath", "file", "filename", "imgfilename")
PATH_TITLES = (*_FILE_TITLES, "image", "img", "imagename", "imageid", "imgid", "id", "idcode")
_LABEL_TITLES = ("label", "class", "classname", "labels", "labelname", "category", "classid", "labelid", "categoryid")
_FALLBACK_TITLES = ("choice", "target", "species", "diagnosis", "dx", "breed")
CLASS_TITLES = _LABEL_TITLES + _FALLBACK_TITLES
_MODELS_ANSWER = re.compile(r"pred(s|label|class|ict.*)?|guess|confidence|rejected")
_NO_CLASS = re.compile(r"id|index|split|fold|notes?|comments?|drawn|fingerprint|")
_FLAGS = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}

SEPARATORS = ",;\t"
LINES_SAMPLED = 50
NOT_UTF8 = re.compile(r"[\udc80-\udcff]")
"""How Python holds a byte that it could not decode."""
_LIKE_A_PATH = re.compile(r"\S*\w[/\\.]\w\S*")

# How spreadsheets, R, pandas and databases write a gap, or a formula that failed.
GAPS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "#DIV/0!", "#NAME?", "#REF!", "#VALUE!"}
# A list's folders are taken for its class names when at least this share of its rows agrees with them.
FOLDER_AGREEMENT = 0.8


@dataclass(frozen=True)
class Columns:
    """Where the user says that the paths and the classes are."""

    path: str | None = None
    """A table's column, by title or by number from 1."""
    label: str | None = None
    required: bool = True
    """Off, the columns may have been chosen for another table, and one that lacks them is read without."""
    class_level: int | None = None
    """The level of a folder's sub-folders that holds the classes. The first level that tells images apart is 1."""


NO_CHOICE = Columns()


class NoLabelsError(TcplError):
    """A table gives no classes, which is a fault only where they are needed."""


def title_key(title: str) -> str:
    return re.sub(r"[\W_]", "", title).casefold()


def is_a_title(cell: str) -> bool:
    return title_key(cell) in PATH_TITLES + CLASS_TITLES


@dataclass(frozen=True)
class Table:
    file: Path
    titles: list[str]
    """Empty for a column without one."""
    rows: dict[int, list[str]]
    """By their line in the file, each as wide as `titles`."""

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows.values()]

    def titled(self, *titles: str) -> list[int]:
        """The columns that have one of these titles, in the order of the titles."""
        return [column for wanted in titles for column, title in enumerate(self.titles) if title_key(title) == wanted]

    def path_column(self, choice: Columns) -> int:
        chosen = self._chosen(choice.path, "--path-column", choice.required)
        if chosen is not None:
            return chosen
        with_images = [n for n in range(len(self.titles)) if any(map(names_an_image, self.cells(n)))]
        titled = [n for n in self.titled(*PATH_TITLES) if n in with_images or not with_images]
        if titled:
            return titled[0]
        found = with_images or ([] if any(self.titles) else [0])
        if len(found) == 1 and self.titles:
            return found[0]
        raise TcplError(self._which("paths", "--path-column") + " Give --label-column for the classes, if it has any.")

    def labels(self, choice: Columns, path: int) -> list[str]:
        """Each row's cell of the class column, or the title of the one-hot column that is set in it."""
        if all(map(self.titled, ("label", "confidence", "rejected"))):
            raise NoLabelsError(
                f"The `label` column of {self.file} holds a model's answers, and no label is filled in. To use those "
                "that you have checked, delete the other rows, and the columns `confidence` and `rejected`."
            )
        chosen = self._chosen(choice.label, "--label-column", choice.required)
        named = (self.titled(*_LABEL_TITLES) or self.titled(*_FALLBACK_TITLES)) if chosen is None else [chosen]
        filled = [n for n in range(len(self.titles)) if n != path and any(self.cells(n))]
        guesses = [n for n in named or filled if _MODELS_ANSWER.fullmatch(title_key(self.titles[n]))]
        if guesses:
            raise NoLabelsError(
                f"No label is filled in in {self.file}: '{self.titles[guesses[0]]}' holds a model's answers, which are "
                "never taken for labels. Put yours in a column titled `label`."
            )
        if named and all(self._divide_alike(named[0], other) for other in named):
            return self.cells(named[0])
        if not named and not filled:
            return [""] * len(self.rows)
        others = [n for n in filled if not (any(self.titles) and _NO_CLASS.fullmatch(title_key(self.titles[n])))]
        if not named and len(others) == 1 and others[0] > path:  # what stands before the paths is usually an id
            return self.cells(others[0])
        if not named and len(others) > 1 and any(self.titles) and (names := self._one_hot(others)):
            return names
        hint = "One-hot columns need only 0 and 1, and one 1 in a row."
        hint = hint if any(self.titles) else f"The paths are taken from --path-column {path + 1}."
        raise NoLabelsError(f"{self._which('classes', '--label-column', named or filled)} {hint}")

    def _one_hot(self, columns: list[int]) -> list[str] | None:
        flags = [[_FLAGS.get(row[n].casefold()) for n in columns] for row in self.rows.values()]
        if any(None in row or row.count(True) > 1 for row in flags):
            return None
        return [self.titles[columns[row.index(True)]] if True in row else "" for row in flags]

    def _chosen(self, wanted: str | None, flag: str, required: bool) -> int | None:
        if wanted is None:
            return None
        # A choice that was made for another table says nothing about a sheet that we wrote, whose columns may move.
        is_ours = wanted.isdecimal() or len(self.titles) == 2 or self.titled("predicted", "drawn")
        if not required and self.titled("path") and self.titled("label") and is_ours:
            return None
        numbers = [str(n + 1) for n in range(len(self.titles))]
        for spelling, spellings in [(wanted, self.titles), (wanted.lower(), [*map(str.lower, self.titles), *numbers])]:
            if spelling in spellings:
                return spellings.index(spelling) % len(self.titles)
        fault = f"{self.file} has no column '{wanted}'"
        if required:
            raise TcplError(f"{fault}. Give {flag} one of {self._names()}.{suggestion(wanted, self.titles)}")
        logger.warning("%s, so %s is not used for it.", fault, flag)
        return None

    def _divide_alike(self, first: int, second: int) -> bool:
        """As a class's name and its number do."""
        ours, theirs = self.cells(first), self.cells(second)
        return len(set(zip(ours, theirs, strict=True))) == len(set(ours)) == len(set(theirs))

    def _names(self, among: Iterable[int] = ()) -> str:
        return ", ".join(
            f"'{self.titles[n]}'" if self.titles[n] else str(n + 1) for n in among or range(len(self.titles))
        )

    def _which(self, what: str, flag: str, among: Iterable[int] = ()) -> str:
        return f"It is not clear which column of {self.file} holds the {what}. Give {flag} one of {self._names(among)}."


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
    long = [f"line {line}" for line, cells in rows.items() if any(cells[width:])]
    if long:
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

    gaps = ", ".join(sorted(cells & GAPS - folders))
    if gaps:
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
