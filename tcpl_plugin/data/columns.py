"""Which column of a table holds the paths, and which the classes. Whatever is a guess is said aloud."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tcpl_plugin.data.decoding import IMAGE_SUFFIXES, in_another_format
from tcpl_plugin.utils.errors import TcplError, bulleted, suggestion

logger = logging.getLogger(__name__)

# Titles are compared without case, spaces or punctuation. In each list, an earlier set wins.
PATH_TITLES = [
    {"path", "filepath", "imagepath", "imgpath", "file", "filename", "imgfilename", "imagefilename", "imagefile"},
    {"image", "img", "imagename", "imageid", "imgid"},
    {"id", "idcode"},
]
CLASS_TITLES = [
    {"label", "class", "classname"},
    {"labels", "classes", "labelname", "classlabel"},
    {"category", "categoryname"},
    {"classid", "labelid", "categoryid", "classindex"},
    {"target", "choice", "y", "species", "diagnosis", "dx", "breed"},
]
FIRST_TITLES = ("label", "class", "class_name", "category")
ANSWER_TITLES = {"predicted", "confidence", "rejected", ""}
UNLIKELY_CLASSES = {"", "id", "index", "width", "height", "size", "split", "fold"}
_FLAGS = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
ONE_HOT_SHARE, ODD_SHARE = 0.75, 0.2


@dataclass(frozen=True)
class Columns:
    """The user's choice, each by title or by number from 1. One that is not `required` may be another table's."""

    path: str | None = None
    label: str | None = None
    required: bool = True


NO_CHOICE = Columns()


def names_an_image(cell: str) -> bool:
    path = PurePosixPath(cell)
    return path.suffix.lower() in IMAGE_SUFFIXES or in_another_format(path)


def _key(title: str) -> str:
    return re.sub(r"[\W_]", "", title).casefold()


def _rank(title: str, titles: list[set[str]]) -> int:
    return next((rank for rank, known in enumerate(titles) if _key(title) in known), len(titles))


def is_a_title(cell: str) -> bool:
    return any(_key(cell) in known for known in PATH_TITLES + CLASS_TITLES)


@dataclass(frozen=True)
class Table:
    file: Path
    titles: list[str]
    """Empty for a column without one."""
    rows: list[list[str]]
    """Each as wide as `titles`."""

    def path_column(self, choice: Columns) -> int:
        if (chosen := self._chosen(choice.path, "--path-column", choice.required)) is not None:
            return chosen
        every = range(len(self.titles))
        with_images = [n for n in every if any(names_an_image(row[n]) for row in self.rows)]
        column = min(with_images or every, key=lambda n: _rank(self.titles[n], PATH_TITLES))
        if len(with_images) > 1 or not (with_images or is_a_title(self.titles[column])):
            self._say(f"the paths are taken from {self._name(column)}", "--path-column")
        return column

    def labels(self, choice: Columns, path: int) -> list[list[str]]:
        """For each row its label, if any; or several, where one-hot columns give it several."""
        others = [n for n in range(len(self.titles)) if n != path]
        column = self._chosen(choice.label, "--label-column", choice.required)
        if column is None:
            column = self._titled_class(others)
        if column is None and (marked := self._one_hot(others)):
            return marked
        if column is None:
            column = self._untitled_class([n for n in others if any(self._cells(n))], path)
        return [[] if column is None else [row[column]] for row in self.rows]

    def _chosen(self, wanted: str | None, flag: str, required: bool) -> int | None:
        # A choice that was made for another table must not turn the model's own answers into labels.
        is_ours = self.titles[:2] == ["path", "label"] and set(self.titles[2:]) <= ANSWER_TITLES
        if wanted is None or (is_ours and not required):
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

    def _titled_class(self, others: list[int]) -> int | None:
        rank = {n: found for n in others if (found := _rank(self.titles[n], CLASS_TITLES)) < len(CLASS_TITLES)}
        if not rank:
            return None
        column = min(rank, key=rank.__getitem__)
        is_vague = rank[column] == len(CLASS_TITLES) - 1 and len(others) > 1
        in_doubt = is_vague or not all(self._divide_alike(n, column) for n in rank)
        # Release 0.1 knew fewer titles. Where its column has the same classes, a table keeps their names.
        former = next(
            (n for n in others if self.titles[n].lower() in FIRST_TITLES), others[0] if others[0] == 1 else None
        )
        if former is not None and self._divide_alike(former, column) and not self._cells(former)[0].isdecimal():
            column = former
        if in_doubt:
            self._say(f"the classes are taken from {self._name(column)}", "--label-column")
        return column

    def _one_hot(self, others: list[int]) -> list[list[str]] | None:
        # One odd cell must not take a whole class away in silence.
        odd = {n: [cell for cell in self._cells(n) if cell.casefold() not in _FLAGS] for n in others if self.titles[n]}
        flags = [n for n in odd if len(odd[n]) <= ODD_SHARE * len(self.rows) and len(set(odd[n])) <= 1]
        marked = [[self.titles[n] for n in flags if _FLAGS.get(row[n].casefold())] for row in self.rows]
        counts = [len(names) for names in marked if names]
        if len({name for names in marked for name in names}) < 2 or counts.count(1) < ONE_HOT_SHARE * len(counts):
            return None
        if strays := [
            f"'{odd[n][0]}' under {self._name(n)}" for n in flags if odd[n] and any(self.titles[n] in m for m in marked)
        ]:
            raise TcplError(f"The one-hot columns of {self.file} take 0 or 1. Mend these cells:{bulleted(strays)}")
        self._say(f"the classes are taken to be the one-hot columns {self._names(flags)}", "--label-column")
        return marked

    def _untitled_class(self, others: list[int], path: int) -> int | None:
        """The next after the paths: what stands before them is usually a row's number."""
        after = sorted((n for n in others if n > path), key=lambda n: _key(self.titles[n]) in UNLIKELY_CLASSES)
        if others and not after:
            self._say(f"none of {self._names(others)} is taken for the classes", "--label-column")
        elif len(others) > 1 or (after and self.titles[after[0]]):
            self._say(f"the classes are taken from {self._name(after[0])}", "--label-column")
        return after[0] if after else None

    def _cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def _divide_alike(self, first: int, second: int) -> bool:
        ours, theirs = self._cells(first), self._cells(second)
        return len(set(zip(ours, theirs, strict=True))) == len(set(ours)) == len(set(theirs))

    def _name(self, column: int) -> str:
        return f"'{self.titles[column]}'" if self.titles[column] else f"column {column + 1}"

    def _names(self, columns: Sequence[int]) -> str:
        return ", ".join(map(self._name, columns))

    def _say(self, guess: str, flag: str) -> None:
        logger.warning("In %s %s. If that is wrong, give %s.", self.file, guess, flag)
