"""Which column of a table holds the paths, and which the classes."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tcpl_plugin.data.decoding import names_an_image
from tcpl_plugin.utils.errors import TcplError, suggestion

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
        if (chosen := self._chosen(choice.path, "--path-column", choice.required)) is not None:
            return chosen
        with_images = [n for n in range(len(self.titles)) if any(map(names_an_image, self.cells(n)))]
        if titled := [n for n in self.titled(*PATH_TITLES) if n in with_images or not with_images]:
            return titled[0]
        if len(found := with_images or ([] if any(self.titles) else [0])) == 1 and self.titles:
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
        if guesses := [n for n in named or filled if _MODELS_ANSWER.fullmatch(title_key(self.titles[n]))]:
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
