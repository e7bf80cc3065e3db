"""What the benchmarks share: results that survive an interruption, timing and tables."""

import json
import multiprocessing
import platform
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch


def remembered(folder: Path, measure: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """`measure(folder, *arguments)`, or what it gave last time."""
    file = folder / "benchmark.json"
    if not file.exists():
        file.write_text(json.dumps(measure(folder, *arguments)))
    return json.loads(file.read_text())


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


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    print()


def print_hardware() -> None:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine() + " CPU"
    print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
