"""The optimizer and its learning rate at each step."""

import math
from typing import Any, Literal

import torch
from pydantic import Field

from tcpl_plugin.options import Options

DECAY_STAGES = 5


class OptimizerOptions(Options):
    name: Literal["adamw", "sgd"] = "adamw"
    """AdamW, or SGD with momentum."""
    lr: float = Field(default=1e-3, gt=0)
    """Learning rate of the head, before the schedule."""
    backbone_factor: float = Field(default=0.1, ge=0)
    """A pretrained backbone's learning rate, as a multiple of the head's."""
    weight_decay: float = Field(default=0.01, ge=0)
    """Weight decay."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """SGD's momentum."""
    nesterov: bool = True
    """Whether SGD's momentum is Nesterov's."""
    schedule: Literal["cosine", "inverse", "staged", "constant"] = "cosine"
    """cosine: down to 0. inverse: tllib's (1 + gamma · step)^-power. staged: a tenth at each fifth of the run."""
    gamma: float = Field(default=1e-3, ge=0)
    """Of the inverse schedule."""
    power: float = Field(default=0.75, ge=0)
    """Of the inverse schedule."""


def learning_rate(options: OptimizerOptions, step: int, steps: int) -> float:
    """The rate for a step counted from 0. It depends on nothing else, so a resumed run needs no scheduler state."""
    factors = {
        "cosine": (1 + math.cos(math.pi * step / steps)) / 2,
        "inverse": (1 + options.gamma * step) ** -options.power,
        "staged": 0.1 ** (DECAY_STAGES * step // steps),
        "constant": 1.0,
    }
    return options.lr * factors[options.schedule]


def create_optimizer(groups: list[dict[str, Any]], options: OptimizerOptions) -> torch.optim.Optimizer:
    """Each group has a `factor`, by which the trainer multiplies the scheduled rate."""
    shared: dict[str, Any] = {"lr": options.lr, "weight_decay": options.weight_decay, "fused": True}
    if options.name == "adamw":
        return torch.optim.AdamW(groups, **shared)
    sgd = torch.optim.SGD(groups, momentum=options.momentum, nesterov=options.nesterov, **shared)
    # Fused SGD leaves its momentum uninitialised when fp16's loss scaling skips the first step.
    for group in sgd.param_groups:
        for parameter in group["params"]:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd
