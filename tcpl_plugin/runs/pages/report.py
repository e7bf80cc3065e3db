"""Working out what a run's report shows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.views import Views
from tcpl_plugin.evaluation.neighbours import nearest_images
from tcpl_plugin.evaluation.predictions import Predictions
from tcpl_plugin.heads.evidence import EvidenceHead
from tcpl_plugin.report import charts, run_report
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.runs.folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.model_file import ModelCard
from tcpl_plugin.runs.pages.answers import Answers
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.passes import evaluating
from tcpl_plugin.training.task import Task


@dataclass(frozen=True)
class Outcome:
    """What training left: all that the report is made from."""

    config: Config
    task: Task
    card: ModelCard
    classifier: Classifier
    views: Views
    """The target's, in the form that `classifier` takes."""
    predictions: Predictions
    baseline: np.ndarray | None
    """The baseline's class for each target image, or None if the run did not adapt."""
    metrics: dict[str, Any]
    """As in metrics.json."""
    warnings: list[str]


def write_report(outcome: Outcome, folder: RunFolder) -> None:
    """Write the report of a run whose model, evidence and log are in `folder`."""
    task, classifier, predictions = outcome.task, outcome.classifier, outcome.predictions
    labels, explainer, illustrations = task.target_labels.numpy(), None, None
    before = None if outcome.baseline is None else outcome.baseline.tolist()
    answers = Answers(task.target, task.classes, labels.tolist(), before)
    by_certainty = np.argsort(predictions.certainty, kind="stable")
    wrong = (labels != UNSET) & (labels != predictions.classes)
    chosen = {
        "The least certain target images": by_certainty,
        "The worst mistakes": by_certainty[wrong[by_certainty]][::-1],
    }
    with evaluating(classifier):
        if isinstance(classifier.head, EvidenceHead):
            explainer = Explainer(classifier, outcome.card, EvidenceStore(folder.evidence))
            illustrations = explainer.illustrations(nearest_images(classifier, outcome.views), task.target.paths)
        cases = {
            title: answers.explained(rows[:6].tolist(), predictions, explainer, outcome.views)
            for title, rows in chosen.items()
        }
    verdict, log = outcome.metrics["verdict"], folder.read_log()
    report = run_report.Report(
        title=outcome.config.task_name,
        opening=run_report.Opening(verdict, verdict, {}, {"target": dict.fromkeys(task.classes.names, 1)}, "", [], []),
        figures={},
        warnings=outcome.warnings,
        charts={"Losses": charts.losses(log)} if log else {},
        gallery=None,
        cases=cases,
        illustrations=illustrations,
        scales=dict.fromkeys(task.target.paths, task.target.scale),
    )
    run_report.write_report(report, folder.report.parent, RUN_OUTPUT)
