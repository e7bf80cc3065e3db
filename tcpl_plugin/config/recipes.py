"""Recipes: YAML files of settings, those of the public datasets, and the order in which they override each other."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any

import yaml

from tcpl_plugin.backbones.weights import backbone_named_by, weights_file
from tcpl_plugin.config.settings import Config, build_config, flattened, several, with_implied
from tcpl_plugin.utils.errors import TcplError, suggestion

_PACKAGE = Path(__file__).parents[1]
FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
"""A wheel has the repository's `recipes` inside the package."""
_DATASETS = FOLDER / "datasets"

DEFAULT_RECIPE = "nearest-examples"
LARGEST_RECIPE_BYTES = 2**16


@dataclass(frozen=True)
class PublicDataset:
    name: str
    _contents: dict[str, Any]

    @classmethod
    def named(cls, name: str) -> "PublicDataset":
        known = sorted(file.stem for file in _DATASETS.glob("*.yaml"))
        if name not in known:
            raise TcplError(f"--dataset is one of {', '.join(known)}, not '{name}'.{suggestion(name, known)}")
        return cls(name, yaml.safe_load((_DATASETS / f"{name}.yaml").read_bytes()))

    @property
    def tasks(self) -> list[str]:
        """As SOURCE:TARGET."""
        return self._contents.get("tasks") or [":".join(pair) for pair in permutations(self._contents["domains"], 2)]

    def settings(self, recipe: str) -> dict[str, Any]:
        return flattened(self._contents["all"]) | flattened(self._contents.get(recipe, {}))

    def locate(self, domain: Path, root: Path | None, split: str = "train") -> Path | None:
        """A letter's image list or folder under `root`. Any other name is a path already, and has no test split."""
        domains = self._contents["domains"]
        if str(domain) not in domains:
            if len(domain.parts) == 1 and not domain.exists():
                raise TcplError(f"The domains of {self.name} are {', '.join(domains)}, not '{domain}'.")
            return domain if split == "train" else None
        if root is None:
            raise TcplError(f"Say where {self.name} lies, with --data-root.")
        name = domains[str(domain)]
        split_list, whole_list = (root / "image_list" / f"{stem}.txt" for stem in (f"{name}_{split}", name))
        if split != "train":
            return split_list if split_list.exists() else None
        places = [split_list, whole_list, root / name, root / name.replace("_", " ")]
        found = next((place for place in places if place.exists()), None)
        if found is None:
            raise TcplError(
                f"{root} has neither {whole_list.relative_to(root)} nor a folder {name}. Check --data-root."
            )
        return found


def recipe_names() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("[!_]*.yaml"))


def shipped(name: str) -> dict[str, Any]:
    """What one of our recipes says, by dotted keys."""
    if name not in recipe_names():
        known = recipe_names()
        raise TcplError(f"'{name}' is neither a recipe file nor one of {', '.join(known)}.{suggestion(name, known)}")
    return read_yaml(FOLDER / f"{name}.yaml")


def resolve(name: str, *overrides: dict[str, Any]) -> Config:
    """From weakest to strongest: the shipped recipe, the dataset's settings, the frozen schedule, each override."""
    layers, overrides = [shipped(name)], tuple(map(flattened, overrides))
    given = _merged(*layers, *overrides)
    dataset = None if given.dataset is None else PublicDataset.named(given.dataset)
    if dataset is not None:
        layers.append(dataset.settings(name))
    if given.freeze_backbone:
        layers.append(read_yaml(FOLDER / "_frozen.yaml"))
    if given.weights is not None and not any("backbone" in layer for layer in overrides):
        named = backbone_named_by(given.weights.expanduser())
        layers.append({"backbone": named} if named else {})
    return _merged(*layers, *overrides, _absolute_paths(given, dataset))


def _merged(*layers: dict[str, Any]) -> Config:
    return build_config({key: value for layer in layers for key, value in with_implied(layer).items()})


def _absolute_paths(config: Config, dataset: PublicDataset | None) -> dict[str, Any]:
    def absolute(path: Path | None) -> Path | None:
        return path and Path(os.path.abspath(path.expanduser()))

    def domain(name: Path | None, split: str = "train") -> Path | None:
        if dataset is None or name is None:
            return absolute(name) if split == "train" else None
        return absolute(dataset.locate(name, absolute(config.data_root), split))

    def one_or_several(paths: Iterable[Path | None]) -> Any:
        found = tuple(paths)
        return found[0] if len(found) == 1 else found or None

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


def read_yaml(file: Path) -> dict[str, Any]:
    """A recipe file's dotted keys and values, unchecked."""
    if file.stat().st_size > LARGEST_RECIPE_BYTES:
        raise TcplError(f"{file} is larger than {LARGEST_RECIPE_BYTES // 1024} KiB, so it cannot be a recipe.")
    try:
        with file.open("rb") as stream:
            document = yaml.load(stream, _RecipeLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise TcplError(f"{file} is not valid YAML: {error}") from error
    if not isinstance(document, dict):
        raise TcplError(f"{file} must hold `key: value` lines, such as `steps: 1000`.")
    return flattened(document)
