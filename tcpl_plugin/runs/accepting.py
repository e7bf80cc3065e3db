"""Whether a run's answers on a batch can be accepted unseen."""

import logging
import math
from itertools import compress

import numpy as np
import torch

from tcpl_plugin.data.domains import Domain, Images
from tcpl_plugin.evaluation.predictions import Predictions, predict
from tcpl_plugin.evaluation.rejection import RISK, looks_random, threshold_for
from tcpl_plugin.evaluation.shift import Reference, has_shifted
from tcpl_plugin.runs.checking import draw_of, keys_of, recognised, trained_on
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.sampling import UNSET

logger = logging.getLogger(__name__)

HOW_TO_DRAW = "Draw one with `tcpl suggest RUN --random --count 100 --out check.csv`; for new images, add --target."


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
    truth, draw = run.card.classes.required_labels(sample).numpy(), draw_of(run.target_record, sample)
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
    if paths := [str(path) for path in compress(sample.paths, trained_on(run.target_record, keys_of(sample)))]:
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
            f"That needs about {threshold.more_labels} more labels, if they bear these out."
            if threshold.more_labels
            else "More labels are unlikely to help, since even the surest answers are wrong too often.",
        )
    return threshold.confidence
