"""Frozen SigLIP, which reads the classes' names, and frozen DINOv2."""

from pathlib import Path
from statistics import mean
from typing import Any

from common import TASKS, print_table, remembered, task_names
from pairs import BASELINES, Bench, Pair, arrow

from tcpl_plugin.compare.zero_shot import zero_shot
from tcpl_plugin.config import recipes
from tcpl_plugin.training.task import read_task
from tcpl_plugin.utils.outputs import Output

SHARED = ("backbone", "freeze_backbone", "crop_fraction")
SIGLIP = recipes.resolve("foundation", {}).model_dump(include=set(SHARED))
DINO = {"backbone": "facebook/dinov2-small", "freeze_backbone": True}


def accuracy(bench: Bench, pair: Pair, recipe: str = "foundation") -> float:
    return bench.run(pair, f"siglip-{recipe}", recipe=recipe, keep=recipe == "foundation", **SIGLIP)["accuracy"]


def print_office(results: dict[str, list[float]]) -> None:
    print_table(["Recipe", *task_names(TASKS), "Mean"], [[name, *row, mean(row)] for name, row in results.items()])


def office(bench: Bench) -> None:
    pairs = [bench.pair(task) for task in TASKS]
    results = {recipe: [accuracy(bench, pair, recipe) for pair in pairs] for recipe in ["foundation", *BASELINES]}
    results["zero-shot"] = [remembered(bench.folder(pair, "zero-shot"), by_names, pair)["accuracy"] for pair in pairs]
    print_office(results)


def by_names(folder: Path, pair: Pair) -> dict[str, Any]:
    config = recipes.resolve("foundation", {"source": pair.source, "target": pair.target})
    return zero_shot(config, read_task(config))


def new_images(bench: Bench) -> None:
    rows = []
    for letters in ("AW", "WA"):
        pair, new = bench.halves(letters)
        half = bench.run(pair, "siglip-foundation", new=new, recipe="foundation")
        rows.append([arrow(letters), accuracy(bench, bench.pair(letters)), half["accuracy"], half["new"]["accuracy"]])
    print_table(["Task", "The whole target", "The half adapted to", "The other half"], rows)


def numbers(bench: Bench) -> None:
    rows = []
    for pair in map(bench.pair, ("AW", "WA")):
        names = sorted(folder.name for folder in pair.target.iterdir())
        file = bench.folder(pair, "siglip-numbers") / "names.csv"
        Output("compare").write_csv(file, ["class", "text"], [(name, number) for number, name in enumerate(names)])
        changes = {"numbers": {"class_names": file}, "no-text": {"text": False}}
        runs = [bench.run(pair, f"siglip-{name}", recipe="foundation", **change) for name, change in changes.items()]
        rows.append([arrow(pair.name), accuracy(bench, pair), *(run["accuracy"] for run in runs)])
    print_table(["Task", "Names", "Numbers", "Text off"], rows)


def aerial(bench: Bench) -> None:
    pairs = [bench.pair(letters, shape) for letters in ("RM", "MR") for shape in ("whole", "tail", "partial")]
    rows = [[recipe, *(accuracy(bench, pair, recipe) for pair in pairs)] for recipe in ("source-only", "foundation")]
    print_table(["Recipe", *(arrow(pair.name) for pair in pairs)], rows)


def dino(bench: Bench) -> None:
    print_office({"tcpl": [bench.run(bench.pair(task), "dino-tcpl", **DINO)["accuracy"] for task in TASKS]})


if __name__ == "__main__":
    Bench.main(__doc__, office, new_images, numbers, aerial, dino)
