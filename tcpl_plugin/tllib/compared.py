"""One of tllib's scripts as a cell of `tcpl compare`, with the same data, weights and steps as the other cells."""

import os
import re
import subprocess
import sys
import time
from typing import Any

from tcpl_plugin.compare.grid import Cell
from tcpl_plugin.config.settings import READING_KEYS
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.tllib.settings import is_launcher_setting
from tcpl_plugin.training.task import read_task
from tcpl_plugin.utils import signatures
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.outputs import Output

TLLIB_IMAGE_SIZE = 224


def run_script_cell(cell: Cell) -> dict[str, Any]:
    """The figures are those that the script prints after its last epoch; `seconds` includes its validation."""
    config, output = cell.config, cell.folder / "output.txt"
    if config.skip_bad or config.test:
        raise TcplError("A script cannot follow --skip-bad or --test.")
    if config.steps % (config.snapshots + 1):
        raise TcplError("A script validates once an epoch, so --steps must be a multiple of --snapshots + 1.")
    environment = dict(os.environ)
    if config.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif index := config.device.partition(":")[2]:
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(index)] if visible else index
    ours = Output("compare", recognised=signatures.script_output(cell.folder))
    started = time.monotonic()
    with ours.growing(output), output.open("wb") as stream:
        ended = subprocess.run(_command(cell), stdout=stream, stderr=stream, env=environment, check=False)
    seconds, printed = time.monotonic() - started, output.read_text(errors="replace")
    if ended.returncode:
        raise TcplError(f"{''.join(printed.splitlines()[-1:])} (see {output})")
    if (read_task(config).target_labels == UNSET).any():  # the script would count them as wrong
        return {"seconds": seconds}
    # The last validation is the test of the `best` checkpoint.
    *epochs, _ = map(float, re.findall(r"\* Acc@1 ([\d.]+)", printed))
    *_, class_accuracy, _ = map(float, re.findall(r"mean correct: ?(\S+)", printed))
    return {
        "accuracy": epochs[-1],
        "class_accuracy": class_accuracy if class_accuracy >= 0 else None,  # NaN if the target lacks a class
        "seconds": seconds,
        "snapshots": [{"accuracy": accuracy} for accuracy in epochs[-config.snapshots - 1 : -1]],
    }


def size_flags(size: int) -> list[str]:
    """tllib crops only to its own size, so at any other a script sees whole images."""
    whole = ["--train-resizing", "res.", "--val-resizing", "res.", "--resize-size", str(size)]
    return [] if size == TLLIB_IMAGE_SIZE else whole


def _command(cell: Cell) -> list[str]:
    config, epochs = cell.config, cell.config.snapshots + 1
    settings = {"report": config.report, "weights": config.weights}
    settings |= {key: getattr(config, key) or None for key in READING_KEYS} | cell.method.settings
    if foreign := [key for key in settings if not is_launcher_setting(key)]:
        raise TcplError(f"A script has no setting '{foreign[0]}'. Give it its own flags with --script-args.")
    ours = [
        f"--{key.replace('_', '-')}={','.join(map(str, value)) if isinstance(value, list | tuple) else value}"
        for key, value in settings.items()
        if value is not None
    ]
    its: list[object] = ["/", "-d", "Folders", "-s", *config.sources, "-t", config.target]
    its += ["-a", config.backbone, "--per-class-eval"]
    its += ["--epochs", epochs, "-i", config.steps // epochs, "-b", config.batch_size]
    its += ["--seed", config.seed, "--log", cell.folder]
    its += ["--scratch"] * (not config.pretrained and config.weights is None)
    its += size_flags(config.image_size)
    launcher = [sys.executable, "-m", "tcpl_plugin", "tllib", *ours, "--", cell.method.script]
    return list(map(str, [*launcher, *its, *cell.script_arguments]))
