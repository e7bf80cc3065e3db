"""Steps a second on Office-31 A→W: of tllib's scripts, of the bare backbone, and of our recipes.

Each loop has a process of its own. They take turns at being timed, and each figure is printed as it is taken.
On a GPU the clock is the wall's. On a CPU it is the processor time of the loop's process, so loaders get no workers.
tllib is found through TLLIB_CHECKOUT.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tcpl_plugin.backbones import create_backbone
from tcpl_plugin.compare.grid import Method
from tcpl_plugin.config import recipes
from tcpl_plugin.tllib.compared import size_flags
from tcpl_plugin.tllib.launcher import EXAMPLES, run_script
from tcpl_plugin.training.assembly import assemble
from tcpl_plugin.training.task import read_task
from tcpl_plugin.training.trainer import Trainer
from tcpl_plugin.utils import devices

GPU = torch.cuda.is_available()
BARE = "backbone"


def parse() -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("office31", type=Path, help="the folder that holds amazon and webcam")
    parser.add_argument(
        "--methods",
        nargs="+",
        default=["cdan.py", "cdan.py+fast", "cdan.py+cdan-prototype", BARE, "cdan"],
        help=f"SCRIPT.py, SCRIPT.py+fast, SCRIPT.py+RECIPE, '{BARE}', or a method of ours. The first is the baseline",
    )
    parser.add_argument("--backbone", default="resnet50.a1_in1k" if GPU else "resnet18.a1_in1k")
    parser.add_argument("--weights", type=Path, help="in place of a download")
    parser.add_argument("--image-size", type=int, default=224 if GPU else 64)
    parser.add_argument("--batch-size", type=int, default=32 if GPU else 16)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 8, 16] if GPU else [0], help="of tllib's loaders")
    parser.add_argument("--warm-up", type=int, default=30 if GPU else 1, help="steps that use up prefetched batches")
    parser.add_argument("--steps", type=int, default=100 if GPU else 8, help="timed in each turn")
    parser.add_argument("--rounds", type=int, default=3 if GPU else 5, help="0 only fills the compiler's cache")
    return parser.parse_args()


def clock() -> float:
    if not GPU:
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def script(setup: Namespace, method: str, workers: int) -> None:
    """With tllib's own ResNet, whose weights are random so that nothing is downloaded."""
    name, _, ours = method.partition("+")
    flags = [setup.office31, "-d", "Office31", "-s", "A", "-t", "W", "--scratch", *size_flags(setup.image_size)]
    flags += ["-a", setup.backbone.partition(".")[0], "-b", setup.batch_size, "-j", workers, "-i", 10**6]
    file = Path(os.environ["TLLIB_CHECKOUT"], EXAMPLES, name)
    with tempfile.TemporaryDirectory() as log, contextlib.redirect_stdout(io.StringIO()):
        run_script(file, [*map(str, flags), "--log", log], {}, None if ours in ("", "fast") else ours, fast=bool(ours))


def bare_backbone(setup: Namespace) -> None:
    """The least that a step can cost: no data, no head and no loss, compiled as our trainer compiles."""
    devices.prepare_device(device := devices.choose_device("auto"))
    backbone = create_backbone(setup.backbone, setup.image_size, weights=setup.weights).placed(device).train()
    optimizer = torch.optim.SGD(backbone.parameters(), 1e-6, momentum=0.9, nesterov=True, fused=True)
    forward = devices.compiled(backbone, device) if devices.can_compile_for(device) else backbone
    images = torch.randn(2 * setup.batch_size, setup.image_size, setup.image_size, 3, device=device)
    while True:
        optimizer.zero_grad()
        with devices.compiling(), devices.cudnn_benchmark(True):
            with devices.autocast(device, devices.choose_dtype("auto", device)):
                loss = forward(images.permute(0, 3, 1, 2)).float().mean()
            loss.backward()
        optimizer.step()


def recipe(setup: Namespace, name: str) -> None:
    """Steps alone. The passes between them, which label the target and choose the evidence, are left out."""
    method = Method.parse(name)
    settings = {key: getattr(setup, key) for key in ("backbone", "weights", "image_size", "batch_size")}
    settings |= {"source": setup.office31 / "amazon", "target": setup.office31 / "webcam"}
    config = recipes.resolve(method.recipe, settings | method.settings)
    devices.prepare_device(device := devices.choose_device("auto"))
    trainer = Trainer(assemble(config, read_task(config), device).training, config)
    trainer.training.callbacks = []
    while True:
        trainer.step()
        trainer.training.run_callbacks()


def stopwatch(pipe: Connection, setup: Namespace) -> Iterator[None]:
    """Resumed after each step. It sends 0 when the loop is warm, and then a step's seconds whenever it is asked."""
    yield from [None] * setup.warm_up
    clock()
    pipe.send(0)
    while pipe.recv():
        yield from [None] * setup.warm_up
        started = clock()
        yield from [None] * setup.steps
        pipe.send((clock() - started) / setup.steps)
    sys.exit()


def serve(pipe: Connection, setup: Namespace, loop: Callable[..., None], *arguments: object) -> None:
    multiprocessing.set_start_method(None, force=True)  # loaders then start their workers as they do from a shell
    watch = stopwatch(pipe, setup)
    with register_optimizer_step_post_hook(lambda *_: next(watch)):
        loop(setup, *arguments)


def start(setup: Namespace) -> dict[str, Connection]:
    loops: dict[str, tuple[object, ...]] = {}
    for name in setup.methods:
        if name.endswith(".py"):
            loops |= {f"{name} -j {workers}": (script, name, workers) for workers in setup.workers}
        elif ".py+" in name:
            loops[name] = (script, name, 0)
        else:
            loops[name] = (bare_backbone,) if name == BARE else (recipe, name)
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, loop in loops.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, setup, *loop)).start()
        theirs.close()
    return pipes


def print_table(seconds: dict[str, list[float]], baseline: str) -> None:
    """A ratio is the median of those within each round, and the baseline is taken at its best number of workers."""

    def ratio(above: list[float], below: list[float]) -> str:
        ratios = [one / other for one, other in zip(above, below, strict=True)]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"

    settings = [times for name, times in seconds.items() if name.split()[0] == baseline]
    best = min(settings, key=statistics.median, default=None)
    print(f"\n| | Steps a second | × {baseline} | Time / the bare backbone's |\n|---|---|---|---|")
    for name, times in seconds.items():
        cells = [ratio(best, times) if best else "", ratio(times, seconds[BARE]) if BARE in seconds else ""]
        print(f"| {name} | {1 / statistics.median(times):.2f} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    setup = parse()
    if any(".py" in name for name in setup.methods) and "TLLIB_CHECKOUT" not in os.environ:
        sys.exit("Set TLLIB_CHECKOUT to a checkout of tllib.")
    hardware = torch.cuda.get_device_name() if GPU else f"{platform.machine()} CPU"
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"{setup.backbone} at {setup.image_size} pixels, {setup.batch_size} images a domain", flush=True)
    pipes, failed = start(setup), []
    seconds: dict[str, list[float]] = {name: [] for name in pipes}
    for turn in range(setup.rounds + 1):
        for name in list(seconds):
            try:
                if turn:
                    pipes[name].send(True)
                step = pipes[name].recv()
            except (EOFError, OSError):  # its traceback is on stderr, and the others go on
                failed.append(name)
                del seconds[name]
                continue
            seconds[name] += [step] if turn else []
            print(f"Round {turn}, {name}: {1 / step:.2f} steps a second" if turn else f"{name} is warm", flush=True)
    if setup.rounds:
        print_table(seconds, setup.methods[0])
    for name in seconds:
        pipes[name].send(False)
    sys.exit(f"These failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
