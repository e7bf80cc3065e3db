"""Working out what a run's report shows."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from tcpl_plugin.config.settings import Config, several
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.views import ImageViews, Views
from tcpl_plugin.evaluation.accuracy import rejection_curve
from tcpl_plugin.evaluation.health import examine
from tcpl_plugin.evaluation.predictions import Predictions
from tcpl_plugin.evaluation.verdict import LABELS_TO_CHECK, in_words
from tcpl_plugin.nn.heads.evidence import EvidenceHead, evidence_images
from tcpl_plugin.report import charts
from tcpl_plugin.report.cases import Case
from tcpl_plugin.report.commands import Commands
from tcpl_plugin.report.run_report import write_pages
from tcpl_plugin.report.site import Site
from tcpl_plugin.runs.checking import changed_answers, keys_of, trained_on
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.runs.folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.lineage import TargetRecord, read_source_features
from tcpl_plugin.runs.model_file import ModelCard
from tcpl_plugin.runs.pages import faults
from tcpl_plugin.runs.pages.answers import cases_of, commands_for
from tcpl_plugin.runs.pages.class_table import Answers, class_table, halved_classes, telling_changes
from tcpl_plugin.runs.pages.galleries import build_gallery
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.passes import collect
from tcpl_plugin.training.task import Task
from tcpl_plugin.utils.outputs import PAGE_PICTURES
from tcpl_plugin.utils.sampling import UNSET

CASES_SHOWN = 4
MOST_EXAMINED = 2048
LABELS_TO_SUGGEST = 20


@dataclass(frozen=True)
class Outcome:
    """What training left: all that the report is made from."""

    config: Config
    task: Task
    card: ModelCard
    classifier: Classifier
    """The one that takes `views`."""
    views: Views
    """The target's."""
    predictions: Predictions
    baseline: np.ndarray | None
    """The baseline's class for each target image, or None if the run did not adapt."""
    metrics: dict[str, Any]
    """As in metrics.json."""
    warnings: list[str]
    model: Classifier
    """The one that takes images."""


def write_report(outcome: Outcome, folder: RunFolder) -> None:
    """Write the report of a run whose other files are in `folder`."""
    task, metrics, after = outcome.task, outcome.metrics, outcome.predictions.classes
    target, is_unknown = task.target, torch.from_numpy(after == len(task.classes.names))
    head, store, commands = outcome.model.head, EvidenceStore(folder.evidence), commands_for(folder.path)
    frozen = outcome.config.freeze_backbone
    explainer = Explainer(outcome.model, outcome.card, store, frozen) if isinstance(head, EvidenceHead) else None
    cited = None if explainer is None else {store.original(*key) for key in evidence_images(head)}
    features, source = torch.from_numpy(outcome.predictions.pooled), read_source_features(folder.source_features)
    # A script is timed against the same script without us. Content order makes the first images a random sample.
    examined = target.subset(range(len(target))[: MOST_EXAMINED if outcome.config.trained_by.script else None])
    health = examine(examined.paths, target.scale, features[: len(examined)], None if source is None else source[0])
    record, keys = TargetRecord.read(folder.target_record), keys_of(target)
    truth = np.where(trained_on(record, keys), UNSET, task.target_labels.numpy())
    answers = Answers(truth, outcome.baseline, after, np.isin(keys, list(changed_answers(record))))
    scales, cases = {path: scale for side in task.pictures for path, scale in side}, _cases(outcome, explainer)
    RUN_OUTPUT.clear(folder.report.parent, folder.report.parent / PAGE_PICTURES)
    site = Site(folder.report.parent, RUN_OUTPUT, scales, [case.path for group in cases.values() for case in group])
    write_pages(
        site,
        task.classes.names,
        commands,
        outcome.card.head,
        None if explainer is None else build_gallery(explainer, examined, (outcome.classifier, outcome.views)),
        cases,
        title=outcome.config.task_name,
        health=faults.health_in_words(health, len(examined), len(target)),
        faults=faults.health_strips(health, target),
        verdict=metrics["verdict"],
        summary=in_words(metrics).splitlines(),
        accuracies=_accuracies(metrics),
        warnings=outcome.warnings,
        next_steps=_next_steps(outcome, commands, explains=explainer is not None),
        columns=class_table(task, answers),
        halved=halved_classes(task.classes.names, answers),
        changed=telling_changes(task, answers),
        unknown_groups=faults.unknown_groups(target, features, is_unknown),
        suspects=faults.suspects_of(task, metrics["suspect_labels"], cited, partial(_scores, outcome)),
        images_held=metrics["images_held"],
        figures=_figures(outcome),
        charts={
            title: site.chart(title.lower(), chart)
            for title, chart in _charts(outcome.predictions, truth, folder.read_log()).items()
        },
    )


def _accuracies(metrics: dict[str, Any]) -> dict[str, str]:
    keys = {
        "baseline_accuracy": "the baseline's accuracy",
        "target_accuracy": "this run's, on the target",
        "test_accuracy": "this run's, on the test images",
    }
    return {words: f"{metrics[key]:.1f}%" for key, words in keys.items() if metrics.get(key) is not None}


def _next_steps(outcome: Outcome, commands: Commands, explains: bool) -> dict[str, str]:
    metrics, target, steps = outcome.metrics, outcome.config.target, {}
    page = "Open the page that this writes; its Save button shows the command after that."
    if metrics["verdict"] == "harmed":
        steps["The baseline is better than this run: keep to it, or label some images as below."] = ""
    if metrics["verdict"] == "unsure" and metrics.get("changed_images") and (outcome.task.target_labels == UNSET).any():
        count = min(LABELS_TO_CHECK, metrics["changed_images"])
        words = f"Find out whether adapting helped, by labelling {count} of the answers that it changed. {page}"
        steps[words] = commands.on_run("suggest", "--changed", "--count", count, "--out", "changed.csv")
    words = f"Improve the model, by labelling the {LABELS_TO_SUGGEST} images that would teach it most. {page}"
    steps[words] = commands.on_run("suggest", "--count", LABELS_TO_SUGGEST, "--out", "to-label.csv")
    if explains and target is not None:
        words = "See the evidence for every answer, and correct the wrong ones."
        steps[words] = commands.on_run("explain", several(target)[0].absolute(), "--out", "why")
    return steps | {"Export the model, once it is good enough.": commands.on_run("export", "--out", "model.onnx")}


def _views(outcome: Outcome, images: Domain) -> Views:
    """Views for `outcome.model`. Training's own may lack the feature maps."""
    preprocessing = outcome.card.preprocessing.scaled(images.scale)
    device = next(outcome.model.parameters()).device
    return ImageViews(images.paths, preprocessing, outcome.config.augment, device, memory_gib=0)


def _scores(outcome: Outcome, images: Domain) -> torch.Tensor:
    head = outcome.model.head
    views = _views(outcome, images)
    (scores,) = collect("scoring", outcome.model, views, lambda features: [head.scores(head(features))])
    return scores


def _cases(outcome: Outcome, explainer: Explainer | None) -> dict[str, list[Case]]:
    task, predictions = outcome.task, outcome.predictions
    truth, by_confidence = task.target_labels.numpy(), np.argsort(predictions.certainty, kind="stable")
    wrong = (truth != UNSET) & (truth != predictions.classes)

    def cases(order: np.ndarray) -> list[Case]:
        rows = order[:CASES_SHOWN].tolist()
        images, before = task.target.subset(rows), [] if outcome.baseline is None else outcome.baseline[rows].tolist()
        encoded = outcome.model, _views(outcome, images)
        return cases_of(images, task.classes, encoded, explainer, truth[rows].tolist(), before)

    orders = {
        "The least confident answers": by_confidence,
        "The most confident mistakes": by_confidence[wrong[by_confidence]][::-1],
    }
    return {title: cases(order) for title, order in orders.items() if len(order)}


def _figures(outcome: Outcome) -> dict[str, str]:
    config, task, metrics = outcome.config, outcome.task, outcome.metrics
    is_of_a_loop, saw_steps = config.trained_by.script is not None, metrics["steps"] is not None
    figures = {
        "frozen backbone" if config.freeze_backbone else "backbone": config.backbone,
        "head": config.head,
        "labeler": metrics["labeler"] or ("none" if saw_steps else ""),
        "alignment": " + ".join(config.alignments) or ("" if is_of_a_loop else "none"),
        "source and target images": f"{len(task.source):,} and {len(task.target):,}",
        **({"pruned images left out": f"{task.pruned_from_source:,}"} if task.pruned_from_source else {}),
        "labels of yours": f"{metrics['labels']:,}",
        "steps": f"{metrics['steps']:,} in {metrics['seconds']:,.0f} s" if saw_steps else "",
    }
    return {name: text for name, text in figures.items() if text}


def _charts(predictions: Predictions, truth: np.ndarray, log: list[dict[str, Any]]) -> dict[str, Figure]:
    drawn = {"Losses": charts.losses(log)} if log else {}
    if (known := truth != UNSET).any():
        curve = rejection_curve((predictions.classes == truth)[known], predictions.certainty[known])
        drawn["Rejection"] = charts.rejection(curve)
    return drawn
