"""Steps a second of tllib's scripts, of our recipes, and of the bare backbone, each in a process of its own.

On a GPU: ResNet-50 at 224 pixels, 32 images a domain. On a CPU: ResNet-18 at 64 pixels, 16 images a domain.
tllib is found through TLLIB_CHECKOUT. Without it, a plain fp32 DANN loop stands in as the baseline.
"""

import argparse
import os
import tempfile
from pathlib import Path

import speed_runners as runners
import torch
from common import in_new_process, print_hardware, print_table, write_images

from tcpl_plugin.tllib.launcher import EXAMPLES

METHODS = ("dann", "cdan", "mdd")
OURS = (*METHODS, "dann+prototype", "dann+memory", "idc", "tcpl")
DEFAULT_WORKERS = 2


def parse() -> argparse.Namespace:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path, help="by default, random images as many as Office-31's Amazon")
    parser.add_argument("--target", type=Path, help="by default, random images as many as its Webcam")
    parser.add_argument("--methods", nargs="+", default=OURS, help="ours, named as in `tcpl compare`")
    parser.add_argument("--backbone", default="resnet50" if gpu else "resnet18")
    parser.add_argument("--image-size", type=int, default=224 if gpu else 64)
    parser.add_argument("--batch-size", type=int, default=32 if gpu else 16)
    parser.add_argument("--warm-up", type=int, default=15 if gpu else 4, help="steps before the timing starts")
    parser.add_argument("--steps", type=int, default=100 if gpu else 20)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 16] if gpu else [0], help="besides tllib's 2")
    parser.add_argument("--profile", action="store_true", help="also print where our DANN's time goes")
    return parser.parse_args()


def baselines(setup: argparse.Namespace) -> dict[str, dict[int, runners.Timing]]:
    counts = sorted({DEFAULT_WORKERS, *setup.workers})
    if checkout := os.environ.get("TLLIB_CHECKOUT"):
        needed = dict.fromkeys(method if method in METHODS else "dann" for method in setup.methods)
        scripts = {f"tllib's {method}.py": Path(checkout) / EXAMPLES / f"{method}.py" for method in needed}
        return {
            name: {n: in_new_process(runners.script, setup, file, n) for n in counts} for name, file in scripts.items()
        }
    print("TLLIB_CHECKOUT is not set: the baseline is a plain fp32 DANN loop with torchvision's loader, not tllib.\n")
    return {"plain dann loop": {n: in_new_process(runners.plain_loop, setup, n) for n in counts}}


def main() -> None:
    setup = parse()
    with tempfile.TemporaryDirectory() as scratch:
        setup.scratch = Path(scratch)
        setup.source = (setup.source or write_images(setup.scratch / "source", 2817, 31, 256)).absolute()
        setup.target = (setup.target or write_images(setup.scratch / "target", 795, 31, 256)).absolute()
        theirs, floor = baselines(setup), in_new_process(runners.floor, setup)
        ours = {name: in_new_process(runners.recipe, setup, name) for name in setup.methods}

    def row(name: str, timing: runners.Timing, against: dict[int, runners.Timing]) -> list[object]:
        ratios = [against[DEFAULT_WORKERS].step / timing.step, min(t.step for t in against.values()) / timing.step]
        ratios.append(timing.step / floor.step)
        return [name, f"{1 / timing.step:.2f}", *(f"{ratio:.2f}" for ratio in ratios), timing.start_up, timing.gib]

    first = theirs.get("tllib's dann.py") or next(iter(theirs.values()))
    rows = [row(f"{name}, {n} workers", timing, by) for name, by in theirs.items() for n, timing in by.items()]
    rows += [row(name, timing, theirs.get(f"tllib's {name}.py", first)) for name, timing in ours.items()]
    header = [
        "",
        "Steps a second",
        "× baseline's default",
        "× baseline's best",
        "Time / floor's",
        "Start-up, s",
        "Peak GiB",
    ]
    print_table(header, [*rows, row("floor: the bare backbone", floor, first)])
    print("cdan and mdd are set against their own scripts where there are any, and the rest against DANN.")
    print(f"{setup.backbone} at {setup.image_size} pixels, {setup.batch_size} images a domain, {setup.steps} steps")
    print_hardware()
    print(*(timing.profile for timing in ours.values()), sep="")


if __name__ == "__main__":
    main()
