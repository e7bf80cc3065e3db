"""Finding the target's images that are of no source class: they form groups that no source image points to."""

import torch
from torch import Tensor

from tcpl_plugin.labelers.graph import LARGEST_SEARCH, nearest
from tcpl_plugin.labelers.voters import Problem

LEAST_UNREACHED, LEAST_IN_GROUPS = 0.13, 0.17
"""Shares of the target, both of which a shift alone seldom passes."""
MOST_STRANGERS = 0.45


def find_strangers(problem: Problem, shares: Tensor) -> Tensor:
    """(T,) marks, of which there are few or none unless the target as a whole seems to hold other classes."""
    anchors, memberships, target, graph = problem[:4]
    even_size, sample = len(target) // shares.shape[1], target[:LARGEST_SEARCH]

    def crowding(count: int) -> Tensor:
        return nearest(target, sample, count + 1)[0][:, 1:].mean(1, keepdim=True)

    # Each source image points to its nearest target images, discounting those that are near to everything.
    padded = torch.cat([anchors, torch.ones(len(anchors), 1)], 1), torch.cat([target, -crowding(10) / 2], 1)
    chosen, mass = nearest(*padded, min(100, max(3, even_size // 5)))[1], torch.zeros_like(shares)
    for column in chosen.T:
        mass.index_add_(0, column, memberships / (memberships.sum(0) + 1e-6) / chosen.shape[1])
    spread = graph.diffused(mass)
    reach = spread / ((spread * mass).sum(0) + 1e-12)  # 1 is what a class's chosen images typically get
    tightness = graph.diffused(crowding(min(100, max(5, even_size // 2))), 0.8, 8)[:, 0]
    best = reach.amax(1)
    in_groups = ((best < 0.4) & (tightness > tightness.quantile(0.3))).float().mean()
    if (best < 0.3).float().mean() < LEAST_UNREACHED or in_groups < LEAST_IN_GROUPS:
        return (best < 0.05) & (best <= best.quantile(0.03))
    likeness = graph.diffused(nearest(padded[1], padded[0], 5)[0].mean(1, keepdim=True))[:, 0]
    parts = torch.stack([likeness, ((reach * shares).sum(1) + 0.05).log()], 1)
    familiarity = ((parts - parts.mean(0)) / parts.std(0)).sum(1)
    return familiarity < familiarity.quantile(min(MOST_STRANGERS, 2 * float(in_groups)))
