"""Recipes: YAML files of settings, and the order in which they override each other."""

import os
from pathlib import Path
from typing import Any

import yaml

from tcpl_plugin.backbones.weights import weights_file
from tcpl_plugin.config import Config, build_config, check_keys, flattened, without_unregistered_losses
from tcpl_plugin.engine.run_folder import FORMAT, RUN_OUTPUT, check_format
from tcpl_plugin.errors import TcplError, damaged, suggestion
from tcpl_plugin.recipes.public_datasets import PublicDataset
from tcpl_plugin.signatures import CONFIG_HEADING

DEFAULT_RECIPE = "tcpl"
LARGEST_RECIPE_BYTES = 2**16
_IN_EVERY_RUN = {"source", "target", "backbone", "augment.cutout", "committee.views", "mcc.temperature"}
_FOLDER = Path(__file__).parent


def recipe_names() -> list[str]:
    return sorted(file.stem for file in _FOLDER.glob("[!_]*.yaml"))


def resolve(recipe: str | Path, overrides: dict[str, Any], finished: bool = False) -> Config:
    """From weakest to strongest: shipped recipe, dataset, frozen schedule, the user's file, `overrides`."""
    own: dict[str, Any] = {}
    if recipe not in recipe_names() and Path(recipe).expanduser().is_file():
        own = _read(Path(recipe).expanduser(), finished)
        recipe = str(own.pop("extends", DEFAULT_RECIPE))
    if recipe not in recipe_names():
        raise TcplError(
            f"'{recipe}' is neither a recipe file nor one of {', '.join(recipe_names())}."
            f"{suggestion(str(recipe), recipe_names())}"
        )
    shipped, own = _read(_FOLDER / f"{recipe}.yaml"), own | flattened(overrides)
    given = build_config(shipped | own)
    dataset = None if given.dataset is None else PublicDataset.named(given.dataset)
    if dataset is not None:
        shipped |= dataset.settings(str(recipe))
    if given.freeze_backbone:
        shipped |= _read(_FOLDER / "_frozen.yaml")
    return build_config(shipped | own | _absolute_paths(given, dataset))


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

    sources = tuple(map(domain, config.sources))
    return {
        "source": sources[0] if len(sources) == 1 else sources or None,
        "target": domain(config.target),
        "test": absolute(config.test) or domain(config.target, "test"),
        "data_root": absolute(config.data_root),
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
    check_format(document.pop("format", FORMAT), file)
    settings = flattened(document)
    settings = without_unregistered_losses(settings) if finished else settings
    check_keys({key: value for key, value in settings.items() if key != "extends"}, str(file))
    return settings
