"""The classes of a run, and matching another domain's labels to them by name."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.errors import TcplError, bulleted, suggestion
from tcpl_plugin.heads.base import UNKNOWN

logger = logging.getLogger(__name__)

SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


@dataclass(frozen=True)
class Classes:
    names: list[str]
    """In the order of the model's outputs."""
    numbers: dict[str, int]
    """The numbers that the source list gave them; empty for a folder."""

    @classmethod
    def of_source(cls, source: Domain) -> "Classes":
        unlabelled = [str(path) for path, name in zip(source.paths, source.names, strict=True) if name is None]
        if unlabelled:
            raise TcplError(
                f"Every source image needs a class: put it in its class's folder, or give it a number in the list. "
                f"In {source.origin} these have none:{bulleted(sorted(unlabelled))}"
            )
        names = sorted({name for name in source.names if name is not None})
        if len(names) < 2:
            raise TcplError(f"The source needs two classes or more, but {source.origin} has only '{names[0]}'.")
        if {name.lower() for name in names} <= SPLITS:
            raise TcplError(
                f"The folders in {source.origin} ({', '.join(names)}) are splits, not classes. Give one of them."
            )
        return cls(names, source.numbers)

    @property
    def true_names(self) -> list[str]:
        """`names`, then one name for all the classes that the source lacks."""
        return [*self.names, "(another class)"]

    def number(self, name: str) -> int:
        """What a tllib list calls the class."""
        return self.numbers[name] if self.numbers else self.names.index(name)

    def labels(self, domain: Domain) -> Tensor:
        """Each image's position in `true_names`, or UNKNOWN."""
        self._check_first_number(domain)
        index_of = {name: index for index, name in enumerate(self.names)}
        found = sorted({name for name in domain.names if name is not None})
        if index_of.keys().isdisjoint(found):
            index_of = self._match_by_number(domain)
            if not index_of:
                if found:
                    logger.warning(
                        "None of the labels in %s (such as '%s') is a source class (such as '%s'), "
                        "so its images count as unlabelled.",
                        *(domain.origin, found[0], self.names[0]),
                    )
                return torch.full((len(domain),), UNKNOWN)
        else:
            self._warn_of_other_numbers(domain)
        self._check_unknown(domain, [name for name in found if name not in index_of])
        return torch.tensor([UNKNOWN if name is None else index_of.get(name, len(self.names)) for name in domain.names])

    def required_labels(self, domain: Domain) -> Tensor:
        if (labels := self.labels(domain)).max() == UNKNOWN:
            raise TcplError(f"No image in {domain.origin} has one of the run's classes. Use class folders or a list.")
        return labels

    def _check_unknown(self, domain: Domain, unknown: list[str]) -> None:
        """A stranger that resembles a class which the domain lacks is a misspelling; any other is a new class."""
        absent = set(self.names) - set(domain.names)
        if misspelt := [f"'{name}'.{hint}" for name in unknown if (hint := suggestion(name, absent, closeness=0.8))]:
            raise TcplError(f"{domain.origin} has classes that the source lacks. Rename them:{bulleted(misspelt)}")
        if unknown:
            logger.warning(
                "%s has classes that the source lacks. Their images count as wrong answers:%s",
                domain.origin,
                bulleted([f"'{name}'.{suggestion(name, self.names)}" for name in unknown]),
            )

    def _shares_only_numbers(self, domain: Domain) -> bool:
        """Whether both are lists, and one has no class names."""
        both = (self.numbers, domain.numbers)
        return all(both) and any(all(name.isdecimal() for name in names) for names in both)

    def _check_first_number(self, domain: Domain) -> None:
        ours, theirs = set(self.numbers.values()), set(domain.numbers.values())
        if self._shares_only_numbers(domain) and any(theirs == {n + shift for n in ours} for shift in (-1, 1)):
            raise TcplError(
                f"{domain.origin} counts its classes from {min(theirs)} and the source from {min(ours)}, and there "
                "are no names to match them by. Number them alike, or give class names in a CSV file."
            )

    def _match_by_number(self, domain: Domain) -> dict[str, int]:
        if not self._shares_only_numbers(domain):
            return {}
        index_of = {number: self.names.index(name) for name, number in self.numbers.items()}
        return {name: index_of[number] for name, number in domain.numbers.items() if number in index_of}

    def _warn_of_other_numbers(self, domain: Domain) -> None:
        differences = [
            f"'{name}' is {number} there and {self.numbers[name]} in the source"
            for name, number in sorted(domain.numbers.items())
            if self.numbers.get(name, number) != number
        ]
        if differences:
            logger.warning(
                "%s numbers its classes differently from the source. They are matched by name:%s",
                domain.origin,
                bulleted(differences),
            )
