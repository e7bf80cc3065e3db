"""How pages and figures draw a map: the picture is tinted where the map is high."""

import numpy as np

COLOUR = (255, 0, 150)
"""One that few photographs have, and that shows on both black and white."""
AGAINST = (0, 140, 255)
"""For the runner-up. Colour-blind readers can tell it from the first."""
OPACITY = 0.55
"""Where a map is highest."""


def strength(values: np.ndarray, even: float = 0) -> np.ndarray:
    """From 0 at the map's mean to 1 at its peak. A peak under twice the mean gets less, so a flat map gets none."""
    values = values - even / values.size
    mean = float(values.mean())
    return (values - mean).clip(min=0) / max(float(values.max()) - mean, abs(mean), 1e-9)


def sides(contrast: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How strongly each cell speaks for the answer, and for the runner-up: from 0 to 1, on one scale."""
    scaled = contrast / max(float(abs(contrast).max()), 1e-9)
    return scaled.clip(min=0), (-scaled).clip(min=0)
