"""The base of every component's typed settings."""

import math
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

Repeats = PositiveInt | Literal["epoch"]


class Options(BaseModel):
    """Immutable settings. An unknown key is an error; a field's docstring is its `--help` text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def count_of(repeats: Repeats, epochs: float) -> int:
    """How many times something happens in a stretch of a run that is `epochs` long."""
    return math.ceil(epochs) if isinstance(repeats, str) else repeats
