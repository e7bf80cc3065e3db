"""What `tcpl audit` finds of the default's explanations, and what they cost in time."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, median
from typing import Any

from common import TASKS, print_table, remembered
from pairs import RESNET, Bench, arrow

from tcpl_plugin.runs.audit import audit
from tcpl_plugin.runs.reader import StoredRun

MEASURES = {
    "Shown share": "shown_share",
    "Labelled": "labelled_share",
    "Deletion": "ratio",
    "Median box": "median_box_area",
    "Overlap": "overlap_of_boxes",
    "Stability": "evidence_stability",
}


def audited(folder: Path, run: Path, target: Path, sample: int) -> dict[str, Any]:
    found = audit(StoredRun(run), target, sample)
    return found | found["deletion"]


def print_audits(bench: Bench, tasks: list[str], name: str, sample: int, **settings: Any) -> None:
    rows = {}
    for pair in map(bench.pair, tasks):
        bench.run(pair, name, keep=True, **settings)
        run = bench.folder(pair, name) / "run"
        found = remembered(bench.folder(pair, f"{name}-audit"), audited, run, pair.target, sample)
        rows[arrow(pair.name)] = [found[key] for key in MEASURES.values()]
    rows["Mean"] = list(map(mean, zip(*rows.values(), strict=True)))
    print_table(["Task", *MEASURES], [[task, *(f"{value:.2f}" for value in row)] for task, row in rows.items()])


def resnet(bench: Bench) -> None:
    print_audits(bench, ["AW", "WA", "RM", *(task for task in TASKS if "D" in task)], "tcpl", 64, **RESNET)


def siglip(bench: Bench) -> None:
    print_audits(bench, ["AW"], "siglip-foundation", 32, recipe="foundation")


def processor_seconds(*arguments: object) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "tcpl_plugin", *map(str, arguments), "--out", out]
        subprocess.run(command, check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def cost(bench: Bench) -> None:
    """The whole command, by turns. The median leaves out the turn that may have filled the cache."""
    _, source, target = bench.pair("AW")
    command = "train", "--source", source, "--target", target, "--backbone", RESNET["backbone"], "--freeze-backbone"
    turns = [[processor_seconds(*command, "--report", "off", "--recipe", r) for r in ("mcc", "tcpl")] for _ in range(3)]
    mcc, tcpl = map(median, zip(*turns, strict=True))
    print_table(["mcc, s", "tcpl, s", "Ratio"], [[mcc, tcpl, f"{tcpl / mcc:.2f}"]])


if __name__ == "__main__":
    Bench.main(__doc__, resnet, siglip, cost)
