"""The target's present pseudo-labels."""

import torch
from torch import Generator, Tensor, nn

from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.pseudo_labels.committee import CRITERIA, Verdict

# How much more often than an image's share of the target it may be drawn. If the first few accepted images filled
# every batch, the model would learn that any strong view is of their classes, and then accept its own mistakes.
MOST_OVERSAMPLING = 4


class LabelStore(nn.Module):
    """The committee's last verdict on each target image. It stays on the host, where batches are drawn."""

    answers: Tensor
    passed: Tensor
    accepted: Tensor

    def __init__(self, count: int, balanced: bool = False) -> None:
        super().__init__()
        self.balanced = balanced
        self.register_buffer("answers", torch.full((count,), UNSET))
        self.register_buffer("passed", torch.zeros(count, len(CRITERIA), dtype=torch.bool))
        self.register_buffer("accepted", torch.zeros(count, dtype=torch.bool))

    @property
    def labels(self) -> Tensor:
        return self.answers.masked_fill(~self.accepted, UNSET)

    def replace(self, verdict: Verdict) -> None:
        self.answers.copy_(verdict.labels)
        self.passed.copy_(verdict.passed)
        self.accepted.copy_(verdict.accepted)

    def draw(self, count: int, generator: Generator) -> tuple[Tensor, Tensor]:
        """Accepted images and their labels. While they are few, any images with UNSET fill the batch's shape."""
        pool, size = self.accepted.nonzero()[:, 0], len(self.answers)
        labels = self.answers[pool]
        weights = 1 / labels.bincount()[labels] if self.balanced else torch.ones(len(pool))
        chances = (weights / weights.sum()).clamp(max=MOST_OVERSAMPLING / size)
        filler = ((1 - chances.sum()).clamp(min=0) / size).expand(size)
        drawn = torch.multinomial(torch.cat([chances, filler]), count, replacement=True, generator=generator)
        return torch.cat([pool, torch.arange(size)])[drawn], torch.cat([labels, torch.full((size,), UNSET)])[drawn]

    def shares(self) -> dict[str, float]:
        """The share of the target that was accepted, and that passed each criterion."""
        by_criterion = zip(CRITERIA, self.passed.float().mean(0).tolist(), strict=True)
        return {"accepted": self.accepted.float().mean().item(), **{f"passed_{c}": share for c, share in by_criterion}}
