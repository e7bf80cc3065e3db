"""Our own loop: the optimizer, its steps, and running them to the end with a log and checkpoints."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from tcpl_plugin.config.settings import Config, OptimizerOptions
from tcpl_plugin.nn.losses import GradientReversal
from tcpl_plugin.training.training import Batch, Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.devices import (
    autocast,
    can_compile_for,
    choose_dtype,
    compiled,
    compiling,
    cudnn_benchmark,
    seed_device,
    without_tf32,
)
from tcpl_plugin.utils.files import deferred_stop
from tcpl_plugin.utils.progress import progress_bar
from tcpl_plugin.utils.sampling import derive_seed

logger = logging.getLogger(__name__)

STEPS_THAT_REPAY_COMPILING = 1000
STEPS_UNTIL_CAPTURED = 3
"""A CUDA graph is warmed up in one step, recorded in the next, and first replayed in the third."""
STEPS_FETCHED_AHEAD = 2

DECAY_STAGES = 5

CHECKPOINTS_A_RUN = 10
SECONDS_BETWEEN_CHECKPOINTS = 300

Write = Callable[[dict[str, Any]], None]


class Trainer:
    """Our own loop's optimizer. Only a pretrained backbone learns more slowly, or has statistics worth keeping."""

    def __init__(self, training: Training, options: Config) -> None:
        self.training, self.options = training, options
        method, pretrained = training.method, options.starts_trained
        self.device = training.device
        backbone = list(method.classifier.backbone.parameters())
        training.dtype = choose_dtype(options.precision, self.device) if backbone else torch.float32
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=training.dtype == torch.float16)
        in_backbone = set(backbone)
        others = [parameter for parameter in method.parameters() if parameter not in in_backbone]
        factor = options.optimizer.backbone_factor if pretrained else 1
        groups = [{"params": [p for p in backbone if p.requires_grad], "factor": factor}]
        self.optimizer = create_optimizer([*groups, {"params": others, "factor": 1.0}], options.optimizer)
        pays = bool(backbone) and options.steps >= STEPS_THAT_REPAY_COMPILING
        self.compiles = (pays and can_compile_for(self.device)) if options.compile is None else options.compile
        self._forward = ranks.replicated(compiled(method.train(), self.device) if self.compiles else method.train())
        self._has_failed_to_compile = False
        self._compiled_steps = 0
        self._reversals = [part for part in method.modules() if isinstance(part, GradientReversal)]
        for reversal in self._reversals:
            reversal.auto_step = False
        if pretrained and options.freeze_batch_norm:
            for part in method.classifier.backbone.modules():
                if isinstance(part, _BatchNorm):
                    part.eval()

    @property
    def images_per_step(self) -> int:
        return len(self.training.method.needs) * self.options.batch_size * ranks.count()

    @without_tf32()
    @cudnn_benchmark(True)
    def step(self) -> dict[str, Tensor]:
        """Take one step, and return its losses still on the device. The caller runs the callbacks after it."""
        training, step = self.training, self.training.steps_done
        stage = training.stage(step)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(self.options.optimizer, step - stage.start, len(stage)) * group["factor"]
        batch = training.batch()
        for name, (images, _) in training.sampled(step + STEPS_FETCHED_AHEAD).items():
            training.views(name).prefetch(images)
        if step == stage.start:  # a new stage has other losses, and so another graph
            self._compiled_steps = 0
        losses = self._compiled_gradients(batch) if self.compiles else self._gradients(batch)
        recorded = training.count_step(losses)
        if stage.start:  # without a gradient, the optimizer leaves a weight alone
            training.classifier.head.get_submodule("classifier").zero_grad()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for reversal in self._reversals:
            reversal.step()
        return recorded

    def _gradients(self, batch: Batch) -> dict[str, Tensor]:
        """The forward and the backward pass. Returns the losses, and the other figures for the log."""
        seed_device(self.device, derive_seed(self.options.seed, "dropout", ranks.rank_step(self.training.steps_done)))
        self.optimizer.zero_grad()
        with autocast(self.device, self.training.dtype):
            losses, figures = self._forward(batch)[1:]
        self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        return losses | figures

    def _compiled_gradients(self, batch: Batch) -> dict[str, Tensor]:
        """If the step cannot be compiled or captured, it is taken again eagerly, and so are all later ones."""
        if self._has_failed_to_compile:
            return self._eager_gradients(batch)
        method = self.training.method
        # A step that fails halfway has already moved batch norm's statistics, or written to a memory bank.
        buffers = {}
        if self._compiled_steps < STEPS_UNTIL_CAPTURED:
            buffers = {name: buffer.clone() for name, buffer in method.named_buffers()}
        self._compiled_steps += 1
        try:
            with compiling():
                return self._gradients(batch)
        except Exception as error:  # each stage of the compiler has its own
            fault = str(error).strip().partition("\n")[0] or type(error).__name__
        self._has_failed_to_compile = True
        torch.compiler.reset()  # frees the memory of any graphs
        for name, buffer in buffers.items():
            method.get_buffer(name).copy_(buffer)
        losses = self._eager_gradients(batch)  # a fault that is not the compiler's is raised here
        logger.warning("The step could not be compiled (%s). Training goes on without that, more slowly.", fault)
        return losses

    def _eager_gradients(self, batch: Batch) -> dict[str, Tensor]:
        with torch.compiler.set_stance("force_eager"):
            return self._gradients(batch)

    def _stateful_parts(self) -> dict[str, Any]:
        training = self.training
        return {"method": training.method, "optimizer": self.optimizer, "scaler": self.scaler, "store": training.store}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._stateful_parts().items()}
        if self.training.steps_done == self.options.steps:  # twice the size of the weights, and of no more use
            parts["optimizer"] = {}
        return {"step": self.training.steps_done, **parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.training.steps_done = state["step"]
        parts = self._stateful_parts()
        # A checkpoint of an earlier format may lack some state, which then starts anew.
        state = state | {name: parts[name].state_dict() | state[name] for name in ("method", "store")}
        for name, part in self._stateful_parts().items():
            if state[name]:  # empty for a scaler that the device did not need, and a finished optimizer
                part.load_state_dict(state[name])


def learning_rate(options: OptimizerOptions, step: int, steps: int) -> float:
    """The rate for a step counted from 0. It depends on nothing else, so a resumed run needs no scheduler state."""
    factors = {
        "cosine": (1 + math.cos(math.pi * step / steps)) / 2,
        "inverse": (1 + (10 / steps if options.gamma is None else options.gamma) * step) ** -options.power,
        "staged": 0.1 ** (DECAY_STAGES * step // steps),
        "constant": 1.0,
    }
    rise = min(1, (step + 1) / max(1, options.warmup * steps))
    return options.lr * factors[options.schedule] * rise


def create_optimizer(groups: list[dict[str, Any]], options: OptimizerOptions) -> torch.optim.Optimizer:
    """Each group has a `factor`, by which the trainer multiplies the scheduled rate."""
    shared: dict[str, Any] = {"lr": options.lr, "weight_decay": options.weight_decay, "fused": True}
    if options.name == "adamw":
        return torch.optim.AdamW(groups, **shared)
    sgd = torch.optim.SGD(groups, momentum=options.momentum, nesterov=options.nesterov, **shared)
    # Fused SGD leaves its momentum uninitialised when fp16's loss scaling skips the first step.
    for group in sgd.param_groups:
        for parameter in group["params"]:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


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
    training = trainer.training
    steps = trainer.options.steps
    writes = ranks.rank() == 0
    training.records = history.records
    started, saved_at = time.monotonic() - history.seconds, time.monotonic()
    if not training.steps_done:
        training.run_callbacks()
    with deferred_stop() as signals, progress_bar("training", steps, training.steps_done) as advance:
        while training.steps_done < steps:
            trainer.step()
            step = training.steps_done
            stop_signal = ranks.highest(max(signals, default=0))
            overdue = time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
            saving = stop_signal or overdue or step == steps or step % math.ceil(steps / CHECKPOINTS_A_RUN) == 0
            record = training.run_callbacks(log=bool(saving))
            if record and writes:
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
