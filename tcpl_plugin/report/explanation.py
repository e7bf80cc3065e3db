"""An explanation as the pages, the figures and Python users receive it."""

import io
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tcpl_plugin.data.images import Box
from tcpl_plugin.data.scaling import NO_SCALE, Scale
from tcpl_plugin.report.figure import draw_explanation


@dataclass(frozen=True)
class Picture:
    """An image file, and a part of it in fractions of its width and height."""

    file: Path
    region: Box | None = None


@dataclass(frozen=True)
class Term:
    """One piece of evidence: `contribution` = `similarity` × `weight`."""

    unit: int
    """Which of its class's prototypes or slots."""
    similarity: float
    weight: float
    contribution: float
    domain: str
    origin: Path
    """The training image, where it lay when the run was trained."""
    picture: Picture = field(repr=False)
    """The run's copy of that image, with the prototype's patch."""
    box: tuple[int, int, int, int] | None = None
    """Left, top, right and bottom of the match, in the explained image's own pixels."""
    region: Box | None = field(default=None, repr=False)
    """The same, in fractions."""
    map: np.ndarray | None = field(default=None, repr=False, compare=False)
    """The similarity across the part of the image that the model sees."""
    labelled: bool = True
    """Whether a person gave that image its class. Otherwise it is the model's own guess."""


@dataclass(frozen=True)
class Explanation:
    """Why `label` won: `score` is the contributions of `evidence`, the largest first, plus `rest`."""

    path: Path
    label: str
    score: float
    confidence: float
    rest: float
    evidence: list[Term] = field(repr=False)
    runner_up: str
    runner_up_score: float
    runner_up_evidence: list[Term] = field(repr=False)
    weakest: list[Term] = field(repr=False)
    """The source images of the class that would contribute least. Only the memory head has them."""
    seen: Box = field(repr=False)
    """The part of the image that the model sees, in fractions."""
    scale: Scale = field(default=NO_SCALE, repr=False)
    """The one that the image was read with."""

    nearest: str = field(default="", repr=False)
    """The class that `evidence` is for: `label`, unless that is (unknown)."""

    def save(self, file: str | Path) -> None:
        """Draw it for a paper. The suffix, such as .png or .pdf, chooses the format."""
        draw_explanation(self).savefig(file, dpi=200)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        draw_explanation(self).savefig(buffer, format="png", dpi=90)
        return buffer.getvalue()
