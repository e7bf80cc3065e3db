"""Working out how a run's report opens: the verdict, and what lies behind it."""

from collections import defaultdict
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.evaluation.grouping import groups_of
from tcpl_plugin.evaluation.predictions import Predictions
from tcpl_plugin.evaluation.verdict import in_words
from tcpl_plugin.report.explanation import Picture
from tcpl_plugin.report.run_report import Opening, Strip
from tcpl_plugin.runs.pages.answers import Answers
from tcpl_plugin.training.passes import pooled_features
from tcpl_plugin.training.task import Task
from tcpl_plugin.training.training import Training

CHANGES_SHOWN = 16
SHOWN_OF_A_GROUP = 8


def build_opening(
    task: Task, training: Training, answers: Answers, predictions: Predictions, metrics: dict[str, Any]
) -> Opening:
    after, truth = predictions.classes, task.target_labels.numpy()
    before, known, adapted = (
        after if answers.before is None else np.array(answers.before),
        truth != UNSET,
        metrics["adapted"],
    )
    accuracy = {"Estimated without labels": (metrics["estimated_source_only_accuracy"], metrics["estimated_accuracy"])}
    if known.any():
        measured = 100 * float((before == truth)[known].mean()), metrics["target_accuracy"]
        accuracy[f"Measured on {known.sum():,} labels"] = measured
    return Opening(
        verdict=metrics["verdict"],
        sentence=in_words(metrics),
        accuracy={name: (first if adapted else None, second) for name, (first, second) in accuracy.items()},
        shares=_shares(task, metrics["class_shares"]),
        changes=_changes_in_words(before, after, truth) if adapted else "",
        changed=[answers.predicted(row, predictions) for row in _telling_changes(before, after)],
        unknown_groups=_unknown_groups(task, training, np.flatnonzero(after == len(task.classes.names))),
    )


def _shares(task: Task, estimated: dict[str, float]) -> dict[str, dict[str, float]]:
    def counted(labels: torch.Tensor) -> dict[str, float]:
        shares = labels.bincount(minlength=len(task.classes.names)) / len(labels)
        return dict(zip(task.classes.predicted_names, shares.tolist(), strict=False))

    columns = {"source": counted(task.labels[: len(task.source)])} if task.has_source else {}
    return columns | {"target, estimated": estimated}


def _changes_in_words(before: np.ndarray, after: np.ndarray, truth: np.ndarray) -> str:
    changed = before != after
    words = f"Adapting changed {changed.sum():,} of {len(after):,} answers."
    if (changed & (truth != UNSET)).any():
        mended, spoilt = ((changed & (made == truth)).sum() for made in (after, before))
        words += f" By the target's labels, {mended:,} became right and {spoilt:,} became wrong."
    return words


def _telling_changes(before: np.ndarray, after: np.ndarray) -> list[int]:
    """One of each kind of change, the commonest kind first, and then a second of each. No label has a say."""
    kinds: dict[tuple[int, int], list[int]] = defaultdict(list)
    for row in np.flatnonzero(before != after).tolist():
        kinds[before[row], after[row]].append(row)
    turns = zip_longest(*sorted(kinds.values(), key=len, reverse=True))
    return [row for turn in turns for row in turn if row is not None][:CHANGES_SHOWN]


def _unknown_groups(task: Task, training: Training, rows: np.ndarray) -> list[Strip]:
    if not len(rows):
        return []
    features, strips = pooled_features(training.classifier, training.views("target"), torch.from_numpy(rows)), []
    for number, group in enumerate(groups_of(features), 1):
        paths = [task.target.paths[row] for row in rows[group[:SHOWN_OF_A_GROUP]]]
        strips.append(Strip(f"Group {number}: {len(group):,} of them", [(path.name, Picture(path)) for path in paths]))
    return strips
