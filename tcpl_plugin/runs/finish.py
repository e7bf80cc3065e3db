"""From a trained model to a finished run: its confidence, its answers on the target, its metrics and its report."""

import logging
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.views import Views
from tcpl_plugin.evaluation.confidence import with_confidence
from tcpl_plugin.evaluation.predictions import Predictions, predict, target_metrics
from tcpl_plugin.heads.evidence import SOURCE, evidence_images
from tcpl_plugin.runs.checking import check, most_precise
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.lineage import DIGEST_LENGTH, TargetRecord
from tcpl_plugin.runs.model_file import ModelCard
from tcpl_plugin.runs.writer import RunContents, write_run
from tcpl_plugin.training.assembly import Baseline
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.labelling import labelling_of
from tcpl_plugin.training.passes import find_suspects, pooled_features
from tcpl_plugin.training.task import Task
from tcpl_plugin.training.training import Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import flag

logger = logging.getLogger(__name__)

FEWEST_OF_AN_EMPTIED_CLASS = 5
"""A baseline gives a class fewer images than this by mistake alone."""


@dataclass(frozen=True)
class Trained:
    config: Config
    task: Task
    classifier: Classifier
    """Takes images. The training's own shares its head, and takes the training's views."""
    card: ModelCard
    training: Training
    adapts: bool = False
    """Whether a loop that is not ours adapted it, whatever `training` did."""
    baseline: Baseline | None = None
    test_views: Views | None = None


@ranks.alone()
def finish(trained: Trained, folder: RunFolder, metrics: dict[str, Any]) -> dict[str, Any]:
    """Write the run and return its metrics. Target labels are first looked at here, once the model is final."""
    config, task, training, card = trained.config, trained.task, trained.training, trained.card
    digests = [digest for part in task.taught for digest in part.digests]

    def fill(store: EvidenceStore) -> None:
        store.write(trained.classifier.head, task.pictures, task.originals, digests)

    if training.target is None:
        metrics = metrics | {"target_accuracy": None}
        write_run(folder, RunContents(config, trained.classifier, card, metrics, fill, log=training.records))
        return metrics
    classifier, source = calibrated(trained.classifier, card.preprocessing, config, training)
    on_views, card = classifier.on(training.classifier.backbone), card.model_copy(update={"unknown": config.unknown})
    predictions, baseline = predict(on_views, training.target), training.store.baseline.numpy()
    adapted = trained.adapts or bool(training.method.needs - {"source"}) or bool(task.labels_given)
    record = _record(trained, predictions, adapted)
    checked = [check(record, card, task.target, task.target_labels.numpy(), predictions)]
    metrics = metrics | target_metrics(checked[0].scores)
    warnings = _warnings(trained, predictions, baseline)
    if task.test is not None and trained.test_views is not None:
        checked.append(check(record, card, task.test[0], task.test[1].numpy(), predict(on_views, trained.test_views)))
        metrics |= target_metrics(checked[1].scores, "test")
        warnings += [f"In {task.test[0].origin}: {note}" for note in checked[1].notes]
    metrics |= most_precise(*checked) | _of_the_method(trained, predictions, adapted) | _of_the_images(trained)
    for warning in warnings:
        logger.warning("%s", warning)
    write_run(folder, RunContents(config, classifier, card, metrics, fill, record, source, log=training.records))
    if config.report:
        from tcpl_plugin.runs.pages.report import Outcome, write_report  # slow to import

        answers = on_views, training.target, predictions, baseline if adapted else None
        write_report(Outcome(config, task, card, *answers, metrics, warnings, model=classifier), folder)
    return metrics


@ranks.alone()
def calibrated(
    classifier: Classifier, preprocessing: Preprocessing, config: Config, training: Training
) -> tuple[Classifier, tuple[Tensor, Tensor] | None]:
    """The classifier with its confidence; and the source's features and labels, where they match its backbone."""
    labelling = labelling_of(training)
    if not training.store.has_proposal:
        labelling.label(training)
    has_features = labelling.inputs.has_source or (labelling.inputs.stored_source and config.freeze_backbone)
    source = labelling.source_features(training) if has_features else None
    target = pooled_features(training.classifier, training.views("target"))
    choices = {"unknown": config.unknown, "by_neighbours": config.calibrate}
    return with_confidence(classifier, preprocessing, source, target, training.store.proposal, **choices), source


def _record(trained: Trained, predictions: Predictions, adapted: bool) -> TargetRecord:
    task, baseline = trained.task, trained.baseline or Baseline.source_only(trained.config)

    def by_digest(domain: Domain, answers: Any) -> dict[str, int]:
        return {key[:DIGEST_LENGTH]: answer for key, answer in zip(domain.digests, answers.tolist(), strict=True)}

    before: dict[str, int] = {}
    if adapted or baseline.name != Baseline.name:  # a source-only run is its own baseline
        before = by_digest(task.target, trained.training.store.baseline)
        if task.test is not None and baseline.test_answers is not None:
            before = by_digest(task.test[0], baseline.test_answers) | before
    return TargetRecord(
        baseline_name=baseline.name,
        baseline_description=baseline.description,
        baseline=before,
        answers=by_digest(task.target, predictions.classes),
        source=sorted({key[:DIGEST_LENGTH] for key in [*task.earlier_source, *task.source.digests]}),
        labelled=list(task.trained_on),
        held_out=[] if task.test is None else [key[:DIGEST_LENGTH] for key in task.test[0].digests],
        pruned=list(task.pruned),
    )


def _of_the_method(trained: Trained, predictions: Predictions, adapted: bool) -> dict[str, Any]:
    config, store, classes = trained.config, trained.training.store, trained.card.classes
    names, self_trains = classes.predicted_names if config.unknown else classes.names, trained.training.self_trains
    shares = np.bincount(predictions.classes, minlength=len(names)) / len(predictions.classes)
    labeler = "committee" if config.uses_committee else store.proposal.labeler or config.labeler
    return {
        "adapted": adapted,
        "baseline_description": (trained.baseline or Baseline.source_only(config)).description,
        "labeler": labeler if self_trains else None,
        "labels": len(trained.task.labels_given),
        "pseudo_labels_accepted": store.shares()["accepted"] if self_trains else None,
        "class_shares": dict(zip(names, shares.tolist(), strict=True)),
        "unknown_share": float((predictions.classes == len(classes.names)).mean()),
    }


def _of_the_images(trained: Trained) -> dict[str, Any]:
    task = trained.task
    paths = [(task.originals or {}).get(path, path) for part in task.taught for path in part.paths]
    suspects = find_suspects(trained.training).tolist() if paths else []
    labelled = {(SOURCE, image) for image in range(len(task.source), len(paths))}
    return {
        "suspect_labels": sorted(map(str, compress(paths, suspects))),
        "images_held": len(set(evidence_images(trained.classifier.head)) - labelled) + len(task.labels_given),
    }


def _warnings(trained: Trained, predictions: Predictions, baseline: np.ndarray) -> list[str]:
    names, training, warnings = trained.card.classes.names, trained.training, []
    before, after = (np.bincount(a[a != UNSET], minlength=len(names)) for a in (baseline, predictions.classes))
    fewest = max(FEWEST_OF_AN_EMPTIED_CLASS, len(baseline) / len(names) / 2)
    if emptied := [f"{name} ({before[c]})" for c, name in enumerate(names) if before[c] >= fewest and not after[c]]:
        warnings.append(
            f"No target image is answered with these classes, though the baseline gave them many: {', '.join(emptied)}."
            " That is right only if the target lacks them."
        )
    if trained.config.uses_committee and not any(record.get("accepted") for record in training.records):
        warnings.append(
            f"No pseudo-label was ever accepted. Try more {flag('--steps')}, or a lower --committee.threshold."
        )
    return warnings
