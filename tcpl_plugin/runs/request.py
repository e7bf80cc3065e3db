"""From what a user asks for to resolved settings, and from those to the images."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tcpl_plugin.backbones.own import name_of
from tcpl_plugin.config import recipes
from tcpl_plugin.config.settings import Config, flattened, several, with_implied
from tcpl_plugin.data.datasets import in_memory, is_path, pieces
from tcpl_plugin.data.domains import Images
from tcpl_plugin.nn.heads import HEADS
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.labels import StoredLabels
from tcpl_plugin.runs.settings import read_recipe
from tcpl_plugin.training.given_labels import Label
from tcpl_plugin.training.task import ROLES, Task, read_task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    config: Config
    objects: dict[str, Images]
    """The data that is in memory, which no configuration can name."""
    parent: Any = None
    """The `Parent` that --from names."""

    @classmethod
    def of(cls, recipe: str | Path | None, settings: dict[str, Any]) -> "Request":
        """Every setting is final after this, and no image has been read."""
        objects = {role: settings[role] for role in ROLES if in_memory(settings.get(role))}
        given = flattened(settings | dict.fromkeys(objects))
        if "backbone" in given:
            given["backbone"] = name_of(given["backbone"])
        name, own = (None, {}) if recipe is None else read_recipe(recipe)
        asked, parent = own | given, None
        heads = {key.partition(".")[0] for key in asked} & set(HEADS)
        head = heads.pop() if len(heads) == 1 else None
        if asked.get("from_run") is not None:
            from tcpl_plugin.runs.parent import Parent  # which `check` need not otherwise wait for

            parent = Parent(asked["from_run"], asked.get("device", "auto"))
            config = parent.config(name, own, given, set(objects))
        else:
            name = name or recipes.DEFAULT_RECIPE
            config = recipes.resolve(
                name, {"head": head} if head and name == recipes.DEFAULT_RECIPE else {}, own, given
            )
        if head not in (None, config.head):
            logger.warning("The head is %s, so the settings of %s are unused. Add --head %s.", config.head, head, head)
        if "labeler" in with_implied(given) and not config.pseudo_labels and "pseudo_labels" not in given:
            logger.warning("The labeler is unused, since this recipe has no pseudo-labels. Add --pseudo-labels on.")
        return cls(config, objects, parent)

    def read(self) -> Task:
        """Runs among the labels give theirs first, and the files and objects are the new round."""
        earlier: dict[str, Label] = {}
        new = []
        for piece in [*several(self.config.labels), *pieces(self.objects.get("labels", []))]:
            if is_path(piece) and (folder := RunFolder(Path(piece))).is_run:
                earlier |= StoredLabels(folder).read()
            else:
                new.append(piece)
        parent = self.parent and self.parent.task(not self.config.sources and "source" not in self.objects)
        return read_task(self.config, parent, earlier, **self.objects | {"labels": new or None})
