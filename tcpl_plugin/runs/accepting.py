"""Whether a run's answers on a batch can be accepted unseen, and above which confidence."""

import logging
import math
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from tcpl_plugin.data.domains import Domain, Images
from tcpl_plugin.evaluation.confidence import Reference, has_shifted
from tcpl_plugin.evaluation.predictions import Predictions, predict
from tcpl_plugin.runs.checking import draw_of, keys_of, recognised, trained_on
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.sampling import UNSET

logger = logging.getLogger(__name__)

HOW_TO_DRAW = "Draw one with `tcpl suggest RUN --random --count 100 --out check.csv`; for new images, add --target."

RISK = 0.1
"""How often, over draws of the sample, the promise may fail."""
MOST_LABELS = 10_000
SURELY_DIFFERENT = 1e-6
"""A p-value so low that no random sample is refused in practice."""


def differs_from_target(run: StoredRun, predictions: Predictions) -> bool:
    """False for a run that keeps nothing of its target."""
    kept = run.classifier.confidence
    if kept is None or kept.variance is None:
        return False
    reference = Reference(*(kept.get_buffer(name).cpu() for name in Reference._fields))
    return has_shifted(torch.from_numpy(predictions.pooled), reference)


def read_sample(run: StoredRun, labels: Images) -> tuple[Domain, np.ndarray]:
    """The images that were drawn and their labels, UNSET where skipped. Any but a random sample is refused."""
    sample = recognised(run, run.read(labels))
    truth = run.card.classes.required_labels(sample).numpy()
    draw = draw_of(run.target_record, sample)
    if (~draw.plain & ~draw.random & (truth != UNSET)).any():
        raise TcplError(
            f"{sample.origin} is not a random sample: it holds changed answers, or images that were chosen to teach. "
            + HOW_TO_DRAW
        )
    if not draw.random.any():
        raise TcplError(
            f"{sample.origin} is labelled only in part, and nothing says that the part is random. {HOW_TO_DRAW}"
        )
    rows = list({sample.paths[row]: row for row in np.flatnonzero(draw.random).tolist()}.values())  # each once
    sample = sample.subset(rows)
    paths = [str(path) for path in compress(sample.paths, trained_on(run.target_record, keys_of(sample)))]
    if paths:
        raise TcplError(
            f"The run was trained on {len(paths)} images of {sample.origin}, so they cannot check it. "
            f"{HOW_TO_DRAW}{bulleted(paths)}"
        )
    return sample, truth[rows]


def least_confidence(
    run: StoredRun, accuracy: float, sample: Domain, truth: np.ndarray, batch: Domain, answers: Predictions
) -> float:
    """The lowest confidence to accept among the `batch`'s `answers`. Infinite, with a warning, if there is none."""
    found = predict(*run.encoded(sample))
    of_the_target = set(keys_of(sample)) <= run.target_record.answers.keys()
    outdated = of_the_target and not set(sample.digests) <= set(batch.digests) and differs_from_target(run, answers)
    if outdated or not looks_random([found.confidence, found.classes], [answers.confidence, answers.classes]):
        raise TcplError(
            f"{sample.origin} is not a random sample of images like those in {batch.origin}: the two differ. "
            + HOW_TO_DRAW
        )
    threshold = threshold_for(accuracy, found.confidence, found.classes == truth)  # a skipped image counts as wrong
    if math.isinf(threshold.confidence):
        logger.warning(
            "All answers are rejected: %d labels do not show %g%% accuracy with %g%% confidence. %s",
            *(len(sample), 100 * accuracy, 100 * (1 - RISK)),
            f"That needs about {threshold.more_labels} more labels, if they agree with these."
            if threshold.more_labels
            else "More labels are unlikely to help, since even the surest answers are wrong too often.",
        )
    return threshold.confidence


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
    """If the labels to come agree with these, at the best threshold that accepts a fifth of the answers or more."""
    size, wide = int(counts[-1]), counts >= counts[-1] / 5
    for total in np.unique(np.geomspace(size + 1, max(size + 1, MOST_LABELS), 200).round()):
        if (errors[wide] * total / size <= _errors_allowed(counts[wide] * total // size, accuracy)).any():
            return int(total) - size
    return None
