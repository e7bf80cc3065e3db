"""The settings of the training loop and of its optimizer."""

from typing import Literal

from pydantic import Field

from tcpl_plugin.utils.devices import Precision
from tcpl_plugin.utils.options import Options


class OptimizerOptions(Options):
    name: Literal["adamw", "sgd"] = "adamw"
    """AdamW, or SGD with momentum."""
    lr: float = Field(default=1e-3, gt=0)
    """Learning rate of the head, before the schedule."""
    backbone_factor: float = Field(default=0.1, ge=0)
    """A pretrained backbone's learning rate, as a multiple of the head's."""
    weight_decay: float = Field(default=0.01, ge=0)
    """Weight decay."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """SGD's momentum."""
    nesterov: bool = True
    """Whether SGD's momentum is Nesterov's."""
    schedule: Literal["cosine", "inverse", "staged", "constant"] = "cosine"
    """cosine: down to 0. inverse: tllib's (1 + gamma · step)^-power. staged: a tenth at each fifth of the run."""
    gamma: float | None = Field(default=1e-3, ge=0)
    """Of the inverse schedule. null is 10 / steps, as in the DANN and SHOT papers."""
    power: float = Field(default=0.75, ge=0)
    """Of the inverse schedule."""
    warmup: float = Field(default=0, ge=0, le=1)
    """Share of the steps over which the learning rate rises in a line to the schedule's."""


class TrainingOptions(Options):
    steps: int = Field(default=3000, ge=1)
    """Training steps."""
    epochs: float | None = Field(default=None, gt=0)
    """Passes over the source, in place of a count of steps."""
    source_free_epochs: float = Field(default=0, ge=0)
    """End with this many passes over the target alone, and the head's classifier frozen, as SHOT does."""
    batch_size: int = Field(default=32, ge=2)
    """Images of each domain in a step, in each process."""
    seed: int = Field(default=0, ge=0)
    """Seed of the starting weights, the batches and the views."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Precision = "auto"
    """Of the backbone. auto is bf16 where the processor has it, and else fp16 on a GPU and fp32 on a CPU."""
    compile: bool | None = None
    """Compile the step. By default: on a GPU, when the backbone trains for 1,000 steps or more."""
    source_view: Literal["weak", "strong"] = "weak"
    """The view of the source that is trained on."""
    freeze_batch_norm: bool = False
    """While a pretrained backbone trains, its batch norm keeps the statistics that it started with."""
    optimizer: OptimizerOptions = OptimizerOptions()
