"""Taking training steps, and all the state that the next step depends on."""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from tcpl_plugin import ranks
from tcpl_plugin.alignment.adversary import GradientReversal
from tcpl_plugin.data.sampling import batch_at, derive_seed, generator_for
from tcpl_plugin.data.views import Views
from tcpl_plugin.devices import Precision, autocast, can_compile_for, choose_dtype, compiled, seed_device, without_tf32
from tcpl_plugin.engine.optimizers import OptimizerOptions, create_optimizer, learning_rate
from tcpl_plugin.engine.upkeep import Upkeep
from tcpl_plugin.methods.adaptation import Adaptation, Batch
from tcpl_plugin.options import Options

STEPS_THAT_REPAY_COMPILING = 1000
STEPS_FETCHED_AHEAD = 2


class TrainingOptions(Options):
    steps: int = Field(default=3000, ge=1)
    """Training steps."""
    batch_size: int = Field(default=32, ge=2)
    """Images of each domain in a step, in each process."""
    seed: int = Field(default=0, ge=0)
    """Seed of the starting weights, the batches and the views."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Precision = "auto"
    """Of the backbone. auto is bf16 on recent GPUs, fp16 on older ones, and fp32 on a CPU or for a frozen one."""
    compile: bool | None = None
    """Compile the step. By default: on a GPU, when the backbone trains for 1,000 steps or more."""
    source_view: Literal["weak", "strong"] = "weak"
    """The view of the source that is trained on."""
    optimizer: OptimizerOptions = OptimizerOptions()


class Trainer:
    """`taught` are the source images that batches are drawn from. `backbone_factor` scales the backbone's rate."""

    def __init__(
        self,
        method: Adaptation,
        source: Views,
        labels: Tensor,
        target: Views,
        options: TrainingOptions,
        *,
        taught: Tensor,
        backbone_factor: float,
    ) -> None:
        self.method, self.options, self.taught = method, options, taught
        self.source, self.labels, self.target = source, labels, target
        self.device = next(method.parameters()).device
        backbone = list(method.classifier.backbone.parameters())
        self.dtype = choose_dtype(options.precision, self.device) if backbone else torch.float32
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        in_backbone = set(backbone)
        others = [parameter for parameter in method.parameters() if parameter not in in_backbone]
        groups = [{"params": backbone, "factor": backbone_factor}, {"params": others, "factor": 1.0}]
        self.optimizer = create_optimizer(groups, options.optimizer)
        self.upkeep = Upkeep(
            method.classifier,
            source,
            labels,
            target,
            method.committee,
            steps=options.steps,
            batch_size=options.batch_size,
            seed=options.seed,
            dtype=self.dtype,
        )
        self.steps_done = 0
        pays = bool(backbone) and options.steps >= STEPS_THAT_REPAY_COMPILING
        self.compiles = (pays and can_compile_for(self.device)) if options.compile is None else options.compile
        self._forward = ranks.replicated(compiled(method.train(), self.device) if self.compiles else method.train())

    @property
    def images_per_step(self) -> int:
        parts = 1 + self.method.uses_target + (self.method.committee is not None)
        return parts * self.options.batch_size * ranks.count()

    def _drawn(self, step: int) -> tuple[Tensor, Tensor]:
        """This rank's source and target images in a step."""
        turn, size, seed = ranks.turn(step), self.options.batch_size, self.options.seed
        source = self.taught[batch_at(turn, size, len(self.taught), seed, "source")]
        return source, batch_at(turn, size, len(self.target), seed, "target")

    def _prefetch(self, step: int) -> None:
        source, target = self._drawn(step)
        self.source.prefetch(source)
        if self.method.uses_target:
            self.target.prefetch(target)
        if self.method.committee is not None:
            self.target.prefetch(self.upkeep.draw(step)[0])

    def next_batch(self) -> Batch:
        step = self.steps_done
        generator, (images, target) = generator_for(self.options.seed, "views", ranks.turn(step)), self._drawn(step)
        parts, pseudo_labels = [getattr(self.source, self.options.source_view)(images, generator)], None
        if self.method.uses_target:
            parts.append(self.target.weak(target, generator))
        if self.method.committee is not None:
            strong, pseudo_labels = self.upkeep.pseudo_labelled_batch(step)
            parts.append(strong)
        self._prefetch(step + STEPS_FETCHED_AHEAD)
        labels, images = torch.stack([self.labels[images], images]).to(self.device, non_blocking=True)
        return Batch(torch.cat(parts), labels, images, pseudo_labels)

    @without_tf32()
    def step(self) -> dict[str, Tensor]:
        """Take one step, and return its losses still on the device. The caller runs `upkeep` after it."""
        seed_device(self.device, derive_seed(self.options.seed, "dropout", ranks.turn(self.steps_done)))
        rate = learning_rate(self.options.optimizer, self.steps_done, self.options.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["factor"]
        batch = self.next_batch()
        self.optimizer.zero_grad()
        if self.compiles:
            torch.compiler.cudagraph_mark_step_begin()
        with autocast(self.device, self.dtype):
            losses, figures = self._forward(batch)
        # Copied, since a CUDA graph writes every step's outputs to the same memory.
        recorded = {name: value.detach().clone() for name, value in (losses | figures).items()}
        self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for part in self.method.modules() if self.compiles else ():
            if isinstance(part, GradientReversal):
                part.step()
        self.steps_done += 1
        return recorded

    def _stateful_parts(self) -> dict[str, Any]:
        return {"method": self.method, "optimizer": self.optimizer, "scaler": self.scaler, "store": self.upkeep.store}

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.steps_done, **{name: part.state_dict() for name, part in self._stateful_parts().items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["step"]
        for name, part in self._stateful_parts().items():
            if state[name]:  # the scaler has no state where the device needed none
                part.load_state_dict(state[name])
