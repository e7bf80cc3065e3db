"""Accuracy, time, memory and box size of recipes on Office-31. Other flags are passed on to `tcpl train`."""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from common import domains, mean, office_parser, print_hardware, print_table, remembered, task_names
from PIL import Image

import tcpl_plugin
from tcpl_plugin.evaluation.faithfulness import SHOWN

EXPLAINED_IMAGES = 62


def median_box(run: Path, target: Path) -> float:
    """The median share of its image, in percent, that a shown box covers."""
    images = sorted(target.glob("*/*"))
    shares = []
    for explanation in tcpl_plugin.load(run).explain(images[:: len(images) // EXPLAINED_IMAGES]):
        width, height = Image.open(explanation.path).size
        for left, top, right, bottom in (term.box for term in explanation.evidence[:SHOWN]):
            shares.append(100 * (right - left) * (bottom - top) / (width * height))
    return statistics.median(shares)


def measure(run: Path, recipe: str, source: Path, target: Path, flags: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "tcpl_plugin", "train", "--recipe", recipe, "--overwrite", *flags]
    command += ["--source", str(source), "--target", str(target), "--out", str(run)]
    started = time.monotonic()
    process = os.posix_spawn(sys.executable, command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
    _, status, usage = os.wait4(process, 0)
    if status:
        sys.exit(f"{run} failed")
    result = {"seconds": time.monotonic() - started, "gib": usage.ru_maxrss / 2**20}
    result["accuracy"] = json.loads((run / "metrics.json").read_text())["target_accuracy"]
    return result | ({"box": median_box(run, target)} if recipe.startswith("tcpl") else {})


def main() -> None:
    parser = office_parser(__doc__)
    parser.add_argument("--recipes", nargs="+", default=["source-only", "tcpl", "tcpl-paper"])
    parser.add_argument("--fine-tune", action="store_true", help="train the backbone too")
    arguments, flags = parser.parse_known_args()
    flags += ["--backbone", arguments.backbone, "--freeze-backbone", "off" if arguments.fine_tune else "on"]
    rows = []
    for recipe in arguments.recipes:
        by_task = [
            [
                remembered(
                    arguments.out / f"{recipe}-{task}-{seed}",
                    measure,
                    recipe,
                    *domains(arguments.office31, task),
                    [*flags, "--seed", str(seed)],
                )
                for seed in arguments.seeds
            ]
            for task in arguments.tasks
        ]
        results = [result for seeds in by_task for result in seeds]
        box = f"{max(result['box'] for result in results):.0f}%" if "box" in results[0] else ""
        cost = f"{max(r['seconds'] for r in results):.0f} s, {max(r['gib'] for r in results):.1f} GiB"
        rows.append([recipe, *(mean(seeds, "accuracy") for seeds in by_task), mean(results, "accuracy"), box, cost])
    print_table(["Recipe", *task_names(arguments.tasks), "Mean", "Median box, at most", "Cost, at most"], rows)
    print_hardware()


if __name__ == "__main__":
    main()
