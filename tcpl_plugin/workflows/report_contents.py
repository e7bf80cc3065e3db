"""Working out what a run's report shows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from tcpl_plugin.config import Config
from tcpl_plugin.engine.evidence_store import EvidenceStore
from tcpl_plugin.engine.model_file import ModelCard
from tcpl_plugin.engine.passes import evaluating
from tcpl_plugin.engine.upkeep import Upkeep
from tcpl_plugin.evaluation.accuracy import confusion_matrix
from tcpl_plugin.evaluation.answers import Answers
from tcpl_plugin.evaluation.validators import sample_outputs
from tcpl_plugin.heads.base import UNKNOWN
from tcpl_plugin.report import charts
from tcpl_plugin.report.run_report import Case, Report
from tcpl_plugin.workflows.explain import Explainer
from tcpl_plugin.workflows.galleries import build_gallery
from tcpl_plugin.workflows.task import Task

CASES_SHOWN = 6
POINTS_A_DOMAIN = 300


@dataclass(frozen=True)
class Outcome:
    answers: Answers
    scores: dict[str, Any] | None
    metrics: dict[str, Any]
    log: list[dict[str, Any]]
    warnings: list[str]


def build_report(
    config: Config, task: Task, card: ModelCard, upkeep: Upkeep, store: EvidenceStore, outcome: Outcome
) -> Report:
    head, answers, labels = upkeep.classifier.head, outcome.answers, task.target_labels.numpy()
    explainer = Explainer(head, card.classes.names, card.preprocessing, store) if head.unit_name else None
    by_certainty = np.argsort(answers.certainty, kind="stable")
    wrong = (labels != UNKNOWN) & (labels != answers.classes)
    chosen = {
        "The least certain target images": by_certainty,
        "The worst mistakes": by_certainty[wrong[by_certainty]][::-1],
    }
    with evaluating(upkeep.classifier):
        return Report(
            title=config.task_name,
            figures=_figures(config, task, outcome),
            warnings=outcome.warnings,
            charts=_charts(config, task, upkeep, outcome),
            gallery=build_gallery(task, upkeep, explainer, answers) if explainer else None,
            cases={
                title: _cases(images[:CASES_SHOWN].tolist(), task, upkeep, answers, explainer)
                for title, images in chosen.items()
            },
            scales={path: domain.scale for domain in (task.source, task.target) for path in domain.paths},
        )


def _figures(config: Config, task: Task, outcome: Outcome) -> dict[str, str]:
    accuracy, accepted = outcome.metrics["target_accuracy"], outcome.metrics["pseudo_labels_accepted"]
    return {
        "target accuracy": "no labels" if accuracy is None else f"{accuracy:.1f}%",
        "pseudo-labels accepted": "off" if accepted is None else f"{accepted:.0%}",
        "head": config.head,
        "alignment": config.alignment,
        "frozen backbone" if config.freeze_backbone else "backbone": config.backbone,
        "source and target images": f"{len(task.source):,} and {len(task.target):,}",
        "steps": f"{outcome.metrics['steps']:,} in {outcome.metrics['seconds']:,.0f} s",
    }


def _charts(config: Config, task: Task, upkeep: Upkeep, outcome: Outcome) -> dict[str, Figure]:
    names, labels, store = task.classes.names, task.target_labels.numpy(), upkeep.store
    drawn = {"Losses": charts.losses(outcome.log)}
    if upkeep.committee is not None:
        answered, accepted = (
            np.bincount(column[column != UNKNOWN], minlength=len(names)) for column in (store.answers, store.labels)
        )
        drawn["Pseudo-labels by criterion"] = charts.acceptance_by_criterion(outcome.log)
        drawn["Pseudo-labels by class"] = charts.acceptance_by_class(answered, accepted, names)
    if (scores := outcome.scores) is not None:
        known, names = labels != UNKNOWN, task.classes.true_names[: max(len(names), labels.max() + 1)]
        drawn["Confusion"] = charts.confusion(
            confusion_matrix(labels[known], outcome.answers.classes[known], len(names)), names
        )
        curves = {f"{config.head} head": scores["rejection"]}
        if "linear" in scores:
            curves[f"linear classifier, calibration: {scores['linear']['calibration']}"] = scores["linear"]["rejection"]
        drawn["Rejection"] = charts.rejection(curves)
    drawn["Both domains (t-SNE of the features)"] = charts.domains(*_in_two_dimensions(upkeep))
    return drawn


def _in_two_dimensions(upkeep: Upkeep) -> list[np.ndarray]:
    assert upkeep.target is not None
    source, target = (sample_outputs(upkeep.classifier, v, POINTS_A_DOMAIN)[1] for v in (upkeep.source, upkeep.target))
    features = torch.cat([source, target]).numpy()
    embedding = TSNE(perplexity=min(30, len(features) / 4), max_iter=400, init="random", random_state=0)
    return np.split(embedding.fit_transform(features), [len(source)])


def _cases(images: list[int], task: Task, upkeep: Upkeep, answers: Answers, explainer: Explainer | None) -> list[Case]:
    assert upkeep.target is not None
    cases = []
    for image in images:
        path, truth, explanation = task.target.paths[image], int(task.target_labels[image]), None
        if explainer is not None:
            (explanation,) = explainer.explain(
                [path], upkeep.classifier.backbone(upkeep.target.clean(torch.tensor([image]))), task.target.scale
            )
        label, confidence = task.classes.names[answers.classes[image]], float(answers.confidence[image])
        cases.append(
            Case(path, label, confidence, None if truth == UNKNOWN else task.classes.true_names[truth], explanation)
        )
    return cases
