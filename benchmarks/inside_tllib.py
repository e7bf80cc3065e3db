"""Check that dann.py, cdan.py and mdd.py run on photographs with each head and labeler, and that their logs explain.

Each run takes a few steps on a few images of each of Office-31's classes, so its accuracy says nothing of the method.
tllib is found through TLLIB_CHECKOUT.
"""

import argparse
import json
import os
import shutil
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

import tcpl_plugin
from tcpl_plugin.tllib.launcher import EXAMPLES

SCRIPTS, HEADS, LABELERS = ["dann.py", "cdan.py", "mdd.py"], ["examples", "prototype", "memory"], ["auto", "committee"]
IMAGES_OF_A_CLASS = {"amazon": 3, "webcam": 2}
SMALL = "-a resnet18.a1_in1k --train-resizing res. --val-resizing res. --resize-size 64 -b 8 -j 0 --epochs 1 -i 6"


def copy_subset(office31: Path, root: Path) -> None:
    """Class folders alone, with no image lists."""
    for domain, count in IMAGES_OF_A_CLASS.items():
        for folder in (office31 / domain).iterdir():
            (root / domain / folder.name).mkdir(parents=True, exist_ok=True)
            for file in sorted(folder.iterdir())[:count]:
                shutil.copy(file, root / domain / folder.name)


def outcome(script: Path, head: str, labeler: str, root: Path, folder: Path) -> str:
    ours = ["--head", head, "--labeler", labeler, "--committee.refreshes", 1, "--report", "off"]
    ours += ["--committee.threshold", 0] * (labeler == "committee")  # or it accepts nothing in so few steps
    its = [root, "-d", "Office31", "-s", "A", "-t", "W", *SMALL.split(), "--seed", 0, "--log", folder / "log"]
    explain = ["explain", folder / "log", root / "webcam" / "mug", "--out", folder / "why"]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "output.txt").open("w") as output, redirect_stdout(output):
        for command in (["tllib", *ours, "--", script, *its], explain):
            if tcpl_plugin.main(list(map(str, command))):
                return f"`tcpl {command[0]}` failed"
    explanations = json.loads((folder / "why" / "explanations.json").read_bytes())
    return f"{sum(bool(why['evidence']) for why in explanations)} of {len(explanations)} answers have evidence"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("office31", type=Path, help="the folder that holds amazon and webcam")
    parser.add_argument("--out", type=Path, required=True)
    arguments, scripts = parser.parse_args(), Path(os.environ["TLLIB_CHECKOUT"]) / EXAMPLES
    copy_subset(arguments.office31, root := arguments.out / "office31")
    for script, head, labeler in product(SCRIPTS, HEADS, LABELERS):
        result = outcome(scripts / script, head, labeler, root, arguments.out / f"{script}-{head}-{labeler}")
        print(f"{script:8} {head:10} {labeler:10} {result}", flush=True)


if __name__ == "__main__":
    main()
