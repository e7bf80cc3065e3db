"""How pages and figures draw a map: the picture is tinted where the map is high."""

import numpy as np

COLOUR = (255, 0, 150)
"""One that few photographs have, and that shows on both black and white."""
OPACITY = 0.55
"""Where a map is highest."""


def strength(values: np.ndarray) -> np.ndarray:
    """From 0 at the map's mean to 1 at its peak. A peak under twice the mean gets less, so a flat map gets none."""
    mean = float(values.mean())
    return (values - mean).clip(min=0) / max(float(values.max()) - mean, abs(mean), 1e-9)
