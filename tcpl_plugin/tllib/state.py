"""What a drop-in classifier's state_dict holds besides its weights. All of it is tensors, as tllib requires."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tcpl_plugin.runs.migrate import migrate
from tcpl_plugin.utils.formats import FORMAT

State = dict[str, Tensor]


def add_extras(state: State, prefix: str, progress: State, head_defaults: dict[str, Any]) -> None:
    """`head_defaults` are those that the head was trained under, if they are not today's."""
    state[f"{prefix}format"] = torch.tensor(FORMAT)
    if head_defaults:
        state[f"{prefix}head_defaults"] = torch.tensor(list(json.dumps(head_defaults).encode()), dtype=torch.uint8)
    state.update({f"{prefix}progress.{name}": value for name, value in progress.items()})


def take_extras(state: State, prefix: str) -> tuple[State, dict[str, Any]]:
    """The progress and the head's defaults. `state` is left with the weights alone, under today's names."""
    own = migrate("drop-in", taken(state, prefix), Path("The state dictionary"))
    progress, defaults, _ = taken(own, "progress."), own.pop("head_defaults", None), own.pop("format", None)
    state.update({prefix + key: value for key, value in own.items()})
    return progress, {} if defaults is None else json.loads(bytes(defaults.tolist()))


def taken(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}


def replace_in_place(module: nn.Module, other: nn.Module) -> None:
    """`module` becomes `other` and keeps its parameter objects, since an optimizer may hold them already."""
    other.to(next(module.parameters())).train(module.training)
    for name, parameter in list(other.named_parameters()):
        owner, _, leaf = name.rpartition(".")
        kept = module.get_parameter(name)
        kept.data, kept.grad = parameter.data, None
        setattr(other.get_submodule(owner), leaf, kept)
    vars(module).update({name: value for name, value in vars(other).items() if "hook" not in name})
