"""The features of the last training steps, and the labels that a proposer gave them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.utils.features import gathered_in_step
from tcpl_plugin.utils.sampling import UNSET

CAPACITY, FEWEST_ROWS, ROWS_PER_CLASS = 4096, 1024, 32
"""Images of each domain that are kept. Few classes use only the newest, since features age."""
WIDTH = 256
"""Wider features are folded to this, so that no shape depends on the classifier."""
VOTERS = 5
SHARPNESS = 10
"""Turns the cosines to the source's class means into the logits that a proposer starts from."""


class FeatureQueue(nn.Module):
    """Each buffer has the newest row first. The *anchors* are the target's rows as the proposer last saw them."""

    source: Tensor
    source_labels: Tensor
    target: Tensor
    proposed: Tensor
    confidence: Tensor
    accepted: Tensor
    anchors: Tensor
    anchor_labels: Tensor
    anchor_confidence: Tensor
    centre: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("source", "target", "anchors"):
            self.register_buffer(name, torch.zeros(CAPACITY, WIDTH, dtype=torch.half))
        for name in ("source_labels", "proposed", "anchor_labels"):
            self.register_buffer(name, torch.full((CAPACITY,), UNSET))
        for name in ("confidence", "anchor_confidence"):
            self.register_buffer(name, torch.zeros(CAPACITY))
        self.register_buffer("accepted", torch.zeros(CAPACITY, dtype=torch.bool))
        self.register_buffer("centre", torch.zeros(WIDTH))

    def write(
        self, f_s: Tensor, labels_s: Tensor, f_t: Tensor, proposed: Tensor, confidence: Tensor, accepted: Tensor
    ) -> None:
        """Add a step's rows from every rank, so that the ranks keep one queue."""
        for buffer, rows in (
            (self.source, _folded(f_s)),
            (self.source_labels, labels_s),
            (self.target, _folded(f_t)),
            (self.proposed, proposed),
            (self.confidence, confidence),
            (self.accepted, accepted),
        ):
            buffer.copy_(torch.cat([gathered_in_step(rows).to(buffer.dtype), buffer])[:CAPACITY])

    @torch.no_grad()
    def propose(self, num_classes: int, labeler: str, even: bool, unknown: bool, seed: int) -> None:
        """Have a registered labeler label the target's rows, which become the anchors. It runs on the CPU."""
        from tcpl_plugin.labelers.proposal import Hints, propose  # here, since the parts import quickly without it

        count = _rows_in_use(num_classes)
        source, target = (rows[:count].float().cpu() for rows in (self.source, self.target))
        labels = self.source_labels[:count].cpu()
        usable = (labels != UNSET) & source.isfinite().all(1)
        source, labels = source[usable], labels[usable]
        target = target[target.any(1) & target.isfinite().all(1)]
        if not len(source) or len(target) < 2:
            return
        with torch.autocast("cpu", enabled=False):
            start = _cosines_to_class_means(source, labels, target, num_classes) * SHARPNESS
            found = propose(
                source,
                labels,
                target,
                num_classes,
                labeler=labeler,
                even=even,
                baseline=start,
                seed=seed,
                hints=Hints(unknown=unknown),
            )
        confidence = torch.where(found.labels == num_classes, 1, found.probabilities.amax(1))
        centre, spare = target.mean(0), CAPACITY - len(target)
        self.centre.copy_(centre)
        self.anchors.copy_(F.pad(F.normalize(target - centre, dim=1), (0, 0, 0, spare)))
        self.anchor_labels.copy_(F.pad(found.labels, (0, spare), value=UNSET))
        self.anchor_confidence.copy_(F.pad(confidence, (0, spare)))

    def votes(self, features: Tensor, num_classes: int) -> Tensor:
        """(B, C + 1). The nearest anchors' mean confidence in each class, and last in an unknown one."""
        count = _rows_in_use(num_classes)
        anchors = self.anchors[:count].float()
        similarity = (_folded(features) - self.centre) @ anchors.T
        voters = similarity.masked_fill(~anchors.any(1), -torch.inf).topk(VOTERS).indices
        ballots = self.anchor_labels[voters][..., None] == torch.arange(num_classes + 1, device=features.device)
        return (ballots * self.anchor_confidence[voters][..., None]).mean(1)

    def share_surer(self, labels: Tensor, confidence: Tensor, num_classes: int) -> Tensor:
        """(B,). Of the latest images that were given the same label, the share with a higher confidence."""
        count = _rows_in_use(num_classes)
        same_class = self.proposed[:count] == labels[:, None]
        surer = same_class & (self.confidence[:count] > confidence[:, None])
        return surer.sum(1) / same_class.sum(1).clamp(min=1)

    def proposed_counts(self, num_classes: int) -> Tensor:
        proposed = self.proposed[: _rows_in_use(num_classes)]
        counts = self.confidence.new_zeros(num_classes)
        return counts.index_add(0, proposed.clamp(min=0), (proposed != UNSET).to(counts))

    def accepted_counts(self, num_classes: int) -> list[int]:
        count = _rows_in_use(num_classes)
        proposed, accepted = self.proposed[:count].cpu(), self.accepted[:count].cpu()
        return proposed[accepted].bincount(minlength=num_classes).tolist()

    def accepted_share(self, num_classes: int) -> float:
        count = _rows_in_use(num_classes)
        return int(self.accepted[:count].sum()) / max(1, int(self.target[:count].any(1).sum()))


def _rows_in_use(num_classes: int) -> int:
    return min(max(ROWS_PER_CLASS * num_classes, FEWEST_ROWS), CAPACITY)


def _folded(features: Tensor) -> Tensor:
    """(B, WIDTH). Summing columns keeps the distances between centred features, up to a little noise."""
    padded = F.pad(features.detach().float(), (0, -features.shape[1] % WIDTH))
    return padded.unflatten(1, (-1, WIDTH)).sum(1)


def _cosines_to_class_means(source: Tensor, labels: Tensor, target: Tensor, num_classes: int) -> Tensor:
    """(T, C). A class that the queue lacks gets less than any cosine."""
    centre = torch.cat([source, target]).mean(0)
    sizes = labels.bincount(minlength=num_classes)
    sums = source.new_zeros(num_classes, WIDTH).index_add(0, labels, F.normalize(source - centre, dim=1))
    return (F.normalize(target - centre, dim=1) @ F.normalize(sums, dim=1).T).masked_fill(sizes == 0, -2)
