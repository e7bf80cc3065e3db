"""Labelling a whole target at once from pooled features, with no word about which classes it holds.

A cautious voter starts from the source-only model, and a bold one from a balanced partition. Each is heard as far as
it keeps neighbours together, and the source-only model keeps a vote of its own, which decides where they differ.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.labelers.graph import Embedding, Graph
from tcpl_plugin.labelers.strangers import find_strangers
from tcpl_plugin.labelers.voters import Problem, balanced_partition, mixture

SOURCE_ONLY_VOTE = 0.35
SOURCE_ONLY_HINT = 5
"""The factor with which every voter hears the source-only logits, where the domains overlap wholly."""
FEWEST_IMAGES = 8


class Votes(NamedTuple):
    labels: Tensor
    """(T,). C stands for no source class."""
    probabilities: Tensor
    """(T, C + 1). Each class's chance of being the true one."""
    source_only: Tensor
    """(T,). The source-only model's predictions."""
    support: Tensor
    """(T, C). Its probabilities, with any given labels, averaged over each image's neighbourhood."""
    stranger_share: Tensor
    overlap: Tensor


def consensus(
    anchors: Tensor,
    memberships: Tensor,
    target: Tensor,
    source_only: Tensor,
    *,
    start: Tensor | None = None,
    given: Tensor | None = None,
    hints: Tensor | None = None,
    overlap: float = 0,
    unknown: bool = False,
) -> Votes:
    """`source_only` are logits (T, C), and `start` any better ones. `given` labels (T,) are a class, C or UNSET."""
    count = memberships.shape[1]
    given = torch.full((len(target),), UNSET) if given is None else given
    clamped, hints = (
        F.one_hot(given + 1, count + 2)[:, 1:-1].float(),
        torch.zeros_like(source_only) if hints is None else hints,
    )
    start = source_only if start is None else start
    first = torch.where(~clamped.any(1, keepdim=True), (start / 2 + hints).softmax(1), clamped)
    unshifted = (start + hints).softmax(1)
    hints = hints + overlap * SOURCE_ONLY_HINT * (start + hints)
    embed = Embedding.fit(anchors, target)
    anchors, target = embed(anchors), embed(target)

    def problem_of(rows: Tensor | slice) -> Problem:
        return Problem(anchors, memberships, target[rows], Graph(target[rows]), clamped[rows], hints[rows])

    problem = problem_of(slice(None))
    shares = _vote(problem, first, overlap)
    is_small = len(target) < max(FEWEST_IMAGES, 3 * count)
    strangers = (given == count) | (given == UNSET) & (False if is_small else find_strangers(problem, shares))
    if unknown and 0 < strangers.sum() < len(target):
        shares[~strangers] = _vote(problem_of(~strangers), first[~strangers], overlap)
    outside = (strangers & unknown)[:, None].float()
    shares = torch.cat([shares * (1 - outside), outside], 1)
    # Far neighbours tell how sure a label is. The more labels adapting has changed, the less sure any of them.
    kept = (shares[:, :count].argmax(1) == first.argmax(1))[outside[:, 0] == 0].float().mean().nan_to_num(1)
    chances = F.normalize(problem.graph.diffused(shares) ** (2 * kept - 0.05).clamp(min=0.5), p=1, dim=1)
    chances = chances.lerp(torch.cat([unshifted * (1 - outside), outside], 1), overlap)
    chances = torch.where(given[:, None] == UNSET, chances, shares)
    support = problem.graph.diffused((start / 2).softmax(1), 0.8, 8)
    return Votes(
        shares.argmax(1),
        chances,
        source_only.argmax(1),
        support,
        strangers.float().mean(),
        torch.tensor(float(overlap)),
    )


def _vote(problem: Problem, first: Tensor, overlap: float) -> Tensor:
    if len(first) < FEWEST_IMAGES:
        return first.clone()
    voters = [
        mixture(problem, first, sharpness=2.5, prior=0.3, pull=8, smoothing=5),
        mixture(problem, balanced_partition(problem), sharpness=3, prior=0.6, pull=5, smoothing=4),
    ]
    weights = F.normalize(
        torch.tensor([(1.01 - problem.graph.agreement(v.argmax(1))) ** -6 for v in voters]), p=1, dim=0
    )
    shares = SOURCE_ONLY_VOTE * first + (1 - SOURCE_ONLY_VOTE) * torch.stack(voters, 2) @ weights
    shares = shares.lerp(problem.graph(shares), (1 - overlap) / 2)
    return torch.where(problem.given.any(1, keepdim=True), problem.given, shares)
