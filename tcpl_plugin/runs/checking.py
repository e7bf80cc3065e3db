"""What a domain's labels say of a run: its accuracy, and its gain over the baseline. Neither is given if biased."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tcpl_plugin.data.decoding import Item
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.evaluation.predictions import Predictions, score, wilson_interval
from tcpl_plugin.evaluation.verdict import UNMEASURED, Draw, measure_gain, measure_gain_on_sample, read_draw
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.runs.records import TargetRecord
from tcpl_plugin.training.classifier import ModelCard
from tcpl_plugin.training.task import DIGEST_LENGTH, digests_in
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.sampling import UNSET

BY_CHANCE = 0.001
"""A file whose images are all changed answers is no random sample, if one would be so less often than this."""


class Checked(NamedTuple):
    scores: dict[str, Any] | None
    """As from `score`. None if no label is fit to measure accuracy."""
    verdict: dict[str, Any]
    """`verdict`, `gain`, `gain_interval`, and what metrics.json says of the baseline and of the changed answers."""
    notes: list[str]
    """What was left out and why, for the user."""


def keys_of(domain: Domain) -> list[str]:
    """What a `TargetRecord` knows each image by."""
    return [digest[:DIGEST_LENGTH] for digest in domain.digests]


def trained_on(record: TargetRecord, keys: Collection[str]) -> np.ndarray:
    """Marks the images whose labels the run was given, in its source or with --labels."""
    seen = {*record.labelled, *record.source}
    return np.array([key in seen for key in keys], bool)


def changed_answers(record: TargetRecord) -> set[str]:
    """The target's images whose answers are not the baseline's, without those that were trained on."""
    return {key for key in _judged(record) if record.answers[key] != record.baseline[key]}


def draw_of(record: TargetRecord, domain: Domain) -> Draw:
    """As the file says. A sheet of changed answers that has lost its column `drawn` is still taken for one."""
    changed, keys = changed_answers(record), set(keys_of(domain))
    draw = read_draw(domain, changed)
    if draw.plain.all() and keys <= changed and (len(changed) / len(record.answers)) ** len(keys) < BY_CHANCE:
        return Draw(random=~draw.plain, changed=draw.plain, plain=~draw.plain)
    return draw


def check(
    record: TargetRecord, card: ModelCard, domain: Domain, labels: np.ndarray, predictions: Predictions
) -> Checked:
    """`labels` are the domain's, as positions in `true_names` or UNSET. Images that were trained on never judge."""
    keys = keys_of(domain)
    after = predictions.classes
    draw = draw_of(record, domain)
    is_source = set(keys) <= set(record.source)  # whoever asks for that means it
    is_trained_on = trained_on(record, keys) & (not is_source)
    draw = Draw(*(marks & ~is_trained_on for marks in draw))
    truth = np.where(is_trained_on, UNSET, labels)
    known, fair = truth != UNSET, draw.random | draw.plain
    scores = score(predictions, np.where(fair, truth, UNSET), card.classes.true_names, card.calibration)
    before = np.array([record.baseline.get(key, UNSET) for key in keys])
    is_its_own = record.answers and record.baseline_name and not record.baseline  # a source-only run
    baseline = after if is_its_own else before
    judged, changed = _judged(record), changed_answers(record)
    verdict = (UNMEASURED if is_source else _gain(record, keys, before, after, truth, draw)) | {
        "baseline": record.baseline_name,
        "baseline_description": record.baseline_description,
        "baseline_accuracy": None,
        "changed_images": len(changed) if judged else None,
        "changed_share": len(changed) / len(judged) if judged else None,
    }
    if scores:
        right, skipped = int((after == truth)[fair].sum()), int((fair & ~known).sum())
        scores["accuracy_interval"] = wilson_interval(right, scores["images"], skipped)
        if (baseline[fair & known] != UNSET).all():
            verdict["baseline_accuracy"] = 100 * float((baseline == truth)[fair & known].mean())
    counts = {
        "are the source's, so this is the accuracy on training images": known & is_source,
        "were trained on, and are left out": is_trained_on & (labels != UNSET),
        "are changed answers, which measure the gain but no accuracy. For that, use `tcpl suggest --random`": (
            draw.changed & known
        ),
        "were chosen to teach, or drawn from another run's changed answers, so they give no accuracy and stand for no "
        "other image. Draw a sample for this run with `tcpl suggest --changed` or `--random`": (
            known & ~fair & ~draw.changed
        ),
        "have no label. They may be the hard ones, so the intervals allow for any": (fair | draw.changed) & ~known,
        "are not of the run's target or --test, so the baseline's answers are unknown, and there is no verdict": (
            fair & known & (baseline == UNSET) & bool(record.baseline_name)
        ),
    }
    notes = [f"{marks.sum()} of these images {reason}." for reason, marks in counts.items() if marks.any()]
    return Checked(scores, verdict, notes)


def recognised(run: StoredRun, domain: Domain) -> Domain:
    """Images in memory, with the digests of the target's files that hold the same pixels."""
    if isinstance(domain.paths[0], Item) and (run.target_record.baseline or run.target_record.labelled):
        with suppress(TcplError):  # the target has gone, or was not in files
            return replace(domain, digests=digests_in(run.training_domain("target"), domain))
    return domain


def most_precise(*checked: Checked) -> dict[str, Any]:
    """Of the verdicts from a labelled target and a test set, the one with the narrowest interval."""
    return min((one.verdict for one in checked), key=lambda verdict: np.ptp(verdict["gain_interval"] or [-200, 200]))


def _judged(record: TargetRecord) -> set[str]:
    """The target's images on which the run can be compared with its baseline."""
    return (record.answers.keys() & record.baseline.keys()) - {*record.labelled, *record.source}


def _gain(
    record: TargetRecord, keys: list[str], before: np.ndarray, after: np.ndarray, truth: np.ndarray, draw: Draw
) -> dict[str, Any]:
    """On the whole target from its changed answers, or else on whatever the images are a random sample of."""
    judged = _judged(record)
    within = np.array([key in judged for key in keys])
    holds_every_change = within[draw.random].all() and changed_answers(record) <= set(keys)
    if draw.random.any() and not draw.changed.any() and not holds_every_change:
        if (before[draw.random] == UNSET).any():
            return dict(UNMEASURED)
        return measure_gain_on_sample(before[draw.random], after[draw.random], truth[draw.random])
    here = np.stack([before, after, truth, draw.changed], 1)[within]
    rest = [(record.baseline[key], record.answers[key], UNSET, False) for key in judged.difference(keys)]
    before, after, truth, sampled = np.concatenate([here, np.array(rest, int).reshape(-1, 4)]).T
    return measure_gain(before, after, truth, sampled.astype(bool))
