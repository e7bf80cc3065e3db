"""Domain-adversarial training (Ganin and Lempitsky, 2015)."""

import torch
from torch import Tensor

from tcpl_plugin.nn.heads.base import HeadOutput
from tcpl_plugin.nn.losses.adversary import DiscriminatorOptions, DomainAdversary
from tcpl_plugin.nn.losses.base import Loss


class Dann(Loss):
    """DANN (Ganin and Lempitsky, 2015): a discriminator sees the features. Its arguments are a `Loss`'s.

    Example:
        dann = Dann(head.features_dim, 31)  # give its parameters to the optimizer too
        loss = dann(head(source_maps), head(target_maps))  # a scalar
    """

    options_type = DiscriminatorOptions

    def __init__(self, features_dim: int, num_classes: int, options: DiscriminatorOptions | None = None) -> None:
        super().__init__(features_dim, num_classes, options)
        self.adversary = DomainAdversary(features_dim, self.options)

    def forward(self, source: HeadOutput, target: HeadOutput) -> Tensor:
        probabilities = torch.cat([source.logits, target.logits]).float().softmax(1)
        return self.adversary(torch.cat([source.features, target.features]), probabilities, len(source.logits))
