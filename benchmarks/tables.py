"""The figures of docs/results.md: every method on Office-31, and on the bench's shapes, on a frozen ResNet-18.

A cell has the settings that `tcpl compare --freeze-backbone` gives it, and is trained by the same code. Only its
accuracy is taken, and no run is written. Each cell is kept in --out as soon as it is done, and is never repeated.
"""

import argparse
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import permutations, product
from pathlib import Path
from typing import NamedTuple

import torch
from bench_tasks import BURST_NOISE, CLOSED_SHAPES, PAIRS
from common import print_hardware, print_table, remembered
from torch import Tensor, nn

from tcpl_plugin.compare import shapes
from tcpl_plugin.compare.grid import BASELINE, GROUPS, Cell, plan
from tcpl_plugin.config import recipes
from tcpl_plugin.data.domains import Domain, read_domain
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.training.builder import build_labeler, build_method, build_training
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.encoding import frozen_views, preprocessing_of, starting_backbone
from tcpl_plugin.training.labelling import Labelling
from tcpl_plugin.training.passes import collect
from tcpl_plugin.training.trainer import Trainer
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.sampling import generator_for

METHODS = [*GROUPS["default"], "nearest-examples+class_shares=even"]
FROZEN = {"backbone": "resnet18.a1_in1k", "freeze_backbone": True}
CPU = torch.device("cpu")


class Task(NamedTuple):
    dataset: str
    source: str
    target: str
    shape: str = shapes.WHOLE
    draw: int = 0


@dataclass(frozen=True)
class Held:
    """`CachedViews` in memory: `maps` (V, N, H, W, D) and `vectors` (V, N, D), with the clean view first."""

    maps: Tensor
    vectors: Tensor
    device: torch.device = CPU

    def __len__(self) -> int:
        return self.vectors.shape[1]

    def pooled(self) -> "Held":
        return Held(self.vectors[:, :, None, None], self.vectors)

    def prefetch(self, indices: Tensor) -> None:
        pass

    def clean(self, indices: Tensor, generator: torch.Generator | None = None) -> Features:
        return self._rows(indices)

    weak = clean

    def strong(self, indices: Tensor, generator: torch.Generator, member: int | None = None) -> Features:
        members = torch.randint(len(self.maps) - 1, indices.shape, generator=generator) if member is None else member
        return self._rows((1 + members) * len(self) + indices)

    def _rows(self, rows: Tensor) -> Features:
        maps, vectors = (part.flatten(0, 1).index_select(0, rows) for part in (self.maps, self.vectors))
        return Features(maps.permute(0, 3, 1, 2), vectors)


@cache
def _domain(folder: Path) -> Domain:
    return read_domain(folder).in_content_order()


@cache
def _backbone() -> tuple:
    config = recipes.resolve("tcpl-paper", FROZEN)
    return config, (backbone := starting_backbone(config, CPU)), preprocessing_of(config, backbone)


@lru_cache(4)
def images(folder: Path, shape: str, draw: int, maps: bool, strong_views: int = 0) -> tuple[Held, Tensor]:
    """The bench's cut of a domain, and its labels. A burst's noise is the same in every cell of a map."""
    domain, (config, backbone, preprocessing) = _domain(folder), _backbone()
    names, classes = domain.names, sorted(set(domain.names))
    keys = [f"{name}/{path.name}" for name, path in zip(names, domain.paths, strict=True)]
    rows = shapes.kept_rows(shape, names, keys, shapes.class_order(shape, names, draw), draw)
    views = frozen_views(config, domain.subset(rows), backbone, preprocessing, strong_views)
    views, every, generator = views if maps else views.pooled(), torch.arange(len(rows)), generator_for(draw, "burst")
    parts = [views.clean(every), *(views.strong(every, generator, member) for member in range(strong_views))]
    vectors = torch.stack([part.pooled for part in parts])
    noise = 1 + (shape == shapes.BURSTS) * BURST_NOISE * torch.randn(vectors.shape[1:], generator=generator)
    cells = torch.stack([part.maps.permute(0, 2, 3, 1) for part in parts]).mul_(noise[:, None, None])
    return Held(cells, vectors * noise), torch.tensor([classes.index(names[row]) for row in rows])


def measure(_: Path, data: Path, task: Task, cell: Cell) -> dict[str, float]:
    config, folder = cell.config, data / task.dataset
    maps, strong_views = HEADS[config.head].needs_patches, config.committee.views * config.uses_committee
    source, labels = images(folder / task.source, shapes.WHOLE, 0, maps)
    target, truth = images(folder / task.target, task.shape, task.draw, maps, strong_views)
    torch.manual_seed(config.seed)
    head = HEADS[config.head](_backbone()[1].out_features, int(labels.max()) + 1, config.section(config.head))
    classifier = Classifier(nn.Identity(), head)
    labeler = build_labeler(config, config.seed) if config.uses_committee else None
    method = build_method(config, classifier, labeler=labeler, target_size=len(target))
    training = build_training(config, method, source, labels, target)
    if not config.pseudo_labels or config.uses_committee:  # it would only take a baseline, for the verdict
        training.callbacks = [callback for callback in training.callbacks if not isinstance(callback, Labelling)]
    trainer = Trainer(training, config, pretrained=True)
    training.run_callbacks()
    for _step in range(config.steps):
        trainer.step()
        training.run_callbacks()
    (answers,) = collect("predicting", classifier, target, lambda seen: [head.scores(head(seen)).argmax(1)])
    return {"accuracy": 100 * (answers == truth).float().mean().item()}


def office_tasks() -> list[Task]:
    return [Task("office31", *pair) for pair in permutations(["amazon", "dslr", "webcam"], 2)]


def shape_tasks(data: Path, every: bool) -> Iterator[Task]:
    """The bench's tasks; or the first draw of each shape on two datasets. The datasets and their pairs take turns."""
    for (turn, shape), (number, (dataset, pairs)) in product(enumerate(CLOSED_SHAPES), enumerate(PAIRS.items())):
        fits = len(set(_domain(data / dataset / pairs[0][0]).names)) >= shapes.FEWEST_CLASSES.get(shape, 1)
        if fits and (every or (turn + number) % 2):
            draws = (0, 1) if every and shape != shapes.WHOLE else (0,)
            chosen = pairs if every else [pairs[turn % len(pairs)]]
            yield from (Task(dataset, *pair, shape, draw) for pair in chosen for draw in draws)


def accuracies(arguments: argparse.Namespace, tasks: list[Task], seeds: list[int]) -> dict[str, Tensor]:
    """(seeds, tasks), by the method's title."""
    found: dict[str, list[float]] = {}
    for seed, task in product(seeds, tasks):
        published = {"dataset": "office31", "source": arguments.data} if task.dataset == "office31" else {}
        for cell in plan(arguments.out, arguments.methods, [], [seed], None, FROZEN | published):
            folder = arguments.out / cell.method.name / "-".join(map(str, task)) / str(seed)
            folder.mkdir(parents=True, exist_ok=True)
            result = remembered(folder, measure, arguments.data, task, cell)
            found.setdefault(cell.title, []).append(result["accuracy"])
    return {title: torch.tensor(values).view(len(seeds), -1) for title, values in found.items()}


def office(arguments: argparse.Namespace) -> None:
    def entry(by_seed: Tensor) -> str:
        return f"{by_seed.mean():.1f}" + (f" ± {statistics.stdev(by_seed.tolist()):.1f}" if len(by_seed) > 1 else "")

    found = accuracies(arguments, tasks := office_tasks(), arguments.seeds)
    header = ["Method", *(f"{task.source[0]}→{task.target[0]}".upper() for task in tasks), "Mean"]
    print_table(header, ([title, *map(entry, [*table.T, table.mean(1)])] for title, table in found.items()))


def by_shape(arguments: argparse.Namespace) -> None:
    tasks = list(shape_tasks(arguments.data, arguments.every_task))
    found = {title: table[0] for title, table in accuracies(arguments, tasks, arguments.seeds[:1]).items()}
    groups = [torch.tensor([task.shape == shape for task in tasks]) for shape in CLOSED_SHAPES]
    base, rows = next(iter(found.values())), []
    for title, values in found.items():
        means, gains = [values[group].mean().item() for group in groups], values - base
        rows.append([title, *means, values.mean().item(), f"{gains.min():+.1f}", int((gains < -5).sum())])
    print_table([f"{len(tasks)} tasks", *CLOSED_SHAPES, "Mean", "Worst", "Lost over 5"], rows)


def main() -> None:
    tables = {"office": office, "shapes": by_shape}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=tables)
    parser.add_argument("data", type=lambda text: Path(text).absolute(), help=f"holds {', '.join(PAIRS)}")
    parser.add_argument("--out", type=Path, required=True, help="keeps each cell")
    parser.add_argument("--methods", nargs="+", default=METHODS, help="as `tcpl compare` writes them")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="the shapes take the first")
    parser.add_argument("--every-task", action="store_true", help="all of the bench's shapes and pairs")
    arguments = parser.parse_args()
    arguments.methods = [BASELINE, *arguments.methods]
    tables[arguments.table](arguments)
    print_hardware()


if __name__ == "__main__":
    main()
