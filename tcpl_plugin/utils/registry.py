"""Parts by name: ours, those that a user's code adds, and those of installed packages."""

import functools
import logging
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from typing import TypeVar

from tcpl_plugin.utils.errors import TcplError

logger = logging.getLogger(__name__)

ENTRY_POINTS = "tcpl_plugin"
Part = TypeVar("Part")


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
        if _defined_as(earlier := self._parts.get(name, part)) != _defined_as(part):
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
