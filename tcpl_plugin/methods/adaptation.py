"""One training step of any head × alignment × pseudo-labeler."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.alignment import Alignment
from tcpl_plugin.heads.base import Step
from tcpl_plugin.methods.classifier import Classifier
from tcpl_plugin.methods.self_training import SelfTraining
from tcpl_plugin.pseudo_labels.committee import CommitteeOptions


class Batch(NamedTuple):
    inputs: Tensor
    """B source inputs; then B of the target, if it is used; then B strong views, if there are pseudo-labels."""
    labels: Tensor
    images: Tensor
    """The source images' indices."""
    pseudo_labels: Tensor | None


class Adaptation(nn.Module):
    """All inputs go through the network in one pass, so that batch norm sees both domains, as in tllib."""

    def __init__(self, classifier: Classifier, alignment: Alignment | None, self_training: SelfTraining | None) -> None:
        super().__init__()
        self.classifier, self.alignment, self.self_training = classifier, alignment, self_training

    @property
    def committee(self) -> CommitteeOptions | None:
        return self.self_training.committee if self.self_training else None

    @property
    def uses_target(self) -> bool:
        return self.alignment is not None or self.self_training is not None

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The weighted losses, whose sum is minimised, and other figures for the log."""
        head, size = self.classifier.head, len(batch.labels)
        output = head(self.classifier.backbone(batch.inputs))
        source, target, strong = (output.rows(part * size, (part + 1) * size) for part in range(3))
        step = Step(
            source,
            batch.labels,
            batch.images,
            target if self.uses_target else None,
            strong if self.self_training else None,
            batch.pseudo_labels,
        )
        losses = {"source": F.cross_entropy(source.logits, batch.labels)} | head.losses(step)
        if self.alignment is not None:
            losses["alignment"] = self.alignment.options.trade_off * self.alignment(source, target)
        if self.self_training is not None:
            losses |= self.self_training.losses(step)
        return losses, head.observe(step)
