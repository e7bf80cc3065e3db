"""Pairs of real domains, their shapes, and runs on them that are made once and remembered."""

import argparse
import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from common import print_hardware, remembered
from sklearn.metrics import roc_auc_score

import tcpl_plugin
from tcpl_plugin.compare.shapes import cut
from tcpl_plugin.config import recipes
from tcpl_plugin.evaluation.predictions import predict
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.task import read_task
from tcpl_plugin.utils.outputs import Output

FOLDERS = {
    "A": "office31/amazon",
    "D": "office31/dslr",
    "W": "office31/webcam",
    "R": "aerial/rsscn",
    "M": "aerial/merced",
}
BASELINES = ["source-only", "dann", "cdan", "mdd", "mcc"]
RESNET = {"backbone": "resnet18.a1_in1k", "freeze_backbone": True}


class Pair(NamedTuple):
    name: str
    source: Path | None
    target: Path


class Bench:
    """The command line of a benchmark that has `parts`. Benchmarks that are given the same --out share their runs."""

    def __init__(self, description: str | None, parts: Sequence[str]) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("data", type=Path, help=f"the folder that holds {', '.join(FOLDERS.values())}")
        parser.add_argument("--out", type=Path, required=True, help="keeps the results; none is measured twice")
        parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
        arguments = parser.parse_args()
        self.data, self.out, self.parts = arguments.data.absolute(), arguments.out.absolute(), arguments.parts
        logging.disable(logging.WARNING)

    @classmethod
    def main(cls, description: str | None, *parts: Callable[["Bench"], None]) -> None:
        by_name = {part.__name__: part for part in parts}
        bench = cls(description, list(by_name))
        for name in bench.parts:
            by_name[name](bench)
        print_hardware()

    def pair(self, letters: str, shape: str = "whole", draw: int = 0) -> Pair:
        source, target = (self.data / FOLDERS[letter] for letter in letters)
        if shape == "whole":
            return Pair(letters, source, target)
        folder = self.out / f"{letters}-{shape}-{draw}"
        if not (folder / "target.csv").exists():
            config = recipes.resolve("tcpl", {"source": source, "target": target, "seed": draw})
            cut(config, read_task(config), shape, folder, Output("compare"))
        return Pair(folder.name, folder / "source.csv", folder / "target.csv")

    def halves(self, letters: str) -> tuple[Pair, Path]:
        """A pair with every other image of its target, and a list of the rest."""
        _, source, target = self.pair(letters)
        images, folder = sorted(target.glob("*/*")), self.out / f"{letters}-half"
        seen, new = (write_labels(folder / f"{start}.csv", images[start::2]) for start in (0, 1))
        return Pair(folder.name, source, seen), new

    def run(self, pair: Pair, name: str, *, keep: bool = False, new: Path | None = None, **settings: Any) -> Any:
        """Its metrics, with the AUROC of its confidence, and both figures on the `new` images."""
        return remembered(self.folder(pair, name), _measure, pair, keep, new, settings)

    def folder(self, pair: Pair, name: str) -> Path:
        """Where a run that was to be kept lies, as `run`."""
        (folder := self.out / pair.name / name).mkdir(parents=True, exist_ok=True)
        return folder


def write_labels(file: Path, images: Sequence[Path]) -> Path:
    """Each image with its true class, which is its folder's name."""
    Output("compare").write_csv(file, ["path", "label"], [(image, image.parent.name) for image in images])
    return file


def _measure(folder: Path, pair: Pair, keep: bool, new: Path | None, settings: dict[str, Any]) -> dict[str, Any]:
    with nullcontext(folder / "run") if keep else tempfile.TemporaryDirectory() as out:
        metrics = tcpl_plugin.train(pair.source, pair.target, out=out, overwrite=True, report=False, **settings)
        run = StoredRun(out)
        return metrics | _scored(run, pair.target) | ({"new": _scored(run, new)} if new else {})


def _scored(run: StoredRun, data: Path) -> dict[str, float | None]:
    domain = run.read(data)
    predictions = predict(*run.encoded(domain))
    right = predictions.classes == run.card.classes.labels(domain).numpy()
    return {
        "accuracy": 100 * float(right.mean()),
        "auroc": float(roc_auc_score(right, predictions.certainty)) if 0 < right.mean() < 1 else None,
        "called_unknown": 100 * float((predictions.classes == len(run.card.classes.names)).mean()),
    }


def arrow(name: str) -> str:
    return f"{name[0]}→{name[1:]}".replace("-", " ")
