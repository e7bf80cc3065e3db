"""Running a trainer to its end, with a progress bar, a log and checkpoints."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tcpl_plugin.training.trainer import Trainer
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.progress import progress_bar
from tcpl_plugin.utils.signals import deferred_stop

CHECKPOINTS_A_RUN = 10
SECONDS_BETWEEN_CHECKPOINTS = 300

Write = Callable[[dict[str, Any]], None]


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


def run_to_end(trainer: Trainer, history: History, log: Write, save: Write) -> None:
    """Only the first rank is given each new record to `log`, and each checkpoint to `save`."""
    training, steps, writes = trainer.training, trainer.options.steps, ranks.rank() == 0
    training.records = history.records
    started, saved_at = time.monotonic() - history.seconds, time.monotonic()
    if not training.steps_done:
        training.run_callbacks()
    with deferred_stop() as signals, progress_bar("training", steps, training.steps_done) as advance:
        while training.steps_done < steps:
            trainer.step()
            step, stop_signal = training.steps_done, ranks.highest(max(signals, default=0))
            overdue = time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
            saving = stop_signal or overdue or step == steps or step % math.ceil(steps / CHECKPOINTS_A_RUN) == 0
            if (record := training.run_callbacks(log=bool(saving))) and writes:
                log(record)
            if saving:
                training.check_weights()
                saved_at = time.monotonic()
                history.seconds = saved_at - started
            if saving and writes:
                save({"trainer": trainer.state_dict(), "history": vars(history)})
            if stop_signal:
                ranks.highest(0)  # torchrun kills every rank once one has ended, so all wait for the checkpoint
                raise Stopped(f"Stopped at step {step} of {steps}. Add --resume to go on from there.", stop_signal)
            advance(1, record and describe(record))
    ranks.share_buffers(training.method)


def describe(record: dict[str, Any]) -> str:
    """A record of the log in one line."""
    accepted = [f"accepted {record['accepted']:.0%}"] if "accepted" in record else []
    return "  ".join(accepted + [f"{name} {value:.2f}" for name, value in record["losses"].items()])
