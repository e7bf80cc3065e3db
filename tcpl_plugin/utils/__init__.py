"""What every folder needs: devices, ranks, errors, progress and safe writing."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

FORMAT = 4
"""The version of all that is stored. `runs.migrate` brings older files up to it."""


def lazy_names(package: str, module_of: dict[str, str]) -> Callable[[str], Any]:
    """The package's `__getattr__`. `module_of` gives each name's module within it."""

    def find(name: str) -> Any:
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_module(f"{package}.{module_of[name]}")
        return module if name == module_of[name] else getattr(module, name)

    return find
