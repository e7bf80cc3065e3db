"""tllib's scripts on Office-31's amazon → webcam, with a fine-tuned ResNet-18. tllib is found through TLLIB_CHECKOUT.

`check` runs dann.py, cdan.py and mdd.py with each head and labeler, and explains from their logs. Each takes a few
steps on a few images, so it says nothing of accuracy. `accuracy` compares our default with tllib's baselines.
"""

import argparse
import json
import os
import re
import shutil
import time
from argparse import Namespace
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

import tcpl_plugin
from tcpl_plugin.tllib.launcher import EXAMPLES

SCRIPTS, HEADS, LABELERS = ["dann.py", "cdan.py", "mdd.py"], ["examples", "prototype", "memory"], ["auto", "committee"]
IMAGES_OF_A_CLASS = {"amazon": 3, "webcam": 2}
TASK = "-d Office31 -s A -t W -a resnet18.a1_in1k --train-resizing res. --val-resizing res. -j 0 --epochs 1"
SAME_SCHEDULE = "--lr 0.01 --lr-gamma 0.001 --wd 0.001"
"""That of dann.py. With its own tenth of that rate, erm.py would need many more steps."""
ROWS = {
    "dann-ours": ("--head examples --pseudo-labels on", "dann.py"),
    "source-only": ("", "erm.py"),
    "dann": ("", "dann.py"),
}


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


def accuracy(options: Namespace) -> None:
    """With one epoch, a script's last accuracy is that of its last step, so the target's labels choose nothing."""
    its = f"--resize-size {options.size} -b {options.batch} -i {options.steps} --seed {options.seed} {SAME_SCHEDULE}"
    for row, (ours, name) in ROWS.items():
        started = time.process_time()
        figure = re.findall(r"test_acc1 = (\S+)", script(name, ours, its, options.office31, options.out / row))[-1]
        print(f"{name:8} {ours:36} {figure:>5}%  {time.process_time() - started:.0f} s of processor time", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["check", "accuracy"])
    parser.add_argument("office31", type=Path, help="the folder that holds amazon and webcam")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    for name, default in {"size": 64, "batch": 16, "steps": 200}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="for `accuracy`")
    options = parser.parse_args()
    {"check": check, "accuracy": accuracy}[options.stage](options)


if __name__ == "__main__":
    main()
