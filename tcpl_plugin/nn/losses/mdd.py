"""Margin disparity discrepancy (Zhang, Liu, Long and Jordan, 2019)."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.nn.heads.base import HeadOutput
from tcpl_plugin.nn.heads.linear import two_layer_classifier
from tcpl_plugin.nn.losses.adversary import AdversaryOptions, GradientReversal
from tcpl_plugin.nn.losses.base import Loss


class MddOptions(AdversaryOptions):
    margin: float = Field(default=4, gt=0)
    """Weight of the source term (γ)."""


def disparity_loss(
    source_logits: Tensor, source_adversarial: Tensor, target_logits: Tensor, target_adversarial: Tensor, margin: float
) -> Tensor:
    """-γ · log p'(ŷ) on the source, -log(1 - p'(ŷ)) on the target; p' is the adversary's, ŷ the head's prediction.

    1 - p'(ŷ) is taken as the other classes' mass in log space, which keeps a gradient however sure the adversary is.
    """
    agreement = F.cross_entropy(source_adversarial.float(), source_logits.argmax(1))
    predicted = F.one_hot(target_logits.argmax(1), target_logits.shape[1]).bool()
    others = target_adversarial.float().log_softmax(1).masked_fill(predicted, -torch.inf).logsumexp(1)
    return margin * agreement - others.mean()


class Mdd(Loss):
    """MDD (Zhang et al., 2019): an adversary learns to agree with the head on the source and to differ on the target.

    Example:
        mdd = Mdd(head.features_dim, 31, Mdd.options_type(margin=4))
        loss = mdd(head(source_maps), head(target_maps))
    """

    options_type = MddOptions

    def __init__(self, features_dim: int, num_classes: int, options: MddOptions | None = None) -> None:
        super().__init__(features_dim, num_classes, options)
        self.reversal = GradientReversal(self.options.ramp_steps, ceiling=0.1)
        self.classifier = two_layer_classifier(features_dim, self.options.hidden, num_classes, dropout=0.5)

    def adversarial_logits(self, features: Tensor) -> Tensor:
        return self.classifier(self.reversal(features))

    def forward(self, source: HeadOutput, target: HeadOutput) -> Tensor:
        adversarial = self.classifier(
            self.reversal(torch.cat([source.features, target.features]), advance=self.training)
        )
        count = len(source.logits)
        return disparity_loss(
            source.logits, adversarial[:count], target.logits, adversarial[count:], self.options.margin
        )
