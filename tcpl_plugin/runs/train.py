"""Training a run, from the beginning or from its checkpoint."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.domains import Images
from tcpl_plugin.evaluation.predictions import fit_calibration
from tcpl_plugin.runs import settings as stored_settings
from tcpl_plugin.runs.finish import finish
from tcpl_plugin.runs.folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.records import StoredLabels, load_checkpoint, save_checkpoint
from tcpl_plugin.runs.request import EarlierRun, read_request, resolve_request
from tcpl_plugin.runs.settings import check_unchanged, identity
from tcpl_plugin.training.assembly import assemble, held_out
from tcpl_plugin.training.builder import Experiment
from tcpl_plugin.training.passes import collect
from tcpl_plugin.training.task import Task
from tcpl_plugin.training.trainer import History, Trainer, run_to_end
from tcpl_plugin.training.training import Callback
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.devices import choose_device, prepare_device
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import Features


def train(
    source: Images = None,
    target: Images = None,
    *,
    out: str | Path,
    recipe: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> dict[str, Any]:
    """Adapt a classifier from `source` to `target`, write the run to `out`, and return its metrics.

    Under `torchrun`, only the first process gets metrics.

    Args:
        source: Labelled images: a folder, a list file, or a Dataset of (image, label) pairs. An image is a PIL
            image, or a uint8 array or tensor.
        target: Images to adapt to, in the same forms. Any labels only score the finished run.
        out: The run's folder.
        recipe: A shipped recipe's name, or a file. With `resume`, it is by default the run's own config.yaml.
        resume: Go on from the checkpoint in `out`.
        overwrite: Replace a run that is in `out`.
        callbacks: Your own `Callback`s.
        **settings: Override the recipe, as flags do. `--from` is `from_run`, and `backbone` may be a module.

    Example:
        metrics = tcpl_plugin.train("photos", "sketches", out="run", steps=500, optimizer={"lr": 0.01})
        print(metrics["changed_share"], metrics["verdict"])
    """
    folder = RunFolder(Path(out).expanduser())
    if resume and overwrite:
        raise TcplError("--resume goes on with a run and --overwrite discards it. Give only one of them.")
    if resume and folder.model.exists() and not folder.checkpoint.exists():
        raise TcplError(f"{folder.path} is finished, and has no checkpoint to resume. Use it as it is, or --overwrite.")
    if recipe is None and resume and folder.checkpoint.exists():
        recipe = folder.config
        stored_settings.stored(recipe)  # which must be whole
    data = {name: value for name, value in {"source": source, "target": target}.items() if value is not None}
    config, parent = resolve_request(recipe, settings | data)
    if parent is not None and parent.run.folder.path.resolve() == folder.path.resolve():
        raise TcplError("--from leaves its run as it is. Give --out a new folder.")
    task = read_request(config, parent, settings | data)
    return train_task(
        config, task, folder.path, resume=resume, overwrite=overwrite, parent=parent, callbacks=callbacks, recipe=recipe
    )


def train_task(
    config: Config,
    task: Task,
    out: Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    parent: EarlierRun | None = None,
    callbacks: Sequence[Callback] = (),
    recipe: str | Path | None = None,
) -> dict[str, Any]:
    """`train`, for settings that are resolved and images that are read. `recipe` is only kept from being replaced."""
    folder, device = RunFolder(out), choose_device(config.device)
    resumes = resume and folder.checkpoint.exists()
    prepare_device(device)
    lost = 0 if resumes else len(StoredLabels(folder).read().keys() - task.labels_given.keys())
    if lost:
        raise TcplError(
            f"{out} holds {lost} labels that the new run would lose. To keep them, add {out} to --labels or choose "
            f"another --out. To discard them, delete {folder.labels.parent}."
        )
    keep = [folder.config] if resumes or _describes(folder, config) else []
    if resumes:
        keep.append(folder.checkpoint)  # reading it tells best what is wrong with it
    if folder.labels.is_file():
        keep += folder.labels.parent.glob("*")
    inputs = [Path(recipe).expanduser() if recipe else None, *config.inputs, *task.files]
    holding = folder.writing(overwrite or resumes, inputs, keep, advice=", or add --resume or --overwrite")
    try:
        with ranks.process_group(device), holding if ranks.rank() == 0 else nullcontext():
            config = config.with_steps(len(task.source), len(task.target), ranks.count())
            return _run(config, task, folder, device, parent, callbacks, None if resumes else keep)
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch reports a failed allocation as a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise TcplError("Out of memory. Lower --batch-size, --image-size or --image-cache-gib.") from error
        raise


def _describes(folder: RunFolder, config: Config) -> bool:
    with suppress(TcplError):
        return folder.config.is_file() and stored_settings.resolve(folder.config, {}) == config
    return False


def _run(
    config: Config,
    task: Task,
    folder: RunFolder,
    device: torch.device,
    parent: EarlierRun | None,
    callbacks: Sequence[Callback],
    keep: list[Path] | None,
) -> dict[str, Any]:
    """Replace what the folder holds but `keep`, once it is clear that training can start. With None, resume it."""
    history = History(identity(config, task) | {"the number of processes": ranks.count()})
    state = load_checkpoint(folder.checkpoint) if keep is None else None
    if state:
        check_unchanged(state["history"]["identity"], history.identity, folder.path)
    experiment = assemble(config, task, device, parent.model() if parent else None)
    training = experiment.training
    trainer = Trainer(training, config)
    if state:
        trainer.load_state_dict(state["trainer"])
        history = History(**state["history"] | {"identity": history.identity})
    if ranks.rank() == 0:
        if keep is not None:
            folder.clear(keep)
        StoredLabels(folder).write(task.labels_given, task.given_images)
        # A resumed run's data may have moved. Any other config.yaml that is there is the recipe, or has been edited.
        if not folder.config.exists() or (state and RUN_OUTPUT.may_replace(folder.config)):
            stored_settings.save(config, folder)
        folder.write_log(history.records)
    training.callbacks, resumed_from = [*training.callbacks, *callbacks], training.steps_done
    run_to_end(trainer, history, folder.append_log, partial(save_checkpoint, folder.checkpoint))
    if ranks.rank() > 0:
        return {}
    metrics = {"steps": config.steps, "resumed_from_step": resumed_from, "seconds": history.seconds}
    metrics["images_per_second"] = config.steps * trainer.images_per_step / history.seconds
    experiment.card.calibration = _linear_calibration(experiment)
    return finish(experiment, folder, metrics)


@ranks.rank_zero_only()
def _linear_calibration(experiment: Experiment) -> list[list[float]] | None:
    """IDC's baseline for rejection: the head's linear classifier, calibrated on source images that were held out."""
    training, head = experiment.training, experiment.classifier.head
    rows = held_out(experiment.config, experiment.task).nonzero()[:, 0]

    def answer(encoded: Features) -> list[torch.Tensor]:
        logits = head.linear_logits(head(encoded))
        return [] if logits is None else list(logits.cpu().double().softmax(1).max(1))

    found = collect("calibrating", training.classifier, training.source, answer, rows)
    if not found:
        return None
    return fit_calibration(found[0].numpy(), (found[1] == training.labels[rows]).numpy())
