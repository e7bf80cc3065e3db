"""The base of every component's typed settings."""

import math
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from tcpl_plugin.utils.errors import TcplError, bulleted, suggestion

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


Kind = TypeVar("Kind", bound=Options)


def checked_options(kind: type[Kind], values: dict[str, Any], section: str) -> Kind:
    """`kind(**values)`, with a message that names each fault by its recipe key in `section`."""
    try:
        return kind(**values)
    except ValidationError as error:
        known, faults = [f"{section}.{name}" for name in kind.model_fields], []
        for fault in error.errors():
            key = f"{section}.{fault['loc'][0]}"
            reason = f"{fault['msg']}." if key in known else f"There is no such option.{suggestion(key, known)}"
            faults.append(f"{key}: {reason}")
        raise TcplError(f"Some options cannot be used:{bulleted(faults)}") from error


def count_of(repeats: Repeats, epochs: float) -> int:
    """How many times something happens in a stretch of a run that is `epochs` long."""
    return math.ceil(epochs) if isinstance(repeats, str) else repeats
