"""The two losses by which a model learns from its own answers on the target."""

from dataclasses import dataclass

from pydantic import Field
from torch import Tensor

from tcpl_plugin.heads.base import Step, known_cross_entropy
from tcpl_plugin.methods.tsallis import tsallis_entropy
from tcpl_plugin.options import Options
from tcpl_plugin.pseudo_labels.committee import CommitteeOptions


class TsallisOptions(Options):
    weight: float = Field(default=3, ge=0)
    """Weight of Tsallis entropy, in units of 1 / classes. It acts only with pseudo-labels on."""
    alpha: float = Field(default=1.9, gt=1)
    """The entropic index."""
    temperature: float = Field(default=2.5, gt=0)
    """Softens the predictions."""


@dataclass(frozen=True)
class SelfTraining:
    committee: CommitteeOptions
    tsallis: TsallisOptions

    def losses(self, step: Step) -> dict[str, Tensor]:
        """Cross-entropy on the pseudo-labelled strong views, and Tsallis entropy on the plain target batch."""
        assert step.target is not None
        assert step.strong is not None
        assert step.pseudo_labels is not None
        entropy = tsallis_entropy(step.target.logits, self.tsallis.alpha, self.tsallis.temperature)
        return {
            "pseudo_label": self.committee.weight * known_cross_entropy(step.strong.logits, step.pseudo_labels),
            "tsallis": self.tsallis.weight / step.target.logits.shape[1] * entropy,
        }
