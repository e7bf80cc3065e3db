"""What the benchmarks share: Office-31's tasks, results that survive an interruption, timing and tables."""

import argparse
import json
import multiprocessing
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

DOMAINS = {"A": "amazon", "D": "dslr", "W": "webcam"}
TASKS = ["AD", "AW", "DA", "DW", "WA", "WD"]


def office_parser(description: str | None, tasks: Sequence[str] = TASKS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("office31", type=Path, help="the folder that holds amazon, dslr and webcam")
    parser.add_argument("--out", type=Path, required=True, help="keeps the runs; finished ones are not repeated")
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=tasks)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    return parser


def domains(office31: Path, task: str) -> tuple[Path, Path]:
    return office31 / DOMAINS[task[0]], office31 / DOMAINS[task[1]]


def remembered(folder: Path, measure: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """`measure(folder, *arguments)`, or what it gave last time."""
    file = folder / "benchmark.json"
    if not file.exists():
        file.write_text(json.dumps(measure(folder, *arguments)))
    return json.loads(file.read_text())


def write_images(folder: Path, count: int, classes: int, side: int) -> Path:
    """Smooth random JPEG files, for benchmarks of speed."""
    random = np.random.default_rng(list(folder.name.encode()))
    for number in range(count):
        (file := folder / f"class{number % classes}" / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((side, side)).save(file)
    return folder


def clock() -> float:
    """The time, once the device has finished its work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(work: Callable[[], object], repeats: int = 1) -> float:
    started = clock()
    for _ in range(repeats):
        work()
    return (clock() - started) / repeats


def peak_gib() -> float:
    """Of this process: the GPU's memory, or without one the host's."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    # Unlike ru_maxrss, this does not start from what the parent process held.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def mean(results: Iterable[dict[str, Any]], key: str) -> float:
    return statistics.mean(result[key] for result in results)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    print()


def task_names(tasks: Sequence[str]) -> list[str]:
    return ["→".join(task) for task in tasks]


def print_hardware() -> None:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine() + " CPU"
    print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
