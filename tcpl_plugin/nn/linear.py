"""The black-box heads: one shaped like tllib's `ImageClassifier`, and SHOT's."""

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from tcpl_plugin.nn.head import Head, HeadOutput, Step, in_fp32
from tcpl_plugin.utils.features import Encoded, Features
from tcpl_plugin.utils.options import Options

LABEL_SMOOTHING = 0.1


class LinearOptions(Options):
    width: int = Field(default=256, ge=1)
    """Size of the bottleneck."""
    hidden: int = Field(default=0, ge=0)
    """Size of a hidden layer in the classifier, as in tllib's MDD; 0 for none."""
    dropout: float = Field(default=0, ge=0, lt=1)
    """Dropout after the bottleneck and the hidden layer."""


def two_layer_classifier(in_features: int, hidden: int, num_classes: int, dropout: float) -> nn.Sequential:
    first, last = nn.Linear(in_features, hidden), nn.Linear(hidden, num_classes)
    for layer in (first, last):
        nn.init.normal_(layer.weight, std=0.01)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(first, nn.ReLU(), nn.Dropout(dropout), last)


class LinearHead(Head):
    """The pooled vector, a bottleneck with batch norm, and a linear classifier. Its arguments are a `Head`'s.

    Example:
        head = LinearHead(512, 31, LinearHead.options_type(width=128))
        logits, features, _ = head(torch.randn(8, 512, 7, 7))  # (8, 31), (8, 128)
    """

    options_type = LinearOptions

    def __init__(self, in_features: int, num_classes: int, options: LinearOptions | None = None) -> None:
        super().__init__(in_features, num_classes, options)
        options = self.options
        self.bottleneck = nn.Sequential(
            nn.Linear(in_features, options.width, bias=False),
            nn.BatchNorm1d(options.width),
            nn.ReLU(),
            nn.Dropout(options.dropout),
        )
        if options.hidden:  # as tllib's MDD starts it
            nn.init.normal_(self.bottleneck.get_parameter("0.weight"), std=0.005)
        self.classifier = (
            two_layer_classifier(options.width, options.hidden, num_classes, options.dropout)
            if options.hidden
            else nn.Linear(options.width, num_classes)
        )

    @in_fp32
    def features(self, encoded: Encoded) -> Tensor:
        return self.bottleneck(Features.of(encoded).pooled)

    @in_fp32
    def forward(self, encoded: Encoded) -> HeadOutput:
        features = self.features(encoded)
        return HeadOutput(self.classifier(features), features)

    def linear_logits(self, output: HeadOutput) -> Tensor:
        return output.logits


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
