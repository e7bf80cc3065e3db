"""The optimizer and its learning rate at each step."""

import math
from typing import Any

import torch

from tcpl_plugin.config.training import OptimizerOptions

DECAY_STAGES = 5


def learning_rate(options: OptimizerOptions, step: int, steps: int) -> float:
    """The rate for a step counted from 0. It depends on nothing else, so a resumed run needs no scheduler state."""
    factors = {
        "cosine": (1 + math.cos(math.pi * step / steps)) / 2,
        "inverse": (1 + (10 / steps if options.gamma is None else options.gamma) * step) ** -options.power,
        "staged": 0.1 ** (DECAY_STAGES * step // steps),
        "constant": 1.0,
    }
    rise = min(1, (step + 1) / max(1, options.warmup * steps))
    return options.lr * factors[options.schedule] * rise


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
