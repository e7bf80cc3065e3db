"""What decides a run's weights, so that a run is resumed, or a result reused, only for the very same inputs."""

import hashlib
from pathlib import Path
from typing import Any

from tcpl_plugin.backbones import fingerprint
from tcpl_plugin.backbones.own import GIVEN
from tcpl_plugin.config.settings import DATA_KEYS, Config, flattened
from tcpl_plugin.nn.heads import HEADS
from tcpl_plugin.nn.losses.registry import LOSSES
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.training.task import Task
from tcpl_plugin.utils.errors import TcplError, bulleted

# A run may be resumed on another machine, where these differ. Data, weights and class names are compared by content.
FREE_TO_CHANGE = {*DATA_KEYS, "weights", "class_names", "device", "compile", "image_cache_gib", "report", "trained_by"}


def identity(config: Config, task: Task) -> dict[str, Any]:
    idle = {*HEADS, *LOSSES} - {config.head, *config.alignments}
    settings = flattened(config.model_dump(mode="json", exclude=FREE_TO_CHANGE | idle))
    settings["the earlier run"] = config.from_run and _digest(RunFolder(config.from_run).model)
    settings["the weights file"], settings["the class names"] = _digest(config.weights), _digest(config.class_names)
    for name in ("config.json", "preprocessor_config.json") if config.weights else ():
        settings[f"the weights' {name}"] = _digest(config.weights and config.weights.with_name(name))
    if config.freeze_backbone and config.backbone in GIVEN and not (config.from_run or config.weights):
        settings["the module"] = fingerprint(GIVEN[config.backbone])[:8]  # no checkpoint holds a frozen backbone
    return settings | task.identity()


def _digest(file: Path | None) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:8] if file is not None and file.is_file() else None


def check_unchanged(before: dict[str, Any], now: dict[str, Any], run: Path) -> None:
    shared = before.keys() & now.keys()  # a later version may have more settings
    if changes := sorted(
        f"{key} was {before[key]}, and is now {now[key]}" for key in shared if before[key] != now[key]
    ):
        raise TcplError(f"{run} cannot be resumed with changes. Undo them, or choose another --out:{bulleted(changes)}")
