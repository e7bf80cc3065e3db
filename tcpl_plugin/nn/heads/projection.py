"""Choosing each prototype's training patch: the nearest (TCPL's equation 4), or by assignment one of its own."""

import math
from collections import defaultdict

import numpy as np
from torch import Tensor

from tcpl_plugin.utils.errors import diverged


def _best_pairs(worth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from scipy.optimize import linear_sum_assignment  # slow to import

    if not np.isfinite(worth).all():
        raise diverged("The features stopped being finite")
    return linear_sum_assignment(worth, maximize=True)


def nearest_images(best_match: Tensor, labels: Tensor) -> dict[int, list[int]]:
    """For each chosen row of `best_match` (images, M), the prototypes to which it is the nearest of their class."""
    assigned = defaultdict(list)
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        for prototype, row in enumerate(members[best_match[members].argmax(0)].tolist()):
            assigned[row].append(prototype)
    return dict(assigned)


def nearest_patches(cosines: Tensor, prototypes: list[int]) -> tuple[list[int], list[int]]:
    """Each prototype's nearest patch of one image, given `cosines` (patches, M), and the prototypes."""
    return cosines[:, prototypes].argmax(0).tolist(), prototypes


def assign_images(best_match: Tensor, labels: Tensor) -> dict[int, list[int]]:
    """For each chosen row of `best_match` (images, M), the prototypes of its class that take a patch from it.

    The total similarity is the highest that gives each prototype another image. A class with fewer images than
    prototypes shares them out evenly.
    """
    per_class, assigned = best_match.shape[1], defaultdict(list)
    turn_cost = 2 * float(best_match.abs().max()) + 1
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0].numpy()
        seats = np.tile(members, math.ceil(per_class / len(members)))
        # A later turn of an image is worth less than any earlier turn of another.
        worth = best_match.numpy()[seats] - turn_cost * (np.arange(len(seats)) // len(members))[:, None]
        for seat, prototype in zip(*_best_pairs(worth), strict=True):
            assigned[int(seats[seat])].append(int(prototype))
    return dict(assigned)


def assign_patches(cosines: Tensor, prototypes: list[int]) -> tuple[list[int], list[int]]:
    """Distinct patches of one image, given `cosines` (patches, M), and the prototypes that got one."""
    patches, places = _best_pairs(cosines[:, prototypes].cpu().numpy())
    return patches.tolist(), [prototypes[place] for place in places]
