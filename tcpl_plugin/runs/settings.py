"""Settings in files, and the check that a run is resumed, or a result reused, only for the very same inputs."""

import hashlib
from pathlib import Path
from typing import Any

import yaml

from tcpl_plugin.backbones import fingerprint
from tcpl_plugin.backbones.own import GIVEN
from tcpl_plugin.config import recipes
from tcpl_plugin.config.settings import DATA_KEYS, Config, build_config, check_keys, flattened
from tcpl_plugin.labelers.proposal import AUTO, LABELERS
from tcpl_plugin.nn.registry import HEADS, LOSSES
from tcpl_plugin.runs.folder import CONFIG_HEADING, RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.migrate import migrate
from tcpl_plugin.training.task import Task
from tcpl_plugin.utils import FORMAT
from tcpl_plugin.utils.errors import TcplError, bulleted, damaged

# A run may be resumed on another machine, where these differ. Data, weights and class names are compared by content.
FREE_TO_CHANGE = {*DATA_KEYS, "weights", "class_names", "device", "compile", "image_cache_gib", "report", "trained_by"}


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
    alignment = own.get("alignment", "none")
    named = alignment if isinstance(alignment, list) else [alignment]
    absent = [name for name in named if name not in ("none", *LOSSES)]
    if absent:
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
    own = migrate("recipe", {"format": FORMAT} | recipes.read_yaml(file), file, quietly)
    folder = RunFolder(file.parent)
    del own["format"]
    place = own.get("labels")
    names_a_run = isinstance(place, str) and (RunFolder(Path(place)).is_run or not Path(place).exists())
    if file == folder.config and folder.labels.is_file() and names_a_run:
        own["labels"] = folder.path.absolute()  # it may have been moved or copied
    return str(own.pop("extends", recipes.DEFAULT_RECIPE)), own


def identity(config: Config, task: Task) -> dict[str, Any]:
    idle = {*HEADS, *LOSSES} - {config.head, *config.alignments}
    settings = flattened(config.model_dump(mode="json", exclude=FREE_TO_CHANGE | idle))
    settings["the earlier run"] = config.from_run and _digest(RunFolder(config.from_run).model)
    settings["the weights file"] = _digest(config.weights)
    settings["the class names"] = _digest(config.class_names)
    for name in ("config.json", "preprocessor_config.json") if config.weights else ():
        settings[f"the weights' {name}"] = _digest(config.weights and config.weights.with_name(name))
    if config.freeze_backbone and config.backbone in GIVEN and not (config.from_run or config.weights):
        settings["the module"] = fingerprint(GIVEN[config.backbone])[:8]  # no checkpoint holds a frozen backbone
    return settings | task.identity()


def _digest(file: Path | None) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:8] if file is not None and file.is_file() else None


def check_unchanged(before: dict[str, Any], now: dict[str, Any], run: Path) -> None:
    shared = before.keys() & now.keys()  # a later version may have more settings
    changes = sorted(f"{key} was {before[key]}, and is now {now[key]}" for key in shared if before[key] != now[key])
    if changes:
        raise TcplError(f"{run} cannot be resumed with changes. Undo them, or choose another --out:{bulleted(changes)}")
