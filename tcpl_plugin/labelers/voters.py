"""The two ways in which the consensus labeler reads a target. All points are rows of an `Embedding`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.labelers.graph import Graph

ROUNDS = 15
PARTITION_STEPS, PARTITION_RATE = 100, 0.05


class Problem(NamedTuple):
    anchors: Tensor
    """(S, D). The points whose classes are known."""
    memberships: Tensor
    """(S, C). Their weight in each class."""
    target: Tensor
    graph: Graph
    given: Tensor
    """(T, C). One-hot where a person gave the label, and otherwise 0."""
    hints: Tensor
    """(T, C). Logits from anything but the points, such as class names."""

    def class_means(self, anchors: Tensor) -> Tensor:
        return self.memberships.T @ anchors / (self.memberships.sum(0)[:, None] + 1e-6)

    def settled(self, logits: Tensor, shares: Tensor, smoothing: float) -> Tensor:
        """Mean-field rounds, in which each point also hears its neighbours."""
        free = 1 - self.given.sum(1, keepdim=True)
        for _ in range(3):
            shares = (logits + self.hints + smoothing * self.graph(shares)).softmax(1) * free + self.given
        return shares


def mixture(
    problem: Problem, start: Tensor, *, sharpness: float, prior: float, pull: float, smoothing: float
) -> Tensor:
    """(T, C): Gaussian classes with free shares, fitted by EM from `start`.

    Each centre is drawn to the source's as by `pull` images. `prior` weighs the log shares, and `sharpness` is the
    mean lead, in logits, of the nearest source class over the next.
    """
    anchors, memberships, target = problem[:3]
    means, shares, (count, width) = problem.class_means(anchors), start, target.shape
    origin, target_scatter = means.mean(0), target.T @ target / count
    scatter = (anchors.T * memberships.sum(1)) @ anchors - (means.T * memberships.sum(0)) @ means
    for _ in range(ROUNDS):
        sizes = shares.sum(0)
        centres = shares.T @ target / (sizes[:, None] + 1e-6)
        # What parts the domains within a class counts as noise, and is whitened away with the rest.
        within = target_scatter - (centres.T * sizes) @ centres / count
        between_domains = ((centres - means).T * sizes) @ (centres - means) / count
        noise = (scatter / memberships.sum() + within) / 2 + between_domains / 4
        whiten = torch.linalg.cholesky(noise + torch.eye(width) * (noise.trace() / width + 1e-5)).inverse().T
        # The shift is measured against the classes that the target holds, not against all of them.
        shift = target.mean(0) - sizes @ means / count
        points = F.normalize((target - shift - origin) @ whiten, dim=1)
        known = problem.class_means(F.normalize((anchors - origin) @ whiten, dim=1))
        lead = (points @ known.T - known.square().sum(1) / 2).topk(2).values.diff().abs().mean() + 1e-6
        # Each point is left out of the centres that judge it, or a lone one would vouch for itself.
        sums, others = shares.T @ points + pull * known, sizes + pull - shares
        products = points @ sums.T
        lengths = sums.square().sum(1) - 2 * shares * products + shares.square()
        closeness = (products - shares) / others - lengths / others.square() / 2
        shares = problem.settled(sharpness / lead * closeness + prior * (sizes + 1).log(), shares, smoothing)
    return shares


@torch.enable_grad()
def balanced_partition(problem: Problem) -> Tensor:
    """(T, C): a linear classifier that fits the source, and cuts the target's graph into one pure part a class.

    It assumes that every class is there, which lets it cross shifts that the source alone cannot.
    """
    anchors, memberships, target, graph = problem[:4]
    means, even_size = problem.class_means(anchors), len(target) / memberships.shape[1]
    anchors, target = F.normalize(anchors - means.mean(0), dim=1), F.normalize(target - target.mean(0), dim=1)
    weights = (memberships / (memberships.sum(0) + 1e-6) / len(means)).T.contiguous()
    layer = [F.normalize(means - means.mean(0), dim=1).requires_grad_(), torch.zeros(len(means), 1, requires_grad=True)]
    optimizer = torch.optim.Adam(layer, fused=True)

    def logits(points: Tensor) -> Tensor:
        return 2 * (layer[0] @ points.T + 0.3 * layer[1])  # classes first, along which softmax is several times faster

    for step in range(PARTITION_STEPS):
        optimizer.param_groups[0]["lr"] = PARTITION_RATE * (1 + math.cos(math.pi * step / PARTITION_STEPS)) / 2
        shares = (logits(target) + problem.hints.T).softmax(0).T
        purity = (shares * graph(shares)).sum(0) / (shares.sum(0) + 0.2 * even_size)
        optimizer.zero_grad()
        (-((2 * logits(anchors)).log_softmax(0) * weights).sum() - 2.4 * purity.mean()).backward()
        optimizer.step()
    found = logits(target).T.detach()
    return problem.settled(found, found.softmax(1), smoothing=4)
