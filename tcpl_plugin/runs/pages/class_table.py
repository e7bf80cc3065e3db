"""The report's table by class, and its examples of answers that changed."""

from collections import Counter, defaultdict
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from tcpl_plugin.report.run_report import Tile
from tcpl_plugin.training.task import Task
from tcpl_plugin.utils.sampling import UNSET

CHANGES_SHOWN = 16
FEWEST_TO_HALVE = 6
"""Fewer images than this are halved by chance."""


class Answers(NamedTuple):
    """The target's classes. As in metrics.json, an image that was trained on has no `truth`, and is not `changed`."""

    truth: np.ndarray
    before: np.ndarray | None
    after: np.ndarray
    changed: np.ndarray


def class_table(task: Task, answers: Answers) -> dict[str, list[str]]:
    """Each column's cells, by its title."""
    (truth, before, after, changed), names = answers, task.classes.predicted_names
    names = names if max(truth.max(), after.max()) == len(task.classes.names) else task.classes.names
    labels = range(len(names))

    def counted(classes: np.ndarray) -> list[str]:
        return [f"{count:,} ({count / len(classes):.1%})" for count in np.bincount(classes, minlength=len(names))]

    def accuracy(answers: np.ndarray) -> list[str]:
        return [f"{(answers[truth == c] == c).mean():.1%}" if c in truth else "" for c in labels]

    def commonest_mistake(label: int) -> str:
        mistakes = Counter(after[(truth == label) & (after != label)].tolist())
        return "".join(f"{task.classes.predicted_names[c]} ({count:,})" for c, count in mistakes.most_common(1))

    columns = {"Class": names} | (
        {"In the source": counted(task.labels[: len(task.source)].numpy())} if task.has_source else {}
    )
    columns["Answers"] = counted(after)
    if before is not None:
        columns["Baseline's answers"] = counted(before)
        columns["Changed to it"] = [f"{(after[changed] == c).sum():,}" for c in labels]
        columns["Changed from it"] = [f"{(before[changed] == c).sum():,}" for c in labels]
    if (truth != UNSET).any():
        columns["Target labels"] = [f"{(truth == c).sum():,}" for c in labels]
        if before is not None:
            columns["Baseline's accuracy"] = accuracy(before)
        columns |= {"Accuracy": accuracy(after), "Most often taken for": list(map(commonest_mistake, labels))}
    return columns


def halved_classes(names: list[str], answers: Answers) -> dict[str, str]:
    """What each class lost, if that is half or more of its right answers or of all its answers. The worst is first."""
    truth, before, after, _ = answers
    if before is None:
        return {}
    losses = []
    for label, name in enumerate(names):
        for noun, counted in [("right answers", truth == label), ("answers", np.full(len(truth), True))]:
            had = int((before[counted] == label).sum())
            has = int((after[counted] == label).sum())
            if had >= FEWEST_TO_HALVE and has <= had / 2:
                losses.append((has / had, name, f"its {noun} fell from {had:,} to {has:,}"))
                break
    return {name: words for _, name, words in sorted(losses)}


def telling_changes(task: Task, answers: Answers) -> list[Tile]:
    """One of each kind of change, the commonest kind first, and then a second of each. No label has a say."""
    (truth, before, after, changed), names, kinds = answers, task.classes.predicted_names, defaultdict(list)
    if before is None:
        return []
    for row in np.flatnonzero(changed).tolist():
        kinds[before[row], after[row]].append(row)
    turns = zip_longest(*sorted(kinds.values(), key=len, reverse=True))

    def tile(row: int) -> Tile:
        outcome = {UNSET: "", after[row]: ": now right", before[row]: ": now wrong"}.get(truth[row], ": still wrong")
        return Tile(task.target.paths[row], f"{names[before[row]]} → {names[after[row]]}{outcome}")

    return [tile(row) for row in [row for turn in turns for row in turn if row is not None][:CHANGES_SHOWN]]
