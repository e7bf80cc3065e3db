"""The recipe keys that mean something in someone else's loop, which has its own ways to set the rest."""

from typing import Any

from tcpl_plugin.config.settings import READING_KEYS, Config
from tcpl_plugin.heads import HEADS
from tcpl_plugin.losses import LOSSES
from tcpl_plugin.utils.errors import TcplError, suggestion

SELF_TRAINING = ("labeler", "pseudo_label_view", "committee", "tsallis", "augment")
WITH_A_HEAD = ("unknown", "calibrate", "image_cache_gib")
IN_ATTACH = (*WITH_A_HEAD, "pseudo_label_view", "report")


def is_launcher_setting(key: str) -> bool:
    general = ("head", "pseudo_labels", "alignment", "weights", "precision", "report", *READING_KEYS)
    return key.partition(".")[0] in (*general, *WITH_A_HEAD, *SELF_TRAINING, *HEADS, *LOSSES)


def swaps_classifier(settings: dict[str, Any], config: Config) -> bool:
    return "head" in settings or config.pseudo_labels or bool(config.alignments)


def check_launcher_settings(settings: dict[str, Any], config: Config) -> None:
    swaps = swaps_classifier(settings, config)
    missing = {name: f"--head {name}" for name in HEADS if not swaps or name != config.head}
    missing |= {name: f"--alignment {name}" for name in LOSSES if name not in config.alignments}
    missing |= dict.fromkeys(SELF_TRAINING * (not config.pseudo_labels), "--pseudo-labels on")
    missing |= dict.fromkeys(WITH_A_HEAD * (not swaps), "--head")
    for key in settings:
        if switch := missing.get(key.partition(".")[0]):
            raise TcplError(f"--{key.replace('_', '-')} has no effect without {switch}.")


def check_attach_settings(settings: dict[str, Any]) -> dict[str, Any]:
    for key in settings.keys() - set(IN_ATTACH):
        raise TcplError(f"`attach` takes {', '.join(IN_ATTACH)}, and not '{key}'.{suggestion(key, IN_ATTACH)}")
    return settings
