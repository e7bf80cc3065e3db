"""How pages and figures draw a map: the picture is tinted where the map is high."""

import numpy as np

COLOUR = (255, 0, 150)
"""One that few photographs have, and that shows on both black and white."""
OPACITY = 0.55
"""Where a map is highest."""


def strength(values: np.ndarray) -> np.ndarray:
    """From 0 to 1, in proportion to the values, so that a flat map is not stretched into a pattern."""
    return values.clip(min=0) / max(float(values.max()), 1e-9)
