"""Settings in files: a user's recipe, and a run's config.yaml."""

from pathlib import Path
from typing import Any

import yaml

from tcpl_plugin.config import recipes
from tcpl_plugin.config.settings import Config, check_keys, without_unregistered_teachers
from tcpl_plugin.runs.folder import CONFIG_HEADING, RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.migrate import migrate
from tcpl_plugin.utils.errors import TcplError, damaged
from tcpl_plugin.utils.formats import FORMAT

_IN_EVERY_RUN = {"source", "target", "backbone", "augment.cutout", "committee.views", "mcc.temperature"}


def read_recipe(recipe: str | Path, finished: bool = False) -> tuple[str, dict[str, Any]]:
    """The shipped recipe that a name or a file stands on, and what the file itself says.

    The settings of a `finished` run may name losses and labelers that are not registered here.
    """
    file = Path(recipe).expanduser()
    if recipe in recipes.recipe_names() or not file.is_file():
        return str(recipe), {}
    own = migrate("recipe", {"format": FORMAT} | recipes.read_yaml(file), file, quietly=finished)
    del own["format"]
    name, folder = str(own.pop("extends", recipes.DEFAULT_RECIPE)), RunFolder(file.parent)
    own = without_unregistered_teachers(own) if finished else own
    if file == folder.config and folder.labels.is_file() and isinstance(place := own.get("labels"), str):
        own["labels"] = place if Path(place).is_file() else folder.path  # the run may have moved
    check_keys(own, str(file))
    return name, own


def resolve(recipe: str | Path, overrides: dict[str, Any]) -> Config:
    """The settings of a shipped recipe or of a recipe file, changed by `overrides`."""
    return recipes.resolve(*read_recipe(recipe), overrides)


def stored(file: Path) -> Config:
    """A run's own settings. A file that was cut short may still be a valid recipe, but of another run."""
    if not file.is_file() or not file.read_bytes().endswith(b"\n"):
        raise damaged(file)
    name, own = read_recipe(file, finished=True)
    if not own.keys() >= _IN_EVERY_RUN:
        raise damaged(file)
    try:
        return recipes.resolve(name, own)
    except TcplError as error:
        raise TcplError(f"{file} cannot be used. {error}") from error


def save(config: Config, file: Path) -> None:
    settings = {"format": FORMAT, **config.model_dump(mode="json", exclude=config.unused_parts)}
    RUN_OUTPUT.write_text(file, f"{CONFIG_HEADING}\n{yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)}")
