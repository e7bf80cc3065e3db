"""The default head on four pairs with a frozen backbone: its accuracy, its evidence, wrong labels, and its time."""

import argparse
import logging
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from common import print_hardware, print_table, remembered
from torch.nn import functional as F

import tcpl_plugin
from tcpl_plugin.evaluation.explanations import share_nearer
from tcpl_plugin.labelers.suspects import suspect_labels
from tcpl_plugin.nn.head import SOURCE
from tcpl_plugin.runs.audit import audit
from tcpl_plugin.runs.prune import prune
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.passes import collect
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.files import csv_text

PAIRS = {
    "amazon-webcam": ("office31/amazon", "office31/webcam"),
    "rsscn-merced": ("aerial/rsscn", "aerial/merced"),
    "merced-rsscn": ("aerial/merced", "aerial/rsscn"),
    "photo-art": ("pacs/photo", "pacs/art"),
}
SOURCES = ["aerial/rsscn", "aerial/merced", "pacs/photo", "pacs/art", "pacs/cartoon", "office31/amazon"]
FOLDS = 3


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.data, self.out = arguments, arguments.data.absolute(), arguments.out.absolute()
        self.settings = {"backbone": arguments.backbone, "freeze_backbone": True}

    def domains(self, pair: str) -> list[Path]:
        return [self.data / folder for folder in PAIRS[pair]]

    def run(self, pair: str) -> StoredRun:
        if not (self.out / pair / "model.safetensors").exists():
            tcpl_plugin.train(*self.domains(pair), out=self.out / pair, **self.settings)
        return StoredRun(self.out / pair)

    def table(self, measure: Any) -> None:
        """A column for each pair, and a row for each figure that `measure(bench, scratch folder, pair)` gives."""
        columns = []
        for pair in self.arguments.pairs:
            (folder := self.out / "results" / f"{pair}-{measure.__name__}").mkdir(parents=True, exist_ok=True)
            columns.append(remembered(folder, lambda folder, pair: measure(self, folder, pair), pair))
        print_table(["", *self.arguments.pairs], [[name, *(found[name] for found in columns)] for name in columns[0]])


def listed(file: Path, rows: Iterable[tuple[Path, str]]) -> Path:
    file.write_text(csv_text(["path", "label"], rows), encoding="utf-8")
    return file


def accuracy(bench: Bench, folder: Path, pair: str) -> dict[str, Any]:
    """Each third of the target is held out in turn. Both heads get the same pseudo-labels, which no head affects."""
    (source, target), found = bench.domains(pair), dict[str, list[float]]()
    images = [(path, path.parent.name) for path in sorted(target.glob("*/*"))]
    for fold in range(FOLDS):
        seen = listed(folder / "seen.csv", [row for number, row in enumerate(images) if number % FOLDS != fold])
        test = listed(folder / "test.csv", images[fold::FOLDS])
        for head in ("examples", "linear"):
            with tempfile.TemporaryDirectory() as out:
                settings = bench.settings | {"head": head, "test": test, "seed": fold, "report": False}
                metrics = tcpl_plugin.train(source, seen, out=out, **settings)
            for role in ("target", "test"):
                found.setdefault(f"{role} accuracy, {head}", []).append(metrics[f"{role}_accuracy"])
    return {name: mean(found[name]) for name in sorted(found)}


def cited_pictures(run: StoredRun, target: Path) -> tuple[torch.Tensor, ...]:
    """For each image: pooled features, class, the three cited images, and the largest gap in any of its sums."""
    head = run.head

    def measure(encoded: Features) -> list[torch.Tensor]:
        scores, classes = head.scores(head(encoded)).max(1)
        evidence = head.evidence(encoded, classes)
        terms = evidence.contributions
        gaps = torch.cat([(terms.sum(1) - scores)[:, None], evidence.maps.sum((2, 3)) - terms], 1)
        return [encoded.pooled, classes, head.origins().images[classes[:, None], evidence.units], gaps.abs().amax(1)]

    return tuple(collect("citing", *run.encoded(run.read(target)), measure))


def evidence(bench: Bench, folder: Path, pair: str) -> dict[str, Any]:
    """On the whole target, against the whole class."""
    run, target = bench.run(pair), bench.domains(pair)[1]
    source, (pooled, classes, cited, gaps) = run.training_domain("source"), cited_pictures(run, target)
    classifier, views = run.encoded(source)
    (features,), labels = collect("encoding", classifier, views, lambda e: [e.pooled]), run.card.classes.labels(source)
    nearer = [
        share_nearer(pooled[classes == c], features[pictures[classes == c]], features[labels == c])
        for c in classes.unique()
        for pictures in cited.T
    ]
    rows = torch.randperm(len(pooled), generator=torch.Generator().manual_seed(0))[:32]
    copies = [run.store.picture(SOURCE, image) for image in cited[rows, 0].tolist()]
    on_both = []  # maps that add up to 0, so that their cosine is their correlation
    for pictures in (run.classifier.encode(run.views(copies).clean(torch.arange(32))), views.clean(cited[rows, 0])):
        each = zip(pooled[rows], *Features.of(pictures), strict=True)
        on_both.append(
            torch.stack([run.head.cited_map(x[None], Features(m[None], p[None]), 0) for x, m, p in each]).flatten(1)
        )
    with tempfile.TemporaryDirectory() as out:
        halved = prune(StoredRun(run.folder.path), Path(out), fraction=0.5)
    return {
        "largest gap in a sum": f"{gaps.max():.0e}",
        "images held": run.folder.read_metrics()["images_held"],
        "different pictures cited": len(cited.unique()),
        "% of the class nearer, own features": 100 * torch.cat(nearer).mean().item(),
        "a copy's map against its original's": f"{F.cosine_similarity(*on_both).mean():.2f}",
        "accuracy": halved["accuracy_before"],
        "accuracy after prune --fraction 0.5": halved["accuracy_after"],
    }


def audited(bench: Bench, folder: Path, pair: str) -> dict[str, Any]:
    found = audit(bench.run(pair), bench.domains(pair)[1], bench.arguments.sample)
    figures = {"nearness": found["nearness"], "swap": found["swap"], "deletion": found["deletion"]} | found["stability"]
    return {f"{group}.{name}": f"{value:.3f}" for group, named in figures.items() for name, value in named.items()}


def swapped_labels(bench: Bench, folder: Path, pair: str) -> dict[str, Any]:
    """A tenth of the source gets another class at random."""
    (source, target), generator = bench.domains(pair), torch.Generator().manual_seed(0)
    paths, names = sorted(source.glob("*/*")), sorted(path.name for path in source.iterdir())
    labels = {path: path.parent.name for path in paths}
    swapped = {paths[row] for row in torch.randperm(len(paths), generator=generator)[: len(paths) // 10].tolist()}
    for path in sorted(swapped):
        others = [name for name in names if name != labels[path]]
        labels[path] = others[int(torch.randint(len(others), (), generator=generator))]
    with tempfile.TemporaryDirectory() as out:
        noisy = listed(folder / "source.csv", labels.items())
        suspects = tcpl_plugin.train(noisy, target, out=out, report=False, **bench.settings)["suspect_labels"]
        run = StoredRun(out)
        cited = [run.store.original(SOURCE, image) for image in cited_pictures(run, target)[2].flatten().tolist()]
    return {
        "% of the swaps listed": 100 * len(swapped & set(map(Path, suspects))) / len(swapped),
        "% of the citations mislabelled": f"{100 * mean(path in swapped for path in cited):.2f}",
    }


def clean_sources(bench: Bench) -> None:
    run, shares = bench.run(bench.arguments.pairs[0]), []
    for folder in SOURCES:
        domain = run.read(bench.data / folder)
        labels = torch.tensor([sorted(set(domain.names)).index(name) for name in domain.names])
        (features,) = collect("encoding", *run.encoded(domain), lambda encoded: [encoded.pooled])
        shares.append(100 * suspect_labels(features, labels).float().mean().item())
    print_table(["", *SOURCES], [["% listed", *shares]])


def training_time(bench: Bench, folder: Path, pair: str) -> dict[str, Any]:
    """Processor time of the whole command, by turns, with the features in the cache."""
    source, target = bench.domains(pair)
    command = [sys.executable, "-m", "tcpl_plugin", "train", "--source", source, "--target", target]
    command += ["--backbone", bench.arguments.backbone, "--freeze-backbone"]

    def seconds(recipe: str) -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        with tempfile.TemporaryDirectory() as out:
            subprocess.run([*command, "--recipe", recipe, "--out", out], check=True, capture_output=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    bench.run(pair)
    mcc, ours = map(median, zip(*[(seconds("mcc"), seconds("nearest-examples")) for _ in range(2)], strict=True))
    return {"mcc, s": mcc, "nearest-examples, s": ours, "ratio": f"{ours / mcc:.2f}"}


def main() -> None:
    parts = {
        part.__name__: part for part in (evidence, accuracy, audited, swapped_labels, clean_sources, training_time)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds office31, aerial and pacs")
    parser.add_argument("--out", type=Path, required=True, help="keeps the runs and results; none is measured twice")
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--sample", type=int, default=256, help="images to audit")
    bench = Bench(parser.parse_args())
    logging.disable(logging.WARNING)
    for part in map(parts.get, bench.arguments.parts):
        clean_sources(bench) if part is clean_sources else bench.table(part)
    print_hardware()


if __name__ == "__main__":
    main()
