"""Settings in files: a user's recipe, and a run's config.yaml."""

from pathlib import Path
from typing import Any

import yaml

from tcpl_plugin.config import recipes
from tcpl_plugin.config.settings import Config, build_config, check_keys
from tcpl_plugin.labelers.proposal import AUTO, LABELERS
from tcpl_plugin.nn.heads import HEADS
from tcpl_plugin.nn.losses.registry import LOSSES
from tcpl_plugin.runs.folder import CONFIG_HEADING, RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.migrate import migrate
from tcpl_plugin.utils.errors import TcplError, damaged
from tcpl_plugin.utils.formats import FORMAT


def read_recipe(recipe: str | Path) -> tuple[str, dict[str, Any]]:
    """The shipped recipe that a name or a file stands on, and what the file itself says."""
    file = Path(recipe).expanduser()
    if recipe in recipes.recipe_names() or not file.is_file():
        return str(recipe), {}
    name, own = _read(file)
    check_keys(own, str(file))
    return name, {key: value for key, value in own.items() if not key.startswith("trained_by.")}


def resolve(recipe: str | Path, overrides: dict[str, Any]) -> Config:
    """The settings of a shipped recipe or of a recipe file, changed by `overrides`."""
    return recipes.resolve(*read_recipe(recipe), overrides)


def stored(file: Path) -> Config:
    """A run's own settings, without the losses and the labeler that trained it if those are not registered here."""
    # A file that was cut short may still be a valid recipe, but of another run.
    if not file.is_file() or not file.read_bytes().endswith(b"\n"):
        raise damaged(file)
    own = _read(file, quietly=True)[1]
    if not ("trained_by.task" in own or own.keys() >= {"alignment", "mcc.temperature"}):  # which are written late
        raise damaged(file)
    named = alignment if isinstance(alignment := own.get("alignment", "none"), list) else [alignment]
    if absent := [name for name in named if name not in ("none", *LOSSES)]:
        own = {key: value for key, value in own.items() if key.partition(".")[0] not in absent}
        own["alignment"] = [name for name in named if name not in absent]
    if own.get("committee.proposer") not in ("model", *LABELERS):
        own.pop("committee.proposer", None)
    try:
        return build_config(own if own.get("labeler") in LABELERS else own | {"labeler": AUTO})
    except TcplError as error:
        raise TcplError(f"{file} cannot be used. {error}") from error


def save(config: Config, folder: RunFolder) -> None:
    """A run needs no part of a user's that it does not use, and its labels are those that it holds."""
    unused = {*HEADS, *LOSSES} - {*HEADS.built_in, *LOSSES.built_in, config.head, *config.alignments}
    is_of_a_loop = config.trained_by.script is not None
    settings = {"format": FORMAT, **config.model_dump(mode="json", exclude=unused, exclude_unset=is_of_a_loop)}
    trained_by = settings.pop("trained_by")
    if folder.labels.exists():
        settings["labels"] = str(folder.path.absolute())
    if is_of_a_loop:
        settings["trained_by"] = trained_by
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    RUN_OUTPUT.write_text(folder.config, f"{CONFIG_HEADING}\n{text}")


def _read(file: Path, quietly: bool = False) -> tuple[str, dict[str, Any]]:
    own, folder = migrate("recipe", {"format": FORMAT} | recipes.read_yaml(file), file, quietly), RunFolder(file.parent)
    del own["format"]
    names_a_run = isinstance(place := own.get("labels"), str) and (
        RunFolder(Path(place)).is_run or not Path(place).exists()
    )
    if file == folder.config and folder.labels.is_file() and names_a_run:
        own["labels"] = folder.path.absolute()  # it may have been moved or copied
    return str(own.pop("extends", recipes.DEFAULT_RECIPE)), own
