"""Images with the model's answers, and the same as the data from which a page's script draws its cards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tcpl_plugin.data.images import Box
from tcpl_plugin.evaluation.faithfulness import SHOWN
from tcpl_plugin.report.explanation import Explanation, Picture, Term
from tcpl_plugin.report.site import Site

Illustrations = Callable[[str, int], list[Picture]]
"""Given a class and one of its units, the target's patches or images that are most like that unit."""


@dataclass(frozen=True)
class Case:
    path: Path
    label: str
    confidence: float
    truth: str | None = None
    wrong: bool = False
    before: str | None = None
    """The answer without adapting, where that is known."""
    likeliest: Sequence[str] = ()
    explanation: Explanation | None = None


class Cards:
    """A picture or a unit is listed once, and cases refer to it by position, so that 10,000 make a page of some MB."""

    def __init__(self, site: Site, illustrations: Illustrations | None) -> None:
        self._site, self._illustrations = site, illustrations
        self._pictures: dict[Path, int] = {}
        self._units: dict[tuple[str, int], dict[str, Any]] = {}

    def data(self, cases: Sequence[Case]) -> dict[str, Any]:
        records = [self._case(case) for case in cases]
        pictures = [self._site.copy(file) for file in self._pictures]
        return {"cases": records, "units": list(self._units.values()), "pictures": pictures, "shown": SHOWN}

    def _case(self, case: Case) -> dict[str, Any]:
        record = {name: getattr(case, name) for name in ("label", "truth", "wrong", "before", "likeliest")}
        record |= {"path": str(case.path), "picture": self._picture(case.path), "confidence": round(case.confidence, 5)}
        if (item := case.explanation) is None:
            return record
        return record | {
            "nearest": item.nearest,
            "score": round(item.score, 4),
            "rest": round(item.rest, 4),
            "seen": _rounded(item.seen),
            "evidence": [self._term(item.nearest, term, n < SHOWN) for n, term in enumerate(item.evidence)],
            "weakest": [self._term(item.nearest, term) for term in item.weakest],
            "rival": item.runner_up,
            "rivalScore": round(item.runner_up_score, 4),
            "rivalEvidence": [self._term(item.runner_up, term) for term in item.runner_up_evidence[:SHOWN]],
        }

    def _term(self, label: str, term: Term, with_map: bool = False) -> list[Any]:
        if (label, term.unit) not in self._units:
            matches = self._illustrations(label, term.unit) if self._illustrations else []
            self._units[label, term.unit] = {
                "position": len(self._units),
                "name": f"{label}:{term.unit}",
                "origin": str(term.origin),
                "domain": term.domain,
                "labelled": term.labelled,
                "picture": self._picture(term.picture.file),
                "region": _rounded(term.picture.region),
                "matches": [(self._picture(match.file), _rounded(match.region)) for match in matches],
            }
        unit, rows = self._units[label, term.unit]["position"], _digits(term.map) if with_map else None
        return [unit, round(term.similarity, 4), round(term.weight, 4), _rounded(term.region), rows]

    def _picture(self, file: Path) -> int:
        return self._pictures.setdefault(file, len(self._pictures))


def _rounded(box: Box | None) -> list[float] | None:
    return None if box is None else [round(edge, 3) for edge in box]


def _digits(values: np.ndarray | None) -> list[str] | None:
    """A map's rows, with a digit from 0 to 9 for each cell."""
    if values is None:
        return None
    levels = np.rint(9 * (values - values.min()) / max(float(np.ptp(values)), 1e-9)).astype(int)
    return ["".join(map(str, row)) for row in levels.tolist()]
