"""One of tllib's scripts as a cell of `tcpl compare`, with the same data, weights and steps as the other cells."""

import re
import time
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from tcpl_plugin.compare.grid import Cell
from tcpl_plugin.config.settings import READING_KEYS, several
from tcpl_plugin.tllib.launcher import run_script
from tcpl_plugin.tllib.scripts import is_launcher_setting, script_config
from tcpl_plugin.training.task import read_task
from tcpl_plugin.utils.devices import choose_device
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.outputs import Output
from tcpl_plugin.utils.sampling import UNSET

TLLIB_IMAGE_SIZE = 224


def run_script_cell(cell: Cell) -> dict[str, Any]:
    """The figures are those that the script prints after its last step; `seconds` includes its validation."""
    config, output = cell.config, cell.folder / "output.txt"
    if config.skip_bad or config.test:
        raise TcplError("A script cannot follow --skip-bad or --test.")
    assert cell.method.script is not None
    started = time.monotonic()
    with Output("compare").growing(output), output.open("w", encoding="utf-8") as stream:
        try:
            with redirect_stdout(stream), redirect_stderr(stream):
                run_script(
                    cell.method.script,
                    _arguments(cell),
                    _settings(cell),
                    device=choose_device(config.device),
                    overwrite=True,
                )
        except SystemExit as error:  # from its argument parser
            stream.flush()
            raise TcplError(f"{''.join(output.read_text('utf-8').splitlines()[-1:])} (see {output})") from error
    seconds, printed = time.monotonic() - started, output.read_text("utf-8")
    if (read_task(config).target_labels == UNSET).any():  # the script would count them as wrong
        return {"seconds": seconds}
    # The very last validation is the test of the `best` checkpoint.
    accuracy, by_class = (float(re.findall(rf"{name}(\S+)", printed)[-2]) for name in (r"\* Acc@1 ", "mean correct: ?"))
    by_class_or_none = by_class if by_class >= 0 else None  # NaN if the target lacks a class
    return {"accuracy": accuracy, "class_accuracy": by_class_or_none, "seconds": seconds}


def size_flags(size: int) -> list[str]:
    """tllib crops only to its own size, so at any other a script sees whole images."""
    whole = ["--train-resizing", "res.", "--val-resizing", "res.", "--resize-size", str(size)]
    return [] if size == TLLIB_IMAGE_SIZE else whole


def _settings(cell: Cell) -> dict[str, Any]:
    config = cell.config
    settings: dict[str, Any] = {"report": config.report, "weights": config.weights}
    settings |= {key: getattr(config, key) or None for key in READING_KEYS} | cell.method.settings
    foreign = [key for key in settings if not is_launcher_setting(key)]
    if foreign:
        raise TcplError(f"A script has no setting '{foreign[0]}'. Give it its own flags with --script-args.")
    if config.class_shares == "even" and script_config(settings).pseudo_labels:
        settings["class_shares"] = "even"
    return {key: value for key, value in settings.items() if value is not None}


def _arguments(cell: Cell) -> list[str]:
    config = cell.config
    flags: list[object] = ["/", "-d", "Folders", "-s", *config.sources, "-t", *several(config.target)]
    flags += ["-a", config.backbone, "--per-class-eval", "--epochs", 1, "-i", config.steps, "-b", config.batch_size]
    flags += ["--seed", config.seed, "--log", cell.folder]
    if not config.pretrained and config.weights is None:
        flags.append("--scratch")
    return list(map(str, [*flags, *size_flags(config.image_size or TLLIB_IMAGE_SIZE), *cell.script_arguments]))
