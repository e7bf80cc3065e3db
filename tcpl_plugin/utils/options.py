"""The base of every component's typed settings."""

import math
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import nn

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


def accept_old_names(module: nn.Module, **renamed: str) -> None:
    """Let `module` load a state dictionary in which its parts have the names of an earlier release."""
    module.register_load_state_dict_pre_hook(partial(_rename, renamed))


def _rename(renamed: dict[str, str], module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        old, rest = key.removeprefix(prefix).partition(".")[::2]
        if old in renamed:
            state[f"{prefix}{renamed[old]}.{rest}"] = state.pop(key)
