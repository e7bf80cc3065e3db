"""The classes of a run, and matching another domain's labels to them by name."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from tcpl_plugin.data.decoding import Item
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.tables import class_name, joins_classes, read_records, read_text
from tcpl_plugin.utils.errors import TcplError, bulleted, suggestion
from tcpl_plugin.utils.sampling import UNSET

logger = logging.getLogger(__name__)

UNKNOWN = "(unknown)"
# Above that of any two words which merely share an ending, such as eosinophil and basophil.
TYPO_CLOSENESS = 0.85

_SENTENCE = re.compile(r"(an?|the) .*|.*\.", re.IGNORECASE | re.DOTALL)


def _letters(name: str) -> str:
    """The same for names that differ only in case, in the width of their characters, or in separators."""
    name = unicodedata.normalize("NFKC", name).removesuffix(".")
    return re.sub(r"(?<=\D)[\s_-]+(?=\w)|(?<=\w)[\s_-]+(?=[^\W\d])", "", name).strip().casefold()


def _meant(name: str, known: list[str]) -> str:
    """A question that offers the name of which this may be a typo, or nothing. defect_04 is none of defect_03."""
    return suggestion(name, [other for other in known if not re.search(r"\d", other)], TYPO_CLOSENESS)


def _value(name: str) -> float | None:
    return float(name) if re.fullmatch(r"[+-]?\d{1,15}(\.\d+)?(E[+-]\d\d)?", name) else None


def _all_numbers(names: Iterable[str]) -> bool:
    return all(name.isdecimal() for name in names)


@dataclass(frozen=True)
class Classes:
    """The classes that a model tells apart."""

    names: list[str]
    """In the order of the model's outputs."""
    numbers: dict[str, int]
    """The numbers that the source list gave them; empty for a folder."""

    @classmethod
    def of_source(cls, source: Domain) -> "Classes":
        if source.why_unlabelled:
            raise TcplError(source.why_unlabelled)
        unlabelled = [str(path) for path, name in zip(source.paths, source.names, strict=True) if name is None]
        is_dataset = isinstance(source.paths[0], Item)
        if unlabelled and is_dataset:
            raise TcplError(f"Every source item must be an (image, label) pair. These are not:{bulleted(unlabelled)}")
        if unlabelled:
            raise TcplError(
                "Every source image needs a class: put it in its class's folder, or give it one in a list. A name such "
                "as `unlabelled` or `no_label` is no class. If a table has the classes in another column, give "
                f"--label-column. In {source.origin} these are unlabelled:{bulleted(sorted(unlabelled))}"
            )
        names = sorted({name for name in source.names if name is not None})
        folders = {folder for path in source.paths for folder in path.parent.parts}
        spellings = Counter(_letters(name) for name in names if len(name) > 1)
        if not is_dataset and (twins := [f"'{n}'" for n in names if spellings[_letters(n)] > 1 and n not in folders]):
            raise TcplError(
                f"In {source.origin} these labels differ from another only in case or separators. "
                f"Spell them alike, or rename them:{bulleted(twins)}"
            )
        if is_dataset and source.numbers:  # so that the model's outputs come in the order of the dataset's labels
            names.sort(key=source.numbers.__getitem__)
        if len(names) < 2:
            raise TcplError(f"The source needs two classes or more, but {source.origin} has only '{names[0]}'.")
        return cls(names, source.numbers)

    @property
    def true_names(self) -> list[str]:
        """`names`, then one name for all the classes that the source lacks."""
        return [*self.names, "(another class)"]

    @property
    def predicted_names(self) -> list[str]:
        return [*self.names, UNKNOWN]

    def with_new(self, names: Iterable[str | None], origin: Path) -> "Classes":
        """These classes, and after them any others among `names`."""
        new = sorted(set(filter(None, names)) - {*self.names, UNKNOWN})
        listed = self._checked(origin, new, self.predicted_names)
        if listed:
            logger.warning("%s adds these classes:%s", origin, listed)
        following = {name: max(self.numbers.values(), default=0) + 1 + n for n, name in enumerate(new)}
        return Classes([*self.names, *new], self.numbers and self.numbers | following)

    def _name_for(self, name: str) -> str:
        """The class that a label means. A spreadsheet turns 01 into 1, and 2.50 into 2.5."""
        if name in self.names or (value := _value(name)) is None:
            return name
        alike = [known for known in self.names if _value(known) == value]
        return alike[0] if len(alike) == 1 else name

    def _names_in(self, domain: Domain) -> list[str | None]:
        """Each image's label, spelt as these classes are."""
        spelt = {name: self._name_for(name) for name in {*domain.names, *domain.gaps.values()} if name}
        gaps = {path: spelt[gap] for path, gap in domain.gaps.items() if spelt[gap] in self.names}
        return [spelt[name] if name else gaps.get(path) for path, name in zip(domain.paths, domain.names, strict=True)]

    def _by_number(self, domain: Domain) -> dict[str, str]:
        """The class that has the number of each of the domain's classes."""
        ours = self.numbers or ({name: int(name) for name in self.names} if _all_numbers(self.names) else {})
        if not ours and isinstance(domain.paths[0], Item) and _all_numbers(domain.numbers):
            ours = {name: n for n, name in enumerate(self.names)}  # bare labels count the classes as ImageFolder does
        name_of = {number: name for name, number in ours.items() if name in self.names}
        return {theirs: name_of[number] for theirs, number in domain.numbers.items() if number in name_of}

    def given_names(self, domain: Domain) -> list[str | None]:
        """Each image's class in the labels that a person gave, or None. It may be a new class.

        A number is the class of that name or that number, whatever folder its image lies in.

        Raises:
            TcplError: if no image has a label.
        """
        if isinstance(domain.paths[0], Item) and any(name != str(number) for name, number in domain.numbers.items()):
            return domain.names  # a dataset that names its classes may count them otherwise
        spelt = {theirs: self._name_for(str(number)) for theirs, number in domain.numbers.items()}
        known = {theirs: name for theirs, name in spelt.items() if name in self.names}
        by_number = self._by_number(domain)
        meant = (spelt if _all_numbers(self.names) else {}) | (by_number if len(by_number) > len(known) else known)
        names = [
            meant.get(written or "", name) for written, name in zip(domain.names, self._names_in(domain), strict=True)
        ]
        replace(domain, names=names).check_labelled()
        self._refuse_typos(domain, names)
        return names

    def number(self, name: str) -> int:
        """What a tllib list calls the class."""
        return self.numbers[name] if self.numbers else self.names.index(name)

    def labels(self, domain: Domain) -> Tensor:
        """Each image's position in `true_names`, or UNSET.

        Classes are matched by name. If one side has only numbers, and those match more classes, they are used.
        """
        names = self._names_in(domain)
        if _all_numbers(self.names) or _all_numbers(domain.numbers):
            if set(filter(None, names)) != set(self.names):
                self._check_first_number(domain)
            by_number = self._by_number(domain)
            if len(by_number) > len(set(names) & set(self.names)):
                names = [name and by_number.get(name, f"no. {domain.numbers.get(name)}") for name in domain.names]
        found = sorted(set(filter(None, names)))
        position_of = {name: n for n, name in enumerate(self.names)}
        if domain.why_unlabelled:
            logger.warning("%s Its images count as unlabelled.", domain.why_unlabelled)
        if found and position_of.keys().isdisjoint(found):
            logger.warning(
                "None of the labels in %s (such as '%s') is a source class (such as '%s'), so its images count as "
                "unlabelled. If its classes are elsewhere, give --class-level or --label-column.",
                *(domain.origin, found[0], self.names[0]),
            )
            return torch.full((len(domain),), UNSET)
        unknown = [name for name in found if name not in position_of]
        absent = sorted(position_of.keys() - found)
        listed = self._checked(domain.origin, unknown, absent)
        if listed:
            logger.warning(
                "%s has classes that the source lacks. Their images count as wrong unless --unknown on finds them:%s",
                *(domain.origin, listed),
            )
        return torch.tensor([UNSET if name is None else position_of.get(name, len(self.names)) for name in names])

    def required_labels(self, domain: Domain) -> Tensor:
        names = self._names_in(domain)
        replace(domain, names=names).check_labelled()
        if domain.drawn:  # a sheet of ours, filled in by hand
            self._refuse_typos(domain, names)
        labels = self.labels(domain)
        if labels.max() == UNSET:
            raise TcplError(f"No image in {domain.origin} has one of the run's classes. Use class folders or a list.")
        return labels

    def _checked(self, origin: Path, new: list[str], likely: list[str]) -> str:
        """New names as a list, each with the `likely` one that it may be a typo of.

        Only case and separators make a misspelling certain. Any other name may be a new class, and so may a letter.
        """
        spelt = {_letters(name): name for name in self.names if len(name) > 1}
        misspelt = [f"'{name}'. Did you mean '{spelt[_letters(name)]}'?" for name in new if _letters(name) in spelt]
        if misspelt:
            raise TcplError(f"{origin} spells some classes otherwise. Rename them:{bulleted(misspelt)}")
        several = [f"'{name}'" for name in new if joins_classes(name, self.names)]
        if several:
            raise TcplError(
                f"These labels in {origin} name several classes. Give one class an image:{bulleted(several)}"
            )
        return bulleted([f"'{name}'.{_meant(name, likely)}" for name in new])

    def _refuse_typos(self, domain: Domain, names: list[str | None]) -> None:
        """A slip in a typed label would become a class, or count as an error. A folder's name is no slip."""
        typed = {name for name, path in zip(names, domain.paths, strict=True) if name and name not in path.parts}
        typos = [f"'{n}'.{meant}" for n in sorted(typed - {*self.names}) if (meant := _meant(n, self.names))]
        if typos:
            raise TcplError(
                f"These labels in {domain.origin} look mistyped. Correct them. If one is a new class, give it a less "
                f"similar name, or put its images in a folder of that name:{bulleted(typos)}"
            )

    def _check_first_number(self, domain: Domain) -> None:
        ours = set(self.numbers.values() or (map(int, self.names) if _all_numbers(self.names) else ()))
        theirs = set(domain.numbers.values())
        if ours and any(theirs == {n + d for n in ours} for d in (-1, 1)):
            raise TcplError(
                f"{domain.origin} counts its classes from {min(theirs)} and the source from {min(ours)}, and there "
                "are no names to match them by. Number them alike, or give class names in a CSV file."
            )


def class_texts(names: Sequence[str], file: Path | None = None) -> list[str]:
    """A class that the file leaves out, or leaves empty, is described by its own name."""
    given = {} if file is None else _read(file, names)
    texts = [given.get(name) or re.sub(r"[_-]|(?<=[a-z])(?=[A-Z])", " ", name).lower() for name in names]
    return [text if _SENTENCE.fullmatch(text) else f"a photo of a {text}." for text in map(_plain, texts)]


def _read(file: Path, names: Sequence[str]) -> dict[str, str]:
    if not file.is_file():
        raise TcplError(f"{file} does not exist. Give --class-names a CSV file of class,text.")
    class_of, titles = {_plain(name): name for name in names}, ["class", "text"]
    texts, faults = dict[str, str](), list[str]()
    for line, cells in read_records(file, read_text(file), lambda cell: _plain(cell) in class_of).items():
        row = dict(zip(titles, map(_plain, cells), strict=False))
        name, words = row.get("class", ""), row.get("text", "")
        header = [cell.lower() for cell in cells]
        if {"class", "text"} <= set(header):
            titles, faults = header, []  # whatever stands above a header is a title or a remark
        elif name not in class_of:
            faults.append(f"line {line}: '{name}' is no class of the source.{suggestion(name, names)}")
        elif any(cells[len(titles) :]):
            faults.append(f"line {line}: it has too many cells. Put quotes around the text.")
        elif texts.setdefault(class_of[name], words) != words:
            faults.append(f"line {line}: '{name}' has another text already.")
    if faults or not any(texts.values()):
        raise TcplError(f"{file} must have rows of class,text, under that header or none.{bulleted(faults)}")
    return texts


def _plain(text: str) -> str:
    return " ".join(class_name(text).split())
