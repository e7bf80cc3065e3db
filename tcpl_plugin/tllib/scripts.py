"""Which of tllib's scripts can take our classifiers, our settings in them, and their flags as our settings."""

import inspect
import re
import subprocess
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tcpl_plugin.config.settings import READING_KEYS, Config, build_config, flattened, several
from tcpl_plugin.nn.registry import HEADS, LOSSES
from tcpl_plugin.runs.settings import resolve
from tcpl_plugin.utils.errors import TcplError

CLASSIFIER_NAMES = ("ImageClassifier", "Classifier")
STAND_INS = {f"tllib.alignment.{name}" for name in ("dann", "cdan", "dan", "jan", "bsp", "mdd")}
"""The modules whose classifier we can stand in for."""
STAND_INS |= {"tllib.normalization.afn", "tllib.reweight.iwan", "tllib.self_training.mcc", "tllib.modules.classifier"}

SELF_TRAINING = ("labeler", "class_shares", "pseudo_label_view", "committee", "tsallis", "augment")
WITH_A_HEAD = ("unknown", "calibrate", "image_cache_gib")
IN_ATTACH = (*WITH_A_HEAD, "pseudo_label_view", "report")

LOSS_CLASSES = {
    "dann": "DomainAdversarialLoss",
    "cdan": "ConditionalDomainAdversarialLoss",
    "mdd": "MarginDisparityDiscrepancy",
    "mcc": "MinimumClassConfusionLoss",
}
_SETTING_OF_FLAG = {
    "batch_size": "batch_size",
    "seed": "seed",
    "lr": "optimizer.lr",
    "lr_gamma": "optimizer.gamma",
    "lr_decay": "optimizer.power",
}
_LOSS_OPTION_OF_FLAG = {
    "dann": {"trade_off": "trade_off"},
    "cdan": {"trade_off": "trade_off", "entropy": "entropy_weights", "randomized": "randomized"},
    "mdd": {"trade_off": "trade_off", "margin": "margin", "bottleneck_dim": "hidden"},
    "mcc": {"trade_off": "trade_off", "temperature": "temperature"},
}


def refusal(script_name: str, reason: str) -> TcplError:
    return TcplError(
        f"{script_name} cannot take our options: {reason}. These can: dann.py, cdan.py, mdd.py, erm.py, dan.py, "
        "jan.py, afn.py, bsp.py, mcc.py, pada.py, iwan.py and copies of them. With no options, a script runs as it is."
    )


def obstacle(names: dict[str, Any]) -> str | None:
    """Why a script that defines these names cannot take our classifiers, if there is a reason."""
    get_dataset = getattr(names.get("utils"), "get_dataset", None)
    if get_dataset is None or "train_target_transform" not in inspect.signature(get_dataset).parameters:
        return "it does not read a source and a target as tllib's image classification scripts do"
    if getattr(names.get("ImageClassifier", names.get("Classifier")), "__module__", "") not in STAND_INS:
        return "it does not train one of tllib's plain ImageClassifiers"
    return None if {"main", "ForeverDataIterator"} <= names.keys() else "it lacks main or ForeverDataIterator"


def is_launcher_setting(key: str) -> bool:
    general = ("head", "pseudo_labels", "alignment", "weights", "precision", "report", *READING_KEYS)
    return _section(key) in (*general, *WITH_A_HEAD, *SELF_TRAINING, *HEADS, *LOSSES)


def script_config(settings: dict[str, Any]) -> Config:
    """A script has a linear head and no pseudo-labels, unless the settings say more. Naming a labeler does."""
    return build_config({"head": "linear", "pseudo_labels": "labeler" in settings} | settings)


def swaps_classifier(settings: dict[str, Any]) -> bool:
    config = script_config(settings)
    return "head" in settings or config.pseudo_labels or bool(config.alignments)


def launcher_settings(flags: dict[str, Any], recipe: str | None, own_alignments: list[str]) -> dict[str, Any]:
    """The flags, over the recipe's method. A flag that would have no effect is refused."""
    settings = flags if recipe is None else _method_of(resolve(recipe, flags), own_alignments) | flags
    unused = _switches_that_are_off(settings)
    for key in flags:
        switch = unused.get(_section(key))
        if switch:
            raise TcplError(f"--{key.replace('_', '-')} has no effect without {switch}.")
    return {key: value for key, value in settings.items() if _section(key) not in unused}


def _section(key: str) -> str:
    return key.partition(".")[0]


def _method_of(recipe: Config, own_alignments: list[str]) -> dict[str, Any]:
    """The script keeps its data, backbone, schedule and bottleneck, and dann.py is not given a second DANN."""
    if recipe.source_free_epochs:
        raise TcplError("That recipe ends its training without the source, which a script cannot do. Use `tcpl train`.")
    parts = (*WITH_A_HEAD, *SELF_TRAINING, *HEADS, *LOSSES)
    stated = flattened(recipe.model_dump(exclude_unset=True))
    of_the_script = {
        f"{recipe.head}.width",
        f"{recipe.head}.hidden",
        "augment.crop",
        "augment.min_area",
        "augment.flip",
    }
    if "mdd" in recipe.alignments:  # its recipes repeat the script's wider bottleneck
        of_the_script.add("prototype.channels")
    method = {key: value for key, value in stated.items() if _section(key) in parts and key not in of_the_script}
    alignments = [name for name in recipe.alignments if name not in own_alignments] or "none"
    return method | {"head": recipe.head, "pseudo_labels": recipe.pseudo_labels, "alignment": alignments}


def _switches_that_are_off(settings: dict[str, Any]) -> dict[str, str]:
    """Each section that is out of use, with the flag that would put it to use."""
    config, swaps = script_config(settings), swaps_classifier(settings)
    off = {name: f"--head {name}" for name in HEADS if not swaps or name != config.head}
    off |= {name: f"--alignment {name}" for name in LOSSES if name not in config.alignments}
    if not config.pseudo_labels:
        off |= dict.fromkeys(SELF_TRAINING, "--pseudo-labels on")
    if not swaps:
        off |= dict.fromkeys(WITH_A_HEAD, "--head")
    return off


def own_alignments(script: Path) -> list[str]:
    """The losses that a script has itself, whatever a copy of it is called."""
    text = script.read_text(encoding="utf-8", errors="replace")
    return [name for name, loss in LOSS_CLASSES.items() if re.search(rf"\b{loss}\(", text)]


def script_settings(flags: dict[str, Any], alignments: list[str], optimizer: Any) -> dict[str, Any]:
    """A script's flags and its optimizer as recipe keys, where there is a key that says the same."""
    settings = {key: flags[flag] for flag, key in _SETTING_OF_FLAG.items() if flags.get(flag) is not None}
    for name in alignments:
        settings |= {f"{name}.{key}": flags[flag] for flag, key in _LOSS_OPTION_OF_FLAG[name].items() if flag in flags}
    if "lr_gamma" in flags:
        settings["optimizer.schedule"] = "inverse"
    name = type(optimizer).__name__.lower()
    if name in ("sgd", "adamw"):
        settings["optimizer.name"] = name
        settings["optimizer.weight_decay"] = optimizer.defaults["weight_decay"]
        if optimizer.defaults.get("momentum"):
            settings |= {f"optimizer.{key}": optimizer.defaults[key] for key in ("momentum", "nesterov")}
    return settings


def task_name(flags: dict[str, Any]) -> str:
    def side(role: str) -> str:
        names = flags.get(role) or role
        return "+".join(path.name for path in several(Path(names) if isinstance(names, str) else (*map(Path, names),)))

    return f"{side('source')}→{side('target')}"


def tllib_commit() -> str | None:
    """None if git does not know it."""
    spec = find_spec("tllib")
    checkout = Path(spec.origin).parents[1] if spec and spec.origin else None
    if checkout is not None and (checkout / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(checkout), "rev-parse", "HEAD"]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return None
