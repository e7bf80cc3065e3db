"""Running a trainer to its end, with a progress bar, a log and checkpoints."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tcpl_plugin.engine.checkpoints import deferred_stop, save_checkpoint
from tcpl_plugin.engine.run_folder import RunFolder
from tcpl_plugin.engine.trainer import Trainer
from tcpl_plugin.errors import TcplError
from tcpl_plugin.progress import progress_bar

LOG_EVERY = 10
CHECKPOINTS_A_RUN = 10
SECONDS_BETWEEN_CHECKPOINTS = 300


class Stopped(KeyboardInterrupt):
    """Training ended early on a signal, with a checkpoint written."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@dataclass
class History:
    """What a checkpoint keeps besides the trainer. `identity` is what a resumed run must share with the first."""

    identity: dict[str, Any]
    records: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0


def run_to_end(trainer: Trainer, folder: RunFolder, history: History) -> None:
    steps, upkeep = trainer.options.steps, trainer.upkeep
    folder.write_log(history.records)
    started, saved_at = time.monotonic() - history.seconds, time.monotonic()
    unlogged: list[dict[str, Tensor]] = []
    with deferred_stop() as signals, progress_bar("training", steps, trainer.steps_done) as advance:
        while trainer.steps_done < steps:
            unlogged.append(trainer.step())
            step, note, stopping = trainer.steps_done, None, bool(signals)
            overdue = time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
            saving = stopping or overdue or step == steps or step % math.ceil(steps / CHECKPOINTS_A_RUN) == 0
            # Reading the losses waits for the device, so it is done seldom, but always before the weights are used.
            if saving or step % LOG_EVERY == 0 or step in upkeep.anchor_steps:
                losses = checked_means(unlogged, step)
                unlogged.clear()
            else:
                losses = None
            upkeep.after(step)
            if losses is not None:
                shares = upkeep.store.shares() if trainer.method.committee else {}
                history.records.append({"step": step, "losses": losses, **shares})
                folder.append_log(history.records[-1])
                note = describe(history.records[-1])
            if saving:
                _check_weights(trainer, step)
                saved_at = time.monotonic()
                history.seconds = saved_at - started
                save_checkpoint(folder.checkpoint, {"trainer": trainer.state_dict(), "history": vars(history)})
            if stopping:
                raise Stopped(f"Stopped at step {step} of {steps}. Add --resume to go on from there.", signals[0])
            advance(1, note)


def _diverged(what: str, step: int) -> TcplError:
    return TcplError(
        f"{what} stopped being finite by step {step}. The last good checkpoint, if any, is kept. "
        "Train again with a lower --optimizer.lr, or with --precision fp32."
    )


def checked_means(steps: list[dict[str, Tensor]], last_step: int) -> dict[str, float]:
    names = list(steps[0])
    values = torch.stack([losses[name] for losses in steps for name in names]).view(len(steps), -1).cpu()
    if len(faults := (~values.isfinite()).nonzero()):
        raise _diverged(f"The '{names[faults[0, 1]]}' loss", last_step)
    return dict(zip(names, values.mean(0).tolist(), strict=True))


def _check_weights(trainer: Trainer, step: int) -> None:
    if not torch.stack([parameter.isfinite().all() for parameter in trainer.method.parameters()]).all():
        raise _diverged("The weights", step)


def describe(record: dict[str, Any]) -> str:
    """A record of the log in one line."""
    accepted = [f"accepted {record['accepted']:.0%}"] if "accepted" in record else []
    return "  ".join(accepted + [f"{name} {value:.2f}" for name, value in record["losses"].items()])
