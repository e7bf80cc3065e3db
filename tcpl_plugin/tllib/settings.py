"""The recipe keys that mean something in someone else's loop, which has its own ways to set the rest."""

from typing import Any

from tcpl_plugin.config.settings import READING_KEYS, Config, build_config, flattened
from tcpl_plugin.nn.heads import HEADS
from tcpl_plugin.nn.losses.registry import LOSSES
from tcpl_plugin.runs.settings import resolve
from tcpl_plugin.utils.errors import TcplError

SELF_TRAINING = ("labeler", "class_shares", "pseudo_label_view", "committee", "tsallis", "augment")
WITH_A_HEAD = ("unknown", "calibrate", "image_cache_gib")
IN_ATTACH = (*WITH_A_HEAD, "pseudo_label_view", "report")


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
        if switch := unused.get(_section(key)):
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
    off |= dict.fromkeys(SELF_TRAINING * (not config.pseudo_labels), "--pseudo-labels on")
    return off | dict.fromkeys(WITH_A_HEAD * (not swaps), "--head")
