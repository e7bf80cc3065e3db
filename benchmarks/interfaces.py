"""The processor time and peak memory of every interface, on a CPU under Linux.

sweep:  each command, and `predict` and `explain` from Python, on a small input and on one ten times as large.
heads:  each head's training step against a linear head's.
cached: `train` and `explain` on the aerial pair with every feature cached, against an earlier release.
frozen: a whole frozen `train` on uncached images, against a plain timm loop that only encodes them.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import timm  # noqa: F401  (before any fork, so that the sweep pays for it once)
import torch
from common import print_hardware, print_table

import tcpl_plugin
from tcpl_plugin.cli import COMMANDS
from tcpl_plugin.config import recipes
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.training.assembly import assemble
from tcpl_plugin.training.task import read_task
from tcpl_plugin.training.trainer import Trainer
from tcpl_plugin.utils.devices import prepare_device

PROJECT = Path(__file__).resolve().parents[1]
RELEASE_0_3_0 = "0e9971e"
BACKBONE = "resnet18.a1_in1k"
FROZEN = ["--backbone", BACKBONE, "--freeze-backbone", "--device", "cpu"]
IMAGES_A_CLASS = (4, 40)
SWEEP_IMAGE_SIZE = 64
SWEEP_STEPS = 100
BATCH_SIZES = (16, 160)
TIMED_STEPS = 10
PLAIN_LOOP = """
import sys, timm, torch
from torchvision.datasets import ImageFolder

model = timm.create_model(sys.argv[1], pretrained=True, num_classes=0).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images = torch.utils.data.ConcatDataset(ImageFolder(folder, transform) for folder in sys.argv[2:])
with torch.inference_mode():
    torch.cat([model(batch) for batch, _ in torch.utils.data.DataLoader(images, 32)])
"""


class Cost(NamedTuple):
    seconds: float
    gib: float

    def cells(self) -> list[str]:
        return [f"{self.seconds:.1f}", f"{self.gib:.2f}"]


def cost_of(process: int) -> Cost:
    _, status, usage = os.wait4(process, 0)
    if status:
        sys.exit("A measured process failed.")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)


def python(*arguments: object, package: Path = PROJECT) -> Cost:
    """A whole process, which imports the `tcpl_plugin` that lies in `package`."""
    environment = os.environ | {"PYTHONPATH": str(package)}
    process = subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, stdout=subprocess.DEVNULL)
    return cost_of(process.pid)


def forked(work: Callable[[], object]) -> Cost:
    """A process that starts with torch and timm imported. Their import would hide what a small input costs."""
    sys.stdout.flush()
    if process := os.fork():
        return cost_of(process)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def command(*words: object) -> None:
    sys.argv = ["tcpl", *map(str, words)]
    if tcpl_plugin.main():
        raise RuntimeError(f"tcpl {words[0]} failed")


def enter(folder: Path) -> None:
    """Work in a new folder, with an empty cache."""
    folder.mkdir()
    os.chdir(folder)
    os.environ["TCPL_CACHE"] = str(folder / "cache")


def copy_pair(data: Path, images_a_class: int) -> int:
    """PACS' photo and art, as `source` and `target`. Returns the count of images in each."""
    for role, domain in {"source": "photo", "target": "art"}.items():
        for folder in (data / "pacs" / domain).iterdir():
            Path(role, folder.name).mkdir(parents=True)
            for file in sorted(folder.iterdir())[:images_a_class]:
                shutil.copy(file, Path(role, folder.name))
    return len(list(Path("target").glob("*/*")))


def interfaces() -> dict[str, Callable[[], object]]:
    """In an order in which each finds what it needs. The first `train` fills the cache."""
    pair = ["--source", "source", "--target", "target"]
    training = [*pair, "--backbone", BACKBONE, "--image-size", SWEEP_IMAGE_SIZE, "--device", "cpu"]
    frozen = [*training, "--freeze-backbone", "--steps", SWEEP_STEPS]
    commands = {
        "check": pair,
        "train": [*frozen, "--out", "run"],
        "predict": ["run", "target", "--out", "answers.csv"],
        "evaluate": ["run", "target"],
        "explain": ["run", "target", "--out", "why"],
        "suggest": ["run", "--count", 10, "--out", "to-label.csv"],
        "audit": ["run", "target", "--second-backbone", "none"],
        "prune": ["run", "--fraction", 0.25, "--out", "pruned"],
        "select": ["run", "--fraction", 0.5, "--out", "chosen.csv"],
        "compare": [*frozen, "--methods", "source-only", "dann", "--out", "compared"],
        "rank": ["run", "pruned", "--labels", "target"],
        "export": ["run", "--out", "model.onnx"],
        "cache": [],
    }
    # The demo has no input, and `tllib` has benchmarks/scripts.py.
    assert set(COMMANDS) == {*commands, "demo", "tllib"}
    works: dict[str, Callable[[], object]] = {}
    for name, words in commands.items():
        works[f"`tcpl {name}`"] = partial(command, name, *words)
    works["`load(run).predict`"] = lambda: tcpl_plugin.load("run").predict("target")
    works["`load(run).explain`"] = lambda: tcpl_plugin.load("run").explain("target")
    return works


def sweep(data: Path, out: Path) -> None:
    header = [""]
    rows = {name: [name] for name in interfaces()}
    for images_a_class in IMAGES_A_CLASS:
        enter(out / f"sweep-{images_a_class}")
        header += [f"{copy_pair(data, images_a_class)} images a domain, s", "GiB"]
        for name, work in interfaces().items():
            rows[name] += forked(work).cells()
            print(*rows[name], file=sys.stderr)
    print_table(header, rows.values())
    demo = forked(partial(command, "demo", "--out", "demo"))
    imports = python("-c", "import torch, timm")
    print_table(["", "s", "GiB"], [["`tcpl demo`", *demo.cells()], ["Importing torch and timm", *imports.cells()]])


def seconds_a_step(head: str, batch_size: int) -> float:
    """On cached features, so that the backbone's time does not hide the head's."""
    settings = {"source": "source", "target": "target", "backbone": BACKBONE, "image_size": SWEEP_IMAGE_SIZE}
    settings |= {"freeze_backbone": True, "head": head, "batch_size": batch_size}
    config = recipes.resolve(recipes.DEFAULT_RECIPE, settings)
    trainer = Trainer(assemble(config, read_task(config), torch.device("cpu")).training, config)
    trainer.training.run_callbacks()
    trainer.step()
    started = time.process_time()
    for _ in range(TIMED_STEPS):
        trainer.step()
    return (time.process_time() - started) / TIMED_STEPS


def heads(data: Path, out: Path) -> None:
    enter(out / "heads")
    copy_pair(data, IMAGES_A_CLASS[0])
    prepare_device(torch.device("cpu"))
    header = ["Head"]
    rows = {head: [f"`{head}`"] for head in HEADS}
    for batch_size in BATCH_SIZES:
        header += [f"Batch of {batch_size}, ms", "× linear"]
        seconds = {head: seconds_a_step(head, batch_size) for head in HEADS}
        for head, step in seconds.items():
            rows[head] += [f"{1000 * step:.1f}", f"{step / seconds['linear']:.1f}"]
    print_table(header, rows.values())


def cached(data: Path, out: Path) -> None:
    """In the user's cache, which is slow to fill. "First" holds only if no report or `explain` has used it yet."""
    folder = out / "cached"
    folder.mkdir()
    os.chdir(folder)
    subprocess.run(["git", "-C", PROJECT, "archive", "-o", folder / "old.tar", RELEASE_0_3_0], check=True)
    shutil.unpack_archive("old.tar", "old")
    source, target = data / "aerial" / "rsscn", data / "aerial" / "merced"
    train = ["train", "--source", source, "--target", target, *FROZEN]
    old = partial(python, "-m", "tcpl_plugin", package=folder / "old")
    new = partial(python, "-m", "tcpl_plugin")
    for name, tcpl in {"old": old, "new": new}.items():  # fills the cache, and compiles the package's bytecode
        tcpl(*train, "--steps", 1, "--report", "off", "--out", f"{name}-filling")
    torch_import = python("-c", "import torch").seconds
    rows = []
    for name in ("train", "explain"):
        old_words, new_words = (train if name == "train" else [name, f"{age}-train", source] for age in ("old", "new"))
        before = old(*old_words, "--out", f"old-{name}")
        for turn, written in {"first": f"new-{name}", "again": f"new-{name}-again"}.items():
            now = new(*new_words, "--out", written)
            ratio = (before.seconds - torch_import) / (now.seconds - torch_import)
            rows.append([f"`{name}`, {turn}", *before.cells(), *now.cells(), f"{ratio:.2f}"])
    print_table(["", "0.3.0, s", "GiB", "Now, s", "GiB", "Times as fast"], rows)
    print(f"The ratios leave out {torch_import:.1f} s for importing torch.")


def frozen(data: Path, out: Path) -> None:
    enter(out / "frozen")
    *sources, target = domains = [data / "pacs" / name for name in ("photo", "art", "cartoon")]
    plain = python("-c", PLAIN_LOOP, BACKBONE, *domains)
    ours = python("-m", "tcpl_plugin", "train", "--source", *sources, "--target", target, *FROZEN, "--out", "run")
    count = sum(len(list(domain.glob("*/*"))) for domain in domains)
    row = [f"{count:,}", *plain.cells(), *ours.cells(), f"{plain.seconds / ours.seconds:.2f}"]
    print_table(["Images", "The plain loop, s", "GiB", "`tcpl train`, s", "GiB", "Times as fast"], [row])


PARTS = {part.__name__: part for part in (sweep, heads, cached, frozen)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds aerial and pacs")
    parser.add_argument("--out", type=Path, required=True, help="a new folder to work in")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    data, out = arguments.data.resolve(), arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in arguments.parts:
        print(f"## {name}\n", flush=True)
        forked_part = os.fork()  # a part that has computed cannot fork, and has changed its folder and its cache
        if not forked_part:
            PARTS[name](data, out)
            sys.exit()
        cost_of(forked_part)
    print_hardware()


if __name__ == "__main__":
    main()
