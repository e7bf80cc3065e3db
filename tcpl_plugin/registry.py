"""Parts by name: ours, those that a user's code adds, and those of installed packages."""

import functools
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from typing import TypeVar

from tcpl_plugin.errors import TcplError

ENTRY_POINTS = "tcpl_plugin"
Part = TypeVar("Part")


@functools.cache
def _import_installed() -> None:
    """An entry point names a module, which registers its parts as it is imported."""
    for entry in entry_points(group=ENTRY_POINTS):
        entry.load()


class Registry(Mapping[str, Part]):
    def __init__(self, **built_in: Part) -> None:
        self._parts, self.built_in = dict(built_in), frozenset(built_in)

    def add(self, name: str, part: Part) -> None:
        if name in self.built_in:
            raise TcplError(f"'{name}' is one of tcpl's own names. Register your part under another.")
        self._parts[name] = part

    def __getitem__(self, name: str) -> Part:
        _import_installed()
        return self._parts[name]

    def __iter__(self) -> Iterator[str]:
        _import_installed()
        return iter(self._parts)

    def __len__(self) -> int:
        return len(list(iter(self)))
