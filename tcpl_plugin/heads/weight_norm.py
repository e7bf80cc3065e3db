"""The network of SHOT (Liang, Hu and Feng, ICML 2020)."""

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from tcpl_plugin.heads.base import Head, HeadOutput, Step, in_fp32
from tcpl_plugin.utils.features import Encoded, Features
from tcpl_plugin.utils.options import Options

LABEL_SMOOTHING = 0.1


class WeightNormOptions(Options):
    width: int = Field(default=256, ge=1)
    """Size of the bottleneck."""


class WeightNormHead(Head):
    """A bottleneck with batch norm and no ReLU, then a weight-normalised classifier, trained with label smoothing.

    Its arguments are a `Head`'s. Reference: Liang, Hu and Feng, "Do We Really Need to Access the Source Data?", 2020.
    """

    options_type = WeightNormOptions

    def __init__(self, in_features: int, num_classes: int, options: WeightNormOptions | None = None) -> None:
        super().__init__(in_features, num_classes, options)
        width = self.features_dim
        self.bottleneck = nn.Sequential(nn.Linear(in_features, width, bias=False), nn.BatchNorm1d(width))
        self.classifier = weight_norm(nn.Linear(width, num_classes))

    @in_fp32
    def forward(self, encoded: Encoded) -> HeadOutput:
        features = self.bottleneck(Features.of(encoded).pooled)
        return HeadOutput(self.classifier(features), features)

    def losses(self, step: Step) -> dict[str, Tensor]:
        """What label smoothing adds to the plain cross-entropy, which every method has."""
        if step.source is None:
            return {}
        smoothed = F.cross_entropy(step.source.logits, step.labels, label_smoothing=LABEL_SMOOTHING)
        return {"smoothing": smoothed - F.cross_entropy(step.source.logits, step.labels)}
