"""What the labelled images alone say of the target: by a small classifier on pooled features, or by their names."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.utils.sampling import batch_at

# Those of the frozen `source-only` recipe, so that the probe is that model.
STEPS, BATCH, RATE, WIDTH = 600, 32, 3e-3, 256
LEAST_SKILL = 0.25
"""Of the way from chance to a perfect score. Names that classify the source no better than this are not heard."""


@torch.enable_grad()
def fit_probe(features: Tensor, labels: Tensor, num_classes: int, seed: int = 0) -> Callable[[Tensor], Tensor]:
    """Train the `source-only` recipe's head on pooled features.

    Args:
        features: (S, D), on the CPU.
        labels: (S,), each from 0 to `num_classes` - 1.

    Returns:
        A function from features (N, D) to logits (N, `num_classes`).
    """
    features, steps = features.detach().float(), min(STEPS, 2 * len(features))
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(seed)
        bottleneck = nn.Linear(features.shape[1], WIDTH, bias=False)
        head = nn.Sequential(bottleneck, nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Linear(WIDTH, num_classes))
    optimizer = torch.optim.AdamW(head.parameters(), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = RATE * (1 + math.cos(math.pi * step / steps)) / 2
        rows = batch_at(step, BATCH, len(features), seed, "source")
        optimizer.zero_grad()
        F.cross_entropy(head(features[rows]), labels[rows]).backward()
        optimizer.step()
    head.eval().requires_grad_(False)
    return lambda asked: torch.cat([head(part.float()) for part in asked.split(1024)])


def text_scale(cosines: Tensor, labels: Tensor) -> float:
    """What turns the cosines to class names into logits: the factor under which the source's labels are likeliest."""
    chance, right = 1 / cosines.shape[1], (cosines.argmax(1) == labels).float()
    skill = right.new_zeros(cosines.shape[1]).index_add(0, labels, right / labels.bincount()[labels]).mean() - chance
    if skill < LEAST_SKILL * (1 - chance):
        return 0
    return min(range(0, 201, 5), key=lambda scale: float(F.cross_entropy(scale * cosines, labels)))
