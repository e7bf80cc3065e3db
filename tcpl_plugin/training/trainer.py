"""Taking training steps, and all the state that the next step depends on."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from tcpl_plugin.config.training import TrainingOptions
from tcpl_plugin.nn.losses.adversary import GradientReversal
from tcpl_plugin.training.optimizers import create_optimizer, learning_rate
from tcpl_plugin.training.training import Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.devices import autocast, can_compile_for, choose_dtype, compiled, seed_device, without_tf32
from tcpl_plugin.utils.sampling import derive_seed

STEPS_THAT_REPAY_COMPILING = 1000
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
        for part in method.classifier.backbone.modules() if pretrained and options.freeze_batch_norm else ():
            if isinstance(part, _BatchNorm):
                part.eval()

    @property
    def images_per_step(self) -> int:
        return len(self.training.method.needs) * self.options.batch_size * ranks.count()

    @without_tf32()
    def step(self) -> dict[str, Tensor]:
        """Take one step, and return its losses still on the device. The caller runs the callbacks after it."""
        training, step = self.training, self.training.steps_done
        seed_device(self.device, derive_seed(self.options.seed, "dropout", ranks.turn(step)))
        stage = training.stage(step)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(self.options.optimizer, step - stage.start, len(stage)) * group["factor"]
        batch = training.batch()
        for name, (images, _) in training.drawn(step + STEPS_FETCHED_AHEAD).items():
            training.views(name).prefetch(images)
        self.optimizer.zero_grad()
        if self.compiles:
            torch.compiler.cudagraph_mark_step_begin()
        with autocast(self.device, training.dtype):
            losses, figures = self._forward(batch)[1:]
        recorded = training.count_step(losses | figures)
        self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        if stage.start:  # without a gradient, the optimizer leaves a weight alone
            training.classifier.head.get_submodule("classifier").zero_grad()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for part in training.method.modules() if self.compiles else ():
            if isinstance(part, GradientReversal):
                part.step()
        return recorded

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
