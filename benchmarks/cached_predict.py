"""The processor time of `tcpl predict` on a whole folder and on one of its images, once both are in the cache."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

REPEATS = 3


def seconds(run: Path, data: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        before, command = os.times(), ["predict", run, data, "--out", Path(folder) / "predictions.csv"]
        subprocess.run([sys.executable, "-m", "tcpl_plugin", *command], check=True, capture_output=True)
        after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run with a frozen backbone")
    parser.add_argument("data", type=Path, help="a folder of class folders")
    arguments = parser.parse_args()
    images = sorted(arguments.data.glob("*/*"))
    seconds(arguments.run, arguments.data)  # fills the cache
    times = [[seconds(arguments.run, data) for data in (images[0], arguments.data)] for _ in range(REPEATS)]
    one, many = map(median, zip(*times, strict=True))
    print(f"one image: {one:.1f} s; {len(images)} images: {many:.1f} s; ratio {many / one:.2f}")
