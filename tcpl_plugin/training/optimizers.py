"""The optimizer and its learning rate at each step."""

import math
import re
from itertools import groupby
from typing import Any

import torch
from torch import nn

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
