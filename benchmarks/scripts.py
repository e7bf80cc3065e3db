"""tllib's own scripts, with and without our parts: each whole command's accuracy, processor time and memory.

    TLLIB_CHECKOUT=DIR python benchmarks/scripts.py DATA --out LOGS [--tasks ...] [--rows ...] [--seeds 0 1 2]

DATA holds digits (see digits_for_tllib.py), office31, aerial and pacs. A row is a script such as cdan.py, which runs
with --fast; `cdan.py+fast=off`, which is the stock script; or a recipe such as cdan-prototype. Each `+NAME=VALUE` is
one more of our options, and a bare `+NAME` is a flag of the script's. Finished rows are added to --results and never
run again, and a killed one is resumed.
"""

import argparse
import csv
import os
import re
import subprocess
import sys
from argparse import Namespace
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import mean

from common import cpu_name, print_table

EXAMPLES = "examples/domain_adaptation/image_classification"
DIGITS = "--resize-size 28 --no-hflip --norm-mean 0.5 --norm-std 0.5 -a lenet --no-pool --scratch"
TASKS = {
    "usps-mnist": ("digits", "USPS", "MNIST"),
    "mnist-usps": ("digits", "MNIST", "USPS"),
    "amazon-webcam": ("office31", "amazon", "webcam"),
    "merced-rsscn": ("aerial", "merced", "rsscn"),
    "photo-art": ("pacs", "photo", "art"),
    "webcam-dslr": ("office31", "webcam", "dslr"),
    "usps-tail": ("digits/tail", "USPS", "MNIST"),
    "usps-partial": ("digits/partial", "USPS", "MNIST"),
}
RECIPES = [f"{loss}-{head}" for loss in ("dann", "cdan", "mdd") for head in ("prototype", "memory")]
ROWS = ["erm.py", "dann.py", "cdan.py", "mdd.py", "mcc.py", *RECIPES]
TLLIB_SIZE = 224
SETUP = ["task", "row", "pixels", "batch", "steps", "seed"]
COLUMNS = [*SETUP, "accuracy", "class_mean", "by_epoch", "seconds", "gib", "processor"]


def parse() -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="gets each row's log folder")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("scripts.csv"))
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS)[:5])
    parser.add_argument("--rows", nargs="+", default=ROWS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, help="of a recipe; by default 2,500 on digits and 1,000 on photographs")
    parser.add_argument("--plain-steps", type=float, default=1.5, help="of a row with no labeler, as a multiple")
    parser.add_argument("--epochs", type=int, default=2, help="among which the steps are shared")
    parser.add_argument("--pixels", type=int, default=112, help="of photographs; 224 has tllib's own transforms")
    parser.add_argument("--batch", type=int, help="by default 128 digits or 16 photographs of each domain")
    return parser.parse_args()


def setup_of(options: Namespace, task: str, row: str, seed: int) -> dict[str, str]:
    is_digits = TASKS[task][0].startswith("digits")
    steps = options.steps or (2500 if is_digits else 1000)
    if ".py" in row or "pseudo-labels=off" in row or row.startswith("idc-paper"):  # the labeler is what costs more
        steps = round(steps * options.plain_steps)
    pixels, batch = 28 if is_digits else options.pixels, options.batch or (128 if is_digits else 16)
    return dict(zip(SETUP, map(str, [task, row, pixels, batch, steps, seed]), strict=True))


def command(options: Namespace, setup: dict[str, str], log: Path) -> list[str]:
    (folder, source, target), (name, *changes) = TASKS[setup["task"]], setup["row"].split("+")
    script = name if name.endswith(".py") else f"{name.partition('-')[0] if name in RECIPES else 'cdan'}.py"
    ours = ["--fast=on"] if name == script else ["--recipe", name]
    its = f"-s {source} -t {target} -b {setup['batch']} --seed {setup['seed']} --per-class-eval"
    its += f" --epochs {options.epochs} -i {int(setup['steps']) // options.epochs}"
    if int(setup["pixels"]) != TLLIB_SIZE:
        its += " --train-resizing res. --val-resizing res."
    if folder.startswith("digits"):  # with the rates of tllib's shell scripts
        its += f" -d Digits {DIGITS} --lr {0.1 if target == 'MNIST' and script != 'mdd.py' else 0.01}"
    else:
        its += f" -d Folders -a resnet18.tv_in1k --resize-size {setup['pixels']}"
    file = Path(os.environ["TLLIB_CHECKOUT"], EXAMPLES, script)
    ours += [*(f"--{change}" for change in changes if "=" in change), "--resume"]
    its += "".join(f" --{change}" for change in changes if "=" not in change)
    its_words = [str(file), str(options.data / folder), *its.split(), "--log", str(log)]
    return [sys.executable, "-m", "tcpl_plugin", "tllib", *ours, "--", *its_words]


def measure(options: Namespace, setup: dict[str, str]) -> dict[str, str]:
    """The time includes the loaders' workers. A resumed row has none, since that of its first part is lost."""
    log = options.out / "-".join(setup.values())
    output, is_resumed = log / "output.txt", (log / "checkpoints" / "resume.pt").exists()
    log.mkdir(parents=True, exist_ok=True)
    with output.open("a" if is_resumed else "w") as stream:
        process = subprocess.Popen(command(options, setup, log), stdout=stream, stderr=stream)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{setup['row']} failed: see {output}")
    epochs = output.read_text().rpartition("best_acc1")[0]  # what follows is the test of the best epoch
    return setup | {
        "accuracy": re.findall(r"latest_acc1 = ([\d.]+)", output.read_text())[-1],
        "class_mean": re.findall(r"mean correct: ?(\S+)", epochs)[-1],
        "by_epoch": " ".join(f"{float(found):.1f}" for found in re.findall(r"\* Acc@1 (\S+)", epochs)),
        "seconds": "" if is_resumed else f"{usage.ru_utime + usage.ru_stime:.0f}",
        "gib": f"{usage.ru_maxrss / 2**20:.2f}",
        "processor": cpu_name(),
    }


def finished(file: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(file.read_text().splitlines())) if file.exists() else []


def summarise(results: list[dict[str, str]]) -> None:
    groups, rows = defaultdict(list), []
    for result in results:
        groups[tuple(result[key] for key in SETUP[:-1])].append(result)
    for setup, seeds in sorted(groups.items()):
        timed = [float(seed["seconds"]) for seed in seeds if seed["seconds"]]
        means = [mean(float(seed[key]) for seed in seeds) for key in ("accuracy", "class_mean")]
        rows.append([*setup, *means, " ".join(seed["accuracy"] for seed in seeds), round(mean(timed)) if timed else ""])
    print_table([*SETUP[:-1], "accuracy", "mean of the classes", "by seed", "processor seconds"], rows)


def main() -> None:
    options = parse()
    for seed, task, row in product(options.seeds, options.tasks, options.rows):
        setup = setup_of(options, task, row, seed)
        if any(setup.items() <= result.items() for result in finished(options.results)):
            continue
        result = measure(options, setup)
        with options.results.open("a", newline="") as stream:
            writer = csv.DictWriter(stream, COLUMNS, lineterminator="\n")
            if not stream.tell():
                writer.writeheader()
            writer.writerow(result)
    summarise(finished(options.results))


if __name__ == "__main__":
    main()
