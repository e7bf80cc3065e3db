"""Recipes: YAML files of settings, and the order in which they override each other."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from tcpl_plugin.backbones.weights import weights_file
from tcpl_plugin.config.public_datasets import PublicDataset
from tcpl_plugin.config.settings import (
    Config,
    build_config,
    check_keys,
    flattened,
    several,
    without_unregistered_losses,
)
from tcpl_plugin.runs.folder import RUN_OUTPUT
from tcpl_plugin.utils.errors import TcplError, damaged, suggestion
from tcpl_plugin.utils.formats import FORMAT, FORMAT_1_DEFAULTS, check_format
from tcpl_plugin.utils.signatures import CONFIG_HEADING

logger = logging.getLogger(__name__)

DEFAULT_RECIPE = "tcpl"
LARGEST_RECIPE_BYTES = 2**16
_IN_EVERY_RUN = {"source", "target", "backbone", "augment.cutout", "committee.views", "mcc.temperature"}
_FOLDER = Path(__file__).parent
_FORMAT_1 = yaml.safe_load((_FOLDER / "_format-1.yaml").read_bytes())


def recipe_names() -> list[str]:
    return sorted(file.stem for file in _FOLDER.glob("[!_]*.yaml"))


def _own_file(recipe: str | Path) -> Path | None:
    file = Path(recipe).expanduser()
    return file if recipe not in recipe_names() and file.is_file() else None


def format_of(file: Path) -> int:
    return _read(file, finished=True).get("format", 1)


def stated(recipe: str | Path) -> dict[str, Any]:
    """What a user's recipe file says itself. Nothing, for a shipped recipe."""
    return _read(file) if (file := _own_file(recipe)) else {}


def resolve(recipe: str | Path, overrides: dict[str, Any], finished: bool = False, version: int = FORMAT) -> Config:
    """From weakest to strongest: shipped recipe, dataset, frozen schedule, the user's file, `overrides`.

    Whatever these leave open is as it was in the file's format, or else in `version`.
    """
    own: dict[str, Any] = {}
    if file := _own_file(recipe):
        own = _read(file, finished)
        recipe = str(own.pop("extends", DEFAULT_RECIPE))
        version = own.pop("format", None) or _undeclared(file, {*own, recipe}, version)
    if recipe not in recipe_names():
        raise TcplError(
            f"'{recipe}' is neither a recipe file nor one of {', '.join(recipe_names())}."
            f"{suggestion(str(recipe), recipe_names())}"
        )
    shipped, own = _read(_FOLDER / f"{recipe}.yaml"), _overridden(own, flattened(overrides))
    if min(version, shipped.pop("format", FORMAT)) == 1:
        shipped = FORMAT_1_DEFAULTS | shipped | flattened(_FORMAT_1.get(recipe, {}))
    given = build_config(_overridden(shipped, own))
    dataset = None if given.dataset is None else PublicDataset.named(given.dataset)
    if dataset is not None:
        shipped |= dataset.settings(str(recipe))
    if given.freeze_backbone:
        shipped |= _read(_FOLDER / "_frozen.yaml")
    return build_config(_overridden(shipped, own) | _absolute_paths(given, dataset))


def _overridden(weaker: dict[str, Any], stronger: dict[str, Any]) -> dict[str, Any]:
    """`tune` says all that `freeze_backbone` does, so it overrides that too."""
    outdated = "freeze_backbone" if stronger.get("tune") else None
    return {key: value for key, value in weaker.items() if key != outdated} | stronger


def _undeclared(file: Path, words: set[str], version: int) -> int:
    """Release 0.1 asked for no `format` line, so a recipe without one is its own, unless it says something newer."""
    if words & set(_FORMAT_1["later"]):
        return version
    logger.warning(
        "%s has no `format` line, so it keeps the defaults of release 0.1, whose pseudo-labels assume even classes. "
        "Add `format: %d` for today's, or `format: 1` to keep those.",
        *(file, FORMAT),
    )
    return 1


def stored(file: Path) -> Config:
    """A run's own settings. A file that was cut short may still be a valid recipe, but of another run."""
    if not file.is_file() or not file.read_bytes().endswith(b"\n") or not _read(file, True).keys() >= _IN_EVERY_RUN:
        raise damaged(file)
    try:
        return resolve(file, {}, finished=True)
    except TcplError as error:
        raise TcplError(f"{file} cannot be used. {error}") from error


def save(config: Config, file: Path) -> None:
    settings = {"format": FORMAT, **config.model_dump(mode="json", exclude=config.unused_parts)}
    RUN_OUTPUT.write_text(file, f"{CONFIG_HEADING}\n{yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)}")


def _absolute_paths(config: Config, dataset: PublicDataset | None) -> dict[str, Any]:
    def absolute(path: Path | None) -> Path | None:
        return path and Path(os.path.abspath(path.expanduser()))

    def domain(name: Path | None, split: str = "train") -> Path | None:
        if dataset is None or name is None:
            return absolute(name) if split == "train" else None
        return absolute(dataset.locate(name, absolute(config.data_root), split))

    def one_or_several(paths: Iterable[Path | None]) -> Any:
        return found[0] if len(found := tuple(paths)) == 1 else found or None

    targets = several(config.target)
    return {
        "source": one_or_several(map(domain, config.sources)),
        "target": one_or_several(map(domain, targets)),
        "labels": one_or_several(map(absolute, several(config.labels))),
        "from_run": absolute(config.from_run),
        "test": absolute(config.test) or (domain(targets[0], "test") if len(targets) == 1 else None),
        "data_root": absolute(config.data_root),
        "class_names": absolute(config.class_names),
        "weights": absolute(config.weights and weights_file(config.weights.expanduser())),
    }


class _RecipeLoader(yaml.SafeLoader):
    """Refuses a key given twice, of which YAML would silently keep the last, and aliases, which can blow up."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in names[:position]:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def fetch_alias(self) -> None:
        raise yaml.MarkedYAMLError(problem="aliases are not read; write the value out", problem_mark=self.get_mark())


def _read(file: Path, finished: bool = False) -> dict[str, Any]:
    if file.stat().st_size > LARGEST_RECIPE_BYTES:
        raise TcplError(f"{file} is larger than {LARGEST_RECIPE_BYTES // 1024} KiB, so it cannot be a recipe.")
    try:
        with file.open("rb") as stream:
            document = yaml.load(stream, _RecipeLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise TcplError(f"{file} is not valid YAML: {error}") from error
    if not isinstance(document, dict):
        raise TcplError(f"{file} must hold `key: value` lines, such as `steps: 1000`.")
    check_format(document.get("format", FORMAT), file)
    settings = flattened(document)
    settings = without_unregistered_losses(settings) if finished else settings
    check_keys({key: value for key, value in settings.items() if key not in ("extends", "format")}, str(file))
    return settings
