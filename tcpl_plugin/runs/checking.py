"""What a domain's labels say of a run: its accuracy, and its gain over the baseline. Neither is given if biased."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.items import Item
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.evaluation.accuracy import wilson_interval
from tcpl_plugin.evaluation.draws import Draw, read_draw
from tcpl_plugin.evaluation.predictions import Predictions, score
from tcpl_plugin.evaluation.verdict import UNMEASURED, measure_gain, measure_gain_on_sample
from tcpl_plugin.runs.lineage import DIGEST_LENGTH, TargetRecord
from tcpl_plugin.runs.model_file import ModelCard
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.given_labels import digests_in
from tcpl_plugin.utils.errors import TcplError


class Checked(NamedTuple):
    scores: dict[str, Any] | None
    """As from `score`. None if no label is fit to measure accuracy."""
    verdict: dict[str, Any]
    """`verdict`, `gain`, `gain_interval`, `baseline`, `baseline_accuracy`, `changed_images` and `changed_share`."""
    notes: list[str]
    """What was left out and why, for the user."""


def changed_answers(record: TargetRecord) -> list[str]:
    """The digests of the target's images whose answers are not the baseline's, without those that were trained on."""
    return [key for key, answer in _judged(record).items() if answer != record.baseline[key]]


def check(
    record: TargetRecord, card: ModelCard, domain: Domain, labels: np.ndarray, predictions: Predictions
) -> Checked:
    """`labels` are the domain's, as positions in `true_names` or UNSET. Images that were trained on never judge."""
    changed, taught = changed_answers(record), np.array(record.were_labelled(domain.digests))
    draw = read_draw(domain, changed)
    truth = np.where(taught, UNSET, labels)
    scored = (draw.random | ~draw.stated) & (truth != UNSET)
    scores = score(predictions, np.where(scored, truth, UNSET), card.classes.true_names, card.calibration)
    if scores and (skipped := int((draw.random & ~taught & (truth == UNSET)).sum())):
        right = int((predictions.classes == truth)[scored].sum())
        scores["accuracy_interval"] = wilson_interval(right, int(scored.sum()), skipped)
    keys = [digest[:DIGEST_LENGTH] for digest in domain.digests]
    before = np.array([record.baseline.get(key, UNSET) for key in keys])
    is_its_own_baseline = bool(record.answers) and not record.baseline
    baseline = predictions.classes if is_its_own_baseline else before
    has_baseline = scores is not None and (baseline[scored] != UNSET).all()
    judged = _judged(record)
    verdict = {
        **_gain(record, keys, before, predictions.classes, truth, draw, ~taught),
        "baseline": record.baseline_name,
        "baseline_accuracy": 100 * float((baseline == truth)[scored].mean()) if has_baseline else None,
        "changed_images": len(changed) if judged else None,
        "changed_share": len(changed) / len(judged) if judged else None,
    }
    notes = _notes(draw, taught & (labels != UNSET), truth)
    if scores and record.baseline and verdict["gain"] is None:
        notes.append("There is no verdict: the run has the baseline's answers only for its target and its --test.")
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


def _judged(record: TargetRecord) -> dict[str, int]:
    keys = [key for key in record.answers if key in record.baseline]
    return {
        key: record.answers[key] for key, taught in zip(keys, record.were_labelled(keys), strict=True) if not taught
    }


def _gain(
    record: TargetRecord,
    keys: list[str],
    before: np.ndarray,
    after: np.ndarray,
    truth: np.ndarray,
    draw: Draw,
    untaught: np.ndarray,
) -> dict[str, Any]:
    """On the whole target if the images are among its own, and otherwise on whatever they are a sample of."""
    judged, sampled = _judged(record), (draw.random | draw.changed) & untaught
    within = np.array([key in judged for key in keys])
    if (sampled & ~within).any():
        if (before[sampled] == UNSET).any() or (truth[sampled] == UNSET).all():
            return dict(UNMEASURED)
        return measure_gain_on_sample(before[sampled], after[sampled], truth[sampled])
    rest = judged.keys() - set(keys)
    others = np.array([(record.baseline[key], judged[key], UNSET, False) for key in rest], int).reshape(-1, 4)
    before, after, truth, sampled = np.concatenate([np.stack([before, after, truth, sampled], 1)[within], others]).T
    return measure_gain(before, after, truth, sampled.astype(bool))


def _notes(draw: Draw, taught: np.ndarray, truth: np.ndarray) -> list[str]:
    sampled, known = draw.random | draw.changed, truth != UNSET
    counts = {
        "were trained on, and are left out": taught,
        "are changed answers, which measure the gain but no accuracy. For that, use `tcpl suggest --random`": (
            draw.changed & known
        ),
        "were chosen to teach, or drawn from another run's changed answers, so they give no accuracy and stand for no "
        "other image. Draw a sample for this run with `tcpl suggest --changed` or `--random`": (
            draw.stated & ~sampled & known
        ),
        "were skipped. They may be the hard ones, so the intervals allow for any label": sampled & ~known & ~taught,
    }
    return [f"{marks.sum()} of these images {reason}." for reason, marks in counts.items() if marks.any()]
