"""Working out what a run's report shows. `tcpl_plugin.report` draws it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from tcpl_plugin.config.settings import several
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import open_image
from tcpl_plugin.data.views import ImageViews, Views
from tcpl_plugin.evaluation.health import Health, examine, groups_of
from tcpl_plugin.evaluation.predictions import Predictions, rejection_curve
from tcpl_plugin.evaluation.verdict import LABELS_TO_CHECK, in_words
from tcpl_plugin.nn.head import EvidenceHead, evidence_images
from tcpl_plugin.nn.memory import MemoryHead
from tcpl_plugin.report.cases import Case
from tcpl_plugin.report.figure import loss_chart, rejection_chart
from tcpl_plugin.report.pages import Gallery, Strip, Suspects, Tile, write_pages
from tcpl_plugin.report.site import NO_GRID, Commands, Site, head_in_words
from tcpl_plugin.runs.cases import cases_of, commands_for
from tcpl_plugin.runs.checking import changed_answers, keys_of, trained_on
from tcpl_plugin.runs.explain import Explainer, citations
from tcpl_plugin.runs.folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.records import EvidenceStore, TargetRecord, read_source_features
from tcpl_plugin.training.builder import Experiment
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.passes import collect
from tcpl_plugin.training.task import Task
from tcpl_plugin.utils.outputs import PAGE_PICTURES
from tcpl_plugin.utils.sampling import UNSET

CASES_SHOWN = 4
MOST_EXAMINED = 2048
LABELS_TO_SUGGEST = 20

CHANGES_SHOWN = 16
FEWEST_TO_HALVE = 6
"""Fewer images than this are halved by chance."""

SHOWN_OF_A_KIND = 8
COPY_GROUPS_SHOWN = 4
SUSPECTS_SHOWN = 300

MOST_CITED_SHOWN = 8
MATCHES_SHOWN = 2
LEAST_VALUED_SHOWN = 4


def write_report(
    experiment: Experiment, predictions: Predictions, metrics: dict[str, Any], warnings: list[str], folder: RunFolder
) -> None:
    """Write the report of a run whose other files are in `folder`."""
    task, after = experiment.task, predictions.classes
    before = experiment.baseline if experiment.is_adapted else None
    target = task.target
    is_unknown = torch.from_numpy(after == len(task.classes.names))
    head = experiment.classifier.head
    store = EvidenceStore(folder.evidence)
    commands = commands_for(folder.path)
    frozen = experiment.config.freeze_backbone
    explainer = (
        Explainer(experiment.classifier, experiment.card, store, frozen) if isinstance(head, EvidenceHead) else None
    )
    cited = None if explainer is None else {store.original(*key) for key in evidence_images(head)}
    features = torch.from_numpy(predictions.pooled)
    source = read_source_features(folder.source_features)
    # A script is timed against the same script without us. Content order makes the first images a random sample.
    examined = target.subset(range(len(target))[: MOST_EXAMINED if experiment.config.trained_by.script else None])
    health = examine(examined.paths, target.scale, features[: len(examined)], None if source is None else source[0])
    record, keys = TargetRecord.read(folder.target_record), keys_of(target)
    truth = np.where(trained_on(record, keys), UNSET, task.target_labels.numpy())
    answers = Answers(truth, before, after, np.isin(keys, list(changed_answers(record))))
    scales = {path: scale for side in task.pictures for path, scale in side}
    cases = _cases(experiment, predictions, before, explainer)
    RUN_OUTPUT.clear(folder.report.parent, folder.report.parent / PAGE_PICTURES)
    site = Site(folder.report.parent, RUN_OUTPUT, scales, [case.path for group in cases.values() for case in group])
    write_pages(
        site,
        task.classes.names,
        commands,
        experiment.card.head,
        None if explainer is None else build_gallery(explainer, examined, experiment.encoded_target),
        cases,
        title=experiment.config.task_name,
        health=health_in_words(health, len(examined), len(target)),
        faults=health_strips(health, target),
        verdict=metrics["verdict"],
        summary=in_words(metrics).splitlines(),
        accuracies=_accuracies(metrics),
        warnings=warnings,
        next_steps=_next_steps(experiment, metrics, commands, explains=explainer is not None),
        columns=class_table(task, answers),
        halved=halved_classes(task.classes.names, answers),
        changed=telling_changes(task, answers),
        unknown_groups=unknown_groups(target, features, is_unknown),
        suspects=suspects_of(task, metrics["suspect_labels"], cited, partial(_scores, experiment)),
        images_held=metrics["images_held"],
        figures=_figures(experiment, metrics),
        charts={
            title: site.chart(title.lower(), chart)
            for title, chart in _charts(predictions, truth, folder.read_log()).items()
        },
    )


def _accuracies(metrics: dict[str, Any]) -> dict[str, str]:
    keys = {
        "baseline_accuracy": "the baseline's accuracy",
        "target_accuracy": "this run's, on the target",
        "test_accuracy": "this run's, on the test images",
    }
    return {words: f"{metrics[key]:.1f}%" for key, words in keys.items() if metrics.get(key) is not None}


def _next_steps(experiment: Experiment, metrics: dict[str, Any], commands: Commands, explains: bool) -> dict[str, str]:
    target, steps = experiment.config.target, {}
    page = "Open the page that this writes; its Save button shows the command after that."
    if metrics["verdict"] == "harmed":
        steps["The baseline is better than this run: keep to it, or label some images as below."] = ""
    if (
        metrics["verdict"] == "unsure"
        and metrics.get("changed_images")
        and (experiment.task.target_labels == UNSET).any()
    ):
        count = min(LABELS_TO_CHECK, metrics["changed_images"])
        words = f"Find out whether adapting helped, by labelling {count} of the answers that it changed. {page}"
        steps[words] = commands.on_run("suggest", "--changed", "--count", count, "--out", "changed.csv")
    words = f"Improve the model, by labelling the {LABELS_TO_SUGGEST} images that would teach it most. {page}"
    steps[words] = commands.on_run("suggest", "--count", LABELS_TO_SUGGEST, "--out", "to-label.csv")
    if explains and target is not None:
        words = "See the evidence for every answer, and correct the wrong ones."
        steps[words] = commands.on_run("explain", several(target)[0].absolute(), "--out", "why")
    return steps | {"Export the model, once it is good enough.": commands.on_run("export", "--out", "model.onnx")}


def _views(experiment: Experiment, images: Domain) -> Views:
    """Views for `experiment.classifier`. Training's own may lack the feature maps."""
    preprocessing = experiment.card.preprocessing.scaled(images.scale)
    device = next(experiment.classifier.parameters()).device
    return ImageViews(images.paths, preprocessing, experiment.config.augment, device, memory_gib=0)


def _scores(experiment: Experiment, images: Domain) -> torch.Tensor:
    head = experiment.classifier.head
    views = _views(experiment, images)
    (scores,) = collect("scoring", experiment.classifier, views, lambda features: [head.scores(head(features))])
    return scores


def _cases(
    experiment: Experiment, predictions: Predictions, baseline: np.ndarray | None, explainer: Explainer | None
) -> dict[str, list[Case]]:
    task = experiment.task
    truth = task.target_labels.numpy()
    by_confidence = np.argsort(predictions.certainty, kind="stable")
    wrong = (truth != UNSET) & (truth != predictions.classes)

    def cases(order: np.ndarray) -> list[Case]:
        rows = order[:CASES_SHOWN].tolist()
        images = task.target.subset(rows)
        before = [] if baseline is None else baseline[rows].tolist()
        encoded = experiment.classifier, _views(experiment, images)
        return cases_of(images, task.classes, encoded, explainer, truth[rows].tolist(), before)

    orders = {
        "The least confident answers": by_confidence,
        "The most confident mistakes": by_confidence[wrong[by_confidence]][::-1],
    }
    return {title: cases(order) for title, order in orders.items() if len(order)}


def _figures(experiment: Experiment, metrics: dict[str, Any]) -> dict[str, str]:
    config, task = experiment.config, experiment.task
    is_of_a_loop = config.trained_by.script is not None
    saw_steps = metrics["steps"] is not None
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
    drawn = {"Losses": loss_chart(log)} if log else {}
    known = truth != UNSET
    if known.any():
        curve = rejection_curve((predictions.classes == truth)[known], predictions.certainty[known])
        drawn["Rejection"] = rejection_chart(curve)
    return drawn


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
    truth, before, after, changed = answers
    names = task.classes.predicted_names
    kinds = defaultdict(list)
    if before is None:
        return []
    for row in np.flatnonzero(changed).tolist():
        kinds[before[row], after[row]].append(row)
    turns = zip_longest(*sorted(kinds.values(), key=len, reverse=True))

    def tile(row: int) -> Tile:
        outcome = {UNSET: "", after[row]: ": now right", before[row]: ": now wrong"}.get(truth[row], ": still wrong")
        return Tile(task.target.paths[row], f"{names[before[row]]} → {names[after[row]]}{outcome}")

    return [tile(row) for row in [row for turn in turns for row in turn if row is not None][:CHANGES_SHOWN]]


def _strip(title: str, target: Domain, rows: Sequence[int], most: int = SHOWN_OF_A_KIND) -> Strip:
    return Strip(title, [Tile(target.paths[row], target.paths[row].name) for row in rows[:most]])


def health_in_words(health: Health, examined: int, total: int) -> str:
    counts = {
        "near-copies of another": sum(len(group) - 1 for group in health.near_copies),
        "blank": len(health.blank),
        "corrupt-looking": len(health.noisy),
    }
    images = f"the {total:,} images"
    if examined < total:
        images = f"a random {examined:,} of {images}, on which the gallery rests too,"
    if not any(counts.values()):
        return f"None of {images} is blank, corrupt-looking, or a near-copy of another."
    found = "; ".join(f"{kind}: {count:,}" for kind, count in counts.items() if count)
    return f"Of {images.rstrip(',')}, {found}. Each counts as an image in the figures below."


def health_strips(health: Health, target: Domain) -> list[Strip]:
    kinds = {"Blank": health.blank, "Corrupt-looking": health.noisy}
    strips = [_strip(f"{kind}: {len(rows):,}", target, rows) for kind, rows in kinds.items() if rows]
    strips += [_strip(f"{len(rows):,} near-copies", target, rows, 2) for rows in health.near_copies[:COPY_GROUPS_SHOWN]]
    if health.unlike_source:
        strips.append(_strip("The least like anything in the source. Do they belong?", target, health.unlike_source))
    return strips


def unknown_groups(target: Domain, features: Tensor, is_unknown: Tensor) -> list[Strip]:
    rows = torch.nonzero(is_unknown)[:, 0]
    groups = [rows[group].tolist() for group in groups_of(features[rows])] if len(rows) else []
    return [_strip(f"Group {n}: {len(group):,} of them", target, group) for n, group in enumerate(groups, 1)]


def suspects_of(
    task: Task, listed: Collection[str], cited: Collection[Path] | None, score: Callable[[Domain], Tensor]
) -> Suspects | None:
    """`listed` is `suspect_labels`. `cited` holds the origins of the evidence, or is None if the head keeps none.

    `score` gives the model's scores (N, C) for some images.
    """
    paths, listed = task.source.paths, set(listed)
    origins = [(task.originals or {}).get(path, path) for path in paths]
    rows = [row for row, origin in enumerate(origins) if str(origin) in listed]
    if not rows:
        return None
    rows.sort(key=lambda row: int(task.labels[row]))
    about = f"These source images, {len(rows):,} of {len(paths):,}, look more like another class than their own."
    about += " Each names the other class that the model scores highest."
    if len(rows) > SUSPECTS_SHOWN:
        about += f" The first {SUSPECTS_SHOWN} are here, and metrics.json lists all under suspect_labels."
    if cited is not None and not any(origins[row] in cited for row in rows):
        about += " None is ever cited."
    about += " Correct the wrong ones in your data, and train again."

    rows = rows[:SUSPECTS_SHOWN]
    # The model was trained on these labels, so its best class may well be the wrong label itself.
    others = score(task.source.subset(rows)).scatter(1, task.labels[rows, None], -torch.inf).argmax(1)
    names = task.classes.names
    tiles = []
    for row, other in zip(rows, others.tolist(), strict=True):
        caption = f"labelled {names[task.labels[row]]}: {origins[row].name}. Looks like {names[other]}"
        tiles.append(Tile(paths[row], caption, origin=None if cited is None else origins[row]))
    return Suspects(about, tiles)


def build_gallery(explainer: Explainer, target: Domain, encoded: tuple[Classifier, Views]) -> Gallery:
    """For each class its most cited pictures, or each of its prototypes with its best matches in the target."""
    head = explainer.head
    winners, cited = citations(*encoded, torch.arange(len(target)))
    # Every answer of a class cites all its prototypes, so counts would not rank them.
    has_prototypes = explainer.origins.boxes is not None

    def tile(label: int, unit: int, note: str = "") -> Tile:
        found = explainer.picture(label, unit)
        caption = f"{found.domain} image{'' if found.labelled else ', a guess'}{note}"
        return Tile(found.file, caption, found.region, found.origin)

    def with_matches(label: int, unit: int) -> Strip:
        chosen = (winners == label)[:, None] & (cited.units == unit)
        tiles = [tile(label, unit)]
        for row, term in chosen.nonzero()[cited.similarity[chosen].argsort(descending=True)[:MATCHES_SHOWN]].tolist():
            size = open_image(target.paths[row], target.scale).size
            region = explainer.region(cited.boxes[row, term], size)  # type: ignore[index]
            tiles.append(Tile(target.paths[row], "its match in the target", region))
        return Strip(f"Prototype {unit}", tiles)

    def strips(label: int) -> list[Strip]:
        in_use = (explainer.origins.images[label] != UNSET).nonzero()[:, 0].tolist()
        if has_prototypes:
            return [with_matches(label, unit) for unit in in_use]
        units, counts = cited.units[(winners == label)[:, None] & (cited.units != UNSET)].unique(return_counts=True)
        most = counts.argsort(descending=True, stable=True)[:MOST_CITED_SHOWN]
        tiles = [tile(label, int(units[row]), f"; cited {int(counts[row]):,}×") for row in most]
        found = [Strip(f"The target's answers cite {len(units)} of its {len(in_use)} pictures.", tiles)]
        if isinstance(head, MemoryHead):
            values = head.bank.values[label].tolist()
            least = sorted(in_use, key=values.__getitem__)[:LEAST_VALUED_SHOWN]
            found.append(Strip("The lowest values", [tile(label, u, f"; value {values[u]:.3f}") for u in least]))
        return found

    if not has_prototypes:
        contents = "Here are the pictures of each class that the target's answers cite most."
    else:
        contents = "Here is each prototype, beside its best matches among the target images that were given its class. "
        contents += "Boxes mark the patches." if explainer.has_grid else NO_GRID
    about = f"{head_in_words(explainer.card.head)} {contents}"
    return Gallery(about, {name: strips(label) for label, name in enumerate(explainer.names)})
