"""The gradient reversal layer and the domain discriminator (Ganin and Lempitsky, 2015)."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.nn.losses.base import LossOptions, certainty_weights


class AdversaryOptions(LossOptions):
    hidden: int = Field(default=1024, ge=1)
    """Width of the adversary's hidden layers."""
    ramp_steps: int = Field(default=1000, ge=1)
    """The reversed gradient grows as tanh(step / (2 · ramp_steps))."""


class DiscriminatorOptions(AdversaryOptions):
    entropy_weights: bool = False
    """Let confidently classified images count more."""


class GradientReversal(nn.Module):
    """The identity, whose gradient is multiplied by -ceiling · tanh(steps / (2 · ramp_steps)).

    The step count is a buffer: it is checkpointed, and a compiled step is not recompiled as it grows. A compiled graph
    may keep that buffer for its backward pass, so there it does not advance. A loop that compiles therefore turns
    `auto_step` off, and calls `step` after each backward pass, whether that was compiled or not.
    """

    steps: Tensor

    def __init__(self, ramp_steps: int, ceiling: float = 1) -> None:
        super().__init__()
        self.ramp_steps, self.ceiling = ramp_steps, ceiling
        self.auto_step = True
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, inputs: Tensor, advance: bool = False) -> Tensor:
        strength = self.ceiling * torch.tanh(self.steps / (2 * self.ramp_steps))
        if advance and self.auto_step and not torch.compiler.is_compiling():
            self.step()
        return inputs.detach() + strength * (inputs.detach() - inputs)

    def step(self) -> None:
        self.steps += 1


class DomainAdversary(nn.Module):
    """A discriminator behind a reversal: it learns to tell the domains apart, and its inputs learn not to let it."""

    def __init__(self, in_features: int, options: DiscriminatorOptions) -> None:
        super().__init__()
        self.entropy_weights = options.entropy_weights
        self.reversal = GradientReversal(options.ramp_steps)
        layers: list[nn.Module] = []
        for width in (in_features, options.hidden):
            layers += [nn.Linear(width, options.hidden, bias=False), nn.BatchNorm1d(options.hidden), nn.ReLU()]
        self.discriminator = nn.Sequential(*layers, nn.Linear(options.hidden, 1))

    def forward(self, inputs: Tensor, probabilities: Tensor, source_count: int) -> Tensor:
        """Binary cross-entropy of `inputs` (B, F), of which the first `source_count` are from the source."""
        logits = self.discriminator(self.reversal(inputs, advance=self.training))[:, 0].float()
        is_source = (torch.arange(len(logits), device=logits.device) < source_count).float()
        weights = certainty_weights(probabilities) if self.entropy_weights else None
        return F.binary_cross_entropy_with_logits(logits, is_source, weights)
