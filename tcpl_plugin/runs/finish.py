"""From a trained model to a finished run: its confidence, its answers on the target, its metrics and its report."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.evaluation.confidence import with_confidence
from tcpl_plugin.evaluation.predictions import Predictions, predict, target_metrics
from tcpl_plugin.nn.head import SOURCE, evidence_images
from tcpl_plugin.runs import settings
from tcpl_plugin.runs.checking import check, most_precise
from tcpl_plugin.runs.folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.records import EvidenceStore, TargetRecord, save_model, write_source_features
from tcpl_plugin.training.builder import Experiment
from tcpl_plugin.training.classifier import Classifier, ModelCard
from tcpl_plugin.training.labelling import labelling_of
from tcpl_plugin.training.passes import find_suspects
from tcpl_plugin.training.task import DIGEST_LENGTH
from tcpl_plugin.training.training import Training
from tcpl_plugin.utils import FORMAT, ranks
from tcpl_plugin.utils.errors import flag
from tcpl_plugin.utils.sampling import UNSET

logger = logging.getLogger(__name__)

FEWEST_OF_AN_EMPTIED_CLASS = 5
"""A baseline gives a class fewer images than this by mistake alone."""


@ranks.rank_zero_only()
def finish(experiment: Experiment, folder: RunFolder, metrics: dict[str, Any]) -> dict[str, Any]:
    """Write the run and return its metrics. Target labels are first looked at here, once the model is final."""
    config, task, training = experiment.config, experiment.task, experiment.training
    digests = [digest for part in task.labelled_domains for digest in part.digests]

    def fill(store: EvidenceStore) -> None:
        store.write(experiment.classifier.head, task.pictures, task.originals, digests)

    if training.target is None:
        metrics = metrics | {"target_accuracy": None}
        write_run(folder, config, experiment.classifier, experiment.card, metrics, fill, training.records)
        return metrics
    classifier, source = calibrated(experiment.classifier, experiment.card.preprocessing, config, training)
    card = experiment.card.model_copy(update={"unknown": config.unknown})
    experiment = replace(experiment, classifier=classifier, card=card)
    on_views, target = experiment.encoded_target
    predictions = predict(on_views, target)
    record = _record(experiment, predictions)
    checked = [check(record, card, task.target, task.target_labels.numpy(), predictions)]
    metrics = metrics | target_metrics(checked[0].scores)
    warnings = _warnings(experiment, predictions)
    if task.test is not None and experiment.test is not None:
        checked.append(check(record, card, task.test[0], task.test[1].numpy(), predict(on_views, experiment.test[0])))
        metrics |= target_metrics(checked[1].scores, "test")
        warnings += [f"In {task.test[0].origin}: {note}" for note in checked[1].notes]
    metrics |= most_precise(*checked) | _described(experiment, predictions)
    for warning in warnings:
        logger.warning("%s", warning)
    write_run(folder, config, classifier, card, metrics, fill, training.records, record, source)
    if config.report:
        from tcpl_plugin.runs.report import write_report  # slow to import

        write_report(experiment, predictions, metrics, warnings, folder)
    return metrics


@ranks.rank_zero_only()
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


def _record(experiment: Experiment, predictions: Predictions) -> TargetRecord:
    task = experiment.task
    name, description = _baseline(experiment.config, experiment.training)

    def by_digest(domain: Domain, answers: Any) -> dict[str, int]:
        return {key[:DIGEST_LENGTH]: answer for key, answer in zip(domain.digests, answers.tolist(), strict=True)}

    before: dict[str, int] = {}
    if name and (experiment.is_adapted or name != "source-only"):  # a source-only run is its own baseline
        before = by_digest(task.target, experiment.training.store.baseline)
        if task.test is not None and experiment.test is not None and experiment.test[1] is not None:
            before = by_digest(task.test[0], experiment.test[1]) | before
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


def _described(experiment: Experiment, predictions: Predictions) -> dict[str, Any]:
    """The metrics that need no label of the target."""
    config, task, training = experiment.config, experiment.task, experiment.training
    names = task.classes.predicted_names if config.unknown else task.classes.names
    shares = np.bincount(predictions.classes, minlength=len(names)) / len(predictions.classes)
    labeler: str | None = training.store.proposal.labeler or config.labeler
    if training.method.labeler is not None:
        proposer = training.method.labeler.options.proposer
        labeler = "committee" if config.uses_committee else proposer
    elif labeler == "source-only":  # which stands for the baseline's answers, whichever that is
        labeler = _baseline(config, training)[0] or labeler
    paths = [(task.originals or {}).get(path, path) for part in task.labelled_domains for path in part.paths]
    labelled = {(SOURCE, image) for image in range(len(task.source), len(paths))}
    return {
        "adapted": experiment.is_adapted,
        "labeler": labeler if training.self_trains else None,
        "labels": len(task.labels_given),
        "pseudo_labels_accepted": training.acceptance().get("accepted"),
        "class_shares": dict(zip(names, shares.tolist(), strict=True)),
        "unknown_share": float((predictions.classes == len(task.classes.names)).mean()),
        "suspect_labels": sorted(map(str, compress(paths, find_suspects(training).tolist()))),
        "pruned_from_source": task.pruned_from_source,
        "images_held": len(set(evidence_images(experiment.classifier.head)) - labelled) + len(task.labels_given),
    }


def _warnings(experiment: Experiment, predictions: Predictions) -> list[str]:
    names, training, warnings = experiment.card.classes.names, experiment.training, []
    baseline = predictions.classes if experiment.baseline is None else experiment.baseline
    before, after = (np.bincount(a[a != UNSET], minlength=len(names)) for a in (baseline, predictions.classes))
    fewest = max(FEWEST_OF_AN_EMPTIED_CLASS, len(baseline) / len(names) / 2)
    emptied = [f"{name} ({before[c]})" for c, name in enumerate(names) if before[c] >= fewest and not after[c]]
    if emptied:
        warnings.append(
            f"No target image is answered with these classes, though the baseline gave them many: {', '.join(emptied)}."
            " That is right only if the target lacks them."
        )
    if training.method.labeler is not None and not any(record.get("accepted") for record in training.records):
        warnings.append(
            f"No pseudo-label was ever accepted. Try more {flag('--steps')}, or a lower --committee.threshold."
        )
    return warnings


def write_run(
    folder: RunFolder,
    config: Config,
    classifier: Classifier,
    card: ModelCard,
    metrics: dict[str, Any],
    fill_evidence: Callable[[EvidenceStore], None],
    log: list[dict[str, Any]],
    record: TargetRecord | None = None,
    source_features: tuple[Tensor, Tensor] | None = None,
) -> None:
    """The one place where a usable run is written. Call it within `folder.writing`, once its labels are stored."""
    if not folder.config.exists():  # one that is there stays, since its user may have edited it
        settings.save(config, folder)
    folder.write_log(log)
    fill_evidence(EvidenceStore(folder.evidence))
    if source_features is not None:
        write_source_features(folder.source_features, *source_features)
    if record is not None:
        record.write(folder.target_record)
    RUN_OUTPUT.write_text(folder.metrics, json.dumps(metrics | {"format": FORMAT}, indent=2) + "\n")
    save_model(folder.model, classifier, card)  # last, since it marks a run as usable
