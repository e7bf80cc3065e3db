"""Which column of a table holds the paths, and which the classes."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tcpl_plugin.data.decoding import IMAGE_SUFFIXES, in_another_format
from tcpl_plugin.utils.errors import TcplError, suggestion

logger = logging.getLogger(__name__)

# Titles are compared without case, spaces or punctuation. Where several would serve, the first is taken.
PATH_TITLES = (
    "path",
    "filepath",
    "imagepath",
    "file",
    "filename",
    "imgfilename",
    "image",
    "imagename",
    "imageid",
    "id",
)
CLASS_TITLES = (
    "label",
    "class",
    "classname",
    "labels",
    "labelname",
    "category",
    "classid",
    "labelid",
    "categoryid",
    "choice",
    "target",
)
_MODELS_ANSWER = re.compile(r"pred(s|label|class|ict.*)?|guess|confidence|rejected")
_NO_CLASS = re.compile(r"id|index|split|fold|notes?|comments?|drawn|fingerprint|")
_FLAGS = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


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


def names_an_image(cell: str) -> bool:
    path = PurePosixPath(cell)
    return path.suffix.lower() in IMAGE_SUFFIXES or in_another_format(path)


def title_key(title: str) -> str:
    return re.sub(r"[\W_]", "", title).casefold()


def is_a_title(cell: str) -> bool:
    return title_key(cell) in PATH_TITLES + CLASS_TITLES


@dataclass(frozen=True)
class Table:
    file: Path
    titles: list[str]
    """Empty for a column without one."""
    rows: list[list[str]]
    """Each as wide as `titles`."""
    lines: list[int]
    """Each row's line in the file."""

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def titled(self, titles: Iterable[str]) -> list[int]:
        """The columns that have one of these titles, in the order of the titles."""
        return [column for wanted in titles for column, title in enumerate(self.titles) if title_key(title) == wanted]

    def path_column(self, choice: Columns) -> int:
        if (chosen := self._chosen(choice.path, "--path-column", choice.required)) is not None:
            return chosen
        with_images = [n for n in range(len(self.titles)) if any(map(names_an_image, self.cells(n)))]
        if titled := [n for n in self.titled(PATH_TITLES) if n in with_images or not with_images]:
            return titled[0]
        if self.titles and not any(self.titles) and with_images in ([], [0]):
            return 0
        if any(self.titles) and len(with_images) == 1:
            return with_images[0]
        raise TcplError(self._which("paths", "--path-column") + " Give --label-column for the classes, if it has any.")

    def labels(self, choice: Columns, path: int) -> list[list[str]]:
        """Each row's cell of the class column, or the titles of the one-hot columns that are set in it."""
        if self._holds_predictions:
            raise NoLabelsError(
                f"The `label` column of {self.file} holds a model's answers, and no label is filled in. To use those "
                "that you have checked, delete the other rows, and the columns `confidence` and `rejected`."
            )
        column = self._chosen(choice.label, "--label-column", choice.required)
        if column is not None and _MODELS_ANSWER.fullmatch(title_key(self.titles[column])):
            raise NoLabelsError(self._only_guesses(column))
        if column is None and (titled := [n for n in self.titled(CLASS_TITLES) if n != path]):
            column = titled[0]
            if not all(self._divide_alike(column, other) for other in titled):
                raise NoLabelsError(self._which("classes", "--label-column", titled))
        if column is not None:
            return [[cell] for cell in self.cells(column)]
        return self._untitled_labels(path)

    def _untitled_labels(self, path: int) -> list[list[str]]:
        """The only other column, or one-hot columns."""
        filled = [n for n in range(len(self.titles)) if n != path and any(self.cells(n))]
        if not any(self.titles):
            if len(filled) > 1:
                raise TcplError(self._which("classes", "--label-column") + " Give --path-column for the paths.")
            return [[row[n] for n in filled] for row in self.rows]
        if guesses := [n for n in filled if _MODELS_ANSWER.fullmatch(title_key(self.titles[n]))]:
            raise NoLabelsError(self._only_guesses(guesses[0]))
        others = [n for n in filled if not _NO_CLASS.fullmatch(title_key(self.titles[n]))]
        if len(others) == 1 and others[0] > path:  # what stands before the paths is usually a row's number
            return [[cell] for cell in self.cells(others[0])]
        # A column with a few odd cells counts, so that they are named and its class is not lost.
        flags = [
            n
            for n in others
            if 2 * sum(cell.casefold() in _FLAGS for cell in self.cells(n) if cell) > sum(map(bool, self.cells(n)))
        ]
        marked = [[self.titles[n] for n in flags if _FLAGS.get(row[n].casefold())] for row in self.rows]
        if len(flags) > 1 and 2 * sum(len(names) == 1 for names in marked) > sum(map(bool, marked)):
            if odd := [(row[n], n) for row in self.rows for n in flags if row[n].casefold() not in _FLAGS]:
                raise NoLabelsError(
                    f"{self.file} has '{odd[0][0]}' under {self._name(odd[0][1])}, and one-hot columns take 0 or 1. "
                    "Mend it, or give --label-column."
                )
            return marked
        if filled:
            raise NoLabelsError(self._which("classes", "--label-column", filled))
        return [[] for _ in self.rows]

    @property
    def _holds_predictions(self) -> bool:
        return all(self.titled([title]) for title in ("label", "confidence", "rejected"))

    def _chosen(self, wanted: str | None, flag: str, required: bool) -> int | None:
        if wanted is None:
            return None
        # A choice that was made for another table says nothing about a sheet that we wrote, whose columns may move.
        is_sheet = self.titled(["path"]) and self.titled(["label"])
        if (
            is_sheet
            and not required
            and (wanted.isdecimal() or len(self.titles) == 2 or self.titled(["predicted", "drawn"]))
        ):
            return None
        for names in (self.titles, [title.casefold() for title in self.titles], range(1, len(self.titles) + 1)):
            spellings = list(map(str, names))
            if found := [spelling for spelling in (wanted, wanted.casefold()) if spelling in spellings]:
                return spellings.index(found[0])
        fault = f"{self.file} has no column '{wanted}'"
        if required:
            every = ", ".join(map(self._name, range(len(self.titles))))
            raise TcplError(f"{fault}. Give {flag} one of {every}.{suggestion(wanted, self.titles)}")
        logger.warning("%s, so %s is not used for it.", fault, flag)
        return None

    def _divide_alike(self, first: int, second: int) -> bool:
        """As a class's name and its number do."""
        ours, theirs = self.cells(first), self.cells(second)
        return len(set(zip(ours, theirs, strict=True))) == len(set(ours)) == len(set(theirs))

    def _name(self, column: int) -> str:
        return f"'{self.titles[column]}'" if self.titles[column] else str(column + 1)

    def _which(self, what: str, flag: str, among: Iterable[int] = ()) -> str:
        columns = ", ".join(map(self._name, among or range(len(self.titles))))
        return f"It is not clear which column of {self.file} holds the {what}. Give {flag} one of {columns}."

    def _only_guesses(self, column: int) -> str:
        return (
            f"No label is filled in in {self.file}: {self._name(column)} holds a model's answers, which are never "
            "taken for labels. Put yours in a column titled `label`."
        )
