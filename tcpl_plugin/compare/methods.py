"""The rows of a comparison: how they are written on the command line, and what a table calls them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tcpl_plugin.compare.zero_shot import ZERO_SHOT
from tcpl_plugin.config import recipes
from tcpl_plugin.nn.heads import HEADS
from tcpl_plugin.nn.losses.registry import LOSSES
from tcpl_plugin.utils.errors import TcplError, suggestion

BASELINE = "source-only"
_CATALOGUE = yaml.safe_load((Path(recipes.__file__).parent / "_comparisons.yaml").read_bytes())
GROUPS: dict[str, list[str]] = _CATALOGUE["groups"]
TITLES: dict[str, str] = _CATALOGUE["titles"]


@dataclass(frozen=True)
class Method:
    """Written as parts joined by +: a recipe or a script, a head, an alignment, `pl`, and KEY=VALUE settings."""

    name: str
    title: str
    """As a paper would name it."""
    recipe: str = BASELINE
    script: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    is_zero_shot: bool = False

    @classmethod
    def parse(cls, text: str) -> "Method":
        names, titles, losses, start, settings = [], [], list[str](), dict[str, Any](), dict[str, Any]()
        for part in text.split("+"):
            key, is_setting, value = part.partition("=")
            title = TITLES.get(part, part)
            if is_setting:
                settings[key.replace("-", "_")] = value.split(",") if "," in value or key.endswith("sizes") else value
            elif not start and part in recipes.recipe_names():
                start = {"recipe": part}
                losses += [part] * (part in LOSSES)  # so that cdan+mcc has both
            elif not start and part == ZERO_SHOT:
                start = {"is_zero_shot": True}
            elif not start and (file := Path(part).expanduser()).is_file():
                if file.suffix == ".py":  # tllib's dann.py takes the steps and the batch of the recipe `dann`
                    recipe = file.stem if file.stem in recipes.recipe_names() else BASELINE
                    start, part = {"script": file.absolute(), "recipe": recipe}, file.name
                else:
                    start, part = {"recipe": str(file)}, file.stem
                title = file.name
            elif part in HEADS:
                settings["head"], title = part, f"{part} head"
            elif part in ("none", *LOSSES):
                settings["alignment"] = (*losses, part) if losses else part
                losses.append(part)
            elif part == "pl":
                settings["pseudo_labels"] = True
            else:
                known = [*recipes.recipe_names(), *HEADS, *LOSSES, *GROUPS, ZERO_SHOT]
                raise TcplError(
                    f"In the method '{text}', '{part}' is not a recipe, an existing script, a head, an alignment, "
                    f"'pl' or KEY=VALUE.{suggestion(part, known)}"
                )
            names.append(part)
            titles.append(title)
        if settings.get("labeler", "auto") != "auto":  # then `pl` is not our labeler
            titles = [title for title in titles if title != TITLES["pl"]]
        return cls("+".join(names), ", ".join(titles), **start, settings=settings)


def parse_methods(texts: Sequence[str]) -> list[Method]:
    """Each of `texts` is a method or the name of a group."""
    members = [member for text in texts for member in GROUPS.get(text, [text])]
    methods = [Method.parse(member) for member in dict.fromkeys(members)]
    if len({method.name for method in methods}) < len(methods):
        raise TcplError("Two of the methods have the same name. Rename one of their files.")
    return methods
