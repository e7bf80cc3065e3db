"""How the images of a labelled file were drawn, which decides what their labels can measure.

Our files say so in the column `drawn`. A row keeps its place in the draw, so a spreadsheet may sort or join them.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tcpl_plugin.data.domains import CORRECTED, Domain

RANDOM = "random"
CHOSEN = "chosen"
"""For images that `suggest` picked, to teach the model."""
_CELL = re.compile(r"(random|changed in [0-9a-f]{8}) no\. (\d+)")


class Draw(NamedTuple):
    """Marks (N,) on a labelled domain's images."""

    random: np.ndarray
    """Drawn at random from all images. They measure accuracy, and the gain over the baseline."""
    changed: np.ndarray
    """Drawn at random from the answers that this run changed. They measure only the gain."""
    plain: np.ndarray
    """The file does not say how they were drawn. If all of them are labelled, they count as `random` too."""


def changed_pool(digests: Iterable[str]) -> str:
    """Names a set of changed answers, so that a sample of them is not taken for one of another run's."""
    return f"changed in {hashlib.sha256(' '.join(sorted(digests)).encode()).hexdigest()[:8]}"


def cells(pool: str, count: int) -> list[str]:
    """The column `drawn`, for a sample of `RANDOM` or of a `changed_pool`."""
    return [f"{pool} no. {place}" for place in range(1, count + 1)]


def read_draw(domain: Domain, changed: Iterable[str] = ()) -> Draw:
    """`changed` holds the digests of the answers that the run changed.

    The rows after the last one with a label were not reached, and are no part of a sample.
    """
    column = domain.drawn or [""] * len(domain)
    found = [_CELL.fullmatch(cell) for cell in column]
    places = np.array([int(match[2]) if match else 0 for match in found])
    plain = (places == 0) & np.array([cell not in (CHOSEN, CORRECTED) for cell in column])
    labelled = np.array([name is not None for name in domain.names])

    def reached(pool: str) -> np.ndarray:
        members = np.array([bool(match and match[1] == pool) for match in found])
        return members & (places <= places[members & labelled].max(initial=0))

    return Draw(reached(RANDOM) | (plain & labelled[plain].all()), reached(changed_pool(changed)), plain)
