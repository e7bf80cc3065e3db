"""Working out what a run's report shows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.evaluation.accuracy import confusion_matrix
from tcpl_plugin.evaluation.neighbours import nearest_images
from tcpl_plugin.evaluation.predictions import Predictions
from tcpl_plugin.evaluation.validators import sample_outputs
from tcpl_plugin.heads.evidence import EvidenceHead
from tcpl_plugin.report import charts
from tcpl_plugin.report.run_report import Report
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.runs.model_file import ModelCard
from tcpl_plugin.runs.pages.answers import Answers
from tcpl_plugin.runs.pages.galleries import build_gallery
from tcpl_plugin.runs.pages.opening import build_opening
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.passes import evaluating
from tcpl_plugin.training.task import Task
from tcpl_plugin.training.training import Training

CASES_SHOWN = 6
POINTS_A_DOMAIN = 300


@dataclass(frozen=True)
class Outcome:
    classifier: Classifier
    predictions: Predictions
    scores: dict[str, Any] | None
    metrics: dict[str, Any]
    log: list[dict[str, Any]]
    warnings: list[str]


def build_report(
    config: Config, task: Task, card: ModelCard, training: Training, store: EvidenceStore, outcome: Outcome
) -> Report:
    head, predictions, labels = training.classifier.head, outcome.predictions, task.target_labels.numpy()
    explainer = Explainer(outcome.classifier, card, store) if isinstance(head, EvidenceHead) else None
    by_certainty = np.argsort(predictions.certainty, kind="stable")
    wrong = (labels != UNSET) & (labels != predictions.classes)
    chosen = {
        "The least certain target images": by_certainty,
        "The worst mistakes": by_certainty[wrong[by_certainty]][::-1],
    }
    before = training.store.votes.source_only.tolist() if outcome.metrics["adapted"] else None
    answers, views = Answers(task.target, task.classes, task.target_labels.tolist(), before), training.views("target")
    with evaluating(training.classifier):
        gallery = illustrations = None
        if explainer is not None:
            nearest = nearest_images(training.classifier, views)
            gallery = build_gallery(task, training, explainer, predictions, nearest)
            illustrations = explainer.illustrations(nearest, task.target.paths)
        return Report(
            title=config.task_name,
            opening=build_opening(task, training, answers, predictions, outcome.metrics),
            figures=_figures(config, task, outcome),
            warnings=outcome.warnings,
            charts=_charts(config, task, training, outcome),
            gallery=gallery,
            cases={
                title: answers.explained(images[:CASES_SHOWN].tolist(), predictions, explainer, views)
                for title, images in chosen.items()
            },
            illustrations=illustrations,
            scales={path: domain.scale for domain in (*task.taught, task.target) for path in domain.paths},
        )


def _figures(config: Config, task: Task, outcome: Outcome) -> dict[str, str]:
    accepted = outcome.metrics["pseudo_labels_accepted"]
    return {
        "pseudo-labels accepted": "off" if accepted is None else f"{accepted:.0%}",
        "head": config.head,
        "alignment": " + ".join(config.alignments) or "none",
        "frozen backbone" if config.freeze_backbone else "backbone": config.backbone,
        "source and target images": f"{len(task.source):,} and {len(task.target):,}",
        "steps": f"{outcome.metrics['steps']:,} in {outcome.metrics['seconds']:,.0f} s",
    }


def _charts(config: Config, task: Task, training: Training, outcome: Outcome) -> dict[str, Figure]:
    names, labels, store = task.classes.names, task.target_labels.numpy(), training.store
    drawn = {"Losses": charts.losses(outcome.log)}
    if training.store.criteria:
        answered, accepted = (
            np.bincount(column[column != UNSET], minlength=len(names)) for column in (store.answers, store.labels)
        )
        drawn["Pseudo-labels by criterion"] = charts.acceptance_by_criterion(outcome.log)
        drawn["Pseudo-labels by class"] = charts.acceptance_by_class(answered, accepted, names)
    if (scores := outcome.scores) is not None:
        known, names = (
            labels != UNSET,
            task.classes.true_names[: max(len(names), labels.max() + 1, outcome.predictions.classes.max() + 1)],
        )
        drawn["Confusion"] = charts.confusion(
            confusion_matrix(labels[known], outcome.predictions.classes[known], len(names)), names
        )
        curves = {f"{config.head} head": scores["rejection"]}
        if "linear" in scores:
            curves[f"linear classifier, calibration: {scores['linear']['calibration']}"] = scores["linear"]["rejection"]
        drawn["Rejection"] = charts.rejection(curves)
    if len(training.source):
        drawn["Both domains (t-SNE of the features)"] = charts.domains(*_in_two_dimensions(training))
    return drawn


def _in_two_dimensions(training: Training) -> list[np.ndarray]:
    source, target = (
        sample_outputs(training.classifier, v, POINTS_A_DOMAIN)[1] for v in (training.source, training.views("target"))
    )
    features = torch.cat([source, target]).numpy()
    embedding = TSNE(perplexity=min(30, len(features) / 4), max_iter=400, init="random", random_state=0)
    return np.split(embedding.fit_transform(features), [len(source)])
