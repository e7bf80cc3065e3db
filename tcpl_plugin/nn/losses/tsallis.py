"""Tsallis entropy, as in Cycle Self-Training (Liu, Wang and Long, 2021)."""

from pydantic import Field
from torch import Tensor

from tcpl_plugin.nn.heads.base import HeadOutput
from tcpl_plugin.nn.losses.base import Loss, certainty_weights
from tcpl_plugin.utils.options import Options

DEFAULT_WEIGHT = 3


class TsallisOptions(Options):
    weight: float | None = Field(default=None, ge=0)
    """Weight of Tsallis entropy, times the number of classes. By default the pseudo-labeler has none."""
    alpha: float = Field(default=1.9, gt=1)
    """The entropic index."""
    temperature: float = Field(default=2.5, gt=0)
    """Softens the predictions."""


class Tsallis(Loss):
    """Tsallis entropy (Liu et al., 2021): least when the target's predictions are sure and cover every class.

    Example:
        loss = Tsallis(head.features_dim, 31)(head(source_maps), head(target_maps))
    """

    options_type = TsallisOptions
    needs = ("target",)

    def forward(self, source: HeadOutput, target: HeadOutput) -> Tensor:
        return weighted_tsallis_entropy(target.logits, self.options)


def weighted_tsallis_entropy(logits: Tensor, options: TsallisOptions) -> Tensor:
    weight = DEFAULT_WEIGHT if options.weight is None else options.weight
    return weight / logits.shape[1] * tsallis_entropy(logits, options.alpha, options.temperature)


def tsallis_entropy(logits: Tensor, alpha: float, temperature: float) -> Tensor:
    """(C - Σ_c Σ_i w_i p_ic^α / S_c) / (α - 1) with S_c = Σ_i w_i p_ic, for logits (B, C).

    It is 0 only when the predictions are sure and cover every class, so it sharpens without inviting collapse.
    """
    log_probabilities = (logits.float() / temperature).log_softmax(1)
    weights = certainty_weights(log_probabilities.exp())
    # w_i p_ic / S_c, in log space: a class that no image claims must not give 0 / 0.
    members = (log_probabilities + weights.log()[:, None]).softmax(0)
    return (logits.shape[1] - (members * ((alpha - 1) * log_probabilities).exp()).sum()) / (alpha - 1)
