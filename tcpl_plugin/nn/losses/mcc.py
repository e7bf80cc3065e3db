"""Minimum class confusion (Jin, Wang, Long and Wang, 2020)."""

from pydantic import Field
from torch import Tensor

from tcpl_plugin.nn.heads.base import HeadOutput
from tcpl_plugin.nn.losses.base import Loss, LossOptions, certainty_weights


class MccOptions(LossOptions):
    temperature: float = Field(default=2.5, gt=0)
    """Softens the predictions."""


class Mcc(Loss):
    """MCC (Jin et al., 2020): the mean share of each class's target mass that also goes to other classes.

    Example:
        loss = Mcc(head.features_dim, 31)(head(source_maps), head(target_maps))
    """

    options_type = MccOptions
    needs = ("target",)

    def forward(self, source: HeadOutput, target: HeadOutput) -> Tensor:
        log_probabilities = (target.logits.float() / self.options.temperature).log_softmax(1)
        probabilities = log_probabilities.exp()
        # Each class's distribution over the batch, in log space: a class that no image claims must not give 0 / 0.
        members = (log_probabilities + certainty_weights(probabilities).log()[:, None]).softmax(0)
        return 1 - (members * probabilities).sum(0).mean()
