"""The benchmarks of the papers' tables: tllib's letters for their domains, and each recipe's settings on them."""

from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any

import yaml

from tcpl_plugin.config.settings import flattened
from tcpl_plugin.utils.errors import TcplError, suggestion

_FOLDER = Path(__file__).parent / "recipes" / "datasets"


@dataclass(frozen=True)
class PublicDataset:
    name: str
    _contents: dict[str, Any]

    @classmethod
    def named(cls, name: str) -> "PublicDataset":
        known = sorted(file.stem for file in _FOLDER.glob("*.yaml"))
        if name not in known:
            raise TcplError(f"--dataset is one of {', '.join(known)}, not '{name}'.{suggestion(name, known)}")
        return cls(name, yaml.safe_load((_FOLDER / f"{name}.yaml").read_bytes()))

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
        if (found := next((place for place in places if place.exists()), None)) is None:
            raise TcplError(
                f"{root} has neither {whole_list.relative_to(root)} nor a folder {name}. Check --data-root."
            )
        return found
