"""Tsallis entropy, as in Cycle Self-Training (Liu, Wang and Long, 2021)."""

from torch import Tensor

from tcpl_plugin.alignment.base import certainty_weights


def tsallis_entropy(logits: Tensor, alpha: float, temperature: float) -> Tensor:
    """(C - Σ_c Σ_i w_i p_ic^α / S_c) / (α - 1) with S_c = Σ_i w_i p_ic, for logits (B, C).

    It is 0 only when the answers are sure and cover every class, so it sharpens without inviting collapse.
    """
    log_probabilities = (logits.float() / temperature).log_softmax(1)
    weights = certainty_weights(log_probabilities.exp())
    # w_i p_ic / S_c, in log space: a class that no image claims must not give 0 / 0.
    members = (log_probabilities + weights.log()[:, None]).softmax(0)
    return (logits.shape[1] - (members * ((alpha - 1) * log_probabilities).exp()).sum()) / (alpha - 1)
