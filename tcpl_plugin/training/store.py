"""The target's present pseudo-labels, and the labeler's latest proposal."""

import torch
from torch import Generator, Tensor, nn

from tcpl_plugin.labelers.proposal import Proposal
from tcpl_plugin.utils.sampling import UNSET

# How much more often than an image's share of the target it may be sampled. If the first few accepted images filled
# every batch, the model would learn that any strong view is of their classes, and then accept its own mistakes.
MOST_OVERSAMPLING = 4
LONGEST_NAME = 64


class LabelStore(nn.Module):
    """It stays on the host, where batches are sampled."""

    answers: Tensor
    accepted: Tensor
    has_proposal: Tensor
    proposed: Tensor
    probabilities: Tensor
    baseline: Tensor
    labeler: Tensor
    """The bytes of a name, since some loops store tensors only."""

    def __init__(self, count: int, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        for name in ("answers", "proposed", "baseline"):
            self.register_buffer(name, torch.full((count,), UNSET))
        self.register_buffer("accepted", torch.zeros(count, dtype=torch.bool))
        self.register_buffer("has_proposal", torch.tensor(False))
        self.register_buffer("probabilities", torch.zeros(count, num_classes, dtype=torch.half))
        self.register_buffer("labeler", torch.zeros(LONGEST_NAME, dtype=torch.uint8))

    @property
    def labels(self) -> Tensor:
        return self.answers.masked_fill(~self.accepted, UNSET)

    @property
    def proposal(self) -> Proposal:
        name = bytes(self.labeler.tolist()).rstrip(b"\0").decode()
        return Proposal(self.proposed, self.probabilities.float(), self.baseline, name)

    def keep(self, proposal: Proposal) -> None:
        """The baseline and the labeler's name stay those of the first proposal, made before adapting."""
        if not self.has_proposal:
            self.baseline.copy_(proposal.baseline)
            self.labeler.copy_(torch.tensor(list(proposal.labeler.encode().ljust(LONGEST_NAME, b"\0"))))
        self.proposed.copy_(proposal.labels)
        self.probabilities.copy_(proposal.probabilities)
        self.has_proposal.fill_(True)

    def replace(self, labels: Tensor) -> None:
        """Train on these from now on, but never on an image without a label or of an unknown class."""
        has_class = (labels != UNSET) & (labels < self.num_classes)
        self.answers.copy_(labels.masked_fill(~has_class, UNSET))
        self.accepted.copy_(has_class)

    def update(self, images: Tensor, labels: Tensor) -> None:
        """Some images' latest labels, or UNSET. NumPy writes them in order, should an image come twice."""
        self.answers.numpy()[images.numpy()] = labels.numpy()
        self.accepted.copy_(self.answers != UNSET)

    def sample(self, count: int, generator: Generator) -> tuple[Tensor, Tensor]:
        """Accepted images and their labels. While they are few, any images with UNSET fill the batch's shape."""
        pool, size = self.accepted.nonzero()[:, 0], len(self.answers)
        labels = self.answers[pool]
        odds = (torch.ones(len(pool)) / len(pool)).clamp(max=MOST_OVERSAMPLING / size)
        filler = ((1 - odds.sum()).clamp(min=0) / size).expand(size)
        sampled = torch.multinomial(torch.cat([odds, filler]), count, replacement=True, generator=generator)
        return torch.cat([pool, torch.arange(size)])[sampled], torch.cat([labels, torch.full((size,), UNSET)])[sampled]
