"""Adapting from a user's own classifier, on each shape of a target, beside that classifier's accuracy in timm.

python benchmarks/own_model.py MODEL DATA/aerial/rsscn DATA/aerial/merced --out FOLDER

MODEL is a timm folder, such as own_model_finetune.py writes.
"""

import argparse
import csv
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any

import timm
import torch
from common import print_hardware, print_table, remembered
from PIL import Image

import tcpl_plugin
from tcpl_plugin.compare.shapes import OPEN, SHAPES, cut
from tcpl_plugin.config import recipes
from tcpl_plugin.training.task import read_task
from tcpl_plugin.utils.outputs import Output


def answers_in_timm(folder: Path) -> Callable[[Path], str]:
    """From an image to its class's name, with none of this package's code."""
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))

    @cache
    @torch.no_grad()
    def answer(file: Path) -> str:
        return model.pretrained_cfg["label_names"][model(transform(Image.open(file).convert("RGB"))[None]).argmax()]

    return answer


def labelled_images(target: Path) -> list[tuple[Path, str]]:
    if target.is_dir():
        return [(file, file.parent.name) for file in sorted(target.glob("*/*"))]
    with target.open(encoding="utf-8-sig", newline="") as rows:
        return [(Path(row["path"]), row["label"]) for row in csv.DictReader(rows)]


def measure(folder: Path, arguments: argparse.Namespace, shape: str, seed: int, answer: Any) -> dict[str, Any]:
    config = recipes.resolve(
        recipes.DEFAULT_RECIPE, {"source": arguments.source, "target": arguments.target, "seed": seed}
    )
    target: Any = cut(config, read_task(config), shape, folder / "lists", Output("compare")).target
    settings = {"weights": arguments.model, "freeze_backbone": True, "seed": seed, "report": False}
    metrics = tcpl_plugin.train(arguments.source, target, out=folder / "run", overwrite=True, **settings)
    if metrics["baseline"] != "own-model":
        raise SystemExit(f"{arguments.model} was not taken as the baseline.")
    in_timm = 100 * mean(answer(file.resolve()) == label for file, label in labelled_images(target))
    return {"timm": float(in_timm), "baseline": metrics["baseline_accuracy"], "adapted": metrics["target_accuracy"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "source", "target"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--out", type=Path, required=True, help="keeps the runs; finished ones are not repeated")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="each also draws the shapes")
    arguments = parser.parse_args()

    answer, rows = answers_in_timm(arguments.model), []
    for shape in (shape for shape in SHAPES if shape != OPEN):
        seeds = arguments.seeds
        runs = [
            remembered(arguments.out / f"{shape}-{seed}", measure, arguments, shape, seed, answer) for seed in seeds
        ]
        means = [mean(run[key] for run in runs) for key in ("timm", "baseline", "adapted")]
        gains = ", ".join(f"{run['adapted'] - run['baseline']:+.1f}" for run in runs)
        rows.append([shape, *map(float, means), gains])
    print_table(["Shape", "In timm", "`baseline_accuracy`", "Adapted", "Gain at each seed"], rows)
    print_hardware()


if __name__ == "__main__":
    main()
