"""The labelers on the bench, in points over source-only. Each part prints its figures of docs/results.md."""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from unittest import mock

import torch
from bench_tasks import CLOSED_SHAPES, PAIRS, Bench, Task
from common import in_new_process, peak_gib, print_hardware, print_table
from torch import Tensor

import tcpl_plugin
from tcpl_plugin.compare.shapes import OPEN, WHOLE
from tcpl_plugin.labelers.proposal import Hints, propose
from tcpl_plugin.runs.suggest import worth_labelling
from tcpl_plugin.utils.sampling import UNSET

ABLATIONS = {
    "graph.WIDTH": (64, 512),
    "graph.NEIGHBOURS": (3, 12),
    "graph.SMOOTHING": (3, 48),
    "graph.COPY_RADIUS": (0, 0.5),
    "clustering.MAJORITY": (0.3, 0.999),
    "clustering.MARGIN": (1, 3),
    "clustering.ROUNDS": (1, 20),
    "clustering.SHARPNESS": (10, 40),
    "clustering.TARGET_LINKS": (0, 5),
    "clustering.SOURCE_LINKS": (0, 20),
    "clustering.SHRINKAGE": (0.02, 10),
    "clustering.BALANCE": (0, 1),
}
OTHER_PAIRS = {
    "office31": [("amazon", "dslr"), ("webcam", "dslr")],
    "pacs": [("cartoon", "photo"), ("cartoon", "art"), ("art", "cartoon")],
}
SUMMARY = ["Mean", "Worst", "Worst, ordinary", "Lost over 5"]


def answers(task: Task, **how: object) -> Tensor:
    return propose(*task.arrays, baseline=task.probe(task.target), **how).labels


def baseline(task: Task) -> float:
    return task.accuracy(task.probe(task.target).argmax(1))


def gains(tasks: Sequence[Task], **how: object) -> list[float]:
    return [task.accuracy(answers(task, **how)) - baseline(task) for task in tasks]


def where(tasks: Sequence[Task], values: Sequence[float], keep: Callable[[Task], bool]) -> list[float]:
    return [value for task, value in zip(tasks, values, strict=True) if keep(task)]


def means_by(field: str, names: Sequence[str], tasks: Sequence[Task], values: Sequence[float]) -> list[float | str]:
    groups = (where(tasks, values, lambda task, name=name: getattr(task, field) == name) for name in names)
    return [statistics.mean(group) if group else "" for group in groups]


def summary(tasks: Sequence[Task], values: Sequence[float]) -> list[float]:
    """An ordinary task has 100 target images or more, of which source-only gets half right."""
    ordinary = where(tasks, values, lambda task: len(task.truth) >= 100 and baseline(task) >= 50)
    return [statistics.mean(values), min(values), min(ordinary), sum(value < -5 for value in values)]


def by_shape(name: str, tasks: Sequence[Task], values: Sequence[float]) -> list[object]:
    return [name, *means_by("shape", CLOSED_SHAPES, tasks, values), *summary(tasks, values)]


def labelers(bench: Bench) -> None:
    tasks, others = list(bench.tasks()), list(bench.tasks(pairs=OTHER_PAIRS))
    names = "clustering", "clustering-even", "propagation", "spl"
    rows = [by_shape(name, tasks, gains(tasks, labeler=name)) for name in names]
    print_table(["", *CLOSED_SHAPES, *SUMMARY], [*rows, by_shape("clustering, other pairs", others, gains(others))])
    print_table(
        ["", "Source-only", *names],
        [
            [" → ".join(task.pair), baseline(task), *(task.accuracy(answers(task, labeler=name)) for name in names)]
            for task in tasks + others
            if task.shape == WHOLE
        ],
    )


def ablations(bench: Bench) -> None:
    """Each constant, lower and higher. Then, for each dataset, the variant that the other three would choose."""
    tasks = list(bench.tasks())
    variants = {"as shipped": gains(tasks)}
    for constant, values in ABLATIONS.items():
        module, name = constant.split(".")
        for value in values:
            with mock.patch.object(importlib.import_module(f"tcpl_plugin.labelers.{module}"), name, value):
                variants[f"{name} = {value}"] = gains(tasks)
    print_table(["", *SUMMARY], [[name, *summary(tasks, values)] for name, values in variants.items()])
    rows = []
    for dataset in PAIRS:
        is_left_out = [task.dataset == dataset for task in tasks]

        def part(values: Sequence, left_out: bool, marks: list[bool] = is_left_out) -> list:
            return [value for value, mark in zip(values, marks, strict=True) if mark == left_out]

        chosen = max(variants, key=lambda name: statistics.mean(part(variants[name], False)))
        figures = summary(part(tasks, True), part(variants[chosen], True))
        rows.append([dataset, chosen, *figures, statistics.mean(part(variants["as shipped"], True))])
    print_table(["Left out", "Chosen on the others", *SUMMARY, "Mean, as shipped"], rows)


def labels(bench: Bench) -> None:
    """Twenty labels, on the images that `tcpl suggest` would choose. The other images are scored."""
    rows = []
    for name, pairs in {"bench": PAIRS, "other pairs": OTHER_PAIRS}.items():
        tasks, values = [task for task in bench.tasks(pairs=pairs) if len(task.truth) >= 100], []
        for task in tasks:
            given = torch.full_like(task.truth, UNSET)
            asked = worth_labelling(task.target, given != UNSET, 20, seed=0)
            given[asked] = task.truth[asked]
            wins = (answers(task, hints=Hints(given=given, suggested=asked)) == task.truth).int() - (
                task.probe(task.target).argmax(1) == task.truth
            ).int()
            values.append(100 * wins[given == UNSET].float().mean().item())
        rows.append(by_shape(f"{name}, {len(tasks)} tasks", tasks, values))
    print_table(["", *CLOSED_SHAPES, *SUMMARY], rows)


def unknown(bench: Bench) -> None:
    def h_score(task: Task) -> float:
        is_right, is_unknown = (
            (answers(task, hints=Hints(unknown=True)) == task.truth).float(),
            task.truth == task.num_classes,
        )
        return 100 * statistics.harmonic_mean([is_right[part].mean().item() for part in (is_unknown, ~is_unknown)])

    tasks = list(bench.tasks([OPEN]))
    scores = list(map(h_score, tasks))
    print_table(
        ["", *PAIRS, "Mean"], [["H-score", *means_by("dataset", PAIRS, tasks, scores), statistics.mean(scores)]]
    )
    tasks = list(bench.tasks())
    wrong = [
        100 * (answers(task, hints=Hints(unknown=True)) == task.num_classes).float().mean().item() for task in tasks
    ]
    row = ["Called unknown, %", *means_by("shape", CLOSED_SHAPES, tasks, wrong), max(wrong)]
    print_table(["", *CLOSED_SHAPES, "Most"], [row])


def label_a_large_target(width: int, images: int = 50_000, classes: int = 345) -> list[float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    centres, truth = torch.randn(classes, width), torch.randint(classes, (images,))
    source, target = (torch.randn(images, width).mul_(3) for _ in range(2))
    for features, shift in (source, 0), (target, torch.randn(width) / 2):
        for rows, of_classes in zip(features.split(1024), truth.split(1024), strict=True):
            rows.add_(centres[of_classes] + shift).relu_()
    started = time.process_time()
    found = tcpl_plugin.pseudo_label(source, truth, target)
    return [time.process_time() - started, f"{peak_gib():.2f}", 100 * (found == truth).float().mean().item()]


def scale(_: Bench) -> None:
    """50,000 source and 50,000 target images in 345 classes, as synthetic features, on one core."""
    rows = [[width, *in_new_process(partial(label_a_large_target, width))] for width in (512, 2048)]
    print_table(["Width", "Seconds", "Peak GiB of the process", "Accuracy"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (labelers, ablations, labels, unknown, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    Bench.add_arguments(parser)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](Bench(arguments.data, arguments.features))
    print_hardware()


if __name__ == "__main__":
    main()
