"""What a run says of the script that trained it: only what was really used."""

import re
import subprocess
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tcpl_plugin.config.settings import several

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
    if (name := type(optimizer).__name__.lower()) in ("sgd", "adamw"):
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
