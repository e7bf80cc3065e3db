"""What the labelled images alone say: of the target, of the class names, and of their own labels."""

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

RIDGE = 2.0
LEAST_SUPPORT = 0.5
"""A label is suspect if it scores less than this share of the best class. Higher finds more, and lists more in vain."""
ROWS_AT_ONCE = 4096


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


def suspect_labels(features: Tensor, labels: Tensor) -> Tensor:
    """Mark the images whose label has too little `label_support`. A class is never marked as a whole."""
    suspect = label_support(features, labels) < LEAST_SUPPORT
    return suspect & (labels[~suspect].bincount(minlength=int(labels.max()) + 1) > 0)[labels]


def label_support(features: Tensor, labels: Tensor) -> Tensor:
    """The score of each image's label as a share of the best score, by a classifier fitted to all the other images.

    The classifier is a ridge regression, whose leave-one-out answers have a closed form (Allen's PRESS, 1974), so the
    time is linear in the images. Each class weighs the same, or a small one would be suspect for being small.

    Args:
        features: (N, D), pooled.
        labels: (N,), counted from 0.

    Returns:
        (N,), from 0 to 1.
    """
    centre, sizes = features.mean(0), labels.bincount()
    weights = len(labels) / sizes.count_nonzero() / sizes

    def rows(part: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        points = F.pad(F.normalize(features[part] - centre, dim=1), (0, 1), value=1.0)
        return points, points * weights[labels[part], None], F.one_hot(labels[part], len(sizes)).float()

    parts = torch.arange(len(labels)).split(ROWS_AT_ONCE)
    gram = RIDGE * torch.eye(len(centre) + 1)
    sums = torch.zeros(len(centre) + 1, len(sizes))
    for points, weighted, wanted in map(rows, parts):
        gram += weighted.T @ points
        sums += weighted.T @ wanted
    inverse = torch.linalg.inv(gram.double()).float()
    coefficients, shares = inverse @ sums, []
    for points, weighted, wanted in map(rows, parts):
        leverage = (points @ inverse * weighted).sum(1, keepdim=True)
        scores = points @ coefficients - leverage * wanted  # the leave-one-out scores, times 1 - leverage
        shares.append((scores * wanted).sum(1) / scores.amax(1).clamp(min=1e-12))
    return torch.cat(shares).clamp(0, 1)
