"""Images with the model's answers, and the same as the data from which a page's script draws its cards."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tcpl_plugin.data.images import Box
from tcpl_plugin.report.explanation import INEXACT_MAPS, MOST_SHOWN, SHOWN, Explanation, Picture, Term, shown
from tcpl_plugin.report.site import (
    NO_GRID,
    RUNNER_UP_TINT,
    TINT,
    TINT_OPACITY,
    Commands,
    Site,
    contrast_tints,
    head_in_words,
    tint_strength,
    wording_of,
)

SCORES_KEPT = 40
"""A card keeps the scores of this many classes, so that a page does not grow with classes × images."""


@dataclass(frozen=True)
class Case:
    """An image and the model's answer."""

    path: Path
    label: str
    confidence: float
    truth: str | None = None
    wrong: bool = False
    before: str | None = None
    """The baseline's answer, where that is known."""
    explanation: Explanation | None = None


class Cards:
    """A picture or an example is listed once, and cases refer to it by position, so that pages stay small."""

    def __init__(self, site: Site, classes: list[str], commands: Commands, head: str) -> None:
        self._site, self._classes, self._commands = site, classes, commands
        self._head = head
        self._numbers = {name: number for number, name in enumerate(classes)}
        self._pictures: dict[Path, int] = {}
        self._units: dict[tuple[str, int], dict[str, Any]] = {}

    def data(self, cases: Sequence[Case | Path]) -> dict[str, Any]:
        """A bare path gives a picture with nothing that the model said of it."""
        records = [self._image(case) if isinstance(case, Path) else self._case(case) for case in cases]
        explained = [case.explanation for case in cases if isinstance(case, Case) and case.explanation]
        return {
            "cases": records,
            "classes": self._classes,
            "units": list(self._units.values()),
            "pictures": [self._site.copy(file) for file in self._pictures],
            "shown": SHOWN,
            "mostShown": MOST_SHOWN,
            "tint": [*TINT, TINT_OPACITY],
            "against": [*RUNNER_UP_TINT, TINT_OPACITY],
            "head": head_in_words(self._head),
            "unit": wording_of(self._head).unit,
            "marks": self._marks_in_words(explained),
            "explain": self._commands.on_run("explain"),
        }

    def _marks_in_words(self, explained: list[Explanation]) -> str:
        """Speaks only of the marks that some card has."""
        if not all(item.has_grid for item in explained):
            return NO_GRID
        terms = [term for item in explained for term in shown(item.evidence)]
        sides: list[Term | Picture] = [*terms, *(term.picture for term in terms)]
        wording = wording_of(self._head)
        sentences = []
        if any(side.region is not None for side in sides):
            sentences.append(wording.box)
        maps = [(side.map, term.picture.even) for term in terms for side in (term, term.picture)]
        if any(values is not None and _levels(tint_strength(values, even)).any() for values, even in maps):
            sentences.append(wording.tint)
        if not all(item.exact_maps for item in explained):
            sentences.append(INEXACT_MAPS)
        return " ".join(sentences)

    def _image(self, path: Path) -> dict[str, Any]:
        return {"path": str(path), "picture": self._picture(path)}

    def _case(self, case: Case) -> dict[str, Any]:
        record = self._image(case.path) | {name: getattr(case, name) for name in ("label", "truth", "wrong", "before")}
        record["confidence"] = round(case.confidence, 5)
        item = case.explanation
        if item is None:
            return record
        best = (-item.scores).argsort(kind="stable")[:SCORES_KEPT].tolist()
        kept = dict.fromkeys([*best, *(self._numbers[name] for name in item.rivals)])
        drawn = len(shown(item.evidence))
        return record | {
            "nearest": item.nearest,
            "scores": [(number, round(float(item.scores[number]), 3)) for number in kept],
            "rest": round(item.rest, 4),
            "seen": _rounded(item.seen),
            "margin": round(item.contrast.margin, 4),
            "contrast": None
            if item.contrast.map is None
            else [_rows(side) for side in contrast_tints(item.contrast.map)],
            "evidence": [self._term(item.nearest, term, n < drawn) for n, term in enumerate(item.evidence)],
            "weakest": [self._term(item.nearest, term) for term in item.weakest],
            "rivals": [
                (self._numbers[name], [self._term(name, term) for term in shown(rival.evidence)])
                for name, rival in item.rivals.items()
            ],
        }

    def _term(self, label: str, term: Term, with_maps: bool = True) -> list[Any]:
        cited = term.picture
        if (label, term.unit) not in self._units:
            self._units[label, term.unit] = {
                "position": len(self._units),
                "name": f"{label}:{term.unit}",
                "number": term.unit,
                "origin": str(term.origin),
                "domain": term.domain,
                "labelled": term.labelled,
                "picture": self._picture(cited.file),
                "seen": _rounded(cited.seen),
            }
        here = [_rounded(term.region), _digits(term.map, cited.even) if with_maps else None]
        there = [_rounded(cited.region), _digits(cited.map, cited.even) if with_maps else None]
        return [
            self._units[label, term.unit]["position"],
            round(term.similarity, 4),
            round(term.weight, 4),
            here,
            there,
        ]

    def _picture(self, file: Path) -> int:
        return self._pictures.setdefault(file, len(self._pictures))


def _rounded(box: Box | None) -> list[float] | None:
    return None if box is None else [round(edge, 3) for edge in box]


def _levels(strength: np.ndarray) -> np.ndarray:
    return np.rint(9 * strength).astype(int)


def _digits(values: np.ndarray | None, even: float) -> list[str] | None:
    return None if values is None else _rows(tint_strength(values, even))


def _rows(strength: np.ndarray) -> list[str]:
    """A map's rows, with a digit from 0 to 9 for each cell."""
    return ["".join(map(str, row)) for row in _levels(strength).tolist()]
