"""What lets settings name a part: its typed options, and the registry that holds it."""

import functools
import logging
import math
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from tcpl_plugin.utils.errors import TcplError, bulleted, suggestion

logger = logging.getLogger(__name__)

Repeats = PositiveInt | Literal["epoch"]

ENTRY_POINTS = "tcpl_plugin"
Part = TypeVar("Part")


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


@functools.cache
def _import_installed() -> None:
    """An entry point names a module, which registers its parts as it is imported."""
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:  # someone else's code, which must not stop commands that have no use for it
            logger.warning("The parts in %s are left out, since importing it failed: %r", entry.value, error)


def _defined_as(part: object) -> tuple[object, object]:
    return getattr(part, "__module__", None), getattr(part, "__qualname__", part)


class Registry(Mapping[str, Part]):
    def __init__(self, **built_in: Part) -> None:
        self._parts, self.built_in = dict(built_in), frozenset(built_in)

    def add(self, name: str, part: Part) -> None:
        if name in self.built_in:
            raise TcplError(f"'{name}' is one of tcpl's own names. Register your part under another.")
        # A notebook's cell that is run again defines the same part anew.
        earlier = self._parts.get(name, part)
        if _defined_as(earlier) != _defined_as(part):
            raise TcplError(f"The name '{name}' is taken by {earlier!r}. Register your part under another.")
        self._parts[name] = part

    def holds(self, name: str) -> bool:
        """Unlike `in`, it imports no installed package, which may be the one that is asking."""
        return name in self._parts

    def __getitem__(self, name: str) -> Part:
        _import_installed()
        return self._parts[name]

    def __iter__(self) -> Iterator[str]:
        _import_installed()
        return iter(self._parts)

    def __len__(self) -> int:
        return len(list(iter(self)))
