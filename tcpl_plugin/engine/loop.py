"""Running a trainer to its end, with a progress bar, a log and checkpoints."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tcpl_plugin import ranks
from tcpl_plugin.engine.checkpoints import deferred_stop, save_checkpoint
from tcpl_plugin.engine.run_folder import RunFolder
from tcpl_plugin.engine.trainer import Trainer
from tcpl_plugin.errors import diverged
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


def run_to_end(trainer: Trainer, folder: RunFolder, history: History, after_step: Callable[[int], None]) -> None:
    """Only the first rank writes."""
    steps, upkeep, writes = trainer.options.steps, trainer.upkeep, ranks.rank() == 0
    if writes:
        folder.write_log(history.records)
    started, saved_at = time.monotonic() - history.seconds, time.monotonic()
    unlogged: list[dict[str, Tensor]] = []
    with deferred_stop() as signals, progress_bar("training", steps, trainer.steps_done) as advance:
        while trainer.steps_done < steps:
            unlogged.append(trainer.step())
            step, note, stop_signal = trainer.steps_done, None, ranks.highest(max(signals, default=0))
            overdue = time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
            saving = stop_signal or overdue or step == steps or step % math.ceil(steps / CHECKPOINTS_A_RUN) == 0
            # Reading the losses waits for the device, so it is done seldom, but always before the weights are used.
            losses = None
            if saving or step % LOG_EVERY == 0 or step in upkeep.anchor_steps:
                losses = checked_means(unlogged, step)
                unlogged.clear()
            if saving or step in upkeep.anchor_steps:
                _check_weights(trainer, step)
            upkeep.after(step)
            after_step(step)
            if losses is not None and writes:
                shares = upkeep.store.shares() if trainer.method.committee else {}
                history.records.append({"step": step, "losses": losses, **shares})
                folder.append_log(history.records[-1])
                note = describe(history.records[-1])
            if saving:
                saved_at = time.monotonic()
                history.seconds = saved_at - started
            if saving and writes:
                save_checkpoint(folder.checkpoint, {"trainer": trainer.state_dict(), "history": vars(history)})
            if stop_signal:
                ranks.highest(0)  # torchrun kills every rank once one has ended, so all wait for the checkpoint
                raise Stopped(f"Stopped at step {step} of {steps}. Add --resume to go on from there.", stop_signal)
            advance(1, note)
    ranks.share_buffers(trainer.method)


def checked_means(steps: list[dict[str, Tensor]], last_step: int) -> dict[str, float]:
    names = list(steps[0])
    values = torch.stack([losses[name] for losses in steps for name in names]).view(len(steps), -1).cpu()
    if len(faults := (~values.isfinite()).nonzero()):
        raise diverged(f"The '{names[faults[0, 1]]}' loss stopped being finite by step {last_step}")
    return dict(zip(names, values.mean(0).tolist(), strict=True))


def _check_weights(trainer: Trainer, step: int) -> None:
    if not torch.stack([parameter.isfinite().all() for parameter in trainer.method.parameters()]).all():
        raise diverged(f"The weights stopped being finite by step {step}")


def describe(record: dict[str, Any]) -> str:
    """A record of the log in one line."""
    accepted = [f"accepted {record['accepted']:.0%}"] if "accepted" in record else []
    return "  ".join(accepted + [f"{name} {value:.2f}" for name, value in record["losses"].items()])
