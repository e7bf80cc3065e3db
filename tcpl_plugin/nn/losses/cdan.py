"""Conditional adversarial domain adaptation (Long, Cao, Wang and Jordan, 2018)."""

import torch
from pydantic import Field
from torch import Tensor

from tcpl_plugin.nn.heads.base import HeadOutput
from tcpl_plugin.nn.losses.adversary import DiscriminatorOptions, DomainAdversary
from tcpl_plugin.nn.losses.base import Loss

# Office-Home (65 classes × 256) fits, as in tllib's recipes; DomainNet does not.
WIDEST_OUTER_PRODUCT = 2**15


class CdanOptions(DiscriminatorOptions):
    randomized: bool | None = None
    """Use the randomized map. By default, when classes × features exceeds 32,768."""
    randomized_dim: int = Field(default=1024, ge=1)
    """Size of the randomized map."""


class Cdan(Loss):
    """CDAN (Long et al., 2018): the discriminator sees prediction g ⊗ features f, or (R_g · g) ⊙ (R_f · f) / √d.

    Example:
        cdan = Cdan(head.features_dim, 31, Cdan.options_type(entropy_weights=True))
        loss = cdan(head(source_maps), head(target_maps))
    """

    options_type = CdanOptions
    feature_map: Tensor
    class_map: Tensor

    def __init__(self, features_dim: int, num_classes: int, options: CdanOptions | None = None) -> None:
        super().__init__(features_dim, num_classes, options)
        width, options = features_dim * num_classes, self.options
        self.randomized = width > WIDEST_OUTER_PRODUCT if options.randomized is None else options.randomized
        if self.randomized:
            width = options.randomized_dim
            self.register_buffer("feature_map", torch.randn(features_dim, width))
            self.register_buffer("class_map", torch.randn(num_classes, width))
        self.adversary = DomainAdversary(width, options)

    def forward(self, source: HeadOutput, target: HeadOutput) -> Tensor:
        features = torch.cat([source.features, target.features])
        probabilities = torch.cat([source.logits, target.logits]).detach().float().softmax(1)
        if self.randomized:
            joint = (features @ self.feature_map) * (probabilities @ self.class_map) / self.options.randomized_dim**0.5
        else:
            joint = (probabilities[:, :, None] * features[:, None, :]).flatten(1)
        return self.adversary(joint, probabilities, len(source.logits))
