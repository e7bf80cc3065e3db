"""A backbone and a head: all that a finished run needs."""

from torch import Tensor, nn

from tcpl_plugin.features import Encoded, Features
from tcpl_plugin.heads import Head


class Classifier(nn.Module):
    """`backbone` gives `Features` or bare maps. For inputs that are cached features already, it is the identity."""

    def __init__(self, backbone: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def encode(self, inputs: Encoded) -> Features:
        return Features.of(getattr(self.backbone, "encode", self.backbone)(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """Class scores (B, C)."""
        return self.head.scores(self.head(self.encode(inputs)))
