"""CB, the IDC paper's second explainable baseline: case-based reasoning (Li, Liu, Chen and Rudin, 2018).

Importing this file adds the head, so it must come before anything that reads the settings.
"""

import torch
from torch import Tensor, nn

from tcpl_plugin import register_head
from tcpl_plugin.heads.base import HeadOutput, Step
from tcpl_plugin.heads.linear import LinearHead, LinearOptions

PROTOTYPES_A_CLASS = 4
REGULARISER_WEIGHT = 0.05


class CaseBasedHead(LinearHead):
    """A linear layer on the squared distances to learned latent prototypes, which are drawn towards real features."""

    def __init__(self, in_features: int, num_classes: int, options: LinearOptions) -> None:
        super().__init__(in_features, num_classes, options)
        self.prototypes = nn.Parameter(torch.rand(PROTOTYPES_A_CLASS * num_classes, options.width))
        self.classifier = nn.Linear(len(self.prototypes), num_classes)
        # Each class starts as the mean nearness to its own prototypes.
        self.classifier.weight.data = -torch.eye(num_classes).repeat(1, PROTOTYPES_A_CLASS) / PROTOTYPES_A_CLASS

    def forward(self, maps: Tensor) -> HeadOutput:
        features = self.features(maps)
        distances = torch.cdist(features, self.prototypes).square() / self.features_dim**0.5
        return HeadOutput(self.classifier(distances), features, distances)

    def losses(self, step: Step) -> dict[str, Tensor]:
        distances = step.source.detail
        return {"cases": REGULARISER_WEIGHT * (distances.amin(0).mean() + distances.amin(1).mean())}


register_head("cases", CaseBasedHead)
