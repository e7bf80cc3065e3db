"""Judging a model on a target that has no labels. Each validator gives a number of which more is better."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.special import entr

from tcpl_plugin.data.views import Views
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.passes import collect
from tcpl_plugin.utils.features import Features

SAMPLE = 4096
SND_TEMPERATURE = 0.05


def information_maximisation(probabilities: Tensor, features: Tensor) -> float:
    """The entropy of the mean prediction less the mean entropy (Shi and Sha, 2012)."""
    return float(entr(probabilities.mean(0)).sum() - entr(probabilities).sum(1).mean())


def batch_nuclear_norm(probabilities: Tensor, features: Tensor) -> float:
    """The predictions' nuclear norm (Cui et al., 2020), as a share of the most that it can be."""
    return float(torch.linalg.svdvals(probabilities).sum() / (len(probabilities) * min(probabilities.shape)) ** 0.5)


def soft_neighbourhood_density(probabilities: Tensor, features: Tensor) -> float:
    """The mean entropy of each prediction's softmax over its cosines to the others (Saito et al., 2021)."""
    unit = F.normalize(probabilities, dim=1)
    similarities = (unit @ unit.T / SND_TEMPERATURE).fill_diagonal_(torch.finfo(unit.dtype).min)
    return float(entr(similarities.softmax(1)).sum(1).mean())


def class_ami(probabilities: Tensor, features: Tensor) -> float:
    """Adjusted mutual information of the answers and k-means clusters of the features (Musgrave et al., 2022)."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import adjusted_mutual_info_score

    count = min(probabilities.shape[1], len(features.unique(dim=0)))
    if count == 1:  # a collapsed model's one answer would agree perfectly with its one cluster
        return 0.0
    clusters = KMeans(count, n_init=1, random_state=0).fit_predict(features.numpy())
    return float(adjusted_mutual_info_score(probabilities.argmax(1).numpy(), clusters))


VALIDATORS: dict[str, Callable[[Tensor, Tensor], float]] = {
    "im": information_maximisation,
    "bnm": batch_nuclear_norm,
    "snd": soft_neighbourhood_density,
    "class_ami": class_ami,
}
CONSENSUS = "consensus"
"""The accuracy that the consensus expects of a model's predictions. It needs a run, not only outputs."""
DEFAULT_VALIDATOR = CONSENSUS
FALLBACK = "class_ami"
"""For runs that keep no consensus."""
VALIDATOR_NAMES = (*VALIDATORS, CONSENSUS)
TOO_CLOSE = 0.03
"""A lead of less than this, by any validator, says little."""


def sample_outputs(classifier: Classifier, views: Views, count: int = SAMPLE) -> list[Tensor]:
    """Probabilities and features of up to `count` images, spread evenly over the domain."""

    def measure(encoded: Features) -> list[Tensor]:
        output = classifier.head(encoded)
        return [classifier.head.probabilities(output), output.features]

    spread = torch.linspace(0, len(views) - 1, min(count, len(views)), dtype=torch.float64).round().long()
    return collect("sampling", classifier, views, measure, spread)


def validate(classifier: Classifier, target: Views) -> dict[str, float]:
    outputs = sample_outputs(classifier, target)
    return {name: validator(*outputs) for name, validator in VALIDATORS.items()}
