"""Running the cells of a comparison that are not yet done, and tabulating all that are."""

import inspect
import json
import logging
import multiprocessing
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from tcpl_plugin.compare.grid import BASELINE, RESULT_FILE, Cell, zero_shot
from tcpl_plugin.compare.shapes import cut
from tcpl_plugin.config.settings import DATA_KEYS, several
from tcpl_plugin.labelers.proposal import LABELERS
from tcpl_plugin.nn.registry import HEADS, LOSSES
from tcpl_plugin.report.comparison import FILES, write_comparison
from tcpl_plugin.runs.folder import LOCK_NAME
from tcpl_plugin.runs.settings import check_unchanged, identity
from tcpl_plugin.runs.train import train_task
from tcpl_plugin.training.task import Task, read_task
from tcpl_plugin.utils import FORMAT
from tcpl_plugin.utils.devices import choose_device
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.files import digest_of
from tcpl_plugin.utils.outputs import Output
from tcpl_plugin.utils.progress import announce
from tcpl_plugin.utils.sampling import UNSET

logger = logging.getLogger(__name__)

Result = dict[str, Any]
"""`SCORES`, the steps, the seconds and the verdict; or an `error`."""
SCORES = ("accuracy", "class_accuracy", "macro_f1", "h_score")
SCORING, NAMES, CODE = REDONE = "the labels that score", "the class names", "the user's code"
"""If the first changes, a cell is scored again, and if another, trained again. Any other change is refused."""


class Tasks(dict[tuple[Any, ...], Task]):
    """Each is read once, however many cells have it."""

    def of(self, cell: Cell) -> Task:
        data = tuple(getattr(cell.config, key) for key in DATA_KEYS)
        if data not in self:
            self[data] = read_task(cell.config)
        return self[data]


def compare(
    cells: Sequence[Cell],
    out: Path,
    run_script: Callable[[Cell], Result],
    *,
    shard: tuple[int, int] = (1, 1),
    devices: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Return the rows of results.csv. `shard` (I, N) does only every Nth cell, from the Ith."""
    for device in devices or {cell.config.device for cell in cells}:
        choose_device(device)
    tasks = Tasks()
    inputs = [path for cell in cells for path in cell.config.inputs]
    inputs += {file for cell in cells for file in tasks.of(cell).files}
    output = Output("compare", inputs)
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / LOCK_NAME):  # another shard may be writing them
        output.check(*(out / name for name in FILES))
        cells = [replace(c, config=cut(c.config, tasks.of(c), c.shape, c.lists, output)) for c in cells]
    output.check(*(cell.folder / RESULT_FILE for cell in cells))
    found = [(cell, _current(cell, tasks.of(cell))) for cell in cells[shard[0] - 1 :: shard[1]]]
    pending = [cell for cell, result in found if result is None or "error" in result]
    try:
        if devices:
            _work_on_devices(pending, tasks, run_script, devices)
        else:
            _work(pending, tasks, run_script)
    finally:
        with FileLock(out / LOCK_NAME):
            done = [(cell, result) for cell in cells if (result := _current(cell, tasks.of(cell)))]
            rows = [_row(cell, tasks.of(cell), result) for cell, result in done]
            if rows:
                write_comparison(rows, out, BASELINE, output)
    return rows


def _stored(cell: Cell) -> Result | None:
    try:
        file = cell.folder / RESULT_FILE
        result = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):  # a damaged result is made again from its run
        return None
    if result.get("format") != FORMAT:
        raise TcplError(f"{file} is from another release, whose methods differ from these. Choose another --out.")
    return result


def _current(cell: Cell, task: Task) -> Result | None:
    """The cell's stored result, unless it is of other inputs."""
    result = _stored(cell)
    if result is None:
        return None
    before, now = result["identity"], _identity(cell, task)
    if "error" in result:  # the change may be what fixes it
        return result if before == now else None
    check_unchanged(before, {key: value for key, value in now.items() if key not in REDONE}, cell.folder)
    return result if all(before.get(key) == now[key] for key in REDONE) else None


def _identity(cell: Cell, task: Task) -> dict[str, Any]:
    def contents(*paths: Path | str | None) -> list[str]:
        return [Path(path).read_bytes().hex() for path in paths if path is not None and Path(path).is_file()]

    config = cell.config
    test = task.test and [task.test[0].digests, task.test[1].tolist()]
    lists = contents(*several(config.target), config.test)  # which also say how their images were drawn
    named: Any = [(HEADS, config.head), (LABELERS, config.labeler), *((LOSSES, name) for name in config.alignments)]
    modules = [inspect.getmodule(parts[name]) for parts, name in named if name in parts.keys() - parts.built_in]
    return identity(config, task) | {
        SCORING: digest_of([task.target_labels.tolist(), test, lists])[:8],
        CODE: digest_of(contents(cell.method.script, *(getattr(module, "__file__", None) for module in modules)))[:8],
        "the script's arguments": list(cell.script_arguments),
    }


def _work_on_devices(
    cells: Sequence[Cell], tasks: Tasks, run_script: Callable[[Cell], Result], devices: Sequence[str]
) -> None:
    def share(position: int) -> list[Cell]:
        on_device = {"device": devices[position]}
        return [replace(c, config=c.config.model_copy(update=on_device)) for c in cells[position :: len(devices)]]

    context = multiprocessing.get_context("spawn")
    workers = [context.Process(target=_work, args=(share(n), tasks, run_script)) for n in range(len(devices))]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if any(worker.exitcode for worker in workers):
        raise TcplError("A device's process died, and left cells undone. Run the same command again.")


def _work(cells: Sequence[Cell], tasks: Tasks, run_script: Callable[[Cell], Result]) -> None:
    for number, cell in enumerate(cells, 1):
        announce(f"[{number}/{len(cells)}] {cell.method.name}, {cell.task}, seed {cell.config.seed}")
        now, before = _identity(cell, tasks.of(cell)), _stored(cell) or {}
        anew = before.get("anew") or any(before.get("identity", now).get(key) != now[key] for key in (NAMES, CODE))
        try:
            result = _run(cell, tasks.of(cell), run_script, anew)
        except Exception as error:  # whatever it is, the other cells may well succeed
            logger.warning("%s failed on %s: %s", cell.method.name, cell.task, error)
            result = {"error": str(error) if isinstance(error, TcplError) else repr(error), "anew": anew}
        record = {"format": FORMAT, **result, "identity": now}
        Output("compare").write_text(cell.folder / RESULT_FILE, json.dumps(record, indent=1))


def _run(cell: Cell, task: Task, run_script: Callable[[Cell], Result], anew: bool) -> Result:
    """Unless it is to be trained `anew`, a finished run is only scored again."""
    if cell.method.script:
        config = cell.config.with_steps(len(task.source), len(task.target), 1)
        return {"steps": config.steps} | run_script(replace(cell, config=config))
    if cell.method.is_zero_shot:
        return zero_shot(cell.config, task)
    torch.compiler.reset()  # past eight variants of a step, torch would stop compiling it
    metrics = train_task(cell.config, task, cell.folder, resume=not anew, overwrite=anew)
    role = "target" if task.test is None else "test"
    result = {name: metrics[f"{role}_{name}"] for name in SCORES}
    return result | {name: metrics[name] for name in ("steps", "seconds", "verdict", "changed_share")}


def _sampling_error(task: Task) -> float | None:
    """In points, the largest standard error of an accuracy that is measured on only some of the target's images."""
    labels = task.test[1] if task.test else task.target_labels
    count = int((labels != UNSET).sum())
    unseen = 1 if task.test else 1 - count / len(labels)
    return 50 * (unseen / count) ** 0.5 if count else None


def _row(cell: Cell, task: Task, result: Result) -> dict[str, Any]:
    config, changed = cell.config, result.get("changed_share")
    row = {"method": cell.method.name, "task": cell.task, "seed": config.seed}
    row |= {name: result.get(name) for name in (*SCORES[:2], "seconds", *SCORES[2:], "verdict", "steps")}
    return row | {
        "changed_percent": changed and 100 * changed,
        "sampling_error": _sampling_error(task),
        "title": cell.title,
        "backbone": f"{config.backbone} (frozen)" if config.freeze_backbone else config.backbone,
        "reads_class_names": cell.reads_class_names,
        "shape": cell.shape,
        "error": result.get("error"),
    }
