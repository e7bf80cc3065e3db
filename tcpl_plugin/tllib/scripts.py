"""Which of tllib's scripts can take our classifiers."""

import inspect
from typing import Any

from tcpl_plugin.utils.errors import TcplError

CLASSIFIER_NAMES = ("ImageClassifier", "Classifier")
STAND_INS = {f"tllib.alignment.{name}" for name in ("dann", "cdan", "dan", "jan", "bsp", "mdd")}
"""The modules whose classifier we can stand in for."""
STAND_INS |= {"tllib.normalization.afn", "tllib.reweight.iwan", "tllib.self_training.mcc", "tllib.modules.classifier"}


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
