"""Training a run, from the beginning or from its checkpoint."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from tcpl_plugin import recipes
from tcpl_plugin.config import Config, flattened
from tcpl_plugin.engine.checkpoints import load_checkpoint
from tcpl_plugin.engine.loop import History, run_to_end
from tcpl_plugin.engine.model_file import ModelCard
from tcpl_plugin.engine.passes import batches, evaluating, joined
from tcpl_plugin.engine.run_folder import RunFolder
from tcpl_plugin.errors import TcplError, bulleted
from tcpl_plugin.evaluation.accuracy import fit_calibration
from tcpl_plugin.workflows.assembly import Assembly, Task, assemble, read_task
from tcpl_plugin.workflows.finish import Trained, finish

# A run may be resumed on another machine, where these differ.
FREE_TO_CHANGE = ("source", "target", "data_root", "weights", "device", "report")


def train(
    source: str | Path | None = None,
    target: str | Path | None = None,
    *,
    out: str | Path,
    recipe: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Adapt a classifier from `source` to `target`, write the run to `out`, and return its metrics.

    `settings` override the recipe, as flags do: `steps=500, optimizer={"lr": 0.01}`. With `resume` and no recipe,
    the run's own config.yaml is the recipe.
    """
    folder = RunFolder(Path(out).expanduser())
    if resume and overwrite:
        raise TcplError("--resume goes on with a run and --overwrite discards it. Give only one of them.")
    if recipe is None:
        recipe = folder.config if resume and folder.checkpoint.exists() else recipes.DEFAULT_RECIPE
    data = {name: value for name, value in {"source": source, "target": target}.items() if value is not None}
    config = recipes.resolve(recipe, settings | data)
    task = read_task(config.source, config.target, config.data_root)
    with folder.writing(replace=overwrite or (resume and folder.checkpoint.exists())):
        history = History(_identity(config, task))
        state = load_checkpoint(folder.checkpoint) if resume and folder.checkpoint.exists() else None
        if state is not None:
            _check_same_run(state["history"]["identity"], history.identity)
        try:
            assembly = assemble(config, task)
            if state is None:
                folder.clear()
            else:
                assembly.trainer.load_state_dict(state["trainer"])
                history = History(**state["history"])
            recipes.save(config, folder.config)
            return _train_and_finish(config, task, assembly, folder, history)
        except torch.OutOfMemoryError as error:
            raise TcplError("The GPU ran out of memory. Lower --batch-size or --image-size.") from error


def _train_and_finish(
    config: Config, task: Task, assembly: Assembly, folder: RunFolder, history: History
) -> dict[str, Any]:
    trainer = assembly.trainer
    resumed_from = trainer.steps_done
    run_to_end(trainer, folder, history)
    card = ModelCard(
        classes=task.classes,
        preprocessing=assembly.preprocessing,
        backbone=config.backbone,
        head=config.head,
        head_options=config.section(config.head).model_dump(mode="json"),
        calibration=_calibrate(assembly),
    )
    metrics = {
        "steps": config.steps,
        "resumed_from_step": resumed_from,
        "seconds": history.seconds,
        "images_per_second": config.steps * trainer.images_per_step / history.seconds,
    }
    return finish(Trained(config, task, assembly.classifier, card, trainer.upkeep), folder, metrics)


def _calibrate(assembly: Assembly) -> list[list[float]] | None:
    trainer, held_out = assembly.trainer, assembly.held_out.nonzero()[:, 0]
    classifier, opinions = trainer.method.classifier, []
    with evaluating(classifier):
        for indices in batches("calibrating", held_out):
            logits = classifier.head.linear_logits(classifier.head(classifier.backbone(trainer.source.clean(indices))))
            if logits is not None:
                opinions.append(logits.double().softmax(1).max(1))
    if not opinions:
        return None
    confidence, answers = joined(opinions)
    return fit_calibration(confidence.numpy(), (answers == trainer.labels[held_out]).numpy())


def _identity(config: Config, task: Task) -> dict[str, Any]:
    def summary(count: int, *contents: object) -> str:
        return f"{count} images ({hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:8]})"

    settings = flattened(config.model_dump(mode="json", exclude=set(FREE_TO_CHANGE)))
    return settings | {
        "the source": summary(len(task.source), task.source.digests, task.source.names),
        "the target": summary(len(task.target), task.target.digests),
        "the weights file": config.weights and _digest(config.weights),
    }


def _digest(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:8] if file.is_file() else None


def _check_same_run(before: dict[str, Any], now: dict[str, Any]) -> None:
    if changes := [f"{key} was {value}, and is now {now[key]}" for key, value in before.items() if now[key] != value]:
        raise TcplError(
            f"The run cannot be resumed with changes. Undo them, or choose another --out:{bulleted(changes)}"
        )
