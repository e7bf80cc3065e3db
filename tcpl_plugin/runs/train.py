"""Training a run, from the beginning or from its checkpoint."""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tcpl_plugin.backbones import fingerprint
from tcpl_plugin.backbones.own import GIVEN, name_of
from tcpl_plugin.config import recipes
from tcpl_plugin.config.settings import DATA_KEYS, RENAMED_KEYS, Config, flattened, several
from tcpl_plugin.data.datasets import in_memory, pieces
from tcpl_plugin.data.domains import Images
from tcpl_plugin.evaluation.accuracy import fit_calibration
from tcpl_plugin.heads import HEADS
from tcpl_plugin.losses import LOSSES
from tcpl_plugin.runs.folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.parent import Parent, with_parent
from tcpl_plugin.runs.snapshots import Snapshots
from tcpl_plugin.runs.tensorboard import TensorBoard
from tcpl_plugin.runs.writer import Trained, finish
from tcpl_plugin.training.builder import Assembly, assemble
from tcpl_plugin.training.checkpoints import load_checkpoint
from tcpl_plugin.training.loop import History, run_to_end
from tcpl_plugin.training.passes import collect
from tcpl_plugin.training.task import ROLES, Task, read_task
from tcpl_plugin.training.training import Callback
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.devices import choose_device, prepare_device
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.formats import FORMAT

# A run may be resumed on another machine, where these differ. The data and the weights are compared by content.
FREE_TO_CHANGE = {*DATA_KEYS, "weights", "device", "compile", "image_cache_gib", "report", "tensorboard"}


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
        print(metrics["verdict"], metrics["estimated_accuracy"])
    """
    folder = RunFolder(Path(out).expanduser())
    if resume and overwrite:
        raise TcplError("--resume goes on with a run and --overwrite discards it. Give only one of them.")
    if resume and folder.model.exists() and not folder.checkpoint.exists():
        raise TcplError(f"{folder.path} is finished, and has no checkpoint to resume. Use it as it is, or --overwrite.")
    resumes = resume and folder.checkpoint.exists()
    if recipe is None and resumes:
        recipes.stored(folder.config)
    data = {name: value for name, value in {"source": source, "target": target}.items() if value is not None}
    objects = {role: given for role in ROLES if in_memory(given := (settings | data).get(role))}
    settings = flattened({key: value for key, value in (settings | data).items() if key not in objects})
    if "backbone" in settings:
        settings["backbone"] = name_of(settings["backbone"])
    version = recipes.format_of(folder.config) if resumes and folder.config.exists() else FORMAT
    if recipe is None and settings.get("from_run") is None:
        recipe = folder.config if resumes else recipes.DEFAULT_RECIPE
    config, parent = with_parent(recipe, settings, objects, version)
    if "labels" in objects:  # after any files, such as the earlier run's
        objects["labels"] = [*several(config.labels), *pieces(objects["labels"])]
    if parent is not None and parent.run.folder.path.resolve() == folder.path.resolve():
        raise TcplError("--from leaves its run as it is. Give --out a new folder.")
    task, device = read_task(config, parent.inheritance() if parent else None, **objects), choose_device(config.device)
    if config.tensorboard:
        callbacks = [*callbacks, TensorBoard(folder.tensorboard)]
    prepare_device(device)
    keep = [folder.config] if resumes or _describes(folder.config, config) else []
    keep += [folder.checkpoint] * resumes  # reading it tells best what is wrong with it
    inputs = [Path(recipe).expanduser() if recipe else None, *config.inputs, *task.files]
    holding = folder.writing(overwrite or resumes, inputs, keep, advice=", or add --resume or --overwrite")
    try:
        with ranks.together(device), holding if ranks.rank() == 0 else nullcontext():
            return _train(config, task, parent, device, folder, resumes, keep, callbacks)
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch reports a failed allocation as a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise TcplError("Out of memory. Lower --batch-size, --image-size or --image-cache-gib.") from error
        raise


def _describes(file: Path, config: Config) -> bool:
    with suppress(TcplError):
        return recipes.stored(file) == config
    return False


def _train(
    config: Config,
    task: Task,
    parent: Parent | None,
    device: torch.device,
    folder: RunFolder,
    resumes: bool,
    keep: list[Path],
    callbacks: Sequence[Callback],
) -> dict[str, Any]:
    history = History(identity(config, task) | {"the number of processes": ranks.count()})
    state = load_checkpoint(folder.checkpoint) if resumes else None
    if state is not None:
        check_unchanged(state["history"]["identity"], history.identity, folder.path)
    assembly = assemble(config, task, device, parent)
    trainer = assembly.trainer
    if state is not None:
        trainer.load_state_dict(state["trainer"])
        history = History(**state["history"])
    if ranks.rank() == 0:
        if state is None:
            folder.clear(keep)
        else:
            folder.reopen()
        # A config.yaml that is the recipe, that its user has edited, or of an earlier format, stays as it is.
        if not folder.config.exists() or (
            resumes and RUN_OUTPUT.may_replace(folder.config) and recipes.format_of(folder.config) == FORMAT
        ):
            recipes.save(config, folder.config)
    training = trainer.training
    trained, resumed_from = Trained(config, task, assembly.classifier, assembly.card, training), training.steps_done
    training.callbacks = [*training.callbacks, Snapshots(trained, folder), *callbacks]
    run_to_end(trainer, folder, history)
    if ranks.rank() > 0:
        return {}
    metrics = {
        "steps": config.steps,
        "resumed_from_step": resumed_from,
        "seconds": history.seconds,
        "images_per_second": config.steps * trainer.images_per_step / history.seconds,
    }
    card = assembly.card.model_copy(update={"calibration": _calibrate(assembly)})
    return finish(replace(trained, card=card), folder, metrics)


def _calibrate(assembly: Assembly) -> list[list[float]] | None:
    training, head, held_out = assembly.trainer.training, assembly.classifier.head, assembly.held_out.nonzero()[:, 0]

    def opinion(encoded: Features) -> list[torch.Tensor]:
        logits = head.linear_logits(head(encoded))
        return [] if logits is None else list(logits.cpu().double().softmax(1).max(1))

    if not (opinions := collect("calibrating", training.classifier, training.source, opinion, held_out)):
        return None
    confidence, answers = opinions
    return fit_calibration(confidence.numpy(), (answers == training.labels[held_out]).numpy())


def identity(config: Config, task: Task) -> dict[str, Any]:
    """All that decides what a run's weights will be."""
    idle = {*HEADS, *LOSSES} - {config.head, *config.alignments}
    settings = flattened(config.model_dump(mode="json", exclude=FREE_TO_CHANGE | idle))
    settings["the earlier run"] = config.from_run and _digest(RunFolder(config.from_run).model)
    if config.freeze_backbone and config.backbone in GIVEN and not (config.from_run or config.weights):
        settings["the module"] = fingerprint(GIVEN[config.backbone])[:8]  # no checkpoint holds a frozen backbone
    return settings | task.identity() | {"the weights file": config.weights and _digest(config.weights)}


def _digest(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:8] if file.is_file() else None


def check_unchanged(before: dict[str, Any], now: dict[str, Any], run: Path) -> None:
    before = {RENAMED_KEYS.get(key, key): value for key, value in before.items()}
    shared = before.keys() & now.keys()  # a later version may have more settings
    if changes := sorted(
        f"{key} was {before[key]}, and is now {now[key]}" for key in shared if before[key] != now[key]
    ):
        raise TcplError(f"{run} cannot be resumed with changes. Undo them, or choose another --out:{bulleted(changes)}")
