"""The optimizer and its learning rate at each step."""

import math
import re
from itertools import groupby
from typing import Any, Literal

import torch
from pydantic import Field
from torch import nn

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
    warmup: float = Field(default=0, ge=0, le=1)
    """Share of the steps over which the learning rate rises in a line to the schedule's."""
    clip_norm: float = Field(default=0, ge=0)
    """Scale the gradient of all the weights together down to this norm, where it is larger. 0: never."""
    layer_decay: float = Field(default=1, gt=0, le=1)
    """Each layer of the backbone learns at this multiple of the next one's rate."""


def learning_rate(options: OptimizerOptions, step: int, steps: int) -> float:
    """The rate for a step counted from 0. It depends on nothing else, so a resumed run needs no scheduler state."""
    factors = {
        "cosine": (1 + math.cos(math.pi * step / steps)) / 2,
        "inverse": (1 + options.gamma * step) ** -options.power,
        "staged": 0.1 ** (DECAY_STAGES * step // steps),
        "constant": 1.0,
    }
    rise = min(1, (step + 1) / max(1, options.warmup * steps))
    return options.lr * factors[options.schedule] * rise


def backbone_groups(backbone: nn.Module, factor: float, layer_decay: float) -> list[dict[str, Any]]:
    """The weights that train, in groups that share a `factor`."""
    network: Any = getattr(backbone, "network", backbone)
    if layer_decay == 1:
        layers = [(list(network.parameters()), 1.0)]
    elif hasattr(network, "group_matcher"):
        from timm.optim import param_groups_layer_decay

        groups = param_groups_layer_decay(network, layer_decay=layer_decay)
        layers = [(group["params"], group["lr_scale"]) for group in groups]
    else:
        blocks = _numbered_blocks(network)
        layers = [(block, layer_decay ** (len(blocks) - depth)) for depth, block in enumerate(blocks, 1)]
    return [{"params": [p for p in weights if p.requires_grad], "factor": factor * scale} for weights, scale in layers]


def _numbered_blocks(network: nn.Module) -> list[list[nn.Parameter]]:
    """Layers for a network that timm does not know: each `layer.3`, and each stretch of weights with no number."""
    blocks = groupby(network.named_parameters(), lambda named: re.findall(r"^(?:\w+\.)*?\d+\.", named[0]))
    return [[parameter for _, parameter in block] for _, block in blocks]


def clip_gradients(optimizer: torch.optim.Optimizer, norm: float) -> None:
    from timm.utils import dispatch_clip_grad

    dispatch_clip_grad([parameter for group in optimizer.param_groups for parameter in group["params"]], norm)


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
