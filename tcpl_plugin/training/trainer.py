"""Taking training steps, and all the state that the next step depends on."""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from tcpl_plugin.config.training import TrainingOptions
from tcpl_plugin.nn.losses.adversary import GradientReversal
from tcpl_plugin.training.method import Batch
from tcpl_plugin.training.optimizers import create_optimizer, learning_rate
from tcpl_plugin.training.training import Training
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
from tcpl_plugin.utils.sampling import derive_seed

logger = logging.getLogger(__name__)

STEPS_THAT_REPAY_COMPILING = 1000
STEPS_UNTIL_CAPTURED = 3
"""A CUDA graph is warmed up in one step, recorded in the next, and first replayed in the third."""
STEPS_FETCHED_AHEAD = 2


class Trainer:
    """Our own loop's optimizer. Only a `pretrained` backbone learns more slowly, or has statistics worth keeping."""

    def __init__(self, training: Training, options: TrainingOptions, pretrained: bool) -> None:
        self.training, self.options, method = training, options, training.method
        self.device, backbone = training.device, list(method.classifier.backbone.parameters())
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
        for part in method.classifier.backbone.modules() if pretrained and options.freeze_batch_norm else ():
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
        for name, (images, _) in training.drawn(step + STEPS_FETCHED_AHEAD).items():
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
        seed_device(self.device, derive_seed(self.options.seed, "dropout", ranks.turn(self.training.steps_done)))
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
