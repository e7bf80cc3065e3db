"""Correcting a labeler's answers by the labels that a user has given to some of the target's images."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.utils.sampling import UNSET

LOCALITY = 2.0
"""A label's reach falls by a factor of e for each 1 / LOCALITY of cosine."""
SAME_ANSWER = 0.3
"""Its reach to the images that have the same answer, however far they are. So a few labels can rename a cluster."""
NOISE = 0.6
"""The variance of a label about its neighbourhood's. With less, one odd image would flip many."""
MOST_LABELS = 4096


def corrections(answers: Tensor, given: Tensor, suggested: Sequence[int], corrected: Sequence[int]) -> Tensor:
    """(T,). Marks the labels that a person gave because the answer was wrong. They say nothing of the other images.

    Labels that are neither `suggested` nor `corrected` count as corrections if not one agrees with its answer.
    """
    marks = given != UNSET
    marks[[*suggested, *corrected]] = False
    marks &= ~(answers == given)[marks].any()
    marks[list(corrected)] = True
    return marks


def spread_labels(points: Tensor, probabilities: Tensor, given: Tensor) -> Tensor:
    """Predict each image's error from the errors on the labelled ones, by Gaussian-process regression, and remove it.

    Args:
        points: (T, W) unit vectors.
        probabilities: (T, C + 1). The last column is for an unknown class, and a row of zeros for no answer.
        given: (T,). The user's labels, or UNSET.

    Returns:
        Probabilities (T, C + 1), in which each labelled image has its label.
    """
    is_given, count = given != UNSET, probabilities.shape[1]
    rows = is_given.nonzero()[:MOST_LABELS, 0]
    has_answer = probabilities.any(1, keepdim=True)
    # Half is the answer itself, since some labelers' probabilities are nearly flat.
    answers = has_answer * (probabilities + F.one_hot(probabilities.argmax(1), count)) / 2
    # Unknown images have nothing in common, so naming some says nothing of the others.
    known = answers[:, :-1]

    def kernel(asked: Tensor) -> Tensor:
        return (LOCALITY * (points[asked] @ points[rows].T - 1)).exp() + SAME_ANSWER * known[asked] @ known[rows].T

    errors = has_answer[rows] * (F.one_hot(given[rows], count) - answers[rows])
    weights = torch.linalg.solve(kernel(rows) + NOISE * torch.eye(len(rows)), errors)
    predicted = torch.cat([kernel(part) @ weights for part in torch.arange(len(points)).split(1024)])
    answers = F.normalize(has_answer * (answers + predicted).clamp(min=0), p=1, dim=1)
    answers[is_given] = F.one_hot(given[is_given], count).float()
    return answers
