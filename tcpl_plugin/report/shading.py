"""How pages and figures draw a map: the picture is darkened where the map is low."""

import numpy as np

COLOUR = (8, 12, 40)
OPACITY = 0.8
"""Of the shade, where a map is 0 or less."""


def brightness(values: np.ndarray) -> np.ndarray:
    """From 0 to 1, in proportion to the values, so that a flat map is not stretched into a pattern."""
    return values.clip(min=0) / max(float(values.max()), 1e-9)
