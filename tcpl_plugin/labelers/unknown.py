"""Finding the target's images that are of no source class. It runs only when the user says that there may be some."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.labelers.graph import LARGEST_SEARCH, Space, group_means, nearest

TYPICAL = 0.8
"""The quantile that stands for an image of a known class. Each likeness is measured as a share of it."""
CLEARLY_UNFAMILIAR = 0.65
"""Few images of a known class are less familiar than this, and a part of the unknown ones are."""
BY_SHIFT_ALONE, UNKNOWN_FOR_EACH = 0.02, 5
"""The share of a target that is clearly unfamiliar anyway, and the unknown images that each further one stands for."""
MOST_UNKNOWN = 0.4


def unknown_class(space: Space, answers: Tensor) -> Tensor:
    """(G,). Marks the points that seem to be of none of the source's classes. `answers` (G,) are their best classes.

    Such points are less like their class than its other points are, and more like each other than like the source.
    A large shift does that to known classes too, so they must also be unlike the target's own core of every class.
    """
    size, count = len(answers), len(space.labels.unique())
    if not count or size < max(8, 3 * count):
        return torch.zeros(size, dtype=torch.bool)
    means = group_means(space.source, space.labels)
    source, means = (F.normalize(rows - means.mean(0), dim=1) for rows in (space.source, means))
    neighbours = min(100, max(5, size // count // 2))
    likeness = (
        (space.smoothed @ means.T).amax(1),
        nearest(space.smoothed, source, 5)[0].mean(1),
        nearest(space.target, space.target[:LARGEST_SEARCH], neighbours + 1)[0][:, 1:].mean(1),
    )
    to_class, to_source, to_target = space.graph.smoothed(torch.stack(likeness, 1)).T
    for answer in answers.unique():
        to_class[answers == answer] = _relative(to_class[answers == answer])
    familiarity = _relative(to_source) + (to_class - _relative(to_target)) / 2
    familiarity = (familiarity + _relative(_likeness_to_cores(space, answers, familiarity))) / 2
    share = UNKNOWN_FOR_EACH * (float((familiarity < CLEARLY_UNFAMILIAR).float().mean()) - BY_SHIFT_ALONE)
    return familiarity < familiarity.quantile(min(MOST_UNKNOWN, max(0, share)))


def _likeness_to_cores(space: Space, answers: Tensor, familiarity: Tensor) -> Tensor:
    """(G,). To the nearest class's core: the mean of the more familiar half of its target points."""
    cores = []
    for answer in answers.unique():
        members = answers == answer
        is_core = members & (familiarity >= familiarity[members].median())
        cores.append(space.smoothed[is_core].mean(0))
    cosines = space.smoothed @ F.normalize(torch.stack(cores), dim=1).T
    return space.graph.smoothed(cosines.amax(1, keepdim=True))[:, 0]


def _relative(likeness: Tensor) -> Tensor:
    return likeness / likeness.quantile(TYPICAL).clamp(min=0.01)
