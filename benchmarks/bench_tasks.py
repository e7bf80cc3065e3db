"""The bench's 139 tasks: 11 pairs of domains in seven shapes, as pooled features of a frozen ResNet-18."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from tcpl_plugin.compare import shapes
from tcpl_plugin.config import recipes
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.labelers.probe import fit_probe
from tcpl_plugin.training.encoding import frozen_views, preprocessing_of, starting_backbone
from tcpl_plugin.utils.sampling import generator_for

PAIRS = {
    "aerial": [("rsscn", "merced"), ("merced", "rsscn")],
    "office31": [("amazon", "webcam"), ("webcam", "amazon"), ("dslr", "amazon"), ("dslr", "webcam")],
    "solar": [("mono", "poly"), ("poly", "mono")],
    "pacs": [("photo", "art"), ("art", "photo"), ("photo", "cartoon")],
}
CLOSED_SHAPES = [shape for shape in shapes.SHAPES if shape != shapes.OPEN]
BURST_NOISE = 0.03


@dataclass
class Task:
    dataset: str
    pair: tuple[str, str]
    shape: str
    draw: int
    source: Tensor
    labels: Tensor
    target: Tensor
    truth: Tensor
    """(T,). Only for scoring. In the `open` shape, `num_classes` stands for the classes that the source lacks."""
    rows: Tensor
    """(T,). Which of the target domain's images each is."""
    num_classes: int
    probe: Callable[[Tensor], Tensor]
    """The source-only model, from features to logits."""

    @property
    def name(self) -> str:
        return f"{' → '.join(self.pair)} {self.shape} {self.draw}"

    @property
    def arrays(self) -> tuple[Tensor, Tensor, Tensor, int]:
        """The first arguments of `labelers.propose`."""
        return self.source, self.labels, self.target, self.num_classes

    def accuracy(self, answers: Tensor) -> float:
        return 100 * (answers == self.truth).float().mean().item()


@dataclass(frozen=True)
class Bench:
    data: Path
    """Holds DATASET/DOMAIN/CLASS/IMAGE."""
    features: Path
    """Keeps DOMAIN.pt, with `pooled`, `labels`, `classes` and `paths`."""
    seed: int = 0
    """Of the probes."""

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("data", type=Path, help=f"the folder that holds {', '.join(PAIRS)}")
        parser.add_argument("--features", type=Path, required=True, help="a folder that keeps each domain's features")

    def tasks(
        self, of_shapes: Sequence[str] = CLOSED_SHAPES, pairs: dict[str, list[tuple[str, str]]] = PAIRS
    ) -> Iterator[Task]:
        for dataset, pair in [(name, pair) for name in pairs for pair in pairs[name]]:
            count = len(_domain(self, dataset, pair[0])["classes"])
            for shape in (shape for shape in of_shapes if count >= shapes.FEWEST_CLASSES.get(shape, 1)):
                for draw in (0,) if shape == shapes.WHOLE else (0, 1):
                    yield self.task(dataset, pair, shape, draw)

    def task(self, dataset: str, pair: tuple[str, str], shape: str, draw: int) -> Task:
        source, target = (_domain(self, dataset, name) for name in pair)
        is_open = shape == shapes.OPEN
        rows = _cut(target, shapes.WHOLE if is_open else shape, draw)
        features, truth = target["pooled"][rows], target["labels"][rows]
        if shape == shapes.BURSTS:
            features *= 1 + BURST_NOISE * torch.randn(features.shape, generator=generator_for(draw, "burst"))
        kept, labels, classes, probe = _source(self, dataset, pair[0], draw if is_open else None)
        numbers = torch.full((len(source["classes"]),), len(classes)).index_put((classes,), torch.arange(len(classes)))
        return Task(dataset, pair, shape, draw, kept, labels, features, numbers[truth], rows, len(classes), probe)


def _cut(domain: dict, shape: str, draw: int) -> Tensor:
    """Shuffled, so that the order of the rows says nothing about their classes."""
    names = [domain["classes"][label] for label in domain["labels"].tolist()]
    keys = [f"{name}/{Path(path).name}" for name, path in zip(names, domain["paths"], strict=True)]
    rows = torch.tensor(shapes.kept_rows(shape, names, keys, shapes.class_order(shape, names, draw), draw))
    return rows[torch.randperm(len(rows), generator=generator_for(draw, "order"))]


@cache
def _source(bench: Bench, dataset: str, name: str, open_draw: int | None) -> tuple[Tensor, Tensor, Tensor, Callable]:
    domain = _domain(bench, dataset, name)
    rows = _cut(domain, shapes.WHOLE, 0) if open_draw is None else _cut(domain, shapes.OPEN, open_draw)
    features, (classes, labels) = domain["pooled"][rows], domain["labels"][rows].unique(return_inverse=True)
    return features, labels, classes, fit_probe(features, labels, len(classes), bench.seed)


@cache
def _domain(bench: Bench, dataset: str, name: str) -> dict:
    if not (file := bench.features / f"{name}.pt").exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(_encoded(bench.data / dataset / name), file)
    return torch.load(file)


def _encoded(folder: Path) -> dict:
    config = recipes.resolve(recipes.DEFAULT_RECIPE, {"backbone": "resnet18.a1_in1k", "freeze_backbone": True})
    backbone, domain = starting_backbone(config, torch.device("cpu")), read_domain(folder).in_content_order()
    views = frozen_views(config, domain, backbone, preprocessing_of(config, backbone)).pooled()
    classes = sorted(set(domain.names))
    return {
        "pooled": views.clean(torch.arange(len(domain.paths))).pooled,
        "labels": torch.tensor([classes.index(name) for name in domain.names]),
        "classes": classes,
        "paths": [str(path) for path in domain.paths],
    }
