"""An explanation, and a head's evidence beside its matches, as the pages, the figures and Python users get them."""

import io
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from tcpl_plugin.data.images import Box
from tcpl_plugin.data.scaling import NO_SCALE, Scale

SHOWN, MOST_SHOWN = 3, 5
"""A card or a figure draws all the terms of a score that has at most five, and else the three largest."""
INEXACT_MAPS = (
    "This backbone does not average its patches, so a map shows which patches are most alike, shifted to add up to "
    "its term, and not their exact shares."
)


@dataclass(frozen=True)
class Picture:
    """A run's copy of a training image, and what is marked on it. Boxes are in fractions of its width and height."""

    file: Path
    origin: Path
    """Where it lay when the run was trained."""
    domain: str
    labelled: bool
    """Whether a person gave it its class. Otherwise that is the model's own guess."""
    seen: Box
    """The part that the model sees, which `map` spans."""
    region: Box | None = None
    """The part that matches, if one stands out."""
    map: np.ndarray | None = field(default=None, repr=False, compare=False)
    """(H, W). Where on this picture the likeness lies. A prototype has none."""
    even: float = field(default=0, repr=False)
    """The part of the term that any image would get. Its maps hold it, spread evenly, and tints leave it out."""


@dataclass(frozen=True)
class Term:
    """One piece of evidence: `contribution` = `similarity` × `weight`."""

    unit: int
    """Which of its class's examples, prototypes or slots."""
    similarity: float
    weight: float
    contribution: float
    origin: Path
    """The training image, where it lay when the run was trained."""
    picture: Picture = field(repr=False)
    box: tuple[int, int, int, int] | None = None
    """Left, top, right and bottom of the match, in the explained image's own pixels. None if no part stands out."""
    region: Box | None = field(default=None, repr=False)
    """The same, in fractions."""
    map: np.ndarray | None = field(default=None, repr=False, compare=False)
    """(H, W). Where on the explained image the likeness lies."""

    @property
    def domain(self) -> str:
        return self.picture.domain

    @property
    def labelled(self) -> bool:
        return self.picture.labelled


def shown(terms: list[Term]) -> list[Term]:
    return terms if len(terms) <= MOST_SHOWN else terms[:SHOWN]


@dataclass(frozen=True)
class Rival:
    """A class that did not win: its `score`, and the terms of that score, the largest first."""

    score: float
    evidence: list[Term] = field(repr=False)


@dataclass(frozen=True)
class Contrast:
    """Why the best class and not the runner-up. `margin` is the difference of their scores."""

    margin: float
    best: Term | None = field(repr=False)
    """The largest term of the best class's score, if it has any."""
    runner_up_best: Term | None = field(repr=False)
    map: np.ndarray | None = field(repr=False, compare=False)
    """(H, W). Each cell's share of the margin, negative where it favours the runner-up. None without a grid."""


@dataclass(frozen=True)
class Explanation:
    """Why `label` won: `score` is the contributions of `evidence`, the largest first, plus `rest`."""

    path: Path
    label: str
    score: float
    confidence: float
    rest: float
    runner_up: str
    nearest: str = field(repr=False)
    """The class that `evidence` is for: `label`, unless that is (unknown)."""
    evidence: list[Term] = field(repr=False)
    scores: np.ndarray = field(repr=False, compare=False)
    """(C,). Every class's score, in the order of the run's classes."""
    rivals: dict[str, Rival] = field(repr=False)
    """By name: the classes that were asked about, and the runner-up."""
    weakest: list[Term] = field(repr=False)
    """The source images of the class that would contribute least. Only the memory head has them."""
    seen: Box = field(repr=False)
    """The part of the image that the model sees, in fractions. The maps span it."""
    contrast: Contrast = field(repr=False)
    exact_maps: bool = field(default=True, repr=False)
    """False where the backbone does not average its patches, so that a map only shows which are most alike."""
    scale: Scale = field(default=NO_SCALE, repr=False)
    """The one that the image was read with."""
    has_grid: bool = field(default=True, repr=False)
    """False where the backbone gives one vector for an image, so that no term has a box or a map."""

    @property
    def runner_up_score(self) -> float:
        return self.rivals[self.runner_up].score

    @property
    def runner_up_evidence(self) -> list[Term]:
        return self.rivals[self.runner_up].evidence

    def save(self, file: str | Path) -> None:
        """Draw it for a paper. The suffix, such as .png or .pdf, chooses the format."""
        self._draw(file, dpi=200)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self._draw(buffer, dpi=90)
        return buffer.getvalue()

    def _draw(self, file: str | Path | io.BytesIO, dpi: int) -> None:
        from tcpl_plugin.report.figure import draw_explanation  # Matplotlib is slow to load

        # The page grows to hold whatever is drawn, however long a class's name is.
        draw_explanation(self).savefig(file, dpi=dpi, bbox_inches="tight")


@dataclass(frozen=True)
class Panel:
    image: Image.Image
    """The square that the model sees."""
    caption: str
    box: Box | None = None
    other_class: str = ""
    """The image's label, if it has one and that is not the row's class."""


Row = list[list[Panel]]
"""The panels of each group of columns."""


@dataclass(frozen=True)
class Plate:
    groups: list[tuple[str, int]]
    """Each group's title, and how many columns it has."""
    rows: dict[str, list[Row]]
    """By the class's name."""
