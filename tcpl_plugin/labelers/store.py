"""The target's present pseudo-labels, and what was first concluded about it."""

import torch
from torch import Generator, Tensor, nn

from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.labelers.committee import CRITERIA, Verdict
from tcpl_plugin.labelers.consensus import Votes

# How much more often than an image's share of the target it may be drawn. If the first few accepted images filled
# every batch, the model would learn that any strong view is of their classes, and then accept its own mistakes.
MOST_OVERSAMPLING = 4


class LabelStore(nn.Module):
    """It stays on the host, where batches are drawn. `criteria` are those that the labeler reports on."""

    answers: Tensor
    passed: Tensor
    accepted: Tensor
    has_votes: Tensor

    def __init__(self, count: int, num_classes: int, balanced: bool = False, criteria: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.balanced, self.criteria, self.num_classes = balanced, criteria, num_classes
        self.register_buffer("answers", torch.full((count,), UNSET))
        self.register_buffer("passed", torch.zeros(count, len(CRITERIA), dtype=torch.bool))
        self.register_buffer("accepted", torch.zeros(count, dtype=torch.bool))
        self.register_buffer("has_votes", torch.tensor(False))
        chances = (torch.zeros(count, width, dtype=torch.half) for width in (num_classes + 1, num_classes))
        empty = Votes(
            self.answers.clone(), next(chances), self.answers.clone(), next(chances), torch.zeros(()), torch.zeros(())
        )
        for name, part in empty._asdict().items():
            self.register_buffer(f"votes_{name}", part)

    @property
    def labels(self) -> Tensor:
        return self.answers.masked_fill(~self.accepted, UNSET)

    @property
    def votes(self) -> Votes:
        """The consensus from before training shaped the features, by which the finished run is judged."""
        parts = (self.get_buffer(f"votes_{name}") for name in Votes._fields)
        return Votes(*(part.float() if part.is_floating_point() else part for part in parts))

    def keep_votes(self, votes: Votes) -> None:
        for name, part in votes._asdict().items():
            self.get_buffer(f"votes_{name}").copy_(part)
        self.has_votes.fill_(True)

    def replace(self, verdict: Verdict) -> None:
        """An image that was found to be of no source class is never accepted."""
        self.answers.copy_(verdict.labels)
        self.passed.copy_(verdict.passed)
        self.accepted.copy_(verdict.accepted & (self.get_buffer("votes_labels") != self.num_classes))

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
        by_criterion = zip(self.criteria, self.passed.float().mean(0).tolist(), strict=False)
        return {"accepted": self.accepted.float().mean().item(), **{f"passed_{c}": share for c, share in by_criterion}}
