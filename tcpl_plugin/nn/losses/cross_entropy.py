"""Cross-entropy on the source's labels, and on the target's pseudo-labels."""

from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.nn.heads.base import Step, known_cross_entropy
from tcpl_plugin.nn.losses.base import Loss


class SourceCrossEntropy(Loss):
    needs = ("source",)

    def loss(self, step: Step) -> Tensor:
        return F.cross_entropy(step.source.logits, step.labels)


class PseudoLabelCrossEntropy(Loss):
    needs = ("pseudo_labelled",)

    def loss(self, step: Step) -> Tensor:
        return known_cross_entropy(step.pseudo_labelled.logits, step.pseudo_labels)
