"""From a trained model to a run's folder: the model file, the evidence, the metrics and the report."""

import logging
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import torch

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.evaluation.predictions import Predictions, predict, score, target_metrics
from tcpl_plugin.evaluation.validators import CONSENSUS, validate
from tcpl_plugin.evaluation.verdict import judge
from tcpl_plugin.report.run_report import write_report
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.lineage import DIGEST_LENGTH, TargetRecord, write_source_features
from tcpl_plugin.runs.model_file import ModelCard, save_model
from tcpl_plugin.runs.pages.report_contents import Outcome, build_report
from tcpl_plugin.training.calibration import Calibration
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.labelling import Consensus
from tcpl_plugin.training.passes import pooled_features
from tcpl_plugin.training.task import Task
from tcpl_plugin.training.training import Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import flag

logger = logging.getLogger(__name__)

COLLAPSED_SHARE = 0.95
MANY_STRANGERS = 0.1


@dataclass(frozen=True)
class Trained:
    config: Config
    task: Task
    classifier: Classifier
    card: ModelCard
    training: Training
    adapts: bool = False
    """Whether a loop that is not ours adapted it, whatever `training` did."""


def write_model(classifier: Classifier, card: ModelCard, task: Task, folder: RunFolder) -> None:
    """The model file comes last, since it marks a run as usable."""
    EvidenceStore(folder.evidence).write(classifier.head, task.pictures, task.originals)
    save_model(folder.model, classifier, card)


def finish(trained: Trained, folder: RunFolder, metrics: dict[str, Any]) -> dict[str, Any]:
    """Target labels are first looked at here, once the model is saved."""
    trained = _concluded(trained, folder)
    task, card, training, store = trained.task, trained.card, trained.training, EvidenceStore(folder.evidence)
    write_model(trained.classifier, card, task, folder)
    classifier, target = trained.classifier.on(training.classifier.backbone), training.views("target")
    predictions, votes = predict(classifier, target), training.store.votes
    judged = torch.ones(len(target), dtype=torch.bool) if task.given is None else task.given == UNSET
    names = card.classes.predicted_names if card.unknown else card.classes.names
    adapted = trained.adapts or bool(training.method.needs - {"source"}) or task.labelled is not None
    verdict = judge(votes, torch.from_numpy(predictions.classes), names, judged, adapted)
    scores = score(predictions, task.target_labels.numpy(), card.classes.true_names, card.calibration)
    log = folder.read_log()
    warnings = _warnings(predictions, card, log, training.self_trains, verdict["stranger_share"])
    for warning in warnings:
        logger.warning("%s", warning)
    metrics = metrics | {
        **target_metrics(scores),
        **_test_metrics(trained),
        "pseudo_labels_accepted": training.store.shares()["accepted"] if training.self_trains else None,
        "validators": validate(classifier, target) | {CONSENSUS: verdict["estimated_accuracy"] / 100},
        **verdict,
    }
    folder.write_metrics(metrics)
    if trained.config.report:
        outcome = Outcome(classifier, predictions, scores, metrics, log, warnings)
        write_report(
            build_report(trained.config, task, card, training, store, outcome), folder.report.parent, RUN_OUTPUT
        )
    return metrics


def calibrated(
    classifier: Classifier, config: Config, training: Training
) -> tuple[Classifier, tuple[torch.Tensor, torch.Tensor] | None]:
    """With its calibration if it is to have one; and the source's features and labels, where they can be had."""
    (consensus,) = (callback for callback in training.callbacks if isinstance(callback, Consensus))
    with ranks.alone():
        if not training.store.has_votes:
            consensus.label(training)
        target, source = pooled_features(training.classifier, training.views("target")), None
        if consensus.knowledge.source_only is None and (config.freeze_backbone or consensus.knowledge.source is None):
            source = consensus.knowledge.source_features(training)
    if config.calibrate or config.unknown:
        calibration = Calibration.fit(target, training.store.votes.probabilities, source).to(training.device)
        classifier = Classifier(classifier.backbone, classifier.head, calibration, config.unknown)
    return classifier, source


def _concluded(trained: Trained, folder: RunFolder) -> Trained:
    """With its calibration. What a later run needs of this one's data is written too."""
    config, task, training = trained.config, trained.task, trained.training
    classifier, source = calibrated(trained.classifier, config, training)
    if source is not None:
        write_source_features(folder.source_features, *source)
    votes, digests = training.store.votes, [digest[:DIGEST_LENGTH] for digest in task.target.digests]
    labelled = [*task.labelled_before, *(() if task.given is None else compress(digests, task.given != UNSET))]
    labelled += [digest[:DIGEST_LENGTH] for digest in (task.labelled.digests if task.labelled else [])]
    TargetRecord(dict(zip(digests, votes.source_only.tolist(), strict=False)), sorted(set(labelled))).write(
        folder.target_record
    )
    return replace(trained, classifier=classifier, card=trained.card.model_copy(update={"unknown": config.unknown}))


def _test_metrics(trained: Trained) -> dict[str, Any]:
    if trained.task.test is None:
        return {}
    (domain, labels), card, device = trained.task.test, trained.card, next(trained.classifier.parameters()).device
    views = ImageViews(domain.paths, card.preprocessing.scaled(domain.scale), trained.config.augment, device, 0)
    predictions = predict(trained.classifier, views)
    return target_metrics(score(predictions, labels.numpy(), card.classes.true_names, None), "test")


def _warnings(
    predictions: Predictions, card: ModelCard, log: list[dict[str, Any]], self_trained: bool, strangers: float
) -> list[str]:
    warnings, counts = [], np.bincount(predictions.classes)
    commonest = card.classes.predicted_names[counts.argmax()]
    steps, rate = flag("--steps"), flag("--optimizer.lr")
    if counts.max() >= COLLAPSED_SHARE * counts.sum() > 1:
        warnings.append(
            f"{counts.max()} of {counts.sum()} target images are answered '{commonest}'. Unless the "
            f"target really is so, training collapsed: try more {steps}, a lower {rate} or a better backbone."
        )
    if self_trained and not any(record.get("accepted") for record in log):
        warnings.append(f"No pseudo-label was ever accepted. Try more {steps}, or a lower --committee.threshold.")
    if strangers >= MANY_STRANGERS and not card.unknown:
        warnings.append(
            f"Up to {strangers:.0%} of the target's images lie in groups that resemble no source class, and each has "
            "been given a class all the same. If the target may hold other classes, add --unknown on."
        )
    return warnings
