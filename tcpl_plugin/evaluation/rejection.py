"""A confidence above which answers are as accurate as promised, from a random labelled sample.

Learn then Test (Angelopoulos et al., arXiv 2110.01052), with binomial tests in a fixed sequence.
"""

from typing import NamedTuple

import numpy as np

RISK = 0.1
"""How often, over draws of the sample, the promise may fail."""
MOST_LABELS = 10_000
SURELY_DIFFERENT = 1e-6
"""A p-value so low that no random sample is refused in practice."""


class Threshold(NamedTuple):
    confidence: float
    """The lowest to accept. Infinite if the sample supports none."""
    more_labels: int | None
    """Then, about how many more would support one; None if the sample suggests that no number would."""


def threshold_for(accuracy: float, confidence: np.ndarray, correct: np.ndarray) -> Threshold:
    """Lower the threshold for as long as the sample's errors above it are too few for a worse `accuracy` to explain.

    Args:
        accuracy: Between 0 and 1.
        confidence: (N,), of the sample's answers.
        correct: (N,), whether each is right.
    """
    values, group, sizes = np.unique(-confidence, return_inverse=True, return_counts=True)
    counts, errors = sizes.cumsum(), np.bincount(group, weights=~correct).cumsum()
    allowed = _errors_allowed(counts, accuracy)
    # A threshold that allows no more errors than the one before could only end the sequence early.
    tested = np.diff(allowed, prepend=-1) > 0
    tested[-1] = allowed[-1] >= 0
    passed = np.logical_and.accumulate(errors[tested] <= allowed[tested])
    if passed.any():
        return Threshold(-float(values[tested][passed][-1]), 0)
    return Threshold(np.inf, _more_labels(accuracy, counts, errors))


def looks_random(sample: list[np.ndarray], whole: list[np.ndarray]) -> bool:
    """Whether each measure, such as the confidence, is spread in the sample as in the whole (Kolmogorov-Smirnov)."""
    from scipy.stats import ks_2samp

    return all(ks_2samp(*pair).pvalue > SURELY_DIFFERENT for pair in zip(sample, whole, strict=True))


def _errors_allowed(counts: np.ndarray, accuracy: float) -> np.ndarray:
    """The most among each of `counts` answers that still shows the `accuracy`, or -1."""
    from scipy.stats import binom

    return binom.ppf(RISK, counts, 1 - accuracy) - 1


def _more_labels(accuracy: float, counts: np.ndarray, errors: np.ndarray) -> int | None:
    """If the labels to come bear out these, at the best threshold that accepts a fifth of the answers or more."""
    size, wide = int(counts[-1]), counts >= counts[-1] / 5
    for total in np.unique(np.geomspace(size + 1, max(size + 1, MOST_LABELS), 200).round()):
        if (errors[wide] * total / size <= _errors_allowed(counts[wide] * total // size, accuracy)).any():
            return int(total) - size
    return None
