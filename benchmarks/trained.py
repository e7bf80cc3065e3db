"""The default labeler through `tcpl train`, with ResNet-18: hard targets, Office-31 and twenty labels."""

import argparse
import csv
import logging
import statistics
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

from common import print_hardware, print_table, remembered

import tcpl_plugin
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.runs.suggest import suggest

FROZEN = {"backbone": "resnet18.a1_in1k", "freeze_backbone": True}
HEADER = ["", "Baseline", "Adapted", "Labeler"]


def trained(folder: Path, source: Path, target: Path, settings: dict[str, Any]) -> dict[str, Any]:
    def train(_: Path) -> dict[str, Any]:
        return tcpl_plugin.train(source, target, out=folder / "run", overwrite=True, report=False, **settings)

    folder.mkdir(parents=True, exist_ok=True)
    return remembered(folder, train)


def row(name: str, metrics: dict[str, Any]) -> list[Any]:
    return [name, metrics["baseline_accuracy"], metrics["target_accuracy"], metrics["labeler"]]


def listed(file: Path, images: Sequence[Path]) -> Path:
    """Each image with its true class, which is its folder's name."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("path", "label"), *((image, image.parent.name) for image in images)])
    return file


def hard_targets(data: Path, out: Path) -> None:
    merced, rsscn = data / "aerial/merced", data / "aerial/rsscn"
    cases = {
        "merced's fields and forests → rsscn's 134 fields and 7 forests": (
            [*merced.glob("field/*"), *merced.glob("forest/*")],
            [*rsscn.glob("field/*"), *sorted(rsscn.glob("forest/*"))[:7]],
        ),
        "rsscn → merced's residential tiles alone": (list(rsscn.glob("*/*")), list(merced.glob("residential/*"))),
    }
    rows = []
    for number, (name, sides) in enumerate(cases.items()):
        source, target = (listed(out / f"hard-{number}-{side}.csv", images) for side, images in enumerate(sides))
        rows.append(row(name, trained(out / f"hard-{number}", source, target, FROZEN)))
    even = FROZEN | {"class_shares": "even"}
    cartoon = trained(out / "cartoon", data / "pacs/photo", data / "pacs/cartoon", even)
    print_table(HEADER, [*rows, row("photo → cartoon, with `--class-shares even`", cartoon)])


def office(data: Path, out: Path) -> None:
    names = permutations(["amazon", "dslr", "webcam"], 2)
    tasks = {f"{a[0]}→{b[0]}".upper(): (data / "office31" / a, data / "office31" / b) for a, b in names}
    rows = []
    for shares in ("unknown", "even"):
        settings = FROZEN | {"class_shares": shares}
        found = [trained(out / f"{name}-{shares}", *pair, settings)["target_accuracy"] for name, pair in tasks.items()]
        rows.append([shares, *found, f"{statistics.mean(found):.2f}"])
    print_table(["Class shares", *tasks, "Mean"], rows)


def twenty_labels(data: Path, out: Path) -> None:
    """The datasets' own labels stand in for a person's. The labelled images are left out of both accuracies."""
    rows = []
    for pair in ("aerial/merced rsscn", "pacs/photo cartoon", "solar/poly mono", "office31/dslr webcam"):
        source = data / pair.split()[0]
        target, folder = source.with_name(pair.split()[1]), out / f"labels-{source.name}"
        first = trained(folder / "first", source, target, FROZEN)
        suggest(StoredRun(folder / "first/run"), 20, sheet := folder / "twenty.csv")
        with sheet.open(encoding="utf-8-sig") as stream:
            labels = listed(folder / "labelled.csv", [Path(line["path"]) for line in csv.DictReader(stream)])
        second = trained(folder / "second", source, target, {"from_run": folder / "first/run", "labels": labels})
        rows.append([*row(f"{source.name} → {target.name}", second), first["target_accuracy"]])
    print_table([*HEADER, "With no labels"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (hard_targets, office, twenty_labels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds aerial, office31, pacs and solar")
    parser.add_argument("--out", type=Path, required=True, help="keeps the runs; finished ones are not repeated")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.parts:
        parts[name](arguments.data.absolute(), arguments.out.absolute())
    print_hardware()


if __name__ == "__main__":
    main()
