"""What the labelled images alone say of the target: by a small classifier on pooled features, or by their names."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.data.sampling import batch_at
from tcpl_plugin.heads.linear import LinearHead

# Those of the frozen `source-only` recipe, so that the probe is that model.
STEPS, BATCH, RATE = 600, 32, 3e-3
LEAST_SKILL = 0.25
"""Of the way from chance to a perfect score. Names that classify the source no better than this are not heard."""


@torch.enable_grad()
def probe_logits(source: Tensor, labels: Tensor, target: Tensor, num_classes: int, seed: int) -> Tensor:
    steps = min(STEPS, 2 * len(source))
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(seed)
        head = LinearHead(source.shape[1], num_classes)
    optimizer = torch.optim.AdamW(head.parameters(), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = RATE * (1 + math.cos(math.pi * step / steps)) / 2
        rows = batch_at(step, BATCH, len(source), seed, "source")
        optimizer.zero_grad()
        F.cross_entropy(head(source[rows, :, None, None]).logits, labels[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        return torch.cat([head.eval()(part[..., None, None]).logits for part in target.split(1024)])


def text_scale(cosines: Tensor, labels: Tensor) -> float:
    """What turns the cosines to class names into logits: the factor under which the source's labels are likeliest."""
    chance, right = 1 / cosines.shape[1], (cosines.argmax(1) == labels).float()
    skill = right.new_zeros(cosines.shape[1]).index_add(0, labels, right / labels.bincount()[labels]).mean() - chance
    if skill < LEAST_SKILL * (1 - chance):
        return 0
    return min(range(0, 201, 5), key=lambda scale: float(F.cross_entropy(scale * cosines, labels)))
