"""From a trained model to a run's folder: the model file, the evidence, the metrics and the report."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcpl_plugin.config import Config
from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.engine.classifier import Classifier
from tcpl_plugin.engine.evidence_store import EvidenceStore
from tcpl_plugin.engine.model_file import ModelCard, save_model
from tcpl_plugin.engine.run_folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.engine.training import Training
from tcpl_plugin.errors import flag
from tcpl_plugin.evaluation.predictions import Predictions, predict, score, target_metrics
from tcpl_plugin.evaluation.validators import validate
from tcpl_plugin.report.run_report import write_report
from tcpl_plugin.workflows.task import Task
from tcpl_plugin.workflows.training.report_contents import Outcome, build_report

logger = logging.getLogger(__name__)

COLLAPSED_SHARE = 0.95


@dataclass(frozen=True)
class Trained:
    config: Config
    task: Task
    classifier: Classifier
    card: ModelCard
    training: Training


def write_model(classifier: Classifier, card: ModelCard, task: Task, folder: RunFolder) -> None:
    """The model file comes last, since it marks a run as usable."""
    EvidenceStore(folder.evidence).write(
        classifier.head, [task.source.paths, task.target.paths], [task.source.scale, task.target.scale]
    )
    save_model(folder.model, classifier, card)


def finish(trained: Trained, folder: RunFolder, metrics: dict[str, Any]) -> dict[str, Any]:
    """Target labels are first looked at here, once the model is saved."""
    task, card, training, store = trained.task, trained.card, trained.training, EvidenceStore(folder.evidence)
    write_model(trained.classifier, card, task, folder)
    predictions = predict(training.classifier, training.views("target"))
    scores = score(predictions, task.target_labels.numpy(), card.classes.true_names, card.calibration)
    log = folder.read_log()
    warnings = _warnings(predictions, card.classes.names, log, training.self_trains)
    for warning in warnings:
        logger.warning("%s", warning)
    metrics = metrics | {
        **target_metrics(scores),
        **_test_metrics(trained),
        "pseudo_labels_accepted": training.store.shares()["accepted"] if training.self_trains else None,
        "validators": validate(training.classifier, training.views("target")),
    }
    folder.write_metrics(metrics)
    if trained.config.report:
        outcome = Outcome(predictions, scores, metrics, log, warnings)
        write_report(
            build_report(trained.config, task, card, training, store, outcome), folder.report.parent, RUN_OUTPUT
        )
    return metrics


def _test_metrics(trained: Trained) -> dict[str, Any]:
    if trained.task.test is None:
        return {}
    (domain, labels), card, device = trained.task.test, trained.card, next(trained.classifier.parameters()).device
    views = ImageViews(domain.paths, card.preprocessing.scaled(domain.scale), trained.config.augment, device, 0)
    predictions = predict(trained.classifier, views)
    return target_metrics(score(predictions, labels.numpy(), card.classes.true_names, None), "test")


def _warnings(predictions: Predictions, names: list[str], log: list[dict[str, Any]], self_trained: bool) -> list[str]:
    warnings, counts = [], np.bincount(predictions.classes)
    steps, rate = flag("--steps"), flag("--optimizer.lr")
    if counts.max() >= COLLAPSED_SHARE * counts.sum() > 1:
        warnings.append(
            f"{counts.max()} of {counts.sum()} target images are answered '{names[counts.argmax()]}'. Unless the "
            f"target really is so, training collapsed: try more {steps}, a lower {rate} or a better backbone."
        )
    if self_trained and not any(record.get("accepted") for record in log):
        warnings.append(f"No pseudo-label was ever accepted. Try more {steps}, or a lower --committee.threshold.")
    return warnings
