"""Run dann.py, cdan.py and mdd.py on Office-31's amazon → webcam with each head and labeler, and explain their logs.

Each takes a few steps on a few images, so it says nothing of accuracy. tllib is found through TLLIB_CHECKOUT.
"""

import argparse
import json
import os
import shutil
from argparse import Namespace
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

import tcpl_plugin
from tcpl_plugin.tllib.launcher import EXAMPLES

SCRIPTS, HEADS, LABELERS = ["dann.py", "cdan.py", "mdd.py"], ["examples", "prototype", "memory"], ["auto", "committee"]
IMAGES_OF_A_CLASS = {"amazon": 3, "webcam": 2}
TASK = "-d Office31 -s A -t W -a resnet18.a1_in1k --train-resizing res. --val-resizing res. -j 0 --epochs 1"


def tcpl(output: Path, *arguments: object) -> str:
    """What the command prints."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w", buffering=1) as stream, redirect_stdout(stream):
        if tcpl_plugin.main(list(map(str, arguments))):
            raise SystemExit(f"`tcpl {arguments[0]}` failed: see {output}")
    return output.read_text()


def script(name: str, ours: str, its: str, root: Path, folder: Path) -> str:
    file = Path(os.environ["TLLIB_CHECKOUT"]) / EXAMPLES / name
    command = [*ours.split(), "--", file, root, *TASK.split(), *its.split(), "--log", folder / "log"]
    return tcpl(folder / "training.txt", "tllib", *command)


def check(options: Namespace) -> None:
    root = options.out / "office31"  # class folders alone, with no image lists
    for domain, count in IMAGES_OF_A_CLASS.items():
        for folder in (options.office31 / domain).iterdir():
            (root / domain / folder.name).mkdir(parents=True, exist_ok=True)
            for file in sorted(folder.iterdir())[:count]:
                shutil.copy(file, root / domain / folder.name)
    for name, head, labeler in product(SCRIPTS, HEADS, LABELERS):
        folder = options.out / f"{name}-{head}-{labeler}"
        ours = f"--head {head} --labeler {labeler} --committee.refreshes 1 --report off"
        ours += " --committee.threshold 0" * (labeler == "committee")  # or it accepts nothing in so few steps
        script(name, ours, f"--resize-size 64 -b 8 -i 6 --seed {options.seed}", root, folder)
        tcpl(folder / "explaining.txt", "explain", folder / "log", root / "webcam" / "mug", "--out", folder / "why")
        answers = json.loads((folder / "why" / "explanations.json").read_bytes())
        accepted = json.loads((folder / "log" / "metrics.json").read_bytes())["pseudo_labels_accepted"]
        explained = f"{sum(bool(why['evidence']) for why in answers)} of {len(answers)} answers have evidence"
        print(f"{name:8} {head:10} {labeler:10} {accepted:4.0%} of the target labelled; {explained}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("office31", type=Path, help="the folder that holds amazon and webcam")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    check(parser.parse_args())


if __name__ == "__main__":
    main()
