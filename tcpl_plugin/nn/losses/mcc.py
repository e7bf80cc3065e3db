"""Minimum class confusion (Jin, Wang, Long and Wang, 2020)."""

from pydantic import Field
from torch import Tensor

from tcpl_plugin.nn.heads.base import HeadOutput
from tcpl_plugin.nn.losses.base import Loss, LossOptions
from tcpl_plugin.nn.losses.tsallis import tsallis_entropy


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
        # It is Tsallis entropy at an index of 2, as a mean over the classes.
        return tsallis_entropy(target.logits, 2, self.options.temperature) / target.logits.shape[1]
