"""A backbone and a head: all that a finished run needs."""

from torch import Tensor, nn

from tcpl_plugin.heads import Head


class Classifier(nn.Module):
    def __init__(self, backbone: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, inputs: Tensor) -> Tensor:
        """Class scores (B, C)."""
        return self.head.scores(self.head(self.backbone(inputs)))
