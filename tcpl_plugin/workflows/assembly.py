"""From a configuration to the data and the trainer that it describes."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tcpl_plugin.alignment import ALIGNMENTS
from tcpl_plugin.backbones import Backbone, create_backbone
from tcpl_plugin.config import Config
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.feature_cache import CachedViews, cached_views
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.sampling import hold_out
from tcpl_plugin.data.views import ImageViews, Views
from tcpl_plugin.devices import choose_dtype
from tcpl_plugin.engine.model_file import ModelCard
from tcpl_plugin.engine.passes import evaluating
from tcpl_plugin.engine.trainer import Trainer
from tcpl_plugin.errors import TcplError
from tcpl_plugin.heads import HEADS
from tcpl_plugin.methods.adaptation import Adaptation
from tcpl_plugin.methods.classifier import Classifier
from tcpl_plugin.methods.self_training import SelfTraining
from tcpl_plugin.workflows.task import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    classifier: Classifier
    """Takes images. With a frozen backbone, the trainer's own classifier shares its head and takes cached maps."""
    card: ModelCard
    trainer: Trainer
    held_out: Tensor


def starting_backbone(config: Config, device: torch.device) -> Backbone:
    """Seeds torch, so that whatever is built next starts from the run's seed too."""
    torch.manual_seed(config.seed)
    backbone = create_backbone(config.backbone, config.image_size, pretrained=config.pretrained, weights=config.weights)
    return backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def frozen_views(
    config: Config, domain: Domain, backbone: nn.Module, preprocessing: Preprocessing, strong_views: int = 0
) -> CachedViews:
    """Evidence is anchored on these maps, so they are made in fp32, as in prediction, unless told otherwise."""
    device = next(backbone.parameters()).device
    dtype = torch.float32 if config.precision == "auto" else choose_dtype(config.precision, device)
    preprocessing = preprocessing.scaled(domain.scale)
    return cached_views(
        domain.paths, domain.digests, backbone, preprocessing, config.augment, strong_views, device, dtype
    )


def assemble(config: Config, task: Task, device: torch.device) -> Assembly:
    backbone = starting_backbone(config, device)
    resize = round(config.image_size / config.crop_fraction)
    preprocessing = Preprocessing(resize, config.image_size, backbone.mean, backbone.std)
    if _count_cells(backbone, config, device) == 1 and HEADS[config.head].needs_patches:
        logger.warning("'%s' gives one cell an image at this size, so every box is the whole image.", config.backbone)

    def views(domain: Domain, strong: bool) -> Views:
        if not config.freeze_backbone:
            scaled = preprocessing.scaled(domain.scale)
            return ImageViews(domain.paths, scaled, config.augment, device, config.image_cache_gib)
        maps = frozen_views(config, domain, backbone, preprocessing, config.committee.views if strong else 0)
        return maps if head.needs_patches else maps.pooled()

    class_count = len(task.classes.names)
    head = HEADS[config.head](backbone.out_features, class_count, config.section(config.head))
    alignment = None
    if config.alignment in ALIGNMENTS:
        alignment = ALIGNMENTS[config.alignment](head.features_dim, class_count, config.section(config.alignment))
    method = Adaptation(
        Classifier(nn.Identity() if config.freeze_backbone else backbone, head),
        alignment,
        SelfTraining(config.committee, config.tsallis) if config.pseudo_labels else None,
    ).to(device)
    held_out = hold_out(task.labels, config.holdout)
    is_pretrained = config.pretrained or config.weights is not None
    trainer = Trainer(
        method,
        views(task.source, strong=config.source_view == "strong"),
        task.labels,
        views(task.target, strong=config.pseudo_labels),
        config,
        taught=(~held_out).nonzero()[:, 0],
        backbone_factor=config.optimizer.backbone_factor if is_pretrained else 1,
    )
    card = ModelCard(
        classes=task.classes,
        preprocessing=preprocessing,
        scales=task.scales,
        backbone=config.backbone,
        blueprint=backbone.blueprint,
        head=config.head,
        head_options=head.options.model_dump(mode="json"),
    )
    return Assembly(Classifier(backbone, head), card, trainer, held_out)


def _count_cells(backbone: nn.Module, config: Config, device: torch.device) -> int:
    try:
        with evaluating(backbone):
            return backbone(torch.zeros(1, 3, config.image_size, config.image_size, device=device))[0, 0].numel()
    except (RuntimeError, AssertionError) as error:
        raise TcplError(
            f"'{config.backbone}' cannot take {config.image_size}-pixel images. Change --image-size. ({error})"
        ) from error
