"""Running the cells of a comparison that are not yet done, and tabulating all that are."""

import json
import logging
import multiprocessing
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from tcpl_plugin.compare.grid import RESULT_FILE, Cell
from tcpl_plugin.compare.shapes import cut
from tcpl_plugin.compare.zero_shot import zero_shot
from tcpl_plugin.config.settings import DATA_KEYS
from tcpl_plugin.evaluation.predictions import predict, score
from tcpl_plugin.evaluation.validators import DEFAULT_VALIDATOR, VALIDATOR_NAMES, validate
from tcpl_plugin.report.comparison import FILES, write_comparison
from tcpl_plugin.runs.folder import LOCK_NAME, RunFolder
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.runs.train import check_unchanged, identity, train
from tcpl_plugin.training.task import Task, read_task
from tcpl_plugin.utils.devices import choose_device
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.formats import FORMAT, check_format
from tcpl_plugin.utils.outputs import Output
from tcpl_plugin.utils.progress import announce

logger = logging.getLogger(__name__)

Result = dict[str, Any]
"""`SCORES`, seconds, the verdict, the validators, and `snapshots`: the same of each model along the way."""
SCORES = ("accuracy", "class_accuracy", "macro_f1", "h_score")


class Tasks(dict[tuple[Any, ...], Task]):
    """Each is read once, however many cells have it."""

    def of(self, cell: Cell) -> Task:
        if (data := tuple(getattr(cell.config, key) for key in DATA_KEYS)) not in self:
            self[data] = read_task(cell.config)
        return self[data]


def compare(
    cells: Sequence[Cell],
    out: Path,
    run_script: Callable[[Cell], Result],
    *,
    shard: tuple[int, int] = (1, 1),
    devices: Sequence[str] = (),
    validator: str = DEFAULT_VALIDATOR,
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
    for cell in cells:
        output.check(cell.folder / RESULT_FILE)
    pending = [cell for cell in cells[shard[0] - 1 :: shard[1]] if not _is_done(cell, tasks.of(cell))]
    try:
        if not devices:
            _work(pending, tasks, run_script)
        else:
            _work_on_devices(pending, tasks, run_script, devices)
    finally:
        with FileLock(out / LOCK_NAME):
            done = [(cell, result) for cell in cells if (result := _stored(cell))]
            rows = [_row(cell, result, validator) for cell, result in done]
            if rows:
                write_comparison(rows, out, validator, output)
    return rows


def _stored(cell: Cell) -> Result | None:
    file = cell.folder / RESULT_FILE
    try:
        result = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):  # a damaged result is made again from its run
        return None
    check_format(result.get("format"), file)
    return result


def _is_done(cell: Cell, task: Task) -> bool:
    if (result := _stored(cell)) is None or "error" in result:
        return False
    check_unchanged(result["identity"], _identity(cell, task), cell.folder)
    return True


def _identity(cell: Cell, task: Task) -> dict[str, Any]:
    return identity(cell.config, task) | {"the script's arguments": list(cell.script_arguments)}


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
        try:
            result = run_script(cell) if cell.method.script else _run(cell, tasks.of(cell))
        except Exception as error:  # whatever it is, the other cells may well succeed
            logger.warning("%s failed on %s: %s", cell.method.name, cell.task, error)
            result = {"error": str(error) if isinstance(error, TcplError) else repr(error)}
        record = {"format": FORMAT, **result, "identity": _identity(cell, tasks.of(cell))}
        Output("compare").write_text(cell.folder / RESULT_FILE, json.dumps(record, indent=1))


def _run(cell: Cell, task: Task) -> Result:
    if cell.method.is_zero_shot:
        found = zero_shot(cell.config, task)
        return {name: found.get(name) for name in (*SCORES, "seconds")}
    torch.compiler.reset()  # past eight variants of a step, torch would stop compiling it
    metrics = train(out=cell.folder, recipe="tcpl", resume=True, **cell.config.model_dump())
    role = "target" if task.test is None else "test"
    result = {name: metrics[f"{role}_{name}"] for name in SCORES} | metrics["validators"]
    snapshots = _judge_snapshots(RunFolder(cell.folder), cell.config.device, task)
    return result | {"seconds": metrics["seconds"], "verdict": metrics["verdict"], "snapshots": snapshots}


def _judge_snapshots(run: RunFolder, device: str, task: Task) -> list[Result]:
    results = []
    domain, labels = task.test or (task.target, task.target_labels)
    for snapshot in (StoredRun(path, device) for path in run.snapshots()):
        classifier, target = snapshot.encoded(task.target)
        scored = predict(*snapshot.encoded(domain)) if task.test else predict(classifier, target)
        scores = score(scored, labels.numpy(), task.classes.true_names, None)
        results.append({"accuracy": scores and scores["accuracy"], **validate(classifier, target)})
    return results


def _row(cell: Cell, result: Result, validator: str) -> dict[str, Any]:
    row = {"method": cell.method.name, "task": cell.task, "seed": cell.config.seed}
    row |= {name: result.get(name) for name in (*SCORES[:2], "seconds", *VALIDATOR_NAMES, *SCORES[2:], "verdict")}
    if cell.config.snapshots:
        models = [model for model in [*result.get("snapshots", []), result] if model.get("accuracy") is not None]
        chosen = max((model for model in models if validator in model), key=lambda m: m[validator], default={})
        row["chosen_accuracy"] = chosen.get("accuracy")
        row["oracle_accuracy"] = max((model["accuracy"] for model in models), default=None)
    return row | {"shape": cell.shape, "error": result.get("error")}
