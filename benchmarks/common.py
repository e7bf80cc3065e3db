"""What the benchmarks share: results that survive an interruption, timing and tables."""

import json
import multiprocessing
import platform
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from tcpl_plugin.utils.devices import cpu_has_bf16


def remembered(folder: Path, measure: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """`measure(folder, *arguments)`, or what it gave last time."""
    file = folder / "benchmark.json"
    if not file.exists():
        file.write_text(json.dumps(measure(folder, *arguments)))
    return json.loads(file.read_text())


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


def cpu_name() -> str:
    name = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    return f"{name or platform.machine()} {'with' if cpu_has_bf16() else 'without'} bf16"


def print_hardware() -> None:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else cpu_name()
    print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
