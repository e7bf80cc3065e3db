"""The base of every component's typed settings."""

import math
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

Repeats = PositiveInt | Literal["epoch"]


class Options(BaseModel):
    """A part's settings. An unknown key is an error; a field's docstring is its `--help` text.

    Example:
        class EntropyOptions(tcpl_plugin.Options):
            trade_off: float = 0.1  # the weight of a loss
            temperature: float = 2

        Entropy.options_type = EntropyOptions
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def count_of(repeats: Repeats, epochs: float) -> int:
    """How many times something happens in a stretch of a run that is `epochs` long."""
    return math.ceil(epochs) if isinstance(repeats, str) else repeats
