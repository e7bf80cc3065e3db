"""Margin disparity discrepancy (Zhang, Liu, Long and Jordan, 2019)."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.alignment.adversary import AdversaryOptions, GradientReversal
from tcpl_plugin.alignment.base import Alignment
from tcpl_plugin.heads.base import HeadOutput
from tcpl_plugin.heads.linear import two_layer_classifier


class MddOptions(AdversaryOptions):
    margin: float = Field(default=4, gt=0)
    """Weight of the source term (γ)."""


def disparity_loss(
    source_logits: Tensor, source_rival: Tensor, target_logits: Tensor, target_rival: Tensor, margin: float
) -> Tensor:
    """-γ · log p'(ŷ) on the source, -log(1 - p'(ŷ)) on the target; p' is the rival's softmax, ŷ the head's answer.

    1 - p'(ŷ) is taken as the other classes' mass in log space, which keeps a gradient however sure the rival is.
    """
    agreement = F.cross_entropy(source_rival.float(), source_logits.argmax(1))
    answer = F.one_hot(target_logits.argmax(1), target_logits.shape[1]).bool()
    others = target_rival.float().log_softmax(1).masked_fill(answer, -torch.inf).logsumexp(1)
    return margin * agreement - others.mean()


class Mdd(Alignment):
    """A rival classifier learns to agree with the head on the source and to differ from it on the target."""

    options_type = MddOptions

    def __init__(self, features_dim: int, num_classes: int, options: MddOptions) -> None:
        super().__init__(features_dim, num_classes, options)
        self.reversal = GradientReversal(options.ramp_steps, ceiling=0.1)
        self.rival = two_layer_classifier(features_dim, options.hidden, num_classes, dropout=0.5)

    def rival_logits(self, features: Tensor) -> Tensor:
        return self.rival(self.reversal(features))

    def forward(self, source: HeadOutput, target: HeadOutput) -> Tensor:
        rival = self.rival(self.reversal(torch.cat([source.features, target.features]), advance=self.training))
        count = len(source.logits)
        return disparity_loss(source.logits, rival[:count], target.logits, rival[count:], self.options.margin)
