"""What the Office-31 benchmarks share: the tasks, the arguments, and results that survive an interruption."""

import argparse
import json
import platform
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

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
