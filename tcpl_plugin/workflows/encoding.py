"""The backbone that a run starts from, and its cached features."""

import torch
from torch import nn

from tcpl_plugin.backbones import Backbone, create_backbone, fingerprint
from tcpl_plugin.config import Config
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.feature_cache import CachedViews, cached_views
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.devices import choose_dtype


def starting_backbone(config: Config, device: torch.device) -> Backbone:
    """Seeds torch, so that whatever is built next starts from the run's seed too."""
    torch.manual_seed(config.seed)
    backbone = create_backbone(config.backbone, config.image_size, pretrained=config.pretrained, weights=config.weights)
    return backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def frozen_views(
    config: Config, domain: Domain, backbone: nn.Module, preprocessing: Preprocessing, strong_views: int = 0
) -> CachedViews:
    """Evidence is tied to these maps, so they are made in fp32, as in prediction, unless told otherwise."""
    device = next(backbone.parameters()).device
    dtype = torch.float32 if config.precision == "auto" else choose_dtype(config.precision, device)
    preprocessing = preprocessing.scaled(domain.scale)
    return cached_views(
        domain.paths,
        domain.digests,
        backbone,
        fingerprint(backbone),
        preprocessing,
        config.augment,
        strong_views,
        device,
        dtype,
    )
