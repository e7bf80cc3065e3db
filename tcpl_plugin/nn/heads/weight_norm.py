"""The network of SHOT (Liang, Hu and Feng, ICML 2020)."""

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from tcpl_plugin.nn.heads.base import Step
from tcpl_plugin.nn.heads.linear import LinearHead, LinearOptions

LABEL_SMOOTHING = 0.1


class WeightNormHead(LinearHead):
    """A `LinearHead` without the bottleneck's ReLU, with a weight-normalised classifier and smoothed labels.

    Its arguments are a `Head`'s. Reference: Liang, Hu and Feng, "Do We Really Need to Access the Source Data?", 2020.
    """

    def __init__(self, in_features: int, num_classes: int, options: LinearOptions | None = None) -> None:
        super().__init__(in_features, num_classes, options)
        self.bottleneck = nn.Sequential(*(layer for layer in self.bottleneck if not isinstance(layer, nn.ReLU)))
        weight_norm(self.classifier[-1] if isinstance(self.classifier, nn.Sequential) else self.classifier)

    def losses(self, step: Step) -> dict[str, Tensor]:
        """What label smoothing adds to the plain cross-entropy, which every method has."""
        if step.source is None:
            return {}
        smoothed = F.cross_entropy(step.source.logits, step.labels, label_smoothing=LABEL_SMOOTHING)
        return {"smoothing": smoothed - F.cross_entropy(step.source.logits, step.labels)}
