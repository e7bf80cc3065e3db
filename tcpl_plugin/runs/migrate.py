"""Bringing a stored file of any earlier format up to today's. No other module knows that there were others.

Formats 1, 2 and 3 are those of releases 0.1, 0.2 and 0.3.
"""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tcpl_plugin.config.recipes import recipe_names, shipped
from tcpl_plugin.config.settings import with_implied
from tcpl_plugin.utils import FORMAT
from tcpl_plugin.utils.errors import TcplError

logger = logging.getLogger(__name__)

Stored = dict[str, Any]

_HEAD_DEFAULTS_OF_1 = {
    "prototype.per_class": 10,
    "prototype.scale": 2,
    "prototype.pool_sizes": (2, 3),
    "prototype.max_overlap": 1,
    "prototype.guessed_evidence": True,
    "memory.neighbours": 4,
}
_HEAD_DEFAULTS_OF_3 = {"prototype.channels": 128, "prototype.scale": 7, "memory.values": "learned"}
_COMMITTEE_OF_3 = {
    "committee.proposer": "model",
    "committee.augmentation": "fixmatch",
    "committee.source_share": 0,
    "committee.views": 3,
    "committee.threshold": 0.97,
    "committee.prototype": True,
    "committee.surest_share": 1,
    "committee.consistency_weight": 0,
    "committee.contrastive_weight": 0,
}
_OF_THE_TEACHER = ("prototype.teacher", "prototype.guide", "prototype.width", "prototype.hidden", "prototype.dropout")
_DEFAULTS_OF_1 = _HEAD_DEFAULTS_OF_1 | {"labeler": "committee", "pooled_output": False, "text": False}
_SCALE_OF_1 = {"integers": [0, 65535], "floats": [0, 1], "others": [{"floats": [0, 255]}]}
_REMOVED_SETTINGS = {
    "prototype.distillation_weight": 2,
    "optimizer.clip_norm": 0,
    "optimizer.layer_decay": 1,
    "tensorboard": False,
    "snapshots": 0,
}
"""Each with the value that today's code behaves as."""
_RENAMED_MODULES = {
    "alignment.rival.": "alignment.classifier.",
    "adversary.rival.": "adversary.classifier.",
    "calibration.chances": "confidence.probabilities",
    **{f"calibration.{name}": f"confidence.{name}" for name in ("mean", "axes", "keys")},
}
_DINOV2_NAMES = {
    ".q_proj.": ".attention.query.",
    ".k_proj.": ".attention.key.",
    ".v_proj.": ".attention.value.",
    ".o_proj.": ".output.dense.",
    ".down_proj.": ".weights_out.",
}


def migrate(kind: str, stored: Any, file: Path | str, quietly: bool = False) -> Stored:
    """What a file holds, as today's code would have stored it.

    Args:
        kind: recipe (dotted keys), model (the card, with its `tensors`), checkpoint, drop-in (a classifier's
            state_dict), metrics, record or labels.
        stored: The file's contents, with their `format`.
        file: For messages.
        quietly: Do not say that a method has been replaced, since nothing is going to be trained.
    """
    found = stored.get("format", 1 if kind == "drop-in" else None) if isinstance(stored, dict) else None
    found = round(float(found)) if isinstance(found, torch.Tensor) else found  # an EMA may have averaged it
    if not isinstance(found, int) or found < 1:
        raise TcplError(f"{file} is damaged, or was not written by tcpl: it has no format version.")
    if found > FORMAT:
        raise TcplError(f"{file} has format {found}, and this version reads up to {FORMAT}. Upgrade tcpl-plugin.")
    if found == FORMAT:
        return stored
    if kind == "recipe" and not quietly:
        _announce_changes(stored, found, file)
    stored = dict(stored)
    if found < 3:
        stored = _TO_FORMAT_3[kind](stored, found)
    if kind in _TO_FORMAT_4:
        stored = _TO_FORMAT_4[kind](stored, found)
    return stored | {"format": FORMAT}


def _announce_changes(recipe: Stored, found: int, file: Path | str) -> None:
    settings = _extended(recipe) | with_implied(recipe)
    if found == 2 and settings.get("pseudo_labels") and settings.get("labeler", "consensus") == "consensus":
        logger.warning("%s adapts by release 0.2's consensus. Today's default labeler takes its place.", file)
    gone = [key for key, value in _REMOVED_SETTINGS.items() if recipe.get(key, value) != value]
    if gone:
        logger.warning("%s sets %s, which this release does without. See CHANGELOG.md.", file, " and ".join(gone))


def _extended(recipe: Stored) -> Stored:
    name = recipe.get("extends", "tcpl")
    return shipped(name) if name in recipe_names() else {}


def _is_of_a_run(recipe: Stored) -> bool:
    return "mcc.temperature" in recipe and "source" in recipe


def _settings(settings: Stored) -> Stored:
    settings = {key: value for key, value in settings.items() if key not in _REMOVED_SETTINGS}
    return settings | ({"labeler": "auto"} if settings.get("labeler") == "consensus" else {})


def _recipe(recipe: Stored, found: int) -> Stored:
    base, recipe = _extended(recipe), _settings(recipe)
    silent: Stored = {"extends": "tcpl"}
    if found == 1:
        silent |= _DEFAULTS_OF_1
    if _is_of_a_run(recipe):  # which may be resumed, and must then go on as it began
        silent |= {"preprocessing": "tllib", "class_level": 1, "optimizer.warmup": 0, "freeze_batch_norm": False}
    else:
        silent = {key: value for key, value in silent.items() if key not in base}
        if base.get("head") == "examples":  # which was not there yet
            silent["head"] = "prototype"
        if "labeler" not in base and with_implied(silent | recipe).get("labeler") == "committee":
            silent["class_shares"] = "even"  # the committee drew every class equally often, with Tsallis entropy
    return silent | recipe


def _model(model: Stored, found: int) -> Stored:
    prefix = f"{model['head']}."
    options = {prefix + name: value for name, value in model["head_options"].items()}
    options = _settings((_HEAD_DEFAULTS_OF_1 if found == 1 else {}) | options)
    model["head_options"] = {
        key.removeprefix(prefix): value for key, value in options.items() if key.startswith(prefix)
    }
    model["scales"] = model.get("scales") or dict.fromkeys(["source", "target"], _SCALE_OF_1)
    tensors = _weights(model["tensors"])
    if (model.get("blueprint") or {}).get("config", {}).get("model_type", "").startswith("dinov2"):
        tensors = _published_dinov2(tensors)
    if "confidence.keys" in tensors:
        tensors["confidence.sharpness"] = torch.tensor(20.0)
    return model | {"tensors": tensors}


def _published_dinov2(state: Stored) -> Stored:
    """Runs stored the names that the installed transformers gave these layers, which its other releases do not read."""
    for old, new in _DINOV2_NAMES.items():
        state = {key.replace(old, new): value for key, value in state.items()}
    for key in [key for key in state if ".gate_proj." in key]:
        halves = state.pop(key), state.pop(key.replace("gate_proj", "up_proj"))
        state[key.replace("gate_proj", "weights_in")] = torch.cat(halves)
    return state


def _weights(state: Stored) -> Stored:
    def renamed(key: str) -> str:
        for old, new in _RENAMED_MODULES.items():
            key = key.replace(old, new)
        return f"terms.{key}" if key.startswith("alignment.") else key

    return {renamed(key): value for key, value in state.items()}


def _label_store(state: Stored, prefix: str = "") -> Stored:
    """The pseudo-labels stay, and the consensus stands in for the labeler's proposal."""
    votes = {key.removeprefix(f"{prefix}votes_"): state[key] for key in state if key.startswith(f"{prefix}votes_")}
    state = {key: value for key, value in state.items() if not key.startswith(f"{prefix}votes_")}
    if not state.pop(f"{prefix}has_votes", False):
        return state
    proposal = {
        "has_proposal": torch.tensor(True),
        "proposed": votes["labels"],
        "baseline": votes["source_only"],
        "probabilities": votes["probabilities"][:, :-1],
    }
    return state | {prefix + name: value for name, value in proposal.items()}


def _checkpoint(checkpoint: Stored, found: int) -> Stored:
    trainer, history = checkpoint["trainer"], checkpoint["history"]
    trainer = trainer | {"method": _weights(trainer["method"]), "store": _label_store(trainer["store"])}
    if history["identity"].get("optimizer.layer_decay", 1) != 1:  # its groups were other than today's
        trainer["optimizer"] = {}
    identity = {"preprocessing": "tllib"} | _settings(history["identity"])
    return checkpoint | {"trainer": trainer, "history": history | {"identity": identity}}


def _drop_in(state: Stored, found: int) -> Stored:
    state = _label_store(_weights(state), "progress.store.")
    if found == 1:
        state["head_defaults"] = torch.tensor(list(json.dumps(_HEAD_DEFAULTS_OF_1).encode()), dtype=torch.uint8)
    return state


def _metrics(metrics: Stored, found: int) -> Stored:
    """Whatever was judged without labels goes."""
    gone = ("estimated_accuracy", "estimated_source_only_accuracy", "stranger_share", "validators")
    return {key: value for key, value in metrics.items() if key not in gone} | {"verdict": "unsure"}


def _record(record: Stored, found: int) -> Stored:
    return {"baseline": record["source_only"], "labelled": record["labelled"]}


def _without_teacher_options(settings: Stored) -> Stored:
    """Stored values were learned, whatever their loss. The published squared one is the only loss that is left."""
    kept = {key: value for key, value in settings.items() if key not in (*_OF_THE_TEACHER, "memory.loss")}
    return kept | ({"memory.values": "learned"} if "memory.loss" in settings else {})


def _without_teacher(state: Stored) -> Stored:
    """It had no part in an answer. An adversary read its features, and so starts anew."""
    teachers = [key for key in state if "head.teacher." in key or "head.guide." in key]
    adversaries = [key for key in state if teachers and key.removeprefix("progress.").startswith("terms.")]
    return {key: value for key, value in state.items() if key not in teachers and key not in adversaries}


def _recipe_4(recipe: Stored, found: int) -> Stored:
    recipe = _without_teacher_options(recipe)
    if _is_of_a_run(recipe):  # which may be resumed, and must then go on as it began
        recipe = {"prototype.diversity_weight": 0} | recipe
    if (_extended(recipe) | with_implied(recipe)).get("labeler") == "committee":
        return _COMMITTEE_OF_3 | recipe
    # A run lists the committee's settings even if it had none, and today's labeler would take them for its own.
    idle = [*_COMMITTEE_OF_3, "committee.weight"] if recipe.get("committee.weight") == 1 else _COMMITTEE_OF_3
    return {key: value for key, value in recipe.items() if key not in idle}


def _model_4(model: Stored, found: int) -> Stored:
    prefix = f"{model['head']}."
    options = _without_teacher_options({prefix + name: value for name, value in model["head_options"].items()})
    options |= {"memory.values": "learned"} if model["head"] == "memory" else {}
    head_options = {key.removeprefix(prefix): value for key, value in options.items()}
    return model | {"head_options": head_options, "tensors": _without_teacher(model["tensors"])}


def _checkpoint_4(checkpoint: Stored, found: int) -> Stored:
    trainer, history = dict(checkpoint["trainer"]), checkpoint["history"]
    method = _without_teacher(trainer["method"])
    if len(method) < len(trainer["method"]):  # its state is by the parameters' positions
        trainer["optimizer"] = {}
    trainer["method"] = method
    trainer["store"] = {key: value for key, value in trainer["store"].items() if key != "passed"}
    identity = _recipe_4(history["identity"], found)
    return checkpoint | {"trainer": trainer, "history": history | {"identity": identity}}


def _drop_in_4(state: Stored, found: int) -> Stored:
    """The pseudo-labels go, since today's labeler makes its own within a few steps."""
    state = {key: value for key, value in _without_teacher(state).items() if not key.startswith("progress.store.")}
    defaults = _HEAD_DEFAULTS_OF_3 | json.loads(bytes(state.get("head_defaults", torch.tensor([*b"{}"])).tolist()))
    if "head.convolution.bias" in state:  # tcpl-paper had no batch norm
        defaults["prototype.batch_norm"] = False
    by_head: dict[str, Stored] = {}
    for key, value in defaults.items():
        head, name = key.split(".")
        by_head.setdefault(head, {})[name] = value
    return state | {"head_defaults": torch.tensor(list(json.dumps(by_head).encode()), dtype=torch.uint8)}


_TO_FORMAT_4: dict[str, Callable[[Stored, int], Stored]] = {
    "recipe": _recipe_4,
    "model": _model_4,
    "checkpoint": _checkpoint_4,
    "drop-in": _drop_in_4,
}
_TO_FORMAT_3: dict[str, Callable[[Stored, int], Stored]] = {
    "recipe": _recipe,
    "model": _model,
    "checkpoint": _checkpoint,
    "drop-in": _drop_in,
    "metrics": _metrics,
    "record": _record,
}
