"""Source hypothesis transfer (Liang, Hu and Feng, ICML 2020)."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.nn.heads.base import Step, known_cross_entropy
from tcpl_plugin.nn.losses.base import Loss, LossOptions
from tcpl_plugin.utils.sampling import UNSET


class ShotOptions(LossOptions):
    label_weight: float = Field(default=0.3, ge=0)
    """Weight of the cross-entropy on the centroids' pseudo-labels (β)."""


class Shot(Loss):
    """SHOT's loss on the target: mean entropy - entropy of the mean prediction + β · cross-entropy on pseudo-labels.

    Its arguments are a `Loss`'s. `labels` (T,) holds the target's pseudo-labels, which training renews with
    `centroid_labels`. The recipe `shot` adds the rest of the method: the source first, then a frozen classifier.
    Reference: Liang, Hu and Feng, "Do We Really Need to Access the Source Data?", ICML 2020.
    """

    options_type = ShotOptions
    needs = ("target",)
    labels: Tensor

    def prepare(self, target_size: int) -> None:
        self.register_buffer("labels", torch.full((target_size,), UNSET))

    def loss(self, step: Step) -> Tensor:
        logits = step.target.logits.float()
        log_probabilities = logits.log_softmax(1)
        # The mean prediction in log space: a class that no image claims must not give log 0.
        log_mean = log_probabilities.logsumexp(0).log_softmax(0)
        information = _entropy(log_mean) - _entropy(log_probabilities).mean()
        return self.options.label_weight * known_cross_entropy(logits, self.labels[step.target_images]) - information


def _entropy(log_probabilities: Tensor) -> Tensor:
    return -(log_probabilities.exp() * log_probabilities).sum(-1)


def centroid_labels(features: Tensor, probabilities: Tensor) -> Tensor:
    """(T,). Two rounds of k-means by cosine on `features` (T, D), which start from `probabilities` (T, C).

    As in the authors' code, a 1 is appended to each feature, and a class that no image has gets no centroid.
    """
    points, memberships = F.normalize(F.pad(features, (0, 1), value=1), dim=1), probabilities
    for _ in range(2):
        present = memberships.argmax(1).bincount(minlength=probabilities.shape[1]) > 0
        cosines = points @ F.normalize(memberships.T @ points, dim=1).T
        labels = cosines.masked_fill(~present, -torch.inf).argmax(1)
        memberships = F.one_hot(labels, probabilities.shape[1]).float()
    return labels
