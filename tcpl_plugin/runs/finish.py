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
from tcpl_plugin.data.views import Views
from tcpl_plugin.evaluation.confidence import with_confidence
from tcpl_plugin.evaluation.predictions import Predictions, predict, target_metrics
from tcpl_plugin.nn.heads.evidence import SOURCE, evidence_images
from tcpl_plugin.runs.checking import check, most_precise
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.lineage import DIGEST_LENGTH, TargetRecord
from tcpl_plugin.runs.model_file import ModelCard
from tcpl_plugin.runs.writer import RunContents, write_run
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.labelling import labelling_of
from tcpl_plugin.training.passes import find_suspects
from tcpl_plugin.training.task import Task
from tcpl_plugin.training.training import Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import flag
from tcpl_plugin.utils.sampling import UNSET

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
    test: tuple[Views, Tensor | None] | None = None
    """The views of the task's test images, and the baseline's class for each."""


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
    predictions = predict(on_views, training.target)
    baseline = training.store.baseline.numpy() if labelling_of(training).has_baseline else None
    adapted = trained.adapts or bool(training.method.needs - {"source"}) or bool(task.labels_given)
    record = _record(trained, predictions, adapted)
    checked = [check(record, card, task.target, task.target_labels.numpy(), predictions)]
    metrics = metrics | target_metrics(checked[0].scores)
    warnings = _warnings(trained, predictions, baseline)
    if task.test is not None and trained.test is not None:
        checked.append(check(record, card, task.test[0], task.test[1].numpy(), predict(on_views, trained.test[0])))
        metrics |= target_metrics(checked[1].scores, "test")
        warnings += [f"In {task.test[0].origin}: {note}" for note in checked[1].notes]
    metrics |= most_precise(*checked) | _described(trained, predictions, adapted)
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
    has_features = labelling.inputs.has_source or (labelling.inputs.stored_source and config.freeze_backbone)
    source = labelling.source_features(training) if has_features else None
    target, proposal = labelling.conclude(training, source)
    choices = {"unknown": config.unknown, "by_neighbours": config.calibrate, "frozen": config.freeze_backbone}
    return with_confidence(classifier, preprocessing, source, target, proposal, **choices), source


def _baseline(config: Config, training: Training) -> tuple[str | None, str | None]:
    """The name of the model that the gain is measured against, and what it is in words. There may be no fair one."""
    if not labelling_of(training).has_baseline:
        return None, None
    if labelling_of(training).inputs.own_logits is not None:
        return (
            "own-model",
            "the run that this one went on from" if config.from_run else "your own classifier, as it came",
        )
    if config.freeze_backbone:
        return "source-only", "a classifier trained on the source alone, on the same frozen backbone"
    return "source-only", "a classifier trained on the source alone, on the backbone before fine-tuning"


def _record(trained: Trained, predictions: Predictions, adapted: bool) -> TargetRecord:
    task, (name, description) = trained.task, _baseline(trained.config, trained.training)

    def by_digest(domain: Domain, answers: Any) -> dict[str, int]:
        return {key[:DIGEST_LENGTH]: answer for key, answer in zip(domain.digests, answers.tolist(), strict=True)}

    before: dict[str, int] = {}
    if name and (adapted or name != "source-only"):  # a source-only run is its own baseline
        before = by_digest(task.target, trained.training.store.baseline)
        if task.test is not None and trained.test is not None and trained.test[1] is not None:
            before = by_digest(task.test[0], trained.test[1]) | before
    return TargetRecord(
        baseline_name=name,
        baseline_description=description,
        baseline=before,
        answers=by_digest(task.target, predictions.classes),
        source=sorted({key[:DIGEST_LENGTH] for key in [*task.earlier_source, *task.source.digests]}),
        labelled=list(task.trained_on),
        held_out=[] if task.test is None else [key[:DIGEST_LENGTH] for key in task.test[0].digests],
        pruned=list(task.pruned),
    )


def _described(trained: Trained, predictions: Predictions, adapted: bool) -> dict[str, Any]:
    """The metrics that need no label of the target."""
    config, task, training = trained.config, trained.task, trained.training
    names = task.classes.predicted_names if config.unknown else task.classes.names
    shares = np.bincount(predictions.classes, minlength=len(names)) / len(predictions.classes)
    labeler: str | None = training.store.proposal.labeler or config.labeler
    if training.method.labeler is not None:
        proposer = training.method.labeler.options.proposer
        labeler = "committee" if config.uses_committee else proposer
    elif labeler == "source-only":  # which stands for the baseline's answers, whichever that is
        labeler = _baseline(config, training)[0] or labeler
    paths = [(task.originals or {}).get(path, path) for part in task.taught for path in part.paths]
    labelled = {(SOURCE, image) for image in range(len(task.source), len(paths))}
    return {
        "adapted": adapted,
        "labeler": labeler if training.self_trains else None,
        "labels": len(task.labels_given),
        "pseudo_labels_accepted": training.acceptance().get("accepted"),
        "class_shares": dict(zip(names, shares.tolist(), strict=True)),
        "unknown_share": float((predictions.classes == len(task.classes.names)).mean()),
        "suspect_labels": sorted(map(str, compress(paths, find_suspects(training).tolist()))),
        "pruned_from_source": task.pruned_from_source,
        "images_held": len(set(evidence_images(trained.classifier.head)) - labelled) + len(task.labels_given),
    }


def _warnings(trained: Trained, predictions: Predictions, baseline: np.ndarray | None) -> list[str]:
    names, training, warnings = trained.card.classes.names, trained.training, []
    baseline = predictions.classes if baseline is None else baseline
    before, after = (np.bincount(a[a != UNSET], minlength=len(names)) for a in (baseline, predictions.classes))
    fewest = max(FEWEST_OF_AN_EMPTIED_CLASS, len(baseline) / len(names) / 2)
    if emptied := [f"{name} ({before[c]})" for c, name in enumerate(names) if before[c] >= fewest and not after[c]]:
        warnings.append(
            f"No target image is answered with these classes, though the baseline gave them many: {', '.join(emptied)}."
            " That is right only if the target lacks them."
        )
    if training.method.labeler is not None and not any(record.get("accepted") for record in training.records):
        warnings.append(
            f"No pseudo-label was ever accepted. Try more {flag('--steps')}, or a lower --committee.threshold."
        )
    return warnings
